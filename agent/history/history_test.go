package history

import (
	"context"
	"net"
	"net/http"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/sirupsen/logrus"
	"github.com/sirupsen/logrus/hooks/test"

	"cotenant/agent/api"
	"cotenant/agent/config"
	"cotenant/agent/share"
	"cotenant/agent/slurm"
	"cotenant/db"
	"cotenant/db/dbtest"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func eventually(t *testing.T, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(30 * time.Second); !done(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("never happened: %s", what)
		}
	}
}

// start runs a service on a host whose Slurm commands are missing.
func start(t *testing.T, settings string) (*Service, *test.Hook) {
	store, err := db.Open(filepath.Join(t.TempDir(), "cotenant.db"))
	must(t, err)
	log, logged := test.NewNullLogger()
	service := New(parse(t, settings), store, slurm.Client{BinDir: t.TempDir()}, func() share.Status { return share.Status{Node: "n1"} }, log)
	ctx, stop := context.WithCancel(context.Background())
	stopped := make(chan struct{})
	go func() {
		defer close(stopped)
		service.Run(ctx)
	}()
	t.Cleanup(func() {
		stop()
		<-stopped
		store.Close()
	})
	return service, logged
}

func parse(t *testing.T, settings string) config.Config {
	cfg, err := config.Parse([]byte(settings))
	must(t, err)
	return cfg
}

func awaitLog(t *testing.T, logged *test.Hook, text string) (found *logrus.Entry) {
	t.Helper()
	eventually(t, "the log says "+text, func() bool {
		return slices.ContainsFunc(logged.AllEntries(), func(entry *logrus.Entry) bool {
			line, _ := entry.String()
			found = entry
			return strings.Contains(line, text)
		})
	})
	return found
}

func TestMetricsFollowTheSettings(t *testing.T) {
	taken, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	defer taken.Close()
	service, logged := start(t, "metrics: {listen: '"+taken.Addr().String()+"'}")
	awaitLog(t, logged, "metrics.listen")

	service.Reload(parse(t, "metrics: {listen: '127.0.0.1:0'}"))
	address := awaitLog(t, logged, "serving metrics").Data["address"].(string)
	answers := func() bool {
		response, err := http.Get("http://" + address + "/metrics")
		return err == nil && response.Body.Close() == nil && response.StatusCode == http.StatusOK
	}
	if !answers() {
		t.Fatal("no metrics at", address)
	}
	service.Reload(config.Defaults())
	eventually(t, "the port is closed", func() bool { return !answers() })
}

func TestRunsArePrivateWhileSlurmIsSilent(t *testing.T) {
	service, logged := start(t, "")
	runs := []share.Run{dbtest.Run(1), dbtest.Run(2)}
	for _, run := range runs {
		run.End = new(time.Now())
		must(t, service.store.SaveRun(t.Context(), &run))
		service.RunEnded()
	}
	awaitLog(t, logged, "summaries wait in the outbox")

	owner := api.Caller{UID: runs[0].UID}
	for caller, want := range map[api.Caller]int{owner: 1, {UID: 7}: 0, {Trusted: true}: 2} {
		if page, err := service.Runs(t.Context(), caller, share.Query{}); err != nil || len(page.Runs) != want {
			t.Errorf("%+v sees %d runs, %v; want %d", caller, len(page.Runs), err, want)
		}
	}
	if !service.MaySee(t.Context(), owner, owner.UID, "") || service.MaySee(t.Context(), owner, runs[1].UID, "") {
		t.Error("a user should see their own running job, and no other")
	}
}

func TestReloadedRetentionApplies(t *testing.T) {
	service, _ := start(t, "accounting: {delivery: None}")
	run := dbtest.Run(1)
	run.End = new(time.Now().Add(-48 * time.Hour))
	must(t, service.store.SaveRun(t.Context(), &run))
	eventually(t, "the old run is dropped", func() bool {
		service.Reload(parse(t, "accounting: {delivery: None}\nretention: {runs: 1d}"))
		page, err := service.Runs(t.Context(), api.Caller{Trusted: true}, share.Query{})
		return err == nil && len(page.Runs) == 0
	})
}

func TestBadSettingsNameTheirKey(t *testing.T) {
	for settings, key := range map[string]string{
		"accounting: {field: Extra}":   "accounting.field",
		"accounting: {delivery: mail}": "accounting.delivery",
		"retention: {max_size: 1M}":    "retention.max_size",
		"retention: {runs: 400}":       "retention.runs",
		"metrics: {listen: 9489}":      "metrics.listen",
		"metrics: {listen: 'a:99999'}": "metrics.listen",
	} {
		if _, err := config.Parse([]byte(settings)); err == nil || !strings.Contains(err.Error(), key) {
			t.Errorf("%s gave %v", settings, err)
		}
	}
}
