package main

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"os"

	"cotenant/agent/cpu/sim"
)

const (
	seed, mixes, seconds = 2018, 200, 600
	queued               = 1000 // jobs, which last that many seconds on average
	noise                = 0.1
)

func simulate(path string) error {
	fmt.Printf("\nSIMULATED: %d random jobs on %d cores, %d mixes of %d s, a reading a second. Proportional shares are 1.\n",
		sim.Slots, sim.Cores, mixes, seconds)
	fmt.Printf("%-46s %10s %8s %12s %11s\n", "", "throughput", "optimum", "slowest job", "need error")
	mix("the poster's knees, 10% noise", sim.Setting{Models: sim.Poster(rand.New(rand.NewPCG(seed, 0))), Noise: noise})
	models, err := sim.ReadSynergy(path)
	if errors.Is(err, os.ErrNotExist) {
		fmt.Printf("Synergy's curves are skipped, since %s is missing: see docs/benchmarks.md, and set CPU_DATA\n", path)
		return nil
	}
	if err != nil {
		return err
	}
	mix("Synergy, 10% noise (targets 1.20 and 0.98)", sim.Setting{Models: models, Noise: noise})
	mix("Synergy, 3% noise", sim.Setting{Models: models, Noise: 0.03})
	mix("Synergy, 25% noise", sim.Setting{Models: models, Noise: 0.25})
	mix("Synergy, 10% noise, phases of 2 minutes", sim.Setting{Models: models, Noise: noise, Phase: 120})
	mix("Synergy, 10% noise, a quarter of the jobs spin", sim.Setting{Models: models, Noise: noise, Spinning: 0.25})

	fmt.Printf("\nSIMULATED: mean completion time of %d queued jobs of %d s on average. The poster reports -34%%.\n", queued, seconds)
	fmt.Printf("%-6s %14s %10s %22s\n", "load", "proportional", "lend", "and lend_unallocated")
	for _, load := range []float64{0.5, 0.8, 0.95} {
		mean := func(lend, unallocated bool) float64 {
			return sim.Queue(sim.Setting{Models: models, Noise: noise, Lend: lend, Unallocated: unallocated}, queued, seconds, load, seed)
		}
		base := mean(false, false)
		fmt.Printf("%-6.2f %12.0f s %+9.0f%% %+21.0f%%\n", load, base, 100*(mean(true, false)/base-1), 100*(mean(true, true)/base-1))
	}
	return nil
}

func mix(name string, setting sim.Setting) {
	setting.Lend = true
	outcome := sim.Mixes(setting, mixes, seconds, seed)
	optimum, needError := "-", "-"
	if outcome.Optimum > 0 {
		optimum = fmt.Sprintf("%.3f", outcome.Optimum)
	}
	if setting.Phase == 0 {
		needError = fmt.Sprintf("%.1f cores", outcome.NeedError)
	}
	fmt.Printf("%-46s %10.3f %8s %12.3f %11s\n", name, outcome.Throughput, optimum, outcome.Slowest, needError)
}
