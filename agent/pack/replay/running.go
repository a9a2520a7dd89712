package replay

import (
	"cotenant/agent/mig"
	"cotenant/agent/pack/place"
	"cotenant/agent/pack/profile"
	"cotenant/agent/share"
)

const (
	// startUp is how many seconds a job runs before it first takes its memory.
	startUp = 30
	// requeueing is how many seconds a failed run keeps its place before it is back in the queue.
	requeueing = 10
)

// running is a job from its submission. While it runs, each of its GPUs has a copy.
type running struct {
	*Job
	id       int
	request  place.Job
	known    profile.Profile
	by       share.Sizer // who chose its size; empty if its owner did
	wanted   float64     // GPUs, before any scaling down
	restarts int
	queued   float64 // when it last joined the queue
	waited   float64 // in all
	parts    *int    // how many of its copies still run

	instance mig.Placement // if it is on a GPU in MIG mode
	cores    place.Cores
	start    float64
	spells   spells
	speed    float64
	// done is the work that this run has behind it, and stop the work at which it ends, in seconds alone.
	done, stop float64
	refused    uint64 // the memory that it is refused at stop; 0 if it completes
}

// begin starts a run that can hold so much GPU memory.
func (r *running) begin(now float64, room uint64) {
	r.start, r.waited = now, r.waited+now-r.queued
	r.done, r.stop, r.refused, r.spells = 0, r.Seconds, 0, newSpells(r.spellSeed)
	switch first := r.held(); {
	case first > room:
		r.stop, r.refused = min(startUp, r.Seconds)+requeueing, first
	case r.Memory > room:
		r.stop, r.refused = r.growsAt+requeueing, r.Memory
	}
}

// held is the GPU memory that the job holds now.
func (r *running) held() uint64 {
	if r.done < r.growsAt {
		return r.Memory / 2
	}
	return r.Memory
}

// busy is the part of the time that the job would now keep a GPU of its own busy.
func (r *running) busy() float64 {
	switch {
	case r.spells.idle:
		return 0
	case r.Use == nil:
		return 1
	default:
		return r.Use.Busy
	}
}

// nextChange is the work at which the job next matters to its GPU. Alone there, only its end does.
func (r *running) nextChange(inCompany bool) float64 {
	next := r.stop
	if inCompany {
		next = min(next, r.spells.end)
		if r.done < r.growsAt {
			next = min(next, r.growsAt)
		}
	}
	return next
}

func (r *running) secondsLeft() float64 { return (r.stop - r.done) / r.speed }
