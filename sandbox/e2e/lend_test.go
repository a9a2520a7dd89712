package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"cotenant/agent/cpu"
	"cotenant/sandbox/cluster"
)

// twoCores is a node of two real cores.
type twoCores struct {
	*rig
	cpu.Topology
}

func startTwoCores(t *testing.T, settings ...string) twoCores {
	topology, err := cpu.ReadTopology("/sys")
	must(t, err)
	if len(topology) < 2 {
		t.Skip("lending needs two cores")
	}
	r := start(t, set(settings...), func(o *cluster.Options) {
		o.Threads = topology[0].Threads.Size()
		o.CPUs = 2 * o.Threads
	})
	if r.Cgroups != "v1" {
		t.Skip("lending needs cgroup v1, and so root")
	}
	return twoCores{r, topology}
}

// run starts a job whose script becomes the command, and returns the job and that process.
func (r twoCores) run(options, command string) (job, pid string) {
	job = r.submit(options, "echo $$ > $SLURM_JOB_ID.pid; exec "+command)
	r.await("job "+job, func() bool { return strings.HasSuffix(r.read(job+".pid"), "\n") })
	return job, strings.TrimSpace(r.read(job + ".pid"))
}

func (r twoCores) runHungry() (job, pid string) {
	return r.run("--gres=shard:1", fmt.Sprintf("gpuload --loaders=%d --prepare=20ms --burst=1ms busy-until=stop", 2*r.CPUs))
}

// awaitCores waits until every thread of the process may run on these cores, and on no others.
func (r twoCores) awaitCores(pid string, cores ...int) {
	r.t.Helper()
	want := "Cpus_allowed_list:\t" + r.CPUsOf(cores).String() + "\n"
	r.await(want, func() bool {
		threads, _ := filepath.Glob("/proc/" + pid + "/task/*/status")
		for _, thread := range threads {
			if status, _ := os.ReadFile(thread); !strings.Contains(string(status), want) {
				return false
			}
		}
		return len(threads) > 0
	})
}

// slurmsCgroups are those by which Slurm tracks, limits and counts a process.
func (r twoCores) slurmsCgroups(pid string) string {
	return r.sh("grep -E ':(freezer|memory|devices|cpuacct):' /proc/%s/cgroup", pid)
}

func (r twoCores) awaitNoLoanCgroups() {
	r.t.Helper()
	r.await("the removal of the loans' cgroups", func() bool {
		left, _ := filepath.Glob("/sys/fs/cgroup/*/slurm_" + r.NodeNames[0] + ".cotenant*")
		return len(left) == 0
	})
}

func TestLendingBetweenShareJobs(t *testing.T) {
	r := startTwoCores(t, "cpu.lend=true", "sample_interval=250ms")
	borrower, pid := r.runHungry()
	before := r.slurmsCgroups(pid)
	owner, ownerPID := r.run("--gres=shard:1", "sh -c 'until [ -e wake ]; do sleep 0.3; done; exec gpuload --loaders=1 busy-until=stop'")
	r.awaitCores(pid, 0, 1)
	r.awaitCores(ownerPID, 1)
	if during := r.slurmsCgroups(pid); during != before {
		t.Errorf("the loan moved the job from\n%s\nto\n%s", before, during)
	}
	r.want(r.sh("cat /proc/%s/cgroup", ownerPID), ".cotenant.job_"+owner)
	r.want(r.sh("srun --jobid=%s --overlap echo a new step", borrower), "a new step")

	must(t, r.KillAgents())
	r.awaitCores(pid, 0)
	must(t, r.StartAgents(t.Context()))
	r.awaitCores(pid, 0, 1)

	agent := r.PID(cluster.AgentName(r.NodeNames[0]))
	machine, err := r.Machine(r.NodeNames[0])
	must(t, err)
	must(t, machine.Freeze(agent)) // stalled, not dead
	r.awaitCores(pid, 0)
	must(t, syscall.Kill(agent, syscall.SIGCONT))
	r.awaitCores(pid, 0, 1)

	r.touch("wake")
	r.awaitCores(pid, 0)
	r.sh("scancel %s %s", borrower, owner)
	r.finish(borrower, "CANCELLED")
	r.awaitNoLoanCgroups()
}

func TestUnallocatedCoresGoBackToSlurm(t *testing.T) {
	r := startTwoCores(t, "cpu.lend=true", "cpu.lend_unallocated=true", "sample_interval=250ms")
	borrower, pid := r.runHungry()
	// Both newcomers leave the core idle, so only their kind can end the loan.
	for _, options := range []string{"--cpus-per-task=1", "--gres=gpu:1 --cpus-per-task=1"} {
		r.awaitCores(pid, 0, 1)
		newcomer, _ := r.run(options, "sleep 600")
		r.awaitCores(pid, 0)
		r.sh("scancel %s", newcomer)
	}
	r.awaitCores(pid, 0, 1)
	r.await("a need for cores", func() bool { return r.report(borrower).Usage.CPUNeed != nil })
	r.sh("scancel %s", borrower)
	r.finish(borrower, "CANCELLED")
	if need := r.report(borrower).Usage.CPUNeed; need.BorrowedCores == nil {
		t.Errorf("the report has no loan: %+v", need)
	}
	r.awaitNoLoanCgroups()
}

func TestAStarvedJobIsToldWithoutLending(t *testing.T) {
	r := startTwoCores(t)
	job, pid := r.runHungry()
	r.await("a need for cores", func() bool { need := r.report(job).Usage.CPUNeed; return need != nil && need.Starved })
	r.awaitCores(pid, 0)
	r.touch("stop")
	r.finish(job, "COMPLETED")
	cpus := r.report(job).Usage.CPUNeed.CPUs()
	r.want(r.sh("cotenant report %s", job), "waited for its CPUs", fmt.Sprint("--cpus-per-task=", cpus))
}
