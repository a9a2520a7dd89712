package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"os/exec"
	"path/filepath"
	"slices"

	"github.com/spf13/cobra"

	"cotenant/agent/config"
	"cotenant/agent/config/site"
	"cotenant/agent/confine"
	"cotenant/agent/cpu"
	"cotenant/agent/gpu"
	"cotenant/agent/mig"
	"cotenant/agent/setup"
	"cotenant/db"
)

func inventoryCommand() *cobra.Command {
	var configPath, node string
	command := &cobra.Command{
		Use:   "inventory",
		Short: "Print this node's GPUs as JSON, for `cotenant init` and `cotenant doctor`",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			cfg, err := config.Load(configPath)
			if err != nil {
				return err
			}
			inventory, err := takeInventory(site.ForNode(cfg.DriverRoot, node), cfg.MPS.Control)
			if err != nil {
				return err
			}
			if err := db.CheckLocal(site.ForNode(cfg.StateDir, node)); err != nil {
				inventory.StateDirProblem = err.Error()
			}
			encoder := json.NewEncoder(cmd.OutOrStdout())
			encoder.SetIndent("", "  ")
			return encoder.Encode(inventory)
		},
	}
	command.Flags().StringVar(&configPath, "config", site.Path(), "the settings file")
	command.Flags().StringVar(&node, "node", "", "this node's name in Slurm, if the settings' paths have %n")
	return command
}

func takeInventory(driverRoot, mpsControl string) (setup.Inventory, error) {
	topology, err := cpu.ReadTopology("/sys")
	if err != nil {
		return setup.Inventory{}, err
	}
	driver, err := gpu.Open(underRoot(driverRoot, "libnvidia-ml.so.1", "lib", "lib64", "usr/lib64", "usr/lib/*-linux-gnu"))
	if err != nil {
		return setup.Inventory{}, err
	}
	defer driver.Close()
	if err := errors.Join(driver.Unreadable...); err != nil { // init would write that GPU out of gres.conf
		return setup.Inventory{}, err
	}
	var sockets []int
	for _, core := range topology {
		sockets = append(sockets, core.Socket)
	}
	sockets = slices.Compact(sockets)

	inventory := setup.Inventory{Driver: driver.Version, Sockets: len(sockets), GPUs: []setup.GPU{}}
	if inventory.MPSControl, err = exec.LookPath(mpsControl); err != nil {
		inventory.MPSControl = underRoot(driverRoot, mpsControl, "bin", "usr/bin")
	}
	for _, device := range slices.SortedFunc(slices.Values(driver.Devices()), func(a, b *gpu.Device) int { return a.Minor - b.Minor }) {
		found := setup.GPU{
			UUID: device.UUID, Name: device.Name, File: filepath.Join(driverRoot, "dev", fmt.Sprint("nvidia", device.Minor)),
			Exclusive: device.Exclusive(), NearSockets: nearSockets(topology, sockets, device),
		}
		if found.MIGSlices, err = migSlices(device); err != nil {
			return setup.Inventory{}, fmt.Errorf("%s: %w", found.File, err)
		}
		inventory.GPUs = append(inventory.GPUs, found)
	}
	if slices.ContainsFunc(driver.Devices(), func(device *gpu.Device) bool { return device.MIG }) {
		if inventory.MIGByUser, err = confine.Probe(""); err != nil {
			inventory.MIGFilterProblem = err.Error()
		}
	}
	return inventory, nil
}

// underRoot finds a file of a driver that is installed under a root of its own, since an admin's
// shell lacks the paths that the agent's service was given. Otherwise it is "".
func underRoot(root, name string, dirs ...string) string {
	for _, dir := range dirs {
		if found, _ := filepath.Glob(filepath.Join(root, dir, name)); root != "/" && len(found) > 0 {
			return found[0]
		}
	}
	return ""
}

func nearSockets(topology cpu.Topology, sockets []int, device *gpu.Device) []int {
	near := []int{}
	for _, core := range topology {
		if !core.Threads.Intersection(device.NearCPUs).IsEmpty() {
			near = append(near, slices.Index(sockets, core.Socket))
		}
	}
	return slices.Compact(near)
}

func migSlices(device *gpu.Device) (int, error) {
	if !device.MIG {
		return 0, nil
	}
	profiles, err := device.MIGProfiles()
	if err != nil {
		return 0, fmt.Errorf("%w (reading MIG profiles may need root)", err)
	}
	geometry, err := mig.NewGeometry(profiles, false)
	if err != nil {
		return 0, err
	}
	return geometry.Slices(), nil
}
