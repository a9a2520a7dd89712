// Package gpu is the only code that calls NVML. It knows GPUs by UUID, since NVML's index, the
// device file's number and Slurm's index need not agree, and it reports what it cannot read as nil.
package gpu

import (
	"errors"
	"fmt"
	"math/bits"

	"github.com/NVIDIA/go-nvml/pkg/nvml"
	"k8s.io/utils/cpuset"
)

// maxCPUs bounds the affinity mask that NVML fills in.
const maxCPUs = 4096

// Driver is an open NVML session.
type Driver struct {
	Version string
	// Unreadable explains each GPU that is left out, such as one that has fallen off the bus.
	Unreadable []error

	lib     nvml.Interface
	devices []*Device
}

// Device is one physical GPU.
type Device struct {
	UUID  string
	Name  string
	Index int  // NVML's
	Minor int  // N of /dev/nvidiaN
	MIG   bool // in MIG mode

	MemoryBytes   uint64
	ReservedBytes uint64 // kept by the driver; no process can allocate it
	NearCPUs      cpuset.CPUSet
	LimitWatts    int // 0 if unknown

	handle        nvml.Device
	lib           nvml.Interface
	lastUseSample uint64 // timestamp of the newest per-process sample read
}

// Open loads NVML from libraryPath, or from the loader's path if that is empty.
func Open(libraryPath string) (*Driver, error) {
	lib := nvml.New(nvml.WithLibraryPath(libraryPath))
	if err := check("start NVML (is NVIDIA's driver installed and loaded?)", lib.Init()); err != nil {
		return nil, err
	}
	driver := &Driver{lib: lib}
	if err := driver.discover(); err != nil {
		return nil, errors.Join(err, driver.Close())
	}
	return driver, nil
}

// Devices lists the GPUs in NVML's order.
func (d *Driver) Devices() []*Device { return d.devices }

// Close ends the session.
func (d *Driver) Close() error { return check("stop NVML", d.lib.Shutdown()) }

func (d *Driver) discover() error {
	d.Version, _ = d.lib.SystemGetDriverVersion()
	count, ret := d.lib.DeviceGetCount()
	if err := check("count GPUs", ret); err != nil {
		return err
	}
	for index := range count {
		device, err := d.describe(index)
		if err != nil {
			d.Unreadable = append(d.Unreadable, fmt.Errorf("GPU at NVML index %d: %w", index, err))
			continue
		}
		d.devices = append(d.devices, device)
	}
	return nil
}

func (d *Driver) describe(index int) (*Device, error) {
	device := &Device{Index: index, lib: d.lib}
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
	mode, _, ret := device.handle.GetMigMode()
	device.MIG = ret == nvml.SUCCESS && mode == nvml.DEVICE_MIG_ENABLE
	if milliwatts, ret := device.handle.GetEnforcedPowerLimit(); ret == nvml.SUCCESS {
		device.LimitWatts = int(milliwatts / 1000)
	}
	device.NearCPUs = device.readAffinity()
	return device, device.readCapacity()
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
