package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"cotenant/agent/api"
	"cotenant/agent/cgroup"
	"cotenant/agent/config/site"
	"cotenant/agent/jobdir"
	"cotenant/agent/share"
	"cotenant/agent/slurm"
)

const (
	callTimeout = 5 * time.Second
	retryPause  = 50 * time.Millisecond
	// longestWait bounds a step whose agent keeps answering that it needs more time.
	longestWait = 10 * time.Minute
	// cancelCheck is how often a step that waits asks Slurm whether its job has been cancelled.
	cancelCheck = time.Second
)

// step is one step of a job that holds a share, or seems to.
type step struct {
	runDir, node string
	request      api.Request
	// unanswered says that the C half's own call got no reply: the agent is down or hangs.
	unanswered bool
	// tasksCanWait says that the C half takes over a wait for room. The first release's does not.
	tasksCanWait bool
}

// await returns the step's grant, or the word that its tasks must wait for room. Until it returns,
// Slurm cannot signal the step, so it asks Slurm whether the job has been cancelled.
func (s step) await() api.Reply {
	settings := site.Load(site.Path())
	ctx, stop := s.whileJobRuns(settings)
	defer stop()
	return s.waitForGrant(ctx, settings)
}

// whileJobRuns gives a context that ends when the job does.
func (s step) whileJobRuns(settings site.Settings) (ctx context.Context, stop func()) {
	ctx, cancel := context.WithCancelCause(context.Background())
	var watcher sync.WaitGroup
	watcher.Go(func() { cancel(s.awaitEnd(ctx, settings)) })
	return ctx, func() {
		cancel(nil)
		watcher.Wait() // No scontrol may be left for slurmstepd to take for a task.
	}
}

// awaitEnd returns why the job will not run, or nil when ctx ends.
func (s step) awaitEnd(ctx context.Context, settings site.Settings) error {
	for {
		select {
		case <-ctx.Done():
			return nil
		case <-time.After(cancelCheck):
		}
		job, err := slurm.Client{BinDir: settings.SlurmBinDir}.Job(ctx, s.request.JobID, s.node)
		if err == nil && !job.HoldsNodes() {
			return fmt.Errorf("the job is %s, so the step was not started", job.State)
		}
	}
}

// waitForGrant always has an answer within a bounded time, unless the agent says that the job waits for room.
func (s step) waitForGrant(ctx context.Context, settings site.Settings) api.Reply {
	dir := jobdir.For(s.runDir, s.request.JobID)
	began, deadline := time.Now(), time.Now().Add(settings.AgentWait)
	slurmAnswered := false
	turnsOutToHoldNone := func() bool {
		if slurmAnswered || s.isGuest(dir) {
			return false
		}
		var holds bool
		holds, slurmAnswered = s.holdsShare(settings)
		return slurmAnswered && !holds
	}
	if s.unanswered { // a job with no limits does not wait for a hung agent a second time
		grant, granted := dir.ReadGrant()
		if granted && (grant.Mode == share.Whole || grant.Mode == share.Observed) {
			return api.Reply{Grant: &grant}
		}
		if !granted && (settings.ObserveOnly || turnsOutToHoldNone()) {
			return api.Reply{Grant: &share.Grant{}}
		}
	}
	for {
		reply, err := s.ask(ctx, max(time.Until(deadline), callTimeout))
		switch {
		case ctx.Err() != nil:
			return api.Reply{Grant: &share.Grant{Refusal: context.Cause(ctx).Error() + "."}}
		case err == nil && reply.Grant != nil, reply.Waiting != "" && s.tasksCanWait:
			return reply
		case reply.Waiting != "":
			began = time.Now()
		}
		if err == nil { // the agent is waiting for room, or for slurmctld
			if time.Since(began) > longestWait {
				return api.Reply{Grant: new(s.giveUp(settings, dir, fmt.Errorf("it was still at work after %v: is slurmctld down?", longestWait)))}
			}
			deadline = time.Now().Add(settings.AgentWait)
			if !settings.ObserveOnly {
				continue
			}
		}
		// What the agent set up for the job outlives it.
		grant, granted := dir.ReadGrant()
		if granted && !lockedOut(grant) {
			return api.Reply{Grant: &grant}
		}
		if settings.ObserveOnly || !granted && turnsOutToHoldNone() {
			return api.Reply{Grant: &share.Grant{}}
		}
		if time.Now().After(deadline) {
			return api.Reply{Grant: new(s.giveUp(settings, dir, err))}
		}
		if errors.Is(err, api.ErrDown) {
			time.Sleep(retryPause)
		} else { // each try costs a call to slurmctld
			time.Sleep(time.Second)
		}
	}
}

