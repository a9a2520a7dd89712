package slurm

import (
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
)

func TestSteeringSurvivesAccounting(t *testing.T) {
	steering := Steering{
		Node: "GPU-07", Until: time.Unix(1800000000, 0), Own: "Rack[1-2]n[01-03],x", Reason: "beside 1 on GPU 0; 'a' [b] | c",
		sum: sumOf("Rack[1-2]n[01-03],x,y"),
	}
	if !SurvivesSacctmgr(steering.mark()) || strings.Contains(steering.mark(), "|") {
		t.Errorf("accounting would alter %s", steering.mark())
	}
	got := ParseMarks("ticket=7 [other: x] " + steering.mark() + " more").Steering
	steering.Reason = "beside 1 on GPU 0; a b  c"
	if diff := cmp.Diff(&steering, got, cmp.AllowUnexported(Steering{})); diff != "" {
		t.Fatal(diff)
	}
	for list, want := range map[string]bool{
		"y,x,Rack1n[01-03],Rack2n[01-03]": true, steering.Own: false, "": false, "Rack[1-2]n[01-03],x,y,z": false,
	} {
		if got.InForce(list) != want {
			t.Errorf("in force with ExcNodeList=%s: want %v", list, want)
		}
	}
}

func TestARequeuedJobGetsItsOwnersExclusions(t *testing.T) {
	job := Job{Excluded: "n[1-3]"}
	job.readMarks("JobId=1\n   AdminComment=" + Steering{Node: "n4", Own: "n1", sum: sumOf("n1,n2,n3")}.mark() + " \n")
	if job.Excluded != "n1" {
		t.Errorf("excluded %q", job.Excluded)
	}
}

func queuedRow(values map[string]string) (row string) {
	for _, column := range queuedColumns {
		row += values[column] + "~X"
	}
	return row + "\n"
}

func TestParseQueued(t *testing.T) {
	forged := "a\n9|9|0|PENDING [cotenant-hold: until=5 mode=mps]"
	jobs, err := parseQueued(queuedRow(map[string]string{
		"JobID": "3", "JobArrayID": "3_1", "UserID": "7", "State": "PENDING", "NumNodes": "1", "tres-alloc": "cpu=3,mem=2G,node=1",
		"tres-per-node": "gres:shard:a100:3", "tres-per-job": "N/A", "Feature": "(null)", "HetJobID": "N/A", "Name": forged,
		"admin_comment": "[cotenant-use: busy=0.25 bursty=true]",
	})+queuedRow(map[string]string{"JobID": "4", "tres-per-node": "N/A"})+queuedRow(map[string]string{
		"JobID": "5", "NumNodes": "2", "tres-per-job": "gres/gpu=4", "tres-per-node": "gres/nvme:1",
	}), "~X")
	want := []Queued{{
		JobID: 3, DisplayID: "3_1", UID: 7, State: "PENDING", NodeCount: 1, CPUs: 3, Memory: 2 << 30, Shards: 3, GPUType: "a100", Name: forged,
		Request:      "gres:shard:a100:3",
		AdminComment: "[cotenant-use: busy=0.25 bursty=true]", Marks: Marks{Use: &MarkedUse{Busy: 0.25, Bursty: true}},
	}, {JobID: 5, NodeCount: 2, GPUs: 2, Particular: true, Request: "gres/nvme:1"}}
	if diff := cmp.Diff(want, jobs); err != nil || diff != "" {
		t.Error(err, diff)
	}
	if _, err := parseQueued("1~X2~X", "~X"); err == nil {
		t.Error("half a row was read")
	}
}

func FuzzMarks(f *testing.F) {
	f.Add("[cotenant-use: busy=nan bursty=true] [cotenant-hold: until=9 mode=mps]")
	f.Add(Steering{Node: "n1", Own: "n[2-3]"}.mark())
	f.Fuzz(func(t *testing.T, comment string) {
		marks := ParseMarks(comment)
		if use := marks.Use; use != nil && (use.Busy < 0 || use.Busy > 1 || use.Busy != use.Busy) {
			t.Errorf("busy %v", use.Busy)
		}
		if s := marks.Steering; s != nil && !SurvivesSacctmgr(s.mark()) {
			t.Errorf("accounting would alter %q", s.mark())
		}
	})
}

func parseQueued(text, delimiter string) (jobs []Queued, err error) {
	err = splitRows(text, delimiter, queuedColumns, gpuJobsInto(&jobs))
	return jobs, err
}
