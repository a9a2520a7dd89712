// Package advice tells a job's owner what to ask for next time. It is pure, and it never advises
// a smaller request from data that is missing.
package advice

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"

	"cotenant/agent/share"
)

const (
	hostMargin   = 1.25 // over the peak of host memory, which is only sampled
	demandMargin = 1.25 // over mean compute or CPU use, and over a refused allocation
	saturated    = 0.9  // of a limit
	starved      = 0.5  // a GPU less busy than this may be waiting for its CPUs
	shortRun     = 60   // seconds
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
func NextAfterSuccess(runs ...share.Run) Advice {
	runs = slices.Clone(runs)
	running := slices.ContainsFunc(runs, func(run share.Run) bool { return run.End == nil && run.Outcome == "" })
	for i := range runs {
		runs[i].Outcome = cmp.Or(runs[i].Outcome, share.Completed)
	}
	return next(runs, running)
}

func next(runs []share.Run, running bool) Advice {
	if reason := obstacle(runs); reason != "" {
		return Advice{Reasons: []string{reason}}
	}
	p := plan{evidence: gather(runs), running: running}
	if p.held.Mode == share.Guest {
		return p.forGuest()
	}
	if p.used == nil && p.memory == nil && !p.outOfMemory && !p.neighbourFault {
		return Advice{Reasons: []string{"Too little of this job's GPU use was measured."}}
	}
	part := p.sizeGPU()
	scale := part / p.held.Share
	p.chooseMode()
	if p.isSizedByUs() {
		scale = 1
	} else {
		p.sizeCPUs(scale)
	}
	p.sizeTime(part)
	if scale < 1 && p.hostMemory >= 2*float64(share.GiB) {
		p.because("A smaller share comes with less host memory. It needed %s: --mem=%.0fG keeps that.",
			share.FormatSize(uint64(p.hostMemory)), math.Ceil(p.hostMemory*hostMargin/float64(share.GiB)))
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
	running    bool // one of the runs has not ended
	options    []string
	whole      bool    // the next request is for whole GPUs
	memoryPart float64 // the part of a GPU that its memory alone needs
}

func (p *plan) ask(format string, args ...any) {
	p.options = append(p.options, fmt.Sprintf(format, args...))
}

func (p *plan) because(format string, args ...any) {
	p.Reasons = append(p.Reasons, fmt.Sprintf(format, args...))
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
