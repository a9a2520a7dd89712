package e2e

import (
	"fmt"
	"math"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"time"

	"cotenant/agent/share"
	"cotenant/sandbox/cluster"
)

func (r *rig) now(job string) share.Sample {
	for _, gpu := range r.gpus() {
		for _, running := range gpu.Jobs {
			if fmt.Sprint(running.JobID) == job && running.Now != nil {
				return *running.Now
			}
		}
	}
	return share.Sample{}
}

func (r *rig) awaitBusy(job string) {
	r.t.Helper()
	r.await("a busy sample of job "+job, func() bool { busy := r.now(job).GPUBusy; return busy != nil && *busy > 0 })
}

func TestQuarterOfAGPU(t *testing.T) {
	for name, settings := range map[string][]string{
		"mps":                    {"mode=mps"},
		"mps with no interposer": {"mode=mps", "interposer.off_partitions=[gpu]"},
		"timeslice":              {"mode=timeslice"},
	} {
		t.Run(name, func(t *testing.T) {
			r := start(t, togetherOnOneGPU, set(settings...))
			neighbour := r.submit("--gres=shard:2", "gpuload alloc=18G touch=ready busy-until=done")
			r.awaitFiles("ready")
			greedy := r.submit("--gres=shard:2", showLimits+"; gpuload "+strings.Repeat("alloc=1G ", 21))
			output := r.finish(greedy, "FAILED")
			r.want(output, fmt.Sprint("held_bytes=", 19*share.GiB), "OUT_OF_MEMORY", "cotenant: ", "limit is 19.2")
			r.wantNot(output, fmt.Sprint("held_bytes=", 20*share.GiB))
			r.touch("done")
			r.wantNot(r.finish(neighbour, "COMPLETED"), "cotenant:")

			a := r.report(greedy).Allocations[0]
			if a.Share != 0.25 || a.CPUs != 2 || *a.MemoryLimit >= 20*share.GiB || *a.MemoryLimit < 19*share.GiB ||
				a.GPUUUID != r.report(neighbour).Allocations[0].GPUUUID {
				t.Errorf("allocation: %+v", a)
			}
			if a.Mode == share.MPS {
				r.want(output, "threads=25 pipe=set")
			}
			r.wantNothingLeft()
		})
	}
}

func TestEveryJobFillsItsShareAtOnce(t *testing.T) {
	r := start(t, set("mode=mps"), func(o *cluster.Options) { o.GPUs, o.Model = 1, "v100" })
	users := []*rig{r}
	if os.Geteuid() == 0 {
		users = append(users, r.as(alice), r.as(bob))
	}
	var jobs []string
	for i := range 8 {
		jobs = append(jobs, users[i%len(users)].submit("--gres=shard:1", fmt.Sprintf("gpuload fill=1M touch=full%d busy=50ms wait=done", i)))
		r.awaitFiles(fmt.Sprint("full", i))
	}
	r.touch("done")
	for _, job := range jobs {
		output := r.finish(job, "COMPLETED")
		r.want(output, fmt.Sprint("held_bytes=", *r.report(job).Allocations[0].MemoryLimit))
	}
}

// MPS limits each process, so two workers would get twice the memory.
func TestTheMemoryLimitIsForTheWholeJob(t *testing.T) {
	r := start(t, set("memory.watchdog_grace=0"))
	neighbour := r.submit("--gres=shard:1 --gpu-mode=mps", "gpuload alloc=8G busy-until=done")
	r.awaitBusy(neighbour)
	for i, launcher := range []string{"", "srun --overlap"} {
		for _, mode := range []string{"mps", "timeslice"} {
			job := r.submit("--gres=shard:1 --gpu-mode="+mode, fmt.Sprintf(`
				%[1]s sh -c 'echo $$ > %[2]s.pid; exec gpuload alloc=8G touch=%[2]s wait=never' &
				gpuload wait=%[2]s; %[1]s gpuload alloc=8G && echo second fitted
				kill -KILL $(cat %[2]s.pid); wait; %[1]s gpuload alloc=8G && echo given back`, launcher, fmt.Sprint(mode, i)))
			output := r.finish(job, "COMPLETED")
			r.want(output, "OUT_OF_MEMORY", "given back")
			r.wantNot(output, "second fitted")
		}
	}
	cheat := r.submit("--gres=shard:1", "env -u LD_PRELOAD -u CUDA_MPS_PIPE_DIRECTORY gpuload alloc=30G wait=never")
	r.want(r.finish(cheat, "FAILED"), "cotenant: the job held 30", "was killed")
	r.touch("done")
	r.finish(neighbour, "COMPLETED")
}

