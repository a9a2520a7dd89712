// Package cpuneed measures how many cores each job needs to feed its GPU, for its report and for lending.
package cpuneed

import (
	"context"
	"time"

	"cotenant/agent/cpu"
	"cotenant/agent/cpu/lend"
	"cotenant/agent/internal/roster"
	"cotenant/agent/internal/watch"
	"cotenant/agent/share"
)

// Reading each thread's wait costs a little, so it is done seldom where it only serves a report.
const (
	lendingWindow = 400 * time.Millisecond
	earlyWindow   = 2500 * time.Millisecond
	laterWindow   = 10 * time.Second
	// enoughToReport is how long a job is watched before the later window applies.
	enoughToReport = 30 * time.Second
)

// Learner turns readings into a need. The lender does that, since a loan changes what a reading means.
type Learner interface {
	// Join is false for a job whose need cannot be learnt.
	Join(j *roster.Job) bool
	// Learn takes a reading that ended at this time, and returns the job's need, or nil if it is not known yet.
	Learn(j *roster.Job, reading lend.Reading, ended time.Time) *share.CPUNeed
}

// Watcher watches every job that has cores of its own.
type Watcher struct {
	Node    *roster.Roster
	Learner Learner
}

type watched struct {
	Watcher
	job     *roster.Job
	earlier *share.CPUNeed // what an earlier agent had learnt

	queue   cpu.QueueMeter
	window  window
	seconds float64 // for which the job has been watched
}

// window adds up samples until they make a reading.
type window struct {
	seconds, used float64
	busy          *share.Stat
	before        share.Kernels // the interposer's counts at its start
}

// Watch begins to measure the job.
func (w Watcher) Watch(j *roster.Job) watch.Observer {
	if !w.Learner.Join(j) {
		return nil
	}
	return (&watched{Watcher: w, job: j, earlier: j.Record().Usage.CPUNeed}).observe
}

func (w *watched) observe(_ context.Context, o *watch.Observation) {
	if o.Sample.CPUCores == nil {
		return
	}
	length := w.windowLength()
	w.seconds += o.Sample.Seconds
	w.window.add(o.Sample)
	if w.window.seconds < length.Seconds() && w.queue.Started() {
		return
	}
	ended, after := w.window, w.window.before
	if o.Kernels != nil {
		after = *o.Kernels
	}
	w.window = window{before: after}
	queued, known := w.queue.Read(o.Claim.PIDs)
	if !known {
		return
	}
	need := w.Learner.Learn(w.job, ended.reading(after, queued), o.Sample.Time)
	if need != nil && (w.earlier == nil || w.earlier.Confidence <= need.Confidence) {
		w.job.Update(func(run *share.Run) { run.Usage.CPUNeed = need })
	}
}

func (w *watched) windowLength() time.Duration {
	switch {
	case w.Node.Settings().CPU.Lend:
		return lendingWindow
	case w.seconds > enoughToReport.Seconds():
		return laterWindow
	default:
		return earlyWindow
	}
}

func (w *window) add(sample share.Sample) {
	w.seconds += sample.Seconds
	w.used += *sample.CPUCores * sample.Seconds
	if sample.GPUBusy != nil {
		w.busy = w.busy.Merge(&share.Stat{Mean: *sample.GPUBusy, Seconds: sample.Seconds})
	}
}

func (w *window) reading(after share.Kernels, queued time.Duration) lend.Reading {
	reading := lend.Reading{
		Seconds: w.seconds, Used: w.used / w.seconds, Runnable: (w.used + queued.Seconds()) / w.seconds,
		// A job that damages its meter page starts the counts again.
		LaunchRate: float64(after.Launches-min(w.before.Launches, after.Launches)) / w.seconds,
		GPUWaited:  max(after.KnownWait()-w.before.KnownWait(), 0) / w.seconds,
	}
	if w.busy != nil {
		reading.GPUBusy = &w.busy.Mean
	}
	return reading
}
