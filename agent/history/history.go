// Package history looks after ended runs: it sends them to Slurm's accounting, keeps the database
// within its bounds and serves metrics. None of that ever holds up a job, and no caller is shown a
// job that Slurm would hide.
package history

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sirupsen/logrus"

	"cotenant/agent/api"
	"cotenant/agent/config"
	"cotenant/agent/metrics"
	"cotenant/agent/outbox"
	"cotenant/agent/share"
	"cotenant/agent/slurm"
	"cotenant/db"
)

const (
	// upkeepInterval is how often the database is pruned, and whatever failed is tried again.
	upkeepInterval = time.Minute
	// gatherTime comes before each round of sending. It lets slurmdbd hear of a job's end before we
	// ask, and lets one call to sacct serve all the jobs that end meanwhile.
	gatherTime = time.Second
)

// Service is one node's history.
type Service struct {
	store   *db.DB
	client  slurm.Client
	status  func() share.Status
	log     logrus.FieldLogger
	privacy *privacy

	settings atomic.Pointer[config.History]
	// Each holds at most one wake-up, so that sending never blocks.
	runEnded, retryOutbox, reloadUpkeep chan struct{}
}

// New prepares the service. Nothing starts before Run.
func New(cfg config.Config, store *db.DB, client slurm.Client, status func() share.Status, log logrus.FieldLogger) *Service {
	s := &Service{
		store: store, client: client, status: status, log: log, privacy: newPrivacy(client, log),
		runEnded: make(chan struct{}, 1), retryOutbox: make(chan struct{}, 1), reloadUpkeep: make(chan struct{}, 1),
	}
	s.settings.Store(&cfg.History)
	return s
}

// Run works until ctx ends. The database must stay open until it returns.
func (s *Service) Run(ctx context.Context) {
	var workers sync.WaitGroup
	workers.Go(func() { s.send(ctx) })
	workers.Go(func() { s.keepUp(ctx) })
	workers.Wait()
}

// Reload applies new settings, retries the outbox and forgets what Slurm said about privacy.
func (s *Service) Reload(cfg config.Config) {
	s.settings.Store(&cfg.History)
	s.privacy.forget()
	wake(s.retryOutbox)
	wake(s.reloadUpkeep)
}

// RunEnded says that the outbox has a new entry. It never blocks.
func (s *Service) RunEnded() { wake(s.runEnded) }

// Runs returns a page of the runs that the caller may see.
func (s *Service) Runs(ctx context.Context, caller api.Caller, query share.Query) (share.Page, error) {
	return s.store.Runs(ctx, query, s.privacy.visibility(ctx, caller, storedJobs))
}

// MaySee tells whether the caller may see a running job of this user and account. Once a minute it
// asks Slurm, which can take some seconds: do not hold a lock.
func (s *Service) MaySee(ctx context.Context, caller api.Caller, uid int, account string) bool {
	return caller.UID == uid || s.privacy.visibility(ctx, caller, runningJobs).Allows(uid, account)
}

func wake(sleeper chan<- struct{}) {
	select {
	case sleeper <- struct{}{}:
	default:
	}
}

func (s *Service) send(ctx context.Context) {
	sender := outbox.Sender{Store: s.store, Ledger: s.client, Log: s.log, Now: time.Now}
	s.logRetry(ctx, sender.Retry(ctx)) // the settings may have changed while the agent was down
	for {
		next, err := sender.Send(ctx, s.settings.Load().Accounting)
		s.logRetry(ctx, err)
		pause := upkeepInterval
		if !next.IsZero() {
			pause = min(pause, time.Until(next))
		}
		select {
		case <-ctx.Done():
			return
		case <-s.retryOutbox:
			s.logRetry(ctx, sender.Retry(ctx))
		case <-s.runEnded:
		case <-time.After(pause - gatherTime):
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(gatherTime):
		}
	}
}

func (s *Service) keepUp(ctx context.Context) {
	var endpoint endpoint
	defer endpoint.close()
	collector := metrics.Collector{
		Status: s.status, Store: s.store,
		IdleAfter: func() time.Duration { return s.settings.Load().Metrics.IdleAfter },
		NameJobs:  func() bool { return s.settings.Load().Metrics.NameJobs },
	}
	for {
		settings := s.settings.Load()
		s.logRetry(ctx, endpoint.moveTo(settings.Metrics.Listen, collector, s.log))
		s.prune(ctx, settings.Retention)
		select {
		case <-ctx.Done():
			return
		case <-s.reloadUpkeep:
		case <-time.After(upkeepInterval):
		}
	}
}

func (s *Service) prune(ctx context.Context, keep config.Retention) {
	limits := db.Limits{Samples: keep.Samples, Rollups: keep.Rollups, Runs: keep.Runs, Bytes: int64(keep.MaxSize)}
	dropped, err := s.store.Prune(ctx, time.Now(), limits)
	if dropped > 0 {
		s.log.WithField("runs", dropped).Warn("dropped the oldest runs early: raise retention.max_size to keep more")
	}
	s.logRetry(ctx, err)
}

func (s *Service) logRetry(ctx context.Context, err error) {
	if err != nil && ctx.Err() == nil {
		s.log.WithError(err).Error("will try again")
	}
}
