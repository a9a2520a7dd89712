package replay

import (
	"testing"

	"cotenant/agent/internal/guestrule"
)

func TestWhatABacklogGetsDone(t *testing.T) {
	const day = 86400
	steady, sleeper, full := job("steady", 0, day, 1, 20), job("sleeper", 0, day, 1, 20), job("full", 0, day, 1, 75)
	sleeper.spellSeed, full.spellSeed = 7, 7
	late := steady
	late.Submit, late.Seconds = day, 1
	for name, c := range map[string]struct {
		owner       Job
		lends       lending
		least, most float64 // hours of the guests' work
		onHeld      bool
	}{
		"idle spells are used":           {sleeper, lendsToGuests, 16, 20, true},
		"preemption cannot reach them":   {sleeper, lendsFreeGPUs, 0, 0, false},
		"a busy owner starves its guest": {steady, lendsToGuests, 0, 0, false},
		"no memory is left":              {full, lendsToGuests, 0, 0, false},
		"a free GPU is used":             {late, lendsToGuests, 23, 24, false},
		"also by preemption":             {late, lendsFreeGPUs, 23, 24, false},
	} {
		trace := Trace{Jobs: []Job{c.owner}, backlog: []Job{job("guest", 0, 1000, 1, 10)}}
		got := mustPlay(t, oneGPU, trace, ours(Guests, asksAsGiven).with(func(p *policy) { p.lends = c.lends }))
		if work := got.guestWork; work.Hours < c.least || work.Hours > c.most || (work.OnHeld > 0) != c.onHeld {
			t.Errorf("%s: %+v", name, work)
		}
		if longest := (c.owner.Seconds + leaving) / (1 - guestrule.Budget); got.completions[0] > longest+1e-6 {
			t.Errorf("%s: the owner took %v s", name, got.completions[0])
		}
	}
}

func TestAGuestThatIsSentAwayLosesItsWork(t *testing.T) {
	trace := Trace{Jobs: []Job{job("a", 900, 1, 1, 75), job("b", 1800, 1, 1, 75)}, backlog: []Job{job("guest", 0, 1000, 1, 10)}}
	got := mustPlay(t, oneGPU, trace, ours(Guests, asksAsGiven).with(func(p *policy) { p.lends = lendsToGuests }))
	if got.guestWork.Finished != 0 || got.guestWork.SentAway != 2 || got.completions[0] != 1+leaving {
		t.Errorf("got %+v, and owners took %v", got.guestWork, got.completions)
	}
}
