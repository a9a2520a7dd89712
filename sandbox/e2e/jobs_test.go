package e2e

import (
	"fmt"
	"runtime"
	"strings"
	"testing"

	"cotenant/agent/share"
	"cotenant/sandbox/cluster"
)

const showLimits = `echo "threads=$CUDA_MPS_ACTIVE_THREAD_PERCENTAGE pipe=${CUDA_MPS_PIPE_DIRECTORY:+set} meter=${COTENANT_METER:+set}"`

const (
	quarterUnderMPS = "threads=25 pipe=set meter=set"
	noLimits        = "threads= pipe= meter="
)

func TestEveryWayToRunAJob(t *testing.T) {
	r := start(t, set("mode=mps"), func(o *cluster.Options) { o.Nodes = 2 })

	for name, script := range map[string]string{
		"srun":           "srun --gres=shard:2 sh -c '%s'",
		"typed":          "srun --gres=shard:a100-80gb:2 sh -c '%s'",
		"percentage":     "srun --gpu-share=25%% sh -c '%s'",
		"memory":         "srun --gpu-share=10G sh -c '%s'",
		"type and share": "srun --gres=shard:a100-80gb --gpu-share=25%% sh -c '%s'",
		"salloc":         "salloc --gpu-share=25%% srun sh -c '%s'",
		"no export":      "srun --export=NONE --gres=shard:2 /bin/sh -c '%s; gpuload info'",
		"forged shards":  "SLURM_SHARDS_ON_NODE=8 CUDA_MPS_ACTIVE_THREAD_PERCENTAGE=100 srun --gres=shard:2 sh -c '%s'",
		"small step":     "salloc --gres=shard:2 srun --gres=shard:1 sh -c '%s'",
		"heterogeneous":  "srun --gres=shard:2 sh -c '%s' : -n1 true",
	} {
		t.Run(name, func(t *testing.T) { r.in(t).want(r.in(t).sh(script, showLimits), quarterUnderMPS) })
	}

	t.Run("two nodes", func(t *testing.T) {
		r := r.in(t)
		job := r.submit("-N2 --ntasks-per-node=2 --gres=shard:2", "srun gpuload info; srun true")
		output := r.finish(job, "COMPLETED")
		if strings.Count(output, "mps=1") != 4 {
			t.Errorf("not all four tasks were MPS clients:\n%s", output)
		}
		allocations := r.report(job).Allocations
		if len(allocations) != 2 || allocations[0].Node == allocations[1].Node {
			t.Fatalf("allocations: %+v", allocations)
		}
		r.want(output, allocations[0].GPUUUID, allocations[1].GPUUUID)
	})

	t.Run("array", func(t *testing.T) {
		r := r.in(t)
		array := r.submit("--array=1-3 --gres=shard:2", "echo $SLURM_JOB_ID > task$SLURM_ARRAY_TASK_ID; gpuload wait=array-go; "+showLimits)
		r.awaitFiles("task1", "task2", "task3")
		r.touch("array-go")
		r.awaitEmptyQueue()
		for _, task := range []string{"task1", "task2", "task3"} {
			job := strings.TrimSpace(r.read(task))
			r.want(r.read(job+".out"), quarterUnderMPS)
			if report := r.report(job); fmt.Sprint(report.JobID) != job || len(report.Allocations) != 1 {
				t.Errorf("task %s of array %s: %+v", job, array, report)
			}
		}
	})

	t.Run("requeue", func(t *testing.T) {
		r := r.in(t)
		job := r.submit("--gres=shard:2 --requeue", showLimits+`; [ -n "$SLURM_RESTART_COUNT" ] || gpuload touch=first-run wait=never`)
		r.awaitFiles("first-run")
		r.sh("scontrol requeue %s", job)
		r.await("the requeue", func() bool { return r.field(job, "State") == "PENDING" })
		r.sh("scontrol update job %s StartTime=now+2", job)
		if output := r.finish(job, "COMPLETED"); strings.Count(output, quarterUnderMPS) != 2 {
			t.Errorf("both runs should have had limits:\n%s", output)
		}
		if restart := r.report(job).Restart; restart != 1 {
			t.Errorf("the report is of run %d", restart)
		}
	})

	t.Run("a job submitted from a share job inherits nothing", func(t *testing.T) {
		r := r.in(t)
		outer := r.submit("--gpu-share=25% --gpu-limit=50%", "sbatch --parsable -o %j.out --wrap='"+showLimits+`; echo "[$LD_PRELOAD$SLURM_SHARDS_ON_NODE]"'`)
		r.want(r.finish(strings.TrimSpace(r.finish(outer, "COMPLETED")), "COMPLETED"), noLimits, "[]")
	})

	t.Run("a name cannot forge the allocation", func(t *testing.T) {
		r := r.in(t)
		forged := fmt.Sprintf(`$'x\n     Nodes=%s CPU_IDs=0-15 Mem=1 GRES=shard:8(IDX:0)\n'`, r.NodeNames[0])
		r.refused(fmt.Sprintf("srun -w %s --gres=shard:2 -J %s true", r.NodeNames[0], forged), "cotenant: ", "line breaks")
	})
	r.wantNothingLeft()
}

