package gpu

import (
	"errors"
	"fmt"
	"sync/atomic"
	"time"
)

// ErrHung means that the driver did not answer in time, or is still stuck in an earlier call of the same kind.
var ErrHung = errors.New("a call to NVML hangs")

// deadlines say how long each kind of call may take.
type deadlines struct {
	session time.Duration // Without persistence mode, starting NVML wakes every GPU in turn.
	read    time.Duration
	inspect time.Duration // Listing MIG instances can queue behind another program's change to them.
	change  time.Duration
}

var usualDeadlines = deadlines{session: 2 * time.Minute, read: 2 * time.Second, inspect: 10 * time.Second, change: 30 * time.Second}

// lane carries one kind of call to one GPU, one call at a time. A call into the driver cannot be
// cancelled, so one that hangs keeps its thread and its lane, and later calls of that kind fail at once.
type lane struct {
	deadline time.Duration
	slot     chan struct{}
	due      atomic.Pointer[time.Time] // when the call in progress must end
}

func newLane(deadline time.Duration) *lane {
	return &lane{deadline: deadline, slot: make(chan struct{}, 1)}
}

// enter waits for the lane, at most until the call in it is overdue, and returns the new call's deadline.
func (l *lane) enter() (due time.Time, entered bool) {
	select {
	case l.slot <- struct{}{}:
	default:
		patience := l.deadline
		if earlier := l.due.Load(); earlier != nil {
			patience = time.Until(*earlier)
		}
		select {
		case l.slot <- struct{}{}:
		case <-time.After(patience):
			return time.Time{}, false
		}
	}
	due = time.Now().Add(l.deadline)
	l.due.Store(&due)
	return due, true
}

func (l *lane) leave() {
	l.due.Store(nil)
	<-l.slot
}

// call is work that runs in a lane.
type call[T any] struct {
	due  time.Time
	done chan struct{} // nil if the call never got its lane

	// The first to set claimed decides whether the caller has the outcome or has given up.
	claimed atomic.Bool
	value   T
	err     error
}

// start begins work in the lane. If work succeeds after its caller has given up, undo is given its result.
func start[T any](l *lane, work func() (T, error), undo func(T)) *call[T] {
	c := &call[T]{}
	var entered bool
	if c.due, entered = l.enter(); !entered {
		return c
	}
	c.done = make(chan struct{})
	go func() {
		c.value, c.err = work()
		if abandoned := !c.claimed.CompareAndSwap(false, true); abandoned && c.err == nil && undo != nil {
			undo(c.value)
		}
		l.leave()
		close(c.done)
	}()
	return c
}

// ready waits for up to patience, and tells whether result would now return at once.
func (c *call[T]) ready(patience time.Duration) bool {
	if c.done == nil {
		return true
	}
	left := time.Until(c.due)
	select {
	case <-c.done:
		return true
	case <-time.After(min(patience, left)):
		return left <= patience
	}
}

// result waits for the outcome until the deadline. It may be called once.
func (c *call[T]) result(operation string) (T, error) {
	if c.done != nil && !c.claimed.Load() {
		c.ready(time.Until(c.due))
	}
	if c.done == nil || c.claimed.CompareAndSwap(false, true) {
		var none T
		return none, fmt.Errorf("%s: %w", operation, ErrHung)
	}
	<-c.done
	return c.value, c.err
}

// ask runs work in the lane, and waits for it until the lane's deadline.
func ask[T any](l *lane, operation string, work func() (T, error)) (T, error) {
	return start(l, work, nil).result(operation)
}

// do is ask for work that has no result.
func do(l *lane, operation string, work func() error) error {
	_, err := ask(l, operation, func() (struct{}, error) { return struct{}{}, work() })
	return err
}

// lanes are one GPU's. They are apart so that a reading that hangs, say, keeps no job from getting its instance.
type lanes struct {
	read, query, mode, limit, samplers, inspect, change *lane
}

func newLanes(d deadlines) lanes {
	return lanes{
		read: newLane(d.read), query: newLane(d.read), mode: newLane(d.read), limit: newLane(d.read), samplers: newLane(d.read),
		inspect: newLane(d.inspect), change: newLane(d.change),
	}
}
