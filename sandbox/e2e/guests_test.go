package e2e

import (
	"fmt"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"cotenant/agent/share"
	"cotenant/sandbox/cluster"
)

var withGuests = set("policies=[{partition: gpu, guests: true, guests_opt_out: true}]")

// guestScript computes until the file JOBID.done exists, and a program that it starts says when it is warned. Each run leaves JOBID.RESTARTS.
const guestScript = `sh -c 'trap "echo warned" TERM
gpuload alloc=10G busy=10ms touch=$SLURM_JOB_ID.${SLURM_RESTART_COUNT:-0} busy-until=$SLURM_JOB_ID.done & wait $!' || exit`

// guest submits a guest, and waits until it has computed.
func (r *rig) guest() string {
	r.t.Helper()
	job := r.submit("--gpu-guest=11G", guestScript)
	r.awaitFiles(job + ".0")
	return job
}

// awaitRequeue waits until a guest is back in the queue, or running again, after saying why.
func (r *rig) awaitRequeue(guest string, why share.Departure) {
	r.t.Helper()
	r.await("the requeue of guest "+guest, func() bool {
		return r.field(guest, "RestartCnt") != "0" && r.field(guest, "State") != "COMPLETING"
	})
	r.want(r.read(guest+".out"), "cotenant: this guest job", why.Why())
}

func (r *rig) finishGuest(guest string) {
	r.t.Helper()
	r.touch(guest + ".done")
	r.finish(guest, "COMPLETED")
}

// hurryGuests waits for an empty queue, and spares the guests in it their pauses after a requeue.
// Slurm fails a job that starts again within a second of its requeue.
func (r *rig) hurryGuests() {
	r.t.Helper()
	for queue := r.sh("squeue -ho %i"); queue != ""; {
		before := queue
		r.await("a job's end", func() bool {
			_, _ = r.try("%s", `SLURM_TIME_FORMAT=%s squeue -ho '%i %r %S' | awk -v soon=$(($(date +%s) + 2)) '$2 == "BeginTime" && $3 + 0 > soon { print $1 }' |
				xargs -rI{} scontrol update JobId={} StartTime=now+2`)
			queue = r.sh("squeue -ho %i")
			return len(queue) < len(before)
		})
	}
}

func TestAGuestUsesAHeldGPUUntilItsOwnerNeedsIt(t *testing.T) {
	r := start(t, oneGPU, set("policies=[{partition: gpu, guests: true}]"))
	owner := r.submit("--gres=gpu:1", "gpuload info touch=up wait=look info wait=take alloc=78G busy=10ms touch=taken wait=done")
	r.awaitFiles("up")
	guest := r.guest()
	r.want(r.sh("scontrol --details show node"), "GresUsed=gpu:a100-80gb:1(IDX:0),shard:a100-80gb:0")
	r.await("the guest's gain", func() bool { return r.gpus()[0].Guests.GainedSeconds > 0.2 })
	r.want(r.sh("cotenant status"), "guests have gained")
	r.want(r.sh("cotenant doctor"), "Slurm counts them as gres/")
	r.refused("sbatch --gres=gpu:1 --gpu-alone --wrap=true", "--gpu-alone is not allowed")

	r.touch("look")
	r.touch("take")
	r.awaitFiles("taken")
	r.awaitRequeue(guest, share.MemoryTaken)
	r.want(r.read(guest+".out"), "warned")
	r.touch("done")
	free := regexp.MustCompile(`free\S*=\S+`).FindAllString(r.finish(owner, "COMPLETED"), -1)
	if len(free) != 2 || free[0] != free[1] {
		t.Errorf("alone and beside a guest, the owner saw %q", free)
	}
	if hosting := r.report(owner).Usage.Hosting; hosting == nil || hosting.Seconds == 0 || hosting.MemoryWaitSeconds == 0 {
		t.Errorf("the owner's report has %+v", hosting)
	}
	r.finishGuest(guest)
	r.wantNothingLeft()
}

