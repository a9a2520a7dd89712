package share

import "fmt"

// Cause says why a guarantee was not in force.
type Cause string

// The causes.
const (
	CauseNotHeld      Cause = "not_held"      // the scheduler could not hold its neighbours back enough
	CauseNoInterposer Cause = "no_interposer" // a neighbour had a process without the interposer
	CauseOtherMode    Cause = "other_mode"    // a neighbour was in another mode, or outside the job's MPS server
	CauseOverCap      Cause = "over_cap"      // under MPS, a neighbour could take more threads than its share
	CauseStranger     Cause = "stranger"      // a process of no job was on the card
	CauseAgentDown    Cause = "agent_down"
)

// Shortfall sums up the times in which a run got less of its GPU than it was promised.
type Shortfall struct {
	Seconds  float64 `json:"seconds"`
	Promised float64 `json:"promised_speed"` // as a part of its speed alone on the GPU
	// Got is the speed that it had in those times, or in as much of them as allowed an estimate. Nil is unknown.
	Got *Stat `json:"estimated_speed"`

	// These are of the first such time. The run's notes name the other causes.
	Cause     Cause   `json:"cause"`
	Neighbour *uint32 `json:"neighbour_job_id"`
}

// Merge returns both shortfalls, one after the other, and changes neither. Either may be nil.
func (s *Shortfall) Merge(later *Shortfall) *Shortfall {
	if s == nil {
		return later
	}
	both := *s
	if later != nil {
		both.Seconds, both.Got = s.Seconds+later.Seconds, s.Got.Merge(later.Got)
	}
	return &both
}

// Longer returns the shortfall that lasted longer. Either may be nil.
func (s *Shortfall) Longer(other *Shortfall) *Shortfall {
	if s == nil || other != nil && other.Seconds > s.Seconds {
		return other
	}
	return s
}

// Why is the text of the run's note.
func (s *Shortfall) Why() string {
	neighbour := "a neighbour"
	if s.Neighbour != nil {
		neighbour = fmt.Sprintf("a neighbour, job %d,", *s.Neighbour)
	}
	reason, known := map[Cause]string{
		CauseNotHeld:      neighbour + " could not be held to its share",
		CauseNoInterposer: neighbour + " used the GPU without cotenant's interposer",
		CauseOtherMode:    neighbour + " ran in another mode or outside this job's MPS server, where nothing divides the time by share",
		CauseOverCap:      neighbour + " could take more compute than its share, since its cap was raised or each of its processes had all of that cap",
		CauseStranger:     "a process that belongs to no job used the GPU",
		CauseAgentDown:    "the agent on the node was down while a neighbour used the GPU",
	}[s.Cause]
	if !known { // A later release has written it.
		reason = string(s.Cause)
	}
	return fmt.Sprintf("the job's guarantee of %s of the GPU was not in force: %s.", FormatPercent(s.Promised), reason)
}

// HowMuch continues a sentence that begins with how long it lasted.
func (s *Shortfall) HowMuch() string {
	if s.Got == nil {
		return fmt.Sprintf("it may have got less than the promised %s of its speed alone, by an unknown amount.", FormatPercent(s.Promised))
	}
	estimate := "estimate"
	if s.Cause == CauseOverCap {
		estimate += ", if the neighbour used all that it could"
	}
	return fmt.Sprintf("it ran at %s of its speed alone, where it was promised %s (%s).",
		FormatPercent(s.Got.Mean), FormatPercent(s.Promised), estimate)
}
