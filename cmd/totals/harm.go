package totals

import (
	"cotenant/agent/share"
	"cotenant/cmd/fleet"
)

// muchSlower is the part of its length that a run must lose to be counted as much slowed.
const muchSlower = 0.1

// Harm is what sharing cost the runs of which cotenant has a record. Hours are those of jobs, not of GPUs.
type Harm struct {
	Runs int `json:"recorded_runs"`

	// LostHours is the time that runs in shares spent waiting for their turn, or under a cap.
	LostHours      float64 `json:"estimated_hours_lost"`
	SlowedRuns     int     `json:"slowed_runs"`
	MuchSlowedRuns int     `json:"much_slowed_runs"` // that lost a tenth of their length or more

	ShortfallRuns  int     `json:"shortfall_runs"`
	ShortfallHours float64 `json:"shortfall_hours"`

	RefusedMemoryRuns int `json:"refused_memory_runs"`
	OutOfMemoryRuns   int `json:"out_of_memory_runs"` // those that did not get over it, or were stopped for taking more
	RefusedStartRuns  int `json:"refused_start_runs"`
	FaultedRuns       int `json:"neighbour_fault_runs"`
	UnenforcedRuns    int `json:"unenforced_runs"`

	// RestartedRuns had too small a share and were started again, after RestartedHours in all.
	RestartedRuns  int     `json:"restarted_runs"`
	RestartedHours float64 `json:"restarted_hours"`

	// HostRuns had guests on their GPUs, who delayed their kernels and allocations by at most HostHours.
	HostRuns  int     `json:"runs_with_guests"`
	HostHours float64 `json:"estimated_hours_lost_to_guests"`
}

func (h *Harm) add(other *Harm) {
	h.Runs += other.Runs
	h.LostHours += other.LostHours
	h.SlowedRuns += other.SlowedRuns
	h.MuchSlowedRuns += other.MuchSlowedRuns
	h.ShortfallRuns += other.ShortfallRuns
	h.ShortfallHours += other.ShortfallHours
	h.RefusedMemoryRuns += other.RefusedMemoryRuns
	h.OutOfMemoryRuns += other.OutOfMemoryRuns
	h.RefusedStartRuns += other.RefusedStartRuns
	h.FaultedRuns += other.FaultedRuns
	h.UnenforcedRuns += other.UnenforcedRuns
	h.RestartedRuns += other.RestartedRuns
	h.RestartedHours += other.RestartedHours
	h.HostRuns += other.HostRuns
	h.HostHours += other.HostHours
}

// harmTo is nil for a job with no record. On several nodes, a job loses the time that its worst node does.
func harmTo(job *fleet.Job, p period) *Harm {
	if len(job.Runs) == 0 {
		return nil
	}
	h := &Harm{
		Runs: 1, RefusedMemoryRuns: oneIf(onAnyNode(job, (*share.Run).WasRefusedMemory)), OutOfMemoryRuns: oneIf(ranOutOfMemory(job)),
		RefusedStartRuns: oneIf(hasNote(job, share.NoteRefused)), FaultedRuns: oneIf(hasNote(job, share.NoteNeighbourFault)),
		UnenforcedRuns: oneIf(hasNote(job, share.NoteNotEnforced)), RestartedRuns: oneIf(wasRestarted(job)),
	}
	var lost float64
	for i := range job.Runs {
		run := &job.Runs[i]
		if kindOf(job) == aShare {
			lost = max(lost, slowed(run))
		}
		if short := run.Usage.Shortfall; short != nil {
			h.ShortfallRuns, h.ShortfallHours = 1, max(h.ShortfallHours, short.Seconds/hour*p.part)
		}
		if host := run.Usage.Hosting; host != nil {
			h.HostRuns, h.HostHours = 1, max(h.HostHours, (host.LostSeconds+host.MemoryWaitSeconds)/hour*p.part)
		}
	}
	hours := max(p.hours, 0)
	h.LostHours, h.SlowedRuns, h.MuchSlowedRuns = lost*hours, oneIf(lost > 0), oneIf(lost >= muchSlower)
	h.RestartedHours = float64(h.RestartedRuns) * hours
	return h
}

func onAnyNode(job *fleet.Job, holds func(*share.Run) bool) bool {
	for i := range job.Runs {
		if holds(&job.Runs[i]) {
			return true
		}
	}
	return false
}

func hasNote(job *fleet.Job, kind share.NoteKind) bool {
	return onAnyNode(job, func(run *share.Run) bool { return run.HasNote(kind) })
}

// ranOutOfMemory takes Slurm's word that the job completed where its record does not say how it ended.
func ranOutOfMemory(job *fleet.Job) bool {
	return onAnyNode(job, func(run *share.Run) bool {
		return run.RanOutOfMemory() && (run.Outcome != "" || job.State != "COMPLETED" || run.HasNote(share.NoteWatchdog))
	})
}

// wasRestarted also knows the first release's records, in which a forecast and a restart have one kind of note.
func wasRestarted(job *fleet.Job) bool {
	return hasNote(job, share.NoteResized) || job.State == "REQUEUED" && hasNote(job, share.NoteGrowth)
}