// One MPS server serves one user, and a second user's job would wait unseen.
func TestTwoUsersProgressTogether(t *testing.T) {
	for _, c := range []struct {
		name, driver string
		multiUser    bool
		takeTurns    bool
	}{{"a daemon each", "", false, true}, {"one server", "", true, false}, {"no such server on this driver", "535", true, true}} {
		t.Run(c.name, func(t *testing.T) {
			r := start(t, togetherOnOneGPU, set("mode=mps", fmt.Sprint("mps.multi_user=", c.multiUser)), func(o *cluster.Options) { o.Driver = c.driver })
			first := r.as(alice).submit("--gres=shard:4", "echo $CUDA_MPS_PIPE_DIRECTORY > pipe; gpuload info busy=50ms touch=a busy-until=done")
			second := r.as(bob).submit("--gres=shard:4", "gpuload info busy=50ms touch=b busy-until=done")
			r.awaitFiles("a", "b")
			if c.takeTurns {
				r.as(bob).refused("ls $(cat pipe)", "Permission denied")
			}
			r.touch("done")
			for _, job := range []string{first, second} {
				output := r.finish(job, "COMPLETED")
				r.want(output, "mps=1")
				if strings.Contains(output, "take turns") != c.takeTurns {
					t.Errorf("job %s printed:\n%s", job, output)
				}
			}
			r.wantNothingLeft()
		})
	}
}

func TestAFaultUnderMPS(t *testing.T) {
	for _, driver := range []string{"535", "595"} {
		t.Run(driver, func(t *testing.T) {
			r := start(t, set("mode=mps"), func(o *cluster.Options) { o.Driver = driver })
			must(t, r.machine().SetUnsafeKill(true))
			const failLater = " || { until [ -e blamed ]; do sleep 0.1; done; false; }" // the server logs a fault in its own time
			victim := r.submit("--gres=shard:2", "gpuload busy-until=never"+failLater)
			cancelled := r.submit("--gres=shard:2", "gpuload --kernel=100ms --burst=1s busy-until=never")
			leaves := r.submit("--gres=shard:1", "gpuload --kernel=100ms --burst=1s busy-until=never & gpuload wait=leave")
			// It keeps the faulted server from recovering by itself.
			lingers := r.submit("--gres=shard:1", "gpuload alloc=1G touch=lingering wait=done")
			r.awaitFiles("lingering")
			for _, job := range []string{victim, cancelled, leaves} {
				r.awaitBusy(job)
			}
			r.sh("scancel %s", cancelled)
			r.touch("leave")
			r.finish(cancelled, "CANCELLED")
			r.finish(leaves, "COMPLETED")
			r.want(r.sh("srun --gres=shard:1 gpuload info busy=10ms"), "mps=1")
			r.wantNot(r.read(victim+".out")+r.sh("cotenant report %s", victim), "CUDA_ERROR", "fatal")

			culprit := r.submit("--gres=shard:2", "gpuload busy-until=now fault"+failLater)
			r.awaitBusy(culprit)
			r.touch("now")
			r.awaitNote(victim, "fatal GPU error")
			r.touch("blamed")
			r.want(r.finish(victim, "FAILED"), "in a neighbour, job "+culprit, "--gpu-mode=timeslice")
			r.want(r.finish(culprit, "FAILED"), "in this job")
			r.want(r.sh("cotenant report %s", victim), "neighbour, job "+culprit)
			r.want(r.sh("srun --gres=shard:8 gpuload info busy=10ms"), "mps=1", r.machine().GPUs()[1].UUID)
			r.want(r.sh("srun --gres=shard:2 gpuload info busy=10ms"), "mps=1", r.machine().GPUs()[0].UUID)
			r.touch("done")
			r.finish(lingers, "COMPLETED")
		})
	}
}

