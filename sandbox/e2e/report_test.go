package e2e

import (
	"fmt"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"cotenant/agent/share"
	"cotenant/cmd/report"
	"cotenant/cmd/totals"
	"cotenant/sandbox/cluster"
)

func (r *rig) fullReport(args ...string) (full report.Report) {
	r.t.Helper()
	r.decode(&full, append([]string{"report"}, args...)...)
	return full
}

func TestReportsOnASharedGPU(t *testing.T) {
	r := start(t, func(o *cluster.Options) { o.GPUs = 1 })
	worker := r.submit("--gres=shard:2 -J worker", "gpuload alloc=1G touch=working busy-until=done")
	sleeper := r.submit("--gres=shard:4 -J sleeper", "gpuload alloc=12G touch=sleeping wait=done")
	r.awaitFiles("working", "sleeping")

	var idle report.Idle
	r.await("the sleeper alone to be idle", func() bool {
		r.decode(&idle, "idle", "--for=3s")
		return len(idle.Idle) == 1 && idle.Idle[0].DisplayID == sleeper && r.report(worker).Usage.Seconds > 3
	})
	r.want(r.sh("cotenant top"), "timeslice", "worker", "sleeper")
	r.want(r.sh("cotenant report %s", worker), "RUNNING", "is guaranteed 25%", "by the run so far")
	r.touch("done")
	r.finish(worker, "COMPLETED")
	r.finish(sleeper, "COMPLETED")

	// The device was busy all along, and only one tenant may be credited with that.
	working, sleeping := r.fullReport(worker), r.fullReport(sleeper)
	if *working.Busy < 0.1 || *sleeping.Busy != 0 || *working.Idle || *sleeping.EnergyJoules >= *working.EnergyJoules {
		t.Errorf("the tenants are not told apart:\n%s", r.sh("cotenant jobs -o all"))
	}
	var summary totals.Summary
	r.decode(&summary, "summary", "--html=page.html")
	if summary.Total.Jobs != 2 || summary.Sharing.Occupied >= summary.Sharing.Hours || !summary.ThisHostOnly {
		t.Errorf("summary:\n%s", r.sh("cotenant summary"))
	}
	r.want(r.read("page.html"), "2 jobs ran", "<svg")

	// The advice is smaller than the request, Slurm accepts it, and the job fits in it.
	options := strings.TrimPrefix(string(sleeping.Advice.Line), "#SBATCH ")
	r.want(options, "--gres=shard:2")
	r.finish(r.submit(options, "gpuload alloc=12G"), "COMPLETED")
}

func TestReportAdvisesAJobThatRanOutOfMemory(t *testing.T) {
	r := start(t)
	const work = "gpuload alloc=5G alloc=12G"
	job := r.submit("--gres=shard:1", work)
	r.finish(job, "FAILED")
	r.want(r.sh("cotenant report %s", job), "FAILED", "needed at least 17.0 GiB")
	r.finish(r.submit(strings.TrimPrefix(string(r.fullReport(job).Advice.Line), "#SBATCH "), work), "COMPLETED")

	r.refused("cotenant report "+r.submit("--gres=shard:1 --hold", "true"), "has not started")
	r.refused("cotenant report 999", "no record")
}

func TestReportsThroughAccounting(t *testing.T) {
	if _, err := exec.LookPath("/usr/sbin/slurmdbd"); err != nil {
		t.Skip("slurmdbd is not installed")
	}
	r := start(t, func(o *cluster.Options) { o.Nodes, o.Accounting = 2, true })
	const name = "=a|b,c"
	submitted := time.Now()
	spread := r.submit("--nodes=2 --gres=shard:2 -J "+name, "srun gpuload alloc=1G touch=up busy-until=done")
	r.awaitFiles("up")
	mostlyMeasured := time.Now().Add(2*time.Since(submitted) + 3*time.Second) // advice needs that, however slow the start was
	array := r.submit("--array=1-2 --gres=gpu:1", "gpuload busy=1s")
	r.submit("", "true")
	requeued := r.submit("--gres=shard:1", `[ -e first ] || gpuload touch=first wait=never`)
	r.awaitFiles("first")
	r.sh("scontrol requeue %s", requeued)
	r.await("the requeue", func() bool { return r.field(requeued, "State") == "PENDING" })
	r.sh("scontrol update job %s StartTime=now+2", requeued)
	r.await("enough of the job for advice", func() bool { return time.Now().After(mostlyMeasured) })
	r.touch("done")
	r.awaitEmptyQueue()

	const columns = "-j 1,2,3,4,5,6,7 -nP -o JobID,JobName,State,GPUs,Mode,Missing"
	want := fmt.Sprintf("%s|=a?b,c|COMPLETED|0.5|timeslice|\n%[2]s_1|wrap|COMPLETED|1|whole|\n%[2]s_2|wrap|COMPLETED|1|whole|\n%s|wrap|COMPLETED|0.125|timeslice|",
		spread, array, requeued)
	// A login node has no agent.
	r.sh("echo run_dir: %s > login.yaml", filepath.Join(r.work, "none"))
	login := func(command string) string { return r.sh("COTENANT_CONFIG=login.yaml cotenant %s", command) }
	r.await("every summary in sacct", func() bool { return login("jobs "+columns) == want })
	if got := r.sh("cotenant jobs %s", columns); got != want {
		t.Errorf("with the agents too:\n%s", got)
	}
	r.want(login("report "+spread), name, r.NodeNames[0], r.NodeNames[1], "peak 2.0 GiB", "#SBATCH")
	r.want(login("report "+array+"_1"), "one whole")
	if last := r.fullReport(requeued); *last.Restart != 1 || len(last.EarlierRuns) != 1 || last.EarlierRuns[0].State != "REQUEUED" {
		t.Errorf("a requeued job:\n%s", r.sh("cotenant jobs -D"))
	}

	r.await("the use of both runs in sacct", func() bool { return login("jobs -DnP -o Mode -j "+requeued) == "timeslice\ntimeslice" })

	r.sh("sacct -P -a -D -S now-1days -o ALL > dump.txt")
	if got := r.sh("cotenant jobs --from dump.txt %s", columns); got != want {
		t.Errorf("from a dump:\n%s", got)
	}
	if held := r.fullReport(spread, "--from=dump.txt").Allocations; len(held) != 2 || held[1].Mode != share.Timeslice {
		t.Errorf("from a dump: %+v", held)
	}
}

func TestReportsKeepToPrivateData(t *testing.T) {
	r := start(t, slurmConf("PrivateData=jobs"))
	owner, other := r.as(alice), r.as(bob)
	job := owner.submit("--gres=shard:1 -J secret", "gpuload touch=started wait=done")
	r.awaitFiles("started")
	for _, command := range []string{"status", "top", "jobs -a", "summary --json"} {
		r.wantNot(other.sh("cotenant %s", command), "secret", "proxy")
	}
	other.refused("cotenant report "+job, "no record")
	r.want(owner.sh("cotenant jobs"), "secret")
	r.touch("done")
	r.finish(job, "COMPLETED")
}
