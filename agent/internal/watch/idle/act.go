package idle

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"time"

	"cotenant/agent/config"
	"cotenant/agent/internal/policy"
	"cotenant/agent/internal/roster"
	"cotenant/agent/share"
	"cotenant/agent/slurm"
)

const (
	idleRemark     = "its GPU is idle"
	commandTimeout = 30 * time.Second
)

// occasion is one look at a job, under the settings of that moment.
type occasion struct {
	*watched
	settings *config.Config
	limits   policy.IdleLimits
}

// act asks Slurm whether the job is as idle as it seems here, and takes the step that is due.
func (c occasion) act(ctx context.Context, here spell) {
	j := c.job
	job, err := c.Slurm.Job(ctx, j.JobID, c.Node.Name)
	var idle spell
	if err == nil {
		idle, err = c.everywhere(ctx, job, here)
	}
	if err == nil {
		err = c.take(ctx, job, idle)
	}
	if err != nil && ctx.Err() == nil {
		j.Log.WithError(err).Warn("the policy for idle jobs was not applied in full")
	}
	if err != nil {
		c.lookAt = time.Now().Add(max(retryInterval(c.limits), 5*time.Second))
	} else if c.due(here, c.limits) != nothing || c.warned.IsZero() {
		c.lookAt = time.Now().Add(retryInterval(c.limits))
	}
}

// everywhere narrows a spell to the time for which the job was running, and idle on all its nodes.
func (c occasion) everywhere(ctx context.Context, job slurm.Job, idle spell) (spell, error) {
	exempt := job.AsksForNoGPU || job.Reservation != "" && slices.Contains(c.settings.Idle.ExemptReservations, job.Reservation)
	if job.State != "RUNNING" { // Slurm gives no time for the end of a stop by signal.
		c.stopped = time.Now()
	}
	if idle.length() == 0 || job.State != "RUNNING" || job.Restart != c.job.Restart || exempt {
		return spell{}, nil
	}
	idle.from = later(idle.from, later(job.Resumed, c.stopped))
	if len(job.Nodes) < 2 { // It may have given some up.
		return idle, nil
	}
	others, err := c.Slurm.Nodes(ctx, job.Nodes[1:]...)
	if err != nil || len(others) < len(job.Nodes)-1 {
		return spell{}, err
	}
	for _, node := range others {
		if node.Offer == nil {
			return spell{}, nil
		}
		at := slices.IndexFunc(node.Offer.Idle, func(s share.IdleSpell) bool { return s.JobID == job.JobID })
		// An agent that has died takes nothing back, so its word holds only for as long as it said.
		if at < 0 || time.Since(time.Unix(node.Offer.Idle[at].To, 0)) > 2*longestRetry {
			return spell{}, nil
		}
		idle.from = later(idle.from, time.Unix(node.Offer.Idle[at].From, 0))
		if to := time.Unix(node.Offer.Idle[at].To, 0); to.Before(idle.to) {
			idle.to = to
		}
	}
	return idle, nil
}

func later(a, b time.Time) time.Time {
	if b.After(a) {
		return b
	}
	return a
}

func (c occasion) take(ctx context.Context, job slurm.Job, idle spell) error {
	if idle.length() <= 0 || c.warned.Before(idle.from) {
		c.warned = time.Time{}
	}
	switch step := c.due(idle, c.limits); {
	case step != nothing && c.told.dryRun:
		c.rehearse(step, idle)
	case step == warning:
		return c.warn(ctx, job, idle)
	case step == cancelling:
		return c.cancel(ctx, job, idle)
	case c.remarked && c.warned.IsZero():
		if c.remarked = false; job.Remarks(idleRemark) {
			return c.Slurm.Update(ctx, job.DisplayID, job.Remark(""))
		}
	}
	return nil
}

func (c occasion) rehearse(step step, idle spell) {
	action := share.IdleWouldWarn
	if c.warned, c.finished = time.Now(), step == cancelling; c.finished {
		action = share.IdleWouldCancel
	}
	c.record(action)
	c.job.Log.WithField("user", c.job.User).Infof("dry run: %s after %s of an idle GPU", action, spoken(idle.length()))
}

