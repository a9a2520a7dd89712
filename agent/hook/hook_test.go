package hook

import (
	"context"
	"encoding/json"
	"os"
	"path/filepath"
	"reflect"
	"regexp"
	"strings"
	"testing"
	"time"

	"cotenant/agent/api"
	"cotenant/agent/jobdir"
	"cotenant/agent/share"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestEveryOptionOfThePluginHasItsField(t *testing.T) {
	source, err := os.ReadFile("../../spank/options.c")
	must(t, err)
	table := regexp.MustCompile(`\{\.name = "gpu-([a-z]+)",( \.arginfo)?`).FindAllStringSubmatch(string(source), -1)
	if fields := reflect.TypeFor[share.Options]().NumField(); len(table) != fields {
		t.Errorf("the plugin has %d options, and share.Options has %d fields", len(table), fields)
	}
	for _, option := range table {
		key, want := option[1], `"given"`
		if option[2] == "" {
			want = "true"
		}
		var fromStep share.Options
		must(t, json.Unmarshal([]byte(`{"`+key+`":`+want+`}`), &fromStep))
		variables := map[string]string{"SPANK_COTENANT_" + strings.ToUpper(key): "given"}
		fromProlog := optionsFrom(func(name string) string { return variables[name] })
		if fromStep == (share.Options{}) || key != "share" && fromProlog != fromStep {
			t.Errorf("--gpu-%s gives %+v in a step and %+v in the prolog", key, fromStep, fromProlog)
		}
	}
}

// slowAgent answers each request once the brief timeout has well passed, and returns its run directory.
func slowAgent(t *testing.T, requests chan<- api.Request) string {
	runDir, err := os.MkdirTemp("", "hook") // a socket's path must be short
	must(t, err)
	t.Cleanup(func() { os.RemoveAll(runDir) })
	t.Setenv("COTENANT_CONFIG", filepath.Join(runDir, "cotenant.yaml"))
	must(t, os.WriteFile(os.Getenv("COTENANT_CONFIG"), []byte("run_dir: "+runDir), 0o600))
	listener, err := api.Listen(api.Socket(runDir))
	must(t, err)
	go api.Serve(t.Context(), listener, func(_ context.Context, _ api.Caller, request api.Request) (api.Reply, error) {
		requests <- request
		time.Sleep(3 * briefTimeout)
		return api.Reply{}, nil
	})
	return runDir
}

func slurmdSets(name string) string {
	return map[string]string{"SLURM_JOB_ID": "7", "SLURM_JOB_GPUS": "0", "SPANK_COTENANT_LIMIT": "30%"}[name]
}

func TestOnlyTheEpilogOfAJobWithLimitsWaitsForASlowAgent(t *testing.T) {
	for mode, waits := range map[share.Mode]bool{"": false, share.Whole: false, share.Observed: false, share.MIG: true} {
		requests := make(chan api.Request, 1)
		runDir := slowAgent(t, requests)
		if dir := jobdir.For(runDir, 7); mode != "" {
			must(t, dir.Create())
			must(t, dir.WriteGrant(share.Grant{Mode: mode}))
		}
		err := Script(api.Epilog, slurmdSets)
		began, endings := (<-requests).Time, jobdir.Endings(runDir)
		switch {
		case waits != (err == nil) || waits != (len(endings) == 0) || began.IsZero():
			t.Errorf("mode %q: error %v, endings %v, began %v", mode, err, endings, began)
		case !waits && endings[0].Time.Sub(began).Abs() > time.Millisecond:
			t.Errorf("mode %q: the epilog began at %v, and noted %v", mode, began, endings[0].Time)
		}
	}
}
