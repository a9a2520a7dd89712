// Package waitroom deals with a job for which its card has no room. The job waits where Slurm put it,
// holding its allocation, and gets the time back. It goes back to Slurm's queue only if another card
// has room for it, or if no job's end would make any here.
//
// Slurm is the only scheduler. Nothing here orders or holds back pending jobs, and a job that goes
// back is put as nearly as can be where it was in the queue.
package waitroom

import (
	"context"
	"fmt"
	"sync"
	"time"

	"cotenant/agent/internal/loop"
	"cotenant/agent/internal/roster"
	"cotenant/agent/share"
	"cotenant/agent/slurm"
)

const (
	roundInterval = time.Second
	// askedWithin is how lately a job's step must have asked for the job to count as waiting.
	askedWithin = 5 * time.Second
	// retryAfter spaces the tries of a change that Slurm has refused.
	retryAfter = time.Minute

	waitingRemark = "waiting for room for a MIG instance"
)

// Controller is what the waiting room asks of Slurm.
type Controller interface {
	Job(ctx context.Context, id uint32, node string) (slurm.Job, error)
	Nodes(ctx context.Context, names ...string) ([]slurm.Node, error)
	Settings(ctx context.Context) (map[string]string, error)
	Update(ctx context.Context, displayID string, changes ...string) error
	ExtendTime(ctx context.Context, job slurm.Job, by time.Duration) error
	Requeue(ctx context.Context, job slurm.Job, force bool) error
	MayResize(ctx context.Context, job slurm.Job, count int) error
	Resize(ctx context.Context, job slurm.Job, count int) error
}

// Room is one node's waiting room.
type Room struct {
	node    *roster.Roster
	slurm   Controller
	returns *returns
	changed loop.Signal
	others  otherNodes // belongs to Run

	mu    sync.Mutex
	waits map[*roster.Job]*wait
}

// wait is a job that waits in place. The job's lock guards it.
type wait struct {
	ledger
	asked    time.Time // when a step last asked
	held     time.Time // when a step last asked that the job's script waits for
	chargeAt time.Time // Slurm is not asked to change the job before this.

	way        way       // the way out that the last round saw
	waySince   time.Time // since when it has been open
	leaveAt    time.Time // The job is not sent back before this.
	unpaddable bool      // Its limits allow no larger count.
	job        slurm.Job // as Slurm last described it

	inRing      bool
	ringChecked time.Time
}

// holdsScript tells whether the job's script has not begun, and cannot before this node has room.
func (w *wait) holdsScript() bool { return time.Since(w.held) <= askedWithin }

// New picks up the jobs that an earlier agent sent back. Any that it cannot read are left to Slurm,
// which restarts them after its usual pause.
func New(ctx context.Context, node *roster.Roster, controller Controller, store Store) *Room {
	q := &Room{node: node, slurm: controller, changed: loop.NewSignal(), waits: map[*roster.Job]*wait{}}
	q.returns = loadReturns(ctx, store, node.Log)
	return q
}

// Run looks after the jobs that wait, or are on their way back into the queue, until ctx ends.
func (q *Room) Run(ctx context.Context) {
	for ctx.Err() == nil {
		if q.round(ctx) {
			loop.Pause(ctx, roundInterval)
		} else {
			q.changed.Wait(ctx, time.Hour)
		}
	}
}

// round tells whether there was anything to look after.
func (q *Room) round(ctx context.Context) (busy bool) {
	for _, r := range q.returns.list() {
		busy = true
		q.follow(ctx, r.JobID)
	}
	for _, c := range q.node.Cards {
		for _, claim := range q.node.Claims(c) {
			if q.waitOf(claim.Job) != nil {
				busy = true
				q.attend(ctx, claim, c)
			}
		}
	}
	return busy
}