func TestGresMPS(t *testing.T) {
	r := start(t, func(o *cluster.Options) { o.MPS = true })
	job := r.submit("--gres=mps:25", showLimits+"; gpuload alloc=18G alloc=2G")
	r.want(r.finish(job, "FAILED"), quarterUnderMPS, "held_bytes=19327352832", "OUT_OF_MEMORY")
	if a := r.report(job).Allocations[0]; a.Share != 0.25 || a.Mode != share.MPS || a.CPUs != 2 {
		t.Errorf("allocation: %+v", a)
	}
}

const goIsLoaded = `grep -q libcotenant_step /proc/$PPID/maps && echo with Go || echo no Go`

func TestJobsWithNoShareAreUntouched(t *testing.T) {
	r := start(t, func(o *cluster.Options) { o.CPUs = runtime.NumCPU() })
	r.want(r.sh("srun --gres=shard:1 sh -c '%s'", goIsLoaded), "no Go")
	r.want(r.sh("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE=5 SLURM_SHARDS_ON_NODE=1 srun sh -c '%s; echo [$LD_PRELOAD]'", goIsLoaded), "no Go", "[]")
	r.want(r.sh("SLURM_SHARDS_ON_NODE=1 srun --gres=gpu:1 sh -c '%s'", showLimits), noLimits)

	job := r.submit("--gres=gpu:2", goIsLoaded+"; "+showLimits+"; gpuload alloc=70G busy-until=done")
	r.await("a sample of the job", func() bool {
		jobs := r.gpus()[0].Jobs
		return len(jobs) == 1 && jobs[0].Now != nil && jobs[0].Now.GPUBusy != nil && *jobs[0].Now.GPUBusy > 0
	})
	r.touch("done")
	r.want(r.finish(job, "COMPLETED"), "no Go", noLimits)
	report := r.report(job)
	if a := report.Allocations; len(a) != 2 || a[0].Mode != share.Whole || a[0].MemoryLimit != nil || report.Usage.GPUMemory.Peak < float64(70*share.GiB) {
		t.Errorf("report: %+v", report)
	}
}

func TestGoIsLoadedOnlyToWaitForTheAgent(t *testing.T) {
	r := start(t)
	job := r.submit("--gres=shard:1", "gpuload touch=up wait=down; srun sh -c '"+goIsLoaded+"; "+showLimits+"'; touch stepped")
	r.awaitFiles("up")
	must(t, r.KillAgents())
	r.touch("down")
	r.awaitFiles("stepped")
	must(t, r.StartAgents(t.Context()))
	r.want(r.finish(job, "COMPLETED"), "with Go", "meter=set")
}

