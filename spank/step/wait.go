package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"slices"
	"strings"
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
)

// step is one step of a job that holds a share, or seems to.
type step struct {
	runDir, node string
	request      api.Request
	// unanswered says that the C half's own call got no reply: the agent is down or hangs.
	unanswered bool
}

// waitForGrant returns what to apply to the step's tasks. It always has an answer, within a bounded time.
func (s step) waitForGrant() share.Grant {
	settings := site.Load(site.Path())
	dir := jobdir.For(s.runDir, s.request.JobID)
	began, deadline := time.Now(), time.Now().Add(settings.AgentWait)
	slurmAnswered := false
	turnsOutToHoldNone := func() bool {
		if slurmAnswered {
			return false
		}
		var holds bool
		holds, slurmAnswered = s.holdsShare(settings)
		return slurmAnswered && !holds
	}
	if s.unanswered { // a job with no limits does not wait for a hung agent a second time
		grant, granted := dir.ReadGrant()
		if granted && (grant.Mode == share.Whole || grant.Mode == share.Observed) {
			return grant
		}
		if !granted && (settings.ObserveOnly || turnsOutToHoldNone()) {
			return share.Grant{}
		}
	}
	for {
		reply, err := s.ask(max(time.Until(deadline), callTimeout))
		if err == nil && reply.Grant != nil {
			return *reply.Grant
		}
		if err == nil { // the agent is waiting for room, or for slurmctld
			if time.Since(began) > longestWait {
				return s.giveUp(settings, dir, fmt.Errorf("it was still at work after %v: is slurmctld down?", longestWait))
			}
			deadline = time.Now().Add(settings.AgentWait)
			if !settings.ObserveOnly {
				continue
			}
		}
		// What the agent set up for the job outlives it.
		grant, granted := dir.ReadGrant()
		if granted && !lockedOut(grant) {
			return grant
		}
		if settings.ObserveOnly {
			return share.Grant{}
		}
		if !granted && turnsOutToHoldNone() {
			return share.Grant{}
		}
		if time.Now().After(deadline) {
			return s.giveUp(settings, dir, err)
		}
		if errors.Is(err, api.ErrDown) {
			time.Sleep(retryPause)
		} else { // each try costs a call to slurmctld
			time.Sleep(time.Second)
		}
	}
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
	return err != nil || len(job.CPUs) == 0 || job.HoldsShare(), !slurm.IsAway(err)
}

func (s step) giveUp(settings site.Settings, dir jobdir.Dir, cause error) share.Grant {
	problem := fmt.Sprintf("the agent on this node did not set up the job's GPU share (%v)", cause)
	if dial := new(net.OpError); errors.As(cause, &dial) {
		problem = fmt.Sprintf("the agent on this node is down, and stayed down for %v", settings.AgentWait)
	}
	if earlier, ok := dir.ReadGrant(); ok && lockedOut(earlier) {
		return share.Grant{Refusal: problem + ". Only it can open the job's MIG instance, so this step was not started. Run it again, or ask your admin to check cotenantd."}
	}
	if settings.OnAgentDown != site.Run {
		return share.Grant{Refusal: problem + ", so the job was not started. Submit it again, or ask your admin to check cotenantd."}
	}
	grant := share.Grant{Mode: share.Unenforced, Warning: problem + ". The job runs with no GPU limits (on_agent_down: run)."}
	if dir.Create() == nil {
		_ = dir.WriteGrant(grant) // it only spares later steps the wait
	}
	return grant
}

func (s step) ask(timeout time.Duration) (api.Reply, error) {
	ctx, cancel := context.WithTimeout(context.Background(), timeout)
	defer cancel()
	return api.Call(ctx, api.Socket(s.runDir), s.request)
}
