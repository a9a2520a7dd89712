package replay

import (
	"math"
	"slices"
)

// agenda finds the GPU on which a job ends next, without visiting them all.
type agenda struct {
	due []float64 // by GPU; infinite for an idle one
	// winners is a knockout tournament from position 1. Its second half has the GPUs, and every other
	// entry is the one of its two children that is due first.
	winners []int
}

func newAgenda(gpus int) *agenda {
	a := &agenda{due: slices.Repeat([]float64{math.Inf(1)}, gpus), winners: make([]int, 2*gpus)}
	for gpu := range gpus {
		a.winners[gpus+gpu] = gpu
	}
	for gpu := range gpus {
		a.set(gpu, math.Inf(1))
	}
	return a
}

func (a *agenda) set(gpu int, due float64) {
	a.due[gpu] = due
	for at := (len(a.due) + gpu) / 2; at > 0; at /= 2 {
		first, second := min(a.winners[2*at], a.winners[2*at+1]), max(a.winners[2*at], a.winners[2*at+1])
		a.winners[at] = first
		if a.due[second] < a.due[first] {
			a.winners[at] = second
		}
	}
}

// next gives the lowest-numbered of the GPUs that are due first.
func (a *agenda) next() (gpu int, due float64) { return a.winners[1], a.due[a.winners[1]] }
