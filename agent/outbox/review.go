package outbox

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"cotenant/agent/share"
	"cotenant/agent/slurm"
	"cotenant/db"
)

// Whenever slurmctld starts, it reports the end of every job that it still has, and its own copy of
// the comment replaces slurmdbd's. That copy cannot be changed once the job has ended. So a delivered
// entry stays until its part has been read back after slurmctld has forgotten the job.

const (
	// settleTime covers slurmctld's purge of old jobs, once a minute, and its queue of messages for slurmdbd.
	settleTime = 2 * time.Minute
	// reviewInterval is above Slurm's default MinJobAge and settleTime together, so a lone job needs one review.
	reviewInterval = 8 * time.Minute
)

// controller is slurmctld. Only a Ledger that is also one has its deliveries reviewed.
type controller interface {
	Controller(ctx context.Context) (slurm.Controller, error)
	Remembers(ctx context.Context, jobID uint32) (bool, error)
}

var _ controller = slurm.Client{}

// memory tells which jobs slurmctld had forgotten at one moment. Its zero value knows of none.
type memory struct {
	slurmctld controller
	started   time.Time
	horizon   time.Time // it keeps no ordinary job that ended before this
}

func askMemory(ctx context.Context, slurmctld controller, now time.Time) (memory, error) {
	facts, err := slurmctld.Controller(ctx)
	if err != nil {
		return memory{}, err
	}
	m := memory{slurmctld: slurmctld, started: facts.Started}
	if facts.MinJobAge > 0 && now.Sub(facts.Started) > settleTime {
		m.horizon = now.Add(-facts.MinJobAge - settleTime)
	}
	return m, nil
}

// forgot must be asked before the record is read, or a restart could come between the two.
func (m memory) forgot(ctx context.Context, run share.Run) bool {
	if !run.End.Before(m.horizon) {
		return false
	}
	// The task that has its array's id, and a part of a heterogeneous job, are kept as long as any of the others.
	if !strings.HasPrefix(run.DisplayID, fmt.Sprint(run.JobID, "_")) && !strings.Contains(run.DisplayID, "+") {
		return true
	}
	kept, err := m.slurmctld.Remembers(ctx, run.JobID)
	return err == nil && !kept
}

// review reads delivered parts again: those that are safe from now on, and all if slurmctld has restarted.
func (s *Sender) review(ctx context.Context, courier courier, slurmctld controller) error {
	now := s.Now()
	s.nextReview = now.Add(reviewInterval)
	memory, err := askMemory(ctx, slurmctld, now)
	if err != nil {
		s.Log.WithError(err).Debug("delivered summaries are reviewed later")
		return nil
	}
	endedBefore := memory.horizon
	if memory.started.After(s.lastReview.Add(-settleTime)) {
		endedBefore = db.Parked
	}
	for last := int64(0); ; {
		entries, err := s.Store.DeliveredEntries(ctx, last, endedBefore, batchSize)
		if err != nil {
			return err
		}
		if len(entries) == 0 {
			s.lastReview = now
			return nil
		}
		last = entries[len(entries)-1].ID
		safe := memory.forgotten(ctx, entries)
		outcomes, err := courier.advance(ctx, runsOf(entries))
		if errors.Is(err, slurm.ErrNoAccounting) {
			return s.discard(ctx)
		}
		if err != nil {
			s.holdOff(err)
			return nil
		}
		for i, entry := range entries {
			if err := s.recordReview(ctx, entry, outcomes[i], safe[i]); err != nil {
				return err
			}
		}
	}
}

func (m memory) forgotten(ctx context.Context, entries []db.Entry) []bool {
	answers := make([]bool, len(entries))
	for i, entry := range entries {
		answers[i] = m.forgot(ctx, entry.Run)
	}
	return answers
}

func (s *Sender) recordReview(ctx context.Context, entry db.Entry, result outcome, safe bool) error {
	if result.verdict != present {
		s.Log.WithField("job", displayID(entry.Run)).Info("the summary was lost from Slurm's accounting, as when slurmctld restarts, and is sent again")
		entry.Delivered, entry.Attempts, entry.Seen = false, 0, 0
		return s.record(ctx, entry, result)
	}
	if !safe {
		return nil
	}
	_, err := s.Store.RemoveEntry(ctx, entry.ID, entry.Run.JobID)
	return err
}

// keepForReview marks an entry as delivered. Only Export heeds its due time.
func keepForReview(ctx context.Context, store *db.DB, entry db.Entry, now time.Time) error {
	entry.Delivered, entry.Due, entry.Problem = true, now.Add(reviewInterval), ""
	return store.UpdateEntry(ctx, entry)
}