func (s step) isGuest(dir jobdir.Dir) bool {
	return s.request.Options.Guest != "" || dir.IsExpectedGuest()
}

// lockedOut tells whether the device filter of cgroup v2 still keeps the job from its own MIG instance.
// It treats slurmstepd as it will the tasks, once that is in the step's cgroup.
func lockedOut(grant share.Grant) bool {
	membership, _ := os.ReadFile("/proc/self/cgroup")
	return strings.Contains(cgroup.Find(string(membership), "").Path, "/step_") &&
		slices.ContainsFunc(grant.InstanceFiles, func(file string) bool { return errors.Is(unix.Access(file, unix.R_OK), unix.EPERM) })
}

// holdsShare asks Slurm, since a whole-GPU job can inherit the variables that mark a share.
func (s step) holdsShare(settings site.Settings) (holds, answered bool) {
	ctx, cancel := context.WithTimeout(context.Background(), callTimeout)
	defer cancel()
	client := slurm.Client{BinDir: settings.SlurmBinDir}
	node := s.node
	if node == "" {
		node, _ = client.NodeName(ctx)
	}
	job, err := client.Job(ctx, s.request.JobID, node)
	// A job that has been cancelled shows no GPU any more, and must not start for that.
	return err != nil || !job.HoldsNodes() || len(job.CPUs) == 0 || job.HoldsShare(), !slurm.IsAway(err)
}

func (s step) giveUp(settings site.Settings, dir jobdir.Dir, cause error) share.Grant {
	problem := fmt.Sprintf("the agent on this node did not set up the job's GPU share (%v)", cause)
	if dial := new(net.OpError); errors.As(cause, &dial) {
		problem = fmt.Sprintf("the agent on this node is down, and stayed down for %v", settings.AgentWait)
		if settings.OnAgentDown != site.Run && isGone(cause) {
			s.withdrawOffer(settings)
		}
	}
	if earlier, ok := dir.ReadGrant(); ok && lockedOut(earlier) {
		return share.Grant{Refusal: problem + ". Only it can open the job's MIG instance, so this step was not started. Run it again, or ask your admin to check cotenantd."}
	}
	if s.isGuest(dir) {
		refusal := problem + ", so this guest job is sent away."
		_ = errors.Join(dir.Create(), dir.OrderToLeave(share.Unwatched, 0, refusal)) // Without the order, it fails instead of being requeued.
		return share.Grant{Refusal: refusal}
	}
	grant := share.Grant{Mode: share.Unenforced, Warning: problem + ". The job runs with no GPU limits (on_agent_down: run)."}
	if settings.OnAgentDown != site.Run {
		switch hasAll, sentBack := s.withoutAgent(settings); {
		case sentBack:
			return share.Grant{Refusal: problem + ", so the job goes back to the queue for 100% of a GPU, which needs no agent."}
		case !hasAll:
			return share.Grant{Refusal: problem + ", so the job was not started. Submit it again, or ask your admin to check cotenantd."}
		}
		grant.Warning, grant.Env = problem+". The job has all of its GPU, and runs without it.", map[string]string{"SLURM_GPUS_ON_NODE": "1"}
	}
	if dir.Create() == nil {
		_ = dir.WriteGrant(grant) // it only spares later steps the wait
	}
	return grant
}

func (s step) ask(ctx context.Context, timeout time.Duration) (api.Reply, error) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	return api.Call(ctx, api.Socket(s.runDir), s.request)
}
