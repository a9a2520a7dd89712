package node

import (
	"context"
	"time"

	"cotenant/agent/api"
	"cotenant/agent/internal/preload"
	"cotenant/agent/internal/roster"
	"cotenant/agent/jobdir"
	"cotenant/agent/share"
)

func (n *Node) epilog(ctx context.Context, request api.Request) {
	// The request may have waited for an agent that hung, so the hook's own time comes first.
	end := time.Now()
	if !request.Time.IsZero() && request.Time.Before(end) {
		end = request.Time
	}
	defer n.roster.Lock(request.JobID)()
	n.hearMissedEpilog(ctx, request.JobID)
	j := n.roster.Job(request.JobID)
	if j == nil {
		_ = jobdir.For(n.roster.RunDir, request.JobID).Remove() // The audit tries again.
		return
	}
	if ofEarlierRun := request.Restart >= 0 && request.Restart < j.Restart; !ofEarlierRun {
		n.endRun(ctx, j, end)
		removeFolder(j)
	}
}

// hearMissedEpilog acts on the note of an epilog that got no answer. The caller holds the job's lock.
func (n *Node) hearMissedEpilog(ctx context.Context, id uint32) {
	for _, ending := range jobdir.Endings(n.roster.RunDir) {
		if ending.JobID != id {
			continue
		}
		// The hook has removed the folder, and one that is there now is a later run's.
		if j := n.roster.Job(id); j != nil && !j.Start.After(ending.Time) {
			n.endRun(ctx, j, ending.Time)
		}
		if err := ending.Forget(n.roster.RunDir); err != nil {
			n.Log.WithField("job", id).Warn(err)
		}
	}
}

// endRun gives back all that a run holds but its folder, and closes its record. The caller holds the job's lock.
func (n *Node) endRun(ctx context.Context, j *roster.Job, end time.Time) {
	ctx = context.WithoutCancel(ctx)
	if end.Before(j.Start) { // This clock is behind slurmctld's, or was set back.
		end = lastSeen(j)
	}
	// Sampling stops first, so that a slow release does not count as part of the run.
	j.SetStage(roster.Ending)
	n.sampler.CatchUp(j, end)
	n.sampler.Forget(j)

	for _, notify := range n.beforeRelease {
		notify(j)
	}
	if err := n.modes.For(j).Release(ctx, j); err != nil {
		j.Log.WithError(err).Error("not all that the job held was given back")
	}
	preload.Detach(j)
	if err := j.Dir.ForgetRun(); err != nil {
		j.Log.Warn(err)
	}
	j.Update(func(run *share.Run) { run.End = &end })
	n.roster.Remove(j)
	if j.Recorded {
		n.recorder.Save(ctx, j)
	}
	for _, notify := range n.afterRelease {
		notify(j)
	}
	j.Log.Info("ended")
}

func removeFolder(j *roster.Job) {
	if err := j.Dir.Remove(); err != nil {
		j.Log.Warn(err)
	}
}

// lastSeen is the best guess at the end of a run whose epilog was lost.
func lastSeen(j *roster.Job) time.Time { return lastSampled(j.Record()) }

func lastSampled(run share.Run) time.Time {
	return run.Start.Add(time.Duration(run.Usage.Seconds * float64(time.Second)))
}
