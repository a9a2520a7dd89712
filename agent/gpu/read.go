package gpu

import (
	"errors"
	"time"

	"github.com/NVIDIA/go-nvml/pkg/nvml"
)

// notAvailable is what NVML gives for a process whose memory it does not know.
const notAvailable = ^uint64(0)

// Reading is a GPU's state at one moment.
type Reading struct {
	Lost bool // It has fallen off the bus.
	Hung bool // The driver did not answer in time, so all else is unknown.

	Busy       *float64 // fraction of the time that any kernel ran
	MemoryUsed *float64
	Watts      *float64
	Joules     *float64 // since the driver loaded

	Memory      map[int]uint64  // by pid; nil if unknown
	ProcessBusy map[int]float64 // by pid, since the last reading; nil if unknown. MPS clients are missing.

	InstanceMemory map[string]map[int]uint64 // by MIG UUID, then pid; nil if unknown
	InstanceBusy   map[string]float64        // by MIG UUID, for those given to MeasureInstance; missing if unknown
}

// Read takes a reading.
func (d *Device) Read() Reading { return d.StartRead().Reading() }

// PendingRead is a reading that is being taken.
type PendingRead struct{ call *call[Reading] }

// StartRead begins a reading, for a caller that has other GPUs to attend to.
func (d *Device) StartRead() PendingRead {
	return PendingRead{start(d.lanes.read, func() (Reading, error) { return d.read(), nil }, nil)}
}

// Ready waits for up to patience, and tells whether Reading would now return at once.
func (p PendingRead) Ready(patience time.Duration) bool { return p.call.ready(patience) }

// Reading waits for the reading until its deadline. It may be called once.
func (p PendingRead) Reading() Reading {
	reading, err := p.call.result("read the GPU")
	reading.Hung = err != nil
	return reading
}

func (d *Device) read() Reading {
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
	if !d.occupied { // The driver changes the mode only of a GPU that nothing uses.
		d.readMIGMode()
	}
	if d.InMIGMode() {
		r.InstanceMemory, r.InstanceBusy = d.instanceMemory(), d.instanceBusy()
		d.occupied = len(r.InstanceMemory) > 0
		return r
	}
	if rates, ret := d.handle.GetUtilizationRates(); ret == nvml.SUCCESS {
		r.Busy = new(float64(rates.Gpu) / 100)
	}
	r.Memory, r.ProcessBusy = d.processMemory(), d.processBusy()
	d.occupied = len(r.Memory) > 0
	return r
}

// ProcessMemory returns the GPU memory of each process, those that only draw included, or nil if that is unknown.
func (d *Device) ProcessMemory() map[int]uint64 {
	memory, _ := ask(d.lanes.query, "list processes", func() (map[int]uint64, error) { return d.processMemory(), nil })
	return memory
}

// processMemory reads three lists. Drivers differ in which of the first two holds MPS clients, and a
// process that is in several shows its whole memory in each.
func (d *Device) processMemory() map[int]uint64 {
	if d.NoProcesses != nil {
		return nil
	}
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
	drawing, _ := d.handle.GetGraphicsRunningProcesses()
	for _, process := range drawing {
		// A display server of unknown size must not hide the memory of every job.
		if process.UsedGpuMemory != notAvailable {
			memory[int(process.Pid)] = max(memory[int(process.Pid)], process.UsedGpuMemory)
		}
	}
	return memory
}

// ProcessLists gives the pids in NVML's two lists of CUDA processes. One that cannot be read is empty.
func (d *Device) ProcessLists() (compute, underMPS []int) {
	if d.NoProcesses != nil {
		return nil, nil
	}
	pids := func(processes []nvml.ProcessInfo, _ nvml.Return) (list []int) {
		for _, process := range processes {
			list = append(list, int(process.Pid))
		}
		return list
	}
	lists, _ := ask(d.lanes.query, "list processes", func() ([2][]int, error) {
		return [2][]int{pids(d.handle.GetComputeRunningProcesses()), pids(d.handle.GetMPSComputeRunningProcesses())}, nil
	})
	return lists[0], lists[1]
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
	exclusive, _ := ask(d.lanes.query, "read the compute mode", func() (bool, error) {
		mode, ret := d.handle.GetComputeMode()
		return ret == nvml.SUCCESS && mode != nvml.COMPUTEMODE_DEFAULT, nil
	})
	return exclusive
}

// LimitCgroup has the driver cap the GPU memory of a cgroup, which it can from R615 on cgroup v2.
// It returns errors.ErrUnsupported elsewhere. The limit goes when the cgroup does.
func (d *Device) LimitCgroup(dir string, bytes uint64) error {
	operation := "limit the GPU memory of " + dir
	return do(d.lanes.limit, operation, func() error {
		if !d.has("nvmlDeviceSetMemoryLimits_v1") {
			return errors.ErrUnsupported
		}
		ret := d.handle.SetMemoryLimits_v1(dir, 0, min(bytes, d.MemoryBytes))
		if ret == nvml.ERROR_NOT_SUPPORTED {
			return errors.ErrUnsupported
		}
		return check(operation, ret)
	})
}
