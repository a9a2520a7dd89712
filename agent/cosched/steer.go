package cosched

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/sirupsen/logrus"

	"cotenant/agent/pack/place"
	"cotenant/agent/slurm"
)

// budget bounds the calls to slurmctld: so many a second, of which two seconds' worth can be saved up.
type budget struct {
	perSecond, left float64
	updated         time.Time
}

func (b *budget) has(calls float64) bool {
	now := time.Now()
	b.left, b.updated = min(b.left+b.perSecond*now.Sub(b.updated).Seconds(), 2*b.perSecond), now
	return b.left >= calls
}

func (b *budget) spend() bool {
	if !b.has(1) {
		return false
	}
	b.left--
	return true
}

// readCalls is the most that a pass needs before it can change a job.
const readCalls = 3

const (
	// lookInterval is how soon a steered job that Slurm could not start is noticed.
	lookInterval = 500 * time.Millisecond
	// avoidFor is how long a node gets no steered job after one could not start there.
	avoidFor = 5 * time.Minute
	// refusedFor is how long no job is held after Slurm has refused to change one.
	refusedFor = 10 * time.Minute
)

// read leaves out the nodes, which are the larger answer, unless they are wanted or a job is held.
func (s *Scheduler) read(ctx context.Context, wantNodes bool) (now snapshot, err error) {
	if s.selectParameters == nil {
		s.calls.spend()
		settings, err := s.Slurm.Settings(ctx)
		if err != nil {
			return now, err
		}
		s.selectParameters = new(strings.ToUpper(settings["SelectTypeParameters"]))
	}
	now.countMemory = strings.Contains(*s.selectParameters, "MEMORY")
	if strings.Contains(*s.selectParameters, "LL_SHARED_GRES") {
		now.rule = place.LeastLoaded
	}
	s.calls.spend()
	if now.jobs, err = s.Slurm.Queued(ctx); err != nil {
		s.selectParameters = nil // slurmctld may come back with others
		return now, err
	}
	now.now, now.avoided = time.Now(), s.avoided
	for _, job := range now.jobs {
		if job.GPUs > 0 {
			s.whole.add(wholeSize{job.GPUs, job.GPUType}, now.now)
		}
	}
	now.usualSizes = s.whole.usual(now.now)
	if wantNodes || slices.ContainsFunc(now.jobs, func(job slurm.Queued) bool { return heldForSteering(job, now.now) }) {
		s.calls.spend()
		now.nodes, err = s.Slurm.Nodes(ctx)
	}
	if len(now.nodes) > 0 {
		s.anyNode = now.nodes[0].Name
	}
	return now, err
}

// outcome is what a pass leaves for later.
type outcome struct {
	again  bool      // it ran out of calls
	lapses time.Time // when the next steering lapses; zero if none is in force
	// noRoom has the jobs that were let go to wait for room. An array's tasks share one id until then.
	noRoom map[uint32]bool
}

func (o *outcome) wakeBy(until time.Time) {
	if o.lapses.IsZero() || until.Before(o.lapses) {
		o.lapses = until
	}
}

// steer lifts the steering that has lapsed, then steers the jobs that the filter holds.
func (s *Scheduler) steer(ctx context.Context, now snapshot) (o outcome, err error) {
	o.noRoom = map[uint32]bool{}
	var waiting, lapsed []slurm.Queued
	for _, job := range now.jobs {
		switch steering := job.Marks.Steering; {
		case !job.Pending():
		case steering == nil && heldForSteering(job, now.now):
			waiting = append(waiting, job)
		case steering == nil:
		case !steering.Until.After(now.now) || wasPassedOver(job):
			lapsed = append(lapsed, job)
		default:
			o.wakeBy(time.Now().Add(lookInterval))
		}
	}
	s.endHolds(ctx, now)
	for _, job := range waiting {
		o.wakeBy(job.Marks.HeldUntil)
	}
	if len(waiting)+len(lapsed) == 0 {
		return o, nil
	}
	s.calls.spend()
	exclusions, err := s.Slurm.ExclusionsOf(ctx, slices.Concat(waiting, lapsed))
	if err != nil {
		return o, err
	}
	for _, job := range lapsed {
		if !job.Marks.Steering.InForce(exclusions[job.DisplayID]) {
			continue
		}
		if !s.calls.spend() {
			o.again = true
			return o, nil
		}
		if job.Reason == "Resources" || job.Reason == "BadConstraints" || strings.Contains(job.Reason, "Node") {
			s.avoided[job.Marks.Steering.Node] = now.now.Add(avoidFor)
		}
		if err := s.lift(ctx, job); err != nil {
			o.wakeBy(time.Now().Add(s.Config.Pack.SteerFor))
		}
	}
	if len(waiting) > 0 {
		plan(s.policy(), &s.catalog, now, waiting, exclusions, func(d decision) bool { return s.apply(ctx, d, &o) })
	}
	return o, nil
}

// wasPassedOver tells whether Slurm has looked at a job since it was let go, and did not start it.
func wasPassedOver(job slurm.Queued) bool { return job.Reason != "None" && job.Reason != "BeginTime" }

// endHolds has Slurm schedule if a hold has passed with nobody letting the job go. By itself, Slurm
// would not look at the job again for up to a minute.
func (s *Scheduler) endHolds(ctx context.Context, now snapshot) {
	overdue := func(job slurm.Queued) bool {
		until := job.Marks.HeldUntil
		return job.Pending() && job.Reason == "BeginTime" && job.Eligible.Equal(until) && until.After(s.nudged) && !until.After(now.now)
	}
	if s.anyNode == "" || !slices.ContainsFunc(now.jobs, overdue) {
		return
	}
	s.nudged = now.now
	if err := s.Slurm.Nudge(ctx, s.anyNode); err != nil && ctx.Err() == nil {
		s.Log.WithError(err).Warn("jobs whose hold has passed wait for Slurm's next pass")
	}
}

