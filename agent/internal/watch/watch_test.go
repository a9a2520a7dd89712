package watch

import (
	"context"
	"slices"
	"testing"
	"testing/synctest"

	"cotenant/agent/internal/roster"
	"cotenant/agent/share"
)

type watcherFunc Observer

func (f watcherFunc) Watch(*roster.Job) Observer { return Observer(f) }

func TestAStalledWatcherHoldsUpNoOtherAndGoesOnWithTheNewestRound(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var stalledSaw, otherSaw []float64
		resume := make(chan struct{})
		set := NewSet(
			watcherFunc(func(_ context.Context, o *Observation) {
				<-resume
				stalledSaw = append(stalledSaw, o.Sample.Seconds)
			}),
			watcherFunc(func(_ context.Context, o *Observation) { otherSaw = append(otherSaw, o.Sample.Seconds) }),
		)
		go set.Run(t.Context())
		j := &roster.Job{}
		j.SetStage(roster.Running)
		for round := range 5 {
			if round == 4 {
				close(resume)
				synctest.Wait()
				j.SetStage(roster.Ending)
			}
			set.Deliver([]*Observation{{Job: j, Sample: share.Sample{Seconds: float64(round)}}})
			synctest.Wait()
		}
		if !slices.Equal(otherSaw, []float64{0, 1, 2, 3}) || !slices.Equal(stalledSaw, []float64{0, 3}) {
			t.Errorf("the stalled watcher saw %v, and the other %v", stalledSaw, otherSaw)
		}
	})
}
