package emu_test

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/NVIDIA/go-nvml/pkg/nvml"

	"cotenant/sandbox/emu"
	"cotenant/sandbox/emu/emutest"
)

func pids(processes []nvml.ProcessInfo) (list []int) {
	for _, process := range processes {
		list = append(list, int(process.Pid))
	}
	return list
}

func TestNVMLDescribesEveryModel(t *testing.T) {
	for _, model := range emu.Models() {
		t.Run(model, func(t *testing.T) {
			r := newRig(t, emu.Spec{Model: model, Seed: model, GPUs: 2, NearCPUs: [][]int{{1, 65}}})
			lib, first := r.nvml(0)
			equal(t, ok(lib.DeviceGetCount()), 2)
			equal(t, ok(first.GetIndex()), 1)
			equal(t, ok(first.GetCpuAffinity(128))[:2], []uint{2, 2})
			for _, gpu := range must(emu.Open(r.Dir())).GPUs() {
				device := ok(lib.DeviceGetHandleByIndex(gpu.Index))
				equal(t, ok(device.GetUUID()), gpu.UUID)
				equal(t, ok(device.GetMinorNumber()), gpu.Minor)
				memory := ok(device.GetMemoryInfo_v2())
				equal(t, []uint64{memory.Total, memory.Used}, []uint64{gpu.MemoryBytes, 0})
				equal(t, ok(device.GetMemoryInfo()).Used, memory.Reserved)
				equal(t, must(os.Stat(gpu.DeviceFile)).Mode()&os.ModeCharDevice, os.ModeCharDevice)
			}
		})
	}
}

func TestBadSpecsAreRefusedWithTheCure(t *testing.T) {
	products := emutest.Product(t, "emu")
	for cure, spec := range map[string]emu.Spec{
		"a100-40gb":     {Products: products, GPUs: 1, Model: "t4"},
		"535":           {Products: products, GPUs: 1, Driver: "470"},
		"1 to 16":       {Products: products},
		"0 to 1":        {Products: products, GPUs: 1, MIGGPUs: 2},
		"another model": {Products: products, GPUs: 1, MIGGPUs: 1, Model: "v100"},
		"0 to 1023":     {Products: products, GPUs: 1, NearCPUs: [][]int{{-1}}},
		"run make":      {Products: t.TempDir(), GPUs: 1},
	} {
		if _, err := emu.Create(t.TempDir(), spec); err == nil || !strings.Contains(err.Error(), cure) {
			t.Errorf("%+v: got %v, want a mention of %q", spec, err, cure)
		}
	}
}

func TestUtilisationPowerAndEnergyFollowTheWork(t *testing.T) {
	r := newRig(t, emu.Spec{})
	_, gpu := r.nvml(0)
	equal(t, ok(gpu.GetUtilizationRates()).Gpu, 0)
	equal(t, ok(gpu.GetPowerUsage()), 60_000)
	equal(t, status(gpu.GetProcessUtilization(0)), nvml.ERROR_NOT_FOUND)

	busy, idle := r.hog(), r.holder("1G")
	eventually(t, "the GPU is busy", func() bool { return ok(gpu.GetPowerUsage()) == 360_000 })
	equal(t, ok(gpu.GetUtilizationRates()).Gpu, 100)
	equal(t, pids(ok(gpu.GetComputeRunningProcesses())), []int{busy.Process.Pid, idle.Process.Pid})
	samples := ok(gpu.GetProcessUtilization(0))
	equal(t, len(samples), 1)
	equal(t, int(samples[0].Pid), busy.Process.Pid)
	equal(t, status(gpu.GetProcessUtilization(samples[0].TimeStamp+3600e6)), nvml.ERROR_NOT_FOUND)
	eventually(t, "there is a newer sample", func() bool {
		newer, _ := gpu.GetProcessUtilization(samples[0].TimeStamp)
		return len(newer) == 1 && newer[0].SmUtil == 100
	})

	millijoules := func(u emu.Usage) float64 { return 60e3*u.At.Seconds() + 300e3*u.Work.Seconds() }
	least, got, most := millijoules(must(r.Usage())[0]), ok(gpu.GetTotalEnergyConsumption()), millijoules(must(r.Usage())[0])
	near(t, "energy", float64(got), (least+most)/2, (most-least)/2+1)
}

