package guestmode

import (
	"context"
	"time"

	"cotenant/agent/share"
)

const (
	// creditWithin is how near its time limit a guest is given back the time for which it was held.
	creditWithin = 2 * time.Minute
	// leastCredit is the shortest time that is worth a call to Slurm, which counts in minutes.
	leastCredit = 5 * time.Second
	creditRetry = 20 * time.Second
)

// credit is a guest's account of the time that it could not use. Its host's lock guards it.
type credit struct {
	held   time.Duration // and not yet added to its time limit; below 0 after rounding up
	due    time.Time
	asking bool
}

// creditTime keeps a guest from running out of time because of its owners. It never waits for Slurm.
func (e *Enforcer) creditTime(ctx context.Context, h *host, v *visit) {
	h.mu.Lock()
	defer h.mu.Unlock()
	c := &v.credit
	if v.leaving != "" || c.asking || c.held < leastCredit || time.Now().Before(c.due) {
		return
	}
	c.asking = true
	owed := (c.held + time.Minute - 1).Truncate(time.Minute)
	e.node.Tasks.Go(func() {
		given, due, lost := e.raiseLimit(ctx, v, owed)
		h.mu.Lock()
		defer h.mu.Unlock()
		c.held, c.due, c.asking = c.held-given, due, false
		if lost && h.visit == v && c.held > time.Since(v.job.Start)/2 {
			h.sendAway(share.Starved, v.job.Settings.Guests.Grace)
		}
	})
}

// raiseLimit returns the time that it added, and when to try again. lost says that the guest is about to run out of time.
func (e *Enforcer) raiseLimit(ctx context.Context, v *visit, owed time.Duration) (given time.Duration, due time.Time, lost bool) {
	j := v.job
	job, err := e.slurm.Job(ctx, j.JobID, e.node.Name)
	switch {
	case err != nil || job.State != "RUNNING":
		return 0, time.Now().Add(creditRetry), false
	case job.Limit == 0:
		return 0, time.Now().Add(time.Hour), false
	case time.Until(job.Deadline) > creditWithin:
		return 0, job.Deadline.Add(-creditWithin), false
	}
	v.askedLimit.CompareAndSwap(0, int64(job.Limit))
	if err := e.slurm.ExtendTime(ctx, job, owed); err != nil {
		j.Log.WithError(err).Warn("the guest's time limit was not raised")
		j.Note(share.NoteTimeLimit, "the time for which the guest waited for its GPU counts against its time limit, which Slurm refused to raise.")
		return 0, time.Now().Add(creditRetry), j.Batch && time.Until(job.Deadline) < creditRetry
	}
	j.Note(share.NoteTimeLimit, "the guest's time limit was raised by the time for which it waited for its GPU.")
	return owed, job.Deadline.Add(owed - creditWithin), false
}
