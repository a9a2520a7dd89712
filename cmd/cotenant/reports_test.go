package main

import (
	"bytes"
	"context"
	"encoding/csv"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"cotenant/agent/api"
	"cotenant/agent/share"
	"cotenant/cmd/fleet/fleettest"
	"cotenant/db/packed"
)

func invoke(t *testing.T, args ...string) (stdout, stderr string, err error) {
	t.Helper()
	var out, complaints bytes.Buffer
	root := rootCommand()
	root.SetArgs(args)
	root.SetOut(&out)
	root.SetErr(&complaints)
	err = root.ExecuteContext(t.Context())
	return out.String(), complaints.String(), err
}

// printed runs a command, and checks that its output has each of the wanted texts, spaces aside.
func printed(t *testing.T, command string, want ...string) string {
	t.Helper()
	out, _, err := invoke(t, strings.Fields(command)...)
	if err != nil {
		t.Fatalf("%s: %v", command, err)
	}
	for _, text := range want {
		if !strings.Contains(strings.Join(strings.Fields(out), " "), text) {
			t.Errorf("%s lacks %q:\n%s", command, text, out)
		}
	}
	if strings.Contains(command, "--json") && !json.Valid([]byte(out)) {
		t.Errorf("%s is not JSON:\n%s", command, out)
	}
	return out
}

func quarterRun(id uint32, mode share.Mode, busy float64) share.Run {
	return fleettest.Run(fleettest.Spec{ID: id, Shards: 2, Mode: mode, Length: time.Hour, Busy: busy, MemoryGiB: 4})
}

func TestReportSeparatesBusyTimeFromShareUsed(t *testing.T) {
	fleettest.NewHost(t).Node("n1", quarterRun(1, share.MPS, 0.98), quarterRun(2, share.Timeslice, 0.5), quarterRun(3, share.MPS, -1))
	out := printed(t, "report 1", "98% of the time its kernels ran", "of the whole GPU (estimate", "fixed cap: at most 25%", "Wh (estimate", "#SBATCH --gres=shard:4 --time=1:15:00")
	if lines := strings.Count(out, "\n"); lines > 24 || strings.Contains(out, "\x1b") {
		t.Errorf("%d lines, or colour off a terminal:\n%q", lines, out)
	}
	printed(t, "report 2", "50% of the time", "100% of its share, and idle time on top: 50% of the whole GPU in all", "guaranteed 25% of the GPU's time")
	printed(t, "report 2 --json", `"share_used": 2,`)
	printed(t, "report 2 --color always", "\x1b[1m")
	printed(t, "report 3", "? unknown", "measured for 0% of the run", "Energy unknown")
	printed(t, "report 3 --json", `"job_id": 3,`, `"gpu_busy": null`, `"idle": null`, `"share": 0.25`, `"mig_profile": null`, `"usage": {`)
}

func TestTheTimelineHidesOnlyAGapAtTheVeryEnd(t *testing.T) {
	for unsampled, want := range map[int]string{0: "▁ GPU memory", 1: "▁ GPU memory", 2: "? GPU memory"} {
		run := fleettest.Run(fleettest.Spec{ID: 1, Shards: 2, Length: 32 * time.Second, Busy: 0.5, MemoryGiB: 1})
		run.Usage.Timeline = share.Timeline{StepSeconds: 2, Points: slices.Repeat([]share.Point{{GPUMemory: run.Usage.GPUMemory}}, 16)}
		clear(run.Usage.Timeline.Points[16-unsampled:])
		fleettest.NewHost(t).Node("n1", run)
		printed(t, "report 1", want)
	}
}

