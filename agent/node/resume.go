package node

import (
	"cmp"
	"context"
	"slices"
	"time"

	"cotenant/agent/config"
	"cotenant/agent/internal/roster"
	"cotenant/agent/jobdir"
	"cotenant/agent/share"
)

// resume picks up the runs that the database has open. It needs no answer from slurmctld, and nothing
// stops it: the audit adopts, by its folder, any job whose record cannot be read.
func (n *Node) resume(ctx context.Context) {
	runs, err := n.Store.OpenRuns(ctx)
	if err != nil {
		n.Log.WithError(err).Error("jobs whose records cannot be read are picked up from their grants")
	}
	for _, run := range runs {
		n.resumeRun(ctx, run)
	}
	n.hearMissedEpilogs(ctx)
	n.restoreLimits(ctx)
}

func (n *Node) resumeRun(ctx context.Context, run share.Run) {
	j, err := n.roster.NewJob(run)
	if err != nil {
		n.Log.Warn(err)
		run.End = new(time.Now())
		n.recorder.Queue(run)
		return
	}
	if at := slices.IndexFunc(run.Notes, func(note share.Note) bool { return note.Kind == share.NoteRefused }); at >= 0 {
		j.Refusal = run.Notes[at].Text
	} else if lacksLimits(j) {
		// The job was refused and the note of it is lost, or else its record is damaged.
		grant, _ := j.Dir.ReadGrant()
		if grant.Mode != "" {
			return
		}
		j.Refusal = cmp.Or(grant.Refusal, "the agent's record of the job is damaged. Submit it again.")
	}
	if earlier := n.roster.Job(j.JobID); earlier != nil {
		n.endRun(ctx, earlier, lastSeen(earlier))
	}
	if j.SharesMemory() {
		j.Settings.Memory.ContextReserve = reserveBehind(j.Allocation(), j.Card())
	}
	j.Recorded, j.Resumed = true, true
	n.roster.Add(j)
}

// lacksLimits tells whether a job's record says too little for its share to be enforced.
func lacksLimits(j *roster.Job) bool {
	a := j.Allocation()
	return j.HoldsShare() && a.Mode != share.Observed && a.Mode != share.Unenforced && (a.MemoryLimit == nil || a.CountPerGPU <= 0)
}

// reserveBehind recovers the context_reserve with which a limit was worked out, since the setting
// may have changed while the agent was down.
func reserveBehind(a share.Allocation, c *roster.Card) config.Size {
	unreserved := c.Memory(0).Limit(a.Count, max(a.CountPerGPU, 1))
	return config.Size(unreserved - min(unreserved, *a.MemoryLimit))
}

// restoreLimits takes charge again of the limits that an earlier agent set up. A run with no folder is
// from before a reboot, or has ended: the audit will tell.
func (n *Node) restoreLimits(ctx context.Context) {
	for _, j := range n.roster.Jobs() {
		if !j.Resumed || j.Stage() != roster.Admitted {
			continue
		}
		unlock := n.roster.Lock(j.JobID)
		if j.Dir.Exists() {
			if err := n.establish(ctx, j); err != nil && ctx.Err() == nil {
				reportUnrestored(j, err)
			}
		}
		unlock()
	}
}

// reportUnrestored tells the admin and the job once, although the node tries again every few seconds.
func reportUnrestored(j *roster.Job, cause error) {
	note := share.Note{
		Kind: share.NoteNotEnforced,
		Text: "for a time after its restart, the agent could not take charge of the job's limits, and did not watch the job.",
	}
	if !slices.Contains(j.Record().Notes, note) {
		j.Log.WithError(cause).Error("the job's limits were not restored")
		j.Note(note.Kind, "%s", note.Text)
	}
}

func (n *Node) hearMissedEpilogs(ctx context.Context) {
	for _, ending := range jobdir.Endings(n.roster.RunDir) {
		unlock := n.roster.Lock(ending.JobID)
		n.hearMissedEpilog(ctx, ending.JobID)
		unlock()
	}
}