// Slurm gives such a job all of a node's GRES, the guests' too.
func TestAJobThatTakesAWholeNodeIsNoGuest(t *testing.T) {
	r := start(t, withGuests, slurmConf("PartitionName=whole Nodes=ALL OverSubscribe=EXCLUSIVE"))
	const script = "gpuload alloc=78G && ! printenv OMPI_MCA_btl_openib_if_include"
	for _, options := range []string{"--exclusive", "--exclusive --gres=gpu:2", "-p whole", "-p whole --gres=gpu:1"} {
		job := r.submit(options, script)
		r.wantNot(r.finish(job, "COMPLETED"), "cotenant:")
		r.wantNot(r.sh("srun --gres=gpu:1 %s sh -c '%s'", options, script), "cotenant:")
		r.wantNot(r.sh("cotenant report %s", job), "guest job")
	}
	r.wantNothingLeft()
}

// unseenByInterposer runs gpuload with no interposer, and no sign of that beforehand.
const unseenByInterposer = "LD_PRELOAD=libm.so.6 COTENANT_PRELOAD= gpuload"

func TestOwnersThatStartLaterComeBeforeAGuest(t *testing.T) {
	onlyIfThorough(t)
	r := start(t, oneGPU, withGuests)
	for name, c := range map[string]struct {
		options, script string
		why             share.Departure
	}{
		"whole":     {"--gres=gpu:1", "gpuload alloc=78G", share.MemoryTaken},
		"shares":    {"--gres=shard:8", "srun gpuload alloc=75G", share.MemoryTaken},
		"MPS":       {"--gres=shard:8 --gpu-mode=mps", "gpuload alloc=75G", share.Unwelcome},
		"opted out": {"--gres=gpu:1 --gpu-alone", "gpuload alloc=78G", share.Unwelcome},
		"unset":     {"--gres=gpu:1", "unset LD_PRELOAD; gpuload alloc=78G", share.Unwelcome},
		"env -i":    {"--gres=gpu:1", "env -i LD_LIBRARY_PATH=$LD_LIBRARY_PATH $(which gpuload) alloc=78G", share.Unwelcome},
		"own environment": {"--gres=gpu:1", `python3 -c 'import os, subprocess
subprocess.run(["gpuload", "alloc=78G"], check=True, env={k: os.environ[k] for k in ("PATH", "LD_LIBRARY_PATH")})'`, share.Unwelcome},
		"as a container": {"--gres=gpu:1", unseenByInterposer + " idle=3s alloc=78G", share.Unwelcome},
	} {
		t.Run(name, func(t *testing.T) {
			r := r.in(t)
			guest := r.guest()
			r.finish(r.submit(c.options, c.script), "COMPLETED")
			r.awaitRequeue(guest, c.why)
			r.finishGuest(guest)
		})
	}
	r.wantNothingLeft()
}

func TestAGuestGoesWithoutTheAgent(t *testing.T) {
	onlyIfThorough(t)
	r := start(t, oneGPU, withGuests)
	for name, signal := range map[string]syscall.Signal{"dead": syscall.SIGKILL, "hung": syscall.SIGSTOP} {
		for _, later := range []bool{false, true} {
			t.Run(fmt.Sprint(name, ", owner later: ", later), func(t *testing.T) {
				r := r.in(t)
				guest := r.guest()
				submit := func() string {
					return r.submit("--gres=gpu:1", fmt.Sprintf("gpuload touch=%s.up wait=%[1]s.take alloc=78G busy=10ms", guest))
				}
				var owner string
				if !later {
					owner = submit()
					r.awaitFiles(guest + ".up")
				}
				must(t, syscall.Kill(r.PID(cluster.AgentName(r.NodeNames[0])), signal))
				r.touch(guest + ".take")
				if later {
					owner = submit()
				}
				r.finish(owner, "COMPLETED")
				r.awaitRequeue(guest, "")
				r.restartAgents()
				r.sh("scontrol update JobId=%s StartTime=now", guest) // to spare the test Slurm's own pause
				r.finishGuest(guest)
			})
		}
	}
	r.wantNothingLeft()
}

func TestAGuestThatIsSentAwayWhileSlurmctldIsDownComesBack(t *testing.T) {
	onlyIfThorough(t)
	r := start(t, oneGPU, withGuests)
	owner := r.submit("--gres=gpu:1", "gpuload touch=up wait=take alloc=78G touch=taken wait=done")
	r.awaitFiles("up")
	guest := r.guest()
	r.withoutSlurmctld(func() {
		r.touch("take")
		r.awaitFiles("taken")
	})
	r.awaitRequeue(guest, share.MemoryTaken)
	r.touch("done")
	r.finish(owner, "COMPLETED")
	r.touch(guest + ".done")
	r.hurryGuests()
	r.finish(guest, "COMPLETED")
}

