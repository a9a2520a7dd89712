package replay

import (
	"cmp"
	"slices"

	"cotenant/agent/pack/speed"
)

// lostGaps is the part of a job's gaps that its neighbours cannot use, since a short burst waits out a
// whole turn. With it, pairs of traced training jobs do as much as in agent/timeslice/sim.
const lostGaps = 0.2

// SpeedsInTurns gives the speeds that the replay takes as true under time slices, for jobs that have
// these busy shares alone. Guaranteed has their shares under cotenant, and is nil on stock shards.
// Lost is as a Workload's LostGaps.
func SpeedsInTurns(busy, guaranteed []float64, lost float64) []float64 {
	speeds := slices.Clone(busy)
	takeTurns(speeds, cmp.Or(lost, lostGaps))
	if guaranteed != nil {
		keepGuarantees(speeds, func(i int) (float64, float64) { return busy[i], guaranteed[i] })
	}
	return speeds
}

// keepGuarantees lifts each job to the speed of its part among the active jobs. The GPU time for that comes
// from the others, so cotenant does no more work than stock shards.
func keepGuarantees(speeds []float64, job func(i int) (busy, part float64)) {
	var active, owed, spare float64
	for i := range speeds {
		if busy, part := job(i); busy > 0 {
			active += part
		}
	}
	surplus := func(i int) (speedAbove, busy float64) {
		busy, part := job(i)
		if busy == 0 {
			return 0, 0
		}
		return speeds[i] - part/active/(1+speed.SwitchCost), busy
	}
	for i := range speeds {
		above, busy := surplus(i)
		owed, spare = owed+max(-above, 0)*busy, spare+max(above, 0)*busy
	}
	for i := 0; i < len(speeds) && owed > 0 && spare > 0; i++ {
		if above, _ := surplus(i); above < 0 {
			speeds[i] -= above * min(spare/owed, 1)
		} else {
			speeds[i] -= above * min(owed/spare, 1)
		}
	}
}

// takeTurns replaces each busy share with a speed. Every job goes between the host and the GPU, which
// serves evenly all that want it. That is a closed queueing network, in which the chance of each set of
// jobs wanting the GPU is a product of their shares (Baskett et al., JACM 1975). The policy's own model
// shares only the cost of a switch with it.
func takeTurns(jobs []float64, lost float64) {
	var buffers [2][16]float64
	wanting := buffers[0][:0]
	for _, busy := range jobs {
		if busy > 0 {
			busy += lost * (1 - busy)
		}
		wanting = append(wanting, busy)
	}
	all := weightOfStates(wanting, buffers[1][:0])
	for i, own := range wanting {
		wanting[i] = 0
		jobs[i] = min(weightOfStates(wanting, buffers[1][:0])/all, 1)
		wanting[i] = own
	}
}

// weightOfStates sums over every set of jobs that may want the GPU at once.
func weightOfStates(wanting, scratch []float64) (sum float64) {
	bySize := append(scratch, 1)
	for _, chance := range wanting {
		if chance == 0 {
			continue
		}
		bySize = append(bySize, 0)
		for size := len(bySize) - 1; size > 0; size-- {
			stretch := float64(size)
			if size > 1 {
				stretch *= 1 + speed.SwitchCost
			}
			bySize[size] = bySize[size]*(1-chance) + bySize[size-1]*chance*stretch
		}
		bySize[0] *= 1 - chance
	}
	for _, weight := range bySize {
		sum += weight
	}
	return sum
}
