package cluster

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"cotenant/agent/gpu"
	"cotenant/agent/selftest"
)

const chooseOne = "name one that is idle and not in MIG mode in CUDA_VISIBLE_DEVICES, by its UUID or its index in nvidia-smi -L"

var notInType = regexp.MustCompile(`[^a-z0-9]+`)

// RealGPU is one of this machine's GPUs that the sandbox hands out.
type RealGPU struct {
	Minor int
	Type  string
}

// findRealGPUs takes all of the machine's GPUs or one. Of any other choice, Slurm's numbers would not be CUDA's.
func (c *Cluster) findRealGPUs() error {
	driver, err := gpu.Open("")
	if err != nil {
		return fmt.Errorf("--real-gpus: %w", err)
	}
	defer driver.Close()
	devices := slices.SortedFunc(slices.Values(driver.Devices()), func(a, b *gpu.Device) int { return a.Minor - b.Minor })
	all := len(devices) + len(driver.Unreadable)
	if visible, restricted := os.LookupEnv("CUDA_VISIBLE_DEVICES"); restricted {
		names := strings.Split(strings.ToLower(visible), ",")
		devices = slices.DeleteFunc(devices, func(d *gpu.Device) bool {
			return !slices.Contains(names, strconv.Itoa(d.Index)) && !slices.Contains(names, strings.ToLower(d.UUID))
		})
	}
	if len(devices) == 0 || len(devices) != 1 && len(devices) != all {
		return errors.Join(append(driver.Unreadable,
			fmt.Errorf("--real-gpus takes all GPUs or one, but %d of this machine's %d are visible: %s", len(devices), all, chooseOne))...)
	}
	for _, device := range devices {
		switch {
		case device.MIG: // instances that the agent made would outlive a sandbox that is killed
			return fmt.Errorf("--real-gpus: GPU %d is in MIG mode, and the sandbox makes no instances on real GPUs: %s", device.Index, chooseOne)
		case selftest.InUse(device):
			return fmt.Errorf("--real-gpus: GPU %d is in use: wait for it, or %s", device.Index, chooseOne)
		}
		name := strings.TrimPrefix(strings.ToLower(device.Name), "nvidia ")
		c.Real = append(c.Real, RealGPU{Minor: device.Minor, Type: notInType.ReplaceAllString(name, "-")})
	}
	if len(devices) < all {
		c.OnlyGPU = devices[0].UUID
	}
	return nil
}

func (c *Cluster) layRealGPUs(driverRoot string) ([]gpuLayout, error) {
	var gpus []gpuLayout
	for _, found := range c.Real {
		file := filepath.Join(driverRoot, "dev", fmt.Sprint("nvidia", found.Minor))
		if _, err := os.Stat(file); err != nil {
			return nil, fmt.Errorf("--real-gpus: %w: if the driver's dev/ is elsewhere, add --set driver_root=DIR", err)
		}
		gpus = append(gpus, gpuLayout{File: file, Type: found.Type})
	}
	return gpus, nil
}
