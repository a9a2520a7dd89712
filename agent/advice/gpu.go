package advice

import (
	"fmt"
	"math"
	"sort"
	"strconv"

	"cotenant/agent/share"
)

const (
	// contextBytes is the least that a share loses to the driver's own memory.
	contextBytes = float64(512 * share.MiB)

	// A whole GPU has no shards to count in, so it is sized in twentieths and eighths, which are both whole
	// numbers of these steps. It is kept if it needs more than seven eighths.
	wholeSteps, twentieth, eighth = 40, 2, 5
)

// isSizedByUs tells whether the next run's share, CPUs and memory will be chosen from this one.
func (p *plan) isSizedByUs() bool {
	return p.sizing.By == share.ByAuto || p.sizing.By == share.ByHistory
}

// sizeGPU asks in the form that the user typed, and returns the part of a GPU that the next run gets.
func (p *plan) sizeGPU() float64 {
	if p.held.GRES != "shard" && p.held.GRES != "mps" {
		return p.sizeWhole()
	}
	have := max(p.held.Count, 1)
	steps := max(p.held.CountPerGPU, have)
	forMemory := p.forMemory(have, steps)
	need := max(forMemory, p.forCompute(have, steps))
	lacked := need > have && p.sizing.By != share.ByHistory
	if most := max(p.sizing.Most, have); p.sizing.Most > 0 && need > most && p.sizing.By != share.ByHistory {
		p.because("It needs %s of a GPU, but its partition, QOS or account allows %s: another may allow more.", percent(need, steps), percent(most, steps))
		need = most
	}
	p.Changed, p.memoryPart = lacked || need != have && !p.isSizedByUs(), float64(min(forMemory, need))/float64(steps)
	switch by := p.sizing.By; {
	case by == share.ByAuto:
		p.ask("--gpu-share=auto")
		if forMemory < need {
			p.because("By this run, auto gives it from %s of a GPU on a busy cluster to %s on an idle one.", percent(forMemory, steps), percent(need, steps))
		} else {
			p.because("By this run, auto gives it %s of a GPU.", percent(need, steps))
		}
	case by == share.ByHistory:
		p.keepOneGPU()
	case by == share.ByPolicy && need == have:
		p.ask("--gres=gpu:1")
	case by == share.ByPolicy || by == share.ByPercent:
		p.ask("--gpu-share=%s", percent(need, steps))
	case by == share.ByMemory:
		p.ask("--gpu-share=%s", p.asMemory(need, need == forMemory, have, steps))
	default:
		p.ask("--gres=%s:%d", p.held.GRES, need)
	}
	if p.Changed && need < have && p.held.Cap == share.Fixed && *p.busy > 0.05 {
		p.because("It cannot use idle time in this mode, so its kernels may then take up to %.1f times as long.", float64(have)/float64(need))
	}
	return float64(need) / float64(steps)
}

func (p *plan) keepOneGPU() {
	p.whole = true
	p.ask("--gres=gpu:1")
	p.because("This site sizes a job with one GPU from its earlier runs, so there is nothing to change.")
}

// percent rounds down, since a request is rounded up.
func percent(count, steps int) string {
	return strconv.FormatFloat(math.Floor(1000*float64(count)/float64(steps))/10, 'f', -1, 64) + "%"
}

// asMemory is an amount of memory that gets this count.
func (p *plan) asMemory(count int, memoryDecides bool, have, steps int) string {
	const gib = float64(share.GiB)
	most := p.usable(count, have, steps)
	amount := math.Floor(most/gib) * gib
	if need := p.memoryNeed(); memoryDecides && need != nil {
		amount = math.Ceil(*need/gib) * gib
	}
	if amount > most || amount <= p.usable(count-1, have, steps) || amount == 0 {
		return fmt.Sprintf("%dM", uint64(most)/share.MiB)
	}
	return fmt.Sprintf("%.0fG", amount/gib)
}