func TestReportFromALoginNode(t *testing.T) {
	first, last := quarterRun(1, share.MPS, 0.5), fleettest.Run(fleettest.Spec{ID: 1, Shards: 2, Offset: 2 * time.Hour, Length: time.Hour, Busy: 0.1})
	last.Restart, last.Nodes = 1, []string{"n1", "n2"}
	last.AddNote(share.NoteNeighbourFault, "text that accounting has no room for")
	fleettest.NewHost(t).Sacct(fleettest.Row(first), fleettest.Row(last))
	printed(t, "report 1", "no record from n2", "measured for 50% of the run", "A neighbour caused a fault", "1 earlier run", "No advice")
	if last, all := printed(t, "jobs -j 1 -nP -o Mode"), printed(t, "jobs -j 1 -DnP -o Mode"); last != "timeslice\n" || all != "mps\ntimeslice\n" {
		t.Errorf("jobs: %q, and with -D: %q", last, all)
	}
	printed(t, "summary -j 1 --json", `"jobs": 1,`, `"gpu_hours_held": 0.75`, `"incomplete_jobs": 1`)
}

func TestTheCommentFieldComesFromTheConfig(t *testing.T) {
	host := fleettest.NewHost(t)
	dump := host.Write("dump", strings.Replace(fleettest.Header, "AdminComment", "Comment", 1)+"\n"+fleettest.Row(quarterRun(1, share.MPS, 0.5)))
	printed(t, "jobs --json --from "+dump, `"gpu_busy":null`)
	host.Write("cotenant.yaml", "accounting:\n  field: Comment\n")
	printed(t, "jobs --json --from "+dump, `"gpu_busy":0.5`)
}

func TestAUsersTextStaysText(t *testing.T) {
	run := quarterRun(1, share.MPS, 0.1)
	run.Name, run.User, run.Account = "=cmd|\x1b[2J,\"a\"\nb", "@u\x1b]0;", "+a\r"
	run.AddNote(share.NoteMode, "\x1b[2J")
	job := share.JobStatus{JobID: 1, DisplayID: "1", Name: run.Name, User: run.User, Now: &share.Sample{GPUBusy: new(0.0)}, IdleSeconds: 9000}
	fleettest.NewHost(t).Agent(share.Status{Node: "n1", GPUs: []share.GPUStatus{{Jobs: []share.JobStatus{job}}}}, func() []share.Run { return []share.Run{run} })
	for _, command := range []string{"report 1", "jobs -j 1 -o all", "jobs -j 1 -P", "summary -j 1", "status", "top", "idle"} {
		if out := printed(t, command, "=cmd"); strings.ContainsAny(out, "\x1b\r") {
			t.Errorf("%s: %q", command, out)
		}
	}
	rows, err := csv.NewReader(strings.NewReader(printed(t, "jobs -j 1 --csv -o name,user,account"))).ReadAll()
	if got := fmt.Sprint(rows[1:]); err != nil || got != `[['=cmd|?[2J,"a"?b '@u?]0; '+a?]]` {
		t.Errorf("CSV: %s, %v", got, err)
	}
	if out := printed(t, "jobs -j 1 -nP -o name,user"); strings.Count(out, "|") != 1 {
		t.Errorf("-P: %q", out)
	}
}

func TestLiveViews(t *testing.T) {
	job := func(id uint32, now *share.Sample, idleSeconds float64) share.JobStatus {
		return share.JobStatus{JobID: id, DisplayID: fmt.Sprint(id), User: "ada", Allocation: quarterRun(id, share.MPS, 0).Allocations[0], Now: now, IdleSeconds: idleSeconds}
	}
	fleettest.NewHost(t).Agent(share.Status{Node: "n1", GPUs: []share.GPUStatus{
		{UUID: "GPU-a", Device: "/dev/nvidia0", Mode: "mps", Jobs: []share.JobStatus{
			job(1, nil, 0), job(2, &share.Sample{}, 0), job(3, &share.Sample{GPUBusy: new(0.0)}, 3600), job(4, &share.Sample{GPUBusy: new(0.8)}, 0),
		}},
		{UUID: "GPU-b", Mode: "mig", MIGFits: []string{"1g.10gb"}, MIGInstances: []share.MIGInstance{
			{Profile: "3g.40gb", Start: 4, Slices: 4, JobID: new(uint32(9))}, {Profile: "2g.20gb", Slices: 2, State: "stuck"},
		}},
	}}, nil)
	const layout = "[2g.20gb stuck]··[3g.40gb job 9] room for 1g.10gb"
	printed(t, "status", "n1 nvidia0 - mps 4 100%", layout)
	printed(t, "top", "80%", layout)
	printed(t, "status --json", `"jobs": []`, `"mig_instances": []`, `"job_id": null`)
	printed(t, "idle", "3 - ada n1 01:00:00 0.25", "Job 1 of ada on n1: unknown", "Job 2 of ada on n1: unknown")
	if out := printed(t, "idle --for 2h --json", `"idle": []`); strings.Count(out, "job_id") != 2 {
		t.Errorf("want two unknown jobs: %s", out)
	}
}

