// Package mode chooses how a job shares its GPU, and its cap, from the speed model. It is pure,
// and never chooses a mode that the site does not allow.
package mode

import (
	"fmt"
	"slices"

	"cotenant/agent/pack/profile"
	"cotenant/agent/pack/speed"
	"cotenant/agent/share"
)

// worthwhile is the gain in speed for which a choice gives up elasticity. A cap or a slice stays
// for the job's life, also when its neighbours have gone.
const worthwhile = 1.1

// Site is what hardware and isolation policy allow, and the company that a job can expect.
type Site struct {
	Allowed []share.Mode // time slices if empty
	// Neighbours is how many other jobs to expect on the GPU: the forecast jobs per GPU, less one.
	// At least one is assumed, since alone every mode is the same.
	Neighbours int
	// Typical is the load of such a job; nil if unknown.
	Typical *speed.Load
}

// Choice is a mode with its reason.
type Choice struct {
	Mode   share.Mode `json:"mode"`
	Cap    float64    `json:"cap"`             // the ceiling on compute, 0 to 1
	Speed  float64    `json:"estimated_speed"` // among the expected neighbours
	Reason string     `json:"reason"`
}

// Choose picks the mode for a job that will hold this part of a GPU.
func Choose(model speed.Model, site Site, job profile.Profile, part float64) Choice {
	typical := model.Load(speed.Unknown())
	if site.Typical != nil {
		typical = *site.Typical
	}
	mix := slices.Repeat([]speed.Tenant{{Load: typical, Cap: 1, Share: part}}, 1+max(site.Neighbours, 1))
	mix[0].Load = job.Load(model)

	inTurn := speed.Timeslice(mix)
	best := Choice{Mode: share.Timeslice, Cap: 1, Speed: inTurn[0]}
	canSlice := len(site.Allowed) == 0 || slices.Contains(site.Allowed, share.Timeslice)
	switch {
	case canSlice && job.Use == nil:
		return best.because("its use is unknown, and time slices keep faults apart")
	case canSlice && job.Bursty:
		return best.because("it works in bursts, and neighbours can use its long gaps")
	case canSlice:
		best.Reason = "no other allowed mode is estimated to be faster"
	default:
		best = Choice{}
	}
	if slices.Contains(site.Allowed, share.MPS) {
		if overlap, total := bestCap(model, mix); !canSlice || total > sum(inTurn) {
			best = overlap
		}
	}
	if slices.Contains(site.Allowed, share.MIG) {
		apart := Choice{Mode: share.MIG, Cap: MIGCompute(part), Speed: model.MIG(mix[0].Load, MIGCompute(part), part)}
		if best.Mode == "" {
			return apart.because("only MIG is allowed")
		}
		if apart.Speed > best.Speed*worthwhile {
			return apart.because("its neighbours would slow it: it runs at an estimated %.0f%% of its speed alone in a MIG instance, and %.0f%% under %s",
				100*apart.Speed, 100*best.Speed, best.Mode)
		}
	}
	return best
}

func (c Choice) because(format string, args ...any) Choice {
	c.Reason = fmt.Sprintf(format, args...)
	return c
}

// bestCap finds the cap that serves the whole mix best if every job has it. A job never gains by
// its own cap, only by its neighbours'.
func bestCap(model speed.Model, mix []speed.Tenant) (best Choice, total float64) {
	mix = slices.Clone(mix)
	for _, limit := range []float64{1, 0.5, 1 / float64(len(mix))} {
		for i := range mix {
			mix[i].Cap = limit
		}
		if speeds := model.MPS(mix); sum(speeds) > total*worthwhile {
			best, total = Choice{Mode: share.MPS, Cap: limit, Speed: speeds[0]}, sum(speeds)
		}
	}
	return best.because("its kernels can overlap those of its neighbours: as one of %d jobs, with a cap of %.0f%%, it runs at an estimated %.0f%% of its speed alone",
		len(mix), 100*best.Cap, 100*best.Speed), total
}

func sum(values []float64) (total float64) {
	for _, value := range values {
		total += value
	}
	return total
}

// MIGCompute is the part of the compute that comes with a part of the memory slices. On GPUs of
// eight slices and seven compute units, half is sure of only three.
func MIGCompute(part float64) float64 {
	if part < 0.5 {
		return part * 8 / 7
	}
	return min((8*part-1)/7, 1)
}
