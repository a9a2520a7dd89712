package replay

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"golang.org/x/sync/errgroup"

	"cotenant/agent/share"
)

// MaxJobs is the longest trace that is replayed.
const MaxJobs = 200_000

// asSoon is how much longer jobs may take on fewer GPUs, and still count as completing as soon.
const asSoon = 1.02

// mostGrowth is how many times larger a cluster may be made, in the search for the GPUs needed.
const mostGrowth = 2

// Pool is the jobs that compete for the same GPUs: those of one partition and type.
type Pool struct {
	Name     string
	Site     Site
	Jobs     []Job
	RealWait *float64 // the mean, in seconds, if it was recorded
}

// PoolReport is one pool's figures.
type PoolReport struct {
	Name     string   `json:"name"`
	GPUs     int      `json:"gpus"`
	Jobs     int      `json:"jobs"`
	CanShare int      `json:"jobs_that_can_share"`
	RealWait *float64 `json:"real_mean_wait_seconds"`
	// Wait is simulated with the requests that the jobs really made, and so compares with RealWait.
	Wait    float64  `json:"simulated_mean_wait_seconds"`
	Results []Result `json:"policies"`
}

// WhatIf is WhatIfPools for a site of one pool.
func WhatIf(site Site, jobs []Job) (Report, error) { return WhatIfPools(Pool{Site: site, Jobs: jobs}) }

// WhatIfPools replays a site's own jobs under time slices, which every GPU has. The co-scheduler starts
// with no history and learns as jobs end. The first policy has the requests that the jobs really made.
func WhatIfPools(pools ...Pool) (Report, error) {
	if len(pools) == 0 || slices.ContainsFunc(pools, func(p Pool) bool { return len(p.Jobs) == 0 }) {
		return Report{}, errors.New("there is no job to replay: it takes jobs that ran on GPUs, with Start and End or Elapsed")
	}
	policies := []policy{
		wholeGPUs, stock(FirstFit, asksExactly).with(packed), stock(Spread, asksExactly),
		ours(CotenantExact, asksExactly), ours(Cotenant, asksAuto), ours(OneGPUAuto, asksAsGiven).with(sizesAll),
	}
	if slices.ContainsFunc(pools, func(p Pool) bool { return slices.ContainsFunc(p.Jobs, func(j Job) bool { return j.Share > 0 }) }) {
		policies = slices.Insert(policies, 0, stock(AsItRan, asksAsGiven))
	}
	report, totals := Report{Basis: "simulated", Traces: 1}, make([]outcome, len(policies))
	var canShare int
	for _, pool := range pools {
		part, outcomes, err := pool.replay(policies)
		if err != nil {
			return Report{}, err
		}
		for p := range policies {
			totals[p].add(outcomes[p][0])
		}
		report.GPUs, report.Jobs, canShare = report.GPUs+part.GPUs, report.Jobs+part.Jobs, canShare+part.CanShare
		report.Pools = append(report.Pools, part)
	}
	for p, policy := range policies {
		result := summarize(policy, totals[p])
		result.GPUsNeeded = neededInAll(report.Pools, p)
		report.Results = append(report.Results, result)
	}
	report.Assumptions = []string{
		fmt.Sprintf("%s of %s jobs can share: they have one GPU, and their busy share and memory are known or assumed. The others keep what they asked for, on any nodes.",
			share.FormatNumber(float64(canShare)), share.FormatNumber(float64(report.Jobs))),
		fmt.Sprintf("The GPUs needed are the fewest whole nodes on which the mean completion time is at most %.0f%% above that of the first row. A dash says that twice the GPUs would not do.", 100*(asSoon-1)),
		"Each recorded run time is taken as the job's time alone. cotenant starts with no history, and learns as jobs end.",
		slurmAssumption, turnsAssumption, restartAssumption,
	}
	return report, nil
}

func (p Pool) replay(policies []policy) (PoolReport, [][]outcome, error) {
	jobs := slices.SortedStableFunc(slices.Values(p.Jobs), func(a, b Job) int { return cmp.Compare(a.Submit, b.Submit) })
	report, first := PoolReport{Name: p.Name, GPUs: p.Site.GPUs(), Jobs: len(jobs), RealWait: p.RealWait}, jobs[0].Submit
	for i := range jobs {
		if jobs[i].Submit -= first; jobs[i].CanShare() {
			report.CanShare++
		}
	}
	outcomes, err := playAll(p.Site, nil, []Trace{{Jobs: jobs}}, policies)
	if err != nil {
		return report, nil, err
	}
	for i, policy := range policies {
		report.Results = append(report.Results, summarize(policy, outcomes[i]...))
	}
	report.Wait = report.Results[0].Wait
	goal := asSoon * report.Results[0].Completion
	var group errgroup.Group
	group.SetLimit(atOnce())
	for i, policy := range policies {
		group.Go(func() error {
			// What was learnt of the jobs hardly depends on the cluster's size.
			found, err := resize(p.Site, nil, []Trace{{Jobs: jobs, known: outcomes[i][0].known}}, policy, report.Results[i].Completion, goal, mostGrowth)
			if found.nodes > 0 {
				report.Results[i].GPUsNeeded = new(found.nodes * p.Site.GPUsPerNode)
			}
			return err
		})
	}
	return report, outcomes, group.Wait()
}

func neededInAll(pools []PoolReport, policy int) *int {
	var gpus int
	for _, pool := range pools {
		needed := pool.Results[policy].GPUsNeeded
		if needed == nil {
			return nil
		}
		gpus += *needed
	}
	return &gpus
}

func (o *outcome) add(other outcome) {
	o.completions, o.waits = append(o.completions, other.completions...), append(o.waits, other.waits...)
	o.slowdowns = append(o.slowdowns, other.slowdowns...)
	o.joules, o.gpuSeconds = o.joules+other.joules, o.gpuSeconds+other.gpuSeconds
	o.shared, o.refused = o.shared+other.shared, o.refused+other.refused
	o.shrunk.add(other.shrunk)
}
