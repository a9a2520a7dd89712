package guestmode

import (
	"context"
	"errors"
	"math/rand/v2"
	"time"

	"cotenant/agent/internal/loop"
	"cotenant/agent/slurm"
)

// sweepInterval is how often, on average, one of all the nodes that take guests reads the queue.
const sweepInterval = time.Minute

// sweepLoop frees the guests whose route no agent has undone, as after their node's failure. Slurm lets a route
// be changed only while the job is pending, so it cannot be undone when the guest starts.
func (e *Enforcer) sweepLoop(ctx context.Context) {
	for sweepers := 1; loop.Pause(ctx, time.Duration(sweepers)*(sweepInterval/2+rand.N(sweepInterval))); {
		nodes, err := e.slurm.Nodes(ctx)
		if err == nil {
			sweepers, err = max(countHosts(nodes), 1), e.sweep(ctx)
		}
		if err != nil && ctx.Err() == nil && !slurm.IsAway(err) {
			e.node.Log.WithError(err).Warn("guests in the queue may still be kept to one node")
		}
	}
}

func countHosts(nodes []slurm.Node) (count int) {
	for _, node := range nodes {
		if node.Usable && node.Offer != nil && node.Offer.GuestRoom.Cores > 0 {
			count++
		}
	}
	return count
}

func (e *Enforcer) sweep(ctx context.Context) error {
	var gres string
	for c := range e.hosts {
		gres = c.GRES.Guest.GRES
	}
	lapsed := func(s *slurm.Steering) bool { return s != nil && time.Since(s.Until) > patience }
	guests, failure := e.slurm.RoutedGuests(ctx)
	for _, guest := range guests {
		if !lapsed(guest.Marks.Steering) {
			continue
		}
		job, err := e.slurm.Job(ctx, guest.JobID, e.node.Name)
		if err == nil && job.State == "PENDING" && lapsed(job.Marks.Steering) {
			err = e.unroute(ctx, job, gres)
		}
		if !errors.Is(err, slurm.ErrNoJob) {
			failure = errors.Join(failure, err)
		}
	}
	return failure
}

// unroute lets a pending guest start on any node, with one slot.
func (e *Enforcer) unroute(ctx context.Context, job slurm.Job, gres string, more ...string) error {
	changes := append(slurm.Unroute(job, gres), more...)
	if len(changes) == 0 {
		return nil
	}
	return e.slurm.Update(ctx, job.DisplayID, changes...)
}
