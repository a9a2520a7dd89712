package meter

import (
	"errors"
	"fmt"
	"math"
	"time"
)

// Reading is what a job has done since its page was created.
type Reading struct {
	Attached  bool // a CUDA process has used the page; without one, the rest is unknown
	Processes int  // live processes that have made a context
	// Coupled says that the job's kernels were seen to wait for each other, so that its processes do not take turns.
	Coupled bool

	Launches uint64
	// Busy is the time during which any of the job's processes had unfinished launches, less what
	// the time-slice scheduler found it to have spent behind a neighbour.
	Busy   time.Duration
	Waited time.Duration // held back, or behind a neighbour; known only under that scheduler
	// Lost is how much further the job would have got alone. It is less than Waited where the host runs ahead of the GPU.
	Lost time.Duration

	Bursts, Gaps [Buckets]uint64

	MemoryUsed, MemoryPeak uint64
	MemoryExcess           uint64 // the part of MemoryUsed that the driver took by itself: see Measure
	Refusals               uint64
	LargestRefused         uint64 // the job's total that a refused allocation would have needed
	GaveUp                 bool   // a process was refused memory, and has failed or not allocated since
}

// Read returns the job's counts, and puts back any setting that the job has overwritten.
// After ErrDamaged the page has been mended, but its counts may have started again.
func (p *Page) Read() (Reading, error) {
	var reading Reading
	var intact bool
	err := p.access(func(l *layout) {
		if intact = l.magic.Load() == pageMagic; intact {
			p.settings.write(l)
			reading = p.read(l)
		}
	})
	if err == nil && !intact {
		err = fmt.Errorf("%s: %w", p.path, ErrDamaged)
	}
	if errors.Is(err, ErrDamaged) {
		return Reading{}, errors.Join(err, p.restore())
	}
	return reading, err
}

func (p *Page) read(l *layout) Reading {
	// The scheduler's share of the sum comes a moment after the job's, so Busy could dip.
	behind := duration(l.behindNs.Load())
	p.busy = max(p.busy, l.activity().Pending-behind)
	reading := Reading{
		Attached:       l.attached.Load() != 0,
		Launches:       l.launches.Load(),
		Busy:           p.busy,
		Waited:         behind + duration(l.heldNs.Load()),
		Lost:           duration(l.lostNs.Load()),
		Refusals:       l.refusals.Load(),
		LargestRefused: l.largestRefused.Load(),
		GaveUp:         l.stoppedProcesses.Load() > 0,
	}
	for i := range Buckets {
		reading.Bursts[i], reading.Gaps[i] = l.bursts[i].Load(), l.gaps[i].Load()
	}
	holdings := p.holdings(l)
	reading.Processes, reading.MemoryUsed, reading.MemoryExcess = holdings.processes, holdings.total, holdings.excess
	reading.Coupled = duration(l.coupledUntil.Load()) > monotonic()
	reading.MemoryPeak = max(l.memoryPeak.Load(), reading.MemoryUsed)
	return reading
}

// duration bounds a count of nanoseconds so that sums of a few cannot overflow.
func duration(ns uint64) time.Duration { return time.Duration(min(ns, math.MaxInt64/4)) }
