// Package advice tells a job's owner what to ask for next time. It is pure, and it never advises
// a smaller request from data that is missing.
package advice

import (
	"fmt"
	"math"
	"sort"
	"strconv"
	"strings"

	"cotenant/agent/share"
)

const (
	memoryMargin = 1.15 // over the peak
	demandMargin = 1.25 // over mean compute or CPU use, and over a refused allocation
	saturated    = 0.9  // of a limit
	starved      = 0.5  // a GPU less busy than this may be waiting for its CPUs
	shortRun     = 60   // seconds

	// contextBytes is the least that a share loses to the driver's own memory.
	contextBytes = float64(512 * share.MiB)

	// A whole GPU has no shards to count in, so it is sized in steps of 5%, and kept if it needs most of them.
	wholeSteps, worthSharing = 20, 15
)

// Advice is a request for the next run of the same work on the same kind of GPU.
type Advice struct {
	Line    string   `json:"sbatch_line"` // "" if the data allows no advice
	Changed bool     `json:"changed"`     // it differs from this run's request
	Reasons []string `json:"reasons"`
}

// Next advises from one run, or from the runs of one job on all its nodes.
func Next(runs ...share.Run) Advice { return next(runs, false) }

// NextAfterSuccess is Next for a job that is known not to have failed. Frameworks often meet a refused
// allocation by freeing their cache, and go on.
func NextAfterSuccess(runs ...share.Run) Advice { return next(runs, true) }

func next(runs []share.Run, survived bool) Advice {
	if reason := obstacle(runs); reason != "" {
		return Advice{Reasons: []string{reason}}
	}
	p := plan{evidence: gather(runs), survived: survived}
	if p.used == nil && p.memory == nil && !p.outOfMemory && !p.neighbourFault {
		return Advice{Reasons: []string{"Too little of this job's GPU use was measured."}}
	}
	scale := p.sizeGPU()
	p.chooseMode()
	p.sizeCPUs(scale)
	if scale < 1 && p.hostMemory >= 2*float64(share.GiB) {
		p.because("A smaller share comes with less host memory. It needed %s: --mem=%.0fG keeps that.",
			share.FormatSize(uint64(p.hostMemory)), math.Ceil(p.hostMemory*memoryMargin/float64(share.GiB)))
	}
	if p.seconds < shortRun && p.Changed {
		p.because("This run was under a minute long: check against a full one.")
	}
	p.Line = "#SBATCH " + strings.Join(p.options, " ")
	return p.Advice
}

type plan struct {
	evidence
	Advice
	options  []string
	whole    bool // the next request is for whole GPUs
	survived bool // the job has not failed
}

func (p *plan) ask(format string, args ...any) {
	p.options = append(p.options, fmt.Sprintf(format, args...))
}

func (p *plan) because(format string, args ...any) {
	p.Reasons = append(p.Reasons, fmt.Sprintf(format, args...))
}

// sizeGPU returns the size of the next request relative to this one.
func (p *plan) sizeGPU() float64 {
	if p.held.GRES != "shard" && p.held.GRES != "mps" {
		return p.sizeWhole()
	}
	have := max(p.held.Count, 1)
	steps := max(p.held.CountPerGPU, have)
	need := max(p.forMemory(have, steps), p.forCompute(have, steps))
	p.Changed = need != have
	p.ask("--gres=%s:%d", p.held.GRES, need)
	if need < have && p.held.Cap == share.Fixed && *p.busy > 0.05 {
		p.because("Under a fixed cap, its kernels may then take up to %.1f times as long.", float64(have)/float64(need))
	}
	return float64(need) / float64(have)
}

func (p *plan) sizeWhole() float64 {
	need := wholeSteps
	if p.gpus == 1 {
		need = max(p.forMemory(wholeSteps, wholeSteps), p.forCompute(wholeSteps, wholeSteps))
	} else if p.busy != nil {
		p.because("Its %d GPUs were busy %s of the time, as if %.1f were always busy.", p.gpus, share.FormatPercent(*p.busy), *p.busy*float64(p.gpus))
	}
	if need > worthSharing {
		p.whole = true
		p.ask("--gres=gpu:%d", p.gpus)
		return 1
	}
	p.Changed = true
	p.ask("--gpu-share=%d%%", need*100/wholeSteps)
	p.because("A share is enough: use it in place of --gres=gpu or --gpus.")
	return float64(need) / wholeSteps
}

