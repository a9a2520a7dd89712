package guestmode

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"cotenant/agent/internal/guestrule"
	"cotenant/agent/internal/loop"
	"cotenant/agent/internal/relay"
	"cotenant/agent/internal/roster"
	"cotenant/agent/jobdir"
	"cotenant/agent/meter"
	"cotenant/agent/share"
)

// timeToDie is how long a guest that has been killed may take to give its memory back.
const timeToDie = 7 * time.Second

// host is one card that takes guests.
type host struct {
	node    *roster.Roster
	card    *roster.Card
	relay   *relay.Relay
	inspect loop.Signal

	mu     sync.Mutex // comes before the relay's, and is never held across a call to Slurm or the driver
	owners map[*roster.Job]*owner
	visit  *visit // is nil with no guest
	counts share.GuestCounts
	// metered holds the processes that were seen to have the interposer, and says which are the guest's.
	// The driver may list one for a while after its end.
	metered map[int]bool
	busy    average // the owners' use of the card
}

type owner struct {
	canHost    bool
	reclaiming time.Duration // its page's count, as far as it is in its record
}

// visit is one guest's stay.
type visit struct {
	job  *roster.Job
	page *meter.Page

	standing relay.Standing
	hunger   guestrule.Hunger
	suspects []int // the processes that were of no known kind at the last inspection
	leaving  share.Departure
	killAt   time.Time
	revoked  bool
	credit   credit

	askedLimit atomic.Int64 // its time limit before the first credit, or 0
}

func newHost(node *roster.Roster, c *roster.Card) *host {
	h := &host{node: node, card: c, inspect: loop.NewSignal(), owners: map[*roster.Job]*owner{}, metered: map[int]bool{}}
	h.relay = relay.New(h.inspect.Raise)
	return h
}

func (h *host) relayLoop(ctx context.Context) {
	if err := h.relay.Run(ctx); err != nil {
		h.node.Log.WithField("gpu", h.card.UUID).WithError(err).Error("the GPU's guests are never let run")
	}
}

// admit is false if the card still has another guest. leaving is set for one that an earlier agent sent away.
func (h *host) admit(j *roster.Job, page *meter.Page, leaving share.Departure) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.visit != nil {
		return h.visit.job == j
	}
	grace := j.Settings.Guests.Grace
	h.visit = &visit{job: j, page: page, standing: relay.Standing{Barred: true}, leaving: leaving, killAt: time.Now().Add(grace)}
	h.relay.Admit(relay.Guest{Page: page, JobID: j.JobID, Lasts: jobdir.GuestTimeout + grace + timeToDie})
	h.inspect.Raise()
	return true
}

// dismiss returns the guest's own time limit, if that has been raised.
func (h *host) dismiss(j *roster.Job) (askedLimit time.Duration) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.visit != nil && h.visit.job == j {
		h.book(h.relay.Dismiss())
		askedLimit, h.visit = time.Duration(h.visit.askedLimit.Load()), nil
	}
	return askedLimit
}

func (h *host) addOwner(j *roster.Job, canHost bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.owners[j] != nil {
		return
	}
	h.owners[j] = &owner{canHost: canHost}
	if canHost {
		h.relay.AddOwner(j.Page(), slices.Index(j.Cards, h.card))
		if hosting := j.Record().Usage.Hosting; hosting != nil {
			h.owners[j].reclaiming = time.Duration(hosting.MemoryWaitSeconds * float64(time.Second))
		}
	} else if h.visit != nil {
		h.sendAway(share.Unwelcome, h.visit.job.Settings.Guests.Grace)
	}
	h.inspect.Raise()
}

func (h *host) removeOwner(j *roster.Job) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.owners[j] != nil {
		h.book(h.relay.Account())
		h.relay.RemoveOwner(j.Page())
		delete(h.owners, j)
	}
}

// keepsOut tells whether a guest holds memory that this owner could not wait for.
func (h *host) keepsOut(j *roster.Job) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.owners[j] != nil && !h.owners[j].canHost && h.visit != nil && !h.visit.standing.Gone
}

func (h *host) count(use func(*share.GuestCounts)) {
	h.mu.Lock()
	defer h.mu.Unlock()
	use(&h.counts)
}

// sendAway has the guest's steps warn it, end it and requeue it. A second call can only shorten its grace. The caller holds h.mu.
func (h *host) sendAway(why share.Departure, grace time.Duration) {
	v := h.visit
	if killAt := time.Now().Add(grace); v.leaving == "" || killAt.Before(v.killAt) {
		v.killAt = killAt
	}
	if v.leaving != "" {
		return
	}
	v.leaving = why
	if err := v.job.Dir.OrderToLeave(why, grace, farewell(v.job, why)); err != nil {
		v.job.Log.WithError(err).Error("the guest is left to go when its lease runs out")
	}
	recordDeparture(v.job, cmp.Or(v.job.Dir.Departure(), why))
}

