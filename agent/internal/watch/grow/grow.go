// Package grow warns a job that will outgrow its share, and restarts it with a larger one if it asked
// for that, or if its share was chosen from its history.
package grow

import (
	"context"
	"sync/atomic"
	"time"

	"cotenant/agent/growth"
	"cotenant/agent/internal/roster"
	"cotenant/agent/internal/watch"
	"cotenant/agent/share"
	"cotenant/agent/slurm"
)

// Controller is what growing a job asks of Slurm.
type Controller interface {
	Job(ctx context.Context, id uint32, node string) (slurm.Job, error)
	Update(ctx context.Context, displayID string, changes ...string) error
	UpdateAs(ctx context.Context, uid int, displayID string, changes ...string) error
	TrueMarks(ctx context.Context, job slurm.Job) (slurm.Marks, error)
	MayChange(ctx context.Context, job slurm.Job) error
	MayResize(ctx context.Context, job slurm.Job, count int) error
	Resize(ctx context.Context, job slurm.Job, count int) error
}

// Queue sends a job back to Slurm's queue, and sees it to its old place there.
type Queue interface {
	Restart(ctx context.Context, j *roster.Job, job slurm.Job) error
}

// Watcher watches the shares that have a memory limit.
type Watcher struct {
	Node  *roster.Roster
	Slurm Controller
	Queue Queue
}

type watched struct {
	Watcher
	shrunk  bool // It asked for a whole GPU.
	job     *roster.Job
	limit   uint64
	tracker growth.Tracker
	stall   stall

	// While warned is set, deadline belongs to the task that gives the warning, and otherwise to the observer.
	warned   atomic.Bool
	deadline time.Time
}

// Watch begins to follow the job's memory.
func (w Watcher) Watch(j *roster.Job) watch.Observer {
	limit := j.Allocation().MemoryLimit
	if limit == nil || !j.HoldsShare() || j.IsGuest() {
		return nil
	}
	return (&watched{Watcher: w, job: j, limit: *limit, deadline: j.Deadline, shrunk: j.Record().Sizing.By == share.ByHistory}).observe
}

func (w *watched) observe(ctx context.Context, o *watch.Observation) {
	w.watchForStall(ctx, o)
	if o.Sample.GPUMemory == nil {
		return
	}
	held := uint64(*o.Sample.GPUMemory)
	if o.Kernels != nil {
		held = o.MeteredMemory // The limit is counted in this.
	}
	w.tracker.WarmUp = w.job.Settings.Memory.GrowthWarmUp
	w.tracker.Add(o.Sample.Time.Sub(w.job.Start), held)
	if w.warned.Load() {
		return
	}
	var remaining time.Duration
	if !w.deadline.IsZero() {
		remaining = time.Until(w.deadline)
	}
	if forecast, restartPays := w.tracker.Forecast(w.limit, remaining); forecast.Near {
		w.warned.Store(true)
		w.Node.Tasks.Go(func() { w.warn(ctx, forecast.PeakBytes, restartPays) })
	}
}

// warn first checks the deadline that the forecast assumed. An admin may have moved it, and an agent
// that was restarted does not know it.
func (w *watched) warn(ctx context.Context, peak uint64, restartPays bool) {
	j := w.job
	defer w.Node.Lock(j.JobID)()
	if j.Stage() != roster.Running {
		return
	}
	job, err := w.Slurm.Job(ctx, j.JobID, w.Node.Name)
	if err == nil && !job.Deadline.Equal(w.deadline) {
		w.deadline = job.Deadline
		w.warned.Store(false) // The next sample forecasts again.
		return
	}
	if !w.deadline.IsZero() && time.Now().After(w.deadline) {
		return // Slurm looks at time limits only twice a minute, and is about to end the job.
	}
	j.Note(share.NoteGrowth, "the job's GPU memory is growing towards an estimated %s, past its limit of %s.",
		share.FormatSize(peak), share.FormatSize(w.limit))
	if restartPays {
		w.restartLarger(ctx, j, peak)
	}
	if !j.Requeued && err == nil {
		// The job's output hears from us only at its end, which may be too late.
		_ = w.Slurm.Update(ctx, job.DisplayID, job.Remark("GPU memory is forecast to outgrow the share"))
	}
}
