package e2e

import (
	"strings"
	"testing"

	"cotenant/agent/share"
	"cotenant/sandbox/cluster"
)

func TestAnAllocationThatIsFoundBeforeItsFirstStepKeepsItsOptions(t *testing.T) {
	r := start(t, noCoscheduler, set("policies=[{partition: gpu, idle_warn: 4s}]"))
	r.want(r.sh(`salloc --gres=shard:2 --gpu-mode=mps sh -c 'until grep -q admitted %s; do sleep 0.1; done; srun printenv COTENANT_MODE'`,
		r.Log(cluster.AgentName(r.NodeNames[0]))), "\nmps")
}

func TestAJobThatAskedForNoGPUIsNeverIdle(t *testing.T) {
	r := start(t, twoNodes, noCoscheduler, set("policies=[{partition: gpu, idle_warn: 2s, idle_cancel: 4s}]"))
	cpuOnly := r.submit("--exclusive", untilTouched("done"))
	r.awaitFiles("done.started")
	for _, request := range []string{"--gpus=1", "--gpus-per-task=1 -n1"} {
		r.finish(r.submit("--exclusive "+request, "sleep 600"), "CANCELLED")
	}
	r.touch("done")
	r.wantNot(r.finish(cpuOnly, "COMPLETED"), "cotenant")
}

func TestIdleHoldersAreWarnedAndCancelled(t *testing.T) {
	r := start(t, twoNodes, withAccounting, noCoscheduler, set("policies=[{partition: gpu, idle_warn: 4s, idle_cancel: 8s}]"))
	const works = "while [ ! -e done ]; do gpuload busy=2s >/dev/null; done"
	halfBusy := r.submit("-N2 --gres=shard:1", `srun sh -c 'if [ $SLURM_NODEID = 1 ]; then `+works+`; else gpuload alloc=2G wait=done; fi'`)
	array := r.submit("--gres=shard:1 --array=0-1", `if [ $SLURM_ARRAY_TASK_ID = 0 ]; then `+works+`; else sleep 600; fi`)
	stops := r.submit("--gres=gpu:1", "gpuload alloc=2G busy=1s wait=never")
	noStep := r.submit("-N2 --gres=shard:1", "sleep 600")
	r.sh("salloc --no-shell -J unheard --gres=shard:1")
	noShell := r.sh("squeue -h -n unheard -o %%i")
	terminal, _ := r.try("salloc --gres=shard:1 sh -c 'while squeue -h -t R -j $SLURM_JOB_ID | grep -q .; do sleep 0.2; done'")
	r.want(terminal, "has not used its GPU", "was cancelled by the site's policy")

	// The array's id is that of its last task.
	for _, job := range []string{stops, noStep, noShell, array} {
		r.await("job "+job+" to be cancelled", func() bool {
			report, _ := r.try("cotenant report %s", job)
			return strings.Contains(report, "CANCELLED") && strings.Contains(report, "policy")
		})
	}
	r.want(r.read(stops+".out"), "cotenant: job "+stops+" has not used its GPU for", "it will be cancelled")
	// Without cgroups, the number by which Slurm names a whole GPU is another's in the emulated driver's order.
	isConfined := r.Cgroups != ""
	if usage := r.report(stops).Usage; usage.IdleAction != share.IdleCancelled || usage.IdleWithMemory == nil || usage.IdleWithMemory.Seconds < 7 && isConfined {
		t.Errorf("recorded %q and %+v", usage.IdleAction, usage.IdleWithMemory)
	}
	if running := strings.Fields(r.sh("squeue -h -t R -S i -o %%i")); strings.Join(running, " ") != halfBusy+" "+array+"_0" {
		t.Errorf("the jobs that run are %v", running)
	}
	r.touch("done")
}
