package e2e

import (
	"fmt"
	"os"
	"strconv"
	"strings"
	"testing"

	"cotenant/agent/share"
	"cotenant/sandbox/cluster"
)

func twoNodes(o *cluster.Options) { o.Nodes = 2 }

// togetherOnOneGPU keeps Slurm from spreading jobs over the sockets' GPUs, and leaves a GPU its part of the cores.
func togetherOnOneGPU(o *cluster.Options) {
	if o.Site {
		o.CPUs, o.GPUs = o.CPUs/o.GPUs, 1
	}
}

func noCoscheduler(o *cluster.Options) { o.NoCoscheduler = true }

// awaitWaiting returns when the job has told its owner that it has no room.
func (r *rig) awaitWaiting(job string) {
	r.t.Helper()
	r.await("job "+job+" to wait for room", func() bool { return strings.Contains(r.read(job+".out"), "The job waits") })
}

func (r *rig) awaitSentBack(job string) {
	r.t.Helper()
	r.await("job "+job+" to go back to the queue", func() bool { return r.field(job, "RestartCnt") != "0" && r.field(job, "State") == "PENDING" })
}

// Eight shards hold only seven instances, and Slurm would pick the same GPU again.
func TestEightOneShardJobsRunTogether(t *testing.T) {
	r := start(t, set("mode=mig", "mig.batch_wait=0"), slurmConf("PriorityType=priority/multifactor", "PriorityWeightPartition=1000"),
		func(o *cluster.Options) { o.CPUs = 32 })
	blocker := r.hold(1, "--gres=shard:8")[0]
	held, owner := r.hold(6, "--gres=shard:1"), r
	if os.Geteuid() == 0 {
		owner = r.as(alice)
	}
	// The last task of an array has the array's id, and must go back without its sibling.
	const script = `echo began; scontrol show job ${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID; gpuload touch=task$SLURM_ARRAY_TASK_ID wait=done`
	array := owner.submit("--gres=shard:1 --array=1-2 --no-requeue --comment=mine --time=5", script)
	r.await("a task to wait", func() bool { return strings.Contains(r.sh("squeue -h -j %s -o %%k", array), "waiting for room") })
	r.touch("end" + blocker)
	r.awaitFiles("task1", "task2")
	tasks := strings.Fields(r.sh("squeue -h -j %s -o %%A", array))
	r.touch("done")
	restarts := 0
	for _, job := range append(held, tasks...) {
		output := r.finish(job, "COMPLETED")
		r.want(r.profile(job), "1g.10gb")
		if r.report(job).Restart > 0 {
			restarts++
			r.want(output, "Requeue=0 Restarts=1", "Comment=mine", "TimeLimit=00:05:00", "Nice=-", "2 shards for the job, which asked for 1")
			r.wantNot(output, "[cotenant: ")
		}
		if strings.Count(output, "began\n") > 1 {
			t.Errorf("the script of job %s began twice:\n%s", job, output)
		}
	}
	if restarts != 1 {
		t.Errorf("the jobs went back to the queue %d times", restarts)
	}
	r.wantNothingLeft()
}

func TestNoRoom(t *testing.T) {
	r := start(t, oneGPU, noCoscheduler, set("mode=mig", "mig.batch_wait=0", "mig.srun_wait=1s"),
		slurmConf("PartitionName=short Nodes=ALL MaxTime=5", "KillWait=3600", "UnkillableStepTimeout=3600"))
	held := r.hold(7, "--gres=shard:1")
	r.refused("srun --gres=shard:1 true", "cotenant: ", "no room", "use sbatch")

	cancelled := r.submit("--gres=shard:1", "echo began")
	r.awaitWaiting(cancelled)
	r.await("the remark", func() bool { return strings.Contains(r.field(cancelled, "Comment"), "waiting for room") })
	r.wantNot(r.field(cancelled, "TimeLimit"), "INVALID") // which is how Slurm shows more than a year
	r.sh("scancel %s", cancelled)
	r.wantNot(r.finish(cancelled, "CANCELLED"), "began")

	requeued := r.submit("--gres=shard:1 --requeue --time=5", "echo began")
	r.await("time to be paid ahead", func() bool { return len(r.field(requeued, "TimeLimit")) > len("6:00") })
	r.sh("scontrol requeuehold %s", requeued)
	r.await("its own limit", func() bool { return r.field(requeued, "TimeLimit") == "5:00" })
	r.sh("scancel %s", requeued)

	job := r.submit("--gres=shard:1 --comment=mine -p short --time=5", "echo began; scontrol show job $SLURM_JOB_ID; gpuload busy=1ms")
	r.awaitWaiting(job)
	r.await("the remark", func() bool { return strings.Contains(r.field(job, "Comment"), "mine [cotenant: waiting for room") })
	r.sh("scancel --full --signal=USR1 %s", job)
	r.restartAgents()
	r.sh("scontrol suspend %s", job)
	r.touch("end" + held[0])
	r.finish(held[0], "COMPLETED")
	r.sh("scontrol resume %s", job)
	output := r.finish(job, "COMPLETED")
	r.want(output, "Restarts=0", "Comment=mine", "kernels=", "time limit was raised", "TimeLimit=00:0")
	r.wantNot(output, "[cotenant: ", "TimeLimit=00:05:00")
	var sized struct{ Sizing share.Sizing }
	if r.decode(&sized, "report", job); sized.Sizing.AskedSeconds <= 5*60 {
		t.Errorf("time lost to its share would be counted from a limit of %v s", sized.Sizing.AskedSeconds)
	}
	r.touch("done")
	r.wantNothingLeft()
}