func TestBadRowsAreCountedAndNamed(t *testing.T) {
	dump := fleettest.NewHost(t).Write("dump", "JobID|AllocTRES\n1|gres/gpu=1\n2\n3|gres/gpu=x\n4|cpu=1\n")
	out, complaints, err := invoke(t, "jobs", "--from", dump, "-nP", "-o", "jobid")
	if err != nil || out != "1\n" || !strings.Contains(complaints, "line 3") || !strings.Contains(complaints, "line 4: AllocTRES") || !strings.Contains(complaints, "2 rows") {
		t.Errorf("got %q, %q, %v", out, complaints, err)
	}
}

func TestADamagedRecordCostsOnlyItself(t *testing.T) {
	var page share.Page
	for id := range uint32(2) {
		record, _ := packed.For[share.Run]().Marshal(new(quarterRun(id+1, share.MPS, 0.5)))
		page.Packed = append(append(page.Packed, record...), 1, 0xff) // after each comes one of the right length, with half a tag
	}
	page.PackedBytes = len(page.Packed)
	fleettest.NewHost(t).Serve("n1", func(context.Context, api.Caller, api.Request) (api.Reply, error) {
		return api.Reply{Status: &share.Status{Node: "n1"}, Runs: &page}, nil
	})
	out, complaints, err := invoke(t, "jobs", "-j", "1,2", "-nP", "-o", "jobid")
	if err != nil || out != "1\n2\n" || !strings.Contains(complaints, "n1 has a damaged record") {
		t.Errorf("got %q, %q, %v", out, complaints, err)
	}
}

func TestMistakesNameTheCure(t *testing.T) {
	host := fleettest.NewHost(t)
	dump := host.Write("dump", fleettest.Header)
	t.Setenv("SLURM_JOB_ID", "")
	for command, want := range map[string]string{
		"report": "one job id", "report abc": "as in 41", "report 1,2": "cotenant jobs -j", "report 1": "nothing answered", "status": "on a GPU node",
		"jobs -o nope": "JobIDRaw", "jobs -S 1/2/26": "now-7days", "jobs -S today -E yesterday": "swap", "jobs --color red": "never",
		"jobs --from " + dump + "x": "no such file", "report 1 --from " + dump: "has no job 1", "idle --for soon": "15s",
		"summary --from " + dump + " --html " + dump: "overwrite",
	} {
		if _, _, err := invoke(t, strings.Fields(command)...); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", command, err, want)
		}
	}
}

func TestManPagesAndCompletion(t *testing.T) {
	run := quarterRun(41, share.MPS, 0.1)
	run.End, run.User = nil, append(ownJobs(), "root")[0]
	fleettest.NewHost(t).Node("n1", run)
	printed(t, "completion bash", "__start_cotenant")
	printed(t, "__complete report 4", "41 train")
	printed(t, "__complete jobs -o JobID,U", "JobID,User")
	dir := t.TempDir()
	printed(t, "man "+dir)
	if page, err := os.ReadFile(filepath.Join(dir, "cotenant-summary.1")); err != nil || !bytes.Contains(page, []byte("41_3, 41+1, 41_[1-3]")) {
		t.Errorf("got %s, %v", page, err)
	}
}

func TestNeitherSQLiteNorNVMLIsLinked(t *testing.T) {
	packages, err := exec.Command("go", "list", "-deps", ".").Output()
	if err != nil || bytes.Contains(packages, []byte("sqlite")) || bytes.Contains(packages, []byte("nvml")) {
		t.Errorf("%v:\n%s", err, packages)
	}
}
