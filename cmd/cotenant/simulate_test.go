package main

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"cotenant/agent/pack/fill"
	"cotenant/agent/pack/replay"
	"cotenant/cmd/fleet/fleettest"
)

const (
	podsHeader = "cpu_milli,memory_mib,num_gpu,gpu_milli\n"
	twoGPUs    = "sn,cpu_milli,memory_mib,gpu,model\nn1,8000,1000,2,T4\n"
)

func TestSimulateFill(t *testing.T) {
	page := filepath.Join(t.TempDir(), "fill.html")
	got := decodeOutput[fill.Result](t, "simulate", "fill", "--jobs", savedAs(t, "j.csv", podsHeader+"1000,1,1,400\n"),
		"--nodes", savedAs(t, "n.csv", twoGPUs), "--policy", "cotenant", "--seed", "3", "--html", page)
	if html, _ := os.ReadFile(page); got.Allocated != 80 || got.Basis != "simulated" || !strings.Contains(string(html), "<polyline") {
		t.Errorf("got %+v\n%s", got, html)
	}
}

// queuedJobs is ten runs of one job that ran one after another. Nine were submitted when the first had ended.
func queuedJobs(t *testing.T) string {
	dump := "JobID|JobName|User|Submit|Start|End|AllocTRES\n"
	for i := range 10 {
		dump += fmt.Sprintf("%d|train|ann|2026-01-01T%02d:00:00|2026-01-01T%02d:00:00|2026-01-01T%02d:00:00|cpu=4,gres/gpu=1\n", i+1, min(2*i, 2), min(2*i, i+1), min(2*i, i+1)+1)
	}
	return savedAs(t, "jobs.txt", dump)
}

func TestSimulateASitesDump(t *testing.T) {
	args := []string{"simulate", "replay", "--from", queuedJobs(t), "--gpus-per-node", "1"}
	unknown := decodeOutput[replay.Report](t, args...)
	if got := unknown.Result(replay.Cotenant); got.Completion != 4.6*3600 || got.Shared != 0 || got.Energy != nil {
		t.Errorf("jobs of unknown use: got %+v", got)
	}
	light := decodeOutput[replay.Report](t, append(args, "--assume-busy", "20%", "--assume-memory", "8G")...)
	if got := light.Result(replay.Cotenant); got.Completion > 3*3600 || got.Shared != 9 || !strings.Contains(fmt.Sprint(light.Assumptions), "For 10 jobs the busy share or") {
		t.Errorf("light jobs: got %+v", light)
	}
}

func TestSimulateWithSlurmsOwnFigures(t *testing.T) {
	dump := savedAs(t, "jobs.txt", "JobID|User|Start|End|NTasks|AllocTRES|TRESUsageInMax|TRESUsageInTot\n"+
		"1|ann|2026-01-01T08:00:00|2026-01-01T09:00:00||gres/gpu=1||\n"+
		"1.batch||2026-01-01T08:00:00|2026-01-01T09:00:00|1|gres/gpu=1|gres/gpumem=12G,gres/gpuutil=20|gres/gpumem=12G,gres/gpuutil=20\n")
	report := decodeOutput[replay.Report](t, "simulate", "replay", "--from", dump)
	if report.Result(replay.Spread).Shared != 1 || !strings.Contains(fmt.Sprint(report.Assumptions), "highest sample") {
		t.Errorf("got %+v", report)
	}
}

// twoPools has a user who runs one light job again and again on A100s, four at a time after the first three,
// and one job of four V100s that waited an hour.
func twoPools(t *testing.T) string {
	dump := "JobID|JobName|User|Partition|Submit|Start|End|AllocTRES\n" +
		"99|wide|bob|gpu|2026-01-01T00:00:00|2026-01-01T01:00:00|2026-01-01T09:00:00|cpu=4,gres/gpu=4,gres/gpu:v100=4\n"
	for i := range 43 {
		hour := min(i, 3) + max(i-3, 0)/4*2
		dump += fmt.Sprintf("%d|train|ann|gpu|2026-01-01T%02d:00:00|2026-01-01T%02[2]d:00:00|2026-01-01T%02[2]d:50:00|cpu=4,gres/gpu=1,gres/gpu:a100=1\n", i+1, hour)
	}
	return savedAs(t, "jobs.txt", dump)
}

