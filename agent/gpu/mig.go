package gpu

import (
	"fmt"
	"math"
	"strings"

	"github.com/NVIDIA/go-nvml/pkg/nvml"
	"golang.org/x/sys/unix"

	"cotenant/agent/mig"
)

// No MIG handle is kept between calls: the driver reuses them, and one that we held could be what
// keeps an instance "in use".
var _ mig.Hardware = (*Device)(nil)

// migProfile is a profile and the constant that it was asked for by, which is not its id.
type migProfile struct {
	constant int
	info     nvml.GpuInstanceProfileInfo
}

// MIGProfiles lists the kinds of instance that the GPU can hold.
func (d *Device) MIGProfiles() ([]mig.Profile, error) {
	return ask(d.lanes.inspect, "read the MIG profiles", d.describeProfiles)
}

func (d *Device) describeProfiles() ([]mig.Profile, error) {
	known, err := d.migProfiles()
	if err != nil {
		return nil, err
	}
	var profiles []mig.Profile
	for _, p := range known {
		placements, ret := d.handle.GetGpuInstancePossiblePlacements(&p.info)
		if err := check("list MIG placements", ret); err != nil {
			return nil, err
		}
		profile := mig.Profile{
			ID:            int(p.info.Id),
			Name:          d.profileName(p),
			ComputeSlices: int(p.info.SliceCount),
			SMs:           int(p.info.MultiprocessorCount),
			MemoryBytes:   p.info.MemorySizeMB << 20,
			// REV2 is the 1g with double memory; the other late constants differ in their engines.
			Variant: p.constant > nvml.GPU_INSTANCE_PROFILE_6_SLICE && p.constant != nvml.GPU_INSTANCE_PROFILE_1_SLICE_REV2,
		}
		for _, placement := range placements {
			profile.Slices = int(placement.Size)
			profile.Starts = append(profile.Starts, int(placement.Start))
		}
		profiles = append(profiles, profile)
	}
	return profiles, nil
}

func (d *Device) migProfiles() ([]migProfile, error) {
	var profiles []migProfile
	for constant := range nvml.GPU_INSTANCE_PROFILE_COUNT {
		info, ret := d.handle.GetGpuInstanceProfileInfo(constant)
		if lacksProfile(ret) {
			continue
		}
		if err := check("read a MIG profile", ret); err != nil {
			return nil, err
		}
		if info.InstanceCount > 0 {
			profiles = append(profiles, migProfile{constant, info})
		}
	}
	return profiles, nil
}

// lacksProfile covers a GPU without the profile, and a driver older than its constant.
func lacksProfile(ret nvml.Return) bool {
	return ret == nvml.ERROR_NOT_SUPPORTED || ret == nvml.ERROR_INVALID_ARGUMENT
}

func (d *Device) profileName(p migProfile) string {
	if d.has("nvmlDeviceGetGpuInstanceProfileInfoV") {
		if info, ret := d.handle.GetGpuInstanceProfileInfoV(p.constant).V2(); ret == nvml.SUCCESS {
			name := make([]byte, len(info.Name))
			for i, c := range info.Name {
				name[i] = byte(c)
			}
			return strings.TrimPrefix(unix.ByteSliceToString(name), "MIG ")
		}
	}
	return fmt.Sprintf("%dg.%.0fgb", p.info.SliceCount, math.Ceil(float64(p.info.MemorySizeMB)/1024))
}

// Partitions lists the GPU instances that exist, whoever made them.
func (d *Device) Partitions() ([]mig.Partition, error) {
	return ask(d.lanes.inspect, "list GPU instances", d.partitions)
}

func (d *Device) partitions() ([]mig.Partition, error) {
	profiles, err := d.migProfiles()
	if err != nil {
		return nil, err
	}
	devices, err := d.migDevices()
	if err != nil {
		return nil, err
	}
	var partitions []mig.Partition
	for _, p := range profiles {
		instances, ret := d.handle.GetGpuInstances(&p.info)
		if err := check("list GPU instances", ret); err != nil {
			return nil, err
		}
		for _, instance := range instances {
			info, ret := instance.GetInfo()
			if err := check("read a GPU instance", ret); err != nil {
				return nil, err
			}
			device := deviceIn(devices, int(info.Id))
			partitions = append(partitions, mig.Partition{
				ProfileID:       int(info.ProfileId),
				Start:           int(info.Placement.Start),
				Slices:          int(info.Placement.Size),
				GPUInstance:     int(info.Id),
				ComputeInstance: device.computeInstance,
				UUID:            device.uuid,
			})
		}
	}
	return partitions, nil
}

// CreateGPUInstance makes a GPU instance at a given memory slice and returns its id. One that the
// driver makes after the deadline is removed again, since nobody would know whose it is.
func (d *Device) CreateGPUInstance(profileID, firstSlice int) (int, error) {
	create := func() (int, error) { return d.createGPUInstance(profileID, firstSlice) }
	undo := func(id int) { _ = d.destroyPartition(id) } // If it stays, it shows as foreign.
	return start(d.lanes.change, create, undo).result("create the GPU instance")
}

