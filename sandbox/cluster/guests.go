package cluster

import (
	"context"
	"fmt"
	"slices"

	"cotenant/agent/config"
	"cotenant/agent/slurm"
)

// guestLayout is what a cluster with a policy for guests has more. Its zero value is for one without.
type guestLayout struct {
	GRES, Flags      string
	Cores, MemoryMiB int // for each node
}

// layGuests makes each node larger by its guests' room, so that the other jobs get what they would without them.
func (c *Cluster) layGuests(ctx context.Context, settings config.Config) (guestLayout, error) {
	if !settings.Policies.HasGuests() || c.Stock {
		return guestLayout{}, nil
	}
	// scontrol tells its version only once there is a slurm.conf.
	var version slurm.Version
	slurmd, err := c.findProgram("slurmd")
	if err != nil {
		return guestLayout{}, err
	}
	text, err := c.Command(ctx, slurmd, "-V").Output()
	if err == nil {
		_, err = fmt.Sscanf(string(text), "%s %d.%d", new(string), &version[0], &version[1])
	}
	if err != nil {
		return guestLayout{}, fmt.Errorf("slurmd -V: %w", err)
	}
	room, gpus := settings.Guests.Room(), c.GPUs-c.MIGGPUs
	perSocket := (room.Cores*gpus + c.Sockets - 1) / c.Sockets
	return guestLayout{GRES: version.GuestGRES(), Flags: slurm.GuestFlags(version.GuestGRES()), Cores: perSocket * c.Sockets, MemoryMiB: room.MiB * gpus}, nil
}

func guestSlots(gpus []gpuLayout) int {
	return len(slices.DeleteFunc(slices.Clone(gpus), func(gpu gpuLayout) bool { return gpu.MIG }))
}
