package main

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"cotenant/agent/share"
	"cotenant/cmd/fleet/fleettest"
)

// twoOfThree is a cluster on which jobs 1 and 2 have sent figures, job 3 has not, and a hidden job holds half of the second GPU.
func twoOfThree() cluster {
	idle := quarterRun(2, share.Timeslice, 0)
	return cluster{Nodes: []node{{Name: "n1", Taken: []int{4, 6}}, {Name: "n2", Taken: []int{0}}}, Jobs: []job{
		fleettest.RunningJob(quarterRun(1, share.Timeslice, 0.2), 30*time.Minute), fleettest.RunningJob(idle, 10*time.Minute),
		{"JobID": "3", "State": "RUNNING", "NodeList": "n1", "tres-per-node": "gres:shard:2", "UserName": "bob", "StartTime": fmt.Sprint(time.Now().Unix())},
	}}
}

func TestLiveViewsCoverTheClusterWithAges(t *testing.T) {
	fleettest.NewHost(t).Slurm(twoOfThree())
	printed(t, "status", "n1 nvidia0 NVIDIA A100-SXM4-80GB timeslice 2 50% 20% 8.0 GiB of 80.0 GiB - 30 min", "shared 1+ 75% - - of 80.0 GiB",
		"n2 nvidia0 NVIDIA A100-SXM4-80GB idle 0 0% -", "2 train ada 25% none 0% 4.0 GiB of 19.5 GiB - of 2 10 min", "n1 3 train bob 25% - - - of 19.5 GiB")
	printed(t, "status --json", `"source": "slurm"`, `"age_seconds": 180`, `"unreported_jobs": [ { "job_id": 3,`)
	printed(t, "top", "30 min", "no figures have come yet")
	printed(t, "idle --for 30m", "2 train ada n1 01:00:00 0.25 4.0 GiB of 19.5 GiB 2 10 min", "Job 3 of bob on n1: unknown")
	for command, unwanted := range map[string]string{"status -w n2": "n1", "status -u ada": "n2", "idle -u bob": "ada"} {
		if out := printed(t, command); strings.Contains(out, unwanted) {
			t.Errorf("%s:\n%s", command, out)
		}
	}
}

func TestAFullShareIsNotShownPastItsLimit(t *testing.T) {
	held, limit := fleettest.Run(fleettest.Spec{Shards: 2, Length: time.Hour}).Allocations[0], 19.5*float64(share.GiB)
	full := share.JobStatus{Allocation: held, IdleSeconds: 60, Now: &share.Sample{GPUBusy: new(0.0), GPUMemory: new(limit + 4e8), GPUAllocated: &limit}}
	fleettest.NewHost(t).Agent(share.Status{Node: "n1", GPUs: []share.GPUStatus{{Jobs: []share.JobStatus{full}}}}, nil)
	for _, command := range []string{"status", "top", "idle"} {
		printed(t, command, "19.5 GiB of 19.5 GiB")
	}
}

func TestAnAgentsAnswerReplacesWhatItPublished(t *testing.T) {
	host := fleettest.NewHost(t)
	host.Slurm(twoOfThree())
	host.Agent(share.Status{Node: "n1", GPUs: []share.GPUStatus{{Device: "fresh"}}}, nil)
	if here, all := printed(t, "status", "fresh"), printed(t, "status --all", "fresh", "n2"); strings.Contains(here, "n2") || strings.Contains(all, "train") {
		t.Errorf("this node:\n%s\nall:\n%s", here, all)
	}
}

func TestReportOnARunningJob(t *testing.T) {
	c := twoOfThree()
	fleettest.NewHost(t).Slurm(c)
	if out := printed(t, "report 1", "sent them 30 min ago", "20% of the time", "judging by the run so far", "job 2 of ada"); strings.Contains(out, "Coverage") {
		t.Errorf("the time since the figures counts as unmeasured:\n%s", out)
	}
	printed(t, "report 3", "has sent no figures yet")
	t.Setenv("SLURM_JOB_ID", "2")
	printed(t, "report --json", `"job_id": 2,`, `"idle": true`, `"age_seconds": 60`)

	c.Jobs[0]["RestartCnt"] = "1"
	fleettest.NewHost(t).Slurm(c)
	printed(t, "report 1", "has sent no figures yet")
}

