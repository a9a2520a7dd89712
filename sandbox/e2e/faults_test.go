package e2e

import (
	"database/sql"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	_ "github.com/mattn/go-sqlite3"
	"github.com/prometheus/procfs"

	"cotenant/agent/api"
	"cotenant/agent/share"
	"cotenant/sandbox/cluster"
)

func mixedNode(o *cluster.Options) { o.MIGGPUs = 1 }

var everyMode = []string{"mps", "timeslice", "mig"}

// wantLimitsHold runs a job in each mode, which must be able to use its share and no more.
func (r *rig) wantLimitsHold() {
	r.t.Helper()
	var jobs []string
	for _, mode := range everyMode {
		jobs = append(jobs, r.submit("--gres=shard:1 --gpu-mode="+mode, "gpuload alloc=8G busy=10ms && ! gpuload alloc=11G"))
	}
	for _, job := range jobs {
		r.finish(job, "COMPLETED")
	}
}

// across keeps a job of each mode running while fault happens, and checks that they and later ones are sound.
func (r *rig) across(fault func()) {
	r.t.Helper()
	var jobs []string
	for _, mode := range everyMode {
		jobs = append(jobs, r.submit("--gres=shard:2 --gpu-mode="+mode, "gpuload --gap=20ms touch="+mode+" busy-until=done && srun gpuload alloc=18G"))
		r.awaitFiles(mode)
	}
	fault()
	r.wantLimitsHold()
	r.await("the running jobs to be known", func() bool { gpus := r.gpus(); return len(gpus[0].Jobs)+len(gpus[1].Jobs) == len(jobs) })
	r.touch("done")
	for _, job := range jobs {
		r.finish(job, "COMPLETED")
	}
	r.wantNothingLeft()
}

func (r *rig) database() string { return r.Path("nodes", r.NodeNames[0], "state", "cotenant.db") }

func (r *rig) openDatabase() *sql.DB {
	store, err := sql.Open("sqlite3", r.database()+"?_busy_timeout=60000&_txlock=immediate")
	must(r.t, err)
	r.t.Cleanup(func() { store.Close() })
	return store
}

// hook runs the prolog or the epilog as slurmd would.
func (r *rig) hook(name, job string) {
	r.t.Helper()
	r.sh("SLURM_JOB_GPUS=0 SLURM_JOB_ID=%s SLURM_JOB_RESTART_COUNT=0 SLURMD_NODENAME=%s cotenant-%s", job, r.NodeNames[0], name)
}

// loseHooks makes Slurm's hooks do nothing until the function that it returns is called.
func (r *rig) loseHooks() (restore func()) {
	hook := r.Path("bin", "cotenant-hook")
	must(r.t, os.Rename(hook, hook+".away"))
	return func() { must(r.t, os.Rename(hook+".away", hook)) }
}

// mpsDaemon is the pid of the node's one control daemon.
func (r *rig) mpsDaemon() (pid int) {
	all, _ := procfs.AllProcs()
	runDir, err := filepath.EvalSymlinks(r.RunDir(r.NodeNames[0]))
	must(r.t, err)
	oldest := ^uint64(0)
	for _, process := range all {
		env, _ := process.Environ()
		if stat, err := process.Stat(); err == nil && stat.Starttime < oldest && strings.Contains(strings.Join(env, " "), "CUDA_MPS_LOG_DIRECTORY="+runDir+"/") {
			pid, oldest = process.PID, stat.Starttime
		}
	}
	return pid
}

func TestABadDatabase(t *testing.T) {
	for name, c := range map[string]struct {
		spoil  func(*rig)
		logged string
	}{
		"corrupt": {func(r *rig) {
			must(r.t, r.KillAgents())
			must(r.t, os.Remove(r.database()+"-wal"))
			must(r.t, os.WriteFile(r.database(), []byte(strings.Repeat("rubbish ", 4096)), 0o600))
			must(r.t, r.StartAgents(r.t.Context()))
		}, "damaged"},
		"newer": {func(r *rig) {
			_, err := r.openDatabase().Exec("INSERT INTO goose_db_version (version_id, is_applied) VALUES (9999, 1)")
			must(r.t, err)
			r.restartAgents()
		}, "a newer cotenant wrote it"},
		"locked": {func(r *rig) {
			lock, err := r.openDatabase().Begin()
			must(r.t, err)
			r.wantLimitsHold()
			r.await("a write to fail", func() bool { return strings.Contains(r.agentLog(), "database is locked") })
			must(r.t, lock.Rollback())
		}, "database is locked"},
		"full": {func(r *rig) {
			r.as(0)
			must(r.t, r.KillAgents())
			dir := filepath.Dir(r.database())
			if err := syscall.Mount("tmpfs", dir, "tmpfs", 0, "size=1M,mode=700"); err != nil {
				r.t.Skip("cannot mount a small disk:", err)
			}
			r.t.Cleanup(func() { must(r.t, syscall.Unmount(dir, syscall.MNT_DETACH)) })
			must(r.t, r.StartAgents(r.t.Context()))
			r.refused("cat /dev/zero > "+dir+"/filler", "No space")
		}, "disk is full"},
	} {
		t.Run(name, func(t *testing.T) {
			r := start(t, mixedNode)
			r.across(func() { c.spoil(r) })
			r.want(r.agentLog(), c.logged)
		})
	}
}

