package meter

import (
	"math"
	"math/bits"
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Lease is how long an Order stands unless it is renewed, and so how long a dead agent can hold a job.
const Lease = 250 * time.Millisecond

// Activity is what the scheduler needs to know of a job. Its times and counts are cumulative.
type Activity struct {
	Pending  time.Duration // with unfinished launches in any process
	Contexts time.Duration // the same, summed over processes
	Launches uint64
	Bursts   uint64
	Merged   time.Duration // the latest run of bursts with gaps of at most 2 ms
	Wanting  bool          // it has work on the GPU, has just launched, or waits to
}

// Order is the scheduler's word to all of a job's processes.
type Order struct {
	Hold  bool          // launches wait
	Quota time.Duration // bounds the work that may be queued; 0 is no bound
	Ring  bool          // touch the page's file on falling idle
	Call  bool          // and on starting a burst
	Rest  time.Duration // with a Quota, the pause that the job makes for each launch
}

// Waits is the scheduler's account of the time since its last Order.
type Waits struct {
	Behind      time.Duration // pending while a neighbour ran
	Held        time.Duration
	Lost        time.Duration // the part of those two that the job will not make up
	BehindShare float64       // of recent pending time; the job shortens the bursts that it records by this
}

// Activity makes no system call.
func (p *Page) Activity() (Activity, error) {
	var activity Activity
	err := p.access(func(l *layout) { activity = l.activity() })
	return activity, err
}

func (l *layout) activity() Activity {
	activity := Activity{
		Pending:  duration(l.pendingNs.Load()),
		Contexts: duration(l.contextNs.Load()),
		Launches: l.launches.Load(),
		Bursts:   l.burstsEnded.Load(),
		Merged:   duration(l.mergedNs.Load()),
	}
	// The last sample stands until the next, unless the job is stopped or dead.
	age := max(monotonic()-duration(l.sampledAt.Load()), 0)
	if age > staleTime {
		return activity
	}
	wanting, processes := l.masks.wanting.Load(), bits.OnesCount64(l.masks.pending.Load())
	for i := range (l.slotsInUse() - 1) / 64 {
		wanting |= l.moreMasks[i].wanting.Load()
		processes += bits.OnesCount64(l.moreMasks[i].pending.Load())
	}
	activity.Wanting = wanting != 0
	if processes > 0 {
		activity.Pending += age
		activity.Contexts += age * time.Duration(processes)
	}
	return activity
}

// Command gives an order for the next Lease and adds to the job's waits. The zero Order frees the job.
func (p *Page) Command(order Order, waits Waits) error {
	var gate uint32
	if order.Hold {
		gate |= gateHold
	}
	if order.Quota > 0 {
		gate |= gatePace
	}
	if order.Ring {
		gate |= gateRing
	}
	if order.Call {
		gate |= gateCall
	}
	return p.access(func(l *layout) {
		l.restNs.Store(uint64(order.Rest))
		l.behindNs.Add(uint64(waits.Behind))
		l.lostNs.Add(uint64(waits.Lost))
		l.heldNs.Add(uint64(waits.Held))
		l.behindPermille.Store(uint64(waits.BehindShare * 1000))
		l.quotaNs.Store(uint64(order.Quota))
		l.leaseUntil.Store(uint64(monotonic() + Lease))
		if l.gate.Swap(gate)&gateHold != 0 && !order.Hold {
			wakeAll(&l.gate)
		}
	})
}

// wakeAll ignores errors, since waiters look again by themselves.
func wakeAll(futex *atomic.Uint32) {
	const futexWake = 1
	_, _, _ = unix.Syscall(unix.SYS_FUTEX, uintptr(unsafe.Pointer(futex)), futexWake, math.MaxInt32)
}

// Go's monotonic clock is CLOCK_MONOTONIC from another origin, and reading it needs no system call.
var origin, originNs = findOrigin()

func findOrigin() (time.Time, time.Duration) {
	for {
		var now unix.Timespec
		before := time.Now()
		_ = unix.ClockGettime(unix.CLOCK_MONOTONIC, &now) // cannot fail for this clock
		if time.Since(before) < 200*time.Microsecond {
			return before, time.Duration(now.Nano())
		}
	}
}

func monotonic() time.Duration { return originNs + time.Since(origin) }
