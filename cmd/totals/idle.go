package totals

import "cotenant/agent/share"

// Idle is the time for which runs held GPU memory and ran nothing, and what a policy for idle jobs did. Hours are GPU-hours.
type Idle struct {
	KnownHours float64 `json:"gpu_hours_known"` // for which both use and memory were measured
	Hours      float64 `json:"gpu_hours_idle_with_memory"`
	LongHours  float64 `json:"gpu_hours_long_idle_with_memory"` // the part that came after share.LongIdle without a break

	// Each run is counted once, by the most that was done to it, or would have been in a dry run.
	WarnedRuns      int `json:"warned_runs"`
	CancelledRuns   int `json:"cancelled_runs"`
	WouldWarnRuns   int `json:"dry_run_warned_runs"`
	WouldCancelRuns int `json:"dry_run_cancelled_runs"`
}

// idleOf is for one of a run's GPUs, of which it holds a part. It is nil if nothing is known.
func idleOf(run *share.Run, held float64, p period, firstGPU bool) *Idle {
	var idle *Idle
	if spells := run.Usage.IdleWithMemory; spells != nil && held > 0 {
		scale := held * p.part / hour
		idle = &Idle{KnownHours: spells.KnownSeconds * scale, Hours: spells.Seconds * scale, LongHours: spells.LongSeconds * scale}
	}
	if action := run.Usage.IdleAction; action != "" && firstGPU {
		i := made(&idle)
		i.WarnedRuns, i.CancelledRuns = oneIf(action == share.IdleWarned), oneIf(action == share.IdleCancelled)
		i.WouldWarnRuns, i.WouldCancelRuns = oneIf(action == share.IdleWouldWarn), oneIf(action == share.IdleWouldCancel)
	}
	return idle
}

func (i *Idle) add(other *Idle) {
	i.KnownHours += other.KnownHours
	i.Hours += other.Hours
	i.LongHours += other.LongHours
	i.WarnedRuns += other.WarnedRuns
	i.CancelledRuns += other.CancelledRuns
	i.WouldWarnRuns += other.WouldWarnRuns
	i.WouldCancelRuns += other.WouldCancelRuns
}
