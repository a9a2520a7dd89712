package emu

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"
)

const (
	maxGPUs = 16
	maxCPUs = 1024
)

// Spec describes a machine.
type Spec struct {
	Products string  // the bin/emu folder that make builds
	Model    string  // one of Models; a100-80gb if empty
	GPUs     int     // 1 to 16
	MIGGPUs  int     // how many of them, the last by minor, are in MIG mode
	Seed     string  // makes UUIDs differ between machines
	NearCPUs [][]int // by minor; optional
	Driver   string  // 535.54, 535, 550, 580, 595 (if empty) or 615
	Fabric   string  // a file through which collective kernels reach the other machines that name it; optional
	Settings Settings
}

// config, profile and gpuConfig mirror the structs of core/state.h, byte for byte.
type config struct {
	Name                                       [64]byte
	DriverVersion                              [32]byte
	Driver, CUDAVersion, Owner, GPUCount       uint32
	MemoryMiB, ReservedMiB, SMs, Capability    uint32
	IdleWatts, LimitWatts, PCIID, ProfileCount uint32
	DriverRelease, _                           uint32
	Profiles                                   [8]profile
	GPUs                                       [maxGPUs]gpuConfig
	Settings                                   settings
}

type profile struct {
	shape
	SMs, MemoryMiB uint32
	Name           [32]byte
}

type gpuConfig struct {
	UUID       [48]byte
	NearCPUs   [maxCPUs / 64]uint64
	Index, MIG uint32
}

func (s Spec) config() (*config, error) {
	model, knownModel := models[cmp.Or(s.Model, "a100-80gb")]
	driver, knownDriver := drivers[cmp.Or(s.Driver, "595")]
	switch {
	case !knownModel:
		return nil, fmt.Errorf("unknown GPU model %q: choose from %s", s.Model, strings.Join(Models(), ", "))
	case !knownDriver:
		return nil, fmt.Errorf("unknown driver %q: choose from %s", s.Driver, strings.Join(slices.Sorted(maps.Keys(drivers)), ", "))
	case s.GPUs < 1 || s.GPUs > maxGPUs:
		return nil, fmt.Errorf("%d GPUs asked for: a machine has 1 to %d", s.GPUs, maxGPUs)
	case s.MIGGPUs < 0 || s.MIGGPUs > s.GPUs:
		return nil, fmt.Errorf("%d GPUs in MIG mode asked for: choose 0 to %d, the number of GPUs", s.MIGGPUs, s.GPUs)
	case s.MIGGPUs > 0 && model.profiles == nil:
		return nil, fmt.Errorf("the %s has no MIG mode: choose another model", s.Model)
	}

	const nvidiaVendor = 0x10de
	c := &config{
		Driver: driver.branch, DriverRelease: driver.release, CUDAVersion: driver.cuda, Owner: uint32(os.Geteuid()), GPUCount: uint32(s.GPUs),
		MemoryMiB: model.memoryMiB, ReservedMiB: model.reservedMiB, SMs: model.sms, Capability: model.capability,
		IdleWatts: model.idleWatts, LimitWatts: model.limitWatts, PCIID: model.pciDevice<<16 | nvidiaVendor,
	}
	if hopper := model.capability >= 90; hopper && s.Settings.ContextBytes == 0 {
		s.Settings.ContextBytes = HopperContextBytes
	}
	var err error
	if c.Settings, err = s.Settings.resolve(); err != nil {
		return nil, err
	}
	copy(c.Name[:], model.name)
	copy(c.DriverVersion[:], driver.version)
	c.ProfileCount = uint32(copy(c.Profiles[:], model.profiles))
	for minor := range s.GPUs {
		if err := s.describeGPU(minor, &c.GPUs[minor]); err != nil {
			return nil, err
		}
	}
	return c, nil
}

func (s Spec) describeGPU(minor int, gpu *gpuConfig) error {
	sum := sha256.Sum256(fmt.Appendf(nil, "%s/%d", s.Seed, minor))
	copy(gpu.UUID[:], fmt.Sprintf("GPU-%x-%x-%x-%x-%x", sum[:4], sum[4:6], sum[6:8], sum[8:10], sum[10:16]))
	// Reversed, so that code which confuses the index with the minor fails.
	gpu.Index = uint32(s.GPUs - 1 - minor)
	if minor >= s.GPUs-s.MIGGPUs {
		gpu.MIG = 1
	}
	if minor >= len(s.NearCPUs) {
		return nil
	}
	for _, cpu := range s.NearCPUs[minor] {
		if cpu < 0 || cpu >= maxCPUs {
			return fmt.Errorf("CPU %d near GPU %d: CPUs are numbered 0 to %d", cpu, minor, maxCPUs-1)
		}
		gpu.NearCPUs[cpu/64] |= 1 << (cpu % 64)
	}
	return nil
}
