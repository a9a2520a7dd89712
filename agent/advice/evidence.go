package advice

import (
	"slices"

	"cotenant/agent/share"
)

// A series is trusted if it covers most of the run. The slack is the first and last sample of a short one.
const (
	minCoverage  = 0.8
	slackSeconds = 2
)

// evidence is what the most demanding node showed. A value is nil unless it is trusted on every node.
type evidence struct {
	held    share.Allocation
	gpus    int // on one node
	request share.Request
	sizing  share.Sizing
	seconds float64

	busy, used, memory, cores, peakCores *float64

	hostMemory     float64 // peak bytes, or 0
	waited         float64 // fraction of the run
	refused        float64 // bytes that a refused allocation would have needed
	outOfMemory    bool
	survived       bool    // it was refused memory, and carried on
	finished       bool    // its length is that of all its work
	exposed        float64 // see exposure
	neighbourFault bool
	starvedNeed    *share.CPUNeed
}

// Covers tells whether a series is known for enough of a run of this length to judge the run by it.
func Covers(series *share.Stat, seconds float64) bool {
	return series != nil && series.Seconds > 0 && series.Seconds >= minCoverage*seconds-slackSeconds
}

// length needs no clock: a run that has not ended is as long as its samples reach.
func length(run share.Run) float64 {
	if run.End != nil {
		return run.End.Sub(run.Start).Seconds()
	}
	timeline := run.Usage.Timeline
	return max(run.Usage.Seconds, float64(len(timeline.Points)-1)*timeline.StepSeconds)
}

// MemoryPeak is the most that counted towards a run's memory limit, or nil if that is unknown.
// The interposer sees every allocation; samples can miss a short peak, and include CUDA's contexts.
func MemoryPeak(usage share.Usage) *float64 {
	if usage.Kernels != nil && usage.Kernels.MemoryPeak > 0 {
		return new(float64(usage.Kernels.MemoryPeak))
	}
	// Kernels need a context, and that takes memory: the driver charged it to another process.
	unseen := usage.Kernels == nil && usage.GPUBusy != nil && usage.GPUBusy.Peak > 0
	if usage.GPUMemory == nil || usage.GPUMemory.Peak == 0 && unseen {
		return nil
	}
	return &usage.GPUMemory.Peak
}

// TrustedPeak is MemoryPeak, or nil if too little of the run was seen to judge it by.
func TrustedPeak(run share.Run) *float64 {
	endedUnsampled := run.Usage.GPUMemory == nil // The interposer has still seen every allocation.
	if endedUnsampled || Covers(run.Usage.GPUMemory, length(run)) {
		return MemoryPeak(run.Usage)
	}
	return nil
}

func gather(runs []share.Run) evidence {
	e := observe(runs[0])
	for _, run := range runs[1:] {
		other := observe(run)
		e.busy, e.used, e.memory = larger(e.busy, other.busy), larger(e.used, other.used), larger(e.memory, other.memory)
		e.cores, e.peakCores = larger(e.cores, other.cores), larger(e.peakCores, other.peakCores)
		e.waited, e.refused, e.hostMemory = max(e.waited, other.waited), max(e.refused, other.refused), max(e.hostMemory, other.hostMemory)
		if other.starvedNeed != nil && (e.starvedNeed == nil || other.starvedNeed.CPUs() > e.starvedNeed.CPUs()) {
			e.starvedNeed = other.starvedNeed
		}
		e.outOfMemory, e.exposed = e.outOfMemory || other.outOfMemory, max(e.exposed, other.exposed)
		e.neighbourFault = e.neighbourFault || other.neighbourFault
	}
	return e
}

func observe(run share.Run) evidence {
	usage := run.Usage
	e := evidence{
		held: run.Allocations[0], gpus: len(run.Allocations), request: run.Request, seconds: length(run),
		outOfMemory: run.RanOutOfMemory(), memory: TrustedPeak(run),
		survived: run.WasRefusedMemory() && !run.RanOutOfMemory(), sizing: run.Sizing,
		finished:       run.Outcome != share.Failed && !run.RanOutOfMemory() && (run.End != nil || run.Outcome == share.Completed),
		neighbourFault: run.HasNote(share.NoteNeighbourFault),
		starvedNeed:    needIfStarved(usage),
	}
	if Covers(usage.GPUBusy, e.seconds) {
		e.busy = &usage.GPUBusy.Mean
	}
	if Covers(usage.GPUUsed, e.seconds) {
		e.used = &usage.GPUUsed.Mean
	}
	if Covers(usage.CPUCores, e.seconds) {
		e.cores, e.peakCores = &usage.CPUCores.Mean, &usage.CPUCores.Peak
	}
	if run.HasNote(share.NoteWatchdog) && usage.GPUMemory != nil { // it went round the interposer's count
		e.refused = usage.GPUMemory.Peak
	}
	if usage.RSS != nil {
		e.hostMemory = usage.RSS.Peak
	}
	if kernels := usage.Kernels; kernels != nil {
		e.refused = max(e.refused, float64(kernels.LargestRefused))
		e.waited = min(kernels.KnownWait()/max(e.seconds, 1), 1)
	}
	e.exposed = exposure(usage, e.seconds)
	return e
}

func larger(a, b *float64) *float64 {
	if a == nil || b == nil {
		return nil
	}
	return new(max(*a, *b))
}

// obstacle says why the runs are no basis for advice, or returns "".
func obstacle(runs []share.Run) string {
	switch {
	case len(runs) == 0 || slices.ContainsFunc(runs, func(run share.Run) bool { return len(run.Allocations) == 0 }):
		return "cotenant has no record of this job's use."
	case len(runs[0].Nodes) > len(runs):
		return "Advice needs the records of all the job's nodes."
	case slices.ContainsFunc(runs, func(run share.Run) bool { return run.HasNote(share.NoteRefused) }):
		return "The job was not allowed to start."
	default:
		return ""
	}
}
