// Package cluster runs a private Slurm, with emulated GPUs or the machine's own, in one directory. It has its own munge
// key, ports and node names, so it shares nothing with a site's Slurm or with another sandbox.
package cluster

import (
	"errors"
	"fmt"
	"runtime"
	"slices"
	"strings"

	"cotenant/sandbox/emu"
)

// Options describe a cluster.
type Options struct {
	Nodes, GPUs int
	Model       string
	Driver      string // the emulated driver's version; empty for a recent one
	Shards      int    // per GPU
	MPS         bool   // offer gres/mps instead of shards
	MIGGPUs     int    // per node; -1 for all if the mode is mig, and none otherwise
	CPUs        int
	Sockets     int
	Threads     int
	Accounting  bool
	Stock       bool
	NoFilter    bool
	Set         []string // KEY=VALUE for cotenant.yaml
	Emulate     []string // KEY=VALUE settings of the emulator
	SlurmConf   []string // more lines for slurm.conf

	// Site makes the cluster as sites run theirs: see the flag.
	Site          bool
	RefuseChanges string // RefuseNone if empty, or RefuseUsers with Site

	NoCoscheduler bool
	NoCgroups     bool
	RealGPUs      bool   // this machine's GPUs and driver, on one node
	KeepLogs      string // a folder to which Stop copies the logs and settings

	Products string // the folder that make builds into; beside this program if empty
}

// Defaults are the options with no flags.
func Defaults() Options {
	return Options{Nodes: 1, GPUs: 2, Model: "a100-80gb", Shards: 8, MIGGPUs: -1, CPUs: runtime.NumCPU(), Sockets: 1, Threads: 1}
}

func (o Options) check() error {
	within := func(flag string, value, least, most int) error {
		if value < least || value > most {
			return fmt.Errorf("--%s=%d must be from %d to %d", flag, value, least, most)
		}
		return nil
	}
	_, settingsErr := emu.ParseSettings(o.Emulate)
	err := errors.Join(
		settingsErr,
		within("nodes", o.Nodes, 1, 64), within("gpus", o.GPUs, 1, 16), within("shards", o.Shards, 1, 100000),
		within("cpus", o.CPUs, 1, 1024), within("sockets", o.Sockets, 1, 8), within("threads", o.Threads, 1, 8),
		within("mig-gpus", max(o.MIGGPUs, 0), 0, max(o.GPUs, 1)),
	)
	switch {
	case err != nil:
		return err
	case o.RealGPUs && o.Nodes != 1:
		return errors.New("--real-gpus gives one node, since two would hand out the same GPUs")
	case o.RealGPUs && o.Site:
		return errors.New("--site adds a node, which --real-gpus cannot")
	case !slices.Contains([]string{"", RefuseNone, RefuseUsers, RefuseAll}, o.RefuseChanges):
		return fmt.Errorf("--refuse-changes=%.40q is not one of none, users, all", o.RefuseChanges)
	case !slices.Contains(emu.Models(), o.Model):
		return fmt.Errorf("--model=%.40q is not one of %s", o.Model, strings.Join(emu.Models(), ", "))
	case o.CPUs%(o.Sockets*o.Threads) != 0:
		return fmt.Errorf("--cpus=%d must be a multiple of --sockets times --threads", o.CPUs)
	}
	return nil
}