// The emulated NVML numbers its GPUs in the opposite order to their device files.
func TestLimitsAndSamplesFollowTheRightCard(t *testing.T) {
	r := start(t)
	computes := r.submit("--gres=shard:4", "gpuload info alloc=3G busy-until=stop && touch stopped3 && "+untilTouched("done"))
	r.awaitBusy(computes)
	sleeps := r.submit("--gres=shard:4", "gpuload info alloc=20G wait=done")
	r.await("the second job", func() bool { memory := r.now(sleeps).GPUMemory; return memory != nil && *memory > 0 })
	elsewhere := r.submit("--gres=shard:4", "printenv CUDA_VISIBLE_DEVICES; gpuload info alloc=9G busy-until=stop && touch stopped9 && "+untilTouched("done"))
	r.awaitBusy(elsewhere)
	r.await("five seconds of samples", func() bool { return r.report(sleeps).Usage.Seconds > 5 })
	// A job that ends during a round of samples is not charged for that round.
	r.touch("stop")
	r.awaitFiles("stopped3", "stopped9")
	stopped := r.report(sleeps).Usage.Seconds
	r.await("two more rounds", func() bool { return r.report(sleeps).Usage.Seconds > stopped+2 })
	r.touch("done")

	gpus, jobEnergy := r.machine().GPUs(), 0.0
	for job, want := range map[string]struct{ minor, gib int }{computes: {0, 3}, sleeps: {0, 20}, elsewhere: {1, 9}} {
		r.want(r.finish(job, "COMPLETED"), gpus[want.minor].UUID)
		report := r.report(job)
		if gib := int(report.Usage.GPUMemory.Peak) >> 30; report.Allocations[0].GPUUUID != gpus[want.minor].UUID || gib != want.gib {
			t.Errorf("job %s held %d GiB on %s", job, gib, report.Allocations[0].GPUUUID)
		}
		if busy := report.Usage.GPUBusy.Peak; (busy > 0.05) == (job == sleeps) {
			t.Errorf("job %s was at most %.2f busy", job, busy)
		}
		if report.Usage.CPUCores == nil || report.Usage.RSS.Peak == 0 {
			t.Errorf("job %s has no use of the host: %+v", job, report.Usage)
		}
		jobEnergy += *report.Usage.EnergyJoules
	}
	if energy := *r.report(sleeps).Usage.EnergyJoules; energy != 0 {
		t.Errorf("a job that never computed was charged %.1f J", energy)
	}
	for _, gpu := range r.gpus() {
		jobEnergy -= *gpu.EnergyJoules - *gpu.IdleEnergyJoules
	}
	if math.Abs(jobEnergy) > 0.01 {
		t.Errorf("jobs' energy and the idle remainder differ from the devices' by %.2f J", jobEnergy)
	}
	r.want(r.sh("cotenant report %s", computes), "is guaranteed", "estimate")
	if r.Cgroups != "" && !strings.HasPrefix(r.read(elsewhere+".out"), "0\n") {
		t.Errorf("a confined job should know its GPU as 0:\n%s", r.read(elsewhere+".out"))
	}
}

// Slurm 25.11 puts UUIDs where earlier releases put numbers.
func TestThePrologTakesAnyFormOfDevice(t *testing.T) {
	r := start(t)
	gpu := r.machine().GPUs()[0].UUID
	for _, device := range []string{"1", gpu, "MIG-" + gpu[4:], "MIG-" + gpu + "/1/0"} {
		// A bare salloc runs no prolog of its own.
		output := r.sh(`salloc --gres=shard:2 sh -c 'env -i SLURM_CONF=$SLURM_CONF SLURM_JOB_ID=$SLURM_JOB_ID SLURMD_NODENAME=%s CUDA_VISIBLE_DEVICES=%s `+
			`$(which cotenant-prolog); cotenant report $SLURM_JOB_ID --json'`, r.NodeNames[0], device)
		r.want(output, `"gpu_uuid": "`+gpu)
	}
}

// Slurm before 23.11.5 could give one GPU out whole and as shards. Here scontrol is made to say so.
func givingGPUsOutTwice(t *testing.T) func(*cluster.Options) {
	tools, err := os.MkdirTemp("", "slurm")
	must(t, err)
	t.Cleanup(func() { os.RemoveAll(tools) })
	scontrol, err := exec.LookPath("scontrol")
	must(t, err)
	wrapper := "#!/bin/sh\n" + scontrol + ` "$@" | sed -u 's/(IDX:1)/(IDX:0)/; s|(0/8,2/8)|(2/8,0/8)|'` + "\n"
	must(t, exec.Command("sh", "-c", `ln -s /usr/bin/s[aqbi]* /usr/sbin/slurmd "$1" && printf %s "$2" > "$1/scontrol" && chmod 755 "$1/scontrol"`, "sh", tools, wrapper).Run())
	return set("slurm_bin_dir=" + tools)
}

func TestAGPUGivenOutTwice(t *testing.T) {
	r := start(t, givingGPUsOutTwice(t))
	orders := []string{"--gres=shard:2", "--gres=gpu:1"}
	for i := range 2 {
		first := r.submit(orders[0], fmt.Sprintf("gpuload touch=up%d wait=done%[1]d", i))
		r.awaitFiles(fmt.Sprint("up", i))
		r.refused("srun "+orders[1]+" true", "already in use by job "+first, "23.11.5")
		second := r.submit(orders[1]+" --no-requeue", "echo began")
		r.awaitSentBack(second)
		r.wantNot(r.read(second+".out"), "began")
		r.touch(fmt.Sprint("done", i))
		r.finish(first, "COMPLETED")
		r.want(r.finish(second, "COMPLETED"), "began")
		slices.Reverse(orders)
	}
}