func TestReportSaysWhyAJobWasSlow(t *testing.T) {
	spec := fleettest.Spec{ID: 5, Shards: 2, Mode: share.MPS, Offset: 10 * time.Hour, Length: time.Hour, Busy: 0.5}
	slow := fleettest.Run(spec)
	slow.Usage.Neighbours = &share.Neighbours{
		Seconds: 1800, Most: 2, Spans: []share.Span{{From: 1800, To: 3600}},
		Alone: share.Pace{Seconds: 1800, Launches: 1000}, Beside: share.Pace{Seconds: 1800, Launches: 600},
	}
	other := func(id uint32, name string, gpu int, offset time.Duration) string {
		run := fleettest.Run(fleettest.Spec{ID: id, GPU: gpu, Shards: 4, Offset: offset, Length: 40 * time.Minute, Busy: 0.9})
		run.Name = name
		return fleettest.Row(run)
	}
	fleettest.NewHost(t).Sacct(other(1, "train", 0, 0), other(2, "train", 0, time.Hour), other(3, "unlike", 0, 2*time.Hour), fleettest.Row(slow),
		other(6, "beside", 0, spec.Offset+30*time.Minute), other(7, "elsewhere", 1, spec.Offset), other(8, "train", 0, 20*time.Hour))
	from := slow.Start.Add(30 * time.Minute).Local().Format(time.TimeOnly)
	out := printed(t, "report 5", "Up to 2 at once, for 30 min, from "+from, "ran at 60% of its speed alone, and it lost 12 min, 20% of the run",
		"job 6 of ada (beside): 50% of a GPU, busy 90%, for 30 min", "jobs that you may not see", "last 2 jobs of this name typically took 40 min, on 50% of a GPU. This one took 1.5 times")
	if strings.Contains(out, "elsewhere") {
		t.Errorf("a job on another GPU is no neighbour:\n%s", out)
	}
}

func TestJobsWithNoNameOfTheirOwnAreNotCompared(t *testing.T) {
	var rows []string
	for id, name := range []string{"wrap", "train", "wrap", "train"} {
		run := fleettest.Run(fleettest.Spec{ID: uint32(id + 1), Shards: 2, Offset: time.Duration(id) * 2 * time.Hour, Length: time.Hour, Busy: 0.5})
		run.Name = name
		rows = append(rows, fleettest.Row(run))
	}
	fleettest.NewHost(t).Sacct(rows...)
	printed(t, "report 4", "of this name")
	if out := printed(t, "report 3"); strings.Contains(out, "of this name") {
		t.Errorf("two jobs of --wrap need not be alike:\n%s", out)
	}
}

func TestAnArrayHasOneReport(t *testing.T) {
	var rows []string
	for task := range 8 {
		spec := fleettest.Spec{ID: uint32(41 + task), Shards: 4, Length: time.Hour, Busy: 0.05, MemoryGiB: 3}
		switch task {
		case 2:
			spec.MemoryGiB = 14
		case 5:
			spec.Length = 3 * time.Hour
		}
		run := fleettest.Run(spec)
		run.DisplayID = fmt.Sprint("41_", task)
		rows = append(rows, fleettest.Row(run))
	}
	host := fleettest.NewHost(t)
	host.Sacct(rows...)
	host.Slurm(cluster{Jobs: []job{{"JobID": "41", "JobArrayID": "41_[8-9]"}}})
	out := printed(t, "report --array 41", "10: 8 COMPLETED, 2 PENDING", "GPU memory peak 3.0 GiB 3.0 GiB 14.0 GiB 8",
		"Outliers 41_2 peaked at 14.0 GiB of GPU memory 41_5 ran for 3 h Next time", "--gres=shard:2", "8 of 10 tasks")
	if strings.Count(out, "#SBATCH") != 1 {
		t.Errorf("want one line of advice:\n%s", out)
	}
	printed(t, "report 41_[0-1,9] --json", `"tasks": 3,`, `"outliers": []`)
	printed(t, "report 41", "Job 41_0", "report --array 41")
}

// BenchmarkLogin runs the built command against scripts that replay a made-up cluster, and those scripts by themselves.
func BenchmarkLogin(b *testing.B) {
	const nodes, jobs = 1000, 20000
	host := fleettest.NewHost(b)
	host.Slurm(fleettest.BusyCluster(nodes, jobs))
	b.Run("the scripts alone", func(b *testing.B) {
		fleettest.Time(b, "/bin/sh", "done", "-c", "cd "+host.SlurmBinDir+"; cat node; sed 's/|/~DELIMITER123/g' queue; echo done")
	})
	for _, c := range [][2]string{{"avail", "--gpu-share="}, {fmt.Sprint("explain ", jobs), "spread over"}, {"top --once", "n1000 nvidia7"}} {
		b.Run(strings.Fields(c[0])[0], func(b *testing.B) { fleettest.Time(b, "../../bin/cotenant", c[1], strings.Fields(c[0])...) })
	}
}
