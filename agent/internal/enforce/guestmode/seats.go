package guestmode

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"cotenant/agent/internal/guestrule"
	"cotenant/agent/internal/roster"
	"cotenant/agent/share"
	"cotenant/agent/slurm"
)

// seat is a GPU whose slot for a guest is free.
type seat struct {
	share.GuestOffer
	node  string
	index int      // of its slot
	slots int      // the node's free slots up to this one
	avoid []string // the other nodes with a free slot
}

func (s seat) route(gres string) slurm.Route {
	reason := fmt.Sprintf("a GPU there was %s idle, with room for a guest of %s", share.FormatPercent(s.Idle), share.FormatSize(s.Room))
	return slurm.Route{
		GRES: gres, Slots: s.slots, Avoid: s.avoid,
		Steering: slurm.Steering{Node: s.node, Until: time.Now().Add(steeringLasts), Reason: reason},
	}
}

// claims are the seats to which guests are on their way.
type claims struct {
	mu    sync.Mutex
	until map[claim]time.Time
}

type claim struct {
	node  string
	index int
}

// claimLasts is how long Slurm may take to start a job that it can place, with its default batch_sched_delay.
const claimLasts = 5 * time.Second

func (c *claims) add(s seat) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.until == nil {
		c.until = map[claim]time.Time{}
	}
	c.until[claim{s.node, s.index}] = time.Now().Add(claimLasts)
}

func (c *claims) has(node string, index int) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return time.Now().Before(c.until[claim{node, index}])
}

// suits tells whether a guest would get on there. One that was starved or moved is not sent to another busy GPU.
func (guest *returned) suits(place share.GuestOffer) bool {
	choosy := guest.why == share.Starved || guest.why == share.BetterPlace
	return place.Room >= guest.ask && (!choosy || !guestrule.IsBusy(place))
}

// shuns keeps a guest from going straight back to owners that have just sent it away, for a reason that no offer shows.
func (r *returns) shuns(guest *returned, c *roster.Card) bool {
	byOwners := guest.why == share.MemoryTaken || guest.why == share.Starved || guest.why == share.BetterPlace
	return byOwners && c == guest.from && time.Since(guest.left) < guestrule.Delay(guest.restart) && len(r.node.JobsOn(c)) > 0
}

// hasRoomHere asks nothing of Slurm.
func (r *returns) hasRoomHere(guest *returned) bool {
	for c, h := range r.hosts {
		free := len(r.node.GuestsOn(c)) == 0 && !r.claims.has(r.node.Name, c.GRES.Guest.Index)
		if free && !r.shuns(guest, c) && guest.suits(h.latestPlace()) {
			return true
		}
	}
	return false
}

// hasBetterPlace is false for a guest that has just been steered here, so that none goes round in a circle.
func (r *returns) hasBetterPlace(ctx context.Context, j *roster.Job, here share.GuestOffer) bool {
	job, err := r.slurm.Job(ctx, j.JobID, r.node.Name)
	if err != nil || job.Marks.Steering != nil && time.Since(job.Marks.Steering.Until) < patience {
		return false
	}
	best, found, _ := r.findSeat(ctx, job, &returned{ask: j.Request.Guest, gres: j.Card().GRES.Guest.GRES})
	return found && guestrule.IsWorthMoving(here, best.GuestOffer)
}

// findSeat picks the best GPU in the cluster that the job could have now.
func (r *returns) findSeat(ctx context.Context, job slurm.Job, guest *returned) (best seat, found bool, err error) {
	nodes, err := r.slurm.Nodes(ctx)
	if err != nil {
		return seat{}, false, err
	}
	var seats []seat
	var places []share.GuestOffer
	var open []string
	reach := reachOf(job, nodes, r.node.Name)
	for _, node := range nodes {
		free := r.freeSeats(node, guest)
		if len(free) > 0 {
			open = append(open, node.Name)
		}
		for _, s := range free {
			if reach(node) && guest.suits(s.GuestOffer) {
				seats, places = append(seats, s), append(places, s.GuestOffer)
			}
		}
	}
	at, found := guestrule.Best(places, guest.ask)
	if !found {
		return seat{}, false, nil
	}
	// Each further slot is billed and kept from other guests, so the node's first GPU that is as idle will do.
	best = seats[slices.IndexFunc(seats, func(s seat) bool { return s.node == seats[at].node && s.Idle >= seats[at].Idle })]
	best.avoid = slices.DeleteFunc(open, func(name string) bool { return name == best.node })
	return best, true, nil
}

// freeSeats lists a node's GPUs in the order in which Slurm gives out their slots.
func (r *returns) freeSeats(node slurm.Node, guest *returned) (free []seat) {
	taken := node.GuestSlotsTaken()
	for index, place := range r.placesOn(node, guest) {
		if !slices.Contains(taken, slurm.GuestSlot{GRES: guest.gres, Index: index}) && !r.claims.has(node.Name, index) {
			free = append(free, seat{GuestOffer: place, node: node.Name, index: index, slots: len(free) + 1})
		}
	}
	return free
}

// placesOn goes by slot. This node knows its own better than it has published them.
func (r *returns) placesOn(node slurm.Node, guest *returned) (places []share.GuestOffer) {
	if node.Name == r.node.Name {
		places = make([]share.GuestOffer, len(r.hosts))
		for c, h := range r.hosts {
			if place := h.latestPlace(); c.GRES.Guest.Index < len(places) && !r.shuns(guest, c) {
				places[c.GRES.Guest.Index] = share.GuestOffer{Room: place.Room, Idle: guestrule.Offer(0, place.Idle).Idle}
			}
		}
	} else if node.Offer != nil {
		for _, gpu := range node.Offer.GPUs {
			if gpu.Guest != nil {
				places = append(places, *gpu.Guest)
			}
		}
	}
	return places
}

// reachOf tells on which nodes the job could start. For a constraint, they must have the features of the one that it was on.
func reachOf(job slurm.Job, nodes []slurm.Node, self string) func(slurm.Node) bool {
	excluded, _ := slurm.ExpandHosts(job.Excluded)
	var features string
	if at := slices.IndexFunc(nodes, func(node slurm.Node) bool { return node.Name == self }); at >= 0 {
		features = nodes[at].Features
	}
	inPartition := func(name string) bool { return slices.Contains(strings.Split(job.Partition, ","), name) }
	return func(node slurm.Node) bool {
		if node.Name == self {
			return node.Usable
		}
		return node.Usable && !node.SetAside && job.Required == "" && job.Reservation == "" && !slices.Contains(excluded, node.Name) &&
			slices.ContainsFunc(node.Partitions, inPartition) && (job.Features == "" || node.Features == features) && node.FreeCPUs >= job.AskedCPUs
	}
}
