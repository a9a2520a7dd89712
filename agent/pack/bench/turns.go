package main

import (
	"math"
	"path/filepath"
	"time"

	"cotenant/agent/pack/measured"
	"cotenant/agent/pack/replay"
	"cotenant/agent/timeslice"
	"cotenant/agent/timeslice/sim"
)

// dearLostGaps makes the replay's pairs do as little as the simulated GPU's with switches of 220 µs.
const dearLostGaps = 0.6

// benchTurns holds the replay's speeds against the real time-slice policy on its simulated GPU.
func benchTurns(dir string, r *report) error {
	const length = 3 * time.Second
	timelines, err := measured.ReadTimelines(filepath.Join(dir, "kernel-timelines"))
	if err != nil {
		return err
	}
	overPairs := func(total func(a, b measured.Timeline) float64) float64 {
		var totals []float64
		for i, a := range timelines {
			for _, b := range timelines[i+1:] {
				totals = append(totals, total(a, b))
			}
		}
		return mean(totals)
	}
	simulated := func(switchCost time.Duration, isStock bool) float64 {
		return overPairs(func(a, b measured.Timeline) float64 {
			var policy timeslice.Policy
			if !isStock {
				policy = timeslice.NewFair(timeslice.Options{SwitchCost: switchCost})
			}
			results := sim.GPU{SwitchCost: switchCost}.Run(policy, length, sim.Job{Share: 0.5, Steps: a.Steps}, sim.Job{Share: 0.5, Steps: b.Steps})
			return (results[0].Progress + results[1].Progress).Seconds() / length.Seconds()
		})
	}
	replayed := func(lostGaps float64) float64 {
		return overPairs(func(a, b measured.Timeline) float64 {
			speeds := replay.SpeedsInTurns([]float64{busyShare(a), busyShare(b)}, []float64{0.5, 0.5}, lostGaps)
			return speeds[0] + speeds[1]
		})
	}
	const cheap, dear = 25 * time.Microsecond, 220 * time.Microsecond
	r.heading("Time slices (simulated): the total speed of a pair of traced training jobs, as a mean over all pairs")
	ours, theirs := replayed(0), simulated(cheap, false)
	r.note("switches of %v: %.2f with cotenant, %.2f on stock shards; %.2f in the replay", cheap, theirs, simulated(cheap, true), ours)
	r.note("switches of %v: %.2f with cotenant, %.2f on stock shards; %.2f in the replay with dear switches", dear, simulated(dear, false), simulated(dear, true), replayed(dearLostGaps))
	r.atMost("the replay's distance from the simulated GPU", math.Abs(ours-theirs), 0.05)
	return nil
}

func busyShare(t measured.Timeline) float64 {
	var busy, all time.Duration
	for _, step := range t.Steps {
		busy, all = busy+step.Kernel, all+step.Kernel+step.Host
	}
	return busy.Seconds() / all.Seconds()
}
