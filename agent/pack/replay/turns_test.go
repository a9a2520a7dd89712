package replay

import (
	"math"
	"math/rand/v2"
	"testing"
	"time"

	"cotenant/agent/timeslice"
	"cotenant/agent/timeslice/sim"
)

// The reference is the real time-slice policy on its simulated GPU, with switches that cost 11% of a turn.
// These bursts are longer than those of traced jobs, which the replay is fitted to, so it must be the slower.
func TestSpeedsInTurnsAgreeWithTheSimulatedGPU(t *testing.T) {
	const mixes, length, switchCost = 24, 2 * time.Second, 220 * time.Microsecond
	for _, isStock := range []bool{true, false} {
		r := rand.New(rand.NewPCG(1, 0))
		var errors, ours, theirs, count float64
		for mix := range mixes {
			var jobs []sim.Job
			var busy, shares []float64
			for i := range 2 + mix%3 {
				burst := 200e-6 * math.Pow(250, r.Float64())
				busy, shares = append(busy, 0.1+0.89*r.Float64()), append(shares, float64(1+r.IntN(2))/8)
				jobs = append(jobs, sim.Job{Share: shares[i]})
				about := func(seconds float64) time.Duration { return duration((0.5 + r.Float64()) * seconds) }
				for range 101 {
					jobs[i].Steps = append(jobs[i].Steps, sim.Step{Kernel: about(burst), Host: about(burst/busy[i] - burst), Sync: true})
				}
			}
			var policy timeslice.Policy = timeslice.NewFair(timeslice.Options{SwitchCost: switchCost})
			if isStock {
				policy, shares = nil, nil
			}
			speeds := SpeedsInTurns(busy, shares, 0)
			for i, result := range (sim.GPU{SwitchCost: switchCost}).Run(policy, length, jobs...) {
				speed := result.Progress.Seconds() / length.Seconds()
				errors, ours, theirs, count = errors+math.Abs(speeds[i]-speed), ours+speeds[i], theirs+speed, count+1
			}
		}
		t.Logf("stock %t: mean error %.3f; %.2f of the simulated GPU's work", isStock, errors/count, ours/theirs)
		if errors/count > 0.15 || ours > theirs || ours < 0.85*theirs {
			t.Error("the replay's speeds are far off, or too kind")
		}
	}
}
