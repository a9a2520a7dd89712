package timeslice_test

import (
	"math"
	"slices"
	"testing"
	"time"

	"cotenant/agent/timeslice"
	"cotenant/agent/timeslice/sim"
)

var switchCosts = []time.Duration{25 * us, 220 * us}

func simulateOn(switchCost time.Duration, jobs ...sim.Job) []sim.Result {
	return sim.GPU{SwitchCost: switchCost}.Run(timeslice.NewFair(timeslice.Options{SwitchCost: switchCost}), length, jobs...)
}

// make bench-timeslice runs many more of these, as real processes.
func TestNoGeneratedNeighbourPassesItsShareOrItsLimit(t *testing.T) {
	t.Parallel()
	for seed := range uint64(24) {
		neighbour, switchCost := sim.Generate(seed), switchCosts[seed%2]
		both := simulateOn(switchCost, neighbour.Job(), queueing(1-neighbour.Share, 2*ms))
		if got := float64(both[0].Busy) / float64(both[0].Busy+both[1].Busy); got > neighbour.Share+0.04 {
			t.Errorf("seed %d took %.3f beside a saturating job: %v", seed, got, neighbour)
		}
		if got := part(simulateOn(switchCost, limited(neighbour.Job(), neighbour.Share))[0].Busy); got > neighbour.Share+0.04 {
			t.Errorf("seed %d took %.3f under a limit: %v", seed, got, neighbour)
		}
	}
}

func TestAJobThatSpansNodesGetsItsShareWithoutBeingHeld(t *testing.T) {
	for _, kernel := range []time.Duration{100 * us, 2 * ms, 100 * ms} {
		ranks := queueing(0.25, kernel)
		ranks.Collective = true
		if alone := part(simulate(ranks)[0].Busy); alone < 0.98 {
			t.Errorf("kernels of %v: %.3f alone", kernel, alone)
		}
		if beside := part(simulate(ranks, queueing(0.75, 2*ms))[0].Busy); math.Abs(beside-0.25) > 0.04 {
			t.Errorf("kernels of %v: %.3f beside a saturating job", kernel, beside)
		}
	}
}

func TestJobsWithTinyGapsTakeTurnsWhenSwitchesAreDear(t *testing.T) {
	gappy := syncing(0.5, 200*us, 50*us)
	for i, result := range simulateOn(220*us, gappy, gappy) {
		if got := part(result.Progress); got < 0.44 {
			t.Errorf("job %d ran at %.3f of its speed alone", i, got)
		}
	}
}

func TestJobsWithLongGapsStillFillEachOthers(t *testing.T) {
	gappy := syncing(0.5, 5*ms, 5*ms)
	unscheduled := sim.GPU{SwitchCost: 220 * us}.Run(nil, length, gappy, gappy)
	for i, result := range simulateOn(220*us, gappy, gappy) {
		if got, free := part(result.Progress), part(unscheduled[i].Progress); got < 0.97*free {
			t.Errorf("job %d ran at %.3f of its speed alone, and at %.3f with no scheduler", i, got, free)
		}
	}
}

func TestLightJobsPayForTheirGapsWhenTheyGoFirst(t *testing.T) {
	sparse := sim.Job{Share: 0.125, Steps: slices.Repeat([]sim.Step{{Host: ms, Kernel: 200 * us, Sync: true}}, 25)}
	sparse.Steps[0].Host = 50 * ms
	for i, result := range simulate(queueing(0.375, 5*ms), queueing(0.375, 5*ms), sparse, sparse)[:2] {
		if got := part(result.Busy); got < 0.35 {
			t.Errorf("busy job %d got %.3f", i, got)
		}
	}
}

func TestALightJobGoesBeforeSeveralBusyOnes(t *testing.T) {
	const request, gap = 5 * ms, 45 * ms
	results := simulate(append(slices.Repeat([]sim.Job{queueing(0.125, ms)}, 4), syncing(0.5, request, gap))...)
	requests := results[4].Busy / request
	// In a round robin of five, each request would take over 25 ms.
	if each := length/requests - gap; each > 18*ms {
		t.Errorf("a request took %v", each)
	}
	for i, result := range results[:4] {
		if got := part(result.Busy); got < 0.2 {
			t.Errorf("busy job %d got %.3f", i, got)
		}
	}
}
