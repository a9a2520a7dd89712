package waitroom

import (
	"context"
	"math"
	"slices"
	"strings"
	"time"

	"cotenant/agent/share"
	"cotenant/agent/slurm"
)

const (
	waiterPoll = time.Second
	// queueCheck is how often Slurm is asked about waiting jobs and other nodes.
	queueCheck = 10 * time.Second
	// headStart is how long a job that was let go has the room to itself, before the next is let go.
	headStart = 3 * time.Second
	// sidestepAfter is how long a release is waited for before a job is moved to another GPU.
	sidestepAfter    = 5 * time.Second
	claimAfterWaking = 30 * time.Second
	exclusionLasts   = 20 * time.Second
)

// Run lets waiting jobs start when Slurm would put them where there is room.
func (q *Room) Run(ctx context.Context) {
	var checked time.Time
	for ctx.Err() == nil {
		if time.Since(checked) >= queueCheck && q.pruneWaiters(ctx) {
			checked = time.Now()
			q.moveToOtherNodes(ctx)
		}
		q.wakeNext(ctx)
		q.changed.Wait(ctx, q.waiterWait())
	}
}

func (q *Room) waiterWait() time.Duration {
	if len(q.copyWaiters()) == 0 {
		return time.Hour
	}
	return waiterPoll
}

func (q *Room) copyWaiters() []waiter {
	q.mu.Lock()
	defer q.mu.Unlock()
	waiters := make([]waiter, len(q.waiters))
	for i, w := range q.waiters {
		waiters[i] = *w
	}
	return waiters
}

// amend records an intent for a waiter, then makes the change in Slurm, and takes the record back
// if that fails. It passes over a job that is being started or stopped here.
func (q *Room) amend(ctx context.Context, id uint32, record func(*waiter), act func() error) {
	defer q.node.Lock(id)()
	q.mu.Lock()
	w := q.waiter(id)
	if w == nil || q.node.Job(id) != nil {
		q.mu.Unlock()
		return
	}
	before := *w
	record(w)
	q.mu.Unlock()
	q.saveWaiters(ctx)
	if err := act(); err != nil && ctx.Err() == nil {
		q.node.Log.WithField("job", id).WithError(err).Warn("a job that waits for room was not changed")
		q.mu.Lock()
		*w = before
		w.Slept = time.Now() // not again at once
		q.mu.Unlock()
	}
}

// pruneWaiters forgets the jobs that have left the queue, and renews what would lapse for the
// others. It tells whether there were any.
func (q *Room) pruneWaiters(ctx context.Context) bool {
	waiters := q.copyWaiters()
	if len(waiters) == 0 {
		return false
	}
	var ids []uint32
	for _, w := range waiters {
		ids = append(ids, w.JobID)
	}
	queue, err := q.slurm.Queue(ctx, ids)
	if err != nil {
		return true
	}
	for _, w := range waiters {
		entry := queue[w.JobID]
		switch {
		case entry.State != "PENDING" && !slices.Contains(entry.Nodes, q.node.Name) && entry.State != "COMPLETING":
			q.Drop(ctx, w.JobID)
		case w.Excluded && time.Since(w.Woken) > exclusionLasts:
			q.amend(ctx, w.JobID, func(w *waiter) { w.Excluded, w.Woken, w.Slept, w.Stays = false, time.Time{}, time.Now(), true }, func() error {
				return q.slurm.Update(ctx, w.Job.DisplayID, "ExcNodeList="+w.Job.Excluded, slurm.StartIn(backstop))
			})
		case w.Woken.IsZero() && time.Since(w.Slept) > backstop/2:
			q.amend(ctx, w.JobID, func(w *waiter) { w.Slept, w.Stays = time.Now(), false }, func() error {
				return q.slurm.Update(ctx, w.Job.DisplayID, slurm.StartIn(backstop))
			})
		case !w.Woken.IsZero() && !w.Excluded && entry.State == "PENDING" && entry.Reason == "BeginTime" && time.Since(w.Woken) > headStart:
			// The agent died between recording the intent and telling Slurm.
			q.amend(ctx, w.JobID, func(w *waiter) { w.Woken = time.Time{} }, func() error { return nil })
		}
	}
	return true
}

// space is what one MIG GPU can take.
type space struct {
	gpuType     string
	freeShards  int   // by Slurm's count
	sizes, fits []int // in shards
}

func (r space) serves(w waiter) bool { return w.Type == "" || w.Type == r.gpuType }

func (r space) holds(shards int) bool {
	at := slices.IndexFunc(r.sizes, func(size int) bool { return size >= shards })
	return at >= 0 && slices.Contains(r.fits, r.sizes[at])
}

