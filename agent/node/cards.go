package node

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"

	"github.com/sirupsen/logrus"

	"cotenant/agent/gpu"
	"cotenant/agent/internal/moderule"
	"cotenant/agent/internal/roster"
	"cotenant/agent/jobdir"
	"cotenant/agent/share"
	"cotenant/agent/slurm"
)

// inventory is what the node asks of Slurm when it starts. It needs no answer from slurmctld.
type inventory interface {
	Devices(ctx context.Context, node string) ([]slurm.Device, error)
	Version(ctx context.Context) (slurm.Version, error)
}

// findCards joins Slurm's list of GPUs to NVML's, by device file. unopened holds the places of
// those that are missing, if NVML has a GPU that it would not open.
func findCards(ctx context.Context, parts Parts, inventory inventory) (cards []*roster.Card, unopened []int, err error) {
	listed, err := inventory.Devices(ctx, parts.Name)
	if err != nil {
		return nil, nil, err
	}
	version, err := inventory.Version(ctx)
	doubleBooks := err == nil && version.GivesGPUsOutTwice()

	devices := parts.Driver.Devices()
	for position, gres := range listed {
		at := slices.IndexFunc(devices, func(d *gpu.Device) bool { return filepath.Base(gres.File) == fmt.Sprint("nvidia", d.Minor) })
		if at < 0 && len(parts.Driver.Unreadable) > 0 {
			parts.Log.Errorf("Slurm's GPU %s cannot be opened: shares of it are refused until cotenantd is restarted", gres.File)
			unopened = append(unopened, position)
			continue
		}
		if at < 0 {
			parts.Log.Warnf("Slurm's GPU %s is no whole NVIDIA GPU: jobs on it are not recorded, and shares of it are refused", gres.File)
			continue
		}
		c := &roster.Card{Device: devices[at], GRES: gres, Position: position}
		if shared := gres.Counts["shard"]+gres.Counts["mps"] > 0; shared {
			c.MayBeDoubleBooked = doubleBooks && gres.Type == ""
			warnOfHazards(c, parts.Log)
		}
		cards = append(cards, c)
	}
	if len(cards) == 0 {
		return nil, nil, fmt.Errorf("none of NVML's %d GPUs is in Slurm's GRES for %s: "+
			"check gres.conf with `slurmd -G`", len(devices), parts.Name)
	}
	if cause := cards[0].NoProcesses; cause != nil {
		parts.Log.Error(cause)
	}
	return cards, unopened, nil
}

var errUnopened = errors.New("the driver would not open the job's GPU when the agent started")

// whyUnknown tells a job why the node has no card for its share.
func (n *Node) whyUnknown(holding slurm.Holding) error {
	if slices.Contains(n.unopened, holding.Index) {
		return fmt.Errorf("%w. Ask your admin to check the GPUs of %s and restart cotenantd", errUnopened, n.Name)
	}
	return fmt.Errorf("the agent does not know the %s of Slurm's GPU %d. "+
		"Ask your admin to restart cotenantd after a change to gres.conf", holding.GRES, holding.Index)
}

// drainForUnopened keeps the queue from failing, job after job, on a GPU whose shares are all refused.
// A job that was running before is no reason to drain: it keeps its grant.
func (n *Node) drainForUnopened(ctx context.Context, id uint32) {
	if _, granted := jobdir.For(n.roster.RunDir, id).ReadGrant(); granted || !n.roster.Settings().DrainOnLostGPU {
		return
	}
	if err := n.controller.Drain(ctx, n.Name, "cotenant: a GPU cannot be opened; check it and restart cotenantd"); err != nil {
		n.Log.WithError(err).Error("the node was not drained")
	}
}

func warnOfHazards(c *roster.Card, log logrus.FieldLogger) {
	if c.MayBeDoubleBooked {
		log.Warnf("Slurm before 23.11.5 can give out %s whole and as shares at once: give it a Type= in gres.conf", c.GRES.File)
	}
	if c.Exclusive() {
		log.Warnf("%s admits one context at a time, so a second user's or a time-sliced job will fail: run `nvidia-smi -i %s -c DEFAULT`",
			c.GRES.File, c.UUID)
	}
}

// modeOf is the mode that a card's jobs have set, or "" if it is idle and not in MIG mode.
func (n *Node) modeOf(c *roster.Card) share.Mode {
	if c.InMIGMode() {
		return share.MIG
	}
	var mode share.Mode
	for _, j := range n.roster.JobsOn(c) {
		mode = moderule.GPUMode(mode, j.AllocationOn(c).Mode)
	}
	return mode
}

// awaitedGPUs lists the cards on which a whole-GPU job may get a grant, so that its prolog must wait
// for us. Releases of Slurm differ in which of a GPU's two numbers they give a prolog.
func (n *Node) awaitedGPUs() []int {
	numbers := []int{}
	for _, c := range n.roster.Cards {
		cfg := n.roster.SettingsFor(c)
		metered := cfg.Interposer.Enabled && cfg.Interposer.WholeGPUs
		if !cfg.ObserveOnly && (c.InMIGMode() || c.MayBeDoubleBooked || metered) {
			numbers = append(numbers, c.Position, c.Minor)
		}
	}
	return numbers
}
