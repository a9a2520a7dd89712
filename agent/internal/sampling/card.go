package sampling

import (
	"context"
	"slices"
	"time"

	"cotenant/agent/gpu"
	"cotenant/agent/internal/roster"
	"cotenant/agent/internal/watch"
	"cotenant/agent/monitor"
	"cotenant/agent/share"
)

const (
	// idleReadInterval is how often a card with no job is read, for its idle power and its mode.
	idleReadInterval = 10 * time.Second
	// patience is how long the other cards wait for one card's reading. A slower one serves a later round.
	patience = 250 * time.Millisecond
)

// cardMeter is what sampling remembers of a card.
type cardMeter struct {
	card   *roster.Card
	energy monitor.EnergyMeter

	pending   gpu.PendingRead
	isPending bool
	began     time.Time // when the latest read began
	seconds   float64   // between that and the read before it

	reading gpu.Reading
	fresh   bool // The reading has come in this round.
}

// read brings in a card's reading, if one is due and the driver gives it in time.
func (s *Sampler) read(ctx context.Context, m *cardMeter) {
	m.fresh = false
	wait := time.Duration(0)
	if !m.isPending {
		if !s.isDue(m) {
			return
		}
		now := time.Now()
		m.seconds = min(now.Sub(m.began), 2*idleReadInterval).Seconds()
		m.began = now
		m.pending, m.isPending = m.card.StartRead(), true
		wait = patience
	}
	if !m.pending.Ready(wait) {
		return
	}
	wasHung := m.reading.Hung
	m.reading = m.pending.Reading()
	m.isPending, m.fresh = false, true
	if m.reading.Hung && !wasHung {
		s.node.Log.WithField("gpu", m.card.UUID).Error("a call to NVML hangs: the GPU's use is unknown until it returns")
	}
	if m.reading.Lost && m.card.Lost.CompareAndSwap(false, true) {
		s.node.Tasks.Go(func() { s.withdraw(ctx, m.card) })
	}
}

func (s *Sampler) isDue(m *cardMeter) bool {
	wasBusy := m.reading.Busy != nil && *m.reading.Busy > 0
	holdsCard := func(j *roster.Job) bool { return j.Refusal == "" && slices.Contains(j.Cards, m.card) }
	return wasBusy || time.Since(m.began) >= idleReadInterval || slices.ContainsFunc(s.node.Jobs(), holdsCard)
}

// withdraw keeps new jobs from failing one after another on a card that has gone. Slurm cannot take
// one device out of service, so this drains the node, which leaves running jobs alone.
func (s *Sampler) withdraw(ctx context.Context, c *roster.Card) {
	log := s.node.Log.WithField("gpu", c.UUID)
	log.Errorf("%s has fallen off the bus", c.GRES.File)
	if cfg := s.node.SettingsFor(c); cfg.ObserveOnly || !cfg.DrainOnLostGPU {
		return
	}
	if err := s.slurm.Drain(ctx, s.node.Name, "cotenant: "+c.GRES.File+" has fallen off the bus"); err != nil {
		log.WithError(err).Error("the node was not drained")
		c.Lost.Store(false) // The next reading then tries again.
	}
}

// divide shares out a fresh reading among the card's jobs in a round.
func (m *cardMeter) divide(round []*watch.Observation) {
	if !m.fresh {
		return
	}
	used := make([]float64, len(round))
	for i, o := range round {
		if at := slices.Index(o.Job.Cards, m.card); at >= 0 {
			o.Uses[at], used[i] = m.attribute(o)
		}
	}
	m.discountWaits(round, used)
	for i, watts := range m.energy.Divide(m.reading.Joules, m.reading.Watts, m.seconds, used) {
		if o := round[i]; slices.Contains(o.Job.Cards, m.card) {
			// The card's interval is longer than the job's when the job is new.
			o.Sample.Watts = share.Plus(o.Sample.Watts, watts*m.seconds/o.Sample.Seconds)
		}
	}
	m.card.Load.Store(&roster.Load{
		MemoryUsed: m.reading.MemoryUsed, Busy: m.reading.Busy, Watts: m.reading.Watts, Processes: m.reading.Memory,
		Joules: m.energy.Total, IdleJoules: m.energy.Idle,
	})
}

// discountWaits gives time-sliced jobs NVML's figure while the card runs work that their scheduler does
// not see. Their interposers take the wait behind that work for busy time.
func (m *cardMeter) discountWaits(round []*watch.Observation, used []float64) {
	const noticeable = 0.02
	ran := func(processes map[int]uint64) (part float64) {
		for pid := range processes {
			part += m.reading.ProcessBusy[pid]
		}
		return part
	}
	var scheduled []int
	unseen := ran(m.reading.Memory)
	for i, o := range round {
		if o.Job.Card() == m.card && o.Job.Mode() == share.Timeslice && o.Uses[0].Source == "interposer" && o.Uses[0].Processes != nil {
			scheduled = append(scheduled, i)
			unseen -= ran(o.Uses[0].Processes)
		}
	}
	if unseen < noticeable {
		return
	}
	for _, i := range scheduled {
		if use := &round[i].Uses[0]; ran(use.Processes) < *use.Busy {
			used[i] = ran(use.Processes)
			use.Busy, use.Source = new(used[i]), "nvml"
		}
	}
}

// attribute returns a job's use of the card, and the part of the card by which it is charged for energy.
func (m *cardMeter) attribute(o *watch.Observation) (use monitor.Use, charged float64) {
	a, instance := o.Job.AllocationOn(m.card), o.Job.InstanceOn(m.card)
	device := monitor.Device{Busy: m.reading.Busy, Memory: m.reading.Memory, ProcessBusy: m.reading.ProcessBusy, Source: "nvml"}
	if instance != "" {
		device = monitor.Device{Memory: m.reading.InstanceMemory[instance], Source: "gpm"}
		if busy, known := m.reading.InstanceBusy[instance]; known {
			device.Busy = new(busy)
		}
	}
	if m.card == o.Job.Card() {
		o.Device = device
	}
	claim := o.Claim
	hosts := slices.ContainsFunc(o.Round, func(other *watch.Observation) bool { return other.Job.Card() == m.card && other.Job.IsGuest() })
	claim.Alone = roster.IsWhole(a) && !hosts || instance != ""
	if hosts && len(o.Job.Cards) > 1 {
		claim.Metered, claim.MeteredProcesses = nil, 0 // The interposer's counts are of all the job's cards together.
	}
	use = monitor.Attribute(device, claim)
	switch {
	case use.Busy != nil:
		return use, *use.Busy * reach(a)
	case len(use.Processes) > 0:
		return use, a.Share // The share stands in for a measurement.
	default:
		return use, 0
	}
}

// reach is the part of the card that a job's kernels can occupy while they run.
func reach(a share.Allocation) float64 {
	if a.Cap == share.Fixed {
		return a.ComputeLimit
	}
	return 1
}
