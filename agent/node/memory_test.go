package node

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"cotenant/agent/jobdir"
	"cotenant/agent/meter"
	"cotenant/agent/share"
	"cotenant/sandbox/emu"
	"cotenant/sandbox/emu/emutest"
)

const largeContext = 1200 * share.MiB

var largeContexts = emu.Spec{Settings: emu.Settings{ContextBytes: largeContext}}

// task is like launch, but gives gpuload all of the job's grant, and lets it run on after its phases
// with those in then. prefix goes before its name, for env(1).
func (r *rig) task(id uint32, prefix, phases, then string) {
	r.t.Helper()
	dir, grant := r.t.TempDir(), r.grant(id)
	stepd := filepath.Join(dir, "slurmstepd")
	must(r.t, os.Symlink("/bin/sh", stepd))
	step := exec.Command(stepd, "-c", fmt.Sprintf("env LD_PRELOAD=%s %s %s %s touch=%s/up %s wait=%[5]s/never; touch %[5]s/gone",
		grant.Preload, prefix, emutest.Product(r.t, "gpuload"), phases, dir, then))
	step.Env = []string{"LD_LIBRARY_PATH=" + r.machine.LibDir(), "CUDA_VISIBLE_DEVICES=" + grant.Device}
	for name, value := range grant.Env {
		step.Env = append(step.Env, name+"="+value)
	}
	step.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	must(r.t, step.Start())
	r.t.Cleanup(func() {
		_ = syscall.Kill(-step.Process.Pid, syscall.SIGKILL)
		_ = step.Wait()
	})
	must(r.t, r.dir(id).NoteStep(jobdir.Step{Daemon: step.Process.Pid}))
	r.await("the program to start", func() bool {
		if _, err := os.Stat(dir + "/gone"); err == nil {
			r.t.Fatalf("gpuload %s failed in job %d", phases, id)
		}
		_, err := os.Stat(dir + "/up")
		return err == nil
	})
}

func (r *rig) reading(id uint32) meter.Reading {
	reading, err := r.roster.Job(id).Page().Read()
	must(r.t, err)
	return reading
}

// runWithoutSamples leaves only requests to bring a measurement about.
func (r *rig) runWithoutSamples() {
	r.cfg.SampleInterval = time.Hour
	r.Reload(r.cfg)
	r.run()
}

func (r *rig) awaitExcess(id uint32, contexts uint64) {
	r.t.Helper()
	want := contexts * (largeContext - r.roster.Job(id).ContextReserve())
	r.await("the contexts to be charged", func() bool { return r.reading(id).MemoryExcess == want })
}

func eachShareMode(t *testing.T, spec emu.Spec, test func(r *rig, mode share.Mode, submit func(count int) uint32)) {
	for mode, card := range map[share.Mode]int{share.Timeslice: plainCard, share.MPS: plainCard, share.MIG: migCard} {
		t.Run(string(mode), func(t *testing.T) {
			r := newRig(t, spec)
			test(r, mode, func(count int) uint32 { return r.submit(share.Options{Mode: string(mode)}, shards(card, count)) })
		})
	}
}

func TestANewContextIsChargedAtItsRealSize(t *testing.T) {
	eachShareMode(t, largeContexts, func(r *rig, _ share.Mode, submit func(int) uint32) {
		r.runWithoutSamples()
		id := submit(2)
		r.task(id, "", "info", "")
		r.awaitExcess(id, 1)

		r.restart(func() {})
		r.task(id, "", "info", "") // Nobody answers this one in time.
		r.runWithoutSamples()
		r.awaitExcess(id, 2)
		r.task(id, "", "info", "")
		r.awaitExcess(id, 3)
	})
}

func TestASampleFindsMemoryThatWasNotCharged(t *testing.T) {
	r := newRig(t, largeContexts)
	id := r.submit(noOptions, shards(plainCard, 2))
	r.task(id, "", "alloc=1G", "")
	must(t, r.roster.Job(id).Page().Measure(func() map[int]uint64 { return nil }))
	r.run()
	r.awaitExcess(id, 1)
}

