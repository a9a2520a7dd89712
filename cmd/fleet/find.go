package fleet

import (
	"context"
	"fmt"
	"slices"
	"time"

	"cotenant/agent/share"
	"cotenant/agent/slurm"
)

const (
	// A job's records reach the agent's database and sacct a moment after it ends.
	settleTime  = 5 * time.Second
	settlePause = 250 * time.Millisecond
	recentEnd   = 30 * time.Second

	queueTimeout = 2 * time.Second
)

// Find returns the runs of one job, oldest first. It waits briefly for a job that has just ended.
func (s *Source) Find(ctx context.Context, id ID) ([]Job, error) {
	deadline := time.Now().Add(settleTime)
	for {
		var runs []Job
		if err := s.Each(ctx, Filter{IDs: []ID{id}, Detail: true, Running: true}, func(job Job) { runs = append(runs, job) }); err != nil {
			return nil, err
		}
		slices.SortFunc(runs, Compare)
		state, settled := s.nothingMoreToCome(ctx, id, runs)
		if settled || time.Now().After(deadline) {
			return s.runsOrWhyNone(id, runs, state)
		}
		select {
		case <-ctx.Done():
			return nil, ctx.Err()
		case <-time.After(settlePause):
			s.Now = time.Now()
		}
	}
}

// nothingMoreToCome tells whether waiting would bring nothing more. It gives slurmctld's state if it had to ask.
func (s *Source) nothingMoreToCome(ctx context.Context, id ID, runs []Job) (state string, settled bool) {
	if s.Dump != nil {
		return "", true
	}
	var last Job
	if len(runs) > 0 {
		last = runs[len(runs)-1]
	}
	open := slices.ContainsFunc(last.Runs, func(run share.Run) bool { return run.End == nil })
	final := last.Complete() && !open && last.State != Ended && last.State != "REQUEUED"
	if last.End != nil && (final || s.Now.Sub(*last.End) > recentEnd) {
		return "", true
	}
	ctx, cancel := context.WithTimeout(ctx, queueTimeout)
	defer cancel()
	state = slurm.Client{BinDir: s.Site.SlurmBinDir}.QueueState(ctx, id.JobRef)
	switch {
	case slices.Contains([]string{"", "PENDING", "CONFIGURING", "RUNNING", "SUSPENDED"}, state):
		return state, true
	case len(runs) == 0:
		return state, s.LocalOnly || state != "COMPLETING"
	default:
		return state, !open && last.End != nil && (last.Complete() || s.LocalOnly) && state != "COMPLETING"
	}
}

func (s *Source) runsOrWhyNone(id ID, runs []Job, state string) ([]Job, error) {
	switch {
	case len(runs) > 0:
		last := &runs[len(runs)-1]
		if runs[0].DisplayID != last.DisplayID && last.JobID == nil {
			return nil, fmt.Errorf("%s has several tasks or parts of job %d, and no raw ids: name one, as in %s", s.DumpName, id.Number, last.DisplayID)
		}
		if last.State == Ended && state != "" && state != string(Running) {
			last.State = Text(state)
		}
		return slices.DeleteFunc(slices.Clone(runs), func(run Job) bool { return run.User != last.User }), nil
	case s.Dump != nil:
		return nil, fmt.Errorf("%s has no job %s that held a GPU or a share", s.DumpName, id.Display)
	case state == "PENDING" || state == "CONFIGURING":
		return nil, fmt.Errorf("job %s has not started yet: `cotenant explain %[1]s` says why", id.Display)
	case state == string(Running):
		return nil, fmt.Errorf("job %s is running, but holds no GPU and no share of one", id.Display)
	case s.LocalOnly:
		return nil, fmt.Errorf("this host has no record of a job %s that held a GPU or a share, and sacct is not available.\n"+
			"If the job had one, run this on the node that it ran on; `cotenant jobs` lists the jobs known here", id.Display)
	default:
		return nil, fmt.Errorf("there is no job %s that held a GPU or a share, and that you may see: `cotenant jobs` lists yours", id.Display)
	}
}
