package waitroom

import (
	"context"
	"errors"
	"math"
	"slices"
	"time"

	"cotenant/agent/internal/roster"
	"cotenant/agent/mig"
	"cotenant/agent/share"
	"cotenant/agent/slurm"
)

const (
	// mostPadding bounds a raised count, as a multiple of the job's own. That passes over any layout of eight slices.
	mostPadding = 3
	// refusedFor is how long the driver may refuse a place that is free before the job gives up on it.
	refusedFor = 10 * time.Second
	// staysFor, times the square of its restarts, is how long a job that no other node took is not offered again.
	staysFor = 20 * time.Second
	// lookInterval spaces the reads of all nodes. A large cluster adds lookPerNode for each.
	lookInterval = 3 * time.Second
	lookPerNode  = 50 * time.Millisecond
)

// way is a reason to send a job back to the queue.
type way int

const (
	stay      way = iota
	otherCard     // A larger count makes Slurm pass over this card.
	otherNode     // An exclusion makes it pass over this node.
	outOfRing     // Jobs on several nodes may be waiting for each other.
	stranded      // No job's end would make room here, and its shards may serve a smaller job.
)

// seekWayOut sends a job back once a way out has been open for mig.batch_wait. Under a backlog, other
// jobs take any room sooner than that, and the job stays.
func (q *Room) seekWayOut(ctx context.Context, claim roster.Claim, c *roster.Card, w *wait) {
	j := claim.Job
	open, count := q.findWay(ctx, claim, c, w)
	if (open == stay) != (w.way == stay) {
		w.waySince = time.Now()
	}
	w.way = open
	// A job that Slurm keeps putting where there is no room is moved ever more rarely.
	due := q.node.Settings().MIG.BatchWait + time.Duration(j.Restart*j.Restart)*time.Second
	if claim.Place != nil && claim.Place.InTheWay == 0 {
		due += refusedFor
	}
	if open == stay || time.Since(w.waySince) < due || time.Now().Before(w.leaveAt) || open != stranded && q.returns.oneIsMoving() {
		return
	}
	if open == otherCard && count > j.Padded && q.slurm.MayResize(ctx, w.job, count) != nil {
		w.unpaddable = true
		return
	}
	if err := q.leave(ctx, j, c, w, count); err != nil && ctx.Err() == nil {
		j.Log.WithError(err).Warn("the job stays where it has no room")
		w.leaveAt = time.Now().Add(retryAfter)
	}
}

// findWay also returns the count to ask for on the way to another card.
func (q *Room) findWay(ctx context.Context, claim roster.Claim, c *roster.Card, w *wait) (way, int) {
	j, a := claim.Job, claim.Job.AllocationOn(c)
	if q.mayBeInRing(ctx, claim, c, w) {
		return outOfRing, 0
	}
	if !w.job.FinishBy.IsZero() { // Slurm ends a pending job that can no longer meet its deadline.
		return stay, 0
	}
	// A site that refuses our remark would refuse the changes that move a job too.
	if movable := w.Remarked && a.GRES == "shard" && !w.job.IsHeterogeneous(); movable {
		count := 0
		if !w.unpaddable && len(j.Nodes) == 1 { // Its other nodes would take the larger count at its word.
			count = countToAsk(q.spaces(j, w.job.ShareType()), a.Count, max(a.Count, j.Padded))
		}
		// Another node costs the job no shards, but Slurm may pick a card with no room there too.
		r, _ := q.returns.get(j.JobID)
		stays := r.Stays && time.Since(r.Slept) < time.Duration(j.Restart*j.Restart)*staysFor
		if (count == 0 || j.Restart == 0) && !stays && q.others.haveRoom(ctx, q, w.job, a.Count) {
			return otherNode, 0
		}
		if count > 0 {
			return otherCard, count
		}
	}
	if !couldHold(c, a) || claim.Place != nil && claim.Place.InTheWay == 0 {
		return stranded, 0
	}
	return stay, 0
}

// couldHold tells whether a card has room for an allocation, or will have when its jobs end.
func couldHold(c *roster.Card, a share.Allocation) bool {
	layout := c.Layout.Load()
	if layout == nil {
		return true
	}
	_, ok := layout.PlaceFor(a, mig.Layout{})
	return ok
}

