// Package waitroom deals with a job whose card has no room for its MIG instance. A step waits in
// place for a while. A batch job then goes back to Slurm's queue, and is let go when there is room.
package waitroom

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"cotenant/agent/internal/loop"
	"cotenant/agent/internal/roster"
	"cotenant/agent/mig"
	"cotenant/agent/slurm"
)

const (
	// backstop is when Slurm restarts a waiting job by itself, should the agent die.
	backstop = 5 * time.Minute
	// After this many returns to the queue a job goes first, however short its wait.
	maxBounces = 2

	waitersState = "waiters"
)

// Controller is what the waiting room asks of Slurm.
type Controller interface {
	Job(ctx context.Context, id uint32, node string) (slurm.Job, error)
	Queue(ctx context.Context, ids []uint32) (map[uint32]slurm.Entry, error)
	Nodes(ctx context.Context, names ...string) ([]slurm.Node, error)
	Update(ctx context.Context, displayID string, changes ...string) error
	Requeue(ctx context.Context, job slurm.Job, force bool) error
	MayResize(ctx context.Context, job slurm.Job, count int) error
	Resize(ctx context.Context, job slurm.Job, count int) error
}

// Store keeps the waiting jobs across a restart.
type Store interface {
	LoadState(ctx context.Context, name string) ([]byte, error)
	SaveState(ctx context.Context, name string, value []byte) error
}

// Room is one node's waiting room.
type Room struct {
	node    *roster.Roster
	slurm   Controller
	store   Store
	changed loop.Signal

	saving sync.Mutex // is held while the waiters are written, and comes before mu

	mu      sync.Mutex
	waiters []*waiter                 // oldest first
	inPlace map[*roster.Job]time.Time // since when each job's step has waited where it is
}

// New picks up the jobs that waited under an earlier agent. Any that it cannot read are left to
// Slurm, which restarts them after the backstop.
func New(ctx context.Context, node *roster.Roster, controller Controller, store Store) *Room {
	q := &Room{node: node, slurm: controller, store: store, changed: loop.NewSignal(), inPlace: map[*roster.Job]time.Time{}}
	if err := q.loadWaiters(ctx); err != nil {
		node.Log.WithError(err).Errorf("jobs that waited for room cannot be read, so Slurm restarts them within %v", backstop)
	}
	return q
}

// Changed says that a card may have more room. It never blocks.
func (q *Room) Changed() { q.changed.Raise() }

// Leave says that a job's run on this node has ended.
func (q *Room) Leave(j *roster.Job) {
	q.mu.Lock()
	defer q.mu.Unlock()
	delete(q.inPlace, j)
	q.Changed()
}

// waiter is a batch job that went back to the queue because its GPU had no place for its instance.
// Its JSON is stored.
type waiter struct {
	JobID   uint32    `json:"job_id"`
	Shards  int       `json:"shards"` // the count that it asked for
	Type    string    `json:"type"`   // the type of GPU that it asked for, if any
	GPU     string    `json:"gpu"`    // the card that had no room
	Since   time.Time `json:"since"`
	Bounces int       `json:"bounces"`

	Job      slurm.Job `json:"job"`      // as it was when it went back
	Slept    time.Time `json:"slept"`    // when it went back, or its start was last put off
	Woken    time.Time `json:"woken"`    // when it was let go; zero while it sleeps
	Excluded bool      `json:"excluded"` // we have added this node to its ExcNodeList
	Padded   int       `json:"padded"`   // the count that we have asked of Slurm instead of Shards

	Stays      bool `json:"stays"`      // no other node took it the last time
	Unpaddable bool `json:"unpaddable"` // its limits allow no larger count
}

// NoRoom lets the step wait a while, then gives up. It returns "" for the step to ask again, and
// otherwise the reason to refuse it. The caller holds the job's lock.
func (q *Room) NoRoom(ctx context.Context, j *roster.Job, batch bool, cause error) (refusal string, err error) {
	cfg := q.node.Settings().MIG
	wait := cfg.SrunWait
	if batch {
		wait = cfg.BatchWait
	}
	if !q.hasWaited(j, wait) {
		return "", nil
	}
	if !batch {
		return fmt.Sprintf("%v. The job waited %v. Try again, ask for a size that fits, or use sbatch, which waits in the queue", cause, wait), nil
	}
	if err := q.sendBack(ctx, j); err != nil {
		return "", err
	}
	return fmt.Sprintf("%v. The job has gone back to the queue, and will start when there is room", cause), nil
}

// hasWaited starts the job's wait in place, or tells whether it is over.
func (q *Room) hasWaited(j *roster.Job, wait time.Duration) bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.inPlace[j].IsZero() {
		q.inPlace[j] = time.Now()
		q.Changed() // While it holds these shards, Slurm will put a waiting job elsewhere.
	}
	if time.Since(q.inPlace[j]) < wait {
		return false
	}
	delete(q.inPlace, j)
	return true
}