// book adds an account to the card's counts, and to the records of the guest and the owners. The caller holds h.mu.
func (h *host) book(account relay.Account) {
	h.counts.GPUSeconds += account.Ran.Seconds()
	h.counts.GainedSeconds += account.Gained.Seconds()
	h.counts.OwnersLostSeconds += account.Lost.Seconds()
	if h.visit != nil {
		updateVisit(h.visit.job, func(visit *share.Visit) {
			visit.GPUSeconds += account.Ran.Seconds()
			visit.GainedSeconds += account.Gained.Seconds()
			visit.OwnersLostSeconds += account.Lost.Seconds()
		})
	}
	for j, o := range h.owners {
		if o.canHost {
			h.bookOwner(j, o, account)
		}
	}
}

func (h *host) bookOwner(j *roster.Job, o *owner, account relay.Account) {
	reclaiming := j.Page().Reclaiming()
	if account.Elapsed == 0 && reclaiming <= o.reclaiming {
		return
	}
	if h.visit != nil && h.visit.leaving == share.MemoryTaken {
		h.counts.MemoryWaitSeconds += max(reclaiming-o.reclaiming, 0).Seconds()
	}
	o.reclaiming = reclaiming
	// A job's time with guests counts once, however many of its cards have one.
	first := slices.IndexFunc(j.Cards, func(c *roster.Card) bool { return c == h.card || len(h.node.GuestsOn(c)) > 0 })
	j.Update(func(run *share.Run) {
		hosting := *cmp.Or(run.Usage.Hosting, &share.Hosting{})
		if j.Cards[first] == h.card {
			hosting.Seconds += account.Elapsed.Seconds()
		}
		hosting.LostSeconds += account.Lost.Seconds()
		hosting.MemoryWaitSeconds = max(hosting.MemoryWaitSeconds, reclaiming.Seconds())
		run.Usage.Hosting = &hosting
	})
}

// survey is what a list of the card's processes shows.
type survey struct {
	free       uint64
	guestBytes uint64 // of the guest's processes that have the interposer
	unknown    []int  // those with no interposer
}

// survey needs h.mu. processes gives the memory that each holds.
func (h *host) survey(processes map[int]uint64) survey {
	s := survey{free: h.card.Memory(0).Free}
	maps.DeleteFunc(h.metered, func(pid int, _ bool) bool { _, listed := processes[pid]; return !listed })
	for j, o := range h.owners {
		if o.canHost {
			for _, pid := range j.Page().Lenders() {
				h.metered[pid] = false
			}
		}
	}
	if h.visit != nil {
		for _, pid := range h.visit.page.Lenders() {
			h.metered[pid] = true
		}
	}
	for pid, bytes := range processes {
		s.free -= min(s.free, bytes)
		if isGuests, known := h.metered[pid]; !known {
			s.unknown = append(s.unknown, pid)
		} else if isGuests {
			s.guestBytes += bytes
		}
	}
	return s
}

// ownersCanHost needs h.mu.
func (h *host) ownersCanHost() bool {
	for j, o := range h.owners {
		if !o.canHost || j.Page().HasLeft() {
			return false
		}
	}
	return true
}

// place is what the card has for a new guest, were the present one gone. processes is nil if the driver cannot say.
func (h *host) place(processes map[int]uint64) (offer share.GuestOffer, welcome bool) {
	c := h.card
	if cfg := h.node.SettingsFor(c); processes == nil || c.InMIGMode() || c.Lost.Load() || cfg.ObserveOnly || !cfg.Interposer.Enabled {
		return offer, false
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	s := h.survey(processes)
	if !h.ownersCanHost() || slices.ContainsFunc(s.unknown, isAlive) {
		return offer, false
	}
	memory := h.node.MemoryOf(c)
	memory.Free = s.free + s.guestBytes
	offer = share.GuestOffer{Room: guestrule.Room(memory, len(h.owners) > 0), Idle: 1}
	if len(h.owners) > 0 {
		offer.Idle -= h.busy.value
	}
	return offer, true
}

// latestPlace goes by the sampler's last reading, and so never waits for the driver.
func (h *host) latestPlace() (offer share.GuestOffer) {
	if load := h.card.Load.Load(); load != nil {
		offer, _ = h.place(load.Processes)
	}
	return offer
}
