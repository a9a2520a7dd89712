package emu_test

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"syscall"
	"testing"
	"time"

	"github.com/NVIDIA/go-nvml/pkg/nvml"

	"cotenant/sandbox/emu"
)

const (
	oneSlice   = nvml.GPU_INSTANCE_PROFILE_1_SLICE
	threeSlice = nvml.GPU_INSTANCE_PROFILE_3_SLICE
)

func createInstance(gpu nvml.Device, constant int, start, size uint32) (nvml.GpuInstance, nvml.Return) {
	profile := ok(gpu.GetGpuInstanceProfileInfo(constant))
	return gpu.CreateGpuInstanceWithPlacement(&profile, &nvml.GpuInstancePlacement{Start: start, Size: size})
}

// createCompute fills an instance of 1 to 3 slices, whose two profile constants are equal.
func createCompute(instance nvml.GpuInstance, constant int) nvml.ComputeInstance {
	profile := ok(instance.GetComputeInstanceProfileInfo(constant, nvml.COMPUTE_INSTANCE_ENGINE_PROFILE_SHARED))
	return ok(instance.CreateComputeInstance(&profile))
}

// enter makes an instance's capability files, as the agent would, and returns a rig that uses it.
func (r rig) enter(index int) rig {
	instance := must(r.Instances())[index]
	table := must(os.ReadFile(filepath.Join(r.Dir(), "proc/driver/nvidia-caps/mig-minors")))
	caps := filepath.Join(r.Dir(), "dev/nvidia-caps")
	check(r.t, os.MkdirAll(caps, 0o755))
	entry := regexp.MustCompile(fmt.Sprintf(`gpu%d/gi%d/(?:ci0/)?access (\d+)`, instance.Minor, instance.ID))
	for _, match := range entry.FindAllSubmatch(table, -1) {
		check(r.t, os.WriteFile(filepath.Join(caps, "nvidia-cap"+string(match[1])), nil, 0o444))
	}
	return r.with("CUDA_VISIBLE_DEVICES=" + instance.UUIDs[0])
}

func TestMIGLifeCycle(t *testing.T) {
	r := newRig(t, emu.Spec{GPUs: 2, MIGGPUs: 1})
	lib, gpu := r.nvml(1)
	equal(t, status(ok(lib.DeviceGetHandleByIndex(1)).GetGpuInstanceProfileInfo(oneSlice)), nvml.ERROR_NOT_SUPPORTED)
	equal(t, status(gpu.GetGpuInstanceProfileInfo(nvml.GPU_INSTANCE_PROFILE_8_SLICE)), nvml.ERROR_NOT_SUPPORTED)
	equal(t, status(gpu.GetGpuInstanceProfileInfo(nvml.GPU_INSTANCE_PROFILE_COUNT)), nvml.ERROR_INVALID_ARGUMENT)
	equal(t, status(gpu.GetUtilizationRates()), nvml.ERROR_NOT_SUPPORTED)
	equal(t, ok(gpu.GetGpuInstanceProfileInfoV(threeSlice).V2()).MemorySizeMB, 40192)

	instance := ok(createInstance(gpu, threeSlice, 4, 4))
	profile := ok(gpu.GetGpuInstanceProfileInfo(threeSlice))
	equal(t, profile.Id, 9)
	equal(t, ok(gpu.GetGpuInstancePossiblePlacements(&profile)), []nvml.GpuInstancePlacement{{Start: 0, Size: 4}, {Start: 4, Size: 4}})
	equal(t, ok(gpu.GetGpuInstanceRemainingCapacity(&profile)), 1)
	equal(t, status(createInstance(gpu, oneSlice, 6, 1)), nvml.ERROR_INSUFFICIENT_RESOURCES)
	equal(t, status(createInstance(gpu, threeSlice, 1, 4)), nvml.ERROR_INVALID_ARGUMENT)
	equal(t, status(gpu.GetMigDeviceHandleByIndex(0)), nvml.ERROR_NOT_FOUND)

	compute := createCompute(instance, threeSlice)
	device := ok(gpu.GetMigDeviceHandleByIndex(0))
	uuid := ok(device.GetUUID())
	want := emu.Instance{GPU: r.GPUs()[1].UUID, Minor: 1, ID: 1, Profile: "3g.40gb", Start: 4, Size: 4, UUIDs: []string{uuid}}
	equal(t, must(r.Instances()), []emu.Instance{want})
	equal(t, r.with("CUDA_VISIBLE_DEVICES="+uuid).outcome("info"), "CUDA_ERROR_NO_DEVICE")
	inside := r.enter(0)
	equal(t, inside.first("info"), result{Devices: 1, SMs: 42, UUID: uuid, FreeBytes: 40192*mib - contextBytes})

	folder := filepath.Join(r.Dir(), "proc/driver/nvidia/capabilities/gpu1/mig")
	equal(t, must(filepath.Glob(folder+"/*")), []string{folder + "/gi1"})
	job := inside.holder("1G")
	equal(t, pids(ok(device.GetComputeRunningProcesses())), []int{job.Process.Pid})
	equal(t, compute.Destroy(), nvml.ERROR_IN_USE)
	job.kill()
	equal(t, instance.Destroy(), nvml.ERROR_IN_USE)
	equal(t, compute.Destroy(), nvml.SUCCESS)
	equal(t, instance.Destroy(), nvml.SUCCESS)
	equal(t, instance.Destroy(), nvml.ERROR_INVALID_ARGUMENT)
	equal(t, len(must(os.ReadDir(folder))), 0)

	createCompute(ok(createInstance(gpu, threeSlice, 0, 4)), threeSlice)
	createCompute(ok(createInstance(gpu, threeSlice, 4, 4)), threeSlice)
	again := must(r.Instances())
	if again[0].ID != want.ID || again[0].UUIDs[0] == uuid || again[1].UUIDs[0] != uuid {
		t.Errorf("got %+v, want the old id for the first, and the old UUID in the old place", again)
	}

	check(t, r.SetMIGMode(1, false))
	current, _, _ := gpu.GetMigMode()
	equal(t, []int{current, len(must(r.Instances()))}, []int{nvml.DEVICE_MIG_DISABLE, 0})
}