func TestHooksThatAreLostDoubledOrLate(t *testing.T) {
	r := start(t, mixedNode)
	ended := r.submit("--gres=shard:4 --gpu-mode=mig", "true")
	r.finish(ended, "COMPLETED")
	r.across(func() {
		for job := range strings.FieldsSeq(r.sh("squeue -ho %i")) {
			r.hook("prolog", job)
		}
		r.hook("epilog", ended)
		r.hook("prolog", ended)
		r.hook("epilog", "999")

		restore := r.loseHooks()
		r.wantLimitsHold()
		restore()
		r.restartAgents() // it would notice within a minute anyway
	})
}

func TestAJobIDThatComesRoundAgain(t *testing.T) {
	r := start(t, set("mode=mps"))
	restore := r.loseHooks()
	first := r.submit("--gres=shard:8", "true")
	r.finish(first, "COMPLETED")
	ended := time.Now()
	restore()
	must(t, r.Kill("slurmctld"))
	r.sh("rm -r %s/*", r.Path("state"))
	r.await("a later second", func() bool { return time.Since(ended) > 2*time.Second })
	must(t, r.StartController(t.Context()))
	must(t, r.Signal("slurmd-"+r.NodeNames[0], syscall.SIGTERM))
	r.sh("rm -r %s/*", r.Path("spool"))
	must(t, r.StartSlurmd(r.NodeNames[0]))

	second := r.submit("--gres=shard:2", showLimits)
	r.want(r.finish(second, "COMPLETED"), quarterUnderMPS)
	if first != second || r.report(second).Allocations[0].Share != 0.25 {
		t.Errorf("jobs %s and %s: %+v", first, second, r.report(second))
	}
	r.wantNothingLeft()
}

func TestAReboot(t *testing.T) {
	r := start(t)
	job := r.submit("--gres=shard:8", "gpuload busy-until=never")
	r.awaitBusy(job)
	must(t, r.KillAgents())
	r.sh("scancel %s", job)
	r.finish(job, "CANCELLED")
	must(t, os.RemoveAll(r.RunDir(r.NodeNames[0])))
	must(t, r.StartAgents(t.Context()))
	r.want(r.sh("srun --gres=gpu:2 echo ran"), "ran")
	r.await("the old run's end", func() bool { return !strings.Contains(r.sh("cotenant report %s --json", job), `"end": null`) })
	r.wantNothingLeft()
}

func TestSlurmctldAway(t *testing.T) {
	r := start(t, mixedNode, set("agent_wait=1m"))
	r.across(func() {
		must(t, r.KillAgents())
		caught := r.submit("--gres=shard:1", showLimits)
		r.await("the job's launch", func() bool { _, err := os.Stat(r.RunDir(r.NodeNames[0]) + "/jobs/" + caught); return err == nil })
		must(t, r.Signal("slurmctld", syscall.SIGTERM))
		must(t, r.StartAgents(t.Context()))
		r.await("the agent to miss slurmctld", func() bool { return strings.Contains(r.agentLog(), "waits for slurmctld") })
		must(t, r.StartController(t.Context()))
		r.sh("scontrol reconfigure") // or slurmctld takes a minute to ask the node for its types of shard
		r.await("the node to register", func() bool {
			_, err := r.try("sbatch --test-only --gres=shard:1 --gpu-mode=mig --wrap=true")
			return err == nil
		})
		r.want(r.finish(caught, "COMPLETED"), "meter=set")
	})
}

// withoutSlurmctld keeps it away after meanwhile has returned, for longer than three calls to it take to fail.
func (r *rig) withoutSlurmctld(meanwhile func()) {
	r.t.Helper()
	must(r.t, r.Signal("slurmctld", syscall.SIGTERM))
	meanwhile()
	r.sh("! squeue && ! squeue && ! squeue")
	must(r.t, r.StartController(r.t.Context()))
	r.sh("scontrol reconfigure") // or it takes a minute to ask the node for its GPUs
}

