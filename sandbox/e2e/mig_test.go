package e2e

import (
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"

	"cotenant/sandbox/cluster"
	"cotenant/sandbox/emu"
)

func oneGPU(o *cluster.Options) { o.GPUs = 1 }

func (r *rig) profile(job string) string {
	r.t.Helper()
	if profile := r.report(job).Allocations[0].MIGProfile; profile != nil {
		return *profile
	}
	return ""
}

// hold starts jobs that keep their instances until the file "done", or "end" and their id, appears.
func (r *rig) hold(count int, options string) []string {
	r.t.Helper()
	var jobs []string
	for range count {
		jobs = append(jobs, r.submit(options, "gpuload info touch=up$SLURM_JOB_ID; until [ -e done -o -e end$SLURM_JOB_ID ]; do sleep 0.2; done"))
	}
	for _, job := range jobs {
		r.awaitFiles("up" + job)
	}
	return jobs
}

func TestMIGSizesOnAMixedNode(t *testing.T) {
	// From Slurm 23.11 the default gives all jobs the same priority, whatever their Nice.
	r := start(t, slurmConf("PriorityType=priority/basic"), func(o *cluster.Options) { o.MIGGPUs = 1 })
	for options, want := range map[string]string{
		"--gres=shard:1 --gpu-mode=mig":  "1g.10gb",
		"--gres=shard:3 --gpu-mode=mig":  "g.40gb",
		"--gpu-share=10G --gpu-mode=mig": "2g.20gb",
		"--gpu-share=60% --gpu-mode=mig": "7g.80gb",
	} {
		job := r.submit(options, "gpuload info; echo shards=$SLURM_SHARDS_ON_NODE")
		output := r.finish(job, "COMPLETED")
		r.want(r.profile(job), want)
		if a := r.report(job).Allocations[0]; !slices.Contains([]int{1, 2, 4, 8}, a.Count) || !strings.Contains(output, fmt.Sprint("shards=", a.Count)) {
			t.Errorf("%s: Slurm's count is not that of the instance: %+v\n%s", options, a, output)
		}
	}
	r.want(r.sh("srun --gres=shard:3 --gpu-mode=mig gpuload info alloc=38G"), "devices=1")

	// With the plain GPU full, neither a share nor a whole-GPU job strays onto the other.
	r.hold(1, "--gres=shard:8")
	strays := []string{r.submit("--gres=shard:1", "true"), r.submit("--gres=gpu:1", "true"), r.submit("--gpus=1", "true")}
	whole := r.submit("--gres=gpu:a100-80gb-mig:1", "gpuload info alloc=70G")
	for _, job := range strays {
		r.sh("scontrol update job %s Nice=100", job)
	}
	r.want(r.finish(whole, "COMPLETED"), "7g.80gb", "NCCL")
	r.touch("done")
	for _, job := range strays {
		r.finish(job, "COMPLETED")
		if profile := r.profile(job); profile != "" {
			t.Errorf("job %s had a %s instance", job, profile)
		}
	}
	r.want(r.sh("srun --gres=gpu:1 gpuload info"), r.machine().GPUs()[0].UUID)
	r.wantNothingLeft()
}

func TestAJobOpensOnlyItsOwnInstance(t *testing.T) {
	r := start(t, set("mode=mig"), slurmConf("PrologFlags=Contain"))
	r.needCgroups()
	list := "until [ -e look ]; do sleep 0.1; done; for cap in " + r.machine().Dir() + "/dev/nvidia-caps/*; do test -r $cap && echo open $cap; done; touch looked$SLURM_JOB_ID; until [ -e done ]; do sleep 0.1; done"
	early := r.submit("", "touch early; "+list)
	r.awaitFiles("early")
	first, second := r.submit("--gres=shard:1", "touch first; "+list), r.submit("--gres=shard:2", "touch second; srun sh -c '"+list+"'")
	r.awaitFiles("first", "second")
	r.restartAgents()
	late := r.submit("", list)
	r.touch("look")
	r.awaitFiles("looked"+early, "looked"+first, "looked"+second, "looked"+late)
	r.touch("done")
	opened := map[string]bool{}
	for job, want := range map[string]int{early: 0, first: 2, second: 2, late: 0} {
		output := r.finish(job, "COMPLETED")
		if strings.Count(output, "open ") != want || strings.Contains(output, "cotenant:") {
			t.Errorf("job %s should open %d capabilities:\n%s", job, want, output)
		}
		for line := range strings.Lines(output) {
			opened[line] = true
		}
	}
	if len(opened) != 4 {
		t.Errorf("two jobs opened the same capability: %v", opened)
	}
}

// Slurm's view of the node never changes, so nothing that it does to check that view can fail.
func TestMIGJobsOutliveSlurmd(t *testing.T) {
	r := start(t, set("mode=mig"))
	jobs := append(r.hold(1, "--gres=shard:4"), r.hold(2, "--gres=shard:1")...)
	gres := r.sh("sinfo -ho %G")
	must(t, r.Signal("slurmd-"+r.NodeNames[0], syscall.SIGTERM))
	must(t, r.StartSlurmd(r.NodeNames[0]))
	r.sh("scontrol reconfigure")
	jobs = append(jobs, r.hold(1, "--gres=shard:2")...)
	r.want(r.sh("sinfo -ho %G"), gres)
	r.touch("done")
	for _, job := range jobs {
		r.finish(job, "COMPLETED")
	}
	r.wantNothingLeft()
}

