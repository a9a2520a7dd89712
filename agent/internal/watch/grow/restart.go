package grow

import (
	"context"
	"errors"
	"fmt"

	"cotenant/agent/internal/roster"
	"cotenant/agent/share"
	"cotenant/agent/slurm"
)

// restartLarger requeues a job that asked for it, with a share that holds needed bytes, and tells the
// job what came of that. The caller holds the job's lock.
func (w Watcher) restartLarger(ctx context.Context, j *roster.Job, needed uint64) {
	a := j.Allocation()
	if !j.Request.Grow || a.MemoryLimit == nil || j.Requeued {
		return
	}
	count := w.countHolding(j, needed)
	job, err := w.requeue(ctx, j, count, needed)
	if err != nil {
		j.Note(share.NoteGrowth, "--gpu-grow did not restart the job: %v.", err)
		return
	}

	// If the agent dies before this call, Slurm restarts the job at its old size.
	if err := w.Slurm.Resize(ctx, job, count); err != nil {
		j.Note(share.NoteGrowth, "the job needs about %s of GPU memory, so --gpu-grow sent it back to the queue, "+
			"but it restarts at its old size, since Slurm refused --gres=%s:%d: %v.", share.FormatSize(needed), a.GRES, count, err)
		count = a.Count
	} else {
		j.Note(share.NoteGrowth, "the job needs about %s of GPU memory, so --gpu-grow sent it back to the queue with --gres=%s:%d.",
			share.FormatSize(needed), a.GRES, count)
	}
	if err := w.Slurm.Update(ctx, job.DisplayID, job.Grown(count)); err != nil {
		j.Log.WithError(err).Warn("the job's comment does not count this restart towards memory.max_growths")
	}
}

// requeue sends the job back to the queue if it could restart with count shares. After an error it still runs.
func (w Watcher) requeue(ctx context.Context, j *roster.Job, count int, needed uint64) (slurm.Job, error) {
	if !j.Batch {
		return slurm.Job{}, errors.New("only batch jobs can be restarted")
	}
	if err := w.checkCount(j, count, needed); err != nil {
		return slurm.Job{}, err
	}
	job, err := w.Slurm.Job(ctx, j.JobID, w.Node.Name)
	if err != nil {
		return job, err
	}
	if job.State != "RUNNING" { // It was cancelled, or ran out of time.
		return job, fmt.Errorf("it is %s", job.State)
	}
	if most := w.Node.Settings().Memory.MaxGrowths; job.Growths() >= most {
		return job, fmt.Errorf("it has used the %d restarts that this site allows", most)
	}
	if err := w.Slurm.MayResize(ctx, job, count); err != nil {
		return job, fmt.Errorf("the larger share is not allowed: %w", err)
	}
	if err := w.Slurm.MayChange(ctx, job); err != nil {
		return job, fmt.Errorf("this site does not let its owner change it: %w", err)
	}
	return job, w.Queue.Restart(ctx, j, job)
}

// checkCount says why the job cannot have a larger count on this GPU.
func (w Watcher) checkCount(j *roster.Job, count int, needed uint64) error {
	a, most := j.Allocation(), w.Node.Settings().Policies.For(j.Partition, j.QOS, j.Account).MaxShare
	switch {
	case count > a.CountPerGPU || count <= a.Count:
		return fmt.Errorf("no share of this GPU holds %s", share.FormatSize(needed))
	case most.IsShare() && count > most.Count(a.CountPerGPU, w.Node.MemoryOf(j.Card())):
		return fmt.Errorf("the largest share in its partition, QOS or account is %v", most)
	default:
		return nil
	}
}

// countHolding is the smallest size above the job's own that holds needed bytes. It is more than the card has if none does.
func (w Watcher) countHolding(j *roster.Job, needed uint64) int {
	a, memory := j.Allocation(), w.Node.MemoryOf(j.Card())
	layout := j.Card().Layout.Load()
	if layout == nil {
		step := max(a.CountPerGPU/8, 1) // Where shards are tiny, one more would not help.
		return max(memory.CountFor(needed, a.CountPerGPU), min(a.Count+step, a.CountPerGPU))
	}
	for _, size := range layout.Sizes {
		if usable := roster.UsableBytes(size.MemoryBytes, memory.ContextReserve); usable >= needed && usable > *a.MemoryLimit {
			return layout.ShardsFor(size.Slices, a.CountPerGPU)
		}
	}
	return a.CountPerGPU + 1
}
