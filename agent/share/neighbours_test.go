package share

import (
	"slices"
	"testing"
)

func TestNeighboursKeepFewSpansAndTheirTrueTime(t *testing.T) {
	var seen Neighbours
	for _, from := range []float64{0, 1, 10, 20, 23, 40, 50, 60} {
		earlier, spans := seen, slices.Clone(seen.Spans)
		if seen = seen.With(Span{from, from + 1}, 1).With(Span{from + 1, from + 2}, 0); !slices.Equal(earlier.Spans, spans) {
			t.Fatal("a copy of the record has changed")
		}
	}
	if want := []Span{{0, 2}, {10, 11}, {20, 24}, {40, 41}, {50, 51}, {60, 61}}; seen.Seconds != 8 || !slices.Equal(seen.Spans, want) {
		t.Errorf("got %+v", seen)
	}
}
