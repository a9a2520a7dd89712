package main

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"time"

	"cotenant/agent/config"
	"cotenant/agent/timeslice"
	"cotenant/agent/timeslice/sim"
	"cotenant/sandbox/bench/rig"
)

var errNoTimelines = errors.New("no kernel timelines: give their folder with -timelines")

func (b *bench) load() ([]timeline, error) {
	if _, err := os.Stat(b.timelines); err != nil {
		return nil, errNoTimelines
	}
	return readTimelines(b.timelines)
}

func (t timeline) job() sim.Job { return sim.Job{Share: 0.5, Steps: t.steps} }

func (t timeline) length() (total time.Duration) {
	for _, step := range t.steps {
		total += step.Host + step.Kernel
	}
	return total
}

type pass = [rig.Segments]time.Duration

func (b *bench) timePass(s setup, t timeline) (parts pass, err error) {
	err = b.with(s, []sim.Job{t.job()}, func(_ *rig.Rig, started []*rig.Job) error {
		time.Sleep(t.length())
		return await(func() (done bool) {
			parts, done = started[0].FirstPass()
			return done
		})
	})
	return parts, err
}

// typical adds up each part's median, so that a disturbance in one pass does not count.
func typical(passes ...pass) (total time.Duration) {
	for part := range rig.Segments {
		var lengths []time.Duration
		for _, p := range passes {
			lengths = append(lengths, p[part])
		}
		slices.Sort(lengths)
		total += lengths[len(lengths)/2]
	}
	return total
}

// slowdown takes passes with and without cotenant in turn.
func (b *bench) slowdown() error {
	timelines, err := b.load()
	if err != nil {
		return err
	}
	for _, t := range timelines {
		passes := map[bool][]pass{}
		for run := range 2 * max(int(b.scaled(4*time.Second)/t.length()), 3) {
			bare := run%2 == 0
			parts, err := b.timePass(setup{bare: bare}, t)
			if err != nil {
				return err
			}
			passes[bare] = append(passes[bare], parts)
		}
		with, without := typical(passes[false]...), typical(passes[true]...)
		if b.verbose {
			note("emulated", "a pass of "+t.name, fmt.Sprintf("%v traced, %v without, %v with", t.length(), without, with))
		}
		slowdown := with.Seconds()/without.Seconds() - 1
		b.target("emulated", "slowdown alone: "+t.name, percent(slowdown), "under 2%", slowdown < 0.02)
	}
	return nil
}

const (
	unscheduled = iota
	fair
	fixedQuota
	geminiQuota
	schemes
)

func policyOf(scheme int) timeslice.Policy {
	switch scheme {
	case fair:
		return timeslice.NewFair(timeslice.Options{SwitchCost: config.Defaults().Timeslice.SwitchCost})
	case fixedQuota, geminiQuota:
		return newExclusive(scheme == geminiQuota)
	}
	return nil
}

// runPair gives each job's speed, where 1 is its speed alone.
type runPair func(policy timeslice.Policy, switchCost time.Duration, first, second timeline) ([2]float64, error)

func (b *bench) simulatedPairs() error {
	timelines, err := b.load()
	if err != nil {
		return err
	}
	length := b.scaled(18 * time.Second)
	return b.comparePairs("simulated", timelines, func(policy timeslice.Policy, switchCost time.Duration, first, second timeline) ([2]float64, error) {
		results := sim.GPU{SwitchCost: switchCost}.Run(policy, length, first.job(), second.job())
		return [2]float64{results[0].Progress.Seconds() / length.Seconds(), results[1].Progress.Seconds() / length.Seconds()}, nil
	})
}

func (b *bench) pairs() error {
	timelines, err := b.load()
	if err != nil {
		return err
	}
	// A replay is slower than its trace, because a sync takes time to return.
	alone := map[string]float64{}
	for _, t := range timelines {
		parts, err := b.timePass(setup{bare: true}, t)
		if err != nil {
			return err
		}
		alone[t.name] = t.length().Seconds() / typical(parts).Seconds()
	}
	return b.comparePairs("emulated", timelines, func(policy timeslice.Policy, switchCost time.Duration, first, second timeline) ([2]float64, error) {
		uses, err := b.watch(setup{bare: policy == nil, policy: policy, switchCost: switchCost}, 6*baseQuota, first.job(), second.job())
		if err != nil {
			return [2]float64{}, err
		}
		return [2]float64{uses[0].Speed / alone[first.name], uses[1].Speed / alone[second.name]}, nil
	})
}

func (b *bench) comparePairs(label string, timelines []timeline, run runPair) error {
	return errors.Join(b.compareSchemes(label, timelines, run, cheapSwitch, schemes), b.compareSchemes(label, timelines, run, dearSwitch, fair+1))
}

// compareSchemes runs the schemes up to, and not including, the last one.
func (b *bench) compareSchemes(label string, timelines []timeline, run runPair, switchCost time.Duration, last int) error {
	var totals [schemes]float64
	slowest := [schemes]float64{1, 1, 1, 1}
	pairs := len(timelines) * (len(timelines) - 1) / 2
	for i, first := range timelines {
		for _, second := range timelines[i+1:] {
			var speeds [schemes][2]float64
			for scheme := range last {
				pair, err := run(policyOf(scheme), switchCost, first, second)
				if err != nil {
					return err
				}
				speeds[scheme] = pair
				totals[scheme] += (pair[0] + pair[1]) / float64(pairs)
				slowest[scheme] = min(slowest[scheme], pair[0], pair[1])
			}
			if b.verbose {
				note(label, first.name+" + "+second.name, fmt.Sprintf("%.2f", speeds[:last]))
			}
		}
	}
	for scheme, name := range []string{"no scheduler", "cotenant", "fixed 300 ms quota", "Gemini's quota rule"}[:last] {
		note(label, fmt.Sprintf("total speed of %d pairs, switches of %v: %s", pairs, switchCost, name),
			fmt.Sprintf("%.3f; slowest job %.2f", totals[scheme], slowest[scheme]))
	}
	kept := totals[fair] / totals[unscheduled]
	b.target(label, "throughput as a part of that with no scheduler", percent(kept), "at least 97%", kept >= 0.97)
	if last == schemes {
		gain := totals[fair]/totals[fixedQuota] - 1
		b.target(label, "throughput above the fixed quota", percent(gain), "at least 30%", gain >= 0.30)
		note(label, "throughput above Gemini's quota rule", percent(totals[fair]/totals[geminiQuota]-1))
	}
	return nil
}
