package overview

import (
	"fmt"
	"slices"
	"strings"

	"cotenant/agent/share"
	"cotenant/agent/slurm"
	"cotenant/cmd/fleet"
	"cotenant/cmd/text"
)

// GuestRoom is what some GPUs have for guests. Its memory, idle time and option are those of the best place.
type GuestRoom struct {
	GPUs      int        `json:"gpus"` // that take guests
	Guests    int        `json:"guests"`
	Places    int        `json:"free_places"`
	GPUMemory *uint64    `json:"gpu_memory_bytes"`
	Idle      *float64   `json:"idle"` // the part of the last minutes that its owners left unused, in quarters
	Option    fleet.Text `json:"option"`
}

// seatGuests marks the GPUs that have a guest. Slurm numbers only those that take one.
func (n *node) seatGuests() {
	taken, slot := n.GuestSlotsTaken(), slurm.GuestSlot{GRES: n.GuestGRES()}
	for i := range n.gpus {
		if g := &n.gpus[i]; g.Guest != nil {
			g.hasGuest = slices.Contains(taken, slot)
			slot.Index++
		}
	}
}

// guestPlaces lists what each GPU has for a guest that could start on it now.
func (g *group) guestPlaces() (places []share.GuestOffer) {
	for _, s := range g.open {
		if !s.takesShares() || s.gpu.Guest == nil || s.gpu.Guest.Room == 0 || s.gpu.hasGuest {
			continue
		}
		need := needs{cpus: s.Offer.GuestRoom.Cores * max(s.Threads, 1)}
		if g.host.countsMemory {
			need.mib = s.Offer.GuestRoom.MiB
		}
		if s.hasCPUs(need) && s.hasMemory(need) {
			places = append(places, *s.gpu.Guest)
		}
	}
	return places
}

// guestRoom is nil where the asker's jobs cannot be guests.
func (g *group) guestRoom() *GuestRoom {
	var room GuestRoom
	for _, s := range g.spots {
		if s.gpu.Guest != nil {
			room.GPUs++
		}
		if s.gpu.hasGuest {
			room.Guests++
		}
	}
	if !g.takesGuests || room.GPUs == 0 {
		return nil
	}
	for _, place := range g.guestPlaces() {
		if room.Places++; room.Idle == nil || place.Idle > *room.Idle || place.Idle == *room.Idle && place.Room > *room.GPUMemory {
			room.GPUMemory, room.Idle = &place.Room, &place.Idle
			room.Option = fleet.Text(g.placed(fmt.Sprintf("--gpu-guest=%dG", place.Room/share.GiB)))
		}
	}
	return &room
}

// describe continues a sentence that begins with a partition and a type of GPU.
func (r GuestRoom) describe() string {
	hosts := "has " + text.Count(r.Guests, "guest")
	if r.Places == 0 {
		return hosts + ", and no place for another."
	}
	return fmt.Sprintf("%s, and %s for more. The best is idle about %s of the time: %s",
		hosts, text.Count(r.Places, "place"), text.Percent(*r.Idle), r.Option)
}

// whyGuestIsHeldBack covers what cotenant itself does to a guest that it has sent back to the queue.
func whyGuestIsHeldBack(job *slurm.Listed, release string) (Cause, string) {
	switch {
	case !job.IsGuest() || job.Restart == 0:
		return "", ""
	case job.Reason == "BeginTime":
		return BeginTime, "it is a guest that has gone back to the queue, and tries again at " + text.Time(job.Eligible) + ". Its output says why it had to leave"
	case job.Reason == "JobHeldUser":
		return Held, "it is a guest that has gone back to the queue, and is on hold. Its output says why it had to leave, and " + release + " lets it go"
	default:
		return "", ""
	}
}

// whyGuestWaits looks for a place among the GPUs of the job's own partitions.
func (o *Overview) whyGuestWaits(job *slurm.Listed, asker Asker, allowed func(*node) bool) (Cause, string) {
	if cause, reason := byUnknownLimit(job); cause != "" {
		return cause, reason
	}
	var places []share.GuestOffer
	nodes := o.gpuNodes(job.JobID)
	for _, p := range o.Partitions {
		if slices.Contains(strings.Split(job.Partitions, ","), p.Name) {
			for _, g := range o.groupsIn(p, nodes, asker, allowed) {
				places = append(places, g.guestPlaces()...)
			}
		}
	}
	var most uint64
	for _, place := range places {
		most = max(most, place.Room)
	}
	switch wanted := job.GuestMemory(); {
	case len(places) == 0:
		return Full, "it is a guest, and no GPU that it may use has a place for one. Each takes one guest at a time, and only while its owners leave memory free"
	case most < wanted:
		return Full, fmt.Sprintf("it is a guest that needs %s of GPU memory, and the most that a GPU has for one is %s", share.FormatSize(wanted), share.FormatSize(most))
	default:
		return Priority, "it is a guest, and a GPU has a place for it. It is about to start, or other jobs go first: Slurm's reason is " + job.Reason
	}
}
