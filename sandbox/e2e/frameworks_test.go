package e2e

import (
	"encoding/json"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	"cotenant/sandbox/cluster"
	"cotenant/sandbox/emu"
	"cotenant/sandbox/emu/emutest"
)

// The tests of this file are `make test-frameworks`. They run the scripts of sandbox/frameworks/scenarios.

const (
	fillPiece   = 128 << 20 // by which with_torch.py fills the memory
	fillWorkers = 3
	// smallChange bounds what a script holds besides its pieces: models, workspaces and the allocator's rounding.
	smallChange = 256 << 20
)

var allocators = map[string]string{
	"native":     "backend:native",
	"expandable": "expandable_segments:True",
	"async":      "backend:cudaMallocAsync",
}

// finding is a line of a script's output.
type finding struct {
	Event              string
	PID, GPUs, Batches int
	Seconds            float64
	Held               float64 `json:"held_bytes"`
	Free               float64 `json:"free_bytes"`
	Total              float64 `json:"total_bytes"`
	Pool               float64 `json:"pool_bytes"`
}

// frameworkRig is a node with one GPU, whose jobs run one after another with the same options.
type frameworkRig struct {
	*rig
	options string
}

// frameworkJob is a job that has ended.
type frameworkJob struct {
	jobReport
	t      *testing.T
	output string
}

func startForFrameworks(t *testing.T, options string, changes ...func(*cluster.Options)) frameworkRig {
	if os.Getenv("COTENANT_FRAMEWORKS") == "" {
		t.Skip("this is for make test-frameworks")
	}
	return frameworkRig{start(t, append(changes, func(o *cluster.Options) { o.GPUs = 1 })...), options}
}

// inEveryMode gives each case a quarter of a GPU in each mode. A cluster takes a mode's cases in turn.
func inEveryMode(t *testing.T, cases func(run func(name string, test func(r frameworkRig)))) {
	for _, mode := range everyMode {
		t.Run(mode, func(t *testing.T) {
			r := startForFrameworks(t, "--gpu-share=25%", set("mode="+mode))
			cases(func(name string, test func(frameworkRig)) {
				t.Run(name, func(t *testing.T) { test(frameworkRig{r.in(t), r.options}) })
			})
			for _, allocation := range r.report(r.sh("squeue -h -t all -o %i | sort -n | tail -n 1")).Allocations {
				if string(allocation.Mode) != mode {
					t.Errorf("the jobs ran in mode %s", allocation.Mode)
				}
			}
			r.wantNothingLeft()
		})
	}
}

func (r frameworkRig) python(framework string) string {
	return filepath.Join(emutest.Product(r.t, ".."), "build", "frameworks", framework)
}

func (r frameworkRig) script(framework, script string, env ...string) string {
	return fmt.Sprintf("exec env PYTHONDONTWRITEBYTECODE=1 %s %s %s/sandbox/frameworks/scenarios/%s",
		strings.Join(env, " "), r.python(framework), emutest.Product(r.t, ".."), script)
}

func (r frameworkRig) ended(job, state string) frameworkJob {
	r.t.Helper()
	ended := frameworkJob{t: r.t, output: r.finish(job, state)}
	r.wantNot(ended.output, "no stand-in", "cannot run on the emulated GPU")
	if !r.Stock {
		ended.jobReport = r.report(job)
	}
	return ended
}

func (r frameworkRig) run(framework, script string, env ...string) frameworkJob {
	r.t.Helper()
	return r.ended(r.submit(r.options, r.script(framework, script, env...)), "COMPLETED")
}

func (r frameworkRig) awaitEvent(job, event string) {
	r.t.Helper()
	r.await("job "+job+" to be "+event, func() bool {
		return strings.Contains(r.read(job+".out"), strconv.Quote(event)) || !strings.Contains("PENDING RUNNING", r.field(job, "State"))
	})
}

// truth is the emulator's own count for a process.
func (r frameworkRig) truth(pid int) emu.Usage {
	r.t.Helper()
	all, err := r.machine().Usage()
	must(r.t, err)
	i := slices.IndexFunc(all, func(u emu.Usage) bool { return u.PID == pid })
	if i < 0 {
		r.t.Fatalf("process %d never had a context", pid)
	}
	return all[i]
}

