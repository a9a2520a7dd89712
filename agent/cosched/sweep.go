package cosched

import (
	"context"
	"math"
	"os"
	"strings"
	"time"

	"github.com/sirupsen/logrus"

	"cotenant/agent/pack/profile"
	"cotenant/agent/share"
	"cotenant/agent/slurm"
)

const (
	// sweepLasts is how old a task's end may be for its array to be looked for, as after our own start.
	sweepLasts = 24 * time.Hour
	// sweepPause spaces the changes to one array, whose tasks may end many times a second.
	sweepPause = time.Second
)

// sweep is an array whose pending tasks are sized by those that have ended.
type sweep struct {
	id        profile.Identity
	needs     sweepNeeds
	resized   map[uint32]bool // the records that have those needs; nil once all have
	given     map[int]bool    // the counts that its tasks have had from us
	notBefore time.Time
	due       bool // a task has ended or the demand has changed since it was looked at
}

// sweepNeeds is rounded, so that each new task's noise does not cost calls to slurmctld.
type sweepNeeds struct {
	share        float64
	memory, host uint64
	cpus         int
}

func (l *learner) noteSweep(run share.Run) {
	id, by := profile.IdentityOf(run.Job), run.Sizing.By
	isOurs := by == share.ByHistory || by == share.ByTrial || by == share.ByAuto
	if !isOurs || id.Array == "" || run.End == nil || time.Since(*run.End) > sweepLasts {
		return
	}
	if l.sweeps[id.Array] == nil {
		l.sweeps[id.Array] = &sweep{given: map[int]bool{}}
	}
	s := l.sweeps[id.Array]
	s.id, s.due = profile.Identity{UID: id.UID, Array: id.Array, Work: id.Work}, true
}

// needsOf gives what an array's tasks need, if enough of them have completed. The job's earlier submissions add their peak.
func (l *learner) needsOf(id profile.Identity, pressure float64) (needs sweepNeeds, known bool) {
	const shareSteps = 200
	tasks := l.catalog.Lookup(id)
	if tasks.Level != profile.ByArray || tasks.Doubt() != "" {
		return needs, false
	}
	size, _ := tasks.OneGPU(pressure, 0)
	id.Array = ""
	if all := l.catalog.Lookup(id); all.Level == profile.ByWork || all.Level == profile.ByVariants {
		size.Memory = max(size.Memory, uint64(all.Wanted), uint64(all.Needed))
	}
	needs = sweepNeeds{share: math.Ceil(size.Share*shareSteps) / shareSteps, memory: size.Memory, cpus: size.CPUs}
	if tasks.CPUs > 0 {
		needs.cpus = tasks.CPUs
	}
	needs.host = (tasks.HostMemory + share.MiB - 1) / share.MiB
	return needs, true
}

// resizeSweeps looks at the arrays that are due, or with demandChanged at all of them.
func (l *learner) resizeSweeps(ctx context.Context, pressure float64, demandChanged bool) {
	for array, s := range l.sweeps {
		s.due = s.due || demandChanged
		if !s.due || time.Now().Before(s.notBefore) || !l.sweepCalls.has(readCalls) {
			continue
		}
		needs, known := l.needsOf(s.id, pressure)
		if s.due = false; known && needs == s.needs && s.resized == nil {
			continue
		}
		if !known { // The next task's end brings it back.
			delete(l.sweeps, array)
			continue
		}
		if needs != s.needs || s.resized == nil {
			s.needs, s.resized = needs, map[uint32]bool{}
		}
		l.sweepCalls.spend()
		l.sweepCalls.spend()
		batches, err := l.Slurm.Unstarted(ctx, array)
		if err == nil {
			err = l.resizeAll(ctx, s, batches)
		}
		switch {
		case err != nil && ctx.Err() == nil:
			l.Log.WithField("job", array).WithError(err).Warn("the array's pending tasks were not resized")
			s.due, s.notBefore = true, time.Now().Add(l.Config.Pack.Refresh)
		case len(batches) == 0:
			delete(l.sweeps, array)
		default:
			s.due, s.notBefore = s.resized != nil, time.Now().Add(sweepPause)
		}
	}
}

// resizeAll goes as far as the budget of calls allows.
func (l *learner) resizeAll(ctx context.Context, s *sweep, batches []slurm.Batch) error {
	for _, tasks := range batches {
		if s.resized[tasks.JobID] {
			continue
		}
		if !l.sweepCalls.has(1) {
			return nil
		}
		if err := l.resize(ctx, s, tasks); err != nil {
			return err
		}
		s.resized[tasks.JobID] = true
	}
	s.resized = nil
	return nil
}

