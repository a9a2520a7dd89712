// Package cosched is the co-scheduler. It learns from ended runs, prepares the files from which the
// submit filter sizes jobs, and steers the jobs that the filter holds for it. Its advice fails open:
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
	// A pass comes when the bell has been quiet this long, so that jobs submitted together are placed
	// together, or after a third of their hold. The filter also rings before Slurm has queued the job.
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
	// Guard makes sure that another process will call Lift if this one dies. It is called before each steering.
	Guard func() error

	catalog    Catalog
	given      speed.Model                 // the site's own, or the one that ships
	model      atomic.Pointer[speed.Model] // that, refined
	conditions atomic.Pointer[conditions]
	site       atomic.Pointer[refine.Site] // nil until slurmctld has answered

	// Used by one goroutine.
	calls            budget
	demand           demand
	selectParameters *string
	beaten           time.Time
	nodes            int // that can take share jobs
}

// New prepares a co-scheduler. It touches nothing yet.
func New(cfg config.Config, log logrus.FieldLogger, guard func() error) (*Scheduler, error) {
	model, err := cfg.Pack.Model()
	s := &Scheduler{
		Config: cfg, Slurm: slurm.Client{BinDir: cfg.SlurmBinDir}, Log: log, Guard: guard,
		given: model, calls: budget{perSecond: float64(cfg.Pack.MaxCalls)},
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
	lock, err := s.claimDir()
	if err != nil {
		return err
	}
	defer lock.Close()
	var learning sync.WaitGroup
	s.steerLoop(ctx, sync.OnceFunc(func() { learning.Go(func() { s.learnLoop(ctx) }) }))
	s.beat(false)
	learning.Wait()
	_, err = s.Lift(context.WithoutCancel(ctx), time.Now().Add(s.Config.Pack.SteerFor))
	return err
}

// claimDir keeps a second co-scheduler out. The files are private, since they hold jobs' names.
func (s *Scheduler) claimDir() (*os.File, error) {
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
		if learner.refine() || written == nil || !o.equal(*written) || time.Since(rewritten) > time.Hour {
			for _, uid := range s.catalog.Users() {
				stale[uid] = true
			}
			if learner.caughtUp {
				s.dropTables()
			}
			rewritten = time.Now()
		}
		err := s.writeTables(stale, *o, written == nil)
		if pause, written = tick, o; err != nil {
			pause, written = s.Config.Pack.Refresh, nil
			s.Log.WithError(err).Error("the submit filter's files are out of date")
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
		return replace(s.path(versionFile), "1\n")
	}
	return nil
}

// steerLoop asks slurmctld only when the filter has rung, a steering lapses, or pack.refresh has
// passed. It calls passed after each pass.
func (s *Scheduler) steerLoop(ctx context.Context, passed func()) {
	var due, notBefore time.Time
	var rung, unanswered time.Time // the bell's last ring, and its first since the last pass
	var able bool
	for ok := true; ok; ok = sleep(ctx, tick) {
		s.beat(able)
		now := time.Now()
		if info, err := os.Stat(s.path(bellFile)); err == nil && !info.ModTime().Equal(rung) {
			rung, unanswered = info.ModTime(), cmp.Or(unanswered, now)
		}
		settled := now.Sub(rung).Abs() >= quiet
		called := !unanswered.IsZero() && (settled || now.Sub(unanswered) >= s.Config.Pack.Hold/3)
		if !called && now.Before(due) || now.Before(notBefore) || !s.calls.has(readCalls+1) {
			continue
		}
		var rest time.Duration
		due, rest, able = s.pass(ctx)
		notBefore = time.Now().Add(rest)
		if unanswered = now; settled {
			unanswered = time.Time{}
		}
		s.beat(able)
		passed()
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
		s.nodes = len(slices.DeleteFunc(now.nodes, func(node slurm.Node) bool { return len(offered(node)) == 0 }))
	}
	left.watch(s.demand.sampled.Add(pack.Refresh))
	if left.again {
		left.watch(began)
	}
	// A hold only costs time where there is one node, or the queue takes longer to read than it lasts.
	return left.lapses, rest, pack.Steer && !s.Config.ObserveOnly && s.nodes > 1 && rest < pack.Hold/2
}

// beat tells the filter whether to hold jobs for us.
func (s *Scheduler) beat(able bool) {
	switch {
	case !able && !s.beaten.IsZero():
		s.beaten = time.Time{}
		_ = os.Remove(s.path(heartbeatFile)) // it lapses anyway
	case able && time.Since(s.beaten) >= heartbeatLasts/4:
		s.beaten = time.Now()
		text := fmt.Sprintf("until=%d hold=%d\n", s.beaten.Add(heartbeatLasts).Unix(), int(s.Config.Pack.Hold.Seconds()))
		if err := replace(s.path(heartbeatFile), text); err != nil {
			s.Log.WithError(err).Error("no heartbeat, so no job is held for steering")
			s.beaten = s.beaten.Add(s.Config.Pack.Refresh)
		}
	}
}
