package replay

import (
	"math"
	"slices"
	"time"

	"cotenant/agent/internal/guestrule"
	"cotenant/agent/share"
)

// lending is where a backlog of cheap jobs may run.
type lending int

const (
	lendsNothing  lending = iota
	lendsFreeGPUs         // stock Slurm's preemption: a job is requeued when any owner comes
	lendsToGuests
)

const (
	backlogPerGPU = 2
	patience      = 10 * time.Minute // the default of guests.starved_after
	// The rest are in seconds.
	hungerInterval = 60  // between two looks at a guest that is held
	idleMemory     = 300 // over which a GPU's idle time is averaged
	leaving        = 10  // the longest that an owner waits for a guest's memory
)

// GuestWork is what a backlog got done while the owners' jobs ran. Work is time with a kernel running, as alone.
type GuestWork struct {
	Finished float64 `json:"finished"`
	SentAway float64 `json:"sent_away"`
	// Hours is the work of the guests that finished, and OnHeld the part of it that was done on GPUs that owners held.
	Hours      float64 `json:"gpu_hours"`
	OnHeld     float64 `json:"gpu_hours_on_held_gpus"`
	OwnerHours float64 `json:"owners_gpu_hours"`
}

func (w *GuestWork) add(other GuestWork, weight float64) {
	w.Finished += weight * other.Finished
	w.SentAway += weight * other.SentAway
	w.Hours += weight * other.Hours
	w.OnHeld += weight * other.OnHeld
	w.OwnerHours += weight * other.OwnerHours
}

// guest is one place in the backlog. A new job takes it when the last has finished.
type guest struct {
	running
	place  int
	hunger guestrule.Hunger
	held   bool    // its owners want the GPU, and so does it
	onHeld float64 // this run's work on a GPU that had owners
	// sentAway is why it has just left a GPU. The agent then looks for another, once and with no delay.
	sentAway share.Departure
}

// backlog keeps the same number of guests in the cluster. One that is sent away loses all its work.
type backlog struct {
	*engine
	lending
	jobs   []Job // taken in turn, for ever
	taken  int
	guests []guest
	// A guest that is not running either waits out a delay in timers, or waits in line for a GPU with no guest.
	timers *agenda
	inLine []*guest
	vacant int // GPUs that are open to one
	work   GuestWork

	indexes []int // these two are only kept for their space
	offers  []share.GuestOffer
}

func newBacklog(e *engine, jobs []Job, how lending) *backlog {
	b := &backlog{engine: e, lending: how, jobs: jobs, guests: make([]guest, backlogPerGPU*len(e.devices)), vacant: len(e.devices)}
	b.timers = newAgenda(len(b.guests))
	for place := range b.guests {
		b.submit(place)
	}
	return b
}

func (b *backlog) submit(place int) {
	b.guests[place] = guest{running: running{Job: &b.jobs[b.taken%len(b.jobs)]}, place: place}
	b.taken++
	b.timers.set(place, b.now)
}

// try starts a guest whose delay is over. Slurm picks a GPU blindly, and the agent there passes the guest on if it must.
func (b *backlog) try(place int) {
	g, why := &b.guests[place], b.guests[place].sentAway
	g.sentAway = ""
	b.timers.set(place, math.Inf(1))
	if b.vacant == 0 {
		b.inLine = append(b.inLine, g)
		return
	}
	indexes, offers, ask := b.indexes[:0], b.offers[:0], max(allocated(g.Memory), 1)
	for i := range b.devices {
		if b.devices[i].closed {
			continue
		}
		if offer := b.offer(i, ask); why != share.Starved || !guestrule.IsBusy(offer) {
			indexes, offers = append(indexes, i), append(offers, offer)
		}
	}
	b.indexes, b.offers = indexes, offers
	switch best, found := guestrule.Best(offers, ask); {
	case !found:
		b.sendBack(g)
	case why == "" && offers[0].Room >= ask && !guestrule.IsWorthMoving(offers[0], offers[best]):
		b.host(indexes[0], g)
	default:
		b.host(indexes[best], g)
	}
	b.callNext()
}

func (b *backlog) callNext() {
	if b.vacant > 0 && len(b.inLine) > 0 {
		b.timers.set(b.inLine[0].place, b.now)
		b.inLine = b.inLine[1:]
	}
}