// countToAsk returns the shard count with which Slurm, taking the first GPU that has enough free,
// would put a job where its instance fits. That is the job's own count, or if padding is allowed
// up to twice it, to pass over GPUs whose last shards are of no use. It is 0 if there is none.
func countToAsk(spaces []space, w waiter, pad bool) int {
	most := max(w.Shards, w.Padded)
	if pad {
		most = 2 * w.Shards
	}
	for count := max(w.Shards, w.Padded); count <= most; count++ {
		at := slices.IndexFunc(spaces, func(r space) bool { return r.serves(w) && r.freeShards >= count })
		if at >= 0 && spaces[at].holds(w.Shards) {
			return count
		}
	}
	return 0
}

// spaces describes the cards in MIG mode as they are for one job, which has no room on a card that is kept for another.
func (q *Room) spaces(id uint32) []space {
	var spaces []space
	for _, c := range q.node.Cards {
		layout, perGPU := c.Layout.Load(), c.Shards()
		if layout == nil {
			continue
		}
		r := space{gpuType: c.GRES.Type, freeShards: perGPU, sizes: layout.ShardCounts(layout.Sizes, perGPU)}
		if q.KeptFor(c, id) == 0 {
			r.fits = layout.ShardCounts(layout.Fits, perGPU)
		}
		for _, j := range q.node.JobsOn(c) {
			r.freeShards -= max(int(math.Round(j.AllocationOn(c).Share*float64(perGPU))), j.Padded)
		}
		spaces = append(spaces, r)
	}
	return spaces
}

// wakeNext lets go the oldest job for which there is room. One goes at a time, so that several do
// not start for one place.
func (q *Room) wakeNext(ctx context.Context) {
	waiters := q.copyWaiters()
	if slices.ContainsFunc(waiters, func(w waiter) bool { return !w.Excluded && time.Since(w.Woken) < headStart }) {
		return
	}
	for _, w := range waiters {
		if !w.Woken.IsZero() && !w.Excluded || q.node.Job(w.JobID) != nil || time.Since(w.Slept) < slurm.RestartGap {
			continue
		}
		count := countToAsk(q.spaces(w.JobID), w, w.Job.GPUs[0].GRES == "shard" && time.Since(w.Slept) > sidestepAfter && !w.Unpaddable)
		if count > 0 {
			q.wake(ctx, w, count)
			return
		}
	}
}

func (q *Room) wake(ctx context.Context, w waiter, count int) {
	pads := count > max(w.Shards, w.Padded)
	if pads && q.slurm.MayResize(ctx, w.Job, count) != nil {
		q.amend(ctx, w.JobID, func(w *waiter) { w.Unpaddable = true }, func() error { return nil })
		return
	}
	q.amend(ctx, w.JobID, func(w *waiter) {
		w.Woken, w.Excluded = time.Now(), false
		if pads {
			w.Padded = count
		}
	}, func() error {
		if pads {
			if err := q.slurm.Resize(ctx, w.Job, count); err != nil {
				return err
			}
		}
		if w.Excluded {
			return q.slurm.Update(ctx, w.Job.DisplayID, "ExcNodeList="+w.Job.Excluded, slurm.StartIn(0))
		}
		return q.slurm.Update(ctx, w.Job.DisplayID, slurm.StartIn(0))
	})
}

// moveToOtherNodes keeps sleeping jobs off this node for a while, where another has published room.
func (q *Room) moveToOtherNodes(ctx context.Context) {
	movable := slices.DeleteFunc(q.copyWaiters(), func(w waiter) bool {
		return !w.Woken.IsZero() || w.Stays || w.Padded > 0 || w.Job.Required != "" || time.Since(w.Slept) < slurm.RestartGap
	})
	if len(movable) == 0 {
		return
	}
	nodes, _ := q.slurm.Nodes(ctx)
	for _, w := range movable {
		excluded, _ := slurm.ExpandHosts(w.Job.Excluded)
		at := slices.IndexFunc(nodes, func(other slurm.Node) bool {
			return other.Name != q.node.Name && !slices.Contains(excluded, other.Name) && hasRoom(other, w)
		})
		if at < 0 {
			continue
		}
		q.amend(ctx, w.JobID, func(w *waiter) { w.Excluded, w.Woken = true, time.Now() }, func() error {
			return q.slurm.Update(ctx, w.Job.DisplayID, "ExcNodeList="+strings.Join(append(excluded, q.node.Name), ","), slurm.StartIn(0))
		})
	}
}

func hasRoom(node slurm.Node, w waiter) bool {
	if !node.Usable || node.Offer == nil || node.FreeCPUs == 0 || !slices.Contains(node.Partitions, w.Job.Partition) {
		return false
	}
	return slices.ContainsFunc(node.Offer.GPUs, func(gpu share.GPUOffer) bool {
		r := space{gpuType: gpu.Type, fits: gpu.MIGFits}
		for _, size := range gpu.MIGSizes {
			r.sizes = append(r.sizes, size.Shards)
		}
		return r.serves(w) && r.holds(w.Shards)
	})
}