func (p *plan) sizeWhole() float64 {
	need := wholeSteps
	if p.gpus == 1 {
		need = max(p.forMemory(wholeSteps, wholeSteps), p.forCompute(wholeSteps, wholeSteps))
	} else if p.busy != nil {
		p.because("Its %d GPUs were busy %s of the time, as if %.1f were always busy.", p.gpus, share.FormatPercent(*p.busy), *p.busy*float64(p.gpus))
	}
	for need%twentieth != 0 && need%eighth != 0 {
		need++
	}
	switch {
	case p.sizing.By == share.ByHistory:
		p.keepOneGPU()
		return 1
	case need > wholeSteps-eighth:
		p.whole = true
		p.ask("--gres=gpu:%d", p.gpus)
		return 1
	}
	p.Changed = true
	p.ask("--gpu-share=%s", percent(need, wholeSteps))
	p.because("A share is enough: use it in place of --gres=gpu or --gpus.")
	return float64(need) / wholeSteps
}

// forMemory returns how many of a GPU's steps the job's memory needs.
func (p *plan) forMemory(have, steps int) int {
	need := p.memoryNeed()
	switch {
	case p.outOfMemory && (have == steps || p.refused > p.usable(steps, have, steps)):
		p.because("It ran out of GPU memory, and all of this GPU would not be enough: it needs a larger one, or less data at once.")
		return steps
	case need == nil || p.held.GPUMemory == 0:
		p.because("Its GPU memory is unknown, so the share is not made smaller.")
		return have
	case p.outOfMemory && p.refused > 0:
		p.because("It ran out of GPU memory: it needed at least %s.", share.FormatSize(uint64(p.refused)))
	case p.outOfMemory:
		p.because("It ran out of GPU memory, by an unknown amount: try twice the share.")
	case p.survived:
		p.because("GPU memory peaked at %s. It was refused more, and carried on without.", share.FormatSize(uint64(*p.memory)))
	case *need < *p.memory*MemoryMargin:
		p.because("GPU memory peaked at %s, close to its limit, and nothing was refused.", share.FormatSize(uint64(*p.memory)))
	default:
		p.because("GPU memory peaked at %s; the advice allows %s more.", share.FormatSize(uint64(*p.memory)), share.FormatPercent(MemoryMargin-1))
	}
	return 1 + sort.Search(steps-1, func(i int) bool { return p.usable(i+1, have, steps) >= *need })
}

// usable errs low: the driver's part is partly fixed and partly in proportion, and this run shows only their sum.
func (p *plan) usable(count, have, steps int) float64 {
	step := float64(p.held.GPUMemory) / float64(steps)
	if p.held.MemoryLimit == nil {
		return float64(count)*step*0.99 - contextBytes
	}
	limit := float64(*p.held.MemoryLimit)
	if count == have {
		return limit
	}
	lost := max(float64(have)*step-limit, contextBytes)
	return min(float64(count)*step-lost, limit*float64(count)/float64(have))
}

// forCompute returns how many of a GPU's steps the job's kernels need.
func (p *plan) forCompute(have, steps int) int {
	const tolerance = 1e-9
	need, held := p.computeNeed(), share.FormatPercent(p.held.Share)
	switch {
	case need == nil && p.outOfMemory, p.outOfMemory && *need <= p.held.Share:
		return 1 // It did not come to its work, so its GPU time says nothing.
	case need == nil:
		p.because("Its GPU time is unknown, so the share is not made smaller.")
		return have
	case p.isAtOwnLimit():
		p.because("It ran at its own --gpu-limit: raise that to go faster.")
	case p.isAtFixedCap():
		p.because("It was busy %s of the time, and cannot borrow in this mode: a larger share should run faster.", share.FormatPercent(*p.busy))
	case p.isAtSiteLimit():
		p.because("It ran at the limit of %s that the site sets.", share.FormatPercent(p.held.ComputeLimit))
	case *need > p.held.Share && p.hasWaited():
		p.because("It waited for its turn %s of the time. Alone it would use %s of the GPU, and it held %s.", share.FormatPercent(p.waited), share.FormatPercent(p.demand()), held)
	case *p.used > p.held.Share:
		p.because("It used %s of the GPU by borrowing idle time. Only %s is guaranteed: a larger share makes sure of this speed.", share.FormatPercent(*p.used), held)
	case *p.used == 0:
		p.because("It was never seen to use the GPU: check that it needs one.")
	default:
		p.because("It used %s of the GPU's compute, and held %s.", share.FormatPercent(*p.used), held)
	}
	return min(max(int(math.Ceil(*need*float64(steps)-tolerance)), 1), steps)
}
