package guestmode

import (
	"context"
	"errors"
	"slices"
	"time"

	"cotenant/agent/internal/guestrule"
	"cotenant/agent/internal/loop"
	"cotenant/agent/internal/roster"
	"cotenant/agent/share"
	"cotenant/agent/slurm"
)

const (
	maxReturned = 4096 // Further guests serve Slurm's own pause.
	returnsPoll = 500 * time.Millisecond
	// steeringLasts is how long a guest is kept to the node that was chosen for it.
	steeringLasts = 15 * time.Second
	// patience is how long a guest may take to be back in the queue, and how long Slurm's errors are retried.
	patience = 2 * time.Minute
	retry    = 5 * time.Second

	// Slurm holds a job that is requeued while it is suspended. That may be what the admin wants, so the hold stays.
	heldRemark = "Slurm held it when it was sent away, as it does a suspended job; while it is held, it needs scontrol release "
)

// returned is a guest that was sent away, for as long as its way on may still change. It is kept in
// memory alone: without it, Slurm starts the guest after its own pause, or at the time that we gave it.
type returned struct {
	id      uint32
	restart int
	ask     uint64
	gres    string
	why     share.Departure // is empty if it was not sent away
	from    *roster.Card
	left    time.Time
	limit   time.Duration // the time limit that it is to get back, or 0

	due     time.Time
	routed  bool
	steered bool      // Its route leads to a GPU that suits it. Otherwise it waits until startAt.
	startAt time.Time // as we set it
}

// returns steers the guests that are back in the queue. Only run's goroutine uses its list.
type returns struct {
	*Enforcer
	arrived chan *returned
	list    []*returned
	claims  claims
}

func (r *returns) add(j *roster.Job, why share.Departure, askedLimit time.Duration) {
	if !j.Batch {
		return
	}
	now := time.Now()
	guest := &returned{
		id: j.JobID, restart: j.Restart, ask: j.Request.Guest, gres: j.Card().GRES.Guest.GRES, why: why, from: j.Card(),
		left: now, limit: askedLimit, due: now.Add(slurm.RestartGap),
	}
	select {
	case r.arrived <- guest:
	default:
	}
}

func (r *returns) run(ctx context.Context) {
	for {
		if len(r.list) == 0 {
			select {
			case <-ctx.Done():
				return
			case guest := <-r.arrived:
				r.list = append(r.list, guest)
			}
		}
		if !loop.Pause(ctx, returnsPoll) {
			return
		}
		for len(r.arrived) > 0 {
			guest := <-r.arrived
			r.list = append(slices.DeleteFunc(r.list, func(earlier *returned) bool { return earlier.id == guest.id }), guest)
		}
		r.list = slices.DeleteFunc(r.list, func(guest *returned) bool { return r.isDue(guest) && r.follow(ctx, guest) })
	}
}

// isDue is also true for a guest that waits, once one of this node's cards suits it.
func (r *returns) isDue(guest *returned) bool {
	if time.Now().Before(guest.due) {
		return false
	}
	return !guest.routed || guest.steered || time.Now().After(guest.startAt) || r.hasRoomHere(guest)
}

// follow returns true once there is nothing left to do for a guest.
func (r *returns) follow(ctx context.Context, guest *returned) (done bool) {
	job, err := r.slurm.Job(ctx, guest.id, r.node.Name)
	switch {
	case errors.Is(err, slurm.ErrNoJob):
		return true
	case err == nil && job.State == "PENDING" && job.Restart == guest.restart+1:
		done, err = r.route(ctx, guest, job)
	case err == nil && !guest.routed && slices.Contains([]string{"RUNNING", "COMPLETING", "REQUEUED"}, job.State):
		return time.Since(guest.left) > patience
	case err == nil:
		return true
	}
	if err == nil || ctx.Err() != nil {
		return done
	}
	r.node.Log.WithField("job", guest.id).WithError(err).Warn("a guest that is back in the queue was not steered")
	guest.due = time.Now().Add(retry)
	return !slurm.IsAway(err) || time.Since(guest.left) > patience
}

// route changes a pending guest only while its start time is Slurm's pause or our own, so it never undoes its owner's.
func (r *returns) route(ctx context.Context, guest *returned, job slurm.Job) (done bool, err error) {
	if guest.limit > 0 && job.Limit > guest.limit { // Its next run starts from the top, and has waited for nothing.
		if err := r.slurm.ExtendTime(ctx, job, guest.limit-job.Limit); slurm.IsAway(err) {
			return false, err
		}
	}
	guest.limit = 0
	if guest.why == "" {
		return true, r.unroute(ctx, job, guest.gres)
	}
	if guest.steered { // It has not started where it was sent, so any node may take it.
		if job.Marks.Steering == nil {
			return true, nil
		}
		return true, r.slurm.Update(ctx, job.DisplayID, slurm.Route{GRES: guest.gres, Slots: 1}.Changes(job)...)
	}
	settings, err := r.slurm.Settings(ctx)
	if err != nil {
		return false, err
	}
	ours := guest.routed && time.Now().Before(guest.startAt) && job.Eligible.Sub(guest.startAt).Abs() <= 2*time.Second
	if job.Priority == 0 && !guest.routed {
		return true, r.unroute(ctx, job, guest.gres, job.Remark(heldRemark+job.DisplayID))
	}
	if job.Priority == 0 || !ours && (guest.routed || !slurm.RequeueRulesOf(settings).IsPaused(job)) {
		return true, r.unroute(ctx, job, guest.gres)
	}
	route, delay := slurm.Route{GRES: guest.gres, Slots: 1}, guestrule.Delay(job.Restart-1)
	if guest.why == share.Escaped {
		if err := r.slurm.Hold(ctx, job); err != nil {
			return false, err
		}
		return true, r.slurm.Update(ctx, job.DisplayID, append(route.Changes(job), slurm.StartIn(0))...)
	}
	if guest.why == share.Overstayed {
		return true, r.slurm.Update(ctx, job.DisplayID, append(route.Changes(job), slurm.StartIn(max(delay, guestrule.OverstayPause)))...)
	}
	seat, found, err := r.findSeat(ctx, job, guest)
	switch {
	case err != nil:
		return false, err
	case found:
		route, delay = seat.route(guest.gres), 0
		r.claims.add(seat)
	case guest.routed:
		guest.due = time.Now().Add(steeringLasts)
		return false, nil
	}
	startAt := time.Now().Add(delay)
	if err := r.slurm.Update(ctx, job.DisplayID, append(route.Changes(job), slurm.StartIn(delay))...); err != nil {
		return false, err
	}
	guest.routed, guest.steered, guest.startAt = true, found, startAt
	if found {
		guest.due = time.Now().Add(steeringLasts)
	}
	return false, nil
}