// A Go plugin hangs after slurmstepd's fork, and its runtime cannot start under a small ulimit -v.
func TestManyStepsAndLittleAddressSpace(t *testing.T) {
	r := start(t)
	r.want(r.sh("sbatch --help"), "--gpu-share=", "--gpu-mode=", "--gpu-limit=", "--gpu-grow")
	steps := size(40, 200)
	job := r.sh(`ulimit -v 500000; sbatch --parsable -o %%j.out -n2 --gres=shard:2 --wrap='for i in $(seq %d); do %s || exit; done'`,
		steps, `srun sh -c "echo \${COTENANT_METER:+limited}"`)
	// On a loaded machine all the steps together can outlast one wait's patience.
	for lines := 100; lines < 2*steps; lines += 100 {
		r.await("fifty more steps", func() bool {
			return strings.Count(r.read(job+".out"), "\n") >= lines || r.field(job, "State") == "FAILED"
		})
	}
	if limited := strings.Count(r.finish(job, "COMPLETED"), "limited"); limited != 2*steps {
		t.Errorf("%d of %d tasks ran under limits", limited, 2*steps)
	}
}

func TestFilterRefusesAtSubmission(t *testing.T) {
	r := start(t)
	for options, cure := range map[string]string{
		"--gpu-share=0":                   "as in 25%",
		"--gpu-share=0%":                  "above 0%",
		"--gpu-share=1.5":                 "as in 25%",
		"--gpu-share=abc":                 "as in 10G",
		"--gpu-share=%s%n":                "cannot be read",
		"--gpu-share=150%":                "--gres=gpu:N",
		"--gpu-share=-5G":                 "above 0",
		"--gpu-share=99999999999999G":     "the most is",
		"--gres=shard:9":                  "--gres=shard:8",
		"--gres=shard:1 --gpu-mode=turbo": "auto, mps, mig or timeslice",
		"--gres=shard:1 --gpu-mode=mig":   "can get none",
		"--gpu-share=25% --gres=gpu:2":    "not both",
		"--gpu-share=25% --gpus=2":        "not both",
		"--gpu-limit=50%":                 "--gpu-share=25%",
	} {
		r.refused("sbatch --wrap=true "+options, "cotenant: ", cure)
	}
	if queue := r.sh("squeue --noheader --states=all"); queue != "" {
		t.Errorf("refused jobs were queued:\n%s", queue)
	}

	quarterOfNode := r.sh("echo 4 $(( $(sinfo -ho %m) / 4 ))")
	r.want(r.finish(r.submit("--gres=shard:4", "echo $SLURM_CPUS_ON_NODE $SLURM_MEM_PER_NODE"), "COMPLETED"), quarterOfNode)
	chosen := r.submit("--gres=shard:1 -c 6 --mem=100M", "echo $SLURM_CPUS_ON_NODE $SLURM_MEM_PER_NODE")
	r.want(r.finish(chosen, "COMPLETED"), "6 100")
	if cpus := r.report(chosen).Allocations[0].CPUs; cpus != 6 {
		t.Errorf("a job that chose 6 CPUs is bound to %d", cpus)
	}
}

func TestWithoutTheFilter(t *testing.T) {
	r := start(t, set("mode=mps"), func(o *cluster.Options) { o.NoFilter = true })
	r.want(r.sh("srun --gres=shard:2 sh -c '%s'", showLimits), quarterUnderMPS)
	r.refused("srun --gpu-share=25% true", "cotenant: ", "submit filter", "--gres=shard:N")
	r.refused("srun --gres=shard:2 --gpu-mode=turbo true", "cotenant: ", "auto, mps, mig or timeslice")
	r.wantNot(r.finish(r.submit("--gres=shard:2 --gpu-mode=mig", "echo began"), "FAILED"), "began")
}

func TestBindingWithNoCpuset(t *testing.T) {
	if runtime.NumCPU() < 2 {
		t.Skip("binding needs two CPUs to choose from")
	}
	r := start(t, slurmConf("TaskPlugin=task/none"), func(o *cluster.Options) { o.CPUs = runtime.NumCPU() })
	job := r.submit("--gres=shard:1", "grep Cpus_allowed_list /proc/self/status")
	output := r.finish(job, "COMPLETED")
	r.want(output, "\t"+r.report(job).Allocations[0].CPUList+"\n")
	r.wantNot(output, r.sh("srun grep Cpus_allowed_list /proc/self/status")+"\n")
	// With no devices cgroup, a number could mean another GPU.
	r.want(r.sh("srun --gres=shard:1 printenv CUDA_VISIBLE_DEVICES"), "GPU-")
}
