package profile

import (
	"slices"

	"cotenant/agent/share"
)

const (
	// Runs agree if their memory peaks are within this ratio, or this many bytes, of each other.
	agreeingRatio, agreeingBytes = 1.25, float64(share.GiB)
	// An old run is kept if it needed this much more memory than every later one.
	peakRatio = 1.02
)

// worthKeeping gives the latest runs and, of older ones, the peaks and the last that outgrew its share.
// So no number of light runs hides a heavy one.
func worthKeeping(runs []observation) []observation {
	var highest float64
	var outgrew bool
	for i := len(runs) - 1; i >= 0; i-- {
		if isMadeGood(runs[i], runs[i+1:]) {
			runs[i].need.Memory = nil
		}
		o, memory := runs[i], 0.0
		if o.need.Memory != nil {
			memory = *o.need.Memory
		}
		if len(runs)-i > keptRuns && memory <= highest*peakRatio && (outgrew || !o.outgrew) {
			runs = slices.Delete(runs, i, i+1)
			continue
		}
		highest, outgrew = max(highest, memory), outgrew || o.outgrew
	}
	return runs
}

// isMadeGood tells whether a run that ran out of memory was started again and completed. That shows its
// true need, where the shortage gave only a guess.
func isMadeGood(o observation, later []observation) bool {
	return o.short && slices.ContainsFunc(later, func(again observation) bool { return again.complete && again.run.JobID == o.run.JobID })
}

func agree(peaks []float64) bool {
	return slices.Max(peaks) <= max(slices.Min(peaks)*agreeingRatio, slices.Min(peaks)+agreeingBytes)
}

// variantsAgree tells whether enough runs with different numbers have completed, and all needed much the same.
// The numbers are then such as a seed or a learning rate, and not a model's size.
func variantsAgree(runs []observation) bool {
	var peaks []float64
	variants := map[string]bool{}
	for _, o := range runs {
		if o.outgrew {
			return false
		}
		if o.complete {
			peaks, variants[o.work] = append(peaks, *o.memory), true
		}
	}
	return len(variants) >= enoughRuns && agree(peaks)
}

// weighNeeds works out what the job's own runs, oldest first, say that it needs.
func (p *Profile) weighNeeds(runs []observation) {
	var peaks []float64
	for _, o := range runs {
		p.Outgrew = p.Outgrew || o.outgrew
		switch {
		case o.need.Memory == nil:
		case o.short:
			p.Needed = max(p.Needed, *o.need.Memory)
		default:
			p.Wanted = max(p.Wanted, *o.need.Memory)
		}
		if o.complete {
			peaks = append(peaks, *o.memory)
		}
	}
	p.Completed = len(peaks)
	if len(peaks) >= enoughRuns {
		p.Steady = agree(peaks[len(peaks)-enoughRuns:])
	}

	// A run that was cut short shows little of the job's work.
	if p.Completed > 0 {
		runs = slices.DeleteFunc(slices.Clone(runs), func(o observation) bool { return !o.complete })
	}
	if compute := whenAlone(runs, func(o observation) *float64 { return o.need.Compute }); compute != nil {
		p.Compute = *compute
	}
	if last := runs[len(runs)-1]; last.need.Compute != nil && !last.stretched {
		p.Compute = max(p.Compute, *last.need.Compute) // Its report has advised as much.
	}
}
