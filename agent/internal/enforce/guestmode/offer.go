package guestmode

import (
	"context"
	"time"

	"cotenant/agent/internal/guestrule"
	"cotenant/agent/internal/loop"
)

const (
	// busyWindow is how many readings of a card, a second apart, its owners' use is averaged over.
	busyWindow = 120
	// offerRest spaces the changes of a card's offer, each of which is a call to slurmctld.
	offerRest = 15 * time.Second
)

// average is a running mean that forgets values older than about busyWindow.
type average struct {
	value float64
	count int
}

func (a *average) add(value float64) {
	a.count = min(a.count+1, busyWindow)
	a.value += (value - a.value) / float64(a.count)
}

// offerLoop keeps up what each card has for a guest, for other nodes to steer by.
func (e *Enforcer) offerLoop(ctx context.Context) {
	var changedAt time.Time
	for loop.Pause(ctx, time.Second) {
		due := time.Since(changedAt) >= offerRest
		for c, h := range e.hosts {
			h.measureOwners()
			place := h.latestPlace()
			offer, old := guestrule.Offer(place.Room, place.Idle), c.GuestOffer.Load()
			// An offer that draws guests to a card which has lost its room costs each of them a requeue.
			if *old != offer && (due || offer.Room < old.Room/2) {
				c.GuestOffer.Store(&offer)
				changedAt = time.Now()
				e.changed()
			}
		}
	}
}

func (h *host) measureOwners() {
	h.mu.Lock()
	defer h.mu.Unlock()
	load := h.card.Load.Load()
	if len(h.owners) == 0 {
		h.busy = average{}
	}
	if len(h.owners) == 0 || load == nil || load.Busy == nil {
		return
	}
	busy := *load.Busy
	if h.visit != nil {
		if now := h.visit.job.StatusOn(h.card).Now; now != nil && now.GPUBusy != nil {
			busy -= *now.GPUBusy
		}
	}
	h.busy.add(max(busy, 0))
}
