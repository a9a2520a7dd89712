package replay

import (
	"time"

	"cotenant/agent/share"
)

// record gives the book what the agent would have recorded of a run. It has no bandwidth. Under time
// slices the meter knows how long the job waited; in other modes its bursts stretch and its gaps do not.
func (s *scheduler) record(r *running, end float64) {
	if !r.CanShare() {
		return
	}
	at := func(seconds float64) time.Time { return time.UnixMilli(int64(seconds * 1000)) }
	held := share.Allocation{Mode: r.request.Mode, Share: float64(r.request.Shards) / float64(s.site.Shards), GPUMemory: s.site.Memory}
	if held.Share < 1 {
		held.MemoryLimit = new(s.memory().Limit(r.request.Shards, s.site.Shards))
	}
	run := share.Run{End: new(at(end)), Allocations: []share.Allocation{held}, Outcome: share.Completed}
	run.JobID, run.Restart, run.Start = uint32(r.id), r.restarts, at(r.start)
	run.UID, run.Name, run.Work = r.Identity.UID, r.Identity.Name, r.Identity.Work
	if r.Identity.Array != "" {
		run.DisplayID = r.Identity.Array + "_0"
	}

	seconds, peak := end-r.start, min(r.Memory, s.room(r))
	busy, lost := r.Use.Busy*r.activeSeconds(r.done), max(seconds-r.done, 0)
	kernels := &share.Kernels{MemoryPeak: allocated(peak)}
	if held.Mode == share.Timeslice {
		kernels.WaitedSeconds = &lost
	} else {
		busy += lost
	}
	if r.refused > 0 {
		run.Outcome, kernels.Refusals, kernels.LargestRefused = share.Failed, 1, allocated(r.refused)
	}
	steady := func(value float64) *share.Stat { return &share.Stat{Mean: value, Peak: value, Seconds: seconds} }
	run.Usage = share.Usage{Seconds: seconds, GPUBusy: steady(busy / seconds), GPUMemory: steady(float64(peak)), Kernels: kernels}
	run.Usage.GPUUsed = run.Usage.GPUBusy
	if r.Use.Power != nil {
		run.Usage.EnergyJoules = new(*r.Use.Power * s.site.PowerLimit * seconds)
	}
	s.book.Add(run)
}