// driverMemory asks the emulated NVML, from outside any job, what a process holds.
func (r frameworkRig) driverMemory(pid int) float64 {
	r.t.Helper()
	bytes, err := strconv.ParseFloat(r.sh(`LD_LIBRARY_PATH=%s %s -c 'from pynvml import *
nvmlInit(); gpu = nvmlDeviceGetHandleByIndex(0)
listed = nvmlDeviceGetComputeRunningProcesses(gpu) + nvmlDeviceGetMPSComputeRunningProcesses(gpu)
print(max(p.usedGpuMemory for p in listed if p.pid == %d))'`, r.machine().LibDir(), r.python("torch"), pid), 64)
	must(r.t, err)
	return bytes
}

func findingsIn(t *testing.T, output, event string, count int) (found []finding) {
	t.Helper()
	for line := range strings.Lines(output) {
		if f := (finding{}); json.Unmarshal([]byte(line), &f) == nil && f.Event == event {
			found = append(found, f)
		}
	}
	if len(found) != count {
		t.Fatalf("want %d lines of the event %q in:\n%s", count, event, output)
	}
	return found
}

func (j frameworkJob) found(event string) finding {
	j.t.Helper()
	return findingsIn(j.t, j.output, event, 1)[0]
}

func (j frameworkJob) limit() float64 { return float64(*j.Allocations[0].MemoryLimit) }

func (j frameworkJob) wantBetween(what string, got, least, most float64) {
	j.t.Helper()
	j.t.Logf("%s: %.6g, allowed from %.6g to %.6g", what, got, least, most)
	if got < least || got > most {
		j.t.Errorf("%s is out of range. The job printed:\n%s", what, j.output)
	}
}

// wantFull checks that the job could have all of its limit that its contexts left, and no more.
func (j frameworkJob) wantFull(what string, bytes float64, contexts int) {
	j.t.Helper()
	j.wantBetween(what, bytes, j.limit()-float64(contexts)*(emu.DefaultContextBytes+smallChange)-fillPiece, j.limit())
}

func TestFrameworkTorch(t *testing.T) {
	inEveryMode(t, func(run func(string, func(frameworkRig))) {
		run("layers", func(r frameworkRig) {
			job := r.run("torch", "with_torch.py device layers distributed loaders")
			job.wantBetween("the GPUs", float64(job.found("device").GPUs), 1, 1)
			job.wantBetween("the device's size", job.found("device").Total, job.limit(), job.limit()+emu.DefaultContextBytes+smallChange)
			job.wantBetween("forked loaders' batches", float64(job.found("fork").Batches), 8, 8)
			job.wantBetween("spawned loaders' batches", float64(job.found("spawn").Batches), 8, 8)
		})
		for name, setting := range allocators {
			run("cap and graphs with "+name, func(r frameworkRig) {
				job := r.run("torch", "with_torch.py cap graphs", "PYTORCH_ALLOC_CONF="+setting)
				for _, full := range findingsIn(r.t, job.output, "full", 2) {
					job.wantFull("what it held at the cap", full.Held, 1)
				}
				job.wantFull("what was free afterwards", job.found("emptied").Free, 1)
				graphs := job.found("graphs")
				job.wantBetween("the replays' seconds", graphs.Seconds, 0.1, math.Inf(1))
				job.wantBetween("the kernels that ran", float64(r.truth(graphs.PID).Kernels), 1000, math.Inf(1))
			})
		}
		for _, name := range []string{"native", "expandable"} { // the third cannot share a tensor
			run("processes with "+name, func(r frameworkRig) {
				job := r.run("torch", "with_torch.py processes", "PYTORCH_ALLOC_CONF="+allocators[name])
				var together float64
				for _, full := range findingsIn(r.t, job.output, "full", fillWorkers) {
					together += full.Held
				}
				job.wantFull("what the workers held together", together, 1+fillWorkers)
				job.wantFull("what their parent held after them", job.found("alone").Held, 1)
			})
		}
		run("exit", func(r frameworkRig) {
			id := r.submit(r.options, r.script("torch", "with_torch.py leave"))
			if r.truth(r.ended(id, "FAILED").found("leaving").PID).Live {
				r.t.Error("its context outlived it")
			}
			r.want(r.sh("scontrol show job %s", id), "ExitCode=3:0")
		})
		run("scancel", cancelBesideANeighbour)
		run("report", reportIsTrue)
	})
}

func cancelBesideANeighbour(r frameworkRig) {
	victim := r.submit(r.options, r.script("torch", "train.py --seconds 600"))
	neighbour := r.submit(r.options, r.script("torch", "train.py --seconds 600"))
	r.awaitEvent(victim, "training")
	r.awaitEvent(neighbour, "training")
	r.sh("scancel %s", victim)
	if r.truth(r.ended(victim, "CANCELLED").found("training").PID).Live {
		r.t.Error("its context outlived it")
	}
	pid := findingsIn(r.t, r.read(neighbour+".out"), "training", 1)[0].PID
	before := r.truth(pid).Kernels
	r.await("the neighbour to go on", func() bool { return r.truth(pid).Kernels > before+1000 })
	r.sh("scancel %s", neighbour)
	r.ended(neighbour, "CANCELLED")
}

