package node

import (
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"cotenant/agent/internal/loop"
	"cotenant/agent/internal/roster"
	"cotenant/agent/jobdir"
	"cotenant/agent/share"
	"cotenant/agent/slurm"
)

const (
	reconcileInterval = 5 * time.Second
	// auditInterval is how often Slurm is asked about jobs that show no sign of life.
	auditInterval = time.Minute
)

// reconciled is what one pass of reconciling leaves for the next.
type reconciled struct {
	audited time.Time
	awaited []int // as the hooks were last told; nil before that
}

func (n *Node) reconcileLoop(ctx context.Context) {
	var last reconciled
	for ctx.Err() == nil {
		n.reconcile(ctx, &last)
		loop.Pause(ctx, reconcileInterval)
	}
}

// reconcile brings the database, the hardware and Slurm back in step.
func (n *Node) reconcile(ctx context.Context, last *reconciled) {
	if awaited := n.awaitedGPUs(); last.awaited == nil || !slices.Equal(awaited, last.awaited) {
		if err := jobdir.SetAwaited(n.roster.RunDir, awaited); err != nil {
			n.Log.Warn(err)
		} else {
			last.awaited = awaited
		}
	}
	n.hearMissedEpilogs(ctx)
	n.restoreLimits(ctx)
	if time.Since(last.audited) >= auditInterval {
		if err := n.audit(ctx); err == nil {
			last.audited = time.Now()
		} else if ctx.Err() == nil {
			n.Log.WithError(err).Warn("Slurm cannot say which jobs are alive, so all are kept")
		}
	}
	for _, enforcer := range n.modes {
		enforcer.Reconcile(ctx)
	}
	n.recorder.Flush(ctx)
}

// audit ends the runs that Slurm no longer has, and adopts those of which only a folder is known.
// It fails only if Slurm does not answer. Trouble with one job waits for the next audit.
func (n *Node) audit(ctx context.Context) error {
	doubtful := n.doubtfulJobs()
	if len(doubtful) == 0 {
		return nil
	}
	active, err := n.controller.Active(ctx, n.Name, slices.Collect(maps.Keys(doubtful)))
	if err != nil {
		return err
	}
	for id, j := range doubtful {
		err := n.auditJob(ctx, id, j, active)
		if slurm.IsAway(err) || ctx.Err() != nil {
			return err
		}
		if err != nil && !isForTheStep(err) {
			n.Log.WithField("job", id).WithError(err).Error("the job was neither picked up nor cleared away")
		}
	}
	return nil
}

// doubtfulJobs maps the ids to ask Slurm about to their jobs, or to nil for one that is not on the roster.
func (n *Node) doubtfulJobs() map[uint32]*roster.Job {
	doubtful := map[uint32]*roster.Job{}
	for _, id := range jobdir.List(n.roster.RunDir) {
		doubtful[id] = nil
	}
	for _, j := range n.roster.Jobs() {
		doubtful[j.JobID] = j
		if hasLiveStep(j) {
			delete(doubtful, j.JobID)
		}
	}
	return doubtful
}

// auditJob acts on Slurm's word about one job. active gives the restart count of each job that is alive.
func (n *Node) auditJob(ctx context.Context, id uint32, j *roster.Job, active map[uint32]int) error {
	unlock, free := n.roster.TryLock(id)
	if !free { // Whatever is at work on the job may hang, so it waits for the next audit.
		return nil
	}
	defer unlock()
	restart, alive := active[id]
	switch {
	case n.roster.Job(id) != j: // It came or went while Slurm was asked.
	case j == nil && alive:
		return n.adopt(ctx, id)
	case j == nil:
		return jobdir.For(n.roster.RunDir, id).Remove()
	case j.Requeued && alive: // Its epilog is on the way.
	case !alive || restart > j.Restart:
		n.endRun(ctx, j, lastSeen(j))
		removeFolder(j)
	case isUnrestored(j) && j.HoldsShare() && !j.Dir.Exists():
		reportUnrestored(j, errors.New("its folder in run_dir has been removed"))
	}
	return nil
}

// adopt records a job whose steps started while the agent was down, or whose record is lost. One
// with no step yet is left for its first step to bring.
func (n *Node) adopt(ctx context.Context, id uint32) error {
	dir := jobdir.For(n.roster.RunDir, id)
	if _, granted := dir.ReadGrant(); !granted && len(dir.Steps()) == 0 {
		return nil
	}
	j, err := n.admit(ctx, id, share.Options{})
	if j == nil {
		return err
	}
	return n.establish(ctx, j)
}
