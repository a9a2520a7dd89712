// Package publish keeps the node's offer up to date in Slurm, where the submit filter, the
// co-scheduler and other nodes read it.
package publish

import (
	"cmp"
	"context"
	"errors"
	"sync/atomic"
	"time"

	"cotenant/agent/internal/loop"
	"cotenant/agent/internal/roster"
	"cotenant/agent/share"
	"cotenant/agent/slurm"
)

const (
	// leastInterval bounds how often a busy node calls slurmctld about its offer.
	leastInterval   = 5 * time.Second
	refreshInterval = 30 * time.Minute
	// listJobsFor is how long after the last steered job the offer goes on listing jobs. Without a
	// co-scheduler it never does, and jobs cost slurmctld no more calls.
	listJobsFor = time.Hour
)

// Controller is what publishing asks of Slurm.
type Controller interface {
	Publish(ctx context.Context, node string, offer share.Offer) error
}

// Publisher publishes one node's offer.
type Publisher struct {
	node        *roster.Roster
	slurm       Controller
	stale       loop.Signal
	lastSteered atomic.Pointer[time.Time]
}

// New publishes nothing before Run.
func New(node *roster.Roster, controller Controller) *Publisher {
	return &Publisher{node: node, slurm: controller, stale: loop.NewSignal()}
}

// Changed says that the offer may be out of date. It never blocks.
func (p *Publisher) Changed() { p.stale.Raise() }

// Admitted lets the co-scheduler, if there is one, learn on which card a new job is.
func (p *Publisher) Admitted(marks slurm.Marks) {
	if marks.Steering != nil || !marks.HeldUntil.IsZero() {
		p.lastSteered.Store(new(time.Now()))
	}
	if p.listsJobs() {
		p.Changed()
	}
}

func (p *Publisher) listsJobs() bool {
	last := p.lastSteered.Load()
	return last != nil && time.Since(*last) < listJobsFor
}

// Run publishes until ctx ends.
func (p *Publisher) Run(ctx context.Context) {
	for ctx.Err() == nil {
		if p.node.Settings().Publish {
			p.publish(ctx)
		}
		loop.Pause(ctx, leastInterval)
		p.stale.Wait(ctx, refreshInterval)
	}
}

func (p *Publisher) publish(ctx context.Context) {
	offer := share.Offer{Version: 1}
	for _, c := range p.node.Cards {
		offer.GPUs = append(offer.GPUs, p.describe(c))
	}
	for _, j := range p.node.Jobs() {
		if spell := j.Idle.Load(); spell != nil {
			offer.Idle = append(offer.Idle, *spell)
		}
	}
	err := p.slurm.Publish(ctx, p.node.Name, offer)
	if err == nil || ctx.Err() != nil {
		return
	}
	p.node.Log.WithError(err).Warn("the node's GPUs are not published, so `cotenant filter-table` and other nodes cannot see them")
	if !errors.Is(err, slurm.ErrExtraTaken) {
		p.Changed()
	}
}

func (p *Publisher) describe(c *roster.Card) share.GPUOffer {
	cfg := p.node.SettingsFor(c)
	offer := share.GPUOffer{
		Type: c.GRES.Type, Mode: cfg.Mode, Shards: c.Shards(), MPS: c.GRES.Counts["mps"],
		Watts: c.LimitWatts, Cores: c.GRES.Cores, Memory: p.node.MemoryOf(c),
	}
	if cfg.ObserveOnly {
		offer.Mode = share.Observed
	}
	if layout := c.Layout.Load(); layout != nil {
		served := 0
		for i, shards := range layout.ShardCounts(layout.Sizes, c.Shards()) {
			if shards <= served {
				continue // Every count that this size holds gets a smaller one.
			}
			bytes := roster.UsableBytes(layout.Sizes[i].MemoryBytes, offer.ContextReserve)
			offer.MIGSizes = append(offer.MIGSizes, share.MIGSize{Shards: shards, Bytes: bytes})
			served = shards
		}
		offer.MIGFits = layout.ShardCounts(p.node.RoomOn(c), c.Shards())
	}
	if !p.listsJobs() {
		return offer
	}
	for _, j := range p.node.JobsOn(c) {
		a := j.AllocationOn(c)
		counted := float64(cmp.Or(j.Padded, a.Count)) / float64(a.CountPerGPU)
		placed := share.Placed{JobID: j.JobID, Share: counted, Mode: a.Mode, Limit: a.ComputeLimit}
		if offer.Cores != "" && c == j.Card() {
			placed.CPUs = j.SlurmCPUs
		}
		offer.Jobs = append(offer.Jobs, placed)
	}
	return offer
}
