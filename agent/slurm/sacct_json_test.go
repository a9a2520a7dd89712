package slurm

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
)

// The same two jobs, in the forms of Slurm 22.05 and of 23.11 and later.
const (
	oldJSONJobs = `{"job_id": 45, "name": "jobs", "user": "bob", "nodes": "n[1,3]", "comment": {"administrator": "ours", "job": null},
	"array": {"job_id": 42, "task_id": 0}, "het": {"job_id": 0, "job_offset": null}, "state": {"current": "CANCELLED"},
	"time": {"submission": 1772323000, "eligible": 1772323000, "start": 1772323000, "end": 1772323700, "elapsed": 600, "suspended": 0},
	"tres": {"allocated": [{"type": "cpu", "name": null, "count": 8}, {"type": "mem", "count": 1024}, {"type": "energy", "count": null},
		{"type": "gres", "name": "cpu", "count": 2}, {"type": "gres", "name": "gpu:a100", "count": 2}]},
	"steps": [{"time": {"elapsed": 300}, "tasks": {"count": 2}, "tres": {"requested": {"total": [
		{"type": "mem", "count": 99999999999}, {"type": "gres", "name": "gpuutil", "count": 100}, {"type": "gres", "name": "gpumem", "count": 4096}]}}}]},
	{"job_id": 51, "nodes": "None assigned", "array": {"job_id": 0, "task_id": null}, "het": {"job_id": 50, "job_offset": 1},
	"state": {"current": "PENDING"}, "time": {"start": 0, "end": 0, "elapsed": 0}, "tres": {"allocated": []}}`

	newJSONJobs = `{"job_id": 45, "name": "jobs", "user": "bob", "nodes": "n[1,3]", "comment": {"administrator": "ours", "job": ""},
	"array": {"job_id": 42, "task_id": {"set": true, "infinite": false, "number": 0}},
	"het": {"job_id": 0, "job_offset": {"set": false, "infinite": false, "number": 0}}, "state": {"current": ["CANCELLED", "COMPLETING"]},
	"time": {"submission": 1772323000, "eligible": 1772323000, "start": 1772323100, "end": 1772323700, "elapsed": 600},
	"tres": {"allocated": [{"type": "cpu", "name": "", "count": 8}, {"type": "mem", "count": 1024}, {"type": "energy", "count": -2},
		{"type": "gres", "name": "gpu:a100", "count": 2}]},
	"steps": [{"time": {"elapsed": 300, "start": {"set": true, "number": 1772323100}}, "tasks": {"count": 2}, "tres": {"requested": {"total": [
		{"type": "gres", "name": "gpuutil", "count": 100}, {"type": "gres", "name": "gpumem", "count": 4096}]}}}]},
	{"job_id": 51, "nodes": "None assigned", "array": {"job_id": 0, "task_id": {"set": false, "number": 0}},
	"het": {"job_id": 50, "job_offset": {"set": true, "number": 1}}, "state": {"current": ["PENDING"]}, "time": {"elapsed": 0}}`
)

func jsonDump(jobs string) string {
	return `{"meta": {"jobs": ["not these"]}, "errors": [], "jobs": [` + jobs + `], "warnings": []}` + "\n"
}

func TestEachReleasesJSONReadsAlike(t *testing.T) {
	want := []Record{{
		JobID: 45, DisplayID: "42_0", Name: "jobs", User: "bob", State: "CANCELLED", NodeList: "n[1,3]", Comment: "ours", AdminComment: "ours",
		Submit: time.Unix(1772323000, 0), Start: time.Unix(1772323100, 0), End: time.Unix(1772323700, 0), ElapsedSeconds: new(600.0),
		Alloc: TRES{CPUs: 8, Memory: 1 << 30, GPUs: 2, GPUType: "a100"}, GPUBusy: new(0.25), GPUMemoryPeak: new(4096.0),
	}, {JobID: 51, DisplayID: "50+1", State: "PENDING", ElapsedSeconds: new(0.0)}}
	running, _, _ := strings.Cut(newJSONJobs, ",\n\t{\"job_id\": 51")
	for name, text := range map[string]string{
		"22.05":              jsonDump(oldJSONJobs),
		"23.11":              jsonDump(newJSONJobs),
		"a mark and CRLF":    "\ufeff" + strings.ReplaceAll(jsonDump(newJSONJobs), "\n", "\r\n"),
		"a title":            "$ sacct --json\n\n" + jsonDump(newJSONJobs),
		"dumps that overlap": jsonDump(running) + jsonDump(oldJSONJobs),
	} {
		if got, bad := readDump(t, text); !cmp.Equal(got, want) || len(bad) > 0 {
			t.Errorf("%s: bad entries %v, and %s", name, bad, cmp.Diff(want, got))
		}
	}
}

func TestABadEntryInJSONCostsOnlyItself(t *testing.T) {
	records, bad := readDump(t, jsonDump(`{"job_id": "x"}, {}, 7, `+newJSONJobs))
	if len(records) != 2 || !slices.Equal(bad, []int{1, 2, 3}) {
		t.Errorf("read %d jobs; bad entries %v", len(records), bad)
	}
}

func TestJSONThatIsCutShortIsRefused(t *testing.T) {
	whole := jsonDump(newJSONJobs)
	for end := range strings.LastIndex(whole, `], "warnings"`) + 1 {
		if err := (Dump{}).Read(strings.NewReader(whole[:end]), func(Record) error { return nil }); !strings.Contains(fmt.Sprint(err), "save it") {
			t.Fatalf("cut at %d: %v", end, err)
		}
	}
}

func TestJSONInACommentIsNoDump(t *testing.T) {
	records, _ := readDump(t, "JobID|Comment|AllocTRES\n7|a\n"+`{"jobs": []}|gres/gpu=1`+"\n")
	if len(records) != 1 || records[0].Alloc.GPUs != 1 {
		t.Errorf("got %+v", records)
	}
}
