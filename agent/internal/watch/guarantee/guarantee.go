// Package guarantee compares what each job got of its card with what it was promised, and tells the
// job and the metrics where it fell short.
package guarantee

import (
	"context"
	"slices"
	"time"

	"cotenant/agent/internal/roster"
	"cotenant/agent/internal/watch"
	"cotenant/agent/share"
)

// Watcher watches the jobs whose part of the compute only software secures.
type Watcher struct{}

type watched struct {
	job     *roster.Job
	account account

	last *watch.Observation // nil before the first
	told []share.Cause

	certain   *share.Shortfall // all that has been counted, also by an earlier agent
	unsettled bool             // the job's record holds more than that
}

// Watch passes over a job without the interposer: nothing meters its progress, and it knows that it has no guarantee.
func (Watcher) Watch(j *roster.Job) watch.Observer {
	if !j.SharesMemory() || j.Page() == nil || j.IsGuest() {
		return nil
	}
	return (&watched{job: j, account: account{promised: promiseTo(j)}}).observe
}

// promiseTo is the part of its speed alone that a job is promised.
func promiseTo(j *roster.Job) float64 {
	a := j.Allocation()
	return min(a.Share, a.ComputeLimit)
}

func (w *watched) observe(_ context.Context, o *watch.Observation) {
	if w.last == nil {
		w.job.Update(func(run *share.Run) { w.certain = run.Usage.Shortfall })
		w.record(duringOutage(o, w.account.promised))
	} else if step, worked := measure(w.last, o, w.account.promised); worked {
		w.record(w.account.add(step))
		w.showUnsettled()
	}
	w.last = o
}

// showUnsettled keeps the job's record true for an end at any moment.
func (w *watched) showUnsettled() {
	unsettled := w.account.unsettled()
	if unsettled != nil || w.unsettled {
		w.job.Update(func(run *share.Run) { run.Usage.Shortfall = w.certain.Merge(unsettled) })
	}
	w.unsettled = unsettled != nil
}

func (w *watched) record(shortfall *share.Shortfall) {
	if shortfall == nil {
		return
	}
	card := w.job.Card()
	card.TimeShort.Add(int64(shortfall.Seconds * float64(time.Second)))
	if w.certain == nil {
		card.Shortfalls.Add(1)
	}
	w.certain = w.certain.Merge(shortfall)
	w.job.Update(func(run *share.Run) { run.Usage.Shortfall = w.certain })
	// A long job has many neighbours, and its record has room for few notes.
	if !slices.Contains(w.told, shortfall.Cause) {
		w.told = append(w.told, shortfall.Cause)
		w.job.Note(share.NoteShortfall, "%s", shortfall.Why())
	}
}
