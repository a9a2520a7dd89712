// Package profile learns what recurring jobs use from their ended runs, and sizes their next
// request. It is pure. Unknown use is never treated as light, and one user's runs never shape
// another's profile.
package profile

import (
	"cmp"
	"slices"
	"strings"
	"time"

	"cotenant/agent/pack/forecast"
	"cotenant/agent/pack/speed"
	"cotenant/agent/share"
)

const (
	keptRuns = 16 // the latest runs of a profile; of older ones it keeps the peaks
	// enoughRuns is how many runs it takes to judge a new job by its owner's others, or to call it steady.
	enoughRuns = 3
	// enoughSiblings is how many of an array's tasks must have completed to speak for the others.
	enoughSiblings = 2
	// burstyGaps is the part of a job's time in long gaps from which it is bursty.
	burstyGaps = 0.4
)

// Profile is what to expect of a job's next run. Nil is unknown.
type Profile struct {
	Level Level `json:"level"`
	Runs  int   `json:"runs"`

	Use     *speed.Use `json:"use"`
	Bursty  bool       `json:"bursty"`
	Memory  *float64   `json:"memory_peak_bytes"`
	Cores   *float64   `json:"cpu_cores"`
	Seconds *float64   `json:"seconds"`
	// Steady says that the latest runs that completed had much the same memory peak.
	Steady bool `json:"steady"`
	// Needed is the memory to give after a run that ran out, and Wanted after the others. Both have margins, and 0 is unknown.
	Needed float64 `json:"memory_needed_bytes,omitempty"`
	Wanted float64 `json:"memory_wanted_bytes,omitempty"`
	// Compute is the part of a GPU that it should be sure of; 0 if unknown.
	Compute   float64 `json:"compute,omitempty"`
	Completed int     `json:"completed_runs,omitempty"`
	Outgrew   bool    `json:"outgrew,omitempty"` // a run's share was too small
}

// AdvisesMode tells whether the profile is close enough to the job to choose its mode by.
func (p Profile) AdvisesMode() bool { return p.Use != nil && p.Level != ByUser }

// Load is the job as the speed model sees it. A job that was never measured fills the GPU.
func (p Profile) Load(model speed.Model) speed.Load {
	if p.Use == nil {
		return model.Load(speed.Unknown())
	}
	return model.Load(*p.Use)
}

// Remaining is how long a job that has run for a time is expected still to need; 0 if unknown. A
// job that is overdue is expected to go on in proportion to its age.
func (p Profile) Remaining(elapsed float64) float64 {
	const pace, overdue = 0.7, 0.15 // jobs on shares run at about 0.7 of their speed alone
	if p.Seconds == nil {
		return 0
	}
	return max(*p.Seconds-pace*elapsed, overdue*elapsed)
}

// Book holds the latest runs under each key. The zero value is empty and ready.
type Book struct {
	// PowerLimits gives watts by Slurm's GPU type. Without one, a run's energy is not used.
	PowerLimits map[string]float64

	runs map[Key][]observation // oldest first
}

// IdentityOf is the identity of a job that Slurm has accepted.
func IdentityOf(job share.Job) Identity {
	id := Identity{UID: job.UID, Name: job.Name, Command: job.Command, Work: job.Work}
	if array, _, ok := strings.Cut(job.DisplayID, "_"); ok {
		id.Array = array
	}
	return id
}

// Add learns from runs, in any order. It skips those that have not ended, never started or are known already.
func (b *Book) Add(runs ...share.Run) {
	if b.runs == nil {
		b.runs = map[Key][]observation{}
	}
	for _, run := range runs {
		if run.End == nil || len(run.Allocations) == 0 || run.HasNote(share.NoteRefused) {
			continue
		}
		o := observe(run, b.PowerLimits[run.Allocations[0].GPUType])
		for _, key := range IdentityOf(run.Job).FiledUnder() {
			if slices.ContainsFunc(b.runs[key], o.same) {
				continue
			}
			kept := append(b.runs[key], o)
			slices.SortStableFunc(kept, func(x, y observation) int { return x.end.Compare(y.end) })
			b.runs[key] = worthKeeping(kept)
		}
	}
}

func (o observation) same(other observation) bool {
	return o.run.JobID == other.run.JobID && o.run.Restart == other.run.Restart && o.run.Start.Equal(other.run.Start) && o.node == other.node
}

