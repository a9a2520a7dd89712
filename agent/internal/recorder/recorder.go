// Package recorder writes jobs' records and samples to the database, so that a slow, locked or full
// one holds up neither a job nor the sampler.
package recorder

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"cotenant/agent/internal/roster"
	"cotenant/agent/internal/watch"
	"cotenant/agent/share"
	"cotenant/db"
)

const (
	// saveWait is how long a job waits for the database. Its folder is enough for the next agent to pick it up by.
	saveWait = time.Second

	usageSaveInterval = 10 * time.Second
	// A crash would cost a run younger than this most of what is known of it, so its usage is saved at every sample.
	youngRun = 30 * time.Second
)

// Store is the part of the database that is written to.
type Store interface {
	SaveRun(ctx context.Context, run *share.Run) error
	SaveUsage(ctx context.Context, runs []share.Run) error
	AddSamples(ctx context.Context, samples map[share.Key]share.Sample) error
}

// Recorder is one node's queue of writes.
type Recorder struct {
	node     *roster.Roster
	store    Store
	runEnded func() // is called when a run's end has been stored

	// A record is copied while mu is held, so that an older copy can never follow a newer one in the queue.
	mu    sync.Mutex
	queue []share.Run
	// Each write of the queue waits for the one before it, and closes its own channel when it ends.
	lastWrite chan struct{}
	waiting   bool // The last write has yet to begin.

	storingSamples atomic.Bool
	usageSaved     time.Time // belongs to whoever has set storingSamples
}

// New returns a recorder with an empty queue.
func New(node *roster.Roster, store Store, runEnded func()) *Recorder {
	return &Recorder{node: node, store: store, runEnded: runEnded}
}

// Save queues the job's record as it is now, and waits a little for it to be written.
func (r *Recorder) Save(ctx context.Context, j *roster.Job) {
	r.mu.Lock()
	r.queue = append(r.queue, j.RecordToStore())
	r.mu.Unlock()
	r.Flush(ctx)
}

// Queue adds a record that has no job on the roster, for the next Flush.
func (r *Recorder) Queue(run share.Run) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.queue = append(r.queue, run)
}

// Flush has the queue written, and waits a little for that.
func (r *Recorder) Flush(ctx context.Context) {
	if written := r.startWriting(ctx); written != nil {
		select {
		case <-written:
		case <-time.After(saveWait):
		}
	}
}

// startWriting returns a channel that is closed once the present queue has been tried, or nil if it is
// empty. Callers share a write that has yet to begin, since each try at a locked database takes seconds.
func (r *Recorder) startWriting(ctx context.Context) <-chan struct{} {
	r.mu.Lock()
	defer r.mu.Unlock()
	if len(r.queue) == 0 {
		return nil
	}
	if !r.waiting {
		earlier, written := r.lastWrite, make(chan struct{})
		r.lastWrite, r.waiting = written, true
		r.node.Tasks.Go(func() {
			defer close(written)
			if earlier != nil {
				<-earlier
			}
			r.write(context.WithoutCancel(ctx))
		})
	}
	return r.lastWrite
}

// write stores the queue in order. What the database cannot take now stays for the next try, but a
// record that it can never take is dropped, or it would block all later ones.
func (r *Recorder) write(ctx context.Context) {
	r.mu.Lock()
	runs := r.queue
	r.waiting = false
	r.mu.Unlock()
	for _, run := range runs {
		switch err := r.store.SaveRun(ctx, &run); {
		case errors.Is(err, db.ErrUnstorable):
			r.node.Log.WithField("job", run.JobID).WithError(err).Error("the job's record is lost")
		case err != nil:
			r.node.Log.WithField("job", run.JobID).WithError(err).Error("the job's record is not stored yet")
			return
		case run.End != nil:
			r.runEnded()
		}
		r.mu.Lock()
		r.queue = r.queue[1:]
		r.mu.Unlock()
	}
}

// StoreSamples never blocks. While the database is busy with one round, the next is dropped.
func (r *Recorder) StoreSamples(ctx context.Context, round []*watch.Observation) {
	if !r.storingSamples.CompareAndSwap(false, true) {
		return
	}
	r.node.Tasks.Go(func() {
		defer r.storingSamples.Store(false)
		samples := make(map[share.Key]share.Sample, len(round))
		for _, o := range round {
			samples[o.Job.Key] = o.Sample
		}
		if err := r.store.AddSamples(ctx, samples); err != nil && ctx.Err() == nil {
			r.node.Log.WithError(err).Error("samples were not stored")
		}
		all := time.Since(r.usageSaved) >= usageSaveInterval
		if all {
			r.usageSaved = time.Now()
		}
		r.saveUsage(ctx, all)
	})
}

// SaveAllUsage stores what has been learnt of every running job. It is for the agent's exit.
func (r *Recorder) SaveAllUsage(ctx context.Context) { r.saveUsage(ctx, true) }

// saveUsage stores the usage of all running jobs, or only of the young ones, and the whole record of any with a new note.
func (r *Recorder) saveUsage(ctx context.Context, all bool) {
	var runs []share.Run
	r.mu.Lock()
	for _, j := range r.node.Jobs() {
		switch {
		case j.Stage() != roster.Running:
		case j.HasUnstoredNotes():
			r.queue = append(r.queue, j.RecordToStore())
		case all || time.Since(j.Start) < youngRun:
			runs = append(runs, j.Record())
		}
	}
	r.mu.Unlock()
	if written := r.startWriting(ctx); written != nil {
		<-written
	}
	if len(runs) == 0 {
		return
	}
	if err := r.store.SaveUsage(ctx, runs); err != nil && ctx.Err() == nil {
		r.node.Log.WithError(err).Error("running jobs' usage was not stored")
	}
}
