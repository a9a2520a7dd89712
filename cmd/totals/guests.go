package totals

import "cotenant/agent/share"

// Guests are the runs that used GPU time which others held, or which nobody did.
type Guests struct {
	Runs  int     `json:"runs"`
	Hours float64 `json:"gpu_hours"` // for which their kernels ran
	// Gained is the part of Hours in which other jobs held the GPU.
	Gained float64 `json:"gpu_hours_gained"`
	// OwnersLost is an upper bound on the GPU-hours that they took from those jobs.
	OwnersLost float64 `json:"estimated_owners_lost_hours"`
	// SentAwayRuns went back to the queue, and lost SentAwayHours of their Hours unless they had saved their work.
	SentAwayRuns  int     `json:"sent_away_runs"`
	SentAwayHours float64 `json:"sent_away_gpu_hours"`
}

func guestsOf(visit *share.Visit, p period) *Guests {
	hours := func(seconds float64) float64 { return seconds / hour * p.part }
	g := &Guests{Runs: 1, Hours: hours(visit.GPUSeconds), Gained: hours(visit.GainedSeconds), OwnersLost: hours(visit.OwnersLostSeconds)}
	if visit.SentAway != "" {
		g.SentAwayRuns, g.SentAwayHours = 1, g.Hours
	}
	return g
}

func (g *Guests) add(other *Guests) {
	g.Runs += other.Runs
	g.Hours += other.Hours
	g.Gained += other.Gained
	g.OwnersLost += other.OwnersLost
	g.SentAwayRuns += other.SentAwayRuns
	g.SentAwayHours += other.SentAwayHours
}
