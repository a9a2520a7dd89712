package grow

import (
	"context"
	"time"

	"cotenant/agent/internal/roster"
	"cotenant/agent/internal/watch"
)

const (
	// stalledAfter is how long a job may do nothing on its GPU once one of its processes has run out of memory.
	stalledAfter = 5 * time.Minute
	// lastChance is how long before its time limit such a job is started again, since Slurm requeues none that has timed out.
	lastChance = 5 * time.Second
)

// stall follows a job whose script does not end after a shortage, as when a parent waits for a dead worker.
type stall struct {
	launches  uint64
	since     time.Time
	notBefore time.Time
}

func (w *watched) watchForStall(ctx context.Context, o *watch.Observation) {
	j, s, now := w.job, &w.stall, o.Sample.Time
	if o.Kernels == nil || !o.Kernels.GaveUp {
		s.since = time.Time{}
		return
	}
	if s.since.IsZero() || s.launches != o.Kernels.Launches {
		s.launches, s.since = o.Kernels.Launches, now
	}
	sizing, margin := j.Record().Sizing, max(lastChance, 2*j.Settings.SampleInterval)
	isStalled := now.Sub(s.since) >= stalledAfter
	nearsLimit := sizing.AskedSeconds > 0 && (now.Sub(j.Start)+margin).Seconds() >= sizing.AskedSeconds+sizing.AddedSeconds
	if !isStalled && !nearsLimit || now.Before(s.notBefore) || !j.Dir.IsRestartable() {
		return
	}
	s.notBefore = now.Add(stalledAfter)
	w.Node.Tasks.Go(func() {
		defer w.Node.Lock(j.JobID)()
		if j.Stage() == roster.Running && !j.Requeued {
			w.restartSized(ctx, j, "it ran out of GPU memory, and did not end", neededBy(j.Record()))
		}
	})
}