func TestAGuestWithoutTheInterposerIsHeld(t *testing.T) {
	onlyIfThorough(t)
	r := start(t, oneGPU, withGuests)
	owner := r.submit("--gres=gpu:1", "gpuload --gap=50ms touch=up busy-until=done")
	r.awaitFiles("up")
	for _, variable := range []string{"LD_PRELOAD", "COTENANT_METER"} {
		guest := r.submit("--gpu-guest=1G", "env -u "+variable+" setsid gpuload alloc=40G busy-until=never")
		r.await("the guest's hold", func() bool { return r.field(guest, "Reason") == "JobHeldUser" })
		r.want(r.read(guest+".out"), share.Escaped.Why())
	}
	r.touch("done")
	r.finish(owner, "COMPLETED")
}

func TestAGuestWhoseKernelNeverEndsIsSentAway(t *testing.T) {
	onlyIfThorough(t)
	r := start(t, oneGPU, withGuests)
	guest := r.submit("--gpu-guest=1G", "gpuload --kernel=1h busy=1ms")
	r.await("the guest's kernel", func() bool { return r.gpus()[0].Guests.GPUSeconds > 0 })
	r.submit("--gres=gpu:1", "gpuload --burst=300ms --gap=700ms busy-until=never")
	r.awaitRequeue(guest, share.Overstayed)
}

func TestAStarvedGuestIsSteeredToAnIdleGPU(t *testing.T) {
	onlyIfThorough(t)
	r := start(t, withGuests, set("guests.starved_after=3s"))
	gpus := r.gpus()
	idle := r.submit("--gres=gpu:2", fmt.Sprintf(`CUDA_VISIBLE_DEVICES=%s gpuload touch=up wait=done &
CUDA_VISIBLE_DEVICES=%s gpuload wait=work busy-until=done; wait`, gpus[1].UUID, gpus[0].UUID))
	r.awaitFiles("up")
	guest := r.guest()
	r.touch("work")
	r.awaitRequeue(guest, share.Starved)
	r.awaitFiles(guest + ".1")
	if jobs := r.gpus()[1].Jobs; len(jobs) != 2 {
		t.Errorf("the idle GPU has %+v", jobs)
	}
	r.finishGuest(guest)
	r.touch("done")
	r.finish(idle, "COMPLETED")
	r.wantNothingLeft()
}

func TestASteeredGuestKeepsToItsGPUAndLosesItsRoute(t *testing.T) {
	onlyIfThorough(t)
	r := start(t, withGuests)
	owner := r.submit("--gres=gpu:1", "gpuload alloc=55G touch=up wait=take alloc=20G")
	r.awaitFiles("up")
	guest := r.submit("--gpu-guest=31G", `for d in 0 1; do CUDA_VISIBLE_DEVICES=$d gpuload alloc=14G touch=on$d wait=done & done; wait`)
	r.awaitFiles("on0", "on1")
	r.want(r.sh("squeue -hj %s -o %%b", guest), ":2")
	r.touch("take")
	r.finish(owner, "COMPLETED")

	r.sh("scontrol requeuehold %s", guest)
	r.await("the end of its route", func() bool { return strings.HasSuffix(strings.TrimSpace(r.sh("squeue -hj %s -o %%b", guest)), ":1") })
	r.touch("done")
	r.sh("scontrol release %[1]s; scontrol update JobId=%[1]s StartTime=now", guest)
	r.finish(guest, "COMPLETED")
}

func TestASuspendedGuestThatIsSentAwaySaysThatItIsHeld(t *testing.T) {
	onlyIfThorough(t)
	r := start(t, oneGPU, withGuests)
	guest := r.guest()
	r.sh("scontrol suspend %s", guest)
	r.finish(r.submit("--gres=gpu:1", "gpuload alloc=78G"), "COMPLETED")
	r.await("its comment", func() bool { return strings.Contains(r.sh("squeue -hj %s -o %%k", guest), "scontrol release "+guest) })
	r.sh("scontrol release %[1]s; scontrol update JobId=%[1]s StartTime=now", guest)
	r.finishGuest(guest)
}

