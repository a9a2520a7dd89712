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
	// Debt is the most that a guest may have cost the owners and not yet paid for. Only kernels of about that length reach it.
	Debt = time.Second
	// savings is for how long an unused budget is kept.
	savings = 500 * time.Millisecond
	// switches covers the GPU's switches to the owner and back.
	switches = 500 * time.Microsecond
	// closeLook spaces the moments while both sides have work.
	closeLook = 500 * time.Microsecond
)

// Moment is what is seen of one GPU. Its times are on one clock.
type Moment struct {
	Now        time.Duration
	OwnersBusy bool          // An owner has unfinished work.
	OwnersSeen time.Duration // when one last had or launched any
	OwnersCame time.Duration // the first launch that ended their last rest
	GuestBusy  bool
}

// Turns decides when a guest may launch. A kernel cannot be cut short, so the owners lose some time
// whenever they come back to a GPU on which a guest runs. The guest pays for that by staying out,
// which keeps the loss within Budget however long its kernels are. The zero value is ready.
type Turns struct {
	overlap   bool // At the last moment, both sides had work.
	last      time.Duration
	paidUntil time.Duration
}

// Verdict is what to do with the guest.
type Verdict struct {
	Run  bool
	Lost time.Duration // by the owners since the last moment, at most
	// Overstays says that the guest is past its Debt. Holding its launches does not help the owners, so it must go.
	Overstays bool
	// Soon is when to look again, if that is due before anything happens; 0 otherwise.
	Soon time.Duration
}

// Step takes in the next moment.
func (t *Turns) Step(m Moment) (v Verdict) {
	quietAt := m.OwnersSeen + Quiet
	wanted := m.OwnersBusy || m.Now < quietAt
	switch {
	case t.overlap:
		v.Lost = m.Now - t.last
	case wanted && m.GuestBusy:
		v.Lost = switches + m.Now - min(max(m.OwnersCame, t.last), m.Now)
	}
	t.paidUntil = max(t.paidUntil, m.Now-savings) + time.Duration(float64(v.Lost)/Budget)
	t.overlap, t.last = wanted && m.GuestBusy, m.Now
	v.Run = !wanted && m.Now >= t.paidUntil
	v.Overstays = float64(t.paidUntil-m.Now)*Budget > float64(Debt)
	if t.overlap {
		v.Soon = closeLook
	} else if !v.Run && !m.OwnersBusy {
		v.Soon = max(quietAt, t.paidUntil) - m.Now
	}
	return v
}