func TestJobsOfEverySizeFillACardWithLargeContexts(t *testing.T) {
	for _, mode := range []string{"timeslice", "mps"} {
		for _, counts := range [][]int{{8}, {1, 7}, {2, 6}, {3, 5}, {4, 2, 1, 1}} {
			t.Run(fmt.Sprint(mode, counts), func(t *testing.T) {
				r := newRig(t, largeContexts)
				r.run()
				var ids []uint32
				for _, count := range counts {
					id := r.submit(share.Options{Mode: mode}, shards(plainCard, count))
					ids = append(ids, id)
					r.task(id, "", "info", "")
					r.task(id, "", "info", "")
					// The last process waits, in case a busy machine has made its measurement late.
					charged := filepath.Join(t.TempDir(), "charged")
					r.task(id, "", "info", "wait="+charged+" fill=256M fill=2M busy=5ms")
					r.awaitExcess(id, 3)
					must(t, os.WriteFile(charged, nil, 0o600))
					limit := *r.record(id).Allocations[0].MemoryLimit
					r.await("the job to reach its limit and work on", func() bool {
						reading := r.reading(id)
						return reading.Launches > 0 && reading.MemoryUsed > limit-2*share.MiB
					})
				}
				r.awaitSamples(ids[0], 3)
				for _, id := range ids {
					run := r.record(id)
					part := *run.Allocations[0].MemoryLimit + r.roster.Job(id).ContextReserve()
					if run.HasNote(share.NoteWatchdog) || run.Usage.GPUMemory.Peak > float64(part) || r.reading(id).Processes != 3 {
						t.Errorf("job %d held %v of %d: %v", id, run.Usage.GPUMemory.Peak, part, run.Notes)
					}
				}
			})
		}
	}
}

func TestAJobThatTheDriverTookPastItsLimitIsRefusedLaunchesAndNotKilled(t *testing.T) {
	r := newRig(t, emu.Spec{Model: "a30", Settings: emu.Settings{ModuleBytes: 4 * share.GiB}})
	r.run()
	id := r.submit(noOptions, shards(plainCard, 1))
	r.task(id, "", "info", "")
	r.await("more samples than the watchdog's grace", func() bool { return r.record(id).Usage.Seconds > 1.5 })
	exited := r.launch(id, true, "busy=5ms")
	if run := r.record(id); !isClosed(exited) || run.HasNote(share.NoteWatchdog) || r.reading(id).Processes != 1 || r.reading(id).Refusals == 0 {
		t.Errorf("%+v, %v", r.reading(id), run.Notes)
	}
}

func TestARequestIsAnsweredWhateverTheDriverDoes(t *testing.T) {
	r := newRig(t, largeContexts)
	r.runWithoutSamples()
	stuck, spared := r.submit(noOptions, shards(plainCard, 2)), r.submit(noOptions, shards(migCard, 2))
	r.grant(spared)
	must(t, r.machine.HangOn(plainCard, "nvmlDeviceGetComputeRunningProcesses"))
	r.task(stuck, "", "info", "")
	r.task(spared, "", "info", "")
	r.awaitExcess(spared, 1)
	r.await("an answer", func() bool { return !r.roster.Job(stuck).Page().WantsMeasuring() })
	if excess := r.reading(stuck).MemoryExcess; excess != 0 {
		t.Errorf("%d bytes were charged with no word from the driver", excess)
	}
}

func TestVariablesGiveTheShareAndItsLimits(t *testing.T) {
	eachShareMode(t, emu.Spec{}, func(r *rig, mode share.Mode, submit func(int) uint32) {
		id := submit(2)
		grant, held := r.grant(id), r.record(id).Allocations[0]
		for name, want := range map[string]string{
			"COTENANT_MODE": string(mode), "COTENANT_SHARE": "0.25", "COTENANT_MEMORY_LIMIT_BYTES": strconv.FormatUint(*held.MemoryLimit, 10),
			"COTENANT_COMPUTE_LIMIT": map[share.Mode]string{share.Timeslice: "1", share.MPS: "0.25", share.MIG: fmt.Sprintf("%.6g", held.ComputeLimit)}[mode],
		} {
			if grant.Env[name] != want {
				r.t.Errorf("%s is %q, want %q", name, grant.Env[name], want)
			}
		}
		if !strings.Contains(grant.Defaults["ASAN_OPTIONS"], "verify_asan_link_order=0") {
			r.t.Error(grant.Defaults)
		}
	})
}
