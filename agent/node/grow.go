package node

import (
	"context"
	"errors"
	"fmt"
	"time"

	"cotenant/agent/share"
	"cotenant/agent/slurm"
)

// watchGrowth warns a job that will outgrow its share, and restarts it larger if it asked for that.
func (n *Node) watchGrowth(ctx context.Context, t *tenant, o *observation) {
	n.mu.Lock()
	first, start, deadline := t.run.Allocations[0], t.run.Start, t.deadline
	n.mu.Unlock()
	if first.MemoryLimit == nil || first.GRES == "gpu" || o.sample.GPUMemory == nil {
		return
	}
	var remaining time.Duration
	if !deadline.IsZero() {
		remaining = time.Until(deadline)
	}
	t.sampling.Lock()
	defer t.sampling.Unlock()
	held := uint64(*o.sample.GPUMemory)
	if o.kernels != nil {
		held = t.observer.reading.MemoryUsed // what the limit is counted in
	}
	t.observer.growth.WarmUp = n.settings().Memory.GrowthWarmUp
	t.observer.growth.Add(o.sample.Time.Sub(start), held)
	forecast, overflows := t.observer.growth.Forecast(*first.MemoryLimit, remaining)
	if !overflows || t.observer.warnedOfSize {
		return
	}
	t.observer.warnedOfSize = true
	n.background.Go(func() { n.warnOfGrowth(ctx, t, deadline, forecast.PeakBytes) })
}

// warnOfGrowth first checks the deadline that the forecast assumed. An admin may have moved it, and
// an agent that was restarted does not know it.
func (n *Node) warnOfGrowth(ctx context.Context, t *tenant, deadline time.Time, peak uint64) {
	defer n.jobLocks.lock(t.id)()
	if n.tenant(t.id) != t {
		return
	}
	job, err := n.Slurm.Job(ctx, t.id, n.Name)
	if err == nil && !job.Deadline.Equal(deadline) {
		n.mu.Lock()
		t.deadline = job.Deadline
		n.mu.Unlock()
		t.sampling.Lock()
		t.observer.warnedOfSize = false // so the next sample forecasts again
		t.sampling.Unlock()
		return
	}
	if !deadline.IsZero() && time.Now().After(deadline) {
		return // Slurm looks at time limits only twice a minute, and is about to end the job
	}
	n.note(t, share.NoteGrowth, "the job's GPU memory is growing towards an estimated %s, past its limit of %s.",
		share.FormatSize(peak), share.FormatSize(*n.snapshot(t).Allocations[0].MemoryLimit))
	if !n.grow(ctx, t, peak) && err == nil {
		// The job's output hears from us only at its end, which may be too late.
		_ = n.Slurm.Update(ctx, job.DisplayID, job.Remark("GPU memory is forecast to outgrow the share"))
	}
}

// growAfterFailure restarts a job whose script failed after running out of GPU memory. A refusal
// alone is not enough, since frameworks often catch one and carry on.
func (n *Node) growAfterFailure(ctx context.Context, t *tenant) {
	run := n.snapshot(t)
	switch kernels := run.Usage.Kernels; {
	case kernels != nil && kernels.Refusals > 0:
		n.grow(ctx, t, kernels.LargestRefused)
	case run.HasNote(share.NoteWatchdog) && run.Usage.GPUMemory != nil:
		n.grow(ctx, t, uint64(run.Usage.GPUMemory.Peak))
	}
}

// grow requeues a job that asked for it with a share that holds needed bytes, and tells whether it
// did. The caller holds the job's lock.
func (n *Node) grow(ctx context.Context, t *tenant, needed uint64) bool {
	run := n.snapshot(t)
	if !run.Request.Grow || run.Allocations[0].MemoryLimit == nil || t.requeued {
		return t.requeued
	}
	count, err := n.requeueLarger(ctx, t, run, needed)
	if err != nil {
		n.note(t, share.NoteGrowth, "--gpu-grow did not restart the job: %v.", err)
		return false
	}
	n.note(t, share.NoteGrowth, "the job needs about %s of GPU memory, so --gpu-grow sent it back to the queue with --gres=%s:%d.",
		share.FormatSize(needed), run.Allocations[0].GRES, count)
	return true
}

func (n *Node) requeueLarger(ctx context.Context, t *tenant, run share.Run, needed uint64) (int, error) {
	first := run.Allocations[0]
	count := n.countHolding(t.seats[0].card, first, needed)
	switch {
	case !run.Batch:
		return 0, errors.New("only batch jobs can be restarted")
	case count > first.CountPerGPU || count <= first.Count:
		return 0, fmt.Errorf("no share of this GPU holds %s", share.FormatSize(needed))
	}
	job, err := n.Slurm.Job(ctx, t.id, n.Name)
	if err != nil {
		return 0, err
	}
	if job.State != "RUNNING" { // cancelled, or out of time
		return 0, fmt.Errorf("it is %s", job.State)
	}
	if most := n.settings().Memory.MaxGrowths; job.Growths() >= most {
		return 0, fmt.Errorf("it has used the %d restarts that this site allows", most)
	}
	if err := n.Slurm.MayResize(ctx, job, count); err != nil {
		return 0, fmt.Errorf("the larger share is not allowed: %w", err)
	}
	// If the agent dies between these calls, Slurm restarts the job at its old size in two minutes.
	if err := n.Slurm.Requeue(ctx, job, false); err != nil {
		return 0, err
	}
	t.requeued = true
	resized := n.Slurm.Resize(ctx, job, count)
	n.background.Go(func() { n.restartPromptly(ctx, job) })
	return count, errors.Join(resized, n.Slurm.Update(ctx, job.DisplayID, job.Grown(count)))
}

// restartPromptly ends the two minutes for which Slurm keeps a requeued job waiting. That works only
// once its run has been cleaned up, which is when Slurm sets the delay.
func (n *Node) restartPromptly(ctx context.Context, job slurm.Job) {
	for wait := slurm.RestartGap; wait < time.Minute && pause(ctx, wait); wait *= 2 {
		if queue, _ := n.Slurm.Queue(ctx, []uint32{job.JobID}); queue[job.JobID].State == "PENDING" {
			_ = n.Slurm.Update(ctx, job.DisplayID, slurm.StartIn(0)) // or it starts after the delay
			return
		}
	}
}

// countHolding is the smallest size above the job's own that holds needed bytes.
func (n *Node) countHolding(c *card, a share.Allocation, needed uint64) int {
	if c.mig == nil {
		step := max(a.CountPerGPU/8, 1) // where shards are tiny, one more would not help
		return max(n.memoryOf(c).CountFor(needed, a.CountPerGPU), min(a.Count+step, a.CountPerGPU))
	}
	for _, size := range c.mig.sizes {
		if usable := n.usable(c, size.MemoryBytes); usable >= needed && usable > *a.MemoryLimit {
			return c.mig.shardsFor(size.Slices, a.CountPerGPU)
		}
	}
	return a.CountPerGPU + 1
}
