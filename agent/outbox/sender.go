package outbox

import (
	"context"
	"errors"
	"math/rand/v2"
	"time"

	"github.com/sirupsen/logrus"

	"cotenant/agent/config"
	"cotenant/agent/share"
	"cotenant/agent/slurm"
	"cotenant/db"
)

const (
	firstRetry   = 500 * time.Millisecond
	longestRetry = 5 * time.Minute
	// turnLength is about twice what one node takes to read and write a record.
	turnLength = 250 * time.Millisecond
)

// rechecks are the waits before each further reading of a contended part. Together they outlast a
// writer that read the record before the part was there, since each of its two calls times out.
var rechecks = []time.Duration{3 * time.Second, 65 * time.Second}

// Sender empties one node's outbox. One goroutine uses it.
type Sender struct {
	Store  *db.DB
	Ledger Ledger
	Log    logrus.FieldLogger
	Now    func() time.Time

	failures int       // how many calls of sacct have failed in a row
	notUntil time.Time // while sacct fails, new entries wait too

	lastReview, nextReview time.Time // of delivered entries; the next is zero while there is none
}

// Retry forgets all waits, for when the settings may have changed.
func (s *Sender) Retry(ctx context.Context) error {
	s.notUntil, s.lastReview, s.nextReview = time.Time{}, time.Time{}, s.Now()
	return s.Store.RetryEntries(ctx)
}

// Send deals with one batch of the entries that are due. It returns when to call it again, or zero
// if nothing waits.
func (s *Sender) Send(ctx context.Context, settings config.Accounting) (time.Time, error) {
	if settings.Delivery == config.DeliveryNone {
		return time.Time{}, s.discard(ctx)
	}
	expired, err := s.Store.DropEntries(ctx, s.Now().Add(-settings.GiveUpAfter))
	if expired > 0 {
		s.Log.WithField("runs", expired).Warn("gave up sending summaries to Slurm's accounting after accounting.give_up_after; " +
			"the runs stay in this node's database")
	}
	if err != nil || settings.Delivery == config.DeliveryPull {
		return time.Time{}, err
	}
	if s.Now().Before(s.notUntil) {
		return s.notUntil, nil
	}
	if err := s.sendDue(ctx, courier{s.Ledger, settings.Field}); err != nil {
		return time.Time{}, err
	}
	return s.reviewIfDue(ctx, courier{s.Ledger, settings.Field})
}

// reviewIfDue returns when there is next something to send or to review.
func (s *Sender) reviewIfDue(ctx context.Context, courier courier) (time.Time, error) {
	backlog, err := s.Store.Backlog(ctx)
	slurmctld, reviews := s.Ledger.(controller)
	switch {
	case err != nil:
		return time.Time{}, err
	case backlog.Delivered == 0 || !reviews:
		s.nextReview = time.Time{}
		return backlog.NextDue, nil
	case s.nextReview.IsZero():
		s.nextReview = s.Now().Add(reviewInterval)
	case !s.Now().Before(s.nextReview):
		return s.Now(), s.review(ctx, courier, slurmctld)
	}
	if backlog.Waiting > 0 && backlog.NextDue.Before(s.nextReview) {
		return backlog.NextDue, nil
	}
	return s.nextReview, nil
}

func (s *Sender) discard(ctx context.Context) error {
	_, err := s.Store.DropEntries(ctx, db.Parked)
	return err
}

func (s *Sender) sendDue(ctx context.Context, courier courier) error {
	entries, err := s.takeTurns(ctx)
	if err != nil || len(entries) == 0 {
		return err
	}
	outcomes, err := courier.advance(ctx, runsOf(entries))
	switch {
	case ctx.Err() != nil:
		return ctx.Err()
	case errors.Is(err, slurm.ErrNoAccounting):
		return s.discard(ctx)
	case err != nil:
		s.holdOff(err)
		return nil
	case s.failures > 0:
		s.failures = 0
		s.Log.Info("Slurm's accounting answers again")
	}
	for i, entry := range entries {
		if err := s.record(ctx, entry, outcomes[i]); err != nil {
			return err
		}
	}
	return nil
}

// takeTurns returns the entries that are due, but first puts off new ones of jobs on several nodes:
// those nodes all finish at once.
func (s *Sender) takeTurns(ctx context.Context) ([]db.Entry, error) {
	due, err := s.Store.DueEntries(ctx, s.Now(), batchSize)
	if err != nil {
		return nil, err
	}
	var ready []db.Entry
	for _, entry := range due {
		if entry.Attempts > 0 || len(entry.Run.Nodes) <= 1 {
			ready = append(ready, entry)
			continue
		}
		entry.Attempts, entry.Due = 1, s.Now().Add(stagger(entry.Run))
		if err := s.Store.UpdateEntry(ctx, entry); err != nil {
			return nil, err
		}
	}
	return ready, nil
}

func (s *Sender) holdOff(cause error) {
	if s.failures == 0 {
		s.Log.WithError(cause).Warn("cannot read Slurm's accounting; summaries wait in the outbox " +
			"(if this node can never reach slurmdbd, set accounting.delivery to pull)")
	}
	s.notUntil = s.Now().Add(backoff(s.failures))
	s.failures++
}

func (s *Sender) record(ctx context.Context, entry db.Entry, result outcome) error {
	log := s.Log.WithField("job", displayID(entry.Run))
	wait, seen := backoff(entry.Attempts)+stagger(entry.Run), 0
	switch {
	case result.verdict == present && (!result.contended || entry.Seen >= len(rechecks)):
		log.Debug("the summary is in Slurm's accounting")
		if _, reviews := s.Ledger.(controller); reviews {
			return keepForReview(ctx, s.Store, entry, s.Now())
		}
		_, err := s.Store.RemoveEntry(ctx, entry.ID, entry.Run.JobID)
		return err
	case result.verdict == present:
		wait, seen = rechecks[entry.Seen]+stagger(entry.Run), entry.Seen+1
	case result.verdict == written && entry.Problem != "":
		// The wait for the record is over. Only lost writes should slow the next check.
		entry.Attempts, wait = 0, firstRetry+stagger(entry.Run)
	case result.verdict >= failed && result.problem != entry.Problem:
		log.Warn("the summary is not in Slurm's accounting: " + result.problem)
	}
	entry.Due, entry.Seen, entry.Problem = s.Now().Add(wait), seen, result.problem
	entry.Attempts++
	if result.verdict == blocked {
		entry.Due = db.Parked
	}
	return s.Store.UpdateEntry(ctx, entry)
}

// backoff grows by half with each attempt, with jitter so that nodes do not return all at once.
func backoff(attempts int) time.Duration {
	wait := firstRetry
	for range attempts {
		wait += wait / 2
		if wait >= longestRetry {
			wait = longestRetry
			break
		}
	}
	return wait - rand.N(wait/4)
}

// stagger is a random wait that spreads out the writes of a job's nodes.
func stagger(run share.Run) time.Duration {
	if len(run.Nodes) <= 1 {
		return 0
	}
	return rand.N(time.Duration(len(run.Nodes)) * turnLength)
}

func runsOf(entries []db.Entry) []share.Run {
	runs := make([]share.Run, len(entries))
	for i, entry := range entries {
		runs[i] = entry.Run
	}
	return runs
}
