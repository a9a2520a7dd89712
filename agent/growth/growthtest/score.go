package growthtest

import (
	"hash/fnv"
	"math/rand/v2"
	"time"

	"cotenant/agent/growth"
)

const (
	limit = 20 << 30
	// levelRun is how long a curve that levels off is watched, in seconds.
	levelRun = 2 * 3600
	// askEvery is the number of samples between forecasts.
	askEvery = 5
)

// EvaluationSeed draws the curves that figures are reported on. Constants are tuned on seed 1.
const EvaluationSeed = 3

// Alarms draws curves of a family and counts those that raise the alarm: in the first half of the
// time to failure if they overflow, and at any time otherwise. The time limit is unknown.
func (f Family) Alarms(seed uint64, curves int) int {
	name := fnv.New64()
	name.Write([]byte(f.Name))
	alarms := 0
	for i := range curves {
		// Each curve has its own stream, so that the curves do not depend on the forecast.
		r := dice{rand.New(rand.NewPCG(seed, name.Sum64()+uint64(i)))}
		if f.alarmed(f.draw(r)) {
			alarms++
		}
	}
	return alarms
}

func (f Family) alarmed(memory curve) bool {
	var tracker growth.Tracker
	var alarm int
	var warned bool // The agent decides on a restart once, when it warns.
	for second := 1; f.Overflows || second <= levelRun; second++ {
		fraction := memory(float64(second))
		if fraction > 1 {
			return alarm > 0 && 2*alarm <= second
		}
		if warned {
			continue
		}
		tracker.Add(time.Duration(second)*time.Second, uint64(fraction*limit))
		if second%askEvery != 0 {
			continue
		}
		forecast, restartPays := tracker.Forecast(limit, 0)
		if warned = forecast.Near; restartPays {
			alarm = second
		}
	}
	return alarm > 0
}
