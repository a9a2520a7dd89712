package node

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"cotenant/agent/advice"
	"cotenant/agent/api"
	"cotenant/agent/internal/enforce"
	"cotenant/agent/internal/loop"
	"cotenant/agent/internal/roster"
	"cotenant/agent/jobdir"
	"cotenant/agent/mig"
	"cotenant/agent/monitor"
	"cotenant/agent/share"
	"cotenant/agent/slurm"
)

const (
	// answerWithin is how soon a step hears that the agent is at work, so that it does not take a slow
	// slurmctld, driver or disk for a dead agent.
	answerWithin = 2 * time.Second
	// roomPoll is how often a step that waits for room tries again.
	roomPoll = 200 * time.Millisecond
)

// noRoomYet is what a step that must wait for room is told.
type noRoomYet string

func (w noRoomYet) Error() string { return string(w) }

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
		n.roster.Tasks.Go(func() {
			fresh <- n.answerStep(ctx, caller, request)
			// A step that was killed never collects its answer.
			time.AfterFunc(time.Minute, func() { n.stepCalls.CompareAndDelete(call, fresh) })
		})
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
	grant, err := n.tryStep(ctx, caller, request)
	switch {
	case errors.As(err, new(noRoomYet)):
		loop.Pause(ctx, roomPoll)
	case err != nil && n.roster.Settings().ObserveOnly:
		return stepAnswer{grant: &share.Grant{}}
	case errors.As(err, new(refusal)):
		return stepAnswer{grant: &share.Grant{Refusal: err.Error() + "."}}
	case slurm.IsAway(err):
		n.Log.WithField("job", request.JobID).WithError(err).Warn("the job waits for slurmctld")
		loop.Pause(ctx, time.Second)
		return stepAnswer{}
	}
	return stepAnswer{grant, err}
}

func (n *Node) tryStep(ctx context.Context, caller api.Caller, request api.Request) (*share.Grant, error) {
	defer n.roster.Lock(request.JobID)()
	j, err := n.admit(ctx, request.JobID, request.Options)
	if errors.Is(err, errUnopened) {
		if grant, running := earlierGrant(jobdir.For(n.roster.RunDir, request.JobID), errUnopened); running {
			return &grant, nil
		}
	}
	if err != nil {
		return nil, err
	}
	if j == nil {
		return &share.Grant{}, nil
	}
	if j.Rival != 0 && j.Batch && !j.Requeued {
		if err := n.waiting.YieldToRival(ctx, j, request.Batch); slurm.IsAway(err) {
			return nil, err
		} else if err != nil {
			j.Log.WithError(err).Warn("the job could not be sent back to the queue")
		}
	}
	if j.Requeued {
		return nil, refusal{errors.New(strings.TrimSpace(j.Refusal + " The job has gone back to the queue"))}
	}
	grant, err := n.grantFor(ctx, j)
	if errors.Is(err, mig.ErrNoRoom) {
		message, refused := n.waiting.NoRoom(ctx, j, request.Batch || request.Gather, err)
		if refused {
			return nil, refusal{errors.New(message)}
		}
		return nil, noRoomYet(message)
	}
	if err != nil {
		return nil, err
	}
	if grant.Warning == "" && !request.Batch && asksOtherwise(request.Options, j) {
		grant.Warning = "--gpu-share, --gpu-mode and --gpu-limit are for a whole job: this step keeps the job's."
	}
	n.guests.AwaitOwnersTurn(ctx, j)
	n.modes.For(j).StepStarting(ctx, j, caller.PID, &grant)
	return &grant, nil
}

// grantFor establishes the job if need be.
func (n *Node) grantFor(ctx context.Context, j *roster.Job) (share.Grant, error) {
	err := n.establish(ctx, j)
	if err == nil {
		return j.Grant, nil
	}
	if grant, running := earlierGrant(j.Dir, err); running && ctx.Err() == nil {
		return grant, nil
	}
	return share.Grant{}, err
}

// earlierGrant lets a running job whose limits cannot be taken over go on with the grant that it has,
// as it would with no agent.
func earlierGrant(dir jobdir.Dir, cause error) (grant share.Grant, running bool) {
	grant, _ = dir.ReadGrant()
	grant.Warning = fmt.Sprintf("the agent cannot take charge of the job's limits again (%v), so it does not check them.", cause)
	return grant, grant.Mode != ""
}

// asksOtherwise tells whether a step asks for what its job does not have.
func asksOtherwise(step share.Options, j *roster.Job) bool {
	const rounding = 1e-6
	asked, _ := step.Parse()
	part, _ := share.ParsePercent(step.Share)
	bytes, _ := share.ParseSize(step.Share)
	held := j.Allocation()
	return asked.Mode != share.Auto && asked.Mode != j.Request.Mode ||
		asked.Limit > 0 && asked.Limit != j.Request.Limit ||
		part > held.Share+rounding ||
		held.MemoryLimit != nil && bytes > *held.MemoryLimit
}

