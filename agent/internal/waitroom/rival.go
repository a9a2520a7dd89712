package waitroom

import (
	"context"
	"time"

	"cotenant/agent/internal/loop"
	"cotenant/agent/internal/roster"
	"cotenant/agent/share"
)

// YieldToRival sends back a batch job to which Slurm has given a card that another job is using. It
// serves Slurm's pause unless that job ends first, since Slurm would choose the same card again.
// A script that has begun is run again only if the job allows that. A job that is held goes back too,
// and stays held, since it would otherwise fail. The caller holds the job's lock.
func (q *Room) YieldToRival(ctx context.Context, j *roster.Job, holdsScript bool) error {
	job, err := q.slurm.Job(ctx, j.JobID, q.node.Name)
	if err != nil || job.State != "RUNNING" || !holdsScript && !job.Requeue {
		return err
	}
	loop.Pause(ctx, time.Until(job.Submit.Add(time.Second))) // as in leave
	if err := q.sendBack(ctx, j, job, returned{Stranded: true, Rival: j.Rival}, true); err != nil {
		return err
	}
	j.Note(share.NoteMode, "the job went back to the queue, and starts again by itself.")
	return nil
}
