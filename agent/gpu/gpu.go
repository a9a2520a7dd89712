// Package gpu is the only code that calls NVML. It knows GPUs by UUID, since NVML's index, the
// device file's number and Slurm's index need not agree, and it reports what it cannot read as nil.
//
// Every call has a deadline, after which it gives ErrHung, and holds up no other GPU.
package gpu

import (
	"errors"
	"fmt"
	"math/bits"
	"sync"
	"sync/atomic"

	"github.com/NVIDIA/go-nvml/pkg/nvml"
	"k8s.io/utils/cpuset"

	"cotenant/agent/internal/quirks"
)

// maxCPUs bounds the affinity mask that NVML fills in.
const maxCPUs = 4096

// Driver is an open NVML session.
type Driver struct {
	Version string
	// Unreadable explains each GPU that is left out, such as one that has fallen off the bus.
	Unreadable []error

	lib     nvml.Interface
	session *lane
	devices []*Device
}

// Device is one physical GPU.
type Device struct {
	UUID  string
	Name  string
	Index int  // NVML's
	Minor int  // N of /dev/nvidiaN
	MIG   bool // in MIG mode when the driver was opened; InMIGMode follows later changes

	MemoryBytes   uint64
	ReservedBytes uint64 // kept by the driver; no process can allocate it
	NearCPUs      cpuset.CPUSet
	LimitWatts    int // 0 if unknown
	ComputeMajor  int // the major number of its compute capability; 0 if unknown
	// NoProcesses says why the driver must not be asked for its processes, whose memory is then unknown.
	NoProcesses error

	handle   nvml.Device
	lib      nvml.Interface
	lanes    lanes
	migMode  atomic.Bool
	measured sync.Map // from the UUID of a MIG instance to its *InstanceSampler

	// Only the call in the read lane uses these.
	lastUseSample uint64 // the timestamp of the newest per-process sample read
	occupied      bool   // The last reading showed a process or an instance.
}

// Open loads NVML from libraryPath, or from the loader's path if that is empty.
func Open(libraryPath string) (*Driver, error) {
	return open(libraryPath, usualDeadlines)
}

func open(libraryPath string, limits deadlines) (*Driver, error) {
	const starting = "start NVML (is NVIDIA's driver installed and loaded?)"
	driver := &Driver{lib: nvml.New(nvml.WithLibraryPath(libraryPath)), session: newLane(limits.session)}
	if err := do(driver.session, starting, func() error { return check(starting, driver.lib.Init()) }); err != nil {
		return nil, err
	}
	if err := driver.discover(limits); err != nil {
		return nil, errors.Join(err, driver.Close())
	}
	return driver, nil
}

// Devices lists the GPUs in NVML's order.
func (d *Driver) Devices() []*Device { return d.devices }

// Close ends the session.
func (d *Driver) Close() error {
	return do(d.session, "stop NVML", func() error { return check("stop NVML", d.lib.Shutdown()) })
}

func (d *Driver) discover(limits deadlines) error {
	// A version that cannot be read is left empty.
	d.Version, _ = ask(newLane(limits.inspect), "read the driver's version", func() (string, error) {
		version, ret := d.lib.SystemGetDriverVersion()
		return version, check("read the driver's version", ret)
	})
	count, err := ask(d.session, "count GPUs", func() (int, error) {
		count, ret := d.lib.DeviceGetCount()
		return count, check("count GPUs", ret)
	})
	if err != nil {
		return err
	}
	for index := range count {
		device, err := ask(newLane(limits.change), "open", func() (*Device, error) { return d.describe(index, limits) })
		if err != nil {
			d.Unreadable = append(d.Unreadable, fmt.Errorf("GPU at NVML index %d: %w", index, err))
			continue
		}
		d.devices = append(d.devices, device)
	}
	return nil
}

func (d *Driver) describe(index int, limits deadlines) (*Device, error) {
	device := &Device{Index: index, lib: d.lib, lanes: newLanes(limits), NoProcesses: quirks.ProcessLists(d.Version)}
	var ret nvml.Return
	if device.handle, ret = d.lib.DeviceGetHandleByIndex(index); ret != nvml.SUCCESS {
		return nil, check("open", ret)
	}
	if device.UUID, ret = device.handle.GetUUID(); ret != nvml.SUCCESS {
		return nil, check("read UUID", ret)
	}
	if device.Minor, ret = device.handle.GetMinorNumber(); ret != nvml.SUCCESS {
		return nil, check("read device number", ret)
	}
	device.Name, _ = device.handle.GetName()
	device.MIG = device.readMIGMode()
	if milliwatts, ret := device.handle.GetEnforcedPowerLimit(); ret == nvml.SUCCESS {
		device.LimitWatts = int(milliwatts / 1000)
	}
	if major, _, ret := device.handle.GetCudaComputeCapability(); ret == nvml.SUCCESS {
		device.ComputeMajor = major
	}
	device.NearCPUs = device.readAffinity()
	return device, device.readCapacity()
}

// InMIGMode tells whether the GPU was in MIG mode when the driver was last asked, by Read or RefreshMIGMode.
func (d *Device) InMIGMode() bool { return d.migMode.Load() }

// RefreshMIGMode asks the driver for the mode now. If it cannot say, the last known mode stands.
func (d *Device) RefreshMIGMode() {
	_, _ = ask(d.lanes.mode, "read the MIG mode", func() (bool, error) { return d.readMIGMode(), nil })
}

func (d *Device) readMIGMode() bool {
	if mode, _, ret := d.handle.GetMigMode(); ret == nvml.SUCCESS {
		d.migMode.Store(mode == nvml.DEVICE_MIG_ENABLE)
	}
	return d.migMode.Load()
}

func (d *Device) readCapacity() error {
	if d.has("nvmlDeviceGetMemoryInfo_v2") {
		if memory, ret := d.handle.GetMemoryInfo_v2(); ret == nvml.SUCCESS {
			d.MemoryBytes, d.ReservedBytes = memory.Total, memory.Reserved
			return nil
		}
	}
	memory, ret := d.handle.GetMemoryInfo()
	d.MemoryBytes = memory.Total
	return check("read memory size", ret)
}

func (d *Device) readAffinity() cpuset.CPUSet {
	words, ret := d.handle.GetCpuAffinity(maxCPUs)
	if ret != nvml.SUCCESS {
		return cpuset.New()
	}
	var cpus []int
	for i, word := range words {
		for ; word != 0; word &= word - 1 {
			cpus = append(cpus, i*bits.UintSize+bits.TrailingZeros(word))
		}
	}
	return cpuset.New(cpus...)
}

// has tells whether the driver exports a symbol. Calling one that it lacks would end the process.
func (d *Device) has(symbol string) bool {
	return d.lib.Extensions().LookupSymbol(symbol) == nil
}

// check turns NVML's status into an error. nvml.Return is an error even on success.
func check(operation string, ret nvml.Return) error {
	if ret == nvml.SUCCESS {
		return nil
	}
	return fmt.Errorf("%s: %w", operation, ret)
}
