package totals

import (
	"math"

	"cotenant/agent/advice"
	"cotenant/agent/share"
	"cotenant/cmd/fleet"
)

const (
	usualShards = 8
	// largestUseful is the largest share that leaves enough of a GPU for another job.
	largestUseful = 0.75
	// The driver keeps a part of a GPU's memory, and each job's context takes some of its share.
	freePart, contextBytes = 0.98, 512 * share.MiB
)

// Prospect is what sharing would give: it judges the runs that held one whole GPU by what they used of it.
// Hours are GPU-hours.
type Prospect struct {
	Runs  int     `json:"one_gpu_runs"`
	Hours float64 `json:"one_gpu_hours"`
	// JudgedRuns are those of which compute, memory and the GPU's size are known. UnsizedRuns lack only the last.
	JudgedRuns  int     `json:"judged_runs"`
	JudgedHours float64 `json:"judged_hours"`
	UnsizedRuns int     `json:"runs_on_gpus_of_unknown_size"`
	// FittingRuns held FittingHours, and would have fitted in shares of ShareHours.
	FittingRuns  int     `json:"fitting_runs"`
	FittingHours float64 `json:"fitting_hours"`
	ShareHours   float64 `json:"estimated_hours_in_shares"`
}

// add returns the GPU-hours that a share would have freed, or nil if the job cannot be judged.
func (s *Prospect) add(job *fleet.Job, evidence []share.Run, p period, shards int) *float64 {
	if !job.HoldsOneGPU() || p.hours < 0 {
		return nil
	}
	s.Runs, s.Hours = s.Runs+1, s.Hours+p.hours
	if len(evidence) != 1 || len(evidence[0].Allocations) != 1 {
		return nil
	}
	if evidence[0].Allocations[0].GPUMemory == 0 {
		s.UnsizedRuns++
		return nil
	}
	need := needOf(&evidence[0])
	if need == nil {
		return nil
	}
	s.JudgedRuns, s.JudgedHours = s.JudgedRuns+1, s.JudgedHours+p.hours
	part := max(math.Ceil(*need*float64(shards)), 1) / float64(shards)
	if part > largestUseful {
		return new(0.0)
	}
	s.FittingRuns, s.FittingHours, s.ShareHours = s.FittingRuns+1, s.FittingHours+p.hours, s.ShareHours+part*p.hours
	return new((1 - part) * p.hours)
}

// needOf is the part of its GPU that a run needs for both its compute and its memory, or nil if that is unknown.
func needOf(run *share.Run) *float64 {
	if len(run.Allocations) == 0 || run.Allocations[0].GPUMemory == 0 {
		return nil
	}
	need := advice.NeedOf(*run)
	if need.Memory == nil || need.Compute == nil {
		return nil
	}
	overhead := share.Memory{ContextReserve: contextBytes}.Overhead()
	return new(max(*need.Compute, (*need.Memory+float64(overhead))/(freePart*float64(run.Allocations[0].GPUMemory))))
}
