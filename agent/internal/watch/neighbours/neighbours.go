// Package neighbours records when a share had other shares on its card, and how fast it launched kernels
// with them and without.
package neighbours

import (
	"context"
	"slices"

	"cotenant/agent/internal/roster"
	"cotenant/agent/internal/watch"
	"cotenant/agent/share"
)

// atWork is the busy fraction from which a neighbour counts as working.
const atWork = 0.02

// Watcher implements watch.Watcher.
type Watcher struct{}

// Watch passes over whole GPUs, and guests.
func (Watcher) Watch(j *roster.Job) watch.Observer {
	if !j.HoldsShare() || j.IsGuest() {
		return nil
	}
	var last *watch.Observation
	return func(_ context.Context, o *watch.Observation) {
		j.Update(func(run *share.Run) {
			var before share.Neighbours
			if run.Usage.Neighbours != nil {
				before = *run.Usage.Neighbours
			}
			run.Usage.Neighbours = new(advance(before, last, o))
		})
		last = &watch.Observation{Sample: o.Sample, Kernels: o.Kernels} // without its round, which can then go
	}
}

// advance takes in the time since the last observation, which is nil for the first.
func advance(seen share.Neighbours, last, o *watch.Observation) share.Neighbours {
	count, working := 0, false
	for _, other := range o.Round {
		if other != o && other.Job.Mode() != share.Guest && slices.Contains(other.Job.Cards, o.Job.Card()) {
			count++
			working = working || other.Sample.GPUBusy == nil || *other.Sample.GPUBusy >= atWork
		}
	}
	seconds, elapsed := o.Sample.Seconds, o.Sample.Time.Sub(o.Job.Start).Seconds()
	if last != nil {
		seconds = o.Sample.Time.Sub(last.Sample.Time).Seconds()
	}
	if last != nil && last.Kernels != nil && o.Kernels != nil && o.Kernels.Launches > last.Kernels.Launches {
		pace := &seen.Alone
		if working {
			pace = &seen.Beside
		}
		pace.Seconds += seconds
		pace.Launches += o.Kernels.Launches - last.Kernels.Launches
	}
	return seen.With(share.Span{From: max(elapsed-seconds, 0), To: max(elapsed, 0)}, count)
}
