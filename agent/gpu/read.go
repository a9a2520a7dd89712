package gpu

import (
	"errors"

	"github.com/NVIDIA/go-nvml/pkg/nvml"
)

// notAvailable is what NVML gives for a process whose memory it does not know.
const notAvailable = ^uint64(0)

// Reading is a GPU's state at one moment.
type Reading struct {
	Lost bool // it has fallen off the bus

	Busy       *float64 // fraction of the time that any kernel ran
	MemoryUsed *float64
	Watts      *float64
	Joules     *float64 // since the driver loaded

	Memory      map[int]uint64  // by pid; nil if unknown
	ProcessBusy map[int]float64 // by pid, since the last reading; nil if unknown. MPS clients are missing.

	InstanceMemory map[string]map[int]uint64 // by MIG UUID, then pid; nil if unknown
}

// Read takes a reading. Only one goroutine may call it for a device.
func (d *Device) Read() Reading {
	var r Reading
	if milliwatts, ret := d.handle.GetPowerUsage(); ret == nvml.SUCCESS {
		r.Watts = new(float64(milliwatts) / 1000)
	}
	if millijoules, ret := d.handle.GetTotalEnergyConsumption(); ret == nvml.SUCCESS {
		r.Joules = new(float64(millijoules) / 1000)
	}
	memory, ret := d.handle.GetMemoryInfo()
	r.Lost = ret == nvml.ERROR_GPU_IS_LOST
	if ret == nvml.SUCCESS {
		r.MemoryUsed = new(float64(memory.Used - min(memory.Used, d.ReservedBytes)))
	}
	if d.MIG {
		r.InstanceMemory = d.instanceMemory()
		return r
	}
	if rates, ret := d.handle.GetUtilizationRates(); ret == nvml.SUCCESS {
		r.Busy = new(float64(rates.Gpu) / 100)
	}
	r.Memory, r.ProcessBusy = d.ProcessMemory(), d.processBusy()
	return r
}

// ProcessMemory returns the GPU memory of each process, or nil if that is unknown. Drivers differ
// in which of their two lists holds MPS clients, so both are read.
func (d *Device) ProcessMemory() map[int]uint64 {
	processes, ret := d.handle.GetComputeRunningProcesses()
	if ret != nvml.SUCCESS {
		return nil
	}
	clients, _ := d.handle.GetMPSComputeRunningProcesses()
	processes = append(processes, clients...)
	memory := map[int]uint64{}
	for _, process := range processes {
		if process.UsedGpuMemory == notAvailable {
			return nil
		}
		memory[int(process.Pid)] = max(memory[int(process.Pid)], process.UsedGpuMemory)
	}
	return memory
}

// ProcessLists gives the pids in each of NVML's two lists. One that cannot be read is empty.
func (d *Device) ProcessLists() (compute, underMPS []int) {
	pids := func(processes []nvml.ProcessInfo, _ nvml.Return) (list []int) {
		for _, process := range processes {
			list = append(list, int(process.Pid))
		}
		return list
	}
	return pids(d.handle.GetComputeRunningProcesses()), pids(d.handle.GetMPSComputeRunningProcesses())
}

func (d *Device) processBusy() map[int]float64 {
	samples, ret := d.handle.GetProcessUtilization(d.lastUseSample)
	noNewSamples := ret == nvml.ERROR_NOT_FOUND || (ret == nvml.ERROR_INSUFFICIENT_SIZE && samples != nil && len(samples) == 0)
	if ret != nvml.SUCCESS && !noNewSamples {
		return nil
	}
	busy, counts := map[int]float64{}, map[int]float64{}
	for _, sample := range samples {
		pid := int(sample.Pid)
		counts[pid]++
		busy[pid] += (float64(sample.SmUtil)/100 - busy[pid]) / counts[pid]
		d.lastUseSample = max(d.lastUseSample, sample.TimeStamp)
	}
	return busy
}

// Exclusive tells whether the GPU's compute mode admits only one context at a time.
func (d *Device) Exclusive() bool {
	mode, ret := d.handle.GetComputeMode()
	return ret == nvml.SUCCESS && mode != nvml.COMPUTEMODE_DEFAULT
}

// LimitCgroup has the driver cap the GPU memory of a cgroup, which it can from R615 on cgroup v2.
// It returns errors.ErrUnsupported elsewhere. The limit goes when the cgroup does.
func (d *Device) LimitCgroup(dir string, bytes uint64) error {
	if !d.has("nvmlDeviceSetMemoryLimits_v1") {
		return errors.ErrUnsupported
	}
	ret := d.handle.SetMemoryLimits_v1(dir, 0, min(bytes, d.MemoryBytes))
	if ret == nvml.ERROR_NOT_SUPPORTED {
		return errors.ErrUnsupported
	}
	return check("limit the GPU memory of "+dir, ret)
}
