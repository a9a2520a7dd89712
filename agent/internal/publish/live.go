package publish

import (
	"context"
	"slices"
	"strings"
	"time"

	"golang.org/x/time/rate"

	"cotenant/agent/internal/loop"
	"cotenant/agent/internal/roster"
	"cotenant/agent/share"
	"cotenant/agent/summary"
)

const (
	// firstFigures is how old a job must be to cost slurmctld anything. Each later pause is as long as its age, up to live.interval.
	firstFigures = 5 * time.Second
	// liveBurst is how many updates a node may save up, so that jobs which start together are all seen soon.
	liveBurst = 20
	// liveNodes is how many of a job's nodes write, since each sends the others' marks too. They take
	// turns, because Slurm cannot compare and set.
	liveNodes, liveTurn = 8, time.Second

	livePoll = time.Second
	// Counting the nodes fetches their whole table, so it is seldom done.
	recountAfter, retryCountAfter = 24 * time.Hour, 10 * time.Minute
)

// Comments is what live figures ask of Slurm.
type Comments interface {
	// EditAdminComment leaves the field alone if edit returns the text as it was.
	EditAdminComment(ctx context.Context, job share.Job, edit func(string) string) error
	CountGPUNodes(ctx context.Context) (int, error)
}

// Live puts each running job's figures into its AdminComment, within the node's budget and its part of the cluster's.
type Live struct {
	node      *roster.Roster
	slurm     Comments
	budget    *rate.Limiter
	jobs      map[*roster.Job]*published
	servedNew bool // The last turn was a job's first.
	failed    bool // The last update failed, and the log has said so.

	gpuNodes  int // that divide the cluster's budget
	recountAt time.Time
}

// published is where one job stands.
type published struct {
	seen, last time.Time   // when it was first seen running, and when it last had its turn
	usage      share.Usage // as of that turn
}

// NewLive publishes nothing before Run.
func NewLive(node *roster.Roster, comments Comments) *Live {
	return &Live{node: node, slurm: comments, budget: rate.NewLimiter(0, liveBurst), gpuNodes: 1}
}

// Run publishes until ctx ends.
func (l *Live) Run(ctx context.Context) {
	for loop.Pause(ctx, livePoll) {
		l.round(ctx, time.Now())
	}
}

// round serves the jobs that are due, until the budget is spent. New jobs and old ones take turns, so that
// neither kind can starve the other, and within a kind the one that has waited longest goes first.
func (l *Live) round(ctx context.Context, now time.Time) {
	settings := l.node.Settings().Live
	var due []*roster.Job
	running := map[*roster.Job]*published{}
	for _, j := range l.node.Jobs() {
		place := max(slices.Index(j.Nodes, l.node.Name), 0)
		if settings.UpdatesPerMinute == 0 || j.Stage() != roster.Running || j.Refusal != "" || place >= liveNodes {
			continue
		}
		if running[j] = l.jobs[j]; running[j] == nil {
			running[j] = &published{seen: now.Add(time.Duration(place) * liveTurn)}
		}
		if !now.Before(running[j].due(settings.Interval)) {
			due = append(due, j)
		}
	}
	if l.jobs = running; len(due) > 0 && !now.Before(l.recountAt) {
		l.countNodes(ctx, now)
	}
	perMinute := min(float64(settings.UpdatesPerMinute), float64(settings.ClusterUpdatesPerMinute)/float64(l.gpuNodes))
	l.budget.SetLimitAt(now, rate.Limit(perMinute/60))
	slices.SortStableFunc(due, func(a, b *roster.Job) int { return running[a].last.Compare(running[b].last) })
	for len(due) > 0 && l.budget.AllowN(now, 1) {
		at := max(slices.IndexFunc(due, func(j *roster.Job) bool { return running[j].last.IsZero() != l.servedNew }), 0)
		p := running[due[at]]
		l.publish(ctx, due[at], p)
		l.servedNew, p.last, due = p.last.IsZero(), now, slices.Delete(due, at, at+1)
	}
}

// countNodes keeps the last count if Slurm gives none.
func (l *Live) countNodes(ctx context.Context, now time.Time) {
	l.recountAt = now.Add(retryCountAfter)
	if count, err := l.slurm.CountGPUNodes(ctx); err == nil {
		l.gpuNodes, l.recountAt = max(count, 1), now.Add(recountAfter)
	}
}

func (p *published) due(interval time.Duration) time.Time {
	if p.last.IsZero() {
		return p.seen.Add(min(firstFigures, interval))
	}
	return p.last.Add(min(p.last.Sub(p.seen), interval))
}

func (l *Live) publish(ctx context.Context, j *roster.Job, p *published) {
	live := summary.Live{Run: j.Record(), MIGStart: instanceStart(j)}
	live.Recent = recentUse(p.usage, live.Run.Usage, j.StatusOn(j.Card()).Now)
	p.usage = live.Run.Usage
	fieldIsOurs := l.node.Settings().Accounting.Field == "AdminComment"
	err := l.slurm.EditAdminComment(ctx, j.Job, func(comment string) string {
		// Another program reads this field, and a mark could confuse it.
		if theirs := summary.Foreign(comment); strings.HasPrefix(theirs, "{") || !fieldIsOurs && theirs != "" && !strings.HasPrefix(theirs, "[cotenant-") {
			return comment
		}
		return summary.WithLive(comment, live)
	})
	if j.Stage() != roster.Running || ctx.Err() != nil {
		return
	}
	if err != nil && !l.failed {
		j.Log.WithError(err).Warn("running jobs' figures are not published, so reports on login nodes lack them until the jobs end")
	}
	l.failed = err != nil
}

// recentUse gives the means between two states of a run's usage, and the sizes of its latest sample.
func recentUse(before, after share.Usage, latest *share.Sample) share.Sample {
	recent := share.Sample{
		Time: time.Now(), Seconds: after.Seconds - before.Seconds, GPUBusy: meanBetween(before.GPUBusy, after.GPUBusy),
		GPUUsed: meanBetween(before.GPUUsed, after.GPUUsed), CPUCores: meanBetween(before.CPUCores, after.CPUCores),
	}
	if latest != nil {
		recent.Time, recent.GPUMemory, recent.Watts, recent.RSS = latest.Time, latest.GPUMemory, latest.Watts, latest.RSS
		recent.GPUAllocated = latest.GPUAllocated
	}
	return recent
}

func meanBetween(before, after *share.Stat) *float64 {
	const roundingError = 1e-9
	if before == nil {
		before = &share.Stat{}
	}
	if after == nil || after.Seconds <= before.Seconds {
		return nil
	}
	mean := (after.Mean*after.Seconds - before.Mean*before.Seconds) / (after.Seconds - before.Seconds)
	if mean < roundingError {
		mean = 0
	}
	return &mean
}

func instanceStart(j *roster.Job) *uint64 {
	if layout := j.Card().Layout.Load(); layout != nil {
		for _, instance := range layout.Instances {
			if instance.Owner == roster.Owner(j.JobID) {
				return new(uint64(instance.Start))
			}
		}
	}
	return nil
}
