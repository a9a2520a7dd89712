package grow

import (
	"cmp"
	"context"
	"sync/atomic"
	"time"

	"cotenant/agent/internal/roster"
	"cotenant/agent/internal/watch"
	"cotenant/agent/share"
)

const (
	// stalledAfter is how long a job may do nothing on its GPU once one of its processes has run out of memory.
	stalledAfter = 5 * time.Minute
	// lastChance is how long before its time limit such a job is started again, since Slurm requeues none that has timed out.
	lastChance = 5 * time.Second
)

// stall follows a job whose script does not end after a shortage, as when a parent waits for a dead worker,
// or a step for more CPUs than the share came with.
type stall struct {
	launches  uint64
	gaveUp    bool
	since     time.Time
	notBefore time.Time
	// laterLimit is the job's deadline, once Slurm has shown that an admin or a suspension has moved it.
	laterLimit *time.Time
	putOffTo   atomic.Pointer[time.Time] // hands it over from the task that asked
}

func (w *watched) watchForStall(ctx context.Context, o *watch.Observation) {
	j, s, now := w.job, &w.stall, o.Sample.Time
	kernels := cmp.Or(o.Kernels, &share.Kernels{})
	if s.since.IsZero() || s.launches != kernels.Launches || s.gaveUp != kernels.GaveUp {
		s.launches, s.gaveUp, s.since = kernels.Launches, kernels.GaveUp, now
	}
	if !s.gaveUp && !w.shrunk {
		return
	}
	sizing, margin := j.Record().Sizing, max(lastChance, 2*j.Settings.SampleInterval)
	isStalled := now.Sub(s.since) >= stalledAfter
	nearsLimit := sizing.AskedSeconds > 0 && (now.Sub(j.Start)+margin).Seconds() >= sizing.AskedSeconds+sizing.AddedSeconds
	if deadline := s.putOffTo.Swap(nil); deadline != nil {
		s.notBefore, s.laterLimit = time.Time{}, deadline
	}
	if s.laterLimit != nil {
		nearsLimit = !s.laterLimit.IsZero() && now.Add(margin).After(*s.laterLimit)
	}
	why, due := "it ran out of GPU memory, and did not end", isStalled || nearsLimit
	if !s.gaveUp { // It may be at work on its CPUs, so it has all of its time.
		why, due = "it reached its time limit with its GPU idle", nearsLimit && (isStalled || s.launches == 0)
	}
	if !due || now.Before(s.notBefore) || !j.Dir.IsRestartable() {
		return
	}
	restsOnLimit := !s.gaveUp || !isStalled
	s.notBefore = now.Add(stalledAfter)
	w.Node.Tasks.Go(func() {
		defer w.Node.Lock(j.JobID)()
		if j.Stage() == roster.Running && !j.Requeued && (!restsOnLimit || w.confirmDeadline(ctx, margin)) {
			w.restartSized(ctx, j, why, neededBy(j.Record()))
		}
	})
}

// confirmDeadline tells whether Slurm too is about to end the job.
func (w *watched) confirmDeadline(ctx context.Context, margin time.Duration) bool {
	job, err := w.Slurm.Job(ctx, w.job.JobID, w.Node.Name)
	if err != nil {
		return false
	}
	if job.Deadline.IsZero() || time.Until(job.Deadline) > margin {
		w.stall.putOffTo.Store(&job.Deadline)
		return false
	}
	return true
}
