// Package enforce says what a mode must do for the node. Each mode is a package below this one,
// with its own state and locks, and agent/node/contract_test.go holds every wired one to the contract.
package enforce

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"

	"cotenant/agent/internal/moderule"
	"cotenant/agent/internal/roster"
	"cotenant/agent/share"
)

// Enforcer puts one mode in force on a node's cards. Every call can be repeated, by this agent or
// the next, and what a call sets up outlives the agent. A fault on one card must cost no other.
type Enforcer interface {
	// Acquire sets up a job's limits, or takes charge of them again, and adds to grant what the
	// job's tasks need. The job is on the roster and has its folder. The caller holds the job's lock.
	Acquire(ctx context.Context, j *roster.Job, grant *share.Grant) error
	// Release gives back whatever the job holds, which may be nothing. The caller holds the job's lock.
	Release(ctx context.Context, j *roster.Job) error
	// Reconcile removes what belongs to no job. A job with a folder may be alive, even if it is not on the roster.
	Reconcile(ctx context.Context)
	// Run does the mode's own work until ctx ends, and leaves the jobs as they are.
	Run(ctx context.Context)

	Hooks
}

// Hooks are the moments in a job's life at which only some modes have work to do.
type Hooks interface {
	// StepStarting may add a warning to the step's copy of the grant. pid is the step's slurmstepd.
	StepStarting(ctx context.Context, j *roster.Job, pid int, grant *share.Grant)
	// TaskStarting comes when a task of a job with instance files is in its cgroup, and has not run yet.
	TaskStarting(j *roster.Job, pid int)
	// StepEnding comes just before Slurm kills the processes that a step has left.
	StepEnding(ctx context.Context, j *roster.Job, step EndingStep)
	// BeforeKill makes it safe for the job's neighbours that these processes are killed.
	BeforeKill(ctx context.Context, j *roster.Job, pids []int)
	// CheckProcesses tells the job if these processes, which hold GPU memory, are outside the mode's limits.
	CheckProcesses(ctx context.Context, j *roster.Job, pids []int)
}

// EndingStep is a step whose last task has exited.
type EndingStep struct {
	Daemon int  // the pid of its slurmstepd
	Batch  bool // It is the batch step, with which all other steps end.
	Failed bool // A task did not exit 0.
}

// Idle does nothing. An enforcer embeds it, and defines only the methods that it needs.
type Idle struct{}

// Acquire does nothing.
func (Idle) Acquire(context.Context, *roster.Job, *share.Grant) error { return nil }

// Release does nothing.
func (Idle) Release(context.Context, *roster.Job) error { return nil }

// Reconcile does nothing.
func (Idle) Reconcile(context.Context) {}

// Run does nothing.
func (Idle) Run(context.Context) {}

// StepStarting does nothing.
func (Idle) StepStarting(context.Context, *roster.Job, int, *share.Grant) {}

// TaskStarting does nothing.
func (Idle) TaskStarting(*roster.Job, int) {}

// StepEnding does nothing.
func (Idle) StepEnding(context.Context, *roster.Job, EndingStep) {}

// BeforeKill does nothing.
func (Idle) BeforeKill(context.Context, *roster.Job, []int) {}

// CheckProcesses does nothing.
func (Idle) CheckProcesses(context.Context, *roster.Job, []int) {}

// Fallback is the error of an Acquire that holds nothing for a new job, and hands it to another mode.
type Fallback struct {
	Mode    share.Mode
	Reason  string // is recorded as the reason for the job's mode
	Warning string // is printed into the job
}

func (f *Fallback) Error() string { return f.Warning }

// Modes holds the enforcer of each mode.
type Modes map[share.Mode]Enforcer

// For returns the job's enforcer. A job that is only observed, or was refused, has an idle one.
func (m Modes) For(j *roster.Job) Enforcer {
	if enforcer, ok := m[j.Mode()]; ok && j.Refusal == "" {
		return enforcer
	}
	return Idle{}
}

// Acquire has the job's enforcer set up its limits, or the one to which that enforcer falls back.
// The grant starts from base, which holds what all modes have in common.
func (m Modes) Acquire(ctx context.Context, j *roster.Job, base share.Grant) (share.Grant, error) {
	grant := base
	grant.Mode, grant.Env = j.Mode(), map[string]string{}
	err := m.For(j).Acquire(ctx, j, &grant)
	fallback, ok := errors.AsType[*Fallback](err)
	if !ok {
		return grant, err
	}
	ceiling := cmp.Or(j.Ceiling, j.Settings.Policies.For(j.Partition, j.QOS, j.Account).Ceiling(j.Request.Limit))
	asked := moderule.Job{Asked: fallback.Mode, Limit: ceiling, Share: j.Allocation().Share}
	choice, err := moderule.Choose(moderule.Inputs{Job: asked})
	if err != nil {
		return grant, fmt.Errorf("%w: %w", fallback, err)
	}
	j.Update(func(run *share.Run) {
		a := &run.Allocations[0]
		a.Mode, a.Reason = choice.Mode, fallback.Reason
		a.Cap, a.ComputeLimit = choice.Cap, choice.ComputeLimit
	})
	grant = base
	grant.Mode, grant.Env = choice.Mode, map[string]string{}
	Warn(j, &grant, share.NoteMode, fallback.Warning)
	err = m.For(j).Acquire(ctx, j, &grant)
	return grant, err
}

// Warn notes something that the job must hear before each step starts, not only at its end.
func Warn(j *roster.Job, grant *share.Grant, kind share.NoteKind, text string) {
	grant.Warning = strings.TrimSpace(grant.Warning + " " + text)
	j.Note(kind, "%s", text)
}
