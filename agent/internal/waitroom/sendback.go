package waitroom

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"cotenant/agent/internal/roster"
	"cotenant/agent/share"
	"cotenant/agent/slurm"
)

const (
	// exclusionLasts is how long another node has to take a job. Slurm tries within batch_sched_delay, 3 s by default.
	exclusionLasts = 10 * time.Second
	// followInterval spaces the looks at a job that is back in the queue and needs nothing.
	followInterval = 30 * time.Second
	// releasedPause is how far ahead the first release set the start time of a job that it sent back.
	releasedPause = 5 * time.Minute
)

var errNotRunning = errors.New("it is no longer running")

// Restart sends a running job back to the queue, if it allows that, and spares it Slurm's pause and
// the loss of its place. The caller holds the job's lock.
func (q *Room) Restart(ctx context.Context, j *roster.Job, job slurm.Job) error {
	return q.sendBack(ctx, j, job, returned{}, false)
}

// sendBack records the intent first, so that a later agent finishes what this one begins.
func (q *Room) sendBack(ctx context.Context, j *roster.Job, job slurm.Job, r returned, force bool) error {
	if job.Restart != j.Restart || len(job.GPUs) == 0 { // This node was cut off, and the job has started again elsewhere.
		return errNotRunning
	}
	r.JobID, r.Job, r.Slept = j.JobID, job, time.Now()
	q.returns.put(ctx, r)
	q.changed.Raise()
	if err := q.slurm.Requeue(ctx, job, force); err != nil {
		return err
	}
	r.Slept = time.Now()
	q.returns.put(ctx, r)
	// Slurm passes over a job that has just been cancelled, and calls that a success.
	if now, err := q.slurm.Job(ctx, j.JobID, q.node.Name); err == nil && now.Restart == job.Restart {
		return errNotRunning
	}
	j.Requeued = true
	j.CountHarm(func(harm *share.Harm) { harm.SentBack++ })
	j.Log.Info("sent back to the queue")
	return nil
}

// follow does what is left to do for a job that was sent back. Each change is made only while the
// field is as the requeue left it, so none undoes the owner's, and any can be tried twice.
func (q *Room) follow(ctx context.Context, id uint32) {
	defer q.node.Lock(id)()
	r, ok := q.returns.get(id)
	if !ok || !q.isDue(r) {
		return
	}
	job, err := q.slurm.Job(ctx, id, q.node.Name)
	here := q.node.Job(id)
	done := false
	switch {
	case errors.Is(err, slurm.ErrNoJob):
		done, err = true, nil
	case err != nil, job.State == "COMPLETING", job.State == "REQUEUED":
	case job.State == "PENDING" && job.Restart == r.Job.Restart+1:
		err = q.readmit(ctx, &r, job)
		done = !r.Woken.IsZero() && !r.Excluded && !r.Stranded && !r.Stays && r.Padded == 0
	default:
		if job.Requeue && !r.Job.Requeue && job.HoldsNodes() { // An agent died while --no-requeue was lifted.
			err = q.slurm.Update(ctx, job.WholeID(), "Requeue=0")
		}
		r.Woken, r.Excluded, r.Stranded = time.Now(), false, false
		// The record of a job that has come back says what it asked for, and is needed until it has room.
		done = !job.HoldsNodes() || len(job.GPUs) == 0 || here != nil && here.Stage() != roster.Admitted
	}
	r.next = time.Now().Add(followInterval)
	if r.failed = err != nil; r.failed && ctx.Err() == nil {
		q.node.Log.WithField("job", id).WithError(err).Warn("a job that was sent back to the queue was not changed")
	}
	if done {
		q.returns.drop(ctx, id)
	} else {
		q.returns.put(ctx, r)
	}
}

func (q *Room) isDue(r returned) bool {
	switch {
	case time.Now().After(r.next) && time.Since(r.Slept) >= slurm.RestartGap:
		return true
	case r.failed || time.Since(r.Slept) < slurm.RestartGap:
		return false
	default:
		return r.Woken.IsZero() || r.Excluded && time.Since(r.Woken) >= exclusionLasts || r.Stranded && !q.isStranded(r)
	}
}

