package guestrule

import "time"

const (
	// Quiet is how long the owners must have left the GPU idle before its guest may launch.
	// The gaps within a step of training are shorter.
	Quiet = 20 * time.Millisecond
	// Queue is about how much work a guest may have queued, but never less than two kernels.
	Queue = 2 * time.Millisecond
	// Budget is the part of the owners' time that a guest may cost them.
	Budget = 0.015
	// savings is for how long an unused budget is kept.
	savings = 500 * time.Millisecond
	// handover covers the GPU's switches to the owner and back, and the time that it takes to hold a guest.
	handover = time.Millisecond
)

// Moment is what is seen of one GPU. Its times are on one clock.
type Moment struct {
	Now time.Duration
	// OwnersBusy says that an owner has unfinished work, and OwnersSeen when one last had or launched any.
	OwnersBusy bool
	OwnersSeen time.Duration
	// GuestBusy says that the guest has unfinished work.
	GuestBusy bool
}

// Turns decides when a guest may launch. A kernel cannot be cut short, so the owners lose some time
// whenever they come back to a GPU on which a guest runs. The guest pays for that by staying out,
// which keeps the loss within Budget however long its kernels are. The zero value holds the guest.
type Turns struct {
	running, draining bool
	since             time.Duration // of the last moment
	paidUntil         time.Duration
}

// Verdict is what to do with the guest.
type Verdict struct {
	Run  bool
	Lost time.Duration // by the owners since the last moment, at most
	// Soon is when to look again, if that is due before anything happens; 0 otherwise.
	Soon time.Duration
}

// Step takes in the next moment.
func (t *Turns) Step(m Moment) (v Verdict) {
	quietAt := m.OwnersSeen + Quiet
	wanted := m.OwnersBusy || m.Now < quietAt
	switch {
	case t.running && wanted && m.GuestBusy:
		v.Lost = handover + m.Now - min(max(m.OwnersSeen, t.since), m.Now)
		t.draining = true
	case t.draining:
		v.Lost, t.draining = m.Now-t.since, m.GuestBusy && wanted
	}
	t.paidUntil = max(t.paidUntil, m.Now-savings) + time.Duration(float64(v.Lost)/Budget)
	t.running, t.since = !wanted && m.Now >= t.paidUntil, m.Now
	v.Run = t.running
	if t.draining {
		v.Soon = time.Millisecond / 2
	} else if !t.running && !m.OwnersBusy {
		v.Soon = max(quietAt, t.paidUntil) - m.Now
	}
	return v
}
