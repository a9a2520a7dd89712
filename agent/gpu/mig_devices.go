package gpu

import (
	"fmt"

	"github.com/NVIDIA/go-nvml/pkg/nvml"
)

// migDevice is a compute instance as CUDA sees it.
type migDevice struct {
	handle          nvml.Device
	uuid            string
	gpuInstance     int
	computeInstance int
}

func (d *Device) migDevices() ([]migDevice, error) {
	count, ret := d.handle.GetMaxMigDeviceCount()
	if err := check("count MIG devices", ret); err != nil {
		return nil, err
	}
	var devices []migDevice
	for index := range count {
		var device migDevice
		device.handle, ret = d.handle.GetMigDeviceHandleByIndex(index)
		if ret == nvml.ERROR_NOT_FOUND {
			continue
		}
		if ret == nvml.SUCCESS {
			device.uuid, ret = device.handle.GetUUID()
		}
		if ret == nvml.SUCCESS {
			device.gpuInstance, ret = device.handle.GetGpuInstanceId()
		}
		if ret == nvml.SUCCESS {
			device.computeInstance, ret = device.handle.GetComputeInstanceId()
		}
		if err := check(fmt.Sprintf("read MIG device %d", index), ret); err != nil {
			return nil, err
		}
		devices = append(devices, device)
	}
	return devices, nil
}

// deviceIn gives the first device in a GPU instance, or one with no UUID if it has none.
func deviceIn(devices []migDevice, gpuInstance int) migDevice {
	for _, device := range devices {
		if device.gpuInstance == gpuInstance {
			return device
		}
	}
	return migDevice{computeInstance: -1}
}

// InstanceProcesses gives the bytes of GPU memory that each process holds on a MIG instance.
func (d *Device) InstanceProcesses(instanceUUID string) (map[int]uint64, error) {
	return ask(d.lanes.inspect, "list the processes on "+instanceUUID, func() (map[int]uint64, error) {
		return d.instanceProcesses(instanceUUID)
	})
}

func (d *Device) instanceProcesses(instanceUUID string) (map[int]uint64, error) {
	devices, err := d.migDevices()
	if err != nil {
		return nil, err
	}
	for _, device := range devices {
		if device.uuid == instanceUUID {
			return d.processesOn(device)
		}
	}
	return nil, check("find "+instanceUUID, nvml.ERROR_NOT_FOUND)
}

// instanceMemory reads every instance in one pass. One that is removed meanwhile spoils no other.
func (d *Device) instanceMemory() map[string]map[int]uint64 {
	byUUID := map[string]map[int]uint64{}
	count, _ := d.handle.GetMaxMigDeviceCount()
	for index := range count {
		handle, ret := d.handle.GetMigDeviceHandleByIndex(index)
		if ret != nvml.SUCCESS {
			continue
		}
		if uuid, ret := handle.GetUUID(); ret == nvml.SUCCESS {
			byUUID[uuid], _ = d.processesOn(migDevice{handle: handle, uuid: uuid})
		}
	}
	return byUUID
}

func (d *Device) processesOn(m migDevice) (map[int]uint64, error) {
	if d.NoProcesses != nil {
		return nil, d.NoProcesses
	}
	processes, ret := m.handle.GetComputeRunningProcesses()
	if err := check("list the processes on "+m.uuid, ret); err != nil {
		return nil, err
	}
	memory := make(map[int]uint64, len(processes))
	for _, process := range processes {
		if process.UsedGpuMemory == notAvailable {
			return nil, fmt.Errorf("the driver does not give the memory of process %d on %s", process.Pid, m.uuid)
		}
		memory[int(process.Pid)] += process.UsedGpuMemory
	}
	return memory, nil
}