// forMemory returns how many of a GPU's steps the job's memory needs.
func (p *plan) forMemory(have, steps int) int {
	fitting := func(bytes float64) int {
		return 1 + sort.Search(steps-1, func(i int) bool { return p.usable(i+1, have, steps) >= bytes })
	}
	met, wanted := "It ran out of GPU memory", "needed"
	if p.survived {
		met, wanted = "It did not fail, but wanted more GPU memory than its limit", "asked for"
	}
	switch {
	case p.outOfMemory && p.survived && (have == steps || p.refused > p.usable(steps, have, steps)):
		p.because("%s, and more than this GPU has.", met)
		return steps
	case p.outOfMemory && (have == steps || p.refused > p.usable(steps, have, steps)):
		p.because("It ran out of GPU memory, and all of this GPU would not be enough: it needs a larger one, or less data at once.")
		return steps
	case p.outOfMemory && p.refused > 0:
		p.because("%s: it %s at least %s.", met, wanted, share.FormatSize(uint64(p.refused)))
		return max(have+1, fitting(p.refused*demandMargin))
	case p.outOfMemory:
		p.because("%s, by an unknown amount: try twice the share.", met)
		return min(2*have, steps)
	case p.memory == nil || p.held.GPUMemory == 0:
		p.because("Its GPU memory is unknown, so the share is not made smaller.")
		return have
	}
	peak := share.FormatSize(uint64(*p.memory))
	need := fitting(*p.memory * memoryMargin)
	if need > have && *p.memory <= p.usable(have, have, steps) { // frameworks fill what they are given: more would never end
		p.because("GPU memory peaked at %s, close to its limit, and nothing was refused.", peak)
		return have
	}
	p.because("GPU memory peaked at %s; the advice allows %s more.", peak, share.FormatPercent(memoryMargin-1))
	return need
}

// usable errs low: the driver's part is partly fixed and partly in proportion, and this run shows only their sum.
func (p *plan) usable(count, have, steps int) float64 {
	step := float64(p.held.GPUMemory) / float64(steps)
	if p.held.MemoryLimit == nil {
		return float64(count)*step*0.98 - contextBytes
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
	if p.used == nil || p.busy == nil {
		p.because("Its GPU time is unknown, so the share is not made smaller.")
		return have
	}
	held := float64(have) / float64(steps)
	if p.request.Limit > 0 && *p.used >= saturated*p.request.Limit {
		p.because("It ran at its own --gpu-limit: raise that to go faster.")
		return have
	}
	if p.held.Cap == share.Fixed && *p.busy >= saturated {
		p.because("It was busy %s of the time under a fixed cap: a larger share may run faster.", share.FormatPercent(*p.busy))
		return have
	}
	// Time spent waiting for its turn would not have been part of the run, had it been alone.
	demand := *p.used / max(1-p.waited, *p.used, 0.01) * fedSpeedup(p.starvedNeed)
	need := min(max(int(math.Ceil(demand*demandMargin*float64(steps))), 1), steps)
	if need > have && p.held.Cap != share.Fixed && *p.used*saturated > held {
		p.because("It used %s of the GPU by borrowing idle time. Only %s is guaranteed: %s:%d would make sure of this speed.",
			share.FormatPercent(*p.used), share.FormatPercent(held), p.held.GRES, min(int(math.Ceil(*p.used*float64(steps))), steps))
		return have
	}
	if *p.used == 0 {
		p.because("It was never seen to use the GPU: check that it needs one.")
	} else {
		p.because("It used %s of the GPU's compute, and held %s.", share.FormatPercent(*p.used), share.FormatPercent(held))
	}
	return min(need, have)
}

// chooseMode repeats the user's own options, so that the line can replace theirs.
func (p *plan) chooseMode() {
	if p.whole {
		return
	}
	switch {
	case p.neighbourFault:
		p.Changed = true
		p.ask("--gpu-mode=%s", share.Timeslice)
		p.because("A neighbour's fault reached it through MPS; time slices keep faults apart.")
	case p.request.Mode != "" && p.request.Mode != share.Auto:
		p.ask("--gpu-mode=%s", p.request.Mode)
	}
	if p.request.Limit > 0 {
		p.ask("--gpu-limit=%s%%", strconv.FormatFloat(p.request.Limit*100, 'f', -1, 32))
	}
}