// The script waits for input in each step, so neither "always busy" nor "idle" is the right answer.
func reportIsTrue(r frameworkRig) {
	id := r.submit(r.options, r.script("torch", "train.py --batch 1024 --pause 0.2 --seconds 12"))
	r.awaitEvent(id, "training")
	pid := findingsIn(r.t, r.read(id+".out"), "training", 1)[0].PID
	first := r.truth(pid).Kernels
	r.await("the allocator to settle", func() bool { return r.truth(pid).Kernels > 4*first })
	memory := r.driverMemory(pid)
	job := r.ended(id, "COMPLETED")
	busy := r.truth(pid).Busy.Seconds()
	job.wantBetween("the busy seconds reported", job.Usage.GPUBusy.Mean*job.Usage.GPUBusy.Seconds, 0.9*busy, 1.1*busy)
	job.wantBetween("the peak of memory reported", job.Usage.GPUMemory.Peak, 0.99*memory, 1.01*memory)
	job.wantBetween("the memory beside PyTorch's own count", memory-job.found("trained").Held, 0, emu.DefaultContextBytes+smallChange)
}

// JAX takes three quarters of what it sees, and TensorFlow all but a reserve of its own.
func TestFrameworkPreallocators(t *testing.T) {
	inEveryMode(t, func(run func(string, func(frameworkRig))) {
		for framework, part := range map[string][2]float64{"jax": {0.73, 0.78}, "tensorflow": {0.85, 1}} {
			run(framework, func(r frameworkRig) {
				job := r.run(framework, "with_"+framework+".py device cap train", "XLA_FLAGS=--xla_gpu_autotune_level=0")
				device := job.found("device")
				job.wantBetween("the GPUs", float64(device.GPUs), 1, 1)
				job.wantBetween("the pool's part of the limit", device.Pool/job.limit(), part[0], part[1])
				job.found("full")
				job.wantBetween("the kernels that ran", float64(r.truth(job.found("trained").PID).Kernels), 50, math.Inf(1))
				job.wantBetween("the peak of memory reported", job.Usage.GPUMemory.Peak, device.Pool, job.limit()+emu.DefaultContextBytes+smallChange)
			})
		}
	})
}

func TestFrameworksOnAWholeGPU(t *testing.T) {
	for name, stock := range map[string]bool{"cotenant": false, "stock": true} {
		t.Run(name, func(t *testing.T) {
			r := startForFrameworks(t, "--gres=gpu:1", func(o *cluster.Options) { o.Stock = stock })
			card := float64(r.machine().GPUs()[0].MemoryBytes)
			job := r.run("torch", "with_torch.py cap")
			job.wantBetween("what PyTorch held", findingsIn(t, job.output, "full", 2)[0].Held, 0.97*card, card)
			for _, framework := range []string{"jax", "tensorflow"} {
				job := r.run(framework, "with_"+framework+".py device")
				job.wantBetween("the pool of "+framework, job.found("device").Pool, 0.7*card, card)
			}
		})
	}
}

// An H100 sends attention to cuDNN, and has kernels of its own for much else.
func TestFrameworkTorchOnAnH100(t *testing.T) {
	r := startForFrameworks(t, "--gpu-share=25%", func(o *cluster.Options) { o.Model = "h100-80gb" })
	job := r.run("torch", "with_torch.py layers graphs compiled", "TORCHINDUCTOR_CACHE_DIR="+r.work, "TRITON_CACHE_DIR="+r.work)
	job.found("compiled")
}

func TestFrameworkCallsWithoutAStandInSaySo(t *testing.T) {
	r := startForFrameworks(t, "--gpu-share=25%")
	torch := fmt.Sprintf("srun %s %s -c", r.options, r.python("torch"))
	r.refused(torch+` 'import torch; torch.linalg.inv(torch.eye(4).cuda())'`, "cotenant: libcusolver.so.11 cannot run on the emulated GPU")
	r.refused(torch+` 'import ctypes; exit(ctypes.CDLL("libcudart.so.12").cudaMalloc3DArray() == 801)'`,
		"cotenant: the emulated GPU has no stand-in for cudaMalloc3DArray")
}
