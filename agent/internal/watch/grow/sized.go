package grow

import (
	"context"
	"errors"
	"fmt"

	"cotenant/agent/internal/roster"
	"cotenant/agent/monitor"
	"cotenant/agent/pack/profile"
	"cotenant/agent/share"
	"cotenant/agent/slurm"
)

// hostShortage is the part of its host memory from which a job that failed is taken to have run out.
const hostShortage = 0.9

// ScriptEnded starts a job again if its share proved too small, and we chose that share or it asked
// for --gpu-grow. The caller holds the job's lock.
func (w Watcher) ScriptEnded(ctx context.Context, j *roster.Job) {
	run := j.Record()
	switch {
	case j.Requeued:
	case j.Dir.IsRestartable() && run.RanOutOfMemory():
		w.restartSized(ctx, j, "it ran out of GPU memory", neededBy(run))
	case run.Outcome != share.Failed:
	case run.RanOutOfMemory():
		w.restartLarger(ctx, j, neededBy(run))
	case run.HasNote(share.NoteNeighbourFault):
		w.GiveBackGPU(ctx, j, "a neighbour's fault reached it")
	case j.Dir.IsRestartable() && w.ranOutOfHostMemory(ctx, j, run):
		w.restartSized(ctx, j, "it ran out of host memory", 0)
	default: // A share can fail a job in ways that leave no trace, as by a step's own time limit or its count of CPUs.
		w.GiveBackGPU(ctx, j, "it failed, perhaps for that reason")
	}
}

// neededBy is the least GPU memory that would have been enough for a run that ran out, or 0.
func neededBy(run share.Run) uint64 {
	switch kernels := run.Usage.Kernels; {
	case kernels != nil && kernels.Refusals > 0:
		return kernels.LargestRefused
	case run.Usage.GPUMemory != nil:
		return uint64(run.Usage.GPUMemory.Peak)
	default:
		return 0
	}
}

// ranOutOfHostMemory is false unless the job has less than it would have with a whole GPU.
func (w Watcher) ranOutOfHostMemory(ctx context.Context, j *roster.Job, run share.Run) bool {
	job, err := w.Slurm.Job(ctx, j.JobID, w.Node.Name)
	if err != nil || job.MemoryMiB >= job.Marks.Work.HostMiB {
		return false
	}
	return monitor.WasKilledForMemory(j.Dir.Steps()) ||
		run.Usage.RSS != nil && run.Usage.RSS.Peak >= hostShortage*float64(uint64(job.MemoryMiB)*share.MiB)
}

// GiveBackGPU starts a job that one_gpu: auto shrank again on all of a GPU, and leaves any other alone.
// The caller holds the job's lock.
func (w Watcher) GiveBackGPU(ctx context.Context, j *roster.Job, why string) {
	if j.Dir.IsRestartable() && j.Record().Sizing.By == share.ByHistory {
		w.restartSized(ctx, j, why, 0)
	}
}

func (w Watcher) restartSized(ctx context.Context, j *roster.Job, why string, needed uint64) {
	job, err := w.Slurm.Job(ctx, j.JobID, w.Node.Name)
	if err == nil && job.State != "RUNNING" { // It was cancelled, or ran out of time.
		return
	}
	var count int
	if err == nil {
		job.Marks, err = w.Slurm.TrueMarks(ctx, job)
	}
	if err == nil {
		count, err = w.nextCount(ctx, j, job, needed)
	}
	if err == nil { // This changes nothing, and shows that the site would let the job be resized.
		err = w.Slurm.Update(ctx, job.DisplayID, "Requeue=1")
	}
	if err == nil {
		err = w.Queue.Restart(ctx, j, job)
	}
	if err != nil {
		j.Note(share.NoteResized, "the job's share was too small (%s), and it was not started again: %v.", why, err)
		return
	}

	// If the agent dies before this call, the job runs once more at its old size, and is then resized.
	changes := job.Enlarged(count)
	if w.Slurm.UpdateAs(ctx, job.UID, job.DisplayID, changes...) != nil { // Some sites let only root change jobs.
		err = w.Slurm.Update(ctx, job.DisplayID, changes...)
	}
	if err != nil {
		_ = w.Slurm.Update(ctx, job.DisplayID, job.Grown(j.Allocation().Count)) // It counts towards the end of the tries.
		j.Note(share.NoteResized, "the job's share was too small (%s). It starts again at its old size, since Slurm refused a larger one: %v.", why, err)
		return
	}
	j.Note(share.NoteResized, "the job's share is taken to be too small (%s), so its script starts again with %s of a GPU.",
		why, share.FormatPercent(float64(count)/float64(job.Marks.Work.PerGPU)))
}

// nextCount is the count with which the job may run again.
func (w Watcher) nextCount(ctx context.Context, j *roster.Job, job slurm.Job, needed uint64) (int, error) {
	work, a := job.Marks.Work, j.Allocation()
	restarts := w.Node.Settings().Memory.MaxGrowths
	if work.By == share.ByHistory {
		restarts = max(restarts, 1)
	}
	switch {
	case !work.Restartable || !job.Requeue:
		return 0, errors.New("it may not be requeued")
	case job.Growths() >= restarts:
		return 0, fmt.Errorf("it has used the %d restarts that this site allows", restarts)
	case work.By == share.ByHistory: // It asked for a whole GPU, which no max_share counts.
		return work.PerGPU, nil
	}
	shortage := profile.Shortage{By: work.By, Count: a.Count, PerGPU: a.CountPerGPU, Needed: needed, LastRestart: job.Growths()+1 == restarts}
	least := w.countHolding(j, needed)
	count := max(shortage.Next(w.Node.MemoryOf(j.Card())), least)
	if layout := j.Card().Layout.Load(); layout != nil && count <= a.CountPerGPU {
		if size, err := layout.Geometry.RoundUp(layout.SlicesFor(count, a.CountPerGPU)); err == nil {
			count = layout.ShardsFor(size.Slices, a.CountPerGPU)
		}
	}
	if work.Most > 0 && count > work.Most {
		count = max(work.Most, least)
	}
	if err := w.checkCount(j, count, needed); err != nil {
		return 0, err
	}
	if err := w.Slurm.MayResize(ctx, job, count); err != nil {
		return 0, fmt.Errorf("the larger share is not allowed: %w", err)
	}
	return count, nil
}
