// Package guestmode runs guests: jobs that use the time and memory which a card's owners leave idle.
//
// A guest launches and stays only while this package keeps saying that it may. So whatever stops the
// agent stops the guest too, and the owners need nothing from either. docs/guests.md has the whole scheme.
package guestmode

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"cotenant/agent/internal/enforce"
	"cotenant/agent/internal/guestrule"
	"cotenant/agent/internal/loop"
	"cotenant/agent/internal/preload"
	"cotenant/agent/internal/roster"
	"cotenant/agent/jobdir"
	"cotenant/agent/meter"
	"cotenant/agent/share"
	"cotenant/agent/slurm"
)

// Controller is what guests need of Slurm.
type Controller interface {
	Job(ctx context.Context, id uint32, node string) (slurm.Job, error)
	Nodes(ctx context.Context, names ...string) ([]slurm.Node, error)
	RoutedGuests(ctx context.Context) ([]slurm.Queued, error)
	Settings(ctx context.Context) (map[string]string, error)
	Update(ctx context.Context, displayID string, changes ...string) error
	ExtendTime(ctx context.Context, job slurm.Job, by time.Duration) error
	Notify(ctx context.Context, job slurm.Job, message string) error
	Cancel(ctx context.Context, job slurm.Job) error
	Hold(ctx context.Context, job slurm.Job) error
}

// Enforcer looks after one node's guests. Its map never changes.
type Enforcer struct {
	enforce.Idle
	node    *roster.Roster
	slurm   Controller
	hosts   map[*roster.Card]*host // for the cards that Slurm offers to guests
	returns *returns
	changed func() // says that the node's offer is out of date
}

// New starts nothing.
func New(node *roster.Roster, controller Controller, offerChanged func()) *Enforcer {
	e := &Enforcer{node: node, slurm: controller, hosts: map[*roster.Card]*host{}, changed: offerChanged}
	e.returns = &returns{Enforcer: e, arrived: make(chan *returned, maxReturned)}
	for _, c := range node.Cards {
		if c.TakesGuests() {
			e.hosts[c] = newHost(node, c)
			c.GuestOffer.Store(&share.GuestOffer{})
		}
	}
	if err := jobdir.SetHostsGuests(node.RunDir, len(e.hosts) > 0); err != nil {
		node.Log.WithError(err).Error("the node takes no guests, since owners might start unseen")
		clear(e.hosts)
	}
	return e
}

// Run looks after the cards and their guests until ctx ends.
func (e *Enforcer) Run(ctx context.Context) {
	if len(e.hosts) == 0 {
		return
	}
	var running loop.Group
	for _, h := range e.hosts {
		running.Go(func() { h.relayLoop(ctx) })
		running.Go(func() { e.inspectLoop(ctx, h) })
	}
	running.Go(func() { e.returns.run(ctx) })
	running.Go(func() { e.sweepLoop(ctx) })
	e.offerLoop(ctx)
	running.Wait()
}

// Acquire lets a guest in, or sends it back to the queue before its script begins.
func (e *Enforcer) Acquire(ctx context.Context, j *roster.Job, grant *share.Grant) error {
	j.Update(func(run *share.Run) {
		if run.Usage.Visit == nil {
			run.Usage.Visit = &share.Visit{}
		}
	})
	h, why, wasIn := e.hosts[j.Card()], j.Dir.Departure(), j.Dir.IsGuest()
	if why == "" && h == nil {
		why = share.Unwelcome
	} else if why == "" && !wasIn {
		why = e.judgeArrival(ctx, h, j)
	}
	if h != nil && (why == "" || wasIn) {
		page, err := preload.Attach(j, grant, meter.Settings{Guest: true})
		if err == nil && h.admit(j, page, why) {
			return j.Dir.WriteLease(j.Settings.Guests.Grace)
		}
		why = share.Unwelcome
	}
	grant.Refusal = farewell(j, why)
	recordDeparture(j, why)
	if !j.Batch {
		time.AfterFunc(timeToBeTold, func() { e.cancel(context.WithoutCancel(ctx), j) })
	}
	return j.Dir.OrderToLeave(why, 0, grant.Refusal)
}

// StepStarting refuses the steps of a guest that has been sent away, which would take memory again.
func (e *Enforcer) StepStarting(_ context.Context, j *roster.Job, _ int, grant *share.Grant) {
	if why := j.Dir.Departure(); why != "" {
		grant.Refusal = farewell(j, why)
	}
}

// judgeArrival returns why a new guest should not begin on its card, or nothing.
func (e *Enforcer) judgeArrival(ctx context.Context, h *host, j *roster.Job) share.Departure {
	here, welcome := h.place(h.card.ProcessMemory())
	switch {
	case !welcome:
		return share.Unwelcome
	case here.Room < j.Request.Guest:
		return share.NoRoom
	case j.Batch && guestrule.IsBusy(here) && e.returns.hasBetterPlace(ctx, j, here):
		return share.BetterPlace
	default:
		return ""
	}
}