func (q *Room) sendBack(ctx context.Context, j *roster.Job) error {
	job, err := q.slurm.Job(ctx, j.JobID, q.node.Name)
	if err != nil {
		return err
	}
	if job.State != "RUNNING" { // cancelled meanwhile, or already sent back: a requeue would revive it
		return nil
	}
	first := j.Allocation()
	q.mu.Lock()
	w := q.waiter(j.JobID)
	if w == nil {
		w = &waiter{JobID: j.JobID, Shards: first.Count, Type: job.ShareType(), Since: time.Now()}
		q.waiters = append(q.waiters, w)
	} else if w.Excluded {
		job.Excluded = w.Job.Excluded
	}
	w.GPU, w.Job, w.Slept, w.Woken = first.GPUUUID, job, time.Now(), time.Time{}
	w.Bounces++
	q.mu.Unlock()
	q.saveWaiters(ctx)

	if err := q.slurm.Requeue(ctx, job, true); err != nil {
		return err
	}
	j.Requeued = true
	q.mu.Lock()
	w.Slept = time.Now()
	q.mu.Unlock()
	j.Log.Info("sent back to the queue for want of room")
	if err := q.slurm.Update(ctx, job.DisplayID, job.Remark(waitingRemark+" on "+q.node.Name), slurm.StartIn(backstop)); err != nil {
		j.Log.WithError(err).Warn("the job's comment does not say why it waits")
	}
	return nil
}

const waitingRemark = "waiting for room for a MIG instance"

// UndoPadding gives a job that starts here the count that it asked for, and clears our remark from its
// comment. It returns the larger count that Slurm has for the job, or 0.
func (q *Room) UndoPadding(ctx context.Context, job *slurm.Job) (padded int) {
	if job.Remarks(waitingRemark) {
		_ = q.slurm.Update(ctx, job.DisplayID, job.Remark("")) // a stale remark does no harm
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	w := q.waiter(job.JobID)
	if w == nil {
		return 0
	}
	if job.GPUs[0].Count == w.Padded {
		job.GPUs[0].Count = w.Shards
	} else {
		w.Shards, w.Padded = job.GPUs[0].Count, 0 // its owner may have changed it
	}
	return w.Padded
}

// KeptFor returns the job, other than id, for which a GPU is being kept, or 0. Without that, small
// jobs could take every slice that comes free and starve a large one.
func (q *Room) KeptFor(c *roster.Card, id uint32) uint32 {
	q.mu.Lock()
	defer q.mu.Unlock()
	layout := c.Layout.Load()
	// Beside an instance that no job's end removes, waiting may never make room.
	if layout == nil || slices.ContainsFunc(layout.Instances, func(i mig.Instance) bool { return i.State == mig.Stuck || i.State == mig.Foreign }) {
		return 0
	}
	for _, w := range q.waiters {
		if w.GPU != c.UUID || !q.hasClaim(w) {
			continue
		}
		if w.JobID == id {
			break
		}
		return w.JobID
	}
	return 0
}

func (q *Room) hasClaim(w *waiter) bool {
	overdue := w.Bounces > maxBounces || time.Since(w.Since) > q.node.Settings().MIG.Patience
	// One that Slurm does not start although it has been let go must not keep the GPU idle.
	return overdue && (w.Woken.IsZero() || time.Since(w.Woken) < claimAfterWaking)
}

// waiter may be called with q.mu held.
func (q *Room) waiter(id uint32) *waiter {
	if at := slices.IndexFunc(q.waiters, func(w *waiter) bool { return w.JobID == id }); at >= 0 {
		return q.waiters[at]
	}
	return nil
}

// Drop forgets a job that has found room, or has left the queue.
func (q *Room) Drop(ctx context.Context, id uint32) {
	q.mu.Lock()
	before := len(q.waiters)
	q.waiters = slices.DeleteFunc(q.waiters, func(w *waiter) bool { return w.JobID == id })
	dropped := len(q.waiters) < before
	q.mu.Unlock()
	if dropped {
		q.saveWaiters(ctx)
		q.Changed()
	}
}

func (q *Room) saveWaiters(ctx context.Context) {
	q.saving.Lock()
	defer q.saving.Unlock()
	q.mu.Lock()
	records, err := json.Marshal(q.waiters)
	q.mu.Unlock()
	if err == nil {
		err = q.store.SaveState(ctx, waitersState, records)
	}
	if err != nil && ctx.Err() == nil {
		q.node.Log.WithError(err).Error("the jobs that wait for room were not stored")
	}
}

func (q *Room) loadWaiters(ctx context.Context) error {
	records, err := q.store.LoadState(ctx, waitersState)
	if err != nil || records == nil {
		return err
	}
	var stored []json.RawMessage
	if err := json.Unmarshal(records, &stored); err != nil {
		return err
	}
	var problems []error
	for _, record := range stored {
		var w waiter
		if err := json.Unmarshal(record, &w); err != nil || len(w.Job.GPUs) == 0 {
			problems = append(problems, fmt.Errorf("the record %.60q is damaged", record))
			continue
		}
		q.waiters = append(q.waiters, &w)
	}
	return errors.Join(problems...)
}