func TestOnlyTheNewestDriverLimitsACgroup(t *testing.T) {
	// The emulator reads only cgroup.procs, so a plain folder can stand for a cgroup.
	cgroup := t.TempDir()
	t.Run("595", func(t *testing.T) {
		_, gpu := newRig(t, emu.Spec{}).nvml(0)
		equal(t, gpu.SetMemoryLimits_v1(cgroup, 0, 2048*mib), nvml.ERROR_NOT_SUPPORTED)
	})
	r := newRig(t, emu.Spec{Driver: "615"})
	_, gpu := r.nvml(0)
	equal(t, gpu.SetMemoryLimits_v1(cgroup, 0, 3072*mib), nvml.SUCCESS)
	check(t, os.Mkdir(filepath.Join(cgroup, "step"), 0o755))
	check(t, os.WriteFile(filepath.Join(cgroup, "cgroup.procs"), nil, 0o644))
	inside := func(arguments string) *load {
		script := fmt.Sprintf(`echo $$ >>"$1/step/cgroup.procs" && exec "$0" --json %s`, arguments)
		return r.start(r.command("sh", "-c", script, emutest.Product(t, "gpuload"), cgroup))
	}
	inside("alloc=1G idle=1h").next()
	equal(t, inside("fill=2M").next().Bytes, 2048*mib-2*contextBytes)
	equal(t, r.outcome("alloc=4G"), "success")
	equal(t, ok(gpu.GetMemoryLimits_v1(cgroup)).HardLimit, 3072*mib)
}

func TestALostGPUFailsItsCallsAndItsJobs(t *testing.T) {
	r := newRig(t, emu.Spec{GPUs: 2})
	lib, gpu := r.nvml(1)
	job := r.hog()
	check(t, r.LoseGPU(1))
	equal(t, status(gpu.GetMemoryInfo()), nvml.ERROR_GPU_IS_LOST)
	equal(t, job.end(), "CUDA_ERROR_LAUNCH_FAILED")
	equal(t, ok(ok(lib.DeviceGetHandleByIndex(1)).GetMinorNumber()), 0)
}

func TestAHungCallBlocksOnlyItself(t *testing.T) {
	r := newRig(t, emu.Spec{})
	_, gpu := r.nvml(0)
	check(t, r.Hang("nvmlDeviceGetPower"))
	done := make(chan nvml.Return, 1)
	go func() { done <- status(gpu.GetPowerUsage()) }()
	ok(gpu.GetMemoryInfo())
	select {
	case <-done:
		t.Fatal("the call did not hang")
	case <-time.After(50 * time.Millisecond):
	}
	check(t, r.Hang(""))
	equal(t, <-done, nvml.SUCCESS)
}

func TestAHungGPULeavesTheOthersAlone(t *testing.T) {
	r := newRig(t, emu.Spec{GPUs: 2})
	lib, hung := r.nvml(0)
	check(t, r.HangOn(0, "nvml"))
	done := make(chan nvml.Return, 1)
	go func() { done <- status(hung.GetPowerUsage()) }()
	ok(ok(lib.DeviceGetHandleByUUID(r.GPUs()[1].UUID)).GetPowerUsage())
	select {
	case <-done:
		t.Fatal("the call did not hang")
	case <-time.After(50 * time.Millisecond):
	}
	check(t, r.Hang(""))
	equal(t, <-done, nvml.SUCCESS)
}

func TestGraphicsProcessesHaveAListOfTheirOwn(t *testing.T) {
	r := newRig(t, emu.Spec{})
	_, gpu := r.nvml(0)
	computes, both, draws := r.holder("1G").Process.Pid, r.holder("1G").Process.Pid, r.holder("1G").Process.Pid
	check(t, r.MarkGraphics(both, false))
	check(t, r.MarkGraphics(draws, true))
	equal(t, pids(ok(gpu.GetComputeRunningProcesses())), []int{computes, both})
	equal(t, pids(ok(gpu.GetGraphicsRunningProcesses())), []int{both, draws})
}
