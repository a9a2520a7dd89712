package main

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"time"
)

// timings print as their median and quartiles. Of three, those are all three.
type timings []time.Duration

func (t timings) quartile(i int) time.Duration { return slices.Sorted(slices.Values(t))[i*len(t)/4] }

func (t timings) median() float64 { return t.quartile(2).Seconds() }

func (t timings) String() string {
	unit, name := time.Millisecond, "ms"
	if t.median() >= 1 {
		unit, name = time.Second, "s"
	} else if t.median() < 0.002 {
		unit, name = time.Microsecond, "µs"
	}
	in := func(i int) float64 { return float64(t.quartile(i)) / float64(unit) }
	return fmt.Sprintf("%.1f %s [%.1f, %.1f]", in(2), name, in(1), in(3))
}

// ratio compares medians. Its interval comes from drawing the rounds again, each with both its sides.
func ratio(ours, stock timings) string {
	const draws = 1000
	random := rand.New(rand.NewPCG(1, 1))
	ratios := make([]float64, draws)
	for i := range ratios {
		var above, below timings
		for range ours {
			round := random.IntN(len(ours))
			above, below = append(above, ours[round]), append(below, stock[round])
		}
		ratios[i] = above.median() / below.median()
	}
	slices.Sort(ratios)
	return fmt.Sprintf("%.3fx [%.3f, %.3f]", ours.median()/stock.median(), ratios[draws/40], ratios[draws-draws/40])
}
