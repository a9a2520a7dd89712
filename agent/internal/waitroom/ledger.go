package waitroom

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"github.com/google/renameio/v2"

	"cotenant/agent/internal/roster"
	"cotenant/agent/jobdir"
	"cotenant/agent/slurm"
)

// paidAhead is added to the limit of a job that has not begun, and taken back when it does. It keeps
// the job from running out of time while the agent is down.
const paidAhead = 30 * time.Minute

// ledger is what a job's wait has cost it, and what it has been given for that. It is kept in the
// job's folder, so that it outlives the agent and goes with the run.
type ledger struct {
	Since    time.Time     `json:"since"`
	Covered  time.Duration `json:"covered"`  // how much of the wait has been seen to
	Added    time.Duration `json:"added"`    // to the job's time limit
	Limit    time.Duration `json:"limit"`    // as we left it. One that somebody has set since is theirs.
	Remarked bool          `json:"remarked"` // The job's comment says that it waits.

	refusal error // Slurm's, of the last try to add time
}

func ledgerPath(dir jobdir.Dir) string { return filepath.Join(string(dir), "wait") }

func hasLedger(node *roster.Roster, jobID uint32) bool {
	_, err := os.Stat(ledgerPath(jobdir.For(node.RunDir, jobID)))
	return err == nil
}

// openLedger takes up the job's ledger, or starts one.
func openLedger(j *roster.Job) (l ledger) {
	if text, err := os.ReadFile(ledgerPath(j.Dir)); err != nil || json.Unmarshal(text, &l) != nil {
		l = ledger{Since: time.Now()}
		l.save(j)
	}
	return l
}

func (l ledger) save(j *roster.Job) {
	text, err := json.Marshal(l)
	if err == nil {
		err = renameio.WriteFile(ledgerPath(j.Dir), text, 0o600, renameio.WithTempDir(string(j.Dir)))
	}
	if err != nil {
		j.Log.WithError(err).Warn("the next agent will not know how long the job has waited")
	}
}

// length is 0 for a job that has not waited.
func (l ledger) length() time.Duration {
	if l.Since.IsZero() {
		return 0
	}
	return time.Since(l.Since)
}

// owed is in whole minutes, as Slurm's limits are, and includes the minute that has begun.
func (l ledger) owed() time.Duration {
	return l.length().Truncate(time.Minute) + time.Minute - l.Covered
}

func (l ledger) outcome() string {
	switch {
	case l.refusal != nil && l.owed() > 0:
		return fmt.Sprintf(" That counts against its time limit, which Slurm refused to raise: %v.", l.refusal)
	case l.Added > 0:
		return fmt.Sprintf(" Its time limit was raised by %.0f min.", l.Added.Minutes())
	default:
		return ""
	}
}

// keepBooks raises the job's time limit ahead of the wait, and shows in its comment why nothing runs.
func (q *Room) keepBooks(ctx context.Context, j *roster.Job, w *wait) {
	remark := !w.Remarked && w.length() >= q.node.Settings().MIG.BatchWait
	ahead := time.Duration(0)
	if w.holdsScript() && len(j.Nodes) == 1 && !w.job.IsHeterogeneous() && w.job.JobID != 0 {
		ahead = paidAhead
	}
	if !remark && w.owed()+ahead <= 0 && w.job.JobID != 0 {
		return
	}
	err := q.payOwed(ctx, j, w, ahead)
	// Another of the job's nodes may have taken the remark away, when its own wait ended.
	if err == nil && (remark || w.Remarked && !w.job.Remarks(waitingRemark)) {
		err = q.slurm.Update(ctx, w.job.DisplayID, w.job.Remark(q.remark()))
		w.Remarked = err == nil
	}
	w.save(j)
	if err != nil && ctx.Err() == nil {
		j.Log.WithError(err).Warn("a job that waits for room was not changed")
		w.chargeAt = time.Now().Add(retryAfter / 4)
	}
}

func (q *Room) remark() string { return waitingRemark + " on " + q.node.Name }

// payOwed also renews w.job.
func (q *Room) payOwed(ctx context.Context, j *roster.Job, w *wait, ahead time.Duration) error {
	job, err := q.slurm.Job(ctx, j.JobID, q.node.Name)
	if err != nil {
		return err
	}
	if job.Restart != j.Restart {
		return errNotRunning
	}
	w.job = job
	if w.Added > 0 && job.Limit != w.Limit { // Whatever was paid ahead has gone with the old limit.
		w.Added, w.Covered = 0, w.Covered+min(w.owed(), 0)
	}
	owed := w.owed() + ahead
	if owed <= 0 {
		return nil
	}
	if job.State == "RUNNING" && job.Limit > 0 { // Slurm does not count the time for which a job is suspended.
		if w.refusal = q.slurm.ExtendTime(ctx, job, owed); w.refusal != nil {
			return w.refusal
		}
		w.Added, w.Limit = w.Added+owed, job.Limit+owed
	}
	w.Covered += owed
	return nil
}

// takeBack lowers the job's limit by time that was added and is not needed. It is saved first, since
// a crash must not make the job lose it twice.
func (q *Room) takeBack(ctx context.Context, j *roster.Job, w *wait, job slurm.Job, spare time.Duration) error {
	if spare = min(spare, w.Added); spare <= 0 || job.Limit != w.Limit {
		return nil
	}
	w.Added, w.Covered, w.Limit = w.Added-spare, w.Covered-spare, w.Limit-spare
	if j.Dir.Exists() {
		w.save(j)
	}
	return q.slurm.ExtendTime(ctx, job, -spare)
}

// endWait settles a job's wait, also one that began under an earlier agent, and returns its ledger.
func (q *Room) endWait(ctx context.Context, j *roster.Job) ledger {
	w := q.waitOf(j)
	if w == nil {
		if !hasLedger(q.node, j.JobID) {
			return ledger{}
		}
		w = &wait{ledger: openLedger(j)}
	}
	if w.Remarked || w.Added > 0 || w.length() >= time.Second {
		err := q.payOwed(ctx, j, w, 0)
		if err == nil {
			err = q.takeBack(ctx, j, w, w.job, -w.owed())
		}
		if err != nil {
			j.Log.WithError(err).Warn("the job's time limit does not match its wait for room")
		}
		if w.job.Remarks(q.remark() + "]") {
			_ = q.slurm.Update(ctx, w.job.DisplayID, w.job.Remark("")) // A stale remark does no harm.
		}
	}
	q.forget(j)
	_ = os.Remove(ledgerPath(j.Dir)) // It goes with the folder anyway.
	return w.ledger
}
