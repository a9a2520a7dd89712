package fleet

import (
	"cmp"
	"slices"

	"cotenant/agent/advice"
	"cotenant/agent/share"
)

// Figures are a job's use in brief. Each is nil if unknown.
type Figures struct {
	Busy         *float64 `json:"gpu_busy"`   // fraction of the time that its kernels ran
	ShareUsed    *float64 `json:"share_used"` // compute used over compute held; above 1 if it borrowed
	Coverage     *float64 `json:"coverage"`   // fraction of the run, over all nodes, for which Busy is known
	MemoryPeak   *float64 `json:"gpu_memory_peak_bytes"`
	MemoryLimit  *float64 `json:"gpu_memory_held_bytes"` // its limit, or the whole of its GPUs
	CPUCores     *float64 `json:"cpu_cores"`
	EnergyJoules *float64 `json:"estimated_energy_joules"`
	// Idle is true only if the GPU was seen to do nothing for most of the run, and never anything else.
	Idle *bool `json:"idle"`
}

// Figures sums up the job's use.
func (j Job) Figures() Figures {
	usage, allocations := j.Usage(), j.Allocations()
	figures := Figures{MemoryPeak: cmp.Or(advice.MemoryPeak(usage), j.otherPeak), MemoryLimit: j.otherHeld, EnergyJoules: usage.EnergyJoules}
	meanShare := 1.0
	if len(allocations) > 0 {
		var shares, memory float64
		for _, allocation := range allocations {
			shares += allocation.Share
			memory += MemoryHeld(allocation)
		}
		meanShare, figures.MemoryLimit = shares/float64(len(allocations)), nonZero(&memory)
	}
	if usage.CPUCores != nil {
		figures.CPUCores = &usage.CPUCores.Mean
	}
	if usage.GPUUsed != nil && meanShare > 0 {
		figures.ShareUsed = new(usage.GPUUsed.Mean / meanShare)
	}
	figures.Coverage = j.CoverageOf(usage.GPUBusy)
	if usage.GPUBusy != nil {
		figures.Busy = &usage.GPUBusy.Mean
		launched := slices.ContainsFunc(j.Runs, func(run share.Run) bool { return orZero(run.Usage.Kernels).Launches > 0 })
		stopped := slices.ContainsFunc(j.Runs, func(run share.Run) bool { return run.RanOutOfMemory() }) // It never came to its work.
		if usage.GPUBusy.Peak > 0 || launched || stopped {
			figures.Idle = new(false)
		} else if j.Complete() && j.Elapsed != nil && advice.Covers(usage.GPUBusy, *j.MeasuredSeconds()) {
			// The slack that Covers gives a short run may be most of it.
			if *figures.Coverage >= 0.5 {
				figures.Idle = new(true)
			}
		}
	}
	return figures
}

// CoverageOf is the fraction of the job, over all its nodes, for which a series of its Usage is known.
func (j Job) CoverageOf(series *share.Stat) *float64 {
	if series == nil {
		return new(0.0)
	}
	length := j.MeasuredSeconds()
	if length == nil {
		return nil
	}
	nodes := 1.0
	if len(j.Runs) > 0 {
		nodes = float64(len(j.Runs)) / float64(len(j.Runs)+len(j.MissingNodes))
	}
	return new(min(series.Seconds/max(*length, 1e-3), 1) * nodes)
}

// MemoryHeld is an allocation's limit, or else its share of the card.
func MemoryHeld(allocation share.Allocation) float64 {
	if allocation.MemoryLimit != nil {
		return float64(*allocation.MemoryLimit)
	}
	return float64(allocation.GPUMemory) * allocation.Share
}
