// Package relay stands between the pages of one GPU's owners and that of its guest, which belong to
// different users. It lets the guest launch while the owners are idle, and tells them of its memory.
package relay

import (
	"context"
	"sync"
	"time"

	"cotenant/agent/internal/guestrule"
	"cotenant/agent/internal/loop"
	"cotenant/agent/meter"
)

const (
	// tick bounds how late the owners' rest is seen. Their return is heard at once.
	tick = 10 * time.Millisecond
	// bellRest keeps an owner that rings in a loop from taking a core.
	bellRest = 200 * time.Microsecond
	// loneQueue is the work that a guest may queue on a GPU with no owner. One that arrives may wait for it once.
	loneQueue = 100 * time.Millisecond
)

// Guest is the job that uses the owners' idle time.
type Guest struct {
	Page  *meter.Page
	JobID uint32
	// Lasts is the longest that it may hold memory after the relay's last step.
	Lasts time.Duration
}

// Account is what has happened since the last one was taken.
type Account struct {
	Elapsed time.Duration
	Ran     time.Duration // The guest had work on the GPU.
	Gained  time.Duration // It had, and the GPU had owners.
	Held    time.Duration // It wanted to launch, and might not.
	Lost    time.Duration // by the owners, at most

	Overstayed bool // Its kernels ran on for too long after an owner's launch.
}

type owner struct {
	page  *meter.Page
	place int // of the GPU among the job's
	watch int
}

// Relay serves one GPU. It is safe for concurrent use, and never waits for a job.
type Relay struct {
	wake      loop.Signal
	onWanting func()

	mu     sync.Mutex
	bell   *meter.Bell // is nil unless Run runs
	owners []owner
	visit  *visit // is nil with no guest
}

type visit struct {
	Guest
	turns   guestrule.Turns
	account Account
	barred  bool
	gone    bool
	wanted  bool
	extra   int64 // what the driver holds for it, less the interposer's count

	began, stepped, pending time.Duration
	held                    bool
	invited                 bool // The owners are to ring at their next launch.
}

// New makes a relay. onWanting is called, and must not block, when one side waits for the other's memory.
func New(onWanting func()) *Relay { return &Relay{wake: loop.NewSignal(), onWanting: onWanting} }

// Run steps until ctx ends. The guest is held from meter.Lease after that.
func (r *Relay) Run(ctx context.Context) error {
	bell, err := meter.NewBell(bellRest, func() { r.change(func() {}) })
	if err != nil {
		return err
	}
	defer bell.Close()
	r.change(func() {
		r.bell = bell
		for i := range r.owners {
			r.listenTo(&r.owners[i])
		}
	})
	defer r.change(func() { r.bell = nil })
	for pause := time.Duration(0); r.wake.Wait(ctx, pause); {
		r.mu.Lock()
		pause = r.step()
		r.mu.Unlock()
	}
	return nil
}

// change takes effect on the pages before it returns.
func (r *Relay) change(apply func()) {
	r.mu.Lock()
	defer r.mu.Unlock()
	apply()
	if r.visit != nil {
		r.step()
		r.wake.Raise()
	}
}

// listenTo leaves the watch below 0 if it fails. The guest is then held, since the owner could not call it off.
func (r *Relay) listenTo(o *owner) { o.watch, _ = r.bell.Watch(o.page) }

// AddOwner puts a job before the guest. place is the GPU's in the page's Settings.Cards. What an earlier
// agent told it is left to lapse, since that guest may hold memory and not have been picked up yet.
func (r *Relay) AddOwner(page *meter.Page, place int) {
	r.change(func() {
		o := owner{page: page, place: place}
		r.listenTo(&o)
		r.owners = append(r.owners, o)
	})
}

// RemoveOwner lets go of a page, if the relay has it.
func (r *Relay) RemoveOwner(page *meter.Page) {
	r.change(func() {
		for i, o := range r.owners {
			if o.page == page {
				r.bell.Forget(o.watch)
				r.owners = append(r.owners[:i], r.owners[i+1:]...)
				return
			}
		}
	})
}

// Admit takes the GPU's guest. It is barred at first.
func (r *Relay) Admit(guest Guest) {
	r.change(func() {
		activity, _ := guest.Page.Activity()
		now := meter.Now()
		r.visit = &visit{Guest: guest, barred: true, began: now, stepped: now, pending: activity.Pending}
	})
}

