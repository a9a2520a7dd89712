package replay

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"cotenant/agent/pack/speed"
	"cotenant/agent/share"
)

// MaxJobs is the longest trace that is replayed.
const MaxJobs = 200_000

// WhatIf replays a site's own jobs under time slices, which every GPU has. The co-scheduler starts
// with no history and learns as jobs end.
func WhatIf(site Site, jobs []Job) (Report, error) {
	if len(jobs) == 0 {
		return Report{}, errors.New("there is no job to replay: it takes jobs that ran on GPUs, with Start and End or Elapsed")
	}
	jobs = slices.SortedStableFunc(slices.Values(jobs), func(a, b Job) int { return cmp.Compare(a.Submit, b.Submit) })
	first, sharable := jobs[0].Submit, 0
	for i := range jobs {
		jobs[i].Submit -= first
		if jobs[i].GPUs == 1 && jobs[i].Use != nil && jobs[i].Memory > 0 {
			sharable++
		}
	}
	site.Modes = []share.Mode{share.Timeslice}
	policies := slices.DeleteFunc(slices.Clone(ladder), func(p policy) bool { return p.modes && !p.steering })
	for i := range policies {
		policies[i].switchCost = speed.SwitchCost
	}
	report, err := compare(site, nil, []Trace{{Jobs: jobs}}, policies)
	report.Assumptions = []string{
		fmt.Sprintf("The GPUs are alike, %d in all and %d to a node, each with %s and %d shards. Jobs start in order of submission, with no priorities or backfill, so compare the rows with each other and not with real waits.",
			site.Nodes*site.GPUsPerNode, site.GPUsPerNode, share.FormatSize(site.Memory), site.Shards),
		fmt.Sprintf("%d of %d jobs can share: they have one GPU, and their busy share and memory are known or assumed. The others keep whole GPUs, on any nodes.",
			sharable, len(jobs)),
		fmt.Sprintf("Each recorded run time is taken as the job's time alone. Jobs take turns, every gap goes to a neighbour, and switching costs %.0f%%.", 100*speed.SwitchCost),
		"Stock users ask for exactly the memory that they need. cotenant gives a whole GPU until it has a history; a guess that is too small fails at once and is corrected.",
		"Steering takes no time. CPUs and host memory never run short. Energy is unknown.",
	}
	return report, err
}
