package replay

import (
	"math"
	"math/rand/v2"

	"cotenant/agent/pack/profile"
	"cotenant/agent/pack/speed"
	"cotenant/agent/share"
)

// Job is one job of a trace, as it truly is.
type Job struct {
	Identity profile.Identity
	Submit   float64 // seconds from the trace's start
	Seconds  float64 // alone
	GPUs     int     // more than one are always whole
	Share    float64 // the part of a GPU that its owner asked for; 0 for whole GPUs
	// Use and Memory are the job's alone on a GPU. A job without both is never resized.
	Use    *speed.Use
	Memory uint64

	growsAt   float64 // it holds half of its memory until it has done this many seconds of work
	spellSeed uint64  // draws its active and idle spells; 0 if it is always active

	workload int             // its index in the measurements, or that of a workload like it
	onSlice  map[int]float64 // its measured speed by a MIG instance's compute slices
}

// CanShare tells whether enough is known of the job to give it a share.
func (j *Job) CanShare() bool { return j.GPUs == 1 && j.Use != nil && j.Memory > 0 }

// Site is a cluster of like GPUs.
type Site struct {
	Nodes       int
	GPUsPerNode int
	Shards      int
	Memory      uint64  // the memory of one GPU
	PowerLimit  float64 // watts; 0 if unknown
	// Modes is set by each policy, for stock Slurm and cotenant alike.
	Modes []share.Mode

	lostGaps float64 // replaces the constant of that name, unless it is 0
}

// GPUs counts those of all nodes.
func (s Site) GPUs() int { return s.Nodes * s.GPUsPerNode }

// Trace is a workload, with the runs that the policy may learn from beforehand.
type Trace struct {
	Jobs    []Job // in order of submission
	History []Job // each ran once on a whole GPU

	backlog []Job // from which guests are taken
	// known, unless it is nil, has what the policy knows of each job, and saves learning that again.
	known []profile.Profile
}

// The mean lengths of spells, in seconds, are assumed.
const meanActive, meanIdle = 150, 600

// spells follows a job through its active and idle times. They are measured in its own work, and so
// are the same under every policy.
type spells struct {
	random rand.PCG
	idle   bool
	end    float64
}

func newSpells(seed uint64) spells {
	if seed == 0 {
		return spells{end: math.Inf(1)}
	}
	return spells{random: *rand.NewPCG(seed, 0), idle: true}
}

// reach goes on to the spell in which a point of the job's work lies.
func (s *spells) reach(done float64) {
	for s.end <= done {
		s.idle = !s.idle
		mean := float64(meanActive)
		if s.idle {
			mean = meanIdle
		}
		s.end -= mean * math.Log((float64(s.random.Uint64()>>11)+0.5)/(1<<53))
	}
}

// work is the time for which the job, alone, has a kernel running, on all its GPUs.
func (j *Job) work() float64 { return float64(j.GPUs) * j.Use.Busy * j.activeSeconds(j.Seconds) }

// activeSeconds is how much of the job's first seconds of work lies outside its idle spells.
func (j *Job) activeSeconds(seconds float64) (active float64) {
	s := newSpells(j.spellSeed)
	for done := 0.0; done < seconds; done = s.end {
		if s.reach(done); !s.idle {
			active += min(s.end, seconds) - done
		}
	}
	return active
}