func (q *Room) isStranded(r returned) bool {
	if r.Rival != 0 {
		return r.Stranded && q.node.Job(r.Rival) != nil
	}
	c := q.node.FindCard(func(c *roster.Card) bool { return c.UUID == r.GPU })
	held := r.Job.GPUs[0]
	return r.Stranded && c != nil && !couldHold(c, share.Allocation{GRES: held.GRES, Count: r.Shards, CountPerGPU: max(c.GRES.Counts[held.GRES], 1)})
}

// readmit puts a pending job where it was in the queue, and on its way to where there is room.
func (q *Room) readmit(ctx context.Context, r *returned, job slurm.Job) error {
	settings, err := q.slurm.Settings(ctx)
	if err != nil {
		return err
	}
	rules, first := slurm.RequeueRulesOf(settings), r.Woken.IsZero()
	// A job that is held, or has a start time of its owner's, is in no hurry.
	paused := job.Priority > 0 && (rules.IsPaused(job) || r.Bounces > 0 && job.Eligible.Sub(r.Slept.Add(releasedPause)).Abs() < 3*time.Second)
	var changes []string
	if job.Requeue && !r.Job.Requeue && first {
		changes = append(changes, "Requeue=0")
	}
	if points := rules.PointsLost(r.Job); points > 0 && job.Nice == r.Job.Nice && first {
		changes = append(changes, fmt.Sprint("Nice=", job.Nice-points))
	}

	ours := strings.TrimPrefix(r.Job.Excluded+","+q.node.Name, ",")
	remark := waitingRemark + ", away from " + q.node.Name
	// The remark comes with our exclusion, and tells it from the same one of the owner's.
	excluded, stays := r.Excluded && sameHosts(job.Excluded, ours) && (!first || job.Remarks(remark)), r.Stays
	switch {
	case excluded && !first && time.Since(r.Woken) >= exclusionLasts:
		changes, excluded, stays = append(changes, "ExcNodeList="+r.Job.Excluded), false, true
	case r.Excluded && first && paused && job.Required == "" && sameHosts(job.Excluded, r.Job.Excluded):
		changes, excluded = append(changes, "ExcNodeList="+ours, job.Remark(remark)), true
	}
	if job.Remarks(waitingRemark) && !excluded && !r.Stranded {
		changes = append(changes, job.Remark(""))
	}
	if r.Padded > r.Job.GPUs[0].Count && first && paused && job.Request == r.Job.Request {
		// Some sites let only root change jobs. The count is within the job's limits, and gives it no more of the GPU.
		if q.slurm.Resize(ctx, r.Job, r.Padded) != nil {
			changes = append(changes, r.Job.Resized(r.Padded))
		}
	}
	stranded := paused && q.isStranded(*r)
	if paused && !stranded {
		changes = append(changes, slurm.StartIn(0))
	}
	if paused && !stranded && job.IsHeterogeneous() {
		if err := q.wakeOtherComponents(ctx, job, rules); err != nil {
			return err
		}
	}
	if len(changes) > 0 {
		if err := q.slurm.Update(ctx, job.DisplayID, changes...); err != nil {
			return err
		}
	}
	r.Excluded, r.Stays, r.Stranded = excluded, stays, stranded
	if first {
		r.Woken = time.Now()
	}
	return nil
}

// wakeOtherComponents ends the pause of the rest of a heterogeneous job, whose ids follow that of the whole.
func (q *Room) wakeOtherComponents(ctx context.Context, job slurm.Job, rules slurm.RequeueRules) error {
	first, err := strconv.ParseUint(job.WholeID(), 10, 32)
	for id := uint32(first); err == nil; id++ {
		var part slurm.Job
		if part, err = q.slurm.Job(ctx, id, q.node.Name); errors.Is(err, slurm.ErrNoJob) || err == nil && part.WholeID() != job.WholeID() {
			return nil
		}
		if err == nil && id != job.JobID && part.Priority > 0 && rules.IsPaused(part) {
			err = q.slurm.Update(ctx, part.DisplayID, slurm.StartIn(0))
		}
	}
	return err
}

func sameHosts(a, b string) bool {
	set := func(list string) []string {
		hosts, _ := slurm.ExpandHosts(list)
		slices.Sort(hosts)
		return slices.Compact(hosts)
	}
	return slices.Equal(set(a), set(b))
}
