package replay

import (
	"math"
	"slices"
	"testing"

	"pgregory.net/rapid"
)

func TestAgendaAgreesWithAScan(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		due := slices.Repeat([]float64{math.Inf(1)}, rapid.IntRange(1, 20).Draw(t, "GPUs"))
		agenda := newAgenda(len(due))
		for range 50 {
			gpu := rapid.IntRange(0, len(due)-1).Draw(t, "GPU")
			due[gpu] = rapid.SampledFrom([]float64{1, 2, 3, math.Inf(1)}).Draw(t, "due")
			agenda.set(gpu, due[gpu])
			if first, at := agenda.next(); at != slices.Min(due) || first != slices.Index(due, at) {
				t.Fatalf("GPU %d at %v, of %v", first, at, due)
			}
		}
	})
}