func (c occasion) record(action share.IdleAction) {
	c.job.Update(func(run *share.Run) { run.Usage.IdleAction = action })
}

// warn counts as given if the job's output or terminal took it, or its comment if it has neither. Without that,
// the job is never cancelled.
func (c occasion) warn(ctx context.Context, job slurm.Job, idle spell) error {
	message := fmt.Sprintf("job %s has not used its GPU for %s.", job.DisplayID, spoken(idle.length()))
	remark := idleRemark
	if c.limits.Cancel > 0 {
		at := time.Now().Add(c.limits.Grace()).Format("Jan 2 15:04 MST")
		message += fmt.Sprintf(" Unless it does within %s, it will be cancelled (at %s).", spoken(c.limits.Grace()), at)
		remark += ", and it will be cancelled at " + at
	} else {
		message += " If it no longer needs the GPU, please end it: scancel " + job.DisplayID
	}
	err := c.Slurm.Notify(ctx, job, "cotenant: "+message)
	hasNoTerminal := errors.Is(err, slurm.ErrNoTerminal)
	if err != nil && !hasNoTerminal {
		return err
	}
	if err = c.Slurm.Update(ctx, job.DisplayID, job.Remark(remark)); err != nil && hasNoTerminal {
		return err
	}
	c.warned, c.remarked = time.Now(), true
	c.record(share.IdleWarned)
	c.job.Note(share.NoteIdle, "the job was warned that it had not used its GPU for %s.", spoken(c.limits.Warn))
	return errors.Join(err, c.runCommand(ctx, job, "warn", idle, message))
}

func (c occasion) cancel(ctx context.Context, job slurm.Job, idle spell) error {
	reason := fmt.Sprintf("was cancelled by the site's policy, since it had not used its GPU for %s.", spoken(idle.length()))
	message := fmt.Sprintf("job %s %s", job.DisplayID, reason)
	// The lock keeps the job's record open until it has the reason.
	unlock := c.Node.Lock(job.JobID)
	if c.job.Stage() != roster.Running {
		unlock()
		return nil
	}
	// A job that has ended takes neither, and the cancel does not depend on them.
	_ = c.Slurm.Notify(ctx, job, "cotenant: "+message)
	_ = c.Slurm.Update(ctx, job.DisplayID, job.Remark("cancelled, since its GPU was idle"))
	err := c.Slurm.Cancel(ctx, job)
	if c.finished = err == nil; c.finished {
		c.record(share.IdleCancelled)
		c.job.Note(share.NoteIdleCancel, "the job %s", reason)
	}
	unlock()
	if err != nil {
		return err
	}
	return c.runCommand(ctx, job, "cancel", idle, message)
}

// runCommand runs idle.command. What users wrote reaches it only in variables.
func (c occasion) runCommand(ctx context.Context, job slurm.Job, action string, idle spell, message string) error {
	if c.settings.Idle.Command == "" {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, commandTimeout)
	defer cancel()
	command := exec.CommandContext(ctx, c.settings.Idle.Command)
	command.Stdin, command.WaitDelay = strings.NewReader(message+"\n"), time.Second
	command.Env = append(os.Environ(), "COTENANT_ACTION="+action, "COTENANT_JOB_ID="+job.DisplayID, "COTENANT_JOB_NAME="+job.Name,
		"COTENANT_USER="+job.User, "COTENANT_ACCOUNT="+job.Account, fmt.Sprintf("COTENANT_IDLE_SECONDS=%.0f", idle.length().Seconds()))
	if output, err := command.CombinedOutput(); err != nil && !errors.Is(err, exec.ErrWaitDelay) {
		return fmt.Errorf("idle.command: %w: %.200q", err, output)
	}
	return nil
}

func spoken(length time.Duration) string { return share.FormatSpan(length.Seconds()) }
