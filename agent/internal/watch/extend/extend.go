// Package extend gives a job back the time that it loses to its share, by raising its time limit.
package extend

import (
	"context"
	"fmt"
	"sync/atomic"
	"time"

	"cotenant/agent/internal/policy"
	"cotenant/agent/internal/roster"
	"cotenant/agent/internal/watch"
	"cotenant/agent/share"
	"cotenant/agent/slurm"
)

const (
	// leastLoss is more than a job loses that has its GPU to itself.
	leastLoss = 2 * time.Second
	// Within nearEnd of its limit a job gets all that it is owed. Before, it gets it in steps, so that
	// backfill plans with about the right end.
	nearEnd       = 3 * time.Minute
	stepsInALimit = 10
	retryPause    = 30 * time.Second
	// lastChance is how long before its limit a job that cannot be extended is started again.
	lastChance = 3 * time.Second
)

// Controller is what extending a job asks of Slurm.
type Controller interface {
	Job(ctx context.Context, id uint32, node string) (slurm.Job, error)
	TrueMarks(ctx context.Context, job slurm.Job) (slurm.Marks, error)
	Reservations(ctx context.Context) ([]slurm.Reservation, error)
	ExtendTime(ctx context.Context, job slurm.Job, by time.Duration) error
}

// Watcher watches the shares whose policy gives lost time back.
type Watcher struct {
	Node  *roster.Roster
	Slurm Controller
	// GiveBackGPU starts a job that one_gpu: auto shrank again on a whole GPU. The caller holds the job's lock.
	GiveBackGPU func(ctx context.Context, j *roster.Job, why string)
}

type watched struct {
	Watcher
	job    *roster.Job
	factor policy.Factor
	isOurs bool // The factor is the default of a job that a policy sized, and rests on its mark.

	// While busy is set the rest belongs to the task that extends the job, and otherwise to the observer.
	busy      atomic.Bool
	deadline  time.Time
	notBefore time.Time
}

// Watch begins to count the time that the job loses. The node that runs a job's first task acts for all.
func (w Watcher) Watch(j *roster.Job) watch.Observer {
	a, sizing := j.Allocation(), j.Record().Sizing
	set := w.Node.Settings().Policies.For(j.Partition, j.QOS, j.Account).ExtendTime
	factor := set.For(sizing.By, guaranteed(a))
	isFirst := len(j.Nodes) < 2 || j.Nodes[0] == w.Node.Name
	if !j.HoldsShare() || a.Mode == share.Observed || guaranteed(a) >= 1 || factor <= 1 || sizing.AskedSeconds == 0 || !isFirst {
		return nil
	}
	deadline := j.Start.Add(seconds(sizing.AskedSeconds + sizing.AddedSeconds))
	return (&watched{Watcher: w, job: j, factor: factor, isOurs: set == 0, deadline: deadline}).observe
}

func seconds(count float64) time.Duration { return time.Duration(count * float64(time.Second)) }

func guaranteed(a share.Allocation) float64 {
	if a.ComputeLimit > 0 {
		return min(a.Share, a.ComputeLimit)
	}
	return a.Share
}

// timeLost is measured under time slices. Elsewhere a kernel's waiting cannot be told from its running,
// so it is the most that the share can have cost.
func timeLost(run share.Run) time.Duration {
	usage, busy := run.Usage, run.Usage.Seconds
	switch {
	case usage.Kernels != nil && usage.Kernels.WaitedSeconds != nil:
		return seconds(*usage.Kernels.WaitedSeconds)
	case usage.GPUBusy != nil:
		busy -= usage.GPUBusy.Seconds * (1 - usage.GPUBusy.Mean)
	}
	return seconds(busy * (1 - guaranteed(run.Allocations[0])))
}

func (w *watched) observe(ctx context.Context, _ *watch.Observation) {
	if w.busy.Load() || time.Now().Before(w.notBefore) {
		return
	}
	run := w.job.Record()
	lost := timeLost(run)
	owed := lost - seconds(run.Sizing.AddedSeconds)
	step := max(seconds(run.Sizing.AskedSeconds)/stepsInALimit, time.Minute)
	if lost < leastLoss || owed <= 0 || owed < step && time.Until(w.deadline) > nearEnd {
		return
	}
	w.busy.Store(true)
	w.Node.Tasks.Go(func() {
		defer w.busy.Store(false)
		w.settle(ctx, lost)
	})
}