// EndHolds is for the guard of a co-scheduler that has died. It stops the filter from holding more
// jobs, and has Slurm schedule when the last hold has passed.
func (s *Scheduler) EndHolds(ctx context.Context) {
	_ = os.Remove(s.path(heartbeatFile)) // It lapses anyway, and a new co-scheduler writes it again.
	if !sleep(ctx, s.Config.Pack.Hold) {
		return
	}
	if now, err := s.read(ctx, true); err == nil {
		s.endHolds(ctx, now)
	}
}

// hasMovedOn tells whether a change failed only because the job has started or ended.
func hasMovedOn(err error) bool {
	return slices.ContainsFunc([]string{"no longer pending", "already finished", "already completing", "Invalid job id"},
		func(sign string) bool { return strings.Contains(err.Error(), sign) })
}

// apply tells whether the pass can go on. A job that it leaves alone starts when its hold ends.
func (s *Scheduler) apply(ctx context.Context, d decision, o *outcome) bool {
	open := d.open()
	// A job with no room is let go too, or jobs of lower priority could pass it. One task of an array is enough.
	if len(open) == 0 && o.noRoom[d.job.JobID] || !d.job.Marks.HeldUntil.After(time.Now()) {
		return true
	}
	o.noRoom[d.job.JobID] = len(open) == 0
	if !s.calls.spend() {
		o.again = true
		return false
	}
	log := s.Log.WithField("job", d.job.DisplayID)
	var err error
	if steerable(d.job) && slices.Contains(open, d.node) && s.guardIsRunning() {
		steering := slurm.Steering{Node: d.node, Until: time.Now().Add(s.Config.Pack.SteerFor), Own: d.own, Reason: d.reason}
		err = s.Slurm.Steer(ctx, d.job, steering, slices.DeleteFunc(open, func(name string) bool { return name == d.node }))
		o.wakeBy(time.Now().Add(lookInterval))
		log = log.WithFields(logrus.Fields{"node": d.node, "reason": d.reason})
	} else {
		err = s.Slurm.Release(ctx, d.job)
	}
	switch {
	case err == nil:
		log.Info("let go")
	case hasMovedOn(err) || slurm.IsAway(err):
		log.WithError(err).Warn("not steered")
	default:
		log.WithError(err).Warn("not steered")
		s.refused = time.Now()
		return false
	}
	return ctx.Err() == nil
}

// guardIsRunning tells whether something would lift our steering if we were killed now.
func (s *Scheduler) guardIsRunning() bool {
	err := s.Guard()
	if err != nil {
		s.Log.WithError(err).Error("no steering without the process that lifts it after a crash")
	}
	return err == nil
}

func (s *Scheduler) lift(ctx context.Context, job slurm.Queued) error {
	log := s.Log.WithField("job", job.DisplayID)
	err := s.Slurm.Lift(ctx, job)
	if err != nil {
		log.WithError(err).Warn("its steering was not lifted")
	} else {
		log.Info("its steering is lifted")
	}
	return err
}

// Lift undoes the steering of every pending job that is due to lapse by a time. It needs no
// record but Slurm's, and returns how many jobs it changed.
func (s *Scheduler) Lift(ctx context.Context, by time.Time) (lifted int, err error) {
	jobs, err := s.Slurm.Queued(ctx)
	jobs = slices.DeleteFunc(jobs, func(job slurm.Queued) bool {
		return !job.Pending() || job.Marks.Steering == nil || job.Marks.Steering.Until.After(by)
	})
	if len(jobs) == 0 {
		return 0, err
	}
	exclusions, err := s.Slurm.ExclusionsOf(ctx, jobs)
	for _, job := range jobs {
		if !job.Marks.Steering.InForce(exclusions[job.DisplayID]) {
			continue
		}
		for !s.calls.spend() {
			time.Sleep(tick)
		}
		if problem := s.lift(ctx, job); problem != nil {
			err = errors.Join(err, problem)
		} else {
			lifted++
		}
	}
	return lifted, err
}

// DryRun makes one pass as if every pending share job were ready to start, and only prints it.
func (s *Scheduler) DryRun(ctx context.Context, out io.Writer) error {
	began := time.Now()
	now, err := s.read(ctx, true)
	if err != nil {
		return err
	}
	jobs := slices.DeleteFunc(slices.Clone(now.jobs), func(job slurm.Queued) bool { return !steerable(job) || job.Marks.Steering != nil })
	exclusions, err := s.Slurm.ExclusionsOf(ctx, jobs)
	if err != nil {
		return err
	}
	reading, learner := time.Since(began), s.newLearner()
	s.tellLearner(now)
	learner.catchUp(ctx)
	learner.refine()
	began, now.usualSizes = time.Now(), s.whole.usual(now.now)
	var text strings.Builder
	placed := 0
	plan(s.policy(), &s.catalog, now, jobs, exclusions, func(d decision) bool {
		if d.node != "" {
			placed++
			fmt.Fprintf(&text, "job %s would go to %s: %s; Slurm would pick GPU %d\n", d.job.DisplayID, d.node, d.reason, d.gpu)
		}
		return true
	})
	fmt.Fprintf(&text, "%d of %d pending share jobs have room on %d nodes. Reading took %.2f s and planning %.2f s. Nothing was changed.\n",
		placed, len(jobs), len(now.nodes), reading.Seconds(), time.Since(began).Seconds())
	_, err = io.WriteString(out, text.String())
	return err
}