// sendBack makes a guest serve its delay, and a preempted job Slurm's pause of two minutes.
func (b *backlog) sendBack(g *guest) {
	delay := guestrule.Delay(g.restarts).Seconds()
	if b.lending == lendsFreeGPUs {
		delay = 120
	}
	g.restarts++
	b.timers.set(g.place, b.now+delay)
}

// offer is empty for a GPU that has less room than is asked for.
func (b *backlog) offer(index int, ask uint64) share.GuestOffer {
	d := &b.devices[index]
	room := guestrule.Room(share.Memory{Free: b.freeMemory(d), ContextReserve: contextBytes}, len(d.jobs) > 0)
	if room < ask {
		return share.GuestOffer{}
	}
	return guestrule.Offer(room, d.idleAfter(b.now-d.updated))
}

func (b *backlog) freeMemory(d *device) uint64 {
	var held uint64
	for _, job := range d.jobs {
		held += job.held()
	}
	if d.guest != nil {
		held += d.guest.Memory
	}
	return b.site.Memory - min(b.site.Memory, held)
}

func (d *device) ownersWork() bool {
	return slices.ContainsFunc(d.jobs, func(job *running) bool { return job.busy() > 0 })
}

// idleAfter is the part of the last minutes that the owners left unused, some time after the last update.
func (d *device) idleAfter(elapsed float64) float64 {
	now := 1.0
	if d.ownersWork() {
		now = 0
	}
	return now + (d.idle-now)*math.Exp(-elapsed/idleMemory)
}

func (b *backlog) host(index int, g *guest) {
	b.advance(index)
	g.begin(b.now, math.MaxUint64)
	g.stop += requeueing
	g.hunger, g.onHeld = guestrule.Hunger{}, 0
	b.devices[index].guest = g
	b.updateSpeeds(index)
}

func (b *backlog) sendAway(d *device, why share.Departure) {
	b.work.SentAway++
	if g := d.guest; b.lending == lendsToGuests {
		g.sentAway, g.restarts = why, g.restarts+1
		b.timers.set(g.place, b.now+leaving)
	} else {
		b.sendBack(g)
	}
	d.guest = nil
}

// pass lets time go by on a GPU.
func (b *backlog) pass(d *device, elapsed float64) {
	d.idle = d.idleAfter(elapsed)
	g := d.guest
	if g == nil {
		return
	}
	var held time.Duration
	if g.held {
		held = duration(elapsed)
	} else if g.done += elapsed; len(d.jobs) > 0 {
		g.onHeld += elapsed * g.busy()
	}
	g.hunger.Add(duration(elapsed), held, patience)
}

// review follows any change on a GPU. If the owners need a guest's memory, the latest of them waits while it leaves.
func (b *backlog) review(d *device) {
	barred := len(d.jobs) > 0 && b.lending == lendsFreeGPUs
	if d.guest != nil && (barred || len(d.jobs) > 0 && guestrule.Crowds(b.freeMemory(d))) {
		d.jobs[len(d.jobs)-1].stop += leaving
		b.sendAway(d, share.MemoryTaken)
	}
	switch closed := barred || d.guest != nil; {
	case closed && !d.closed:
		d.closed, b.vacant = true, b.vacant-1
	case !closed && d.closed:
		d.closed, b.vacant = false, b.vacant+1
		b.callNext()
	}
}

// plan tells when a GPU's guest next changes. It gets none of the gaps within an owner's active spell,
// since most are shorter than guestrule.Quiet.
func (b *backlog) plan(d *device) (due float64) {
	g := d.guest
	g.spells.reach(g.done)
	if g.held = g.busy() > 0 && d.ownersWork(); g.held {
		return b.now + hungerInterval
	}
	return b.now + max(min(g.stop, g.spells.end)-g.done, 0)
}

// change makes the change that is due for a GPU's guest.
func (b *backlog) change(d *device) {
	g := d.guest
	if !g.held {
		g.done = max(g.done, min(g.stop, g.spells.end))
	}
	switch {
	case g.done >= g.stop:
		b.work.Finished++
		b.work.Hours += g.work() / 3600
		b.work.OnHeld += min(g.onHeld, g.work()) / 3600
		b.submit(g.place)
		d.guest = nil
	case g.hunger.Add(0, 0, patience):
		b.sendAway(d, share.Starved)
	}
}