func (d *Device) createGPUInstance(profileID, firstSlice int) (int, error) {
	profiles, err := d.migProfiles()
	if err != nil {
		return 0, err
	}
	for _, p := range profiles {
		if int(p.info.Id) != profileID {
			continue
		}
		placements, ret := d.handle.GetGpuInstancePossiblePlacements(&p.info)
		if err := check("list MIG placements", ret); err != nil {
			return 0, err
		}
		for _, placement := range placements {
			if int(placement.Start) == firstSlice {
				return d.createAt(p.info, placement)
			}
		}
	}
	return 0, fmt.Errorf("the GPU has no MIG profile %d that starts at slice %d", profileID, firstSlice)
}

func (d *Device) createAt(profile nvml.GpuInstanceProfileInfo, placement nvml.GpuInstancePlacement) (int, error) {
	instance, ret := d.handle.CreateGpuInstanceWithPlacement(&profile, &placement)
	if ret == nvml.ERROR_INSUFFICIENT_RESOURCES {
		return 0, fmt.Errorf("%w: %w", mig.ErrNoRoom, ret)
	}
	if err := check("create the GPU instance", ret); err != nil {
		return 0, err
	}
	info, ret := instance.GetInfo()
	if err := check("read the new GPU instance", ret); err != nil {
		_ = instance.Destroy() // Without its id, nobody else could remove it.
		return 0, err
	}
	return int(info.Id), nil
}

// CreateComputeInstance gives all of a GPU instance to one compute instance.
func (d *Device) CreateComputeInstance(gpuInstance int) (int, string, error) {
	device, err := ask(d.lanes.change, "create the compute instance", func() (migDevice, error) {
		return d.createComputeInstance(gpuInstance)
	})
	return device.computeInstance, device.uuid, err
}

func (d *Device) createComputeInstance(gpuInstance int) (migDevice, error) {
	instance, profiles, err := d.openGPUInstance(gpuInstance)
	if err != nil {
		return migDevice{}, err
	}
	var largest nvml.ComputeInstanceProfileInfo
	for _, profile := range profiles {
		if profile.MultiprocessorCount > largest.MultiprocessorCount {
			largest = profile
		}
	}
	if largest.MultiprocessorCount == 0 {
		return migDevice{}, fmt.Errorf("GPU instance %d offers no compute profile", gpuInstance)
	}
	if _, ret := instance.CreateComputeInstance(&largest); ret != nvml.SUCCESS {
		return migDevice{}, check("create the compute instance", ret)
	}
	devices, err := d.migDevices()
	if err != nil {
		return migDevice{}, err
	}
	device := deviceIn(devices, gpuInstance)
	if device.uuid == "" {
		return migDevice{}, fmt.Errorf("the driver lists no MIG device in GPU instance %d", gpuInstance)
	}
	return device, nil
}

// DestroyPartition removes a GPU instance and the compute instances in it.
func (d *Device) DestroyPartition(gpuInstance int) error {
	return do(d.lanes.change, "destroy the GPU instance", func() error { return d.destroyPartition(gpuInstance) })
}

func (d *Device) destroyPartition(gpuInstance int) error {
	instance, profiles, err := d.openGPUInstance(gpuInstance)
	if err != nil {
		return err
	}
	for _, profile := range profiles {
		computeInstances, ret := instance.GetComputeInstances(&profile)
		if err := check("list compute instances", ret); err != nil {
			return err
		}
		for _, computeInstance := range computeInstances {
			if err := checkDestroy("destroy the compute instance", computeInstance.Destroy()); err != nil {
				return err
			}
		}
	}
	return checkDestroy("destroy the GPU instance", instance.Destroy())
}

func checkDestroy(operation string, ret nvml.Return) error {
	if ret == nvml.ERROR_IN_USE {
		return fmt.Errorf("%s: %w", operation, mig.ErrInUse)
	}
	return check(operation, ret)
}

func (d *Device) openGPUInstance(id int) (nvml.GpuInstance, []nvml.ComputeInstanceProfileInfo, error) {
	instance, ret := d.handle.GetGpuInstanceById(id)
	if err := check(fmt.Sprintf("open GPU instance %d", id), ret); err != nil {
		return nil, nil, err
	}
	var profiles []nvml.ComputeInstanceProfileInfo
	for constant := range nvml.COMPUTE_INSTANCE_PROFILE_COUNT {
		profile, ret := instance.GetComputeInstanceProfileInfo(constant, nvml.COMPUTE_INSTANCE_ENGINE_PROFILE_SHARED)
		if lacksProfile(ret) {
			continue
		}
		if err := check("read a compute profile", ret); err != nil {
			return nil, nil, err
		}
		if profile.InstanceCount > 0 {
			profiles = append(profiles, profile)
		}
	}
	return instance, profiles, nil
}
