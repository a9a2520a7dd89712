// Package cosched is the co-scheduler. It learns from ended runs, prepares the files from which the
// submit filter sizes jobs, resizes the pending tasks of arrays, and steers the jobs that the filter holds for it. Its advice fails open:
// a hold is a start time that passes by itself, and a job carries all that is needed to undo its
// steering. It never changes a priority, and never excludes the node that it has chosen.
package cosched

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/sirupsen/logrus"

	"cotenant/agent/config"
	"cotenant/agent/pack/refine"
	"cotenant/agent/pack/speed"
	"cotenant/agent/slurm"
)

const (
	// tick is how often local files are looked at. That costs slurmctld nothing.
	tick = 100 * time.Millisecond
	// A pass comes when no job has been submitted for this long, so that jobs submitted together are placed
	// together, or after a third of their hold. The filter also tells of a job before Slurm has queued it.
	quiet = 300 * time.Millisecond
	// heartbeatLasts is how long jobs may still be held after we have died.
	heartbeatLasts = 3 * time.Second
	retryPause     = 2 * time.Second
)

// Scheduler is one co-scheduler.
type Scheduler struct {
	Config config.Config
	Slurm  slurm.Client
	Log    logrus.FieldLogger
	// Guard makes sure that another process will call Lift if this one dies. It is called before any job is held or steered.
	Guard func() error

	catalog    Catalog
	whole      wholeJobs
	unrefined  speed.Model                 // the site's own, or the one that ships
	model      atomic.Pointer[speed.Model] // the same model, refined from ended runs
	conditions atomic.Pointer[conditions]
	site       atomic.Pointer[refine.Site] // nil until slurmctld has answered

	// Used by one goroutine.
	calls            budget
	demand           demand
	selectParameters *string
	lastHeartbeat    time.Time
	nodes            int // how many nodes can take share jobs
	anyNode          string
	avoided          map[string]time.Time // until when each node gets no steered job
	refused          time.Time            // when Slurm last refused to change a job
	probed           time.Time            // when it last showed whether it would
	nudged           time.Time            // when it was last made to schedule
	whyNot           string               // why no job is held, as last logged
}

// New prepares a co-scheduler. It touches nothing yet.
func New(cfg config.Config, log logrus.FieldLogger, guard func() error) (*Scheduler, error) {
	model, err := cfg.Pack.Model()
	s := &Scheduler{
		Config: cfg, Slurm: slurm.Client{BinDir: cfg.SlurmBinDir}, Log: log, Guard: guard,
		unrefined: model, calls: budget{perSecond: float64(cfg.Pack.MaxCalls)}, avoided: map[string]time.Time{},
	}
	s.model.Store(&model)
	s.conditions.Store(&conditions{})
	return s, err
}

func (s *Scheduler) policy() policy { return policy{Config: s.Config, model: *s.model.Load()} }

// tellLearner passes on what only slurmctld knows.
func (s *Scheduler) tellLearner(now snapshot) {
	s.catalog.SetPowerLimits(powerLimits(now.nodes))
	site := refine.Site{OneServer: s.Config.MPS.MultiUser}
	for _, job := range now.jobs {
		if !job.Pending() && job.Shards+job.MPS > 0 {
			nodes, _ := slurm.ExpandHosts(job.NodeList)
			site.AddRunning(nodes, job.Start)
		}
	}
	s.site.Store(&site)
}

func (s *Scheduler) path(name string) string { return filepath.Join(s.Config.Pack.Dir, name) }

// Run works until ctx ends, and then lifts its steering.
func (s *Scheduler) Run(ctx context.Context) error {
	lock, err := s.lockDir()
	if err != nil {
		return err
	}
	defer lock.Close()
	var learning sync.WaitGroup
	s.steerLoop(ctx, sync.OnceFunc(func() { learning.Go(func() { s.learnLoop(ctx) }) }))
	s.updateHeartbeat(false)
	learning.Wait()
	_, err = s.Lift(context.WithoutCancel(ctx), time.Now().Add(s.Config.Pack.SteerFor))
	return err
}