func TestAnInstanceThatIsInUse(t *testing.T) {
	r := start(t, oneGPU, set("mode=mig", "mig.batch_wait=0"))
	neighbour := r.hold(1, "--gres=shard:4")[0]
	states := func() (states []string) {
		for _, instance := range r.gpus()[0].MIGInstances {
			states = append(states, instance.State)
		}
		slices.Sort(states)
		return states
	}
	must(t, r.machine().RefuseDestroy(3))
	r.finish(r.submit("--gres=shard:2", "true"), "COMPLETED")
	r.await("the retries", func() bool { return slices.Equal(states(), []string{"in use"}) })

	must(t, r.machine().RefuseDestroy(emu.Forever))
	r.finish(r.submit("--gres=shard:2", "true"), "COMPLETED")
	r.await("a stuck instance", func() bool { return slices.Equal(states(), []string{"in use", "stuck"}) })
	r.want(r.agentLog(), "stuck")
	r.touch("done")
	r.finish(neighbour, "COMPLETED")
	// A job that cannot fit beside the stuck slices must not keep the others from the rest.
	large := r.submit("--gres=shard:8", "true")
	r.awaitSentBack(large)
	r.finish(r.submit("--gres=shard:1", "gpuload busy=10ms"), "COMPLETED")

	must(t, r.machine().RefuseDestroy(0))
	r.finish(large, "COMPLETED")
	r.wantNothingLeft()
}

// churn runs mixed jobs through the GPUs, calling disturb until they have all ended, and then calm.
func (r *rig) churn(count int, disturb, calm func()) {
	profiles := map[int][]string{1: {"1g.10gb"}, 2: {"2g.20gb"}, 4: {"3g.40gb", "4g.40gb"}}
	random, shards := rand.New(rand.NewPCG(1, 2)), map[string]int{}
	for range count {
		size := []int{1, 1, 1, 1, 1, 2, 2, 2, 4, 4}[random.IntN(10)]
		shards[r.submit(fmt.Sprint("--gres=shard:", size), fmt.Sprintf("echo began; gpuload alloc=%dG idle=%dms", 9*size, random.IntN(500)))] = size
	}
	for left := count + 1; left > 0; {
		before := left
		r.await("the queue to shorten", func() bool {
			disturb()
			left = len(strings.Fields(r.sh("squeue -ho %i")))
			return left < before
		})
	}
	calm()
	var rows []struct {
		JobID int `json:"job_id"`
	}
	if r.decode(&rows, "jobs", "-S", "now-1days"); len(rows) != count {
		r.t.Errorf("%d of %d jobs were recorded", len(rows), count)
	}
	for job, size := range shards {
		if output := r.finish(job, "COMPLETED"); strings.Count(output, "began") != 1 {
			r.t.Errorf("the script of job %s should begin once:\n%s", job, output)
		}
		if report := r.report(job); !slices.Contains(profiles[size], *report.Allocations[0].MIGProfile) || report.Restart > 5 {
			r.t.Errorf("job %s asked for %d shards and had %s, after %d restarts", job, size, *report.Allocations[0].MIGProfile, report.Restart)
		}
	}
	r.wantNothingLeft()
}

func TestChurn(t *testing.T) {
	start(t, set("mode=mig"), slurmConf("MinJobAge=3600")).churn(size(40, 200), func() {}, func() {})
}

func TestChurnWithCrashes(t *testing.T) {
	r := start(t, set("mode=mig", "agent_wait=2m"), slurmConf("MinJobAge=3600"))
	node, kills := r.NodeNames[0], 0
	// A job makes four calls, so these strides come to rest before and after each of them.
	arm := func() { must(t, r.machine().KillAtMIGCall(17+kills%4, emu.Moment(kills/4%2 == 0))) }
	arm()
	r.churn(size(80, 200), func() {
		if r.PID(cluster.AgentName(node)) != 0 {
			return
		}
		if kills++; kills%10 == 0 {
			must(t, r.Signal("slurmd-"+node, syscall.SIGTERM))
			must(t, r.StartSlurmd(node))
		}
		must(t, r.StartAgents(t.Context()))
		arm()
	}, func() {
		// The last jobs' instances are destroyed after the queue is empty, so a kill may still be on its way.
		must(t, r.machine().KillAtMIGCall(0, emu.Before))
		r.restartAgents()
	})
	if kills < size(8, 16) {
		t.Errorf("the agent was killed only %d times", kills)
	}
}

// The prolog has made the instance, but on cgroup v2 only the agent can let the job's cgroup into it.
func TestAMIGJobsFirstStepFindsTheAgentDown(t *testing.T) {
	r := start(t, oneGPU, set("mode=mig"), slurmConf("PrologFlags=Alloc"))
	r.sh("salloc --no-shell --gres=shard:2")
	job := r.sh("squeue -ho %i")
	r.await("the grant", func() bool {
		_, err := os.Stat(r.RunDir(r.NodeNames[0]) + "/jobs/" + job + "/grant")
		return err == nil
	})
	must(t, r.KillAgents())
	step := "srun --jobid=" + job + " gpuload busy=1ms"
	if r.Cgroups != "v2" {
		r.want(r.sh("%s", step), "kernels=")
		return
	}

	undo := r.configure("agent_wait: 1s")
	r.refused(step, "the agent on this node is down", "Only it can open the job's MIG instance")
	undo()

	r.configure("agent_wait: 5m")
	r.sh("(%s; touch ended) >step.out 2>&1 &", step)
	r.await("the step to wait", func() bool {
		_, err := r.try("for pid in $(pgrep -f 'slurmstepd: \\[%s[.]1'); do grep -q libcotenant_step /proc/$pid/maps && exit; done; false", job)
		return err == nil
	})
	must(t, r.StartAgents(t.Context()))
	r.awaitFiles("ended")
	r.want(r.read("step.out"), "kernels=")
}
