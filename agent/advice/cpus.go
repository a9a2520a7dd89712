package advice

import (
	"fmt"
	"math"

	"cotenant/agent/share"
)

// DescribeCPUNeed says whether the GPU waited for the job's CPUs.
func DescribeCPUNeed(need share.CPUNeed) string {
	own := need.OwnCores * max(need.Threads, 1)
	var text string
	switch {
	case need.AtLeast:
		text = fmt.Sprintf("its GPU waited for its CPUs: it had %d, and needs about %d or more (estimate)", own, need.CPUs())
	case need.Starved:
		text = fmt.Sprintf("its GPU would have waited for its CPUs without a loan: it had %d, and needs %d", own, need.CPUs())
	default:
		text = fmt.Sprintf("no sign that more CPUs would help: it needs %d of its %d", need.CPUs(), own)
	}
	if need.BorrowedCores != nil {
		text += fmt.Sprintf("; it borrowed %.1f cores on average", *need.BorrowedCores)
	}
	return text
}

// needIfStarved is the run's need if its own cores were too few, and nil otherwise.
func needIfStarved(usage share.Usage) *share.CPUNeed {
	if usage.CPUNeed != nil && usage.CPUNeed.Starved {
		return usage.CPUNeed
	}
	return nil
}

// fedSpeedup is how much more work the GPU may get once the job has the cores that it needs.
func fedSpeedup(need *share.CPUNeed) float64 {
	if need == nil {
		return 1
	}
	had := float64(max(need.OwnCores, 1))
	if need.BorrowedCores != nil {
		had += *need.BorrowedCores
	}
	return max(float64(need.Cores)/had, 1)
}

func (p *plan) feedGPU() {
	p.Changed = true
	p.ask("--cpus-per-task=%d", p.starvedNeed.CPUs())
	p.because("Its threads queued for its %d CPUs, and its GPU needs more to be fed (divide the count if a node runs several tasks).", p.held.CPUs)
}

// sizeCPUs names CPUs only where those that come with the next share would be wrong.
func (p *plan) sizeCPUs(scale float64) {
	have := p.held.CPUs
	if have == 0 {
		return
	}
	if p.starvedNeed != nil {
		p.feedGPU()
		return
	}
	given := max(int(float64(have)*scale), 1)
	if p.cores == nil {
		if given < have {
			p.ask("--cpus-per-task=%d", have)
			p.because("Its CPU use is unknown, so it keeps its %d CPUs (divide them if a node runs several tasks).", have)
		}
		return
	}
	need := min(max(int(math.Ceil(*p.cores*demandMargin)), int(math.Round(*p.peakCores)), 1), have)
	verdict := ""
	if *p.cores >= saturated*float64(have) && p.busy != nil && *p.busy > 0 && *p.busy < starved && p.waited < 1-saturated {
		need, verdict = 2*have, ", which may have kept the GPU waiting"
	}
	wasteful := given == have && need <= have/2 && have-need > 1 // one spare CPU is not worth an option
	if need <= given && !wasteful {
		return
	}
	p.Changed = p.Changed || need != have
	p.ask("--cpus-per-task=%d", need)
	p.because("It used %.1f of %d CPUs%s (divide the count if a node runs several tasks).", *p.cores, have, verdict)
}
