package totals

import (
	"cotenant/agent/advice"
	"cotenant/agent/share"
	"cotenant/cmd/fleet"
)

// Policies is what the site's policies did to jobs that asked for one GPU, or would have done in a dry run.
type Policies struct {
	// ShrunkRuns got a part of a GPU, and so held ShrunkHours fewer GPU-hours than a whole one for as long.
	ShrunkRuns  int     `json:"shrunk_runs"`
	ShrunkHours float64 `json:"gpu_hours_not_held"`
	// RestartedRuns are those of them that had to run again.
	RestartedRuns int `json:"restarted_runs"`
	// ExtendedRuns, of any size, got ExtendedHours added to their time limits.
	ExtendedRuns  int     `json:"extended_runs"`
	ExtendedHours float64 `json:"extended_hours"`

	// The same of a dry run. TrialTooSmall runs then used more memory than the share would have had.
	TrialRuns     int     `json:"dry_run_shrunk_runs"`
	TrialHours    float64 `json:"dry_run_gpu_hours_not_held"`
	TrialTooSmall int     `json:"dry_run_too_small_runs"`
}

func (s *Policies) add(job *fleet.Job, p period) {
	if len(job.Runs) == 0 || len(job.Runs[0].Allocations) == 0 {
		return
	}
	run := &job.Runs[0]
	sizing, hours := run.Sizing, max(p.hours, 0)*float64(len(job.Runs))
	if held := run.Allocations[0].Share; sizing.By.IsImposed() && held < 1 {
		s.ShrunkRuns, s.ShrunkHours = s.ShrunkRuns+1, s.ShrunkHours+(1-held)*hours
		s.RestartedRuns += oneIf(wasRestarted(job))
	}
	if sizing.AddedSeconds > 0 {
		s.ExtendedRuns, s.ExtendedHours = s.ExtendedRuns+1, s.ExtendedHours+sizing.AddedSeconds/hour
	}
	if sizing.By == share.ByTrial && sizing.TrialShare > 0 {
		s.TrialRuns, s.TrialHours = s.TrialRuns+1, s.TrialHours+(1-sizing.TrialShare)*hours
		s.TrialTooSmall += oneIf(value(advice.MemoryPeak(run.Usage)) > float64(sizing.TrialMemory))
	}
}