func (q *Room) attend(ctx context.Context, claim roster.Claim, c *roster.Card) {
	j := claim.Job
	defer q.node.Lock(j.JobID)()
	w := q.waitOf(j)
	if w == nil || j.Requeued || time.Since(w.asked) > askedWithin {
		return
	}
	if time.Now().After(w.chargeAt) {
		q.keepBooks(ctx, j, w)
	}
	if w.holdsScript() && w.job.JobID != 0 {
		q.seekWayOut(ctx, claim, c, w)
	}
}

func (q *Room) waitOf(j *roster.Job) *wait {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.waits[j]
}

// NoRoom hears that a step has found no room. It returns what to tell the step, which then asks again
// unless it is refused. A batch job's steps never are. The caller holds the job's lock.
func (q *Room) NoRoom(ctx context.Context, j *roster.Job, holdsScript bool, cause error) (message string, refused bool) {
	w := q.waitOf(j)
	if w == nil {
		w = &wait{ledger: openLedger(j)}
		q.mu.Lock()
		q.waits[j] = w
		q.mu.Unlock()
	}
	if w.asked = time.Now(); holdsScript {
		w.held = w.asked
	}
	q.changed.Raise()
	limit := q.node.Settings().MIG.SrunWait
	switch {
	case j.Batch:
		return fmt.Sprintf("%v. The job waits, and will start when there is room.", cause), false
	case time.Since(w.Since) < limit:
		return fmt.Sprintf("%v. The job waits for up to %v.", cause, limit), false
	default:
		q.endWait(ctx, j)
		return fmt.Sprintf("%v. The job waited %v. Try again, ask for a size that fits, or use sbatch, which waits as long as it takes", cause, limit), true
	}
}

// Arrived hears of a job before it is admitted. If its count was raised to move it, the job is given
// the count that it asked for, and Slurm's is returned.
func (q *Room) Arrived(ctx context.Context, job *slurm.Job) (padded int) {
	if job.Remarks(waitingRemark) && !hasLedger(q.node, job.JobID) {
		_ = q.slurm.Update(ctx, job.DisplayID, job.Remark("")) // A stale remark does no harm.
	}
	r, ok := q.returns.get(job.JobID)
	if !ok || r.Padded == 0 || job.GPUs[0].Count != r.Padded {
		return 0
	}
	job.GPUs[0].Count = r.Shards
	return r.Padded
}

// Started hears that a job has what it needs to run. The caller holds the job's lock.
func (q *Room) Started(ctx context.Context, j *roster.Job) {
	waited := q.endWait(ctx, j)
	if waited.length() >= time.Second {
		j.Note(share.NoteMode, "the job waited %v for room for its MIG instance.%s", waited.length().Round(time.Second), waited.outcome())
	}
	if waited.Added > 0 { // Time that it loses to its share later comes on top of this limit.
		j.Update(func(run *share.Run) { run.Sizing.AskedSeconds = waited.Limit.Seconds() })
		if err := j.Dir.WriteRun(j.Record()); err != nil {
			j.Log.WithError(err).Warn("a later agent will not know the job's raised time limit")
		}
	}
}

// Leave hears that a job's run on this node has ended. One that somebody else has requeued while it
// waited gets its own limit and comment back. The caller holds the job's lock.
func (q *Room) Leave(j *roster.Job) {
	w := q.waitOf(j)
	q.forget(j)
	if w == nil || j.Requeued || w.Added == 0 && !w.Remarked {
		return
	}
	ctx, cancel := context.WithTimeout(context.Background(), askedWithin)
	defer cancel()
	// If these fail, the job keeps some spare time and a stale remark.
	if job, err := q.slurm.Job(ctx, j.JobID, q.node.Name); err == nil && job.Restart > j.Restart && !job.HoldsNodes() {
		_ = q.takeBack(ctx, j, w, job, w.Added)
		_ = q.slurm.Update(ctx, job.DisplayID, job.Remark(""))
	}
}

func (q *Room) forget(j *roster.Job) {
	q.mu.Lock()
	defer q.mu.Unlock()
	delete(q.waits, j)
}
