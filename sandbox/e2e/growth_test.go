package e2e

import (
	"strconv"
	"strings"
	"syscall"
	"testing"

	"cotenant/agent/share"
	"cotenant/sandbox/cluster"
)

func TestGrowth(t *testing.T) {
	for _, mode := range []string{"mps", "timeslice", "mig"} {
		t.Run(mode, func(t *testing.T) {
			r := start(t, set("mode="+mode, "memory.max_growths=2", "memory.growth_warm_up=1s", "sample_interval=100ms"))
			grows := r.submit("--gres=shard:1 --gpu-grow", "gpuload alloc=30G")
			unasked := r.submit("--gres=shard:1", "gpuload alloc=30G")
			recovers := r.submit("--gres=shard:1 --gpu-grow", "gpuload fill")
			endless := r.submit("--gres=shard:1 --gpu-grow", "gpuload fill alloc=1G")
			creeps := r.submit("--gres=shard:1 --gpu-grow",
				`[ -n "$SLURM_RESTART_COUNT" ] || gpuload $(seq 150 | sed 's/.*/alloc=50M idle=150ms/') wait=never >/dev/null`)

			for job, want := range map[string]struct {
				state    string
				restarts int
				says     string
			}{
				grows: {"COMPLETED", 1, "--gres=shard:4"}, unasked: {"FAILED", 0, "limit"}, recovers: {"COMPLETED", 0, "limit"},
				endless: {"FAILED", 2, "2 restarts"}, creeps: {"COMPLETED", 1, "growing towards"},
			} {
				r.want(r.finish(job, want.state), want.says)
				if restarts, _ := strconv.Atoi(r.field(job, "RestartCnt")); restarts != want.restarts {
					t.Errorf("job %s restarted %d times:\n%s", job, restarts, r.read(job+".out"))
				}
			}
			if limit := *r.report(grows).Allocations[0].MemoryLimit; limit < 30*share.GiB {
				t.Errorf("the grown job's limit is %d", limit)
			}
			r.wantNothingLeft()
		})
	}
}

// Both jobs would fill their share after 80 s, or later on a loaded machine. With 40 s of warm-up,
// even the steepest trend that the forecast allows stays inside the share for the first minute.
func TestGrowthHeedsTheTimeLimitAfterARestart(t *testing.T) {
	onlyIfThorough(t)
	r := start(t, set("memory.growth_warm_up=40s"))
	const creep = `gpuload touch=up$SLURM_JOB_ID $(seq 300 | sed 's/.*/alloc=30M idle=250ms/') wait=never >/dev/null`
	endsInTime, overflows := r.submit("--gres=shard:1 --time=1", creep), r.submit("--gres=shard:1 --time=10", creep)
	r.awaitFiles("up"+endsInTime, "up"+overflows)
	r.restartAgents()
	r.await("the warning", func() bool { return strings.Contains(r.field(overflows, "Comment"), "forecast to outgrow") })
	r.sh("scancel %s", overflows)
	r.finish(endsInTime, "TIMEOUT")
	if warnings := strings.Count(r.agentLog(), "growing towards"); warnings != 1 {
		t.Errorf("%d warnings, but only job %s would outgrow its share in its time", warnings, overflows)
	}
}

func TestGrowthStaysWithinTheQOS(t *testing.T) {
	r := start(t, func(o *cluster.Options) { o.Accounting = true }, slurmConf("AccountingStorageEnforce=associations,limits,qos"))
	user := r.as(alice)
	r.sh("sacctmgr -i add account lab && sacctmgr -i add user proxy account=lab && sacctmgr -i modify qos normal set MaxTRESPerJob=gres/shard=2")
	must(t, r.Signal("slurmctld", syscall.SIGTERM)) // it reads the limits at its start
	must(t, r.StartController(t.Context()))
	r.want(r.finish(user.submit("--gres=shard:1 --gpu-grow", "gpuload alloc=15G"), "COMPLETED"), "--gres=shard:2")
	r.want(r.finish(user.submit("--gres=shard:1 --gpu-grow", "gpuload alloc=30G"), "FAILED"), "not allowed")
}
