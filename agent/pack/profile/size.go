package profile

import (
	"fmt"
	"math"

	"cotenant/agent/pack/speed"
	"cotenant/agent/share"
)

const (
	memoryMargin = 1.1
	// yield is how fast the share for compute shrinks with demand: to a fifth when demand meets supply.
	yield        = 4
	steadyMargin = 1.02
	demandMargin = 1.25 // over mean compute and CPU use
)

// Size is the request for --gpu-share=auto. It suits any GPU: Shards turns it into a count.
type Size struct {
	Share  float64 `json:"share"`        // the least, for compute; 1 if too little is known
	Memory uint64  `json:"memory_bytes"` // what the job must be able to allocate; 0 if unknown
	CPUs   int     `json:"cpus"`         // 0 if unknown: the proportional share applies
	Reason string  `json:"reason"`       // one line, with none of the user's text
}

// Size works out the next request. Pressure is the forecast demand for the GPUs over their number,
// with each job counted at its Share for no pressure. As it rises the share for compute shrinks, so
// that jobs share and do not queue; run them with the cap that package mode gives. Memory never shrinks.
func (p Profile) Size(model speed.Model, pressure float64) Size {
	size := Size{Share: 1}
	if p.Cores != nil {
		size.CPUs = max(1, int(math.Ceil(*p.Cores*demandMargin)))
	}
	var memory string
	switch {
	case p.Level == None:
		size.Reason = "a whole GPU, since there is no earlier run to learn from"
		return size
	case p.Needed > 0 && (p.Memory == nil || p.Needed > *p.Memory):
		size.Memory = uint64(p.Needed * memoryMargin)
		memory = "ran out of GPU memory, so it gets " + share.FormatSize(size.Memory)
	case p.Memory != nil:
		margin := memoryMargin
		if p.Steady {
			margin = steadyMargin
		}
		size.Memory = uint64(*p.Memory * margin)
		memory = fmt.Sprintf("peaked at %s (+%.0f%%)", share.FormatSize(uint64(*p.Memory)), 100*(margin-1))
	default:
		size.Reason = "a whole GPU, since the GPU memory of " + p.source() + " is unknown"
		return size
	}
	if p.Use == nil {
		size.Reason = "a whole GPU, since the GPU time of " + p.source() + " is unknown"
		return size
	}
	size.Share = min(p.Load(model).Work*demandMargin, 1) / (1 + yield*pressure)
	size.Reason = fmt.Sprintf("%s kept the GPU busy %.0f%% of the time and %s", p.source(), 100*p.Use.Busy, memory)
	if pressure >= 0.05 {
		size.Reason += fmt.Sprintf("; its share for compute is cut, with demand forecast at %.0f%% of the GPUs", 100*pressure)
	}
	return size
}

func (p Profile) source() string {
	runs := "the last run"
	if p.Runs > 1 {
		runs = fmt.Sprintf("the last %d runs", p.Runs)
	}
	switch p.Level {
	case ByArray:
		return runs + " of this array"
	case ByPattern:
		return runs + " with a similar name"
	case ByUser:
		return runs + " of your other jobs"
	default:
		return runs + " of this job"
	}
}

// Shards is the count to ask for on a GPU. It is never more than the GPU has.
func (s Size) Shards(memory share.Memory, perGPU int) int {
	const tolerance = 1e-9
	if memory.Free < share.MiB { // not yet published
		return perGPU
	}
	forCompute := int(math.Ceil(s.Share*float64(perGPU) - tolerance))
	return min(max(forCompute, memory.CountFor(s.Memory, perGPU), 1), perGPU)
}