// Seat picks one of the cards whose slots Slurm has given to a guest. It holds the others only to reach the last.
func (e *Enforcer) Seat(cards []*roster.Card, ask uint64) *roster.Card {
	last := slices.MaxFunc(cards, func(a, b *roster.Card) int { return a.GRES.Guest.Index - b.GRES.Guest.Index })
	if h := e.hosts[last]; h != nil && h.latestPlace().Room >= ask {
		return last
	}
	places := make([]share.GuestOffer, len(cards))
	for i, c := range cards {
		if h := e.hosts[c]; h != nil {
			places[i] = h.latestPlace()
		}
	}
	best, _ := guestrule.Best(places, ask)
	return cards[best]
}

// Release closes a guest's visit. If it was sent away, it is then steered on from the queue.
// If it was not, somebody else may have requeued it, with the route or the longer time limit of this run.
func (e *Enforcer) Release(_ context.Context, j *roster.Job) error {
	h := e.hosts[j.Card()]
	if h == nil {
		return nil
	}
	askedLimit := h.dismiss(j)
	if why := j.Dir.Departure(); why != "" {
		recordDeparture(j, why)
	}
	if visit := j.Record().Usage.Visit; visit != nil && visit.SentAway != "" {
		h.count(func(counts *share.GuestCounts) { counts.SentAway++ })
		e.returns.add(j, visit.SentAway, askedLimit)
	} else if j.Restart > 0 || askedLimit > 0 {
		e.returns.add(j, "", askedLimit)
	}
	return nil
}

// BeforeOwner comes before a job that is no guest gets its limits. Steps that began before it had a page are never metered.
func (e *Enforcer) BeforeOwner(j *roster.Job) error {
	begun := func(step jobdir.Step) bool { return step.Alive() && !strings.Contains(step.Cgroups, "/step_extern") }
	if grant, _ := j.Dir.ReadGrant(); j.LendsCards() && grant.Preload == "" && slices.ContainsFunc(j.Dir.Steps(), begun) {
		return j.Dir.MarkUnmetered()
	}
	return nil
}

// AdmitOwner comes once a job that is no guest has its limits. Its cards' guests yield to it, or are told to go.
func (e *Enforcer) AdmitOwner(j *roster.Job) {
	for _, c := range j.Cards {
		if h := e.hosts[c]; h != nil {
			h.addOwner(j, canHost(j, c))
		}
	}
}

// ReleaseOwner comes before an owner's page is closed.
func (e *Enforcer) ReleaseOwner(j *roster.Job) {
	for _, c := range j.Cards {
		if h := e.hosts[c]; h != nil {
			h.removeOwner(j)
		}
	}
}

// AwaitOwnersTurn keeps the steps of an owner that cannot wait for memory from starting while a guest holds any.
func (e *Enforcer) AwaitOwnersTurn(ctx context.Context, j *roster.Job) {
	const margin, poll = 10 * time.Second, 20 * time.Millisecond
	deadline := time.Now().Add(j.Settings.Guests.Grace + margin)
	for _, c := range j.Cards {
		for h := e.hosts[c]; h != nil && h.keepsOut(j) && time.Now().Before(deadline) && loop.Pause(ctx, poll); {
			continue
		}
	}
}

// Counts is nil for a card that Slurm does not offer to guests.
func (e *Enforcer) Counts(c *roster.Card) (counts *share.GuestCounts) {
	if h := e.hosts[c]; h != nil {
		h.count(func(latest *share.GuestCounts) { counts = new(*latest) })
	}
	return counts
}

// canHost tells whether an owner's interposer can make a guest yield on one of its cards.
func canHost(j *roster.Job, c *roster.Card) bool {
	mode := j.AllocationOn(c).Mode
	return j.LendsCards() && j.Page() != nil && (mode == share.Whole || mode == share.Timeslice) && !j.Dir.IsUnmetered() && !c.Exclusive()
}

// farewell is what a guest that is sent away reads in its output.
func farewell(j *roster.Job, why share.Departure) string {
	switch {
	case !j.Batch:
		return fmt.Sprintf("this guest job ends, since %s. A guest from sbatch would go back to the queue.", why.Why())
	case why == share.Escaped:
		return fmt.Sprintf("this guest job goes back to the queue and is held, since %s. Keep LD_PRELOAD and COTENANT_METER, "+
			"also in a container, and then run: scontrol release %s", why.Why(), j.DisplayID)
	default:
		return fmt.Sprintf("this guest job goes back to the queue, since %s.", why.Why())
	}
}

func recordDeparture(j *roster.Job, why share.Departure) {
	updateVisit(j, func(visit *share.Visit) { visit.SentAway = why })
	j.Note(share.NoteGuest, "the guest was sent away, since %s.", why.Why())
	j.TakeUntoldNotes() // Its steps say so.
}

// updateVisit replaces the value, since copies of the job's record share it.
func updateVisit(j *roster.Job, change func(*share.Visit)) {
	j.Update(func(run *share.Run) {
		var visit share.Visit
		if run.Usage.Visit != nil {
			visit = *run.Usage.Visit
		}
		change(&visit)
		run.Usage.Visit = &visit
	})
}
