package node

import (
	"context"
	"math"
	"slices"
	"strings"
	"time"

	"cotenant/agent/mig"
	"cotenant/agent/share"
	"cotenant/agent/slurm"
)

const (
	waiterPoll = time.Second
	// queueCheck is how often Slurm is asked about waiting jobs and other nodes.
	queueCheck = 10 * time.Second
	// settle is how long a job that was let go has the room to itself, before the next is let go.
	settle = 3 * time.Second
	// sidestepAfter is how long a release is waited for before a job is moved to another GPU.
	sidestepAfter    = 5 * time.Second
	claimAfterWaking = 30 * time.Second
	exclusionLasts   = 20 * time.Second
)

// waiterLoop lets waiting jobs start when Slurm would put them where there is room.
func (n *Node) waiterLoop(ctx context.Context) {
	var checked time.Time
	for ok := true; ok; ok = n.roomChanged.wait(ctx, n.waiterWait()) {
		if time.Since(checked) >= queueCheck && n.pruneWaiters(ctx) {
			checked = time.Now()
			n.moveToOtherNodes(ctx)
		}
		n.wakeNext(ctx)
	}
}

func (n *Node) waiterWait() time.Duration {
	if len(n.copyWaiters()) == 0 {
		return time.Hour
	}
	return waiterPoll
}

func (n *Node) copyWaiters() []waiter {
	n.mu.Lock()
	defer n.mu.Unlock()
	waiters := make([]waiter, len(n.waiters))
	for i, w := range n.waiters {
		waiters[i] = *w
	}
	return waiters
}

// change records an intent for a waiter, then makes the change in Slurm, and takes the record back
// if that fails. It passes over a job that is being started or stopped here.
func (n *Node) change(ctx context.Context, id uint32, record func(*waiter), act func() error) {
	defer n.jobLocks.lock(id)()
	n.mu.Lock()
	w := n.waiter(id)
	if w == nil || n.tenants[id] != nil {
		n.mu.Unlock()
		return
	}
	before := *w
	record(w)
	n.mu.Unlock()
	n.saveWaiters(ctx)
	if err := act(); err != nil && ctx.Err() == nil {
		n.Log.WithField("job", id).WithError(err).Warn("a job that waits for room was not changed")
		n.mu.Lock()
		*w = before
		w.Slept = time.Now() // not again at once
		n.mu.Unlock()
	}
}

// pruneWaiters forgets the jobs that have left the queue, and renews what would lapse for the
// others. It tells whether there were any.
func (n *Node) pruneWaiters(ctx context.Context) bool {
	waiters := n.copyWaiters()
	if len(waiters) == 0 {
		return false
	}
	var ids []uint32
	for _, w := range waiters {
		ids = append(ids, w.JobID)
	}
	queue, err := n.Slurm.Queue(ctx, ids)
	if err != nil {
		return true
	}
	for _, w := range waiters {
		entry := queue[w.JobID]
		switch {
		case entry.State != "PENDING" && !slices.Contains(entry.Nodes, n.Name) && entry.State != "COMPLETING":
			n.dropWaiter(ctx, w.JobID)
		case w.Excluded && time.Since(w.Woken) > exclusionLasts:
			n.change(ctx, w.JobID, func(w *waiter) { w.Excluded, w.Woken, w.Slept, w.Stays = false, time.Time{}, time.Now(), true }, func() error {
				return n.Slurm.Update(ctx, w.Job.DisplayID, "ExcNodeList="+w.Job.Excluded, slurm.StartIn(backstop))
			})
		case w.Woken.IsZero() && time.Since(w.Slept) > backstop/2:
			n.change(ctx, w.JobID, func(w *waiter) { w.Slept, w.Stays = time.Now(), false }, func() error {
				return n.Slurm.Update(ctx, w.Job.DisplayID, slurm.StartIn(backstop))
			})
		case !w.Woken.IsZero() && !w.Excluded && entry.State == "PENDING" && entry.Reason == "BeginTime" && time.Since(w.Woken) > settle:
			// The agent died between recording the intent and telling Slurm.
			n.change(ctx, w.JobID, func(w *waiter) { w.Woken = time.Time{} }, func() error { return nil })
		}
	}
	return true
}

// room is what one MIG GPU can take.
type room struct {
	uuid, gpuType string
	freeShards    int   // by Slurm's count
	sizes, fits   []int // in shards
}

func (r room) serves(w waiter) bool { return w.Type == "" || w.Type == r.gpuType }

func (r room) holds(shards int) bool {
	at := slices.IndexFunc(r.sizes, func(size int) bool { return size >= shards })
	return at >= 0 && slices.Contains(r.fits, r.sizes[at])
}

// countToAsk returns the shard count with which Slurm, taking the first GPU that has enough free,
// would put a job where its instance fits. That is the job's own count, or if padding is allowed
// up to twice it, to pass over GPUs whose last shards are of no use. It is 0 if there is none.
func countToAsk(rooms []room, w waiter, pad bool) int {
	most := max(w.Shards, w.Padded)
	if pad {
		most = 2 * w.Shards
	}
	for count := max(w.Shards, w.Padded); count <= most; count++ {
		at := slices.IndexFunc(rooms, func(r room) bool { return r.serves(w) && r.freeShards >= count })
		if at >= 0 && rooms[at].holds(w.Shards) {
			return count
		}
	}
	return 0
}