func TestABadMPSDaemon(t *testing.T) {
	t.Run("dead", func(t *testing.T) {
		r := start(t, set("mode=mps"))
		job := r.submit("--gres=shard:2", "touch up; until [ -e done ]; do sleep 0.1; done; srun gpuload info")
		r.awaitFiles("up")
		must(t, syscall.Kill(r.mpsDaemon(), syscall.SIGKILL))
		r.touch("done")
		r.want(r.finish(job, "COMPLETED"), "mps=1", "cotenant: the job's MPS daemon died")
		r.wantNothingLeft()
	})
	t.Run("hung", func(t *testing.T) {
		r := start(t, set("mode=mps"))
		job := r.hold(1, "--gres=shard:2")[0]
		must(t, syscall.Kill(r.mpsDaemon(), syscall.SIGSTOP))
		r.want(r.finish(r.submit("--gres=shard:2", "gpuload alloc=8G && ! gpuload alloc=30G"), "COMPLETED"), "runs in time slices")
		r.touch("done")
		r.finish(job, "COMPLETED")
		r.wantNothingLeft()
		r.await("the daemon's end", func() bool { return r.mpsDaemon() == 0 })
	})
	t.Run("missing", func(t *testing.T) {
		r := start(t, set("mode=mps", "mps.control=/no/such/program"))
		r.want(r.sh("srun --gres=shard:2 gpuload info"), "cotenant: MPS cannot be set up", "MPS package", "mps=0")
		r.wantNothingLeft()
	})
}

func TestAHungNVMLCall(t *testing.T) {
	r := start(t, mixedNode)
	r.across(func() {
		must(t, r.machine().Hang("nvmlDeviceGetPowerUsage"))
		r.await("the agent to notice", func() bool { return strings.Contains(r.agentLog(), "NVML hangs") })
		r.await("unknown power", func() bool { return r.gpus()[0].Watts == nil })
		r.wantLimitsHold()
		must(t, r.machine().Hang(""))
		r.await("known power", func() bool { return r.gpus()[0].Watts != nil })
	})
}

func TestAGPUFallsOffTheBus(t *testing.T) {
	r := start(t)
	doomed := r.submit("--gres=shard:8", "gpuload touch=doomed busy-until=never")
	r.awaitFiles("doomed")
	spared := r.submit("--gres=shard:2", "gpuload touch=spared busy-until=done")
	r.awaitFiles("spared")
	must(t, r.machine().LoseGPU(0))
	r.finish(doomed, "FAILED")
	r.await("the drain", func() bool { return strings.Contains(r.sh("sinfo -hR -o %E"), "nvidia0 has fallen off the bus") })
	r.restartAgents()
	r.awaitBusy(spared)
	r.touch("done")
	r.finish(spared, "COMPLETED")
	r.sh("scontrol update NodeName=%s State=RESUME", r.NodeNames[0])
}

func TestAStartingAgentSparesAStartingJob(t *testing.T) {
	r := start(t)
	r.wantAStartingJobSpared(r.restartAgents)
}

// A step that has made its socket, and does not listen yet, looks dead to `slurmd -G`.
func (r *rig) wantAStartingJobSpared(restartAgent func()) {
	t, node := r.t, r.NodeNames[0]
	must(t, r.Kill("slurmd-"+node)) // it would clear the step away itself
	const batchStep = 0xfffffffb
	socket, err := syscall.Socket(syscall.AF_UNIX, syscall.SOCK_STREAM|syscall.SOCK_CLOEXEC, 0)
	must(t, err)
	defer syscall.Close(socket)
	must(t, syscall.Bind(socket, &syscall.SockaddrUnix{Name: r.Path("spool", node, fmt.Sprintf("%s_99.%d", node, batchStep))}))
	script := r.Path("spool", node, "job00099", "slurm_script")
	r.sh("install -D /dev/null %s", script)

	restartAgent()
	if _, err := os.Stat(script); err != nil {
		t.Errorf("the job's script is gone: %v", err)
	}
}

// underFire runs jobs of every mode, in batches, and calls fault between them. One in guestsIn is a guest, unless that is 0.
func (r *rig) underFire(count, guestsIn int, fault func(random *rand.Rand, submitted int)) {
	random := rand.New(rand.NewPCG(4, 5))
	var jobs []string
	for len(jobs) < count {
		options := fmt.Sprintf("--gres=shard:%d --gpu-mode=%s", 1+random.IntN(2), everyMode[random.IntN(3)])
		if guestsIn > 0 && len(jobs)%guestsIn == 0 {
			options = "--gpu-guest=10G"
		}
		jobs = append(jobs, r.submit(options, "gpuload alloc=8G busy=20ms && ! gpuload alloc=21G"))
		fault(random, len(jobs))
		if len(jobs)%20 == 0 {
			r.await("a shorter queue", func() bool { return len(strings.Fields(r.sh("squeue -ho %i,%b | sed -E '/guest|nic/d'"))) < 30 })
		}
	}
	if guestsIn > 0 {
		r.hurryGuests()
	}
	r.awaitEmptyQueue()
	if completed := strings.Count(r.sh("squeue -h -t all -o %T"), "COMPLETED"); completed != count {
		r.t.Errorf("%d of %d jobs completed. The others:\n%s", completed, count,
			r.sh(`for job in $(squeue -h -t all -o '%i %T' | grep -v COMPLETED | cut -d' ' -f1 | head -n 5); do echo $job; cat $job.out; done`))
	}
	r.wantNothingLeft()
}

