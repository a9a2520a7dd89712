// Package guestrule says where a guest runs, when it may compute, and when it is sent away. The
// node's agent acts on these rules, and the simulator follows them. It does no I/O.
package guestrule

import (
	"math"
	"time"

	"cotenant/agent/share"
)

// Headroom is the memory that guests leave free on a GPU with owners. It is for what the driver takes
// by itself, such as a module's code, since nothing can make that wait for a guest to leave.
const Headroom = 2 * share.GiB

// Room is the most memory that a guest may ask for, on a GPU with this much free.
func Room(memory share.Memory, hasOwners bool) uint64 {
	needed := memory.Overhead()
	if hasOwners {
		needed += Headroom
	}
	return memory.Free - min(memory.Free, needed)
}

// Crowds tells whether a guest must go, from the free memory of a GPU with owners.
func Crowds(free uint64) bool { return free < Headroom }

// Offer rounds a GPU's figures, so that they seldom change and say little about its owners.
func Offer(room uint64, idle float64) share.GuestOffer {
	return share.GuestOffer{Room: room / share.GiB * share.GiB, Idle: math.Round(4*idle) / 4}
}

// Best picks the GPU for a guest that asks for this much memory: the idlest with room, and of
// those the one with the most room, whose owners are the least likely to want it back.
func Best(places []share.GuestOffer, ask uint64) (best int, found bool) {
	for i, place := range places {
		if place.Room < ask {
			continue
		}
		if !found || place.Idle > places[best].Idle || place.Idle == places[best].Idle && place.Room > places[best].Room {
			best, found = i, true
		}
	}
	return best, found
}

// IsBusy tells whether a GPU has so little idle time that a guest should look for another.
func IsBusy(place share.GuestOffer) bool { return place.Idle <= 0.25 }

// IsWorthMoving tells whether a guest that has not begun gains more from the other GPU than a requeue costs it.
func IsWorthMoving(here, other share.GuestOffer) bool {
	return IsBusy(here) && other.Idle >= here.Idle+0.5
}

// Delay is how long a guest stays in the queue if no GPU suits it. It grows with the job's restarts,
// so that a backlog of guests does not keep slurmctld busy.
func Delay(restarts int) time.Duration {
	const first, longest = 10 * time.Second, 10 * time.Minute
	return min(first<<min(restarts, 10), longest)
}

// OverstayPause is the least that a guest stays in the queue after its kernels have kept owners waiting. It would
// do the same to the next owner, for a second and its grace, so only a pause keeps their loss small.
const OverstayPause = 5 * time.Minute

// starvedBelow is the part of the time that a guest must be let run, to be worth its place.
const starvedBelow = 0.05

// Hunger notices a guest that is starved. The zero value is ready.
type Hunger struct{ behind time.Duration }

// Add takes in a stretch of time, and how much of it the guest was held for. It tells whether the guest
// has been short of time for as long as it has patience.
func (h *Hunger) Add(elapsed, held, patience time.Duration) (starved bool) {
	h.behind = max(h.behind+elapsed-time.Duration(float64(elapsed-held)/starvedBelow), 0)
	return h.behind >= patience
}