func (n *Node) taskStart(request api.Request) {
	if j := n.roster.Job(request.JobID); j != nil {
		n.modes.For(j).TaskStarting(j, request.PID)
	}
}

// stepEnd runs when a step's last task has exited, and replies with the lines to print after its output.
func (n *Node) stepEnd(ctx context.Context, caller api.Caller, request api.Request) api.Reply {
	end := time.Now()
	defer n.roster.Lock(request.JobID)()
	j := n.roster.Job(request.JobID)
	if j == nil {
		return api.Reply{}
	}
	n.modes.For(j).StepEnding(ctx, j, enforce.EndingStep{
		Daemon: cmp.Or(request.PID, caller.PID), Batch: request.Batch, Failed: request.Failed,
	})
	if request.Batch || !j.Batch {
		recordOutcome(j, request.Failed)
	}
	// A batch job hears from us once, after its script, on the node that runs the script.
	runsScript := j.Batch && len(j.Nodes) > 0 && j.Nodes[0] == n.Name
	if runsScript && !request.Batch && len(j.Dir.Steps()) > 1 {
		return api.Reply{}
	}
	// A request that has waited for a hung agent comes from a step that is long gone.
	if hasLiveStep(j) {
		n.sampler.CatchUp(j, end)
	}
	if request.Batch {
		if n.restartAwaitsSlurm(ctx, j) {
			return api.Reply{Waiting: "slurmctld does not answer"}
		}
		for _, notify := range n.onScriptEnd {
			notify(ctx, j)
		}
	}
	return api.Reply{Lines: closingLines(j, request)}
}

// restartAwaitsSlurm tells whether a script that has ended may have to start again, and slurmctld is not there to requeue it.
func (n *Node) restartAwaitsSlurm(ctx context.Context, j *roster.Job) bool {
	run := j.Record()
	if j.Requeued || !j.Request.Grow && !j.Dir.IsRestartable() || run.Outcome != share.Failed && !run.RanOutOfMemory() {
		return false
	}
	_, err := n.controller.Job(ctx, j.JobID, n.Name)
	return slurm.IsAway(err)
}

// recordOutcome takes the end of a script or, where there is none, of a step. One that failed speaks for all.
func recordOutcome(j *roster.Job, failed bool) {
	j.Update(func(run *share.Run) {
		if failed {
			run.Outcome = share.Failed
		}
		run.Outcome = cmp.Or(run.Outcome, share.Completed)
	})
}

func closingLines(j *roster.Job, request api.Request) []string {
	var lines []string
	toldWhy := false
	for _, note := range j.TakeUntoldNotes() {
		toldWhy = toldWhy || note.Kind == share.NoteShortfall
		saidByInterposer := note.Kind == share.NoteOutOfMemory
		saidAtOnce := note.Kind == share.NoteIdle || note.Kind == share.NoteIdleCancel
		if !saidByInterposer && !saidAtOnce && !strings.Contains(j.Grant.Warning, note.Text) {
			lines = append(lines, note.Text)
		}
	}
	if short := j.Record().Usage.Shortfall; short != nil && toldWhy {
		lines = append(lines, fmt.Sprintf("for %s %s", share.FormatSpan(short.Seconds), short.HowMuch()))
	}
	lines = append(lines, advice.SizingLines(j.Record())...)
	a := j.Allocation()
	if request.Failed && j.Page() == nil && a.MemoryLimit != nil {
		lines = append(lines, fmt.Sprintf("if the job ran out of GPU memory: its limit is %s.", share.FormatSize(*a.MemoryLimit)))
	}
	if j.Settings.JobSummary && a.Mode != share.Observed && (request.Batch || !j.Batch) && !j.Requeued {
		lines = append(lines, advice.Lines(j.Record())...)
	}
	return lines
}

// ownGrant returns the grant of the job that the caller's process is in. An ssh login that
// pam_slurm_adopt has put into a job passes no SPANK callback, and can get its limits only this way.
func (n *Node) ownGrant(caller api.Caller) *share.Grant {
	var census monitor.Census
	holdsCaller := func(step jobdir.Step) bool { return slices.Contains(census.Members(step), caller.PID) }
	for _, j := range n.roster.Jobs() {
		if j.UID != caller.UID || !slices.ContainsFunc(j.Dir.Steps(), holdsCaller) {
			continue
		}
		if grant, ok := j.Dir.ReadGrant(); ok {
			return &grant
		}
	}
	return nil
}
