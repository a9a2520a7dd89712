package advice

import (
	"fmt"
	"math"

	"cotenant/agent/share"
)

const (
	timeMargin = 1.25 // for switching between jobs, and for a run that is longer than the last
	// turnSeconds is the longest that a burst is taken to wait for each share as large as its own.
	turnSeconds = 0.05
)

// exposure is how many seconds of a run neighbours could stretch: its time on the GPU, and a turn for each
// burst. A long spell without the GPU, as for loading data, takes no longer beside them.
func exposure(usage share.Usage, seconds float64) float64 {
	if usage.Kernels == nil {
		if Covers(usage.GPUBusy, seconds) && usage.GPUBusy.Peak == 0 {
			return 0
		}
		return seconds
	}
	var bursts uint64
	for _, count := range usage.Kernels.Bursts {
		bursts += count
	}
	if bursts == 0 { // A brief record lacks them, and no burst has fewer than one launch.
		bursts = usage.Kernels.Launches
	}
	return usage.Kernels.BusySeconds + turnSeconds*float64(bursts)
}

// secondsAt is how long the run would take if it never got more than a part of the GPU.
func (e evidence) secondsAt(part float64) float64 {
	if e.request.Limit > 0 {
		part = min(part, e.request.Limit)
	}
	alone, had := e.seconds*(1-e.waited), 1.0
	if e.held.Cap == share.Fixed && e.held.Mode != share.Timeslice && e.held.ComputeLimit > 0 { // Its kernels were already stretched this much.
		had = e.held.ComputeLimit
	}
	return alone + min(e.exposed, alone)*max(had/part-1, 0)
}

// sizeTime gives the time limit that is enough beside the busiest neighbours.
func (p *plan) sizeTime(part float64) {
	if p.whole {
		return
	}
	if p.sizing.By == share.ByAuto { // On a busy cluster it gets only what its memory needs.
		part = p.memoryPart
	}
	safe, at := p.secondsAt(part)*timeMargin, share.FormatPercent(part)
	switch asked := p.sizing.AskedSeconds; {
	case p.running:
		p.because("It is still running, so its length is unknown. At %s of the GPU, give --time %.1f times what it takes alone.", at, timeMargin/part)
	case p.finished:
		p.ask("--time=%s", clock(safe))
		if slowest := p.secondsAt(part); slowest > p.seconds {
			p.because("With only %s of the GPU, beside busy neighbours, it may take %s: --time allows for that.", at, share.FormatSpan(slowest))
		}
		p.Changed = p.Changed || asked > 0 && asked < safe/timeMargin && !p.sizing.By.IsImposed()
	case asked > 0:
		p.ask("--time=%s", clock(max(safe, asked*max(p.held.Share/part, 1))))
		p.because("It did not run to its end, so its length is unknown. At %s of the GPU, allow %.1f times what it takes alone.", at, timeMargin/part)
	default:
		p.because("It did not run to its end, so its length is unknown. At %s of the GPU, give --time %.1f times what it takes alone.", at, timeMargin/part)
	}
}

// clock is a time limit as sbatch takes it, rounded up to minutes.
func clock(seconds float64) string {
	minutes := max(int(math.Ceil(seconds/60)), 1)
	if days := minutes / (24 * 60); days > 0 {
		return fmt.Sprintf("%d-%02d:%02d:00", days, minutes/60%24, minutes%60)
	}
	return fmt.Sprintf("%d:%02d:00", minutes/60, minutes%60)
}