// rooms may be called with n.mu held.
func (n *Node) rooms() []room {
	var rooms []room
	for _, c := range n.migCards() {
		perGPU := c.gres.Counts["shard"]
		r := room{uuid: c.UUID, gpuType: c.gres.Type, freeShards: perGPU, sizes: c.shardCounts(c.mig.sizes), fits: c.shardCounts(c.mig.fits)}
		for _, s := range n.seatsOn(c) {
			r.freeShards -= max(int(math.Round(s.allocation().Share*float64(perGPU))), s.tenant.padded)
		}
		rooms = append(rooms, r)
	}
	return rooms
}

// shardCounts gives the most shards that each size serves, which is 0 for a size smaller than a shard.
func (c *card) shardCounts(sizes []mig.Size) []int {
	counts := make([]int, len(sizes))
	for i, size := range sizes {
		counts[i] = size.Slices * c.gres.Counts["shard"] / c.mig.slices
	}
	return counts
}

// wakeNext lets go the oldest job for which there is room. One goes at a time, so that several do
// not start for one place.
func (n *Node) wakeNext(ctx context.Context) {
	waiters := n.copyWaiters()
	if slices.ContainsFunc(waiters, func(w waiter) bool { return !w.Excluded && time.Since(w.Woken) < settle }) {
		return
	}
	for _, w := range waiters {
		if !w.Woken.IsZero() && !w.Excluded || n.tenant(w.JobID) != nil || time.Since(w.Slept) < slurm.RestartGap {
			continue
		}
		n.mu.Lock()
		rooms := n.rooms()
		n.mu.Unlock()
		for i, r := range rooms {
			if n.claimOn(n.cardByUUID(r.uuid), w.JobID) != 0 {
				rooms[i].fits = nil
			}
		}
		count := countToAsk(rooms, w, w.Job.GPUs[0].GRES == "shard" && time.Since(w.Slept) > sidestepAfter && !w.Unpaddable)
		if count > 0 {
			n.wake(ctx, w, count)
			return
		}
	}
}

func (n *Node) wake(ctx context.Context, w waiter, count int) {
	pads := count > max(w.Shards, w.Padded)
	if pads && n.Slurm.MayResize(ctx, w.Job, count) != nil {
		n.change(ctx, w.JobID, func(w *waiter) { w.Unpaddable = true }, func() error { return nil })
		return
	}
	n.change(ctx, w.JobID, func(w *waiter) {
		w.Woken, w.Excluded = time.Now(), false
		if pads {
			w.Padded = count
		}
	}, func() error {
		if pads {
			if err := n.Slurm.Resize(ctx, w.Job, count); err != nil {
				return err
			}
		}
		if w.Excluded {
			return n.Slurm.Update(ctx, w.Job.DisplayID, "ExcNodeList="+w.Job.Excluded, slurm.StartIn(0))
		}
		return n.Slurm.Update(ctx, w.Job.DisplayID, slurm.StartIn(0))
	})
}

// moveToOtherNodes keeps sleeping jobs off this node for a while, where another has published room.
func (n *Node) moveToOtherNodes(ctx context.Context) {
	movable := slices.DeleteFunc(n.copyWaiters(), func(w waiter) bool {
		return !w.Woken.IsZero() || w.Stays || w.Padded > 0 || w.Job.Required != "" || time.Since(w.Slept) < slurm.RestartGap
	})
	if len(movable) == 0 {
		return
	}
	nodes, _ := n.Slurm.Nodes(ctx)
	for _, w := range movable {
		excluded, _ := slurm.ExpandHosts(w.Job.Excluded)
		at := slices.IndexFunc(nodes, func(other slurm.Node) bool {
			return other.Name != n.Name && !slices.Contains(excluded, other.Name) && hasRoom(other, w)
		})
		if at < 0 {
			continue
		}
		n.change(ctx, w.JobID, func(w *waiter) { w.Excluded, w.Woken = true, time.Now() }, func() error {
			return n.Slurm.Update(ctx, w.Job.DisplayID, "ExcNodeList="+strings.Join(append(excluded, n.Name), ","), slurm.StartIn(0))
		})
	}
}

func hasRoom(node slurm.Node, w waiter) bool {
	if !node.Usable || node.Offer == nil || node.FreeCPUs == 0 || !slices.Contains(node.Partitions, w.Job.Partition) {
		return false
	}
	return slices.ContainsFunc(node.Offer.GPUs, func(gpu share.GPUOffer) bool {
		r := room{gpuType: gpu.Type, fits: gpu.MIGFits}
		for _, size := range gpu.MIGSizes {
			r.sizes = append(r.sizes, size.Shards)
		}
		return r.serves(w) && r.holds(w.Shards)
	})
}