// Forget drops the runs that ended before a time, which bounds the book's size.
func (b *Book) Forget(before time.Time) { b.Expire(before) }

// Expire is Forget, and tells whether there were any.
func (b *Book) Expire(before time.Time) (changed bool) {
	for key, runs := range b.runs {
		first := slices.IndexFunc(runs, func(o observation) bool { return !o.end.Before(before) })
		changed = changed || first != 0
		if first < 0 {
			delete(b.runs, key)
		} else {
			b.runs[key] = runs[first:]
		}
	}
	return changed
}

// Lookup gives the closest profile that there is. Its Level is None if there is none.
func (b *Book) Lookup(id Identity) Profile {
	for _, key := range id.Keys() {
		if profile, ok := b.profile(key); ok {
			return profile
		}
	}
	return Profile{Level: None}
}

// All gives every profile that Lookup could return, for the submit filter's table.
func (b *Book) All() map[Key]Profile {
	all := map[Key]Profile{}
	for key := range b.runs {
		if profile, ok := b.profile(key); ok {
			all[key] = profile
		}
	}
	return all
}

func (b *Book) profile(key Key) (Profile, bool) {
	runs, level := b.runs[key], key.Level()
	if len(runs) == 0 || level == ByUser && len(runs) < enoughRuns || level == ByVariants && !variantsAgree(runs) {
		return Profile{}, false
	}
	// A user's jobs are different programs, so the heaviest speaks for them.
	expect := expected
	if level == ByUser {
		expect = highest
	}
	p := Profile{
		Level: level, Runs: len(runs),
		Memory: highest(runs, func(o observation) *float64 { return o.memory }),
		Cores:  expect(runs, func(o observation) *float64 { return o.cores }),
	}
	if level != ByUser {
		p.Seconds = secondsAlone(runs)
	}
	busy := whenAlone(runs, func(o observation) *float64 { return o.busy })
	if level == ByUser {
		busy = highest(runs, func(o observation) *float64 { return o.busy })
	}
	if busy != nil {
		p.Use = &speed.Use{Busy: *busy, Power: expect(runs, func(o observation) *float64 { return o.power })}
		p.Use.Burst = expect(runs, func(o observation) *float64 { return o.burst })
	}
	if gaps := expected(runs, func(o observation) *float64 { return o.longGaps }); gaps != nil && level != ByUser {
		p.Bursty = *gaps >= burstyGaps
	}
	if level.IsSameJob() {
		p.weighNeeds(runs)
	}
	return p, true
}

// whenAlone prefers the runs that show the job as it is alone. Stretching only ever adds to the
// busy share, so of stretched runs the least busy is the closest, and still not too low.
func whenAlone(runs []observation, field func(observation) *float64) *float64 {
	runs = slices.DeleteFunc(slices.Clone(runs), func(o observation) bool { return field(o) == nil })
	if len(runs) == 0 {
		return nil
	}
	least := slices.MinFunc(runs, func(a, b observation) int { return cmp.Compare(*field(a), *field(b)) })
	plain := slices.DeleteFunc(runs, func(o observation) bool { return o.stretched })
	return cmp.Or(expected(plain, field), field(least))
}

// secondsAlone is the median of the latest runs, so that one that crashed says little. It leaves out
// runs that were refused memory or stretched, if there are others.
func secondsAlone(runs []observation) *float64 {
	const latest = 5
	if plain := slices.DeleteFunc(slices.Clone(runs), func(o observation) bool { return o.stretched || o.short }); len(plain) > 0 {
		runs = plain
	}
	var seconds []float64
	for _, o := range runs[max(len(runs)-latest, 0):] {
		seconds = append(seconds, o.seconds)
	}
	slices.Sort(seconds)
	return new((seconds[len(seconds)/2] + seconds[(len(seconds)-1)/2]) / 2)
}

func expected(runs []observation, field func(observation) *float64) *float64 {
	var f forecast.Forecaster
	for _, o := range runs {
		if value := field(o); value != nil {
			f.Add(*value)
		}
	}
	if next, known := f.Next(); known {
		return &next
	}
	return nil
}

func highest(runs []observation, field func(observation) *float64) *float64 {
	var most *float64
	for _, o := range runs {
		if value := field(o); value != nil && (most == nil || *value > *most) {
			most = new(*value)
		}
	}
	return most
}
