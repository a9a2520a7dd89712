package main

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"cotenant/agent/timeslice"
	"cotenant/agent/timeslice/sim"
	"cotenant/sandbox/bench/rig"
)

const (
	us = time.Microsecond
	ms = time.Millisecond
)

// queueing never syncs.
func queueing(share float64, kernel time.Duration) sim.Job {
	return sim.Job{Share: share, Steps: []sim.Step{{Kernel: kernel}}}
}

// bursting launches count kernels, syncs, and works on the host for the gap.
func bursting(share float64, count int, kernel, gap time.Duration) sim.Job {
	steps := slices.Repeat([]sim.Step{{Kernel: kernel}}, count)
	steps[0].Host, steps[count-1].Sync = gap, true
	return sim.Job{Share: share, Steps: steps}
}

func (b *bench) shares() error {
	for _, mix := range []struct {
		name string
		jobs []sim.Job
	}{
		{"25/75, kernels 50 ms and 50 µs", []sim.Job{queueing(0.25, 50*ms), queueing(0.75, 50*us)}},
		{"25/75, kernels 200 µs and 20 ms, syncing", []sim.Job{bursting(0.25, 10, 200*us, 0), bursting(0.75, 1, 20*ms, 0)}},
		{"12.5/12.5/25/50, kernels 20 ms, 100 µs, 5 ms, 1 ms", []sim.Job{
			queueing(0.125, 20*ms), queueing(0.125, 100*us), bursting(0.25, 1, 5*ms, 0), bursting(0.5, 8, ms, 0)}},
	} {
		uses, err := b.watch(setup{}, 20*time.Second, mix.jobs...)
		if err != nil {
			return err
		}
		var figures []string
		met := true
		for i, use := range uses {
			figures = append(figures, fmt.Sprintf("%.1f", 100*use.Busy))
			met = met && math.Abs(use.Busy-mix.jobs[i].Share) <= 0.03
		}
		b.target("emulated", "shares "+mix.name, strings.Join(figures, "/")+"%", "within 3 points", met)
	}
	for name, neighbour := range map[string]sim.Job{"its like": bursting(0.25, 8, 500*us, 0), "one that never does": queueing(0.25, 2*ms)} {
		uses, err := b.watch(setup{}, 10*time.Second, bursting(0.75, 8, 500*us, 0), neighbour)
		if err != nil {
			return err
		}
		b.target("emulated", "a 75% job that syncs after 8 kernels of 500 µs, beside "+name, percent(uses[0].Busy), "at least 72%", uses[0].Busy >= 0.72)
	}
	return nil
}

// greedy compares with stock shards, under which each process gets an even part of the GPU.
func (b *bench) greedy() error {
	neighbour := sim.Neighbour{Share: 0.25, Nodes: 1, Processes: 8, Threads: 1, Streams: 1, Kernel: 2 * ms}
	got := map[bool]float64{}
	for _, bare := range []bool{true, false} {
		err := b.with(setup{bare: bare, switchCost: dearSwitch}, []sim.Job{queueing(0.75, 2*ms)}, func(r *rig.Rig, _ []*rig.Job) error {
			if _, err := r.StartNeighbour(neighbour, 0, rig.Collective{}); err != nil {
				return err
			}
			time.Sleep(settling)
			uses, err := r.Watch(b.scaled(10 * time.Second))
			if err == nil {
				got[bare] = uses[0].Busy
			}
			return err
		})
		if err != nil {
			return err
		}
	}
	b.target("emulated", "a 75% job beside a 25% job of eight busy processes",
		fmt.Sprintf("%s (no scheduler: %s)", percent(got[false]), percent(got[true])), "at least 71%", got[false] >= 0.71)
	return nil
}

func (b *bench) alone() error {
	job := queueing(0.25, 2*ms)
	uses, err := b.watch(setup{}, 5*time.Second, job)
	if err != nil {
		return err
	}
	b.target("emulated", "a 25% job alone", percent(uses[0].Busy), "at least 97%", uses[0].Busy >= 0.97)

	job.Limit = 0.5
	if uses, err = b.watch(setup{}, 5*time.Second, job); err != nil {
		return err
	}
	b.target("emulated", "the same with a limit of 50%", percent(uses[0].Busy), "47 to 53%", math.Abs(uses[0].Busy-0.5) <= 0.03)
	return nil
}

