// Package publish tells Slurm what only the node knows: its offer, which anyone can read, and each
// running job's figures, which only those can who may see the job. Each has a budget of calls.
package publish

import (
	"cmp"
	"context"
	"errors"
	"reflect"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"

	"cotenant/agent/internal/loop"
	"cotenant/agent/internal/roster"
	"cotenant/agent/share"
	"cotenant/agent/slurm"
)

const (
	// leastInterval bounds how often a busy node calls slurmctld about its offer, after a burst.
	leastInterval, offerBurst = 5 * time.Second, 6
	// settleTime lets jobs that start together share a call, and spares one for a job that ends at once.
	settleTime      = 250 * time.Millisecond
	refreshInterval = 30 * time.Minute
	// listJobsFor is how long after the last steered job the offer goes on listing jobs.
	listJobsFor = time.Hour
)

// Controller is what publishing asks of Slurm.
type Controller interface {
	Publish(ctx context.Context, node string, offer share.Offer) error
	Version(ctx context.Context) (slurm.Version, error)
}

// Publisher publishes one node's offer.
type Publisher struct {
	node        *roster.Roster
	slurm       Controller
	stale       loop.Signal
	lastSteered atomic.Pointer[time.Time]
	driver      string
	// countsShares is set where Slurm does not show how much of each GPU is taken.
	countsShares atomic.Bool
	forced       atomic.Bool // The next offer goes out even if it is the same as the last.
	last         share.Offer
}

// New publishes nothing before Run.
func New(node *roster.Roster, controller Controller, driver string) *Publisher {
	return &Publisher{node: node, slurm: controller, driver: driver, stale: loop.NewSignal()}
}

// Changed says that the offer may be out of date. It never blocks.
func (p *Publisher) Changed() {
	p.forced.Store(true)
	p.stale.Raise()
}

// Admitted lets others learn on which card a new job is.
func (p *Publisher) Admitted(marks slurm.Marks) {
	if marks.Steering != nil || !marks.HeldUntil.IsZero() {
		p.lastSteered.Store(new(time.Now()))
	}
	if p.listsJobs() || p.countsShares.Load() {
		p.stale.Raise()
	}
}

// Released publishes the shards of a job that has ended, and the room that was kept for one that never had its instance.
func (p *Publisher) Released(j *roster.Job) {
	if j.HoldsShare() && p.countsShares.Load() || j.Mode() == share.MIG && !j.Recorded {
		p.stale.Raise()
	}
}

func (p *Publisher) listsJobs() bool {
	last := p.lastSteered.Load()
	return last != nil && time.Since(*last) < listJobsFor
}

// Run publishes until ctx ends.
func (p *Publisher) Run(ctx context.Context) {
	version, err := p.slurm.Version(ctx)
	p.countsShares.Store(err != nil || !version.ShowsSharesByGPU())
	budget := rate.NewLimiter(rate.Every(leastInterval), offerBurst)
	for sent := (time.Time{}); ctx.Err() == nil; loop.Pause(ctx, settleTime) {
		due := p.forced.Swap(false) || time.Since(sent) >= refreshInterval
		if p.node.Settings().Publish && (due || !reflect.DeepEqual(p.offer(), p.last)) && budget.Wait(ctx) == nil {
			p.publish(ctx)
			sent = time.Now()
		}
		p.stale.Wait(ctx, refreshInterval)
	}
}

func (p *Publisher) offer() share.Offer {
	offer := share.Offer{Version: 1, Driver: p.driver}
	for _, c := range p.node.Cards {
		offer.GPUs = append(offer.GPUs, p.describe(c))
		if c.TakesGuests() {
			offer.GuestRoom = p.node.Settings().Guests.Room()
		}
	}
	for _, j := range p.node.Jobs() {
		if spell := j.Idle.Load(); spell != nil {
			offer.Idle = append(offer.Idle, *spell)
		}
	}
	return offer
}

func (p *Publisher) publish(ctx context.Context) {
	p.last = p.offer()
	err := p.slurm.Publish(ctx, p.node.Name, p.last)
	if err == nil || ctx.Err() != nil {
		return
	}
	p.node.Log.WithError(err).Warn("the node's GPUs are not published, so `cotenant filter-table` and other nodes cannot see them")
	if !errors.Is(err, slurm.ErrExtraTaken) {
		loop.Pause(ctx, leastInterval)
		p.Changed()
	}
}

func (p *Publisher) describe(c *roster.Card) share.GPUOffer {
	cfg := p.node.SettingsFor(c)
	offer := share.GPUOffer{
		Type: c.GRES.Type, Mode: cfg.Mode, Shards: c.Shards(), MPS: c.GRES.Counts["mps"],
		Watts: c.LimitWatts, Cores: c.GRES.Cores, Memory: p.node.MemoryOf(c),
		UUID: c.UUID, Name: c.Name, Device: c.GRES.File, Bytes: c.MemoryBytes,
	}
	if p.countsShares.Load() {
		offer.Taken = new(p.taken(c))
	}
	offer.Guest = c.GuestOffer.Load()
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
		room := p.node.RoomOn(c)
		offer.MIGFits = layout.ShardCounts(room, c.Shards())
		for _, size := range room {
			offer.MIGRoom = append(offer.MIGRoom, size.Profile)
		}
		for _, instance := range layout.Instances {
			public := roster.DescribeInstance(instance)
			public.JobID = nil
			offer.MIGInstances = append(offer.MIGInstances, public)
		}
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

// taken counts as Slurm does, so a job that was refused is in it until it ends.
func (p *Publisher) taken(c *roster.Card) (count int) {
	for _, j := range p.node.Jobs() {
		if j.Card() == c && j.HoldsShare() && !j.IsGuest() {
			count += cmp.Or(j.Padded, j.Allocation().Count)
		}
	}
	return count
}
