package fleet

import (
	"cmp"

	"cotenant/agent/share"
)

// Usage is that of all recorded nodes: fractions of a GPU are means over GPUs, and amounts are sums.
// A series that one node lacks is unknown.
func (j Job) Usage() share.Usage {
	if len(j.Runs) == 0 {
		if j.SacctBusy == nil {
			return share.Usage{}
		}
		busy := &share.Stat{Mean: *j.SacctBusy, Peak: *j.SacctBusy, Seconds: orZero(j.Elapsed)}
		return share.Usage{Seconds: busy.Seconds, BusySource: cmp.Or(j.otherSource, "sacct"), GPUBusy: busy, GPUUsed: busy}
	}
	all, gpus := j.Runs[0].Usage, len(j.Runs[0].Allocations)
	for i, run := range j.Runs[1:] {
		next := run.Usage
		gpus += len(run.Allocations)
		weight := float64(len(run.Allocations)) / float64(max(gpus, 1))
		all = share.Usage{
			Seconds: min(all.Seconds, next.Seconds), BusySource: all.BusySource, IdleSeconds: min(all.IdleSeconds, next.IdleSeconds),
			GPUBusy: blend(all.GPUBusy, next.GPUBusy, 1-weight, weight), GPUUsed: blend(all.GPUUsed, next.GPUUsed, 1-weight, weight),
			GPUMemory: blend(all.GPUMemory, next.GPUMemory, 1, 1), CPUCores: blend(all.CPUCores, next.CPUCores, 1, 1),
			RSS: blend(all.RSS, next.RSS, 1, 1), EnergyJoules: sum(all.EnergyJoules, next.EnergyJoules),
			Kernels: addKernels(all.Kernels, next.Kernels, float64(i+1)), Timeline: addTimelines(all.Timeline, next.Timeline, weight),
			CPUNeed: all.CPUNeed.Larger(next.CPUNeed), Shortfall: all.Shortfall.Longer(next.Shortfall),
			Neighbours: all.Neighbours.Longer(next.Neighbours),
			Hosting:    all.Hosting.Merge(next.Hosting),
			IdleAction: cmp.Or(all.IdleAction, next.IdleAction),
		}
	}
	return all
}

func sum(a, b *float64) *float64 {
	if a == nil || b == nil {
		return nil
	}
	return new(*a + *b)
}

func blend(a, b *share.Stat, weightA, weightB float64) *share.Stat {
	if a == nil || b == nil {
		return nil
	}
	return &share.Stat{Mean: a.Mean*weightA + b.Mean*weightB, Peak: a.Peak*weightA + b.Peak*weightB, Seconds: min(a.Seconds, b.Seconds)}
}

// addKernels keeps times as means over nodes, so that they compare with the job's length.
func addKernels(a, b *share.Kernels, nodesInA float64) *share.Kernels {
	if a == nil || b == nil {
		return nil
	}
	both := share.Kernels{
		Launches: a.Launches + b.Launches, LaunchRate: a.LaunchRate + b.LaunchRate,
		BusySeconds:   (a.BusySeconds*nodesInA + b.BusySeconds) / (nodesInA + 1),
		WaitedSeconds: meanWait(a.WaitedSeconds, b.WaitedSeconds, nodesInA),
		MemoryPeak:    a.MemoryPeak + b.MemoryPeak, Refusals: a.Refusals + b.Refusals, LargestRefused: max(a.LargestRefused, b.LargestRefused),
	}
	for i := range both.Bursts {
		both.Bursts[i], both.Gaps[i] = a.Bursts[i]+b.Bursts[i], a.Gaps[i]+b.Gaps[i]
	}
	return &both
}

func meanWait(a, b *float64, nodesInA float64) *float64 {
	if a == nil || b == nil {
		return nil
	}
	return new((*a*nodesInA + *b) / (nodesInA + 1))
}

// addTimelines works at the coarser of the two steps.
func addTimelines(a, b share.Timeline, weightB float64) share.Timeline {
	step := max(a.StepSeconds, b.StepSeconds)
	if a.StepSeconds <= 0 || b.StepSeconds <= 0 {
		return share.Timeline{}
	}
	first, second := resample(a, step), resample(b, step)
	both := share.Timeline{StepSeconds: step}
	for i := range min(len(first), len(second)) {
		both.Points = append(both.Points, share.Point{
			GPUBusy:   blend(first[i].GPUBusy, second[i].GPUBusy, 1-weightB, weightB),
			GPUMemory: blend(first[i].GPUMemory, second[i].GPUMemory, 1, 1),
		})
	}
	return both
}

func resample(timeline share.Timeline, step float64) []share.Point {
	var points []share.Point
	for i, point := range timeline.Points {
		if int(float64(i)*timeline.StepSeconds/step) >= len(points) {
			points = append(points, share.Point{})
		}
		into := &points[len(points)-1]
		into.GPUBusy, into.GPUMemory = into.GPUBusy.Merge(point.GPUBusy), into.GPUMemory.Merge(point.GPUMemory)
	}
	return points
}
