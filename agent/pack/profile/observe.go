package profile

import (
	"math"
	"time"

	"cotenant/agent/advice"
	"cotenant/agent/share"
)

const (
	// longGap is the first histogram bucket (8 ms) whose gaps are worth a neighbour's time slice.
	longGap = 13
)

// observation is what one run says about its job. What it does not cover is nil.
type observation struct {
	run     share.Key
	node    string
	work    string
	end     time.Time
	seconds float64
	// stretched marks a run whose kernels a cap, a slice or overlapping neighbours made longer.
	stretched bool

	busy, power, memory, cores, longGaps, burst *float64
	need                                        advice.Need
	// short marks a run that ran out of memory, and outgrew one whose share was too small in any way.
	short, outgrew bool
	// complete marks a run on one GPU that did all its work, and whose needs are known.
	complete bool
}

func observe(run share.Run, powerLimit float64) observation {
	held, usage := run.Allocations[0], run.Usage
	o := observation{run: run.Key, node: run.Node, work: run.Work, end: *run.End, seconds: run.End.Sub(run.Start).Seconds()}
	o.stretched = held.Share < 1 && held.Mode != share.Timeslice
	active := 1.0 // alone, it would not have spent the time that it waited for neighbours
	if advice.Covers(usage.GPUBusy, o.seconds) {
		if usage.Kernels != nil && o.seconds > 0 {
			active = max(1-usage.Kernels.KnownWait()/o.seconds, usage.GPUBusy.Mean, 0.01)
		}
		o.busy = new(min(usage.GPUBusy.Mean/active, 1))
		// A job's energy is its own only where it had the whole GPU; elsewhere it is a split.
		if usage.EnergyJoules != nil && usage.Seconds > 0 && powerLimit > 0 && held.Share >= 1 {
			o.power = new(*usage.EnergyJoules / usage.Seconds / float64(len(run.Allocations)) / powerLimit)
		}
	}
	o.memory = advice.TrustedPeak(run)
	if advice.Covers(usage.CPUCores, o.seconds) {
		o.cores = new(usage.CPUCores.Mean)
	}
	if usage.Kernels != nil {
		o.longGaps, o.burst = longGapShare(usage.Kernels), meanBurst(usage.Kernels)
	}
	o.need, o.short = advice.NeedOf(run), run.RanOutOfMemory()
	stopped := o.short || run.HasNote(share.NoteResized)
	o.outgrew = stopped || run.Sizing.Restarts > 0
	o.complete = run.Outcome == share.Completed && !stopped && len(run.Allocations) == 1 && o.need.Memory != nil && o.need.Compute != nil
	o.seconds *= active
	return o
}

// longGapShare is the part of a run's time that lay in long gaps between bursts.
func longGapShare(kernels *share.Kernels) *float64 {
	var long, all float64
	for bucket, gaps := range kernels.Gaps {
		all += math.Ldexp(float64(gaps+kernels.Bursts[bucket]), bucket)
		if bucket >= longGap {
			long += math.Ldexp(float64(gaps), bucket)
		}
	}
	if all == 0 {
		return nil
	}
	return new(long / all)
}

// meanBurst takes each burst to be in the middle of its bucket.
func meanBurst(kernels *share.Kernels) *float64 {
	var seconds, count float64
	for bucket, bursts := range kernels.Bursts {
		seconds, count = seconds+math.Ldexp(1.5e-6*float64(bursts), bucket), count+float64(bursts)
	}
	if count == 0 {
		return nil
	}
	return new(seconds / count)
}
