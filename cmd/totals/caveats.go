package totals

import (
	"fmt"
	"strings"

	"cotenant/cmd/text"
)

// wellCovered is the part of the hours held that must be measured for the rest to need no mention.
const wellCovered = 0.95

// Caveats say what the totals leave out, and how to get it.
func (s Summary) Caveats() []string {
	var caveats []string
	say := func(condition bool, format string, args ...any) {
		if condition {
			caveats = append(caveats, fmt.Sprintf(format, args...))
		}
	}
	count := func(count int, noun, rest string) { say(count > 0, "%s %s", text.Count(count, noun), rest) }
	t := s.Total
	say(s.ThisHostOnly, "Slurm's accounting was not available, so only the jobs of this host are counted.")
	say(s.OwnJobsOnly, "These are your own jobs only. Slurm may be hiding other users' jobs from you (PrivateData); root and its operators see them all.")
	if coverage := t.Coverage(); coverage != nil && *coverage < wellCovered {
		say(true, "Use was measured for %s of the GPU-hours held. The rest is unknown: it counts as neither used nor wasted.%s", text.Percent(*coverage), s.whereToFindUse())
	}
	if s.PeakHours > 0 {
		say(true, "For %s of the hours measured, use is Slurm's own figure, which is the busiest moment of each step. Those jobs may have used far less, "+
			"and more of them may fit in a share. cotenant's agent can measure the mean and change nothing (observe_only).", text.Percent(s.PeakHours/t.Measured))
	}
	say(value(t.OfInstalled()) > 1.005, "Jobs held more than is installed: the cluster had more GPUs then, or fewer shards to a GPU. --gpus gives the number of GPUs.")
	if b := s.Before; b != nil {
		say(b.FirstEnd.Sub(b.Start).Hours() > b.hours()/4,
			"No job ended between %s and %s. If the records begin only there, the period before looks quieter than it was.", minute(b.Start), minute(b.FirstEnd))
	}
	if p := s.Prospect; p.JudgedRuns > 0 {
		say(p.JudgedHours < wellCovered*p.Hours, "What sharing could free counts only the %s of the hours on one whole GPU for which both use and memory are known.",
			text.Percent(p.JudgedHours/p.Hours))
		say(p.FittingRuns > 0 && s.Sharing.Runs == 0,
			"Sharing frees that much only if the jobs that fit in shares fill GPUs together. To see what it would do to waits, run cotenant simulate replay --from SACCT_DUMP.")
	}
	count(s.untimedRuns, "job", "had no known length, and added no hours. A dump needs the column Elapsed for jobs that still ran.")
	count(t.UnsizedJobs-s.untimedRuns, "job", "had a share of unknown size, and added no hours (--shards-per-gpu gives the size).")
	count(s.Prospect.UnsizedRuns, "run", "had a GPU of unknown size, and could not be judged for a share (--gpu-memory gives the size).")
	count(s.Sharing.UnplacedRuns, "share job", "had no record of which GPU was used, and added nothing to the saving.")
	count(s.Sharing.UntimedRuns, "run", "in a share had no measure of the time lost to neighbours, as under observe_only or with no kernel run. The saving may be too high, and the harm too low.")
	count(s.IncompleteJobs, "job", "lacked the record of one or more nodes.")
	count(s.UnreadableRows, "row", "could not be read.")
	say(len(s.UnpricedTypes) > 0, "The cost leaves out GPUs of type %s: a --price with no type covers them.", strings.Join(s.UnpricedTypes, ", "))
	say(len(s.UnusedPrices) > 0, "No job had a GPU of type %s, for which there is a price: the table by GPU type has the names.", text.Clean(strings.Join(s.UnusedPrices, ", ")))
	return caveats
}

// whereToFindUse is for a site that has no record of cotenant's yet.
func (s Summary) whereToFindUse() string {
	if s.Total.Harm != nil || s.Total.Used != nil {
		return ""
	}
	return " If Slurm measures GPU use here (gres/gpuutil), --steps reads that, as does a dump with steps and TRESUsageInTot. " +
		"Otherwise cotenant's agent can measure it and change nothing (observe_only)."
}
