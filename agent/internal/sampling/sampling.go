// Package sampling reads the cards, the host and the meter pages at each interval, divides the use
// among the jobs and adds it to their records. It waits for no watcher and no database, and only for
// a moment for a card whose driver is slow. It also tells each job's interposer how much memory the
// driver holds for the job.
package sampling

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"cotenant/agent/internal/loop"
	"cotenant/agent/internal/roster"
	"cotenant/agent/internal/watch"
	"cotenant/agent/meter"
	"cotenant/agent/monitor"
	"cotenant/agent/proc"
)

// Controller is what sampling asks of Slurm.
type Controller interface {
	Drain(ctx context.Context, node, reason string) error
}

// Sampler samples one node.
type Sampler struct {
	node    *roster.Roster
	slurm   Controller
	deliver func(context.Context, []*watch.Observation)

	cards map[*roster.Card]*cardMeter // Only Run's goroutine uses these.
	jobs  sync.Map                    // from *roster.Job to *jobMeter

	requests atomic.Pointer[meter.Bell] // rings when a process asks to be measured; nil unless Run runs
}

// New samples nothing before Run. deliver is given each round that saw a job, and must not block.
func New(node *roster.Roster, controller Controller, deliver func(context.Context, []*watch.Observation)) *Sampler {
	s := &Sampler{node: node, slurm: controller, deliver: deliver, cards: map[*roster.Card]*cardMeter{}}
	for _, c := range node.Cards {
		s.cards[c] = &cardMeter{card: c}
	}
	return s
}

// Follow sets the point from which a job's first sample counts. It is sampled while its stage is Running.
func (s *Sampler) Follow(j *roster.Job) {
	m := newJobMeter(j)
	s.jobs.Store(j, m)
	s.listenTo(m.gauge)
}

// CatchUp takes in what the interposer has counted from the last sample until the given time, so
// that the end of a job, or all of a short one, is not lost.
func (s *Sampler) CatchUp(j *roster.Job, until time.Time) {
	if m := s.meterOf(j); m != nil && len(j.Cards) == 1 {
		m.catchUp(until)
	}
}

// Forget drops what is remembered of a job.
func (s *Sampler) Forget(j *roster.Job) { s.jobs.Delete(j) }

func (s *Sampler) meterOf(j *roster.Job) *jobMeter {
	stored, _ := s.jobs.Load(j)
	m, _ := stored.(*jobMeter)
	return m
}

// Run samples until ctx ends.
func (s *Sampler) Run(ctx context.Context) {
	var stats proc.Reader
	defer stats.Close()
	defer s.hearRequests()()
	for ctx.Err() == nil {
		began := time.Now()
		if round := s.takeRound(ctx, &monitor.Census{Stats: &stats}); len(round) > 0 {
			s.deliver(ctx, round)
		}
		stats.EndRound()
		loop.Pause(ctx, s.node.Settings().SampleInterval-time.Since(began))
	}
}

func (s *Sampler) takeRound(ctx context.Context, census *monitor.Census) []*watch.Observation {
	for _, c := range s.node.Cards {
		s.read(ctx, s.cards[c])
	}
	var round []*watch.Observation
	now, interval := time.Now(), s.node.Settings().SampleInterval
	for _, j := range s.node.Jobs() {
		m := s.meterOf(j)
		if m == nil || j.Stage() != roster.Running || !s.haveReadings(j) {
			continue
		}
		if o := m.observe(census, now, interval); o != nil {
			round = append(round, o)
		}
	}
	for _, o := range round {
		o.Round = round
	}
	for _, c := range s.node.Cards {
		s.cards[c].divide(round)
	}
	for _, o := range round {
		if m := s.meterOf(o.Job); m != nil {
			m.record(o)
			if m.gauge != nil && m.gauge.isDue(o) {
				s.measure(m.gauge)
			}
		}
		o.Job.SetLatest(&o.Sample)
	}
	return round
}

// haveReadings is false for a job that must sit this round out. Its next sample is longer for that.
func (s *Sampler) haveReadings(j *roster.Job) bool {
	for _, c := range j.Cards {
		if !s.cards[c].fresh {
			return false
		}
	}
	return true
}
