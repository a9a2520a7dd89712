// Package timeslice shares one GPU's time among jobs: a share is a guarantee, a limit is a ceiling,
// and spare time goes by share.
//
// A job is held back only to keep its limit or to protect another, and never for longer than a
// lease beyond the scheduler's last word.
package timeslice

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"time"

	"cotenant/agent/meter"
)

// Options tune a Scheduler. The zero value gives the defaults.
type Options struct {
	MinQuota time.Duration // 20 ms
	MaxQuota time.Duration // 50 ms: the longest turn that a job's bursts can earn it
	// SwitchCost is the time that the GPU loses each time it turns to another context. That time
	// is nobody's use. The guarantees do not depend on it, but the jobs' busy figures do.
	SwitchCost time.Duration
	Policy     Policy // NewFair with these options
	// Warn is told when an idle job will give way only at the next step, and why. It may be nil.
	Warn func(error)
}

const (
	// Tick is the time between steps while a few jobs compete or one has a limit to keep.
	Tick = 10 * time.Millisecond

	quietTick  = 50 * time.Millisecond // well within a lease
	freeTick   = time.Second           // with no order to renew
	quietAfter = time.Second
	leastStep  = time.Millisecond // however often jobs ring
	leastShare = 0.001
)

// TickFor is the time between steps with so many active jobs. In a crowd, one round of the GPU's
// own time slicing outlasts a Tick, so finer steps would only cost CPU.
func TickFor(active int) time.Duration { return min(Tick*time.Duration(1+active/5), 2*Tick) }

func (o Options) withDefaults() Options {
	o.MaxQuota = cmp.Or(max(o.MaxQuota, 0), 50*time.Millisecond)
	o.MinQuota = min(cmp.Or(max(o.MinQuota, 0), 20*time.Millisecond), o.MaxQuota)
	return o
}

// Scheduler runs a policy over the pages of one GPU's jobs. It is safe for concurrent use.
type Scheduler struct {
	policy Policy
	warn   func(error)
	wake   chan struct{}

	mu       sync.Mutex
	members  []*member
	bell     *meter.Bell // while Run runs
	lastStep time.Time
	tick     time.Duration // as the last step wanted
}

type member struct {
	terms    Job
	page     *meter.Page
	seen     meter.Activity
	activeAt time.Time
	watch    int

	recentPending, recentBehind float64
}

// New makes a scheduler, which does nothing until Run.
func New(options Options) *Scheduler {
	s := &Scheduler{policy: options.Policy, warn: options.Warn, wake: make(chan struct{}, 1), lastStep: time.Now()}
	if s.policy == nil {
		s.policy = NewFair(options)
	}
	if s.warn == nil {
		s.warn = func(error) {}
	}
	return s
}

// Add puts a job under the scheduler, in place of any with the same id.
// Share and limit are fractions of the GPU. A limit of 0 or 1 is none.
func (s *Scheduler) Add(id string, page *meter.Page, share, limit float64) {
	if !(limit > 0) {
		limit = 1
	}
	if !(share > leastShare) {
		share = leastShare
	}
	m := &member{terms: Job{ID: id, Share: min(share, 1), Limit: min(limit, 1)}, page: page, activeAt: time.Now()}
	m.seen, _ = page.Activity() // a damaged page counts as idle, and Page.Read reports it

	s.mu.Lock()
	defer s.mu.Unlock()
	s.remove(id)
	if len(s.members) == 0 {
		s.lastStep = time.Now()
	}
	s.members = append(s.members, m)
	s.watch(m)
	s.nudge()
}

// SetCollective marks a job whose processes work in step with others on other GPUs. It is kept to
// its share and its limit by short pauses, and never held.
func (s *Scheduler) SetCollective(id string, collective bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if i := s.index(id); i >= 0 {
		s.members[i].terms.Collective = collective
		s.nudge()
	}
}

// Remove frees a job. Its page is not touched after Remove returns.
func (s *Scheduler) Remove(id string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.remove(id)
	s.nudge()
}

func (s *Scheduler) index(id string) int {
	return slices.IndexFunc(s.members, func(m *member) bool { return m.terms.ID == id })
}

func (s *Scheduler) remove(id string) {
	if i := s.index(id); i >= 0 {
		s.bell.Forget(s.members[i].watch)
		s.members[i].free()
		s.members = slices.Delete(s.members, i, i+1)
	}
}

