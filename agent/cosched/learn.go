package cosched

import (
	"context"
	"errors"
	"os"
	"os/user"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"cotenant/agent/api"
	"cotenant/agent/pack/refine"
	"cotenant/agent/share"
	"cotenant/agent/slurm"
	"cotenant/agent/summary"
)

const (
	// lateSummaries is how long after a job's end its summary is looked for in accounting.
	lateSummaries = 15 * time.Minute
	// noAccountingPause is how often a cluster without slurmdbd is asked again.
	noAccountingPause = 10 * time.Minute
	// sacctWindow keeps each of slurmdbd's answers small, since they hold the jobs with no GPU too.
	sacctWindow  = 24 * time.Hour
	agentTimeout = 10 * time.Second
	// refinePause is how often the speed model is fitted again.
	refinePause = 10 * time.Minute
)

// learner reads ended runs into the catalog: from sacct, and at once from any agent on this host.
type learner struct {
	*Scheduler
	sacctSince, nextSacct time.Time
	caughtUp              bool                 // accounting has been read, if there is any
	agents                map[string]agentSeen // by run_dir
	ledger                refine.Ledger
	nextRefine            time.Time
	failures              int               // of sacct, in a row
	sweeps                map[string]*sweep // by the array's id
	sweepCalls            budget
}

type agentSeen struct{ changed, asked time.Time }

func (s *Scheduler) newLearner() *learner {
	return &learner{
		Scheduler: s, sacctSince: time.Now().Add(-s.Config.Pack.History), agents: map[string]agentSeen{},
		sweeps: map[string]*sweep{}, sweepCalls: budget{perSecond: float64(s.Config.Pack.MaxCalls)},
	}
}

func (l *learner) add(run share.Run) {
	l.catalog.Add(run)
	l.whole.addRun(run)
	l.noteSweep(run)
	if l.Config.Pack.Refine {
		l.ledger.Add(run)
	}
}

// catchUp returns the users of whom it has read a run.
func (l *learner) catchUp(ctx context.Context) map[int]bool {
	users := map[int]bool{}
	add := func(run share.Run) {
		l.add(run)
		users[run.UID] = true
	}
	for _, dir := range l.Config.RunDirs() {
		l.fromAgent(ctx, dir, add)
	}
	now := time.Now()
	if now.Before(l.nextSacct) {
		return users
	}
	l.catalog.Forget(now.Add(-l.Config.Pack.History))
	l.ledger.Forget(now.Add(-l.Config.Pack.History))
	err := l.fromSacct(ctx, add)
	l.nextSacct = time.Now().Add(l.Config.Pack.Refresh)
	switch {
	case err == nil:
		l.sacctSince, l.caughtUp, l.failures = now.Add(-lateSummaries), true, 0
	case errors.Is(err, slurm.ErrNoAccounting):
		l.nextSacct, l.caughtUp = now.Add(noAccountingPause), true
		l.Log.WithError(err).Info("learning only from the agents on this host")
	case ctx.Err() == nil:
		l.nextSacct = time.Now().Add(min(l.Config.Pack.Refresh<<l.failures, time.Hour))
		l.failures = min(l.failures+1, 12)
		l.Log.WithError(err).Warn("cannot learn from accounting now")
	}
	return users
}

// refine fits the speed model if that is due, and tells whether it has changed.
func (l *learner) refine() bool {
	site := l.site.Load()
	if !l.caughtUp || site == nil || time.Now().Before(l.nextRefine) {
		return false
	}
	l.nextRefine = time.Now().Add(refinePause)
	result := l.ledger.Refine(l.unrefined, *site)
	if *l.model.Swap(&result.Model) == result.Model {
		return false
	}
	l.Log.Info("speed model: ", result)
	return true
}

// fromAgent asks only when a job has come or gone, which shows in the agent's folder of jobs.
func (l *learner) fromAgent(ctx context.Context, dir string, add func(share.Run)) {
	seen, now := l.agents[dir], time.Now()
	info, err := os.Stat(filepath.Join(dir, "jobs"))
	if err != nil || info.ModTime().Equal(seen.changed) && seen.asked.Sub(seen.changed) > tick {
		return
	}
	query := share.Query{Since: now.Add(-l.Config.Pack.History)}
	if !seen.asked.IsZero() {
		query.Since = seen.asked.Add(-agentTimeout) // a run is stored a moment after its end
	}
	for {
		call, cancel := context.WithTimeout(ctx, agentTimeout)
		reply, err := api.Call(call, api.Socket(dir), api.Request{Op: api.Runs, Query: query})
		cancel()
		if err != nil || reply.Runs == nil {
			return // it is asked again when it is back
		}
		for _, run := range reply.Runs.Runs {
			add(run)
		}
		query.After = reply.Runs.Next
		if query.After == 0 {
			l.agents[dir] = agentSeen{changed: info.ModTime(), asked: now}
			return
		}
	}
}

func (l *learner) fromSacct(ctx context.Context, add func(share.Run)) error {
	uids, unreadable := map[string]int{}, 0
	dump := slurm.Dump{CommentField: l.Config.Accounting.Field, BadRow: func(int, error) { unreadable++ }}
	err := l.Slurm.Sacct(ctx, slurm.SacctQuery{Since: l.sacctSince, Window: sacctWindow}, dump, func(record slurm.Record) error {
		runs, err := summary.Decode(strings.Clone(record.Comment))
		if err != nil {
			unreadable++
		}
		for _, run := range runs {
			if _, asked := uids[record.User]; !asked {
				uids[strings.Clone(record.User)] = uidOf(record.User)
			}
			run.UID = uids[record.User]
			if run.UID >= 0 && run.JobID == record.JobID {
				run.Name, run.DisplayID = record.Name, record.DisplayID
				if run.Outcome == "" && len(runs) == 1 && record.State == "COMPLETED" { // Its node did not see its script end.
					run.Outcome = share.Completed
				}
				add(run)
			}
		}
		return nil
	})
	if unreadable > 0 {
		l.Log.Warnf("%d records in accounting cannot be read: `cotenant jobs` names them", unreadable)
	}
	return err
}

// uidOf is -1 for a user whom this host does not know.
func uidOf(name string) int {
	if account, err := user.Lookup(name); err == nil {
		name = account.Uid
	}
	if uid, err := strconv.Atoi(name); err == nil {
		return uid
	}
	return -1
}
