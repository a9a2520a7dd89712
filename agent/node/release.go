package node

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"cotenant/agent/advice"
	"cotenant/agent/api"
	"cotenant/agent/jobdir"
	"cotenant/agent/monitor"
	"cotenant/agent/share"
)

// faultLogDelay lets an MPS server log a fault of which its clients have already died.
const faultLogDelay = 200 * time.Millisecond

// stepEnd runs when a step's last task has exited, just before Slurm kills what the step left.
func (n *Node) stepEnd(ctx context.Context, caller api.Caller, request api.Request) []string {
	defer n.jobLocks.lock(request.JobID)()
	t := n.tenant(request.JobID)
	if t == nil {
		return nil
	}
	if n.serverOf(t) != nil {
		var census monitor.Census
		var leftovers []int
		for _, step := range t.dir.Steps() {
			if step.Daemon == cmp.Or(request.PID, caller.PID) || request.Batch {
				leftovers = append(leftovers, census.Members(step)...)
			}
		}
		n.terminateClients(ctx, t, leftovers)
		if request.Failed {
			pause(ctx, faultLogDelay)
		}
		if err := n.checkServer(ctx, t); err != nil {
			t.log.WithError(err).Warn("the MPS daemon cannot be restored")
		}
	}
	// A batch job hears from us once, after its script, on the node that runs the script.
	run := n.snapshot(t)
	if run.Batch && !request.Batch && len(run.Nodes) > 0 && run.Nodes[0] == n.Name && len(t.dir.Steps()) > 1 {
		return nil
	}
	n.sampleMeter(t)
	if request.Batch && request.Failed {
		n.growAfterFailure(ctx, t)
	}
	return n.unsaid(t, request)
}

func (n *Node) unsaid(t *tenant, request api.Request) []string {
	n.mu.Lock()
	defer n.mu.Unlock()
	var lines []string
	for _, note := range t.run.Notes[t.told:] {
		// The interposer and the grant have already said these.
		if note.Kind != share.NoteOutOfMemory && note.Text != t.grant.Warning {
			lines = append(lines, note.Text)
		}
	}
	t.told = len(t.run.Notes)
	first := t.run.Allocations[0]
	if request.Failed && t.page == nil && first.MemoryLimit != nil {
		lines = append(lines, fmt.Sprintf("if the job ran out of GPU memory: its limit is %s.", share.FormatSize(*first.MemoryLimit)))
	}
	if n.settings().JobSummary && first.Mode != share.Observed && (request.Batch || !t.run.Batch) {
		lines = append(lines, advice.Lines(t.run.Clone())...)
	}
	return lines
}

func (n *Node) epilog(ctx context.Context, request api.Request) {
	defer n.jobLocks.lock(request.JobID)()
	n.end(ctx, jobdir.Ending{JobID: request.JobID, Restart: request.Restart, Time: time.Now()})
}

// takeEnding acts on an epilog of the job that found no agent. The caller holds the job's lock.
func (n *Node) takeEnding(ctx context.Context, id uint32) {
	for _, ending := range jobdir.Endings(n.runDir) {
		if ending.JobID != id {
			continue
		}
		// The hook has removed the folder, and one that is there now is a later run's.
		if t := n.tenant(id); t != nil && !n.snapshot(t).Start.After(ending.Time) {
			n.retire(ctx, t, ending.Time)
		}
		if err := ending.Forget(n.runDir); err != nil {
			n.Log.WithField("job", id).Warn(err)
		}
	}
}

func (n *Node) end(ctx context.Context, ending jobdir.Ending) {
	t := n.tenant(ending.JobID)
	switch {
	case t == nil:
		_ = jobdir.For(n.runDir, ending.JobID).Remove() // tried again when the node is reconciled
	case ending.Restart < 0 || ending.Restart >= n.snapshot(t).Restart: // not the late epilog of an earlier run
		n.finish(ctx, t, ending.Time)
	}
}

// finish ends a run. The caller holds the job's lock.
func (n *Node) finish(ctx context.Context, t *tenant, end time.Time) {
	n.retire(ctx, t, end)
	if err := t.dir.Remove(); err != nil {
		t.log.Warn(err)
	}
}

// retire gives back all that a run holds, and closes its record.
func (n *Node) retire(ctx context.Context, t *tenant, end time.Time) {
	ctx = context.WithoutCancel(ctx)
	if start := n.snapshot(t).Start; end.Before(start) { // this clock is behind slurmctld's, or was set back
		end = n.lastSeen(t)
	}
	t.seats[0].card.scheduler.Remove(t.owner())
	n.sampleMeter(t)
	n.endLoans(t)
	if err := errors.Join(n.leaveMPS(ctx, t), n.releaseInstances(t)); err != nil {
		t.log.WithError(err).Error("not all that the job held was given back")
	}

	n.mu.Lock()
	page := t.page
	t.page, t.server, t.ready, t.run.End = nil, nil, false, &end
	delete(n.tenants, t.id)
	n.mu.Unlock()
	if page != nil {
		_ = page.Close()
	}
	if t.saved {
		n.save(ctx, t)
	}
	n.roomChanged.raise()
	t.log.Info("ended")
}