func (s *Scheduler) watch(m *member) {
	var err error
	if m.watch, err = s.bell.Watch(m.page); err != nil {
		s.warn(err)
	}
}

func (s *Scheduler) nudge() {
	select {
	case s.wake <- struct{}{}:
	default:
	}
}

// Run schedules until ctx ends, and then frees every job.
func (s *Scheduler) Run(ctx context.Context) {
	s.start()
	defer s.stop()
	timer := time.NewTimer(0)
	defer timer.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-timer.C:
		case <-s.wake:
		}
		// Steps fall on a common grid, so that the schedulers of a node wake together.
		s.mu.Lock()
		tick := s.step()
		s.mu.Unlock()
		if tick > 0 {
			timer.Reset(tick - time.Duration(time.Now().UnixNano())%tick)
		}
	}
}

func (s *Scheduler) start() {
	s.mu.Lock()
	defer s.mu.Unlock()
	var err error
	if s.bell, err = meter.NewBell(leastStep, s.stepEarly); err != nil {
		s.warn(err)
	}
	for _, m := range s.members {
		s.watch(m)
	}
}

func (s *Scheduler) stop() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.bell.Close()
	s.bell = nil
	for _, m := range s.members {
		m.free()
	}
}

// stepEarly runs in the bell's goroutine, since waking another costs as much as a step.
func (s *Scheduler) stepEarly() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if before := s.tick; s.bell != nil && s.step() < before {
		s.nudge()
	}
}

// step returns how soon the next one is needed, or 0 if not before a job comes. The caller holds s.mu.
func (s *Scheduler) step() time.Duration {
	now := time.Now()
	elapsed := now.Sub(s.lastStep)
	s.lastStep = now

	jobs := make([]Job, len(s.members))
	for i, m := range s.members {
		jobs[i] = m.observe(now, elapsed)
	}
	tick, active := freeTick, 0
	for i, verdict := range s.policy.Step(elapsed, jobs) {
		m := s.members[i]
		m.command(jobs[i], verdict)
		if verdict.Quota > 0 || len(jobs) > 1 {
			tick = min(tick, quietTick)
		}
		if now.Sub(m.activeAt) < quietAfter {
			if active++; active > 1 || m.terms.Limit < 1 {
				tick = TickFor(active)
			}
		}
	}
	if len(jobs) == 0 {
		tick = 0
	}
	s.tick = tick
	return tick
}

// observe bounds what the page says by what is possible.
func (m *member) observe(now time.Time, elapsed time.Duration) Job {
	job := m.terms
	activity, err := m.page.Activity()
	if err != nil {
		return job
	}
	job.Pending = min(max(activity.Pending-m.seen.Pending, 0), elapsed)
	job.Contexts = min(max(activity.Contexts-m.seen.Contexts, job.Pending), job.Pending*meter.Slots)
	job.Launches = min(activity.Launches-min(m.seen.Launches, activity.Launches), uint64(elapsed))
	job.Bursts = min(activity.Bursts-min(m.seen.Bursts, activity.Bursts), job.Launches+1)
	job.RanDry = activity.Bursts != m.seen.Bursts
	job.Merged, job.Wanting = activity.Merged, activity.Wanting
	if job.Wanting || job.Launches > 0 {
		m.activeAt = now
	}
	m.seen = activity
	return job
}

func (m *member) command(job Job, verdict Verdict) {
	const keep = 0.95 // about 200 ms of steps
	m.recentPending = m.recentPending*keep + job.Pending.Seconds()
	m.recentBehind = m.recentBehind*keep + verdict.Behind.Seconds()
	waits := meter.Waits{Behind: verdict.Behind, Held: verdict.Held, Lost: verdict.Lost}
	if m.recentPending > 0 {
		waits.BehindShare = m.recentBehind / m.recentPending
	}
	order := meter.Order{Hold: verdict.Hold, Quota: verdict.Quota, Ring: verdict.Favoured, Call: verdict.First, Rest: verdict.Rest}
	_ = m.page.Command(order, waits) // Page.Read reports a damaged page.
}

func (m *member) free() { _ = m.page.Command(meter.Order{}, meter.Waits{}) } // Page.Read reports a damaged page.