func TestAgentKilledAtRandomUnderLoad(t *testing.T) {
	r := start(t, mixedNode, set("agent_wait=2m"), slurmConf("MinJobAge=3600"))
	r.underFire(60, 0, func(random *rand.Rand, _ int) {
		time.Sleep(time.Duration(random.IntN(300)) * time.Millisecond) // it chooses the moment, and waits for nothing
		if random.IntN(2) == 0 {
			r.restartAgents()
		}
	})
}

// TestSoak is `make soak`. The agent is killed only in its first fifth, so that a leak has time to show.
func TestSoak(t *testing.T) {
	count, _ := strconv.Atoi(os.Getenv("COTENANT_SOAK_JOBS"))
	if count == 0 {
		t.Skip("this is for make soak")
	}
	r := start(t, mixedNode, withGuests, set("agent_wait=2m"), slurmConf("MinJobAge=86400", "MaxJobCount=100000"))
	node := r.NodeNames[0]
	measure := func() (resident uint64, files int) {
		r.hurryGuests()
		r.wantNothingLeft()
		agent, err := procfs.NewProc(r.PID(cluster.AgentName(node)))
		must(t, err)
		status, err := agent.NewStatus()
		must(t, err)
		files, err = agent.FileDescriptorsLen()
		must(t, err)
		return status.RssAnon, files
	}
	var earlyMemory uint64
	var earlyFiles int
	r.underFire(count, 20, func(random *rand.Rand, submitted int) {
		switch dice := random.IntN(200); {
		case submitted == 2*count/5:
			earlyMemory, earlyFiles = measure()
		case dice < 4 && submitted < count/5:
			r.restartAgents()
		case dice == 4:
			must(t, r.machine().RefuseDestroy(1+random.IntN(20)))
		case dice == 5:
			must(t, syscall.Kill(r.PID(cluster.AgentName(node)), syscall.SIGHUP))
		case dice == 6:
			r.hook("prolog", fmt.Sprint(1+random.IntN(submitted)))
		case dice == 7:
			must(t, r.machine().Hang("nvmlDeviceGetPowerUsage"))
		case dice < 30:
			must(t, r.machine().Hang(""))
		}
	})
	memory, files := measure()
	t.Logf("after %d jobs: %s and %d files; after %d: %s and %d", 2*count/5, share.FormatSize(earlyMemory), earlyFiles, count, share.FormatSize(memory), files)
	if memory > earlyMemory+8*share.MiB || files > earlyFiles+8 {
		t.Error("the agent leaks")
	}
}

func TestAHungAgent(t *testing.T) {
	r := start(t)
	held := r.submit("--gres=shard:2", "gpuload touch=up wait=done")
	r.awaitFiles("up")
	agent := r.PID(cluster.AgentName(r.NodeNames[0]))
	must(t, r.machine().Freeze(agent))
	t.Cleanup(func() { _ = syscall.Kill(agent, syscall.SIGCONT) })
	r.want(r.sh("srun --gres=gpu:1 echo ran"), "ran")
	r.touch("done")
	r.finish(held, "COMPLETED")
	r.awaitEmptyQueue()
	ended := time.Now()
	r.await("the hang to outlast the job", func() bool { return time.Since(ended) > 5*time.Second })
	must(t, syscall.Kill(agent, syscall.SIGCONT))

	var run share.Run
	r.await("the run's end", func() bool {
		request := api.Request{Op: api.Runs}
		reply, err := api.Call(t.Context(), api.Socket(r.RunDir(r.NodeNames[0])), request)
		must(t, err)
		at := slices.IndexFunc(reply.Runs.Runs, func(run share.Run) bool { return run.DisplayID == held && run.End != nil })
		if at >= 0 {
			run = reply.Runs.Runs[at]
		}
		return at >= 0
	})
	if run.End.After(ended) || run.Usage.Seconds > ended.Sub(run.Start).Seconds() {
		t.Errorf("the job had ended by %v, but its record ends at %v, with %.0f s of samples", ended, run.End, run.Usage.Seconds)
	}
	r.wantNothingLeft()
}
