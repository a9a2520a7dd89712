package share

import "slices"

// maxSpans is the most spans that a run keeps. Past it, the two that are closest become one.
const maxSpans = 6

// Neighbours is what a run saw of the other jobs on its GPU. It does not say who they were, since
// the run's owner may have no right to know.
type Neighbours struct {
	Seconds float64 `json:"seconds"` // for which it had any
	Most    int     `json:"most_at_once"`
	Spans   []Span  `json:"spans"`

	// These cover the time in which the run launched kernels: with no neighbour at work, and with one.
	Alone  Pace `json:"alone"`
	Beside Pace `json:"beside_busy_neighbours"`
}

// Span is a part of a run, in seconds from its start.
type Span struct {
	From float64 `json:"from_seconds"`
	To   float64 `json:"to_seconds"`
}

// Pace is how many kernels a run launched in some time.
type Pace struct {
	Seconds  float64 `json:"seconds"`
	Launches uint64  `json:"launches"`
}

// With returns a copy that takes in a span in which the run had count neighbours.
func (n Neighbours) With(span Span, count int) Neighbours {
	const sameSpan = 1 // seconds
	if count == 0 {
		return n
	}
	n.Seconds, n.Most, n.Spans = n.Seconds+span.To-span.From, max(n.Most, count), slices.Clone(n.Spans)
	if last := len(n.Spans) - 1; last >= 0 && span.From-n.Spans[last].To < sameSpan {
		n.Spans[last].To = span.To
		return n
	}
	if n.Spans = append(n.Spans, span); len(n.Spans) > maxSpans {
		gapBefore := func(i int) float64 { return n.Spans[i].From - n.Spans[i-1].To }
		closest := 1
		for i := 2; i < len(n.Spans); i++ {
			if gapBefore(i) < gapBefore(closest) {
				closest = i
			}
		}
		n.Spans[closest-1].To = n.Spans[closest].To
		n.Spans = slices.Delete(n.Spans, closest, closest+1)
	}
	return n
}

// Speed is the run's pace beside busy neighbours as a part of its pace alone, or nil unless it spent
// some seconds in each way. It is an estimate, since the run's own work may have changed meanwhile.
func (n Neighbours) Speed() *float64 {
	const leastSeconds, leastLaunches = 4, 20
	if min(n.Alone.Seconds, n.Beside.Seconds) < leastSeconds || n.Alone.Launches < leastLaunches {
		return nil
	}
	return new(float64(n.Beside.Launches) / n.Beside.Seconds * n.Alone.Seconds / float64(n.Alone.Launches))
}

// Longer returns the record of the node that had neighbours for longer. Either may be nil.
func (n *Neighbours) Longer(other *Neighbours) *Neighbours {
	if n == nil || other != nil && other.Seconds > n.Seconds {
		return other
	}
	return n
}
