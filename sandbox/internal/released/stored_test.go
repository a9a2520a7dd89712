package released

import (
	"bytes"
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"cotenant/agent/api"
	"cotenant/agent/config"
	"cotenant/agent/jobdir"
	"cotenant/agent/meter"
	"cotenant/agent/share"
	"cotenant/agent/slurm"
	"cotenant/agent/summary"
	"cotenant/db"
	"cotenant/sandbox/emu/emutest"
)

func TestMain(m *testing.M) {
	time.Local = time.UTC // as it was when the fixtures were written
	m.Run()
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// folder holds one release's fixtures.
type folder string

func eachRelease(t *testing.T, test func(*testing.T, folder)) {
	dumps, _ := filepath.Glob("testdata/*/sacct.txt")
	if len(dumps) == 0 {
		t.Fatal("no release is pinned")
	}
	for _, dump := range dumps {
		dir := filepath.Dir(dump)
		t.Run(filepath.Base(dir), func(t *testing.T) { test(t, folder(dir)) })
	}
}

func (f folder) path(name string) string { return filepath.Join(string(f), name) }

func (f folder) read(t *testing.T, name string) []byte {
	t.Helper()
	content, err := os.ReadFile(f.path(name))
	must(t, err)
	return content
}

// copyOf is for what today's code may write to.
func (f folder) copyOf(t *testing.T, name string) string {
	dir := t.TempDir()
	must(t, os.CopyFS(dir, os.DirFS(f.path(name))))
	return dir
}

// wantAllOf checks that a value, as JSON, holds everything that a fixture does.
func (f folder) wantAllOf(t *testing.T, name string, value any) {
	t.Helper()
	now, err := json.Marshal(value)
	must(t, err)
	lost, err := LostValues(f.read(t, name), now)
	must(t, err)
	for _, loss := range lost {
		t.Errorf("%s: %s", name, loss)
	}
}

func TestWhatCountsAsALoss(t *testing.T) {
	const then = `{"a": 1, "list": [{"b": "x"}], "unknown": null}`
	for now, want := range map[string][2]int{
		`{"a": 1, "list": [{"b": "x", "new": 1}], "unknown": null, "new": 2}`: {0, 0},
		`{"a": 2, "list": [{"b": null}], "unknown": 3}`:                       {3, 0},
		`{"a": 1, "list": [{"c": "x"}], "unknown": null}`:                     {1, 1},
		`{"a": "1", "list": []}`:                                              {3, 3},
	} {
		values, _ := LostValues([]byte(then), []byte(now))
		fields, _ := LostFields([]byte(then), []byte(now))
		if len(values) != want[0] || len(fields) != want[1] {
			t.Errorf("%s loses the values %q and the fields %q", now, values, fields)
		}
	}
}

func TestEveryFieldOfAMessageSurvives(t *testing.T) {
	eachRelease(t, func(t *testing.T, release folder) {
		for name, value := range map[string]any{
			"request": new(api.Request), "reply": new(api.Reply), "offer": new(share.Offer), "run": new(share.Run),
			"outbox-entry": new(db.Entry),
			"slurm-job":    new(slurm.Job), // the jobs that wait for room are stored under its Go names
		} {
			name = "forms/" + name + ".json"
			must(t, json.Unmarshal(release.read(t, name), value))
			release.wantAllOf(t, name, value)
		}
	})
}

func TestThePluginGetsTheRecordsThatItKnows(t *testing.T) {
	eachRelease(t, func(t *testing.T, release folder) {
		var reply api.Reply
		must(t, json.Unmarshal(release.read(t, "forms/reply.json"), &reply))
		now := bytes.Split(reply.Records(), []byte{0})
		for record := range bytes.SplitSeq(release.read(t, "forms/reply.records"), []byte{0}) {
			if !slices.ContainsFunc(now, func(other []byte) bool { return bytes.Equal(record, other) }) {
				t.Errorf("the record %q is gone", record)
			}
		}
	})
}

func TestWordsThatAreStoredOrSent(t *testing.T) {
	for now, then := range map[any]string{
		share.Auto: "auto", share.MPS: "mps", share.MIG: "mig", share.Timeslice: "timeslice",
		share.Whole: "whole", share.Observed: "observed", share.Unenforced: "unenforced",
		share.Fixed: "fixed", share.Elastic: "elastic", share.Uncapped: "none",
		share.NoteMode: "mode", share.NoteNotEnforced: "not_enforced", share.NoteFarCPUs: "far_cpus",
		share.NoteOutOfMemory: "out_of_memory", share.NoteWatchdog: "watchdog", share.NoteOwnFault: "own_fault",
		share.NoteNeighbourFault: "neighbour_fault", share.NoteGrowth: "growth", share.NoteRefused: "refused",
		api.Prolog: "prolog", api.Epilog: "epilog", api.StepStart: "step_start", api.TaskStart: "task_start",
		api.StepEnd: "step_end", api.Status: "status", api.Runs: "runs", api.OwnGrant: "own_grant",
	} {
		if reflect.ValueOf(now).String() != then {
			t.Errorf("%q has become %q", then, now)
		}
	}
}

func TestTheDatabaseOpensWhole(t *testing.T) {
	eachRelease(t, func(t *testing.T, release folder) {
		store, err := db.Open(filepath.Join(release.copyOf(t, "state"), "cotenant.db"))
		must(t, err)
		defer store.Close()
		page, err := store.Runs(t.Context(), share.Query{}, db.Visibility{All: true})
		must(t, err)
		release.wantAllOf(t, "runs.json", page.Runs)
		release.wantAllOf(t, "forms/run.json", page.Runs[len(page.Runs)-1])

		samples, err := store.Samples(t.Context(), page.Runs[0].Key)
		must(t, err)
		release.wantAllOf(t, "samples.json", samples)
		waiters, err := store.LoadState(t.Context(), "waiters")
		must(t, err)
		release.wantAllOf(t, "waiters.json", json.RawMessage(waiters))

		open, err := store.OpenRuns(t.Context())
		if want := slices.DeleteFunc(page.Runs, func(run share.Run) bool { return run.End != nil }); err != nil || len(open) != len(want) {
			t.Errorf("%d of %d open runs: %v", len(open), len(want), err)
		}
		if entries, err := store.EntriesAfter(t.Context(), 0, 100); err != nil || len(entries) == 0 {
			t.Errorf("the outbox has %d entries: %v", len(entries), err)
		}
	})
}

func TestASummaryIsReadAndWrittenAsBefore(t *testing.T) {
	eachRelease(t, func(t *testing.T, release folder) {
		runs, err := summary.Decode(string(release.read(t, "forms/summary.txt")))
		must(t, err)
		release.wantAllOf(t, "forms/summary.json", runs)

		// A released reader skips new keys, and new values at the end of a key's. It skips the headline too.
		var run share.Run
		must(t, json.Unmarshal(release.read(t, "forms/run.json"), &run))
		now := " " + strings.NewReplacer(")", ",", " ", ", ").Replace(summary.Encode(run))
		for pair := range strings.FieldsSeq(strings.Replace(string(release.read(t, "forms/summary.txt")), ")", "", 1)) {
			if !strings.HasPrefix(pair, "peak=") && !strings.Contains(now, " "+pair+",") {
				t.Errorf("%s is missing from %s", pair, summary.Encode(run))
			}
		}
	})
}

func TestADumpOfSacctGivesTheSameJobs(t *testing.T) {
	eachRelease(t, func(t *testing.T, release folder) {
		cmd := exec.Command(emutest.Product(t, "cotenant"), "jobs", "--from", release.path("sacct.txt"), "-D", "--json")
		cmd.Env = []string{"TZ=UTC", "COTENANT_CONFIG=" + release.path("cotenant.yaml")}
		output, err := cmd.Output()
		must(t, err)
		release.wantAllOf(t, "sacct-jobs.json", json.RawMessage(output))
	})
}

func TestTheSettingsFileStillLoads(t *testing.T) {
	eachRelease(t, func(t *testing.T, release folder) {
		_, err := config.Load(release.path("cotenant.yaml"))
		must(t, err)
	})
}

func TestTheRunDirectoryIsUnderstood(t *testing.T) {
	eachRelease(t, func(t *testing.T, release folder) {
		runDir := release.copyOf(t, "run")
		for id, mode := range map[uint32]share.Mode{5: share.MPS, 6: share.Timeslice, 8: share.MIG} {
			dir := jobdir.For(runDir, id)
			grant, _ := dir.ReadGrant()
			release.wantAllOf(t, strings.Replace(string(dir), runDir, "run", 1)+"/grant", grant)
			if steps := dir.Steps(); grant.Mode != mode || len(steps) == 0 || !strings.Contains(steps[0].Cgroups, "step_batch") {
				t.Errorf("job %d has the mode %q and the steps %v", id, grant.Mode, steps)
			}
			page, err := meter.Open(dir.Meter(), meter.Settings{})
			must(t, err)
			if reading, err := page.Read(); err != nil || reading.Launches == 0 || reading.MemoryPeak < share.GiB {
				t.Errorf("the meter of job %d reads %+v, %v", id, reading, err)
			}
			must(t, page.Close())
		}
		if options := jobdir.For(runDir, 13).ReadOptions(); options != (share.Options{Limit: "40%"}) {
			t.Errorf("job 13 has the options %+v", options)
		}
		if endings := jobdir.Endings(runDir); len(endings) != 1 || endings[0].JobID != 7 {
			t.Errorf("the endings are %+v", endings)
		}
	})
}
