package profile

import (
	"cmp"
	"fmt"
	"math"

	"cotenant/agent/advice"
	"cotenant/agent/internal/policy"
	"cotenant/agent/pack/speed"
	"cotenant/agent/share"
)

const (
	// yield is how fast the share for compute shrinks with demand: to a fifth when demand meets supply.
	yield        = 4
	demandMargin = 1.25 // over mean compute and CPU use, and over a refused allocation
)

// Size is a request that is chosen from history. It suits any GPU: Shards turns it into a count.
type Size struct {
	Share  float64 `json:"share"`        // the least, for compute; 1 if too little is known
	Memory uint64  `json:"memory_bytes"` // what the job must be able to allocate; 0 if unknown
	CPUs   int     `json:"cpus"`         // 0 if unknown: the proportional share applies
	Reason string  `json:"reason"`       // one line, with none of the user's text
}

// Size works out the request for --gpu-share=auto. Pressure is the forecast demand for the GPUs over their
// number, with each job counted at its Share for no pressure. As it rises the share for compute shrinks, so
// that jobs share and do not queue; run them with the cap that package mode gives. Memory never shrinks.
func (p Profile) Size(_ speed.Model, pressure float64) Size { return p.size(pressure) }

func (p Profile) size(pressure float64) Size {
	size := Size{Share: 1}
	if p.Cores != nil {
		size.CPUs = max(1, int(math.Ceil(*p.Cores*demandMargin)))
	}
	var memory string
	switch {
	case !p.Level.IsSameJob():
		size.Reason = "a whole GPU, since there is no earlier run to learn from"
		return size
	case p.Needed > 0 && p.Needed >= p.Wanted:
		size.Memory = uint64(p.Needed)
		memory = "ran out of GPU memory, so it gets " + share.FormatSize(size.Memory)
	case p.Memory != nil:
		size.Memory = uint64(cmp.Or(p.Wanted, *p.Memory*advice.MemoryMargin))
		memory = "peaked at " + share.FormatSize(uint64(*p.Memory))
	default:
		size.Reason = "a whole GPU, since the GPU memory of " + p.source() + " is unknown"
		return size
	}
	if p.Use == nil {
		size.Reason = "a whole GPU, since the GPU time of " + p.source() + " is unknown"
		return size
	}
	size.Share = cmp.Or(p.Compute, min(p.Use.Busy*demandMargin, 1)) / (1 + yield*pressure)
	size.Reason = fmt.Sprintf("%s kept the GPU busy %.0f%% of the time and %s", p.source(), 100*p.Use.Busy, memory)
	if pressure >= 0.05 {
		size.Reason += fmt.Sprintf("; it gets less compute, since %.0f%% of the GPUs are forecast to be in demand", 100*pressure)
	}
	return size
}

// FirstRun is Size for a job that may be requeued. With no history it starts on the policy's first_run, if there is one.
// etc/cotenant_auto.lua makes the same choice.
func (p Profile) FirstRun(pressure float64, first policy.Amount) Size {
	if p.Level.IsSameJob() || !first.IsShare() {
		return p.size(pressure)
	}
	return Size{Share: first.Fraction, Memory: first.Bytes, Reason: "the site's share for a first run"}
}

// OneGPU is what one_gpu: auto gives a job that asked for a whole GPU and may be requeued. Without firm
// evidence about that very job it is the whole GPU, and shrunk is false.
func (p Profile) OneGPU(pressure float64, extendTime policy.Factor) (size Size, shrunk bool) {
	if doubt := p.Doubt(); doubt != "" {
		return Size{Share: 1, Reason: doubt}, false
	}
	size = p.size(pressure)
	size.Share = max(size.Share, extendTime.LeastShare())
	return size, size.Share < 1
}

// Doubt says why the profile is no firm evidence, or is empty if it is.
func (p Profile) Doubt() string {
	switch {
	case p.Level != ByWork && p.Level != ByVariants && p.Level != ByArray:
		return "it has not been measured yet"
	case p.Level == ByArray && p.Completed < enoughSiblings:
		return fmt.Sprintf("fewer than %d of its tasks have completed", enoughSiblings)
	case p.Level == ByWork && p.Outgrew:
		return "an earlier run outgrew its share"
	case p.Level == ByWork && p.Completed < enoughRuns:
		return fmt.Sprintf("%d of the %d runs that it takes have been measured", p.Completed, enoughRuns)
	case p.Level == ByWork && !p.Steady:
		return "its last runs needed different amounts of GPU memory"
	default:
		return ""
	}
}

func (p Profile) source() string {
	runs := "the last run"
	if p.Runs > 1 {
		runs = fmt.Sprintf("the last %d runs", p.Runs)
	}
	switch p.Level {
	case ByArray:
		return runs + " of this array"
	case ByVariants:
		return runs + " of this job, with various numbers in its command,"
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

// Shortage is a run whose share has proved too small.
type Shortage struct {
	By            share.Sizer
	Count, PerGPU int
	Needed        uint64 // the total that the refused allocation would have made; 0 if unknown
	LastRestart   bool   // the site allows no restart after this one
}

// Next is the count with which the job runs again. One that asked for a whole GPU gets all of it, and so
// does one with no restart to spare. Any other at least doubles, since each try costs a run.
func (s Shortage) Next(memory share.Memory) int {
	if s.By.IsImposed() || s.LastRestart {
		return s.PerGPU
	}
	return min(max(2*s.Count, memory.CountFor(uint64(float64(s.Needed)*demandMargin), s.PerGPU)), s.PerGPU)
}