func TestNoPartOfAHeterogeneousJobIsLeftToServeSlurmsPause(t *testing.T) {
	r := start(t, twoNodes, givingGPUsOutTwice(t))
	rival := r.submit("--gres=shard:2 -w "+r.NodeNames[0], "gpuload touch=up wait=done")
	r.awaitFiles("up")
	r.write("job", "#!/bin/sh\n#SBATCH -n1 --gres=gpu:1 -w "+r.NodeNames[0]+"\n#SBATCH hetjob\n#SBATCH -n1\necho began\n")
	job := r.sh("%s", "sbatch --parsable -o %j.out job")
	r.awaitSentBack(job)
	pauseEnds, err := time.ParseInLocation("2006-01-02T15:04:05", r.field(job, "EligibleTime"), time.Local)
	must(t, err)
	r.touch("done")
	r.finish(rival, "COMPLETED")
	r.want(r.finish(job, "COMPLETED"), "began")
	if time.Now().After(pauseEnds) {
		t.Errorf("the job waited until %v", pauseEnds)
	}
}

// Slurm 22.05 takes a GPU for free once any of its shares has ended.
func TestAWholeGPUJobBesideSharesThatEnd(t *testing.T) {
	r := start(t, oneGPU)
	shares := r.hold(2, "--gres=shard:2")
	r.touch("end" + shares[0])
	r.finish(shares[0], "COMPLETED")
	whole := r.submit("--gres=gpu:1", "test -e done && gpuload alloc=78G")
	r.await("Slurm to look at the job", func() bool { return r.field(whole, "State") == "PENDING" && r.field(whole, "Reason") != "None" })
	r.touch("done")
	r.finish(whole, "COMPLETED")
}

func TestModesMeetOnOneGPU(t *testing.T) {
	r := start(t, set("interposer.job_may_disable=true", "job_summary=true"))
	r.want(r.sh("LD_PRELOAD=libm.so.6 srun --gres=shard:1 printenv LD_PRELOAD"), "libm.so.6:"+r.Path("bin", "libcotenant_interposer.so"))
	r.want(r.sh("srun --gres=shard:1 --gpu-interposer=off sh -c '%s'", showLimits), "threads=12.5 pipe=set meter=\n")
	r.want(r.finish(r.submit("--gres=shard:1", "srun --gpu-limit=30% true"), "COMPLETED"), "this step keeps the job's")
	for asked, warns := range map[string]bool{"50%": true, "30G": true, "25%": false, "19G": false} {
		if output := r.sh("salloc --gres=shard:2 srun --gpu-share=%s true", asked); strings.Contains(output, "this step keeps the job's") != warns {
			t.Errorf("a step that asks for %s of a quarter was told %q", asked, output)
		}
	}
	r.want(r.sh("srun --gres=shard:1 --gpu-interposer=off --gpu-mode=timeslice true"), "cotenant: ", "not enforced")

	for _, c := range []struct{ first, second, told string }{{"timeslice", "mps", "joined them instead of MPS"}, {"mps", "timeslice", "runs apart"}} {
		first := r.submit("--gres=shard:2 --gpu-mode="+c.first, fmt.Sprintf("gpuload touch=%s wait=%[1]s-done", c.first))
		r.awaitFiles(c.first)
		if mode := r.gpus()[0].Mode; mode != c.first {
			t.Errorf("the GPU is in mode %s, not %s", mode, c.first)
		}
		second := r.submit("--gres=shard:2 --gpu-limit=60% --gpu-mode="+c.second, "gpuload info; srun true; echo last line")
		own, ours, _ := strings.Cut(r.finish(second, "COMPLETED"), "last line\n")
		r.want(own, "mps=0")
		r.wantNot(own, "cotenant:")
		r.want(ours, c.told)
		if strings.Count(ours, "cotenant: ") != 4 || strings.Count(ours, "\n") != 4 {
			t.Errorf("one note and three lines of summary should follow the job's output:\n%s", ours)
		}
		if a := r.report(second).Allocations[0]; a.Mode != share.Timeslice || a.ComputeLimit != 0.6 {
			t.Errorf("allocation: %+v", a)
		}
		r.touch(c.first + "-done")
		r.finish(first, "COMPLETED")
	}
}
