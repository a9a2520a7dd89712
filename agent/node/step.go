package node

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"cotenant/agent/api"
	"cotenant/agent/jobdir"
	"cotenant/agent/mig"
	"cotenant/agent/monitor"
	"cotenant/agent/share"
	"cotenant/agent/slurm"
)

// answerWithin is how soon a step hears that the agent is at work, so that it does not take a slow
// slurmctld, driver or disk for a dead agent.
const answerWithin = 2 * time.Second

// stepAnswer is the outcome of one try. With neither grant nor error, the step should ask again.
type stepAnswer struct {
	grant *share.Grant
	err   error
}

// stepCall names a try that its step has not heard the end of.
type stepCall struct {
	job uint32
	pid int
}

// stepStart admits the job too if need be: the prolog may have found no agent, and Slurm 22.05 skips
// it when a requeued job restarts early. It returns nil if the step should ask again.
func (n *Node) stepStart(ctx context.Context, caller api.Caller, request api.Request) (*share.Grant, error) {
	call, fresh := stepCall{request.JobID, caller.PID}, make(chan stepAnswer, 1)
	stored, running := n.stepCalls.LoadOrStore(call, fresh)
	if !running {
		go func() {
			fresh <- n.answerStep(ctx, caller, request)
			time.AfterFunc(time.Minute, func() { n.stepCalls.CompareAndDelete(call, fresh) }) // if the step was killed
		}()
	}
	select {
	case answer := <-stored.(chan stepAnswer):
		n.stepCalls.Delete(call)
		return answer.grant, answer.err
	case <-time.After(answerWithin):
		return nil, ctx.Err()
	}
}

func (n *Node) answerStep(ctx context.Context, caller api.Caller, request api.Request) stepAnswer {
	grant, err := n.tryStep(ctx, request)
	switch {
	case err != nil && n.settings().ObserveOnly:
		return stepAnswer{grant: &share.Grant{}}
	case errors.As(err, new(refusal)):
		return stepAnswer{grant: &share.Grant{Refusal: err.Error() + "."}}
	case slurm.IsAway(err):
		n.Log.WithField("job", request.JobID).WithError(err).Warn("the job waits for slurmctld")
		pause(ctx, time.Second)
		return stepAnswer{}
	case grant == nil && err == nil:
		pause(ctx, roomPoll)
	case grant != nil && grant.Mode == share.MIG:
		// On cgroup v2 slurmstepd is in the job's cgroup already, so a step with its grant no longer
		// depends on us. Elsewhere this may be too early, and taskStart reports what still fails.
		_ = n.confinement.letIn(request.JobID, caller.PID)
	}
	return stepAnswer{grant, err}
}

func (n *Node) tryStep(ctx context.Context, request api.Request) (*share.Grant, error) {
	defer n.jobLocks.lock(request.JobID)()
	t, err := n.admit(ctx, request.JobID, request.Options)
	if err != nil {
		return nil, err
	}
	if t == nil {
		return &share.Grant{}, nil
	}
	if t.requeued {
		return nil, refusal{errors.New("the job has gone back to the queue")}
	}
	err = n.establish(ctx, t)
	if errors.Is(err, mig.ErrNoRoom) {
		return nil, n.noRoom(ctx, t, request.Batch, err)
	}
	if err != nil {
		return nil, err
	}
	grant := t.grant
	if grant.Warning == "" && !request.Batch && asksOtherwise(request.Options, n.snapshot(t)) {
		grant.Warning = "--gpu-share, --gpu-mode and --gpu-limit are for a whole job: this step keeps the job's."
	}
	if err := n.checkServer(ctx, t); err != nil {
		grant.Warning = fmt.Sprintf("the job's MPS daemon cannot be restored (%v), so this step has no thread limit.", err)
	}
	return &grant, nil
}

// asksOtherwise tells whether a step asks for what its job does not have.
func asksOtherwise(step share.Options, job share.Run) bool {
	const rounding = 1e-6
	asked, _ := step.Parse()
	part, _ := share.ParsePercent(step.Share)
	bytes, _ := share.ParseSize(step.Share)
	held := job.Allocations[0]
	return asked.Mode != share.Auto && asked.Mode != job.Request.Mode ||
		asked.Limit > 0 && asked.Limit != job.Request.Limit ||
		part > held.Share+rounding || held.MemoryLimit != nil && bytes > *held.MemoryLimit
}

// ownGrant returns the grant of the job that the caller's process is in. An ssh login that
// pam_slurm_adopt has put into a job passes no SPANK callback, and can get its limits only this way.
func (n *Node) ownGrant(caller api.Caller) *share.Grant {
	var census monitor.Census
	for _, t := range n.allTenants() {
		within := func(step jobdir.Step) bool { return slices.Contains(census.Members(step), caller.PID) }
		if n.snapshot(t).UID != caller.UID || !slices.ContainsFunc(t.dir.Steps(), within) {
			continue
		}
		if grant, ok := t.dir.ReadGrant(); ok {
			return &grant
		}
	}
	return nil
}