func TestInstancesRunApartAndGPMSeesEach(t *testing.T) {
	r := newRig(t, emu.Spec{Model: "h100-80gb", MIGGPUs: 1})
	lib, gpu := r.nvml(0)
	createCompute(ok(createInstance(gpu, threeSlice, 4, 4)), threeSlice)
	createCompute(ok(createInstance(gpu, oneSlice, 0, 1)), oneSlice)
	createCompute(ok(createInstance(gpu, oneSlice, 1, 1)), oneSlice)
	r.wantShares(map[*load]float64{r.enter(0).hog(): 60.0 / 132, r.enter(1).hog(): 16.0 / 132})

	for index, want := range []float64{100, 100, 0} {
		request := nvml.GpmMetricsGetType{NumMetrics: 1, Sample1: ok(lib.GpmSampleAlloc()), Sample2: ok(lib.GpmSampleAlloc())}
		request.Metrics[0].MetricId = uint32(nvml.GPM_METRIC_SM_UTIL)
		id := must(r.Instances())[index].ID
		equal(t, gpu.GpmMigSampleGet(id, request.Sample1), nvml.SUCCESS)
		equal(t, gpu.GpmMigSampleGet(id, request.Sample2), nvml.SUCCESS)
		equal(t, lib.GpmMetricsGet(&request), nvml.SUCCESS)
		near(t, "SM use", request.Metrics[0].Value, want, 0.1)
	}
}

func TestInjectedRefusalsAndDelays(t *testing.T) {
	r := newRig(t, emu.Spec{Model: "a30", MIGGPUs: 1})
	_, gpu := r.nvml(0)
	check(t, r.SetMIGDelay(30*time.Millisecond, 0))
	began := time.Now()
	instance := ok(createInstance(gpu, oneSlice, 3, 1))
	equal(t, time.Since(began) >= 30*time.Millisecond, true)
	check(t, r.RefuseDestroy(emu.Forever))
	for range 5 {
		equal(t, instance.Destroy(), nvml.ERROR_IN_USE)
	}
	check(t, r.RefuseDestroy(2))
	equal(t, []nvml.Return{instance.Destroy(), instance.Destroy(), instance.Destroy()},
		[]nvml.Return{nvml.ERROR_IN_USE, nvml.ERROR_IN_USE, nvml.SUCCESS})
}

func TestKillAtMIGCall(t *testing.T) {
	if dir := os.Getenv("EMU_VICTIM"); dir != "" {
		_, gpu := rig{Machine: must(emu.Open(dir)), t: t}.nvml(0)
		for start := range uint32(7) {
			ok(createInstance(gpu, oneSlice, start, 1))
		}
		return
	}
	for moment, want := range map[emu.Moment]int{emu.Before: 2, emu.After: 3} {
		r := newRig(t, emu.Spec{MIGGPUs: 1})
		check(t, r.KillAtMIGCall(3, moment))
		victim := r.with("EMU_VICTIM="+r.Dir()).command(os.Args[0], "-test.run=^TestKillAtMIGCall$")
		_ = victim.Run()
		equal(t, victim.ProcessState.Sys().(syscall.WaitStatus).Signal(), syscall.SIGKILL)
		equal(t, len(must(r.Instances())), want)
	}
}
