package node

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"time"

	"cotenant/agent/config"
	"cotenant/agent/internal/loop"
	"cotenant/agent/internal/roster"
	"cotenant/agent/jobdir"
	"cotenant/agent/share"
)

// restoreWait is how long the agent's start, and each pass of reconciling, waits for jobs' limits to
// be restored. A job whose daemon or driver hangs carries on by itself after that.
var restoreWait = 2 * time.Second // changed in tests

// resume picks up the runs that an earlier agent left. It needs no answer from slurmctld, and nothing
// stops it. A run's folder gives its terms, since the database may be behind, damaged or lost. The
// database adds its usage and notes, and stands in where the folder has no record. The audit adopts
// any job that neither knows.
func (n *Node) resume(ctx context.Context) {
	stored, err := n.Store.OpenRuns(ctx)
	if err != nil {
		n.Log.WithError(err).Error("jobs whose records cannot be read are picked up from their folders")
	}
	kept := n.runsInFolders()
	for _, run := range stored {
		if terms, isKept := kept[run.JobID]; isKept {
			if !isSameRun(terms.Key, run.Key) { // The database missed its end. What the job holds now is its next run's.
				n.closeRecord(run)
				continue
			}
			run = withHistory(terms, run)
		}
		if err := n.resumeRun(ctx, run); err != nil {
			n.Log.Warn(err)
			n.closeRecord(run)
		}
	}
	for _, id := range slices.Sorted(maps.Keys(kept)) {
		if n.roster.Job(id) != nil {
			continue
		}
		if err := n.resumeRun(ctx, kept[id]); err != nil {
			n.Log.Warn(err)
		}
	}
	n.hearMissedEpilogs(ctx)
	n.restoreLimits(ctx)
}

func isSameRun(a, b share.Key) bool {
	return a.JobID == b.JobID && a.Restart == b.Restart && a.Start.Equal(b.Start)
}

func (n *Node) runsInFolders() map[uint32]share.Run {
	runs := map[uint32]share.Run{}
	for _, id := range jobdir.List(n.roster.RunDir) {
		if run, ok := jobdir.For(n.roster.RunDir, id).ReadRun(); ok && run.JobID == id {
			runs[id] = run
		}
	}
	return runs
}

func withHistory(terms, stored share.Run) share.Run {
	terms.Usage = stored.Usage
	for _, note := range stored.Notes {
		terms.AddNote(note.Kind, note.Text)
	}
	return terms
}

// closeRecord ends a stored run at its last sample, and gives nothing back.
func (n *Node) closeRecord(run share.Run) {
	run.End = new(lastSampled(run))
	n.recorder.Queue(run)
}

func (n *Node) resumeRun(ctx context.Context, run share.Run) error {
	j, err := n.roster.NewJob(run)
	if err != nil {
		return err
	}
	if at := slices.IndexFunc(run.Notes, func(note share.Note) bool { return note.Kind == share.NoteRefused }); at >= 0 {
		j.Refusal = run.Notes[at].Text
	} else if lacksLimits(j) {
		// The job was refused and the note of it is lost, or else its record is damaged.
		grant, _ := j.Dir.ReadGrant()
		if grant.Mode != "" {
			return nil
		}
		j.Refusal = cmp.Or(grant.Refusal, "the agent's record of the job is damaged. Submit it again.")
	}
	if earlier := n.roster.Job(j.JobID); earlier != nil {
		n.endRun(ctx, earlier, lastSeen(earlier))
	}
	if j.SharesMemory() && !j.IsGuest() {
		j.Settings.Memory.ContextReserve = reserveBehind(j.Allocation(), j.Card())
	}
	j.Recorded, j.Resumed = true, true
	n.roster.Add(j)
	return nil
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
	var pending []loop.Signal
	for _, j := range n.roster.Jobs() {
		if !isUnrestored(j) || !j.Dir.Exists() {
			continue
		}
		unlock, free := n.roster.TryLock(j.JobID)
		if !free { // An earlier try, or one of its steps, is at work on it.
			continue
		}
		done := loop.NewSignal()
		pending = append(pending, done)
		n.roster.Tasks.Go(func() {
			defer done.Raise()
			defer unlock()
			if err := n.establish(ctx, j); err != nil && ctx.Err() == nil && !n.hasMissedEpilog(j) {
				reportUnrestored(j, err)
			}
		})
	}
	deadline := time.Now().Add(restoreWait)
	for _, done := range pending {
		done.Wait(ctx, time.Until(deadline))
	}
}

func isUnrestored(j *roster.Job) bool { return j.Resumed && j.Stage() == roster.Admitted }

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

// hasMissedEpilog is true of a job that ended while the agent started, and whose folder the hook may be removing.
func (n *Node) hasMissedEpilog(j *roster.Job) bool {
	return slices.ContainsFunc(jobdir.Endings(n.roster.RunDir), func(ending jobdir.Ending) bool {
		return ending.JobID == j.JobID && !j.Start.After(ending.Time)
	})
}

func (n *Node) hearMissedEpilogs(ctx context.Context) {
	for _, ending := range jobdir.Endings(n.roster.RunDir) {
		if unlock, free := n.roster.TryLock(ending.JobID); free { // The note stays for the next pass.
			n.hearMissedEpilog(ctx, ending.JobID)
			unlock()
		}
	}
}