func TestAGuestFindsTheOneGPUWithRoom(t *testing.T) {
	onlyIfThorough(t)
	r := start(t, withGuests, func(o *cluster.Options) { o.Nodes, o.Accounting = 2, true })
	for i, sizes := range [][2]string{{"75G", "75G"}, {"75G", "1G"}} {
		r.submit("--gres=gpu:2 --nodelist="+r.NodeNames[i], fmt.Sprintf(
			"gpuload --device=1 alloc=%s touch=a%d wait=done & gpuload alloc=%s touch=b%[2]d wait=done; wait", sizes[0], i, sizes[1]))
	}
	r.awaitFiles("a0", "b0", "a1", "b1")
	guest := r.submit("--gpu-guest=11G", "echo $SLURMD_NODENAME >>began; gpuload alloc=10G busy=10ms")
	r.finish(guest, "COMPLETED")
	if began := strings.TrimSpace(r.read("began")); began != r.NodeNames[1] {
		t.Errorf("its script began on %q", began)
	}
	r.await("the guest's TRES", func() bool {
		tres := r.sh("sacct -nXP -j %s -o AllocTRES", guest)
		return regexp.MustCompile(`gres/(guest|nic)=`).MatchString(tres) && !strings.Contains(tres, "gres/gpu")
	})
}

func TestAGuestGetsBackTheTimeThatItWaited(t *testing.T) {
	onlyIfThorough(t)
	r := start(t, oneGPU, withGuests)
	r.submit("--gres=gpu:1", "gpuload touch=up busy-until=done")
	r.awaitFiles("up")
	guest := r.submit("--gpu-guest=1G --time=1", "gpuload busy-until=done")
	r.await("a longer time limit", func() bool { return r.field(guest, "TimeLimit") == "2:00" })
	r.sh("scontrol requeue %s", guest)
	r.await("its own time limit", func() bool { return r.field(guest, "TimeLimit") == "1:00" })
}

func TestGuestsInEveryFormOfJob(t *testing.T) {
	onlyIfThorough(t)
	r := start(t, oneGPU, withGuests, slurmConf("JobRequeue=0"))
	takeAll := func() { r.finish(r.submit("--gres=gpu:1", "gpuload alloc=78G"), "COMPLETED") }

	r.want(r.sh("srun --gpu-guest=2G gpuload alloc=1G busy=10ms"), "busy")
	r.refused("srun --gpu-guest=2G gpuload alloc=3G", "ask for more with --gpu-guest")

	deaf := r.submit("--gpu-guest=11G", `srun sh -c "trap '' TERM; gpuload alloc=10G touch=deaf busy-until=done"`)
	r.awaitFiles("deaf")
	takeAll()
	r.awaitRequeue(deaf, share.MemoryTaken)
	r.touch("done")
	r.finish(deaf, "COMPLETED")

	// A script that saves its work and exits 0 has not finished.
	array := r.submit("--gpu-guest=11G --array=1-2", `trap 'exit 0' TERM
gpuload alloc=10G touch=task$SLURM_ARRAY_TASK_ID busy-until=go & wait $! && echo $SLURM_ARRAY_TASK_ID >>finished`)
	r.awaitFiles("task1")
	takeAll()
	r.touch("go")
	r.awaitEmptyQueue()
	if finished := strings.Fields(r.read("finished")); len(finished) != 2 {
		t.Errorf("of array %s, tasks %v finished", array, finished)
	}

	shell := r.command(t.Context(), "salloc", "--gpu-guest=11G", "sh", "-c", "srun gpuload alloc=10G touch=shell busy-until=never; srun touch again; exec sleep 600")
	must(t, shell.Start())
	t.Cleanup(func() { _, _ = shell.Process.Kill(), shell.Wait() })
	r.awaitFiles("shell")
	takeAll()
	r.awaitEmptyQueue()
	r.refused("ls again", "No such file")

	// One that is turned away as it arrives gives up its slot too.
	full := r.submit("--gres=gpu:1", "gpuload alloc=78G touch=full wait=emptied")
	r.awaitFiles("full")
	told, _ := r.try("salloc --gpu-guest=11G sh -c 'srun true; while squeue -h -t R -j $SLURM_JOB_ID | grep -q .; do sleep 0.2; done'")
	r.want(told, "this guest job ends", "revoked")
	r.touch("emptied")
	r.finish(full, "COMPLETED")

	cancelled := r.guest()
	r.sh("scancel %s", cancelled)
	r.finish(cancelled, "CANCELLED")
	if r.field(cancelled, "RestartCnt") != "0" {
		t.Error("a cancelled guest came back")
	}
	r.wantNothingLeft()
}
