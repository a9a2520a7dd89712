// Package roster lists one node's cards and jobs. It is what the node's parts have in common, so that
// none of them needs the node or another part.
//
// Apart from Roster.Lock, its locks guard a few fields each, and are never held across a call outwards.
package roster

import (
	"slices"
	"sync"
	"sync/atomic"

	"github.com/sirupsen/logrus"

	"cotenant/agent/config"
	"cotenant/agent/internal/loop"
	"cotenant/agent/share"
)

// Roster is one node's cards and jobs. Its fields do not change once the node runs.
type Roster struct {
	Name       string // Slurm's name for the node
	RunDir     string
	CgroupRoot string  // where the cgroups that the node changes are mounted
	Cards      []*Card // in Slurm's order
	Log        logrus.FieldLogger
	// Tasks runs every goroutine that the agent must wait for before it closes the database.
	Tasks loop.Group

	settings atomic.Pointer[config.Config]

	mu     sync.Mutex
	jobs   []*Job                   // oldest first; replaced, never changed, so that readers can keep it
	locked map[uint32]chan struct{} // Each channel is closed when its job is unlocked.
}

// New returns a roster with no jobs.
func New(name, cgroupRoot string, cards []*Card, cfg config.Config, log logrus.FieldLogger) *Roster {
	r := &Roster{Name: name, RunDir: cfg.RunDir, CgroupRoot: cgroupRoot, Cards: cards, Log: log, locked: map[uint32]chan struct{}{}}
	r.Reload(cfg)
	return r
}

// Settings are the node's as they are now. The caller must not change them.
func (r *Roster) Settings() *config.Config { return r.settings.Load() }

// Reload replaces the settings.
func (r *Roster) Reload(cfg config.Config) { r.settings.Store(&cfg) }

// SettingsFor gives the present settings for one card.
func (r *Roster) SettingsFor(c *Card) config.Config {
	return r.Settings().ForCapability(c.ComputeMajor).ForGPU(c.UUID, c.GRES.File, c.GRES.Type)
}

// MemoryOf says how a card's memory is divided among the jobs that start now.
func (r *Roster) MemoryOf(c *Card) share.Memory {
	return c.Memory(uint64(r.SettingsFor(c).Memory.ContextReserve))
}

// FindCard returns the first card that matches, or nil.
func (r *Roster) FindCard(matches func(*Card) bool) *Card {
	if at := slices.IndexFunc(r.Cards, matches); at >= 0 {
		return r.Cards[at]
	}
	return nil
}

// Jobs lists the jobs, oldest first. The caller must not change the list.
func (r *Roster) Jobs() []*Job {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.jobs
}

// Job returns the job with this id, or nil.
func (r *Roster) Job(id uint32) *Job {
	for _, j := range r.Jobs() {
		if j.JobID == id {
			return j
		}
	}
	return nil
}

// JobsOn lists the jobs that hold a card or a share of it, and were not refused, oldest first.
func (r *Roster) JobsOn(c *Card) []*Job {
	var jobs []*Job
	for _, j := range r.Jobs() {
		if j.Refusal == "" && slices.Contains(j.Cards, c) && !j.IsGuest() {
			jobs = append(jobs, j)
		}
	}
	return jobs
}

// Add makes a job known to every part of the node.
func (r *Roster) Add(j *Job) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.jobs = append(slices.Clip(r.jobs), j)
}

// Remove forgets a job.
func (r *Roster) Remove(j *Job) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.jobs = slices.DeleteFunc(slices.Clone(r.jobs), func(other *Job) bool { return other == j })
}

// Lock takes a job's lock, which lets one operation at a time work on that job while others go ahead.
// It comes before every other lock, and may be held across calls to Slurm and the driver.
func (r *Roster) Lock(id uint32) (unlock func()) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for r.locked[id] != nil {
		unlocked := r.locked[id]
		r.mu.Unlock()
		<-unlocked
		r.mu.Lock()
	}
	return r.take(id)
}

// TryLock is Lock for a caller that would rather leave a job alone than wait for it.
func (r *Roster) TryLock(id uint32) (unlock func(), free bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.locked[id] != nil {
		return nil, false
	}
	return r.take(id), true
}

// take locks a job that is free. The caller holds r.mu.
func (r *Roster) take(id uint32) (unlock func()) {
	unlocked := make(chan struct{})
	r.locked[id] = unlocked
	return func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		delete(r.locked, id)
		close(unlocked)
	}
}