func TestAJobThatWaitsForRoomHearsScancelWithoutCgroups(t *testing.T) {
	r := start(t, oneGPU, noCoscheduler, set("mode=mig"), slurmConf("KillWait=3600", "UnkillableStepTimeout=3600"),
		func(o *cluster.Options) { o.NoCgroups = true })
	r.hold(7, "--gres=shard:1")
	job := r.submit("--gres=shard:1", "echo began")
	r.awaitWaiting(job)
	r.sh("scancel %s", job)
	r.wantNot(r.finish(job, "CANCELLED"), "began")
}

// Slurm cannot signal a step whose tasks are not forked yet, and would drain the node over one that does not end.
func TestAStepThatWaitsForTheAgentHearsScancel(t *testing.T) {
	r := start(t, noCoscheduler, set("agent_wait=5m"))
	must(t, r.KillAgents())
	job := r.submit("--gres=shard:1", "echo began")
	r.await("the step to wait", func() bool {
		_, err := r.try("grep -qsF %s /proc/[0-9]*/maps", r.Path("bin", "libcotenant_step.so"))
		return err == nil
	})
	r.sh("scancel %s", job)
	r.wantNot(r.finish(job, "CANCELLED"), "began")
}

func TestNoRoomOnOneOfTwoNodes(t *testing.T) {
	r := start(t, oneGPU, twoNodes, noCoscheduler, set("mode=mig", "mig.batch_wait=0", "mig.srun_wait=0"))
	other, full := r.NodeNames[0], r.NodeNames[1] // A job's script runs on its first node.
	held := r.hold(7, "--gres=shard:1 -w "+full)

	onTheFullNode := func() string {
		r.sh("scontrol update NodeName=%s State=DRAIN Reason=test", other)
		job := r.submit("--gres=shard:1", "true")
		r.await("job "+job+" to start", func() bool { return r.field(job, "State") == "RUNNING" })
		r.sh("scontrol update NodeName=%s State=RESUME", other)
		return job
	}
	moves := onTheFullNode()
	r.finish(moves, "COMPLETED")
	if report := r.report(moves); report.Allocations[0].Node != other || report.Restart > 1 {
		t.Errorf("report: %+v", report)
	}

	// What its owner does while the job is on its way stands, also where an agent picks it up.
	putOff := onTheFullNode()
	r.await("the requeue", func() bool { return r.field(putOff, "RestartCnt") == "1" })
	must(t, r.KillAgents())
	r.awaitSentBack(putOff)
	r.sh("scontrol update JobId=%s StartTime=now+3600 ExcNodeList=%s", putOff, full)
	shown := "scontrol show job " + putOff + " | grep -oE '(EligibleTime|ExcNodeList)=[^ ]*'"
	before := r.sh("%s", shown)
	must(t, r.StartAgents(t.Context()))
	r.await("the agent to be done with it", func() bool { return !strings.Contains(r.field(putOff, "Comment"), "cotenant") })
	r.want(r.sh("%s", shown), before)
	r.sh("scancel %s", putOff)

	// A job's script begins only once all its nodes have room, so no limit of a step's runs out.
	for i, layout := range []string{"-N2 --gres=shard:1", fmt.Sprintf("--gres=shard:1 -w %s --time=5 : --gres=shard:1 -w %s --time=5", other, full)} {
		name := "spans" + strconv.Itoa(i)
		r.sh(`printf '#!/bin/sh\necho began; srun --wait=10 %s gpuload info\n' >%s`, []string{"", "--het-group=0,1"}[i], name)
		job := r.sh("sbatch --parsable -o %%j.out %s %s", layout, name)
		r.awaitWaiting(job)
		r.await("the job to say that it waits", func() bool { return strings.Contains(r.sh("cat %s.out", job), "The job waits") })
		early := r.sh("cat %s.out", job)
		r.touch("end" + held[i])
		output := r.finish(job, "COMPLETED")
		if strings.Contains(early, "began") || strings.Count(output, "devices=1") != 2 || strings.Count(output, "began") != 1 {
			t.Errorf("%s:\n%s", layout, output)
		}
		r.hold(1, "--gres=shard:1 -w "+full)
	}
	r.touch("done")
	r.wantNothingLeft()
}
