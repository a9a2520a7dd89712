package e2e

import (
	"os"
	"strings"
	"syscall"
	"testing"

	"cotenant/agent/share"
	"cotenant/sandbox/cluster"
)

func (r *rig) agentLog() string {
	log, _ := os.ReadFile(r.Log(cluster.AgentName(r.NodeNames[0])))
	return string(log)
}

// configure adds to cotenant.yaml, and returns a function that takes that back.
func (r *rig) configure(lines string) (undo func()) {
	path := r.Path("etc", "cotenant.yaml")
	before, err := os.ReadFile(path)
	must(r.t, err)
	must(r.t, os.WriteFile(path, []byte(string(before)+lines+"\n"), 0o644))
	return func() { must(r.t, os.WriteFile(path, before, 0o644)) }
}

func TestWithTheAgentDown(t *testing.T) {
	r := start(t, set("mode=mps"))
	r.sh("cotenant-sandbox agent kill")

	// Were these to wait for the agent, they would outlast the test's patience.
	undo := r.configure("agent_wait: 5m")
	r.want(r.finish(r.submit("", "echo ran"), "COMPLETED"), "ran")
	r.wantNot(r.sh("SLURM_SHARDS_ON_NODE=1 srun --gres=gpu:1 gpuload info"), "cotenant:")
	waits := r.submit("--gres=shard:2", showLimits)
	r.await("the job's start", func() bool { return r.field(waits, "State") == "RUNNING" })
	r.sh("cotenant-sandbox agent start")
	r.want(r.finish(waits, "COMPLETED"), quarterUnderMPS)
	undo()

	r.sh("cotenant-sandbox agent kill")
	r.configure("agent_wait: 1s")
	output := r.finish(r.submit("--gres=shard:2", "echo began"), "FAILED")
	r.want(output, "cotenant: the agent on this node is down")
	r.wantNot(output, "began")
	r.refused("srun --gres=shard:2 true", "cotenant: the agent on this node is down")
	r.want(r.sh("cotenant avail"), "agent is down there")

	// With neither a grant nor a devices cgroup, Slurm's index leads a job to the emulator's other GPU.
	r.needCgroups()
	r.configure("on_agent_down: run")
	runs := r.submit("--gres=shard:2", showLimits+"; gpuload alloc=30G busy-until=done")
	whole := r.submit("--gres=gpu:1", "gpuload touch=whole busy-until=done")
	r.await("the job's script", func() bool { return strings.Contains(r.read(runs+".out"), noLimits) })
	r.awaitFiles("whole")
	r.sh("cotenant-sandbox agent start")
	r.awaitBusy(runs)
	r.awaitBusy(whole)
	r.touch("done")
	r.want(r.finish(runs, "COMPLETED"), "cotenant: ", "no GPU limits")
	if a := r.report(runs).Allocations[0]; a.Mode != share.Unenforced || a.MemoryLimit != nil {
		t.Errorf("allocation: %+v", a)
	}
	r.wantNothingLeft()
}

func TestJobsOutliveTheAgent(t *testing.T) {
	for _, mode := range []string{"mps", "timeslice", "mig"} {
		t.Run(mode, func(t *testing.T) {
			r := start(t, set("mode="+mode))
			stays := r.submit("--gres=shard:2", "gpuload busy-until=step; srun gpuload alloc=30G; touch stepped; gpuload alloc=5G busy-until=done")
			ends := r.submit("--gres=shard:2", "gpuload busy-until=step")
			r.awaitBusy(stays)
			r.awaitBusy(ends)
			must(t, r.KillAgents())
			r.touch("step")
			r.awaitFiles("stepped")
			r.finish(ends, "COMPLETED")

			must(t, r.StartAgents(t.Context()))
			r.await("new samples", func() bool { memory := r.now(stays).GPUMemory; return memory != nil && *memory > float64(5*share.GiB) })
			if jobs := r.gpus()[0].Jobs; len(jobs) != 1 || string(jobs[0].Mode) != mode {
				t.Errorf("after the restart: %+v", jobs)
			}
			r.touch("done")
			r.want(r.finish(stays, "COMPLETED"), "OUT_OF_MEMORY")
			r.wantNothingLeft()
		})
	}
}

func TestReloadAndObserveOnly(t *testing.T) {
	r := start(t, oneGPU)
	reload := func(lines, logged string) (undo func()) {
		before := strings.Count(r.agentLog(), logged)
		undo = r.configure(lines)
		must(t, syscall.Kill(r.PID(cluster.AgentName(r.NodeNames[0])), syscall.SIGHUP))
		r.await(logged, func() bool { return strings.Count(r.agentLog(), logged) > before })
		return undo
	}
	undo := reload("gpus: [{match: nvidia0, mode: mps}]", "reloaded")
	r.want(r.sh("srun --gres=shard:2 sh -c '%s'", showLimits), quarterUnderMPS)
	undo()

	undo = reload("mode: timeslice\nmemroy: {watchdog: warn}", "memroy")
	r.want(r.sh("srun --gres=shard:2 sh -c '%s'", showLimits), quarterUnderMPS)
	undo()

	reload("observe_only: true", "reloaded")
	job := r.submit("--gres=shard:2", showLimits+"; gpuload alloc=40G busy-until=done")
	r.awaitBusy(job)
	r.touch("done")
	output := r.finish(job, "COMPLETED")
	r.want(output, noLimits)
	r.wantNot(output, "cotenant:")
	if report := r.report(job); report.Allocations[0].Mode != share.Observed || report.Usage.GPUMemory.Peak < float64(40*share.GiB) {
		t.Errorf("report: %+v", report)
	}
	must(t, r.KillAgents())
	r.want(r.sh("srun --gres=shard:2 echo ran"), "ran")
}