// lockDir keeps a second co-scheduler out. The files are private, since they hold jobs' names.
func (s *Scheduler) lockDir() (*os.File, error) {
	if err := os.MkdirAll(s.path(usersDir), 0o700); err != nil {
		return nil, fmt.Errorf("pack.dir: %w: make it, and give it to SlurmUser", err)
	}
	dir, err := os.Open(s.Config.Pack.Dir)
	if err != nil {
		return nil, err
	}
	if err := syscall.Flock(int(dir.Fd()), syscall.LOCK_EX|syscall.LOCK_NB); err != nil {
		return nil, errors.Join(fmt.Errorf("another co-scheduler is using %s: %w", s.Config.Pack.Dir, err), dir.Close())
	}
	return dir, nil
}

// CheckUser refuses to run as another user than slurmctld, which could then read none of our files.
// It lets the matter pass while slurmctld does not answer.
func (s *Scheduler) CheckUser(ctx context.Context) error {
	if rules, err := s.Slurm.Privacy(ctx); err == nil && rules.SlurmUID != 0 && rules.SlurmUID != os.Geteuid() {
		return fmt.Errorf("run the co-scheduler as SlurmUser (uid %d), so that the submit filter can use its files", rules.SlurmUID)
	}
	return nil
}

func sleep(ctx context.Context, length time.Duration) bool {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(length):
		return true
	}
}

// learnLoop is apart from steering, since slurmdbd can take minutes to answer.
func (s *Scheduler) learnLoop(ctx context.Context) {
	learner, stale := s.newLearner(), map[int]bool{}
	var written *conditions
	var rewritten time.Time
	for pause := time.Duration(0); sleep(ctx, pause); {
		maps.Copy(stale, learner.catchUp(ctx))
		o := s.conditions.Load()
		learner.resizeSweeps(ctx, o.Pressure, written != nil && o.Pressure != written.Pressure)
		if learner.refine() || written == nil || !o.equal(*written) || time.Since(rewritten) > time.Hour {
			for _, uid := range s.catalog.Users() {
				stale[uid] = true
			}
			if learner.caughtUp {
				s.dropTables()
			}
			rewritten = time.Now()
		}
		if err := s.writeTables(stale, *o, written == nil); err != nil {
			s.Log.WithError(err).Error("the submit filter's files are out of date")
			pause, written = s.Config.Pack.Refresh, nil
		} else {
			pause, written = tick, o
		}
	}
}

func (s *Scheduler) writeTables(stale map[int]bool, o conditions, first bool) error {
	for uid := range stale {
		if err := s.writeTable(uid, o); err != nil {
			return err
		}
		delete(stale, uid)
	}
	if first {
		return replaceFile(s.path(versionFile), "1\n")
	}
	return nil
}

// submissions follows the file that the submit filter touches for each job that it holds.
type submissions struct {
	last        time.Time
	firstUnseen time.Time // the first since the last pass; zero if there was none
}

func (w *submissions) check(path string, now time.Time) {
	if info, err := os.Stat(path); err == nil && !info.ModTime().Equal(w.last) {
		w.last, w.firstUnseen = info.ModTime(), cmp.Or(w.firstUnseen, now)
	}
}

func (w *submissions) paused(now time.Time) bool { return now.Sub(w.last).Abs() >= quiet }

func (w *submissions) needPass(now time.Time, hold time.Duration) bool {
	return !w.firstUnseen.IsZero() && (w.paused(now) || now.Sub(w.firstUnseen) >= hold/3)
}

// passed records a pass that began at now. While jobs keep coming, it may have missed the last ones.
func (w *submissions) passed(now time.Time) {
	w.firstUnseen = now
	if w.paused(now) {
		w.firstUnseen = time.Time{}
	}
}