// countFor is the count for tasks with this mark. What max_share does not allow, one_gpu: auto leaves whole.
func countFor(work slurm.MarkedWork, memory share.Memory, needs sweepNeeds) int {
	count := profile.Size{Share: max(needs.share, work.Least), Memory: needs.memory}.Shards(memory, work.PerGPU)
	switch {
	case work.Most == 0 || count <= work.Most:
		return count
	case work.By == share.ByAuto:
		return work.Most
	default:
		return work.PerGPU
	}
}

func (l *learner) resize(ctx context.Context, s *sweep, tasks slurm.Batch) error {
	work, needs, has := tasks.Marks.Work, s.needs, tasks.Shards+tasks.MPS
	setByHand := has != work.Count && !s.given[has]
	if work.GPUMemory == 0 || work.PerGPU == 0 || setByHand {
		return nil
	}
	memory := share.Memory{Free: work.GPUMemory, ContextReserve: uint64(l.Config.Memory.ContextReserve)}
	count := countFor(work, memory, needs)
	unknownIsAll := func(need int) int {
		if need == 0 {
			return math.MaxInt
		}
		return need
	}
	nodes := max(tasks.NodeCount, 1)
	host := work.Sparing(tasks.CPUs/nodes, int(tasks.Memory/share.MiB)/nodes)
	changes := append(host.HostChanges(count, unknownIsAll(needs.cpus), unknownIsAll(int(needs.host))), tasks.Resized(count))
	if work.By == share.ByTrial {
		count %= work.PerGPU
		changes = []string{tasks.OnTrial(count, memory.Limit(count, work.PerGPU))}
	}
	if work.By == share.ByTrial && count == work.TrialCount || work.By != share.ByTrial && count == has && len(changes) == 1 {
		return nil
	}
	s.given[count] = true
	for _, ids := range tasks.IDs {
		l.sweepCalls.spend()
		if err := l.changeTasks(ctx, tasks, ids, changes); err != nil {
			return err
		}
	}
	l.Log.WithFields(logrus.Fields{"job": tasks.IDs[0], "tasks": tasks.Tasks, "change": strings.Join(changes, " ")}).Info("sized by the array's ended tasks")
	return nil
}

// changeTasks acts as the tasks' owner if it can, since Slurm exempts an admin's change from their limits.
func (l *learner) changeTasks(ctx context.Context, tasks slurm.Batch, ids string, changes []string) (err error) {
	work := tasks.Marks.Work
	if work.By != share.ByTrial {
		err = l.Slurm.UpdateAs(ctx, tasks.UID, ids, changes...)
	}
	if work.By == share.ByTrial || err != nil && !hasMovedOn(err) && !work.Limited {
		err = l.Slurm.Update(ctx, ids, changes...)
	}
	if err != nil && hasMovedOn(err) { // Slurm has changed the others.
		return nil
	}
	return err
}

// probeChanges finds out whether the site lets us change jobs, by a change that changes nothing. If it does
// not, a share that proved too small could not be made larger, and the filter must shrink no job.
func (s *Scheduler) probeChanges(ctx context.Context, jobs []slurm.Queued) {
	_, err := os.Stat(s.path(refusedFile))
	wasRefused := err == nil // The filter then makes no job restartable, so another must show that the site has relented.
	for _, job := range jobs {
		work := job.Marks.Work
		if !work.Restartable && (!wasRefused || work.By != share.ByAuto) || work.By == share.ByTrial || time.Since(s.probed) < refusedFor || !s.calls.spend() {
			continue
		}
		switch err := s.Slurm.Update(ctx, job.DisplayID, "AdminComment="+job.AdminComment); {
		case err == nil:
			_ = os.Remove(s.path(refusedFile)) // It is seldom there.
		case hasMovedOn(err) || slurm.IsAway(err) || ctx.Err() != nil:
			return
		default:
			s.Log.WithError(err).Warn("one_gpu: auto and first_run shrink no job, since Slurm refuses to change one. Let root and SlurmUser pass slurm_job_modify")
			if err := replaceFile(s.path(refusedFile), err.Error()+"\n"); err != nil {
				s.Log.WithError(err).Error("the submit filter was not told")
				return
			}
		}
		s.probed = time.Now()
	}
}
