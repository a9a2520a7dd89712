package main

import (
	"context"
	"errors"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sync/semaphore"

	"cotenant/agent/timeslice/sim"
	"cotenant/sandbox/bench/rig"
	"cotenant/sandbox/emu"
)

// settling is how long a neighbour has the GPU to itself first, to queue all that it can.
const settling = time.Second

// trial is one run of a generated neighbour. Its errors are in parts of the GPU, and above 0 is bad.
type trial struct {
	seed       int
	kind       trialKind
	switchCost time.Duration
	neighbour  sim.Neighbour

	shareError, meterError float64
}

type trialKind string

const (
	beside     trialKind = "beside"
	underLimit trialKind = "limit"
	underMPS   trialKind = "mps"
)

// trials runs every neighbour beside a saturating job, and every other one also under a limit or an MPS cap.
func (b *bench) trials() ([]*trial, error) {
	var seeds []int
	for field := range strings.FieldsFuncSeq(b.onlySeeds, func(r rune) bool { return r == ',' }) {
		seed, err := strconv.Atoi(field)
		if err != nil {
			return nil, fmt.Errorf("-only-seeds takes numbers: %w", err)
		}
		seeds = append(seeds, seed)
	}
	for seed := b.firstSeed; b.onlySeeds == "" && seed < b.firstSeed+b.seeds; seed++ {
		seeds = append(seeds, seed)
	}
	var trials []*trial
	for _, seed := range seeds {
		kinds := [][]trialKind{{beside, underLimit}, {beside}, {beside, underMPS}, {beside}}[seed/2%4]
		for _, kind := range kinds {
			trials = append(trials, &trial{seed: seed, kind: kind, switchCost: switchCosts[seed%2], neighbour: sim.Generate(uint64(seed))})
		}
	}
	return trials, nil
}

// cost is a rough measure of the CPU that a trial takes, in parts of -at-once. The emulator spins for short kernels.
func (t *trial) cost() int {
	if t.neighbour.Kernel < 100*us || t.neighbour.Launch() < 300*us {
		return 3
	}
	return 1 + t.neighbour.Processes/8
}

func (b *bench) neighbours() error {
	trials, err := b.trials()
	if err != nil {
		return err
	}
	room := semaphore.NewWeighted(int64(b.atOnce))
	running, ctx := errgroup.WithContext(context.Background())
	for _, t := range trials {
		cost := int64(min(t.cost(), b.atOnce))
		if room.Acquire(ctx, cost) != nil {
			break
		}
		running.Go(func() error {
			defer room.Release(cost)
			return b.runTrial(t)
		})
	}
	if err := running.Wait(); err != nil {
		return err
	}
	b.judge(trials)
	return nil
}

func (b *bench) runTrial(t *trial) error {
	n, limit, length := t.neighbour, 0.0, 10*time.Second
	switch t.kind {
	case underLimit:
		limit = n.Share
	case underMPS: // A kernel takes longer on a part of the threads.
		length = max(length, time.Duration(2*float64(n.Launch())/n.Share))
	}
	return b.with(setup{switchCost: t.switchCost, mps: t.kind == underMPS}, nil, func(r *rig.Rig, _ []*rig.Job) error {
		if _, err := r.StartNeighbour(n, limit, rig.Collective{}); err != nil {
			return err
		}
		time.Sleep(settling)
		if t.kind == beside {
			if _, err := r.Start(queueing(1-n.Share, 2*ms)); err != nil {
				return err
			}
		}
		uses, err := r.Watch(b.scaled(length))
		if err != nil {
			return err
		}
		t.shareError = uses[0].Work - n.Share
		if t.kind == beside {
			t.shareError = uses[0].Busy/(uses[0].Busy+uses[1].Busy) - n.Share
		}
		for _, use := range uses {
			t.meterError = max(t.meterError, math.Abs(use.Metered-use.Busy))
		}
		if b.verbose || t.shareError > 0.04 || t.meterError > 0.05 {
			note("emulated", fmt.Sprintf("seed %d, %s, %v: %v:", t.seed, t.kind, t.switchCost, n),
				fmt.Sprintf("over %s, meter %s, %.2f", points(t.shareError), points(t.meterError), uses))
		}
		return nil
	})
}

