package guarantee

import (
	"math"
	"slices"
	"testing"

	"cotenant/agent/share"
)

var (
	scheduled = suspect{share.CauseNotHeld, 7}
	outsider  = suspect{share.CauseNoInterposer, 8}
)

const unknown = -1

// steps are of a second each.
func steps(count int, speed float64, who suspect) []step {
	s := step{seconds: 1, suspect: who}
	if speed != unknown {
		s.speed = &speed
	}
	return slices.Repeat([]step{s}, count)
}

// overruns are steps at full speed, of which a job that is promised 75% must give back the rest.
func overruns(count int) []step {
	return slices.Repeat([]step{{seconds: 1, speed: new(1.0), overrun: 0.25, suspect: scheduled}}, count)
}

func TestWhatCountsAsAShortfall(t *testing.T) {
	join := slices.Concat[[]step]
	for name, c := range map[string]struct {
		steps        []step
		seconds, got float64
		culprit      suspect
	}{
		"within the tolerance":            {steps: steps(100, 0.72, scheduled)},
		"long kernels, each repaid":       {steps: slices.Repeat(join(steps(3, 0.5, scheduled), steps(3, 1, scheduled)), 20)},
		"a bad window, repaid":            {steps: slices.Repeat(join(steps(10, 0.5, scheduled), steps(10, 1, scheduled)), 5)},
		"its own long kernel, given back": {steps: slices.Repeat(join(overruns(100), steps(25, 0, scheduled)), 3)},
		"an overrun excuses no outsider":  {join(overruns(100), steps(5, 0.5, outsider)), 5, 0.5, outsider},
		"a harmless outsider":             {steps: steps(100, 0.8, outsider)},
		"an outsider for a moment":        {steps: join(steps(1, 0.5, outsider), steps(30, 0.75, scheduled))},
		"a few samples with no word":      {steps: slices.Repeat(join(steps(1, unknown, outsider), steps(3, 0.8, outsider)), 20)},
		"a debt that is never repaid":     {steps(40, 0.6, scheduled), 40, 0.6, scheduled},
		"an hour's credit buys none":      {join(steps(3600, 1, scheduled), steps(20, 0.5, scheduled)), 20, 0.5, scheduled},
		"an outsider, in a short job":     {steps(5, 0.5, outsider), 5, 0.5, outsider},
		"an outsider that leaves":         {join(steps(5, 0.5, outsider), steps(50, 1, scheduled)), 5, 0.5, outsider},
		"no estimate":                     {steps(12, unknown, outsider), 12, unknown, outsider},
	} {
		a := account{promised: 0.75}
		var all *share.Shortfall
		for _, s := range c.steps {
			all = all.Merge(a.add(s))
		}
		if all == nil || c.seconds == 0 {
			if all != nil || c.seconds != 0 {
				t.Errorf("%s: %+v", name, all)
			}
			continue
		}
		got := float64(unknown)
		if all.Got != nil {
			got = all.Got.Mean
		}
		if all.Seconds != c.seconds || math.Abs(got-c.got) > 1e-9 || (suspect{all.Cause, *all.Neighbour}) != c.culprit {
			t.Errorf("%s: %+v at %v", name, all, got)
		}
	}
}

func TestAShortfallThatMayYetBeRepaidStandsUntilItIs(t *testing.T) {
	a := account{promised: 0.75}
	for _, s := range steps(14, 0.5, scheduled) {
		if counted := a.add(s); counted != nil {
			t.Fatalf("counted too early: %+v", counted)
		}
	}
	if got := a.unsettled(); got == nil || got.Seconds != 14 || got.Got.Mean != 0.5 || got.Cause != share.CauseNotHeld {
		t.Errorf("unsettled: %+v", got)
	}
	for _, s := range steps(14, 1, scheduled) {
		a.add(s)
	}
	if got := a.unsettled(); got != nil {
		t.Errorf("after it was repaid: %+v", got)
	}
}
