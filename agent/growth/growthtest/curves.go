// Package growthtest draws synthetic memory curves and scores the forecast on them. No curve here
// was measured from a real job.
package growthtest

import (
	"math"
	"math/rand/v2"
)

// curve gives memory, as a fraction of the limit, at a time in seconds. Times must not go back.
type curve func(t float64) float64

// Family is a kind of curve, drawn with random sizes and times.
type Family struct {
	Name      string
	Overflows bool
	// Hard families look like the other kind for much of their life.
	Hard bool
	draw func(r dice) curve
}

// Families lists every kind. Those that overflow start at 5% to 70% of the limit and reach it after
// 5 minutes to 4 hours. The others level off at 30% to 95%.
var Families = []Family{
	{Name: "linear", Overflows: true, draw: linear},
	{Name: "allocator steps", Overflows: true, draw: func(r dice) curve { return stepped(linear(r), r.between(0.002, 0.02)) }},
	{Name: "irregular steps", Overflows: true, draw: irregularSteps},
	{Name: "sawtooth", Overflows: true, draw: func(r dice) curve { return sawtooth(r, linear(r)) }},
	{Name: "accelerating", Overflows: true, draw: func(r dice) curve { return power(r, r.between(1.2, 2)) }},
	{Name: "noisy linear", Overflows: true, draw: func(r dice) curve { return noisy(r, linear(r)) }},

	{Name: "warm-up ramp", draw: func(r dice) curve { return ramp(r, r.duration(5, 150)) }},
	{Name: "saturating", draw: saturating},
	{Name: "saturating in steps", draw: func(r dice) curve { return stepped(saturating(r), r.between(0.002, 0.02)) }},
	{Name: "noisy saturating", draw: func(r dice) curve { return noisy(r, saturating(r)) }},
	{Name: "level sawtooth", draw: func(r dice) curve { return sawtooth(r, ramp(r, r.duration(5, 60))) }},
	{Name: "a few phases", draw: phases},

	{Name: "slowing", Overflows: true, Hard: true, draw: func(r dice) curve { return power(r, r.between(0.5, 0.9)) }},
	{Name: "late onset", Overflows: true, Hard: true, draw: lateOnset},
	{Name: "long ramp", Hard: true, draw: func(r dice) curve { return ramp(r, r.duration(150, 3600)) }},
	{Name: "S-shaped", Hard: true, draw: logistic},
}

// Unseen families level off in shapes that no constant of the forecast was chosen on.
var Unseen = []Family{
	{Name: "lopsided S", Hard: true, draw: gompertz},
	{Name: "eased ramp", Hard: true, draw: eased},
	{Name: "noisy S", Hard: true, draw: func(r dice) curve { return noisy(r, logistic(r)) }},
}

type dice struct{ *rand.Rand }

func (r dice) between(low, high float64) float64 { return low + (high-low)*r.Float64() }

// duration is uniform in its logarithm.
func (r dice) duration(low, high float64) float64 { return low * math.Pow(high/low, r.Float64()) }

func (r dice) growing() (base, failure float64) { return r.between(0.05, 0.7), r.duration(300, 4*3600) }

func (r dice) levelling() (base, level float64) {
	level = r.between(0.3, 0.95)
	return level * r.between(0.02, 0.7), level
}

func linear(r dice) curve { return power(r, 1) }

// power loads its base in the first 2 to 30 seconds.
func power(r dice, exponent float64) curve {
	base, failure := r.growing()
	loading := r.duration(2, 30)
	return func(t float64) float64 { return base*min(1, t/loading) + (1-base)*math.Pow(t/failure, exponent) }
}

// irregularSteps takes 40 to 400 steps to the limit, at random times and of random sizes.
func irregularSteps(r dice) curve {
	level, failure := r.growing()
	steps := r.duration(40, 400)
	size, next := (1-level)/steps, 0.0
	return func(t float64) float64 {
		for ; next <= t; next += r.ExpFloat64() * failure / steps {
			level += size * r.between(0.5, 1.5)
		}
		return level
	}
}

func lateOnset(r dice) curve {
	base, failure := r.growing()
	onset := failure * r.between(0.1, 0.5)
	return func(t float64) float64 { return base + (1-base)*max(0, t-onset)/(failure-onset) }
}

func ramp(r dice, length float64) curve {
	base, level := r.levelling()
	return func(t float64) float64 { return base + (level-base)*min(1, t/length) }
}

// saturating nears its level exponentially or as a hyperbola, with a time constant of 10 s to 30 min.
func saturating(r dice) curve {
	base, level := r.levelling()
	constant := r.duration(10, 1800)
	if r.IntN(2) == 0 {
		return func(t float64) float64 { return level - (level-base)*math.Exp(-t/constant) }
	}
	return func(t float64) float64 { return base + (level-base)*t/(t+constant) }
}

func logistic(r dice) curve {
	base, level := r.levelling()
	middle := r.duration(60, 1800)
	return func(t float64) float64 { return base + (level-base)/(1+math.Exp(4*(1-t/middle))) }
}

func gompertz(r dice) curve {
	base, level := r.levelling()
	steepest := r.duration(60, 1800)
	return func(t float64) float64 { return base + (level-base)*math.Exp(-math.Exp(1.5*(1-t/steepest))) }
}

// eased follows half a wave of a cosine.
func eased(r dice) curve {
	base, level := r.levelling()
	length := r.duration(150, 3600)
	return func(t float64) float64 { return base + (level-base)*(1-math.Cos(math.Pi*min(1, t/length)))/2 }
}

// phases reaches its level in 1 to 6 jumps within the first hour, as when validation first runs.
func phases(r dice) curve {
	base, level := r.levelling()
	jumps := make([]float64, 1+r.IntN(6))
	for i := range jumps {
		jumps[i] = r.duration(10, 3600)
	}
	return func(t float64) float64 {
		memory := base
		for _, at := range jumps {
			if t >= at {
				memory += (level - base) / float64(len(jumps))
			}
		}
		return memory
	}
}

// stepped rounds up to whole blocks, as a caching allocator does.
func stepped(demand curve, block float64) curve {
	return func(t float64) float64 { return block * math.Ceil(demand(t)/block) }
}

// sawtooth frees 10% to 50% every 3 to 60 seconds, and takes it back.
func sawtooth(r dice, peak curve) curve {
	depth, period := r.between(0.1, 0.5), r.duration(3, 60)
	return func(t float64) float64 { return peak(t) * (1 - depth*(1-math.Mod(t, period)/period)) }
}

// noisy adds uniform noise of up to 0.5% to 4% either way.
func noisy(r dice, mean curve) curve {
	size := r.between(0.005, 0.04)
	return func(t float64) float64 { return mean(t) * (1 + r.between(-size, size)) }
}
