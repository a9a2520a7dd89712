// Package idle warns the owner of a job that holds a GPU or a share and does not use it, and cancels
// the job if the site's policy says so. Whatever is not known counts as use.
package idle

import (
	"context"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"cotenant/agent/config"
	"cotenant/agent/internal/policy"
	"cotenant/agent/internal/roster"
	"cotenant/agent/internal/watch"
	"cotenant/agent/share"
	"cotenant/agent/slurm"
)

// longestRetry bounds the time between two questions to Slurm, or two publications, about a job that is idle here.
const longestRetry = time.Minute

// Controller is what acting on idle jobs asks of Slurm.
type Controller interface {
	Job(ctx context.Context, id uint32, node string) (slurm.Job, error)
	Nodes(ctx context.Context, names ...string) ([]slurm.Node, error)
	Update(ctx context.Context, displayID string, changes ...string) error
	Notify(ctx context.Context, job slurm.Job, message string) error
	Cancel(ctx context.Context, job slurm.Job) error
}

// Watcher watches the jobs that hold a GPU or a share.
type Watcher struct {
	Node  *roster.Roster
	Slurm Controller
	// Changed is called when a job's roster.Job.Idle has changed.
	Changed func()
}

type watched struct {
	Watcher
	job *roster.Job

	settings *config.Config // that the limits are from
	limits   policy.IdleLimits
	last     *watch.Observation
	since    time.Time   // the start of the spell of idleness; zero while the job is at work
	acting   atomic.Bool // While it is set, what follows belongs to the task that acts, and otherwise to the observer.

	warned   time.Time // when this spell's warning was given
	told     terms     // those that the warning gave
	stopped  time.Time // when Slurm last said that the job was not running
	lookAt   time.Time // Slurm is not asked before this.
	remarked bool      // Our remark may be in the job's comment.
	finished bool      // It has been cancelled, or would have been.
}

// terms are what a warning tells its job. Under new ones the job is warned anew.
type terms struct {
	limits policy.IdleLimits
	dryRun bool
}

// Watch begins to time the job's idleness. The other components of a heterogeneous job may be at work, and cannot be seen.
func (w Watcher) Watch(j *roster.Job) watch.Observer {
	if !slices.Contains([]string{"gpu", "shard", "mps"}, j.Allocation().GRES) || strings.Contains(j.DisplayID, "+") {
		return nil
	}
	return (&watched{Watcher: w, job: j, remarked: j.Record().Usage.IdleAction == share.IdleWarned}).observe
}

func (w *watched) observe(ctx context.Context, o *watch.Observation) {
	if settings := w.Node.Settings(); settings != w.settings {
		w.settings, w.limits = settings, limitsFor(settings, w.job.Job)
	}
	switch {
	case w.limits.Warn == 0 || !isIdle(w.last, o, w.settings.SampleInterval):
		w.since = time.Time{}
	case w.since.IsZero():
		w.since = w.last.Sample.Time
	}
	w.last = &watch.Observation{Sample: o.Sample, Kernels: o.Kernels} // The whole would keep its round alive.
	here := spell{w.since, o.Sample.Time}
	if len(w.job.Nodes) > 1 {
		w.publish(here)
	}
	// A job's first node decides for all.
	if w.acting.Load() || len(w.job.Nodes) > 0 && w.job.Nodes[0] != w.Node.Name {
		return
	}
	if now := (terms{w.limits, w.settings.Idle.DryRun || w.settings.ObserveOnly}); now != w.told {
		w.told, w.warned, w.finished = now, time.Time{}, w.finished && !w.told.dryRun
	}
	if w.since.IsZero() || w.warned.Before(w.since) {
		w.warned = time.Time{}
	}
	isStale := w.remarked && w.warned.IsZero()
	if (isStale || w.due(here, w.limits) != nothing) && !here.to.Before(w.lookAt) {
		c := occasion{w, w.settings, w.limits}
		w.acting.Store(true)
		w.Node.Tasks.Go(func() {
			defer w.acting.Store(false)
			c.act(ctx, here)
		})
	}
}

func limitsFor(settings *config.Config, job share.Job) policy.IdleLimits {
	if slices.Contains(settings.Idle.ExemptUsers, job.User) {
		return policy.IdleLimits{}
	}
	return settings.Policies.For(job.Partition, job.QOS, job.Account).IdleLimits()
}

// spell is a time of idleness. Its start is zero if there is none.
type spell struct{ from, to time.Time }

func (s spell) length() time.Duration {
	if s.from.IsZero() {
		return 0
	}
	return s.to.Sub(s.from)
}

// publish tells the job's first node how long it has been idle here, once that is long enough to matter.
func (w *watched) publish(here spell) {
	var next *share.IdleSpell
	published := w.job.Idle.Load()
	if w.job.Nodes[0] != w.Node.Name && here.length() > 0 && here.length() >= w.limits.Warn {
		if published != nil && here.to.Sub(time.Unix(published.To, 0)) < retryInterval(w.limits) {
			return
		}
		next = &share.IdleSpell{JobID: w.job.JobID, From: here.from.Unix() + 1, To: here.to.Unix()}
	}
	if next != nil || published != nil {
		w.job.Idle.Store(next)
		w.Changed()
	}
}

func retryInterval(limits policy.IdleLimits) time.Duration { return min(limits.Warn/4, longestRetry) }

type step int

const (
	nothing step = iota
	warning
	cancelling
)

// due is what a spell calls for. A job is cancelled only when the time that its warning gave has passed.
func (w *watched) due(s spell, limits policy.IdleLimits) step {
	switch {
	case w.finished || limits.Warn == 0 || s.length() < limits.Warn:
		return nothing
	case w.warned.Before(s.from):
		return warning
	case limits.Cancel > 0 && s.to.Sub(w.warned) >= limits.Grace():
		return cancelling
	default:
		return nothing
	}
}