// Dismiss lets go of the guest, and tells the owners that it has gone.
func (r *Relay) Dismiss() (last Account) {
	r.Set(Standing{Barred: true, Gone: true})
	last = r.Account()
	r.change(func() { r.visit = nil })
	return last
}

// Standing is what only the driver can tell of a guest.
type Standing struct {
	Barred bool  // It may not launch, whatever the owners do.
	Gone   bool  // It is leaving, and holds no memory any more.
	Extra  int64 // the bytes that it holds by the driver's count, less its page's Footprint
}

// Set gives the guest's standing.
func (r *Relay) Set(standing Standing) {
	r.change(func() {
		if v := r.visit; v != nil {
			v.barred, v.gone, v.extra = standing.Barred, standing.Gone, standing.Extra
		}
	})
}

// MemoryIsWanted tells whether an owner has waited for the guest's memory, or the guest for what an owner has taken.
func (r *Relay) MemoryIsWanted() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.visit != nil && r.visit.wanted
}

// Account starts a new one.
func (r *Relay) Account() (account Account) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.visit != nil {
		account, r.visit.account = r.visit.account, Account{}
	}
	return account
}

// step returns how long the next may wait. The caller holds r.mu.
func (r *Relay) step() (pause time.Duration) {
	v := r.visit
	if v == nil {
		return time.Hour
	}
	moment, wanted := r.meetOwners(v)
	var company meter.Company
	if len(r.owners) > 0 {
		company.Lasts = v.Lasts
	}
	own, _ := v.Page.Meet(0, company) // With a damaged page, it cannot be let run either.
	activity, _ := v.Page.Activity()
	moment.GuestBusy = own.Busy && activity.Wanting
	moment.Now = meter.Now()
	if !v.wanted && max(wanted, own.Wanted) > v.began {
		v.wanted = true
		r.onWanting()
	}

	verdict := v.turns.Step(moment)
	v.account.Overstayed = v.account.Overstayed || verdict.Overstays
	runs := verdict.Run && !v.barred && r.bell != nil
	if runs && !v.invited { // The guest is let go only once the owners know to ring.
		v.invited = true
		v.account.Lost += verdict.Lost
		return r.step()
	}
	v.invited = runs
	order := meter.Order{Hold: !runs, Quota: 2 * guestrule.Queue}
	if len(r.owners) == 0 {
		order.Quota = 2 * loneQueue
	}
	held := v.settle(moment.Now, activity, verdict.Lost, len(r.owners) > 0)
	_ = v.Page.Command(order, meter.Waits{Held: held, Lost: held})
	v.held = order.Hold
	if verdict.Soon > 0 {
		return min(verdict.Soon, tick)
	}
	return tick
}

// meetOwners tells each owner of the guest, and returns what they do and when one last waited for its memory.
func (r *Relay) meetOwners(v *visit) (moment guestrule.Moment, wanted time.Duration) {
	company := meter.Company{}
	if !v.gone && len(r.owners) > 0 {
		bytes := int64(v.Page.Footprint())
		if bytes > 0 { // What the driver added has gone with its processes.
			bytes = max(bytes+v.extra, 0)
		}
		company = meter.Company{Lasts: v.Lasts, GuestJob: v.JobID, GuestBytes: uint64(bytes), GuestRuns: v.invited}
	}
	for _, o := range r.owners {
		use, err := o.page.Meet(o.place, company)
		moment.OwnersBusy = moment.OwnersBusy || use.Busy || err != nil || o.watch < 0
		moment.OwnersSeen, moment.OwnersCame = max(moment.OwnersSeen, use.Used), max(moment.OwnersCame, use.Came)
		wanted = max(wanted, use.Wanted)
	}
	return moment, wanted
}

// settle adds the time since the last step to the account, and returns for how much of it the guest was held.
func (v *visit) settle(now time.Duration, activity meter.Activity, lost time.Duration, hasOwners bool) (held time.Duration) {
	elapsed := now - v.stepped
	// The page's count runs ahead of its samples, and may step back.
	ran := min(max(activity.Pending-v.pending, 0), elapsed)
	v.stepped, v.pending = now, max(v.pending+ran, activity.Pending-meter.Lease)
	if v.held && activity.Wanting {
		held = elapsed - ran
	}
	v.account.Elapsed += elapsed
	v.account.Ran += ran
	v.account.Held += held
	v.account.Lost += lost
	if hasOwners {
		v.account.Gained += ran
	}
	return held
}