// leave sends a job back along w.way, unless its owner or an admin has stopped or held it.
func (q *Room) leave(ctx context.Context, j *roster.Job, c *roster.Card, w *wait, count int) error {
	job, err := q.slurm.Job(ctx, j.JobID, q.node.Name)
	// Within a second of its submission, Slurm's pause could not be told from a start time of the owner's.
	if err != nil || job.State != "RUNNING" || job.Priority == 0 || time.Since(job.Submit) < time.Second {
		w.leaveAt = time.Now().Add(2 * roundInterval)
		return err
	}
	if err := q.takeBack(ctx, j, w, job, w.Added); err != nil { // Its next run has its whole time.
		return err
	}
	r := returned{Shards: j.AllocationOn(c).Count, Padded: max(count, j.Padded), Excluded: w.way == otherNode}
	if w.way == stranded {
		r.GPU, r.Stranded = c.UUID, true
	}
	if err := q.sendBack(ctx, j, job, r, true); err != nil && !errors.Is(err, errNotRunning) {
		return err
	}
	return nil
}

// space is what one MIG GPU can take.
type space struct {
	freeShards  int   // by Slurm's count
	sizes, fits []int // in shards
}

func (s space) holds(shards int) bool {
	at := slices.IndexFunc(s.sizes, func(size int) bool { return size >= shards })
	return at >= 0 && slices.Contains(s.fits, s.sizes[at])
}

// spaces describes the cards that Slurm could give a job if it left. Its own comes first.
func (q *Room) spaces(j *roster.Job, gpuType string) []space {
	spaces := make([]space, 1)
	for _, c := range q.node.Cards {
		layout, perGPU := c.Layout.Load(), c.Shards()
		if layout == nil || gpuType != "" && gpuType != c.GRES.Type {
			continue
		}
		s := space{freeShards: perGPU, sizes: layout.ShardCounts(layout.Sizes, perGPU)}
		for _, other := range q.node.JobsOn(c) {
			if other != j {
				s.freeShards -= max(int(math.Round(other.AllocationOn(c).Share*float64(perGPU))), other.Padded)
			}
		}
		if c == j.Card() {
			spaces[0] = s
			continue
		}
		s.fits = layout.ShardCounts(q.node.RoomOn(c), perGPU)
		spaces = append(spaces, s)
	}
	return spaces
}

// countToAsk returns the least count with which Slurm can only put a job where an instance for its
// own shards fits. Which of those cards it picks depends on their cores, and does not matter. Failing
// that, it is the least count that passes over the job's own card and leaves one with room, or 0.
func countToAsk(spaces []space, shards, least int) (fallback int) {
	for count := max(least, spaces[0].freeShards+1); count <= mostPadding*shards; count++ {
		open := slices.DeleteFunc(slices.Clone(spaces), func(s space) bool { return s.freeShards < count })
		useful := slices.DeleteFunc(slices.Clone(open), func(s space) bool { return !s.holds(shards) })
		if len(useful) > 0 && len(useful) == len(open) {
			return count
		}
		if len(useful) > 0 && fallback == 0 {
			fallback = count
		}
	}
	return fallback
}

// otherNodes is the last read of what the cluster's nodes have published.
type otherNodes struct {
	nodes []slurm.Node
	read  time.Time
}

func (o *otherNodes) haveRoom(ctx context.Context, q *Room, job slurm.Job, shards int) bool {
	if job.Required != "" || job.Reservation != "" {
		return false
	}
	if time.Since(o.read) >= lookInterval+time.Duration(len(o.nodes))*lookPerNode {
		o.nodes, _ = q.slurm.Nodes(ctx) // With no answer, the job stays.
		o.read = time.Now()
	}
	excluded, _ := slurm.ExpandHosts(job.Excluded)
	excluded = append(excluded, job.Nodes...)
	own := slices.IndexFunc(o.nodes, func(node slurm.Node) bool { return node.Name == q.node.Name })
	return own >= 0 && slices.ContainsFunc(o.nodes, func(node slurm.Node) bool {
		// Only Slurm can judge a constraint, but a node with the features of this one meets it.
		alike := job.Features == "" || node.Features == o.nodes[own].Features
		return alike && node.Name != q.node.Name && !slices.Contains(excluded, node.Name) && hasRoom(node, job, shards)
	})
}

func hasRoom(node slurm.Node, job slurm.Job, shards int) bool {
	if !node.Usable || node.SetAside || node.Offer == nil || !slices.Contains(node.Partitions, job.Partition) {
		return false
	}
	if node.FreeCPUs < job.AskedCPUs || node.FreeMemoryMiB < job.MemoryMiB {
		return false
	}
	return slices.ContainsFunc(node.Offer.GPUs, func(gpu share.GPUOffer) bool {
		s := space{fits: gpu.MIGFits}
		for _, size := range gpu.MIGSizes {
			s.sizes = append(s.sizes, size.Shards)
		}
		return (job.ShareType() == "" || job.ShareType() == gpu.Type) && s.holds(shards)
	})
}