// steerLoop asks slurmctld only when the filter has held a job, a steering lapses, or pack.refresh has
// passed. It calls afterPass after each pass.
func (s *Scheduler) steerLoop(ctx context.Context, afterPass func()) {
	var submitted submissions
	var due, notBefore time.Time
	var holdJobs bool
	for {
		s.updateHeartbeat(holdJobs)
		now := time.Now()
		submitted.check(s.path(submittedFile), now)
		wanted := submitted.needPass(now, s.Config.Pack.Hold) || !now.Before(due)
		if wanted && !now.Before(notBefore) && s.calls.has(readCalls+1) {
			var rest time.Duration
			due, rest, holdJobs = s.pass(ctx)
			notBefore = time.Now().Add(rest)
			submitted.passed(now)
			s.updateHeartbeat(holdJobs)
			afterPass()
		}
		if !sleep(ctx, tick) {
			return
		}
	}
}

// pass returns when the next is due, how long to leave slurmctld alone, and whether jobs should be held.
func (s *Scheduler) pass(ctx context.Context) (due time.Time, rest time.Duration, able bool) {
	began, pack := time.Now(), s.Config.Pack
	refresh := time.Since(s.demand.sampled) >= pack.Refresh
	now, err := s.read(ctx, refresh)
	rest = time.Since(began)
	var left outcome
	if err == nil {
		s.probeChanges(ctx, now.jobs)
		left, err = s.steer(ctx, now)
	}
	if err != nil {
		if ctx.Err() == nil {
			s.Log.WithError(err).Warn("not steering until slurmctld answers")
		}
		return began, retryPause, false
	}
	if refresh {
		s.tellLearner(now)
		s.conditions.Store(new(s.demand.sample(now.nodes, now.jobs, &s.catalog, *s.model.Load())))
		s.demand.sampled = time.Now()
		s.nodes = len(slices.DeleteFunc(now.nodes, func(node slurm.Node) bool { return len(usableGPUs(node)) == 0 }))
	}
	left.wakeBy(s.demand.sampled.Add(pack.Refresh))
	if left.again {
		left.wakeBy(began)
	}
	return left.lapses, rest, s.mayHold(rest)
}

// mayHold tells whether holding a job could do it any good, and logs when that changes.
func (s *Scheduler) mayHold(reading time.Duration) bool {
	pack, why := s.Config.Pack, ""
	switch {
	case !pack.Steer || s.Config.ObserveOnly:
		return false
	case s.nodes < 2:
		why = "fewer than two nodes can take share jobs"
	case reading >= pack.Hold/2:
		why = "reading the queue takes over half of pack.hold"
	case time.Since(s.refused) < refusedFor:
		why = fmt.Sprintf("Slurm refused to change one, and is asked again in %v. Let SlurmUser pass slurm_job_modify, or set pack.steer: false", refusedFor)
	case !s.guardIsRunning():
		return false
	}
	if why != s.whyNot && why != "" {
		s.Log.Warn("jobs are not steered: ", why)
	} else if why != s.whyNot {
		s.Log.Info("jobs are steered again")
	}
	s.whyNot = why
	return why == ""
}

// updateHeartbeat tells the filter whether to hold jobs for us.
func (s *Scheduler) updateHeartbeat(able bool) {
	switch {
	case !able && !s.lastHeartbeat.IsZero():
		s.lastHeartbeat = time.Time{}
		_ = os.Remove(s.path(heartbeatFile)) // it lapses anyway
	case able && time.Since(s.lastHeartbeat) >= heartbeatLasts/4:
		s.lastHeartbeat = time.Now()
		text := fmt.Sprintf("until=%d hold=%d\n", s.lastHeartbeat.Add(heartbeatLasts).Unix(), int(s.Config.Pack.Hold.Seconds()))
		if err := replaceFile(s.path(heartbeatFile), text); err != nil {
			s.Log.WithError(err).Error("no heartbeat, so no job is held for steering")
			s.lastHeartbeat = s.lastHeartbeat.Add(s.Config.Pack.Refresh)
		}
	}
}
