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
	end     time.Time
	seconds float64
	// stretched marks a run whose kernels a cap, a slice or overlapping neighbours made longer.
	stretched bool

	busy, power, memory, cores, longGaps, burst *float64
	// needed is the least memory that would have been enough, if the run was refused some.
	needed float64
}

func observe(run share.Run, powerLimit float64) observation {
	held, usage := run.Allocations[0], run.Usage
	o := observation{run: run.Key, node: run.Node, end: *run.End, seconds: run.End.Sub(run.Start).Seconds()}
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
	if advice.Covers(usage.GPUMemory, o.seconds) {
		o.memory = new(*advice.MemoryPeak(usage))
	}
	if advice.Covers(usage.CPUCores, o.seconds) {
		o.cores = new(usage.CPUCores.Mean)
	}
	if usage.Kernels != nil {
		o.longGaps, o.burst = longGapShare(usage.Kernels), meanBurst(usage.Kernels)
	}
	o.needed = memoryNeeded(run)
	o.seconds *= active
	return o
}

// memoryNeeded errs high, since a refused allocation is seldom the last one that a job would make.
func memoryNeeded(run share.Run) float64 {
	kernels, held := run.Usage.Kernels, run.Allocations[0]
	refused := kernels != nil && kernels.Refusals > 0
	if !refused && !run.HasNote(share.NoteOutOfMemory) && !run.HasNote(share.NoteWatchdog) {
		return 0
	}
	limit := held.Share * float64(held.GPUMemory)
	if held.MemoryLimit != nil {
		limit = float64(*held.MemoryLimit)
	}
	needed := 2 * limit
	if refused && kernels.LargestRefused > 0 {
		needed = max(float64(kernels.LargestRefused), 1.5*limit)
	}
	if run.Usage.GPUMemory != nil {
		needed = max(needed, run.Usage.GPUMemory.Peak)
	}
	return needed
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