func TestSimulateKeepsPoolsApart(t *testing.T) {
	args := []string{"simulate", "replay", "--from", twoPools(t), "--gpus-per-node", "1", "--assume-busy", "1%", "--assume-memory", "30G"}
	report := decodeOutput[replay.Report](t, args...)
	if len(report.Pools) != 2 || report.GPUs != 8 || report.Result(replay.OneGPUAuto).Shrunk.Jobs != 40 {
		t.Fatalf("got %+v", report)
	}
	if v100 := report.Pools[1]; v100.Name != "gpu/v100" || v100.GPUs != 4 || *v100.RealWait != 3600 || v100.Wait != 0 {
		t.Errorf("got %+v", v100)
	}
	if whole := *report.Result(replay.Whole).GPUsNeeded; whole != 8 {
		t.Errorf("%d whole GPUs would do", whole)
	}
	small := decodeOutput[replay.Report](t, append(args, "--pool", "GPU/a100=2:32G")...)
	if a100 := small.Pools[0]; a100.GPUs != 2 || a100.Wait == 0 || small.Result(replay.OneGPUAuto).Shrunk.Jobs != 0 {
		t.Errorf("on two GPUs that the job fills: got %+v", a100)
	}
	out, _, err := invoke(t, args...)
	for _, want := range []string{"40 jobs would get a share", "SIMULATED WAIT", "Pool gpu/a100", "60 min"} {
		if err != nil || !strings.Contains(strings.Join(strings.Fields(out), " "), want) {
			t.Errorf("%v; no %q in\n%s", err, want, out)
		}
	}
}

func TestSimulateCountsEachGPUOnce(t *testing.T) {
	recorded := fleettest.Run(fleettest.Spec{ID: 1, Shards: 2, Length: time.Hour})
	dump := fleettest.Header + "\n" + fleettest.Row(recorded) + "\n"
	for i, job := range []struct {
		partition, node, tres string
		hour                  int64
	}{
		{"gpu", "n1", "shard=2", 0}, {"gpu", "n1", "shard=2", 0}, {"short", "n1", "shard=2", 0}, // with no summary
		{"gpu", "n1", "gpu=1", 1}, {"gpu", "n2", "gpu=1", 2}, {"short", "n1", "gpu:A100=1", 3}, {"gpu", "n3", "gpu:v100=1", 0}, {"gpu", "n3", "gpu=1", 1},
	} {
		start := fleettest.Epoch.Unix() + 3600*job.hour
		dump += fmt.Sprintf("%d|%[1]d|x|example|ada|physics|%s|COMPLETED|%d|%[3]d|%d|3600|%s|gres/%s|\n", i+2, job.partition, start, start+3600, job.node, job.tres)
	}
	report := decodeOutput[replay.Report](t, "simulate", "replay", "--from", savedAs(t, "jobs.txt", dump), "--gpus-per-node", "1")
	var got []string
	for _, pool := range report.Pools {
		got = append(got, fmt.Sprint(pool.Name, " ", pool.GPUs, pool.Jobs))
	}
	if fmt.Sprint(got) != "[gpu+short/a100 1 7 gpu/v100 1 2]" {
		t.Errorf("the pools, with their GPUs and jobs, are %q", got)
	}
}

func TestPredictAndSimulateNameTheCure(t *testing.T) {
	nodes, dump := savedAs(t, "n.csv", twoGPUs), queuedJobs(t)
	fillWith := func(rows string, more ...string) []string {
		return append([]string{"simulate", "fill", "--nodes", nodes, "--jobs", savedAs(t, "j.csv", podsHeader+rows)}, more...)
	}
	for want, args := range map[string][]string{
		"line 2: thread_pct":      {"predict", "speed", savedAs(t, "m.csv", "mix,gpu_busy_pct,thread_pct\n1,50,0\n")},
		`no column "series"`:      {"predict", "demand", nodes},
		"no measured speed":       {"predict", "fit", savedAs(t, "m.csv", "mix,gpu_busy_pct,thread_pct,speed\n1,50,100,\n")},
		"unknown command":         {"predict", "sped"},
		"use cotenant, fgd":       fillWith("1,1,1,500\n", "--policy", "best"),
		"1000 for a job with":     fillWith("1,1,2,500\n"),
		"no job asks for a GPU":   fillWith(""),
		"either --from":           {"simulate", "replay"},
		"solo.csv":                {"simulate", "replay", "--data", t.TempDir()},
		"applies only with":       {"simulate", "replay", "--from", dump, "--seeds", "3"},
		"--assume-busy":           {"simulate", "replay", "--from", dump, "--assume-busy", "0.4"},
		"has gpu/a100, gpu/v100":  {"simulate", "replay", "--from", twoPools(t), "--pool", "gpu=4"},
		"as in gpu/a100=64":       {"simulate", "replay", "--from", dump, "--pool", "all"},
		"asks for 4 GPUs":         {"simulate", "replay", "--from", twoPools(t), "--gpus", "3"},
		"--gpus must be from 1 t": {"simulate", "replay", "--from", dump, "--gpus", "0"},
	} {
		if _, _, err := invoke(t, args...); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%v: got %v, want %q", args, err, want)
		}
	}
}