func (w *watched) settle(ctx context.Context, lost time.Duration) {
	j := w.job
	defer w.Node.Lock(j.JobID)()
	w.notBefore = time.Now().Add(retryPause / 6)
	if j.Stage() != roster.Running || j.Requeued {
		return
	}
	job, err := w.Slurm.Job(ctx, j.JobID, w.Node.Name)
	if err != nil || job.State != "RUNNING" || job.Restart != j.Restart || job.Limit == 0 {
		return
	}
	w.deadline = job.Deadline
	if err = w.extend(ctx, job, lost); err == nil || slurm.IsAway(err) || ctx.Err() != nil {
		return
	}
	j.Note(share.NoteTimeLimit, "the job did not get back all the time that it lost to its share: %v.", err)
	last := w.deadline.Add(-lastChance)
	if time.Now().Before(last) {
		w.notBefore = time.Now().Add(min(max(retryPause, time.Until(last)/2), time.Until(last)))
		return
	}
	w.notBefore = time.Now().Add(retryPause)
	if lost-seconds(j.Record().Sizing.AddedSeconds) >= leastLoss {
		w.GiveBackGPU(ctx, j, "it reached a time limit that could not be raised by all the time that it lost")
	}
}

// extend adds whole minutes to the limit as it stands, so a change of the owner's or an admin's is kept.
// Its error says why the job is still owed time.
func (w *watched) extend(ctx context.Context, job slurm.Job, lost time.Duration) (shortfall error) {
	sizing := w.job.Record().Sizing
	asked, added := seconds(sizing.AskedSeconds), seconds(sizing.AddedSeconds)
	if w.isOurs {
		marks, err := w.Slurm.TrueMarks(ctx, job)
		if err != nil || !marks.Work.By.IsImposed() {
			return err
		}
		w.isOurs = false
	}
	wanted := (lost - added + time.Minute - 1).Truncate(time.Minute)
	more := (w.factor.Extend(asked, added+wanted) - max(asked+added, job.Limit)).Truncate(time.Minute)
	if more < wanted {
		shortfall = fmt.Errorf("its time limit may be multiplied by %.3g at most", w.factor)
	}
	if more <= 0 {
		return shortfall
	}
	reservations, err := w.Slurm.Reservations(ctx)
	if err != nil {
		return err
	}
	if latest, cause := job.LatestEnd(reservations); !latest.IsZero() && job.Deadline.Add(more).After(latest) {
		more, shortfall = latest.Sub(job.Deadline).Truncate(time.Minute), fmt.Errorf("it must end by %s", cause)
	}
	if more <= 0 {
		return shortfall
	}
	if err := w.Slurm.ExtendTime(ctx, job, more); err != nil {
		return fmt.Errorf("its time limit could not be changed: %w", err)
	}
	w.deadline = job.Deadline.Add(more)
	w.job.Update(func(run *share.Run) { run.Sizing.AddedSeconds += more.Seconds() })
	if err := w.job.Dir.WriteRun(w.job.Record()); err != nil {
		w.job.Log.WithError(err).Warn("a later agent will not know how much time the job was given")
	}
	return shortfall
}

// Leave takes the added time off a job that has been requeued. Its partition might not admit the longer limit.
func (w Watcher) Leave(j *roster.Job) {
	sizing := j.Record().Sizing
	if sizing.AddedSeconds == 0 {
		return
	}
	w.Node.Tasks.Go(func() {
		ctx := context.Background()
		job, err := w.Slurm.Job(ctx, j.JobID, w.Node.Name)
		if err != nil || job.Restart == j.Restart || job.HoldsNodes() || job.Limit != seconds(sizing.AskedSeconds+sizing.AddedSeconds) {
			return
		}
		if err := w.Slurm.ExtendTime(ctx, job, -seconds(sizing.AddedSeconds)); err != nil {
			j.Log.WithError(err).Warn("the job goes back to the queue with its extended time limit")
		}
	})
}