func (b *bench) judge(trials []*trial) {
	over := map[trialKind][]float64{}
	var meterErrors []float64
	for _, t := range trials {
		over[t.kind] = append(over[t.kind], t.shareError)
		meterErrors = append(meterErrors, t.meterError)
	}
	report := func(what string, sizes []float64, worst, median float64) {
		if len(sizes) == 0 {
			return
		}
		slices.Sort(sizes)
		within, _ := slices.BinarySearch(sizes, worst)
		figure := fmt.Sprintf("worst %s, median %s; %d of %d within", points(slices.Max(sizes)), points(sizes[len(sizes)/2]), within, len(sizes))
		b.target("emulated", what, figure, points(worst), within == len(sizes) && sizes[len(sizes)/2] <= median)
	}
	report("a saturating job under its share, beside generated neighbours", over[beside], 0.04, 0.02)
	report("a generated job over its limit", over[underLimit], 0.04, 0.04)
	report("a generated job over its MPS cap", over[underMPS], 0.04, 0.04)
	report("reported busy against the true figure", meterErrors, 0.05, 0.05)
}

func points(fraction float64) string { return fmt.Sprintf("%.1f points", 100*fraction) }

// collectives runs a job on two nodes whose ranks wait for each other, beside a saturating job on each.
func (b *bench) collectives() error {
	for _, shape := range []struct {
		kernel time.Duration
		every  int
	}{{5 * ms, 1}, {500 * us, 8}, {100 * us, 200}, {100 * us, 1}} {
		bare, err := b.runRanks(true, shape.kernel, shape.every)
		if err != nil {
			return err
		}
		uses, err := b.runRanks(false, shape.kernel, shape.every)
		if err != nil {
			return err
		}
		part := func(uses []rig.Use) float64 { return uses[1].Busy / (uses[0].Busy + uses[1].Busy) }
		b.target("emulated", fmt.Sprintf("a 75%% job beside two nodes' ranks that meet after %d kernels of %v", shape.every, shape.kernel),
			fmt.Sprintf("%s, and the ranks work for %s (no scheduler: %s and %s)", percent(part(uses)), percent(uses[0].Work), percent(part(bare)), percent(bare[0].Work)),
			"at least 71%", part(uses) >= 0.71)
	}
	return nil
}

// runRanks gives the use of the rank and of its neighbour on the first node.
func (b *bench) runRanks(bare bool, kernel time.Duration, every int) (uses []rig.Use, err error) {
	dir, err := os.MkdirTemp("", "fabric")
	if err != nil {
		return nil, err
	}
	defer os.RemoveAll(dir)
	s := setup{bare: bare, switchCost: dearSwitch, fabric: filepath.Join(dir, "fabric")}
	rank := sim.Neighbour{Share: 0.25, Nodes: 2, Processes: 1, Threads: 1, Streams: 1, Kernel: kernel}
	start := func(r *rig.Rig) error {
		if _, err := r.StartNeighbour(rank, 0, rig.Collective{Kernel: emu.CollectiveKernel(1, 2, kernel), Every: every}); err != nil {
			return err
		}
		_, err := r.Start(queueing(0.75, 2*ms))
		return err
	}
	err = b.with(s, nil, func(first *rig.Rig, _ []*rig.Job) error {
		return b.with(s, nil, func(second *rig.Rig, _ []*rig.Job) error {
			if err := errors.Join(start(first), start(second)); err != nil {
				return err
			}
			time.Sleep(settling)
			uses, err = first.Watch(b.scaled(10 * time.Second))
			return err
		})
	})
	return uses, err
}
