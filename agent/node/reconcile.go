package node

import (
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"cotenant/agent/jobdir"
	"cotenant/agent/mig"
	"cotenant/agent/share"
)

const (
	sweepInterval = 5 * time.Second
	// auditInterval is how often Slurm is asked about jobs that show no sign of life.
	auditInterval = time.Minute
)

// resume picks up the runs that the database has open. It needs no answer from slurmctld.
func (n *Node) resume(ctx context.Context) error {
	runs, err := n.Store.OpenRuns(ctx)
	if err != nil {
		return err
	}
	for _, run := range runs {
		t, err := n.newTenant(run)
		if err != nil {
			n.Log.Warn(err)
			run.End = new(time.Now())
			n.unsaved = append(n.unsaved, run)
			continue
		}
		if earlier := n.tenant(t.id); earlier != nil {
			n.retire(ctx, earlier, n.lastSeen(earlier))
		}
		if at := slices.IndexFunc(run.Notes, func(note share.Note) bool { return note.Kind == share.NoteRefused }); at >= 0 {
			t.refusal = run.Notes[at].Text
		}
		t.saved, t.resumed, t.savedNotes = true, true, len(run.Notes)
		n.register(t)
	}
	if err := n.loadWaiters(ctx); err != nil {
		return err
	}
	n.takeEndings(ctx)
	n.restore(ctx)
	return nil
}

// restore takes charge again of the limits that an earlier agent set up. A run with no folder is
// from before a reboot, or has ended: the audit will tell.
func (n *Node) restore(ctx context.Context) {
	for _, id := range jobdir.List(n.runDir) {
		if t := n.tenant(id); t == nil || !t.resumed || n.isReady(t) {
			continue
		}
		unlock := n.jobLocks.lock(id)
		if t := n.tenant(id); t != nil {
			if err := n.establish(ctx, t); err != nil {
				t.log.WithError(err).Error("the job's limits were not restored")
			}
		}
		unlock()
	}
}

func (n *Node) isReady(t *tenant) bool {
	n.mu.Lock()
	defer n.mu.Unlock()
	return t.ready
}

func (n *Node) takeEndings(ctx context.Context) {
	for _, ending := range jobdir.Endings(n.runDir) {
		unlock := n.jobLocks.lock(ending.JobID)
		n.takeEnding(ctx, ending.JobID)
		unlock()
	}
}

// reconcileLoop brings the database, the hardware and Slurm back in step.
func (n *Node) reconcileLoop(ctx context.Context) {
	var audited time.Time
	for ok := true; ok; ok = pause(ctx, sweepInterval) {
		n.takeEndings(ctx)
		n.restore(ctx)
		if time.Since(audited) >= auditInterval {
			if err := n.audit(ctx); err == nil {
				audited = time.Now()
			} else if ctx.Err() == nil {
				n.Log.WithError(err).Warn("Slurm cannot say which jobs are alive, so all are kept")
			}
		}
		if !audited.IsZero() {
			n.sweepMPS(ctx)
		}
		n.sweepMIG()
		n.flush(ctx)
	}
}

// audit ends the runs that Slurm no longer has, and adopts those that started without the agent.
func (n *Node) audit(ctx context.Context) error {
	doubtful := map[uint32]*tenant{}
	for _, id := range jobdir.List(n.runDir) {
		doubtful[id] = nil
	}
	for _, t := range n.allTenants() {
		doubtful[t.id] = t
		if slices.ContainsFunc(t.dir.Steps(), jobdir.Step.Alive) {
			delete(doubtful, t.id)
		}
	}
	if len(doubtful) == 0 {
		return nil
	}
	active, err := n.Slurm.Active(ctx, n.Name, slices.Collect(maps.Keys(doubtful)))
	if err != nil {
		return err
	}
	var problems []error
	for id, t := range doubtful {
		restart, alive := active[id]
		unlock := n.jobLocks.lock(id)
		switch {
		case n.tenant(id) != t: // it came or went while Slurm was asked
		case t != nil && t.requeued && alive: // its epilog is on the way
		case t != nil && (!alive || restart > n.snapshot(t).Restart):
			n.finish(ctx, t, n.lastSeen(t))
		case t == nil && !alive:
			problems = append(problems, jobdir.For(n.runDir, id).Remove())
		case t == nil:
			problems = append(problems, n.adopt(ctx, id))
		}
		unlock()
	}
	return errors.Join(problems...)
}

// adopt records a job whose steps started while the agent was down. One with no step yet is left
// for its first step to bring, with the job's options.
func (n *Node) adopt(ctx context.Context, id uint32) error {
	dir := jobdir.For(n.runDir, id)
	if _, granted := dir.ReadGrant(); !granted && len(dir.Steps()) == 0 {
		return nil
	}
	t, err := n.admit(ctx, id, share.Options{})
	if t != nil {
		err = n.establish(ctx, t)
	}
	if errors.As(err, new(refusal)) || errors.Is(err, mig.ErrNoRoom) {
		return nil
	}
	return err
}
