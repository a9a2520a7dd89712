package fleet

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"time"

	"cotenant/agent/share"
)

const (
	// relatedTimeout keeps a slow slurmdbd from holding up a report that can do without these.
	relatedTimeout = 5 * time.Second
	earlierDays    = 30
	earlierRuns    = 10
	// outlastDays is how long after a job an agent looks for its neighbours to end. sacct has no such bound.
	outlastDays = 30
)

// Related are the jobs that explain one job's speed. A list is nil if it could not be had.
type Related struct {
	// Neighbours shared a GPU with it. They are found through Slurm's own commands, so PrivateData holds.
	Neighbours []Job
	// Earlier are its owner's last jobs of the same name that ran to their end, oldest first.
	Earlier []Job
}

// Related looks for both side by side. A dump can be read only once, so it gives neither.
func (s *Source) Related(ctx context.Context, job Job) (related Related) {
	if s.Dump != nil || job.Start == nil {
		return related
	}
	ctx, cancel := context.WithTimeout(ctx, relatedTimeout)
	defer cancel()
	var searches sync.WaitGroup
	searches.Go(func() { related.Neighbours = s.neighboursOf(ctx, job) })
	searches.Go(func() { related.Earlier = s.earlierThan(ctx, job) })
	searches.Wait()
	return related
}

// collect says nothing of what goes wrong, since the search for the job itself has said that.
func (s *Source) collect(ctx context.Context, filter Filter, wanted func(Job) bool) []Job {
	quiet := Source{Site: s.Site, CommentField: s.CommentField, ShardsPerGPU: s.ShardsPerGPU, Now: s.Now}
	jobs := []Job{}
	err := quiet.Each(ctx, filter, func(job Job) {
		if wanted(job) {
			jobs = append(jobs, job)
		}
	})
	if err != nil {
		return nil
	}
	slices.SortFunc(jobs, func(a, b Job) int { return cmp.Or(a.Start.Compare(*b.Start), Compare(a, b)) })
	return jobs
}

func (s *Source) neighboursOf(ctx context.Context, job Job) []Job {
	if seen := job.Usage().Neighbours; job.GRES == "gpu" || seen != nil && seen.Seconds == 0 {
		return []Job{}
	}
	if len(job.Runs) == 0 {
		return nil
	}
	filter := Filter{Since: *job.Start, Until: *cmp.Or(job.End, &s.Now), Running: true}
	filter.EndedBefore = filter.Until.AddDate(0, 0, outlastDays)
	for _, run := range job.Runs {
		filter.Nodes = append(filter.Nodes, run.Node)
	}
	held := job.Allocations()
	return s.collect(ctx, filter, func(other Job) bool {
		overlaps := other.Start != nil && other.DisplayID != job.DisplayID && (other.End == nil || other.End.After(*job.Start))
		return overlaps && slices.ContainsFunc(other.Allocations(), func(theirs share.Allocation) bool {
			return theirs.GPUUUID != "" && theirs.Mode != share.Guest &&
				slices.ContainsFunc(held, func(ours share.Allocation) bool { return ours.GPUUUID == theirs.GPUUUID })
		})
	})
}

func (s *Source) earlierThan(ctx context.Context, job Job) []Job {
	// Slurm gives these names to jobs that have none, whatever they run.
	if job.User == "" || slices.Contains([]string{"", "wrap", "sbatch", "interactive", "bash", "sh"}, string(job.Name)) {
		return nil
	}
	filter := Filter{Users: []string{string(job.User)}, Name: string(job.Name), Since: job.Start.AddDate(0, 0, -earlierDays), Until: job.Start.Add(time.Second)}
	filter.EndedBefore = filter.Until
	jobs := s.collect(ctx, filter, func(other Job) bool {
		return other.DisplayID != job.DisplayID && (other.State == "COMPLETED" || other.State == Ended) &&
			other.Start != nil && other.Elapsed != nil && other.End != nil && other.End.Before(filter.Until)
	})
	return jobs[max(len(jobs)-earlierRuns, 0):]
}
