package metrics

import (
	"context"
	"encoding/json"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"cotenant/agent/share"
	"cotenant/db"
)

const (
	dashboardFile = "../../etc/grafana/cotenant.json"
	rulesFile     = "../../etc/prometheus/cotenant.rules.yml"
	manualFile    = "../../docs/metrics.md"
)

type store struct{}

func (store) Backlog(context.Context) (db.Backlog, error) {
	return db.Backlog{Waiting: 3, Parked: 1}, nil
}
func (store) Size(context.Context) (int64, error) { return 4096, nil }

func job(id uint32, now *share.Sample, idleSeconds float64) share.JobStatus {
	return share.JobStatus{
		JobID: 987650 + id, User: "secret", Account: "secret", Name: "secret",
		Allocation: share.Allocation{Share: 0.25}, Now: now, IdleSeconds: idleSeconds,
	}
}

func using(part, memory float64) *share.Sample {
	return &share.Sample{GPUBusy: &part, GPUUsed: &part, GPUMemory: &memory}
}

// node has a GPU on which all is known, and one on which nothing is.
func node() share.Status {
	guest := job(6, using(0.5, 3), 600)
	guest.Allocation = share.Allocation{GRES: share.GuestGRES, Mode: share.Guest, MemoryLimit: new(uint64(4))}
	guest.Kernels = &share.Kernels{Refusals: 2, WaitedSeconds: new(7.0)}
	return share.Status{Node: "n1", Driver: "535.1", GPUs: []share.GPUStatus{
		{
			UUID: "known", Name: "a \"b\"\n", Mode: "mps", MemoryBytes: 80, MemoryUsed: new(20.0), Busy: new(0.0), Watts: new(90.0),
			EnergyJoules: new(1000.0), IdleEnergyJoules: new(400.0), Shortfalls: 2, ShortfallSeconds: 30,
			Harm:   &share.Harm{Noted: map[share.NoteKind]int64{share.NoteResized: 3}, SentBack: 4, RefusedAllocations: 9, WaitedSeconds: 12},
			Guests: &share.GuestCounts{GPUSeconds: 50, GainedSeconds: 40, OwnersLostSeconds: 1},
			Jobs:   []share.JobStatus{job(1, using(0.125, 1), 0), job(2, using(0, 8), 600), job(3, using(0, 2), 5), guest},
		},
		{
			UUID: "unknown", Mode: "mig", Jobs: []share.JobStatus{job(4, nil, 600), job(5, &share.Sample{}, 600)},
			MIGInstances: []share.MIGInstance{{Profile: "1g.10gb", State: "in use"}, {Profile: "1g.10gb", State: "in use"}},
		},
	}}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func scrape(t *testing.T, status share.Status) string {
	t.Helper()
	return scrapeNaming(t, status, false)
}

func scrapeNaming(t *testing.T, status share.Status, jobs bool) string {
	t.Helper()
	server, err := Listen("127.0.0.1:0", Collector{
		Status: func() share.Status { return status }, Store: store{}, IdleAfter: func() time.Duration { return time.Minute },
		NameJobs: func() bool { return jobs },
	})
	must(t, err)
	defer server.Close()
	response, err := http.Get("http://" + server.Address() + "/metrics")
	must(t, err)
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	must(t, err)
	return string(text)
}

func readFile(t *testing.T, path string) string {
	t.Helper()
	text, err := os.ReadFile(path)
	must(t, err)
	return string(text)
}

func TestValues(t *testing.T) {
	text := scrape(t, node())
	for _, want := range []string{
		`gpu_busy_ratio{node="n1",uuid="known"} 0`,
		`gpu_allocated_ratio{node="n1",uuid="known"} 0.75`,
		`gpu_used_ratio{node="n1",uuid="known"} 0.125`,
		`gpu_idle_jobs{node="n1",uuid="known"} 1`,
		`gpu_idle_allocated_ratio{node="n1",uuid="known"} 0.25`,
		`gpu_idle_jobs{node="n1",uuid="unknown"} 0`,
		`gpu_unmeasured_jobs{node="n1",uuid="unknown"} 2`,
		`gpu_mig_instances{node="n1",profile="1g.10gb",state="in use",uuid="unknown"} 2`,
		`gpu_shortfalls_total{node="n1",uuid="known"} 2`,
		`gpu_shortfall_seconds_total{node="n1",uuid="known"} 30`,
		`outbox_runs{node="n1",state="blocked"} 1`,
		`gpu_jobs{node="n1",uuid="known"} 3`,
		`gpu_guests{node="n1",uuid="known"} 1`,
		`gpu_guest_gained_seconds_total{node="n1",uuid="known"} 40`,
		`gpu_idle_memory_bytes{node="n1",uuid="known"} 8`,
		`gpu_job_events_total{kind="resized",node="n1",uuid="known"} 3`,
		`gpu_job_events_total{kind="watchdog",node="n1",uuid="known"} 0`,
		`gpu_job_events_total{kind="idle_cancel",node="n1",uuid="known"} 0`,
		`gpu_requeued_jobs_total{node="n1",uuid="known"} 4`,
		`gpu_refused_allocations_total{node="n1",uuid="known"} 9`,
		`gpu_lost_seconds_total{cause="waiting",node="n1",uuid="known"} 12`,
	} {
		if !strings.Contains(text, "\ncotenant_"+want+"\n") {
			t.Errorf("no %s in\n%s", want, text)
		}
	}
	if found := regexp.MustCompile(`gpu_(busy|used|memory|power|\w*energy).*"unknown".*`).FindString(text); found != "" {
		t.Errorf("an unknown value is served: %s", found)
	}
}

func TestJobsAddNoSeries(t *testing.T) {
	crowded := node()
	for range 50 {
		crowded.GPUs[1].Jobs = append(crowded.GPUs[1].Jobs, job(7, nil, 0))
	}
	text := scrape(t, crowded)
	if strings.Count(text, "\n") != strings.Count(scrape(t, node()), "\n") || strings.Contains(text, "secret") || strings.Contains(text, "98765") {
		t.Errorf("jobs show in\n%s", text)
	}
}

func TestJobsAreNamedIfTheAdminAsks(t *testing.T) {
	status := node()
	status.GPUs[0].Jobs[0].Name = "a\"}\n\xff" + strings.Repeat("é", 500)
	status.GPUs[1].Jobs = append(status.GPUs[1].Jobs, status.GPUs[0].Jobs[1]) // a job on two GPUs
	text := scrapeNaming(t, status, true)
	for _, want := range []string{
		`job_name="a\"}\n?` + strings.Repeat("é", 61) + `?"`,
		`job_used_ratio{job_id="987651",node="n1",uuid="known"} 0.125`,
		`job_memory_used_bytes{job_id="987652",node="n1",uuid="unknown"} 4`,
		`job_waited_seconds_total{job_id="987656",node="n1",uuid="known"} 7`,
	} {
		if !strings.Contains(text, want) {
			t.Errorf("no %s in\n%s", want, text)
		}
	}
	if found := regexp.MustCompile(`job_(busy|used|idle|memory_used).*"98765[45]".*`).FindString(text); found != "" {
		t.Errorf("an unknown value is served: %s", found)
	}
	promtool(t, text, "check", "metrics")
}

func TestShippedFilesNameTheMetricsThatExist(t *testing.T) {
	name, text := regexp.MustCompile(`cotenant_\w+`), scrapeNaming(t, node(), true)
	for _, path := range []string{dashboardFile, rulesFile, manualFile} {
		for _, metric := range name.FindAllString(readFile(t, path), -1) {
			if !strings.Contains(text, "\n"+metric+"{") {
				t.Errorf("%s uses %s, which is not served", path, metric)
			}
		}
	}
	for _, metric := range name.FindAllString(text, -1) {
		if !strings.Contains(readFile(t, manualFile), metric) {
			t.Errorf("the manual lacks %s", metric)
		}
	}
}

func promtool(t *testing.T, input string, args ...string) {
	t.Helper()
	if _, err := exec.LookPath("promtool"); err != nil {
		t.Skip("promtool is not installed: it is in Debian's prometheus package")
	}
	command := exec.Command("promtool", args...)
	command.Stdin = strings.NewReader(input)
	if output, err := command.CombinedOutput(); err != nil {
		t.Errorf("promtool %v: %v\n%s", args, err, output)
	}
}

func TestPromtoolAcceptsTheMetrics(t *testing.T) { promtool(t, scrape(t, node()), "check", "metrics") }

func TestAlertRules(t *testing.T) {
	promtool(t, "", "test", "rules", strings.TrimSuffix(rulesFile, ".yml")+".test.yml")
}

func TestDashboardQueriesParse(t *testing.T) {
	var dashboard struct {
		Panels []struct{ Targets []struct{ Expr string } }
	}
	must(t, json.Unmarshal([]byte(readFile(t, dashboardFile)), &dashboard))
	var rules []map[string]string
	for _, panel := range dashboard.Panels {
		for _, target := range panel.Targets {
			query := strings.NewReplacer("$node", "n1", "$__rate_interval", "5m").Replace(target.Expr)
			rules = append(rules, map[string]string{"record": "panel", "expr": query})
		}
	}
	if len(rules) == 0 {
		t.Fatal("the dashboard has no queries")
	}
	text, err := json.Marshal(map[string]any{"groups": []any{map[string]any{"name": "dashboard", "rules": rules}}})
	must(t, err)
	path := filepath.Join(t.TempDir(), "queries.yml")
	must(t, os.WriteFile(path, text, 0o600))
	promtool(t, "", "check", "rules", "--lint=none", path)
}