func (b *bench) latency() error {
	for _, switchCost := range switchCosts {
		for _, processes := range []int{1, 8} {
			times, err := b.answerTimes(setup{switchCost: switchCost}, processes)
			if err != nil {
				return err
			}
			bare, err := b.answerTimes(setup{switchCost: switchCost, bare: true}, processes)
			if err != nil {
				return err
			}
			median, tail := times[len(times)/2], times[len(times)*99/100]
			b.target("emulated", fmt.Sprintf("5 ms requests beside %d busy processes, switches of %v", processes, switchCost),
				fmt.Sprintf("%.1f and %.1f ms (no scheduler: median %.1f)", median.Seconds()*1000, tail.Seconds()*1000, bare[len(bare)/2].Seconds()*1000),
				"median 12 ms, 99th percentile 25 ms", median <= 12*ms && tail <= 25*ms)
		}
	}
	return nil
}

func (b *bench) answerTimes(s setup, processes int) (times []time.Duration, err error) {
	err = b.with(s, nil, func(r *rig.Rig, _ []*rig.Job) error {
		busy := sim.Neighbour{Share: 0.5, Nodes: 1, Processes: processes, Threads: 1, Streams: 1, Kernel: 2 * ms, SyncEvery: 8}
		if _, err := r.StartNeighbour(busy, 0, rig.Collective{}); err != nil {
			return err
		}
		time.Sleep(settling)
		server, err := r.Start(bursting(0.5, 5, ms, 50*ms))
		if err != nil {
			return err
		}
		time.Sleep(b.scaled(10 * time.Second))
		if times = server.Bursts(); len(times) == 0 {
			return errors.New("no burst finished")
		}
		slices.Sort(times)
		return nil
	})
	return times, err
}

func (b *bench) metering() error {
	for _, c := range []struct {
		name string
		job  sim.Job
	}{
		{"5 ms bursts", bursting(0.5, 5, ms, 20*ms)},
		{"a sync after each 100 µs", bursting(0.5, 1, 100*us, 400*us)},
		{"100 µs a ms, never syncing", sim.Job{Share: 0.5, Steps: []sim.Step{{Host: ms, Kernel: 100 * us}}}},
	} {
		for company, jobs := range [][]sim.Job{{c.job}, {c.job, queueing(0.5, 2*ms)}} {
			uses, err := b.watch(setup{}, 3*time.Second, jobs...)
			if err != nil {
				return err
			}
			note("emulated", fmt.Sprintf("busy with %d saturating neighbours: %s", company, c.name),
				fmt.Sprintf("metered %s, true %s", percent(uses[0].Metered), percent(uses[0].Busy)))
		}
	}
	return nil
}

// launchCost takes the least of several runs on each side, since noise only adds time.
func (b *bench) launchCost() error {
	for _, threads := range []int{1, 8} {
		costs := map[bool][]float64{}
		for run := range 10 {
			bare := run%2 == 0
			err := b.with(setup{bare: bare}, nil, func(r *rig.Rig, _ []*rig.Job) error {
				command, _, err := r.Command(sim.Job{Share: 0.25}, "launches", strconv.Itoa(threads))
				if err != nil {
					return err
				}
				time.Sleep(timeslice.Tick) // for the scheduler's first order
				output, err := command.Output()
				if err != nil {
					return err
				}
				cost, err := strconv.ParseFloat(strings.TrimSpace(string(output)), 64)
				costs[bare] = append(costs[bare], cost)
				return err
			})
			if err != nil {
				return err
			}
		}
		alone, with := costs[true], costs[false]
		added := slices.Min(with) - slices.Min(alone)
		b.target("emulated", fmt.Sprintf("added to a launch, launching threads: %d", threads),
			fmt.Sprintf("%.1f ns (runs of %.0f to %.0f ns alone, %.0f to %.0f with)", added, slices.Min(alone), slices.Max(alone), slices.Min(with), slices.Max(with)),
			"at most 20 ns", added <= 20)
	}
	return nil
}

// schedulerCost measures this process, which does nothing else meanwhile.
func (b *bench) schedulerCost() error {
	const gpus, jobsEach = 8, 7
	var fill func(left int) error
	fill = func(left int) error {
		if left > 0 {
			jobs := slices.Repeat([]sim.Job{queueing(0.125, 5*ms)}, jobsEach)
			return b.with(setup{}, jobs, func(*rig.Rig, []*rig.Job) error { return fill(left - 1) })
		}
		time.Sleep(2 * time.Second)
		length := b.scaled(4 * time.Second)
		before := cpuTime()
		time.Sleep(length)
		note("emulated", fmt.Sprintf("schedulers of %d GPUs with %d busy jobs", gpus, gpus*jobsEach),
			percent((cpuTime()-before).Seconds()/length.Seconds())+" of a core")
		return nil
	}
	return fill(gpus)
}

func cpuTime() time.Duration {
	var used unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_PROCESS_CPUTIME_ID, &used) // cannot fail for this clock
	return time.Duration(used.Nano())
}

func percent(fraction float64) string { return fmt.Sprintf("%.1f%%", 100*fraction) }
