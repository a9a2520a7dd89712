package totals

import (
	"slices"

	"cotenant/agent/share"
	"cotenant/cmd/fleet"
)

// requestKind is what a job waited for.
type requestKind int

const (
	aShare requestKind = iota
	oneGPU
	severalGPUs
	guestPlace
	kindCount
)

var kindNames = [kindCount]string{"share", "one_gpu", "several_gpus", "guest"}

func kindOf(job *fleet.Job) requestKind {
	switch {
	case job.GRES == share.GuestGRES:
		return guestPlace
	case job.GRES != "gpu":
		return aShare
	case value(job.GPUs) > 1:
		return severalGPUs
	default:
		return oneGPU
	}
}

type mean struct{ sum, count float64 }

func (m mean) value() *float64 { return over(&m.sum, &m.count) }

// Waits are the times from submission to start of the runs with one kind of request, in seconds.
type Waits struct {
	For    string  `json:"for"` // "share", "one_gpu", "several_gpus" or "guest"
	Runs   int     `json:"runs"`
	Mean   float64 `json:"mean_seconds"`
	Median float64 `json:"median_seconds"`
	P90    float64 `json:"p90_seconds"`
}

type waits [kindCount][]float32

func (w *waits) add(kind requestKind, seconds *float64) {
	if seconds != nil {
		w[kind] = append(w[kind], float32(*seconds))
	}
}

// summary leaves out a kind of which no wait is known.
func (w *waits) summary() []Waits {
	all := []Waits{}
	for kind, times := range w {
		if len(times) == 0 {
			continue
		}
		slices.Sort(times)
		var sum float64
		for _, seconds := range times {
			sum += float64(seconds)
		}
		percentile := func(percent int) float64 { return float64(times[(len(times)*percent-1)/100]) }
		all = append(all, Waits{For: kindNames[kind], Runs: len(times), Mean: sum / float64(len(times)), Median: percentile(50), P90: percentile(90)})
	}
	return all
}
