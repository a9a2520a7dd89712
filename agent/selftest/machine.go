package selftest

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/prometheus/procfs"

	"cotenant/agent/gpu"
	"cotenant/agent/share"
)

// idleBytes is more than an idle GPU uses, with empty MIG instances too, and less than a context.
const idleBytes = 200 * share.MiB

// target is a GPU under test.
type target struct {
	*gpu.Device
	named    bool // by the user, who thereby allows others' processes on it
	shared   bool // it had other processes when it was chosen
	occupied bool // it had some when last looked at
}

func chooseGPUs(devices []*gpu.Device, names []string) ([]*target, []GPU, error) {
	for _, name := range names {
		if !slices.ContainsFunc(devices, func(d *gpu.Device) bool { return isNamed(d, []string{name}) }) {
			return nil, nil, fmt.Errorf("no GPU is called %q: give a UUID, or an index from 0 to %d as nvidia-smi -L does", name, len(devices)-1)
		}
	}
	visible, restricted := os.LookupEnv("CUDA_VISIBLE_DEVICES")
	var targets []*target
	var gpus []GPU
	for _, device := range devices {
		busy := InUse(device)
		chosen := isNamed(device, names)
		if len(names) == 0 && !busy && (!restricted || isNamed(device, strings.Split(visible, ","))) {
			chosen = !slices.ContainsFunc(targets, func(t *target) bool { return t.MIG == device.MIG })
		}
		if chosen {
			targets = append(targets, &target{Device: device, named: len(names) > 0, shared: busy, occupied: busy})
		}
		gpus = append(gpus, GPU{
			Index: device.Index, Name: device.Name, MIG: device.MIG, Exclusive: device.Exclusive(),
			MemoryBytes: device.MemoryBytes, ReservedBytes: device.ReservedBytes, InUse: busy, Tested: chosen,
		})
	}
	if len(targets) == 0 {
		return nil, nil, errors.New("every GPU has other processes, or is left out of CUDA_VISIBLE_DEVICES: wait for one, or name one with --gpu")
	}
	return targets, gpus, nil
}

func isNamed(device *gpu.Device, names []string) bool {
	return slices.ContainsFunc(names, func(name string) bool {
		return name == strconv.Itoa(device.Index) || strings.EqualFold(name, device.UUID)
	})
}

// InUse tells whether a GPU has processes. It looks at memory too, since NVML may hide the processes of other containers.
func InUse(device *gpu.Device) bool {
	reading := device.Read()
	if len(reading.Memory) > 0 || reading.MemoryUsed != nil && *reading.MemoryUsed > float64(idleBytes) {
		return true
	}
	if !device.MIG {
		return reading.Memory == nil && reading.MemoryUsed == nil
	}
	partitions, err := device.Partitions()
	for _, partition := range partitions {
		if partition.UUID == "" {
			continue
		}
		if processes, err := device.InstanceProcesses(partition.UUID); err != nil || len(processes) > 0 {
			return true
		}
	}
	return err != nil && reading.MemoryUsed == nil
}

// describeDriver tells what kind of NVML this process has loaded. It claims hardware only on evidence.
func describeDriver(version string) Driver {
	driver := Driver{Version: &version, Figures: Unverified}
	self, err := procfs.Self()
	if err != nil {
		return driver
	}
	maps, _ := self.ProcMaps()
	files, _ := self.FileDescriptorTargets()
	var library string
	for _, mapping := range maps {
		if strings.HasPrefix(filepath.Base(mapping.Pathname), "libnvidia-ml.so") {
			library = mapping.Pathname
			driver.Library = new(filepath.Base(library))
		}
	}
	if _, err := os.Stat(filepath.Join(library, "../../bin/emuctl")); library != "" && err == nil {
		driver.Figures, driver.Evidence = Emulated, "the loaded NVML is part of an emulated machine"
	} else if slices.Contains(files, "/dev/nvidiactl") {
		driver.Figures, driver.Evidence = Measured, "the loaded NVML has the kernel driver's /dev/nvidiactl open"
	}
	return driver
}
