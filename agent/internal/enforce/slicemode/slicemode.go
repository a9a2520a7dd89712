// Package slicemode enforces shares by time slices: each card has a scheduler over its jobs' meter pages.
package slicemode

import (
	"context"
	"fmt"
	"sync"

	"cotenant/agent/internal/enforce"
	"cotenant/agent/internal/preload"
	"cotenant/agent/internal/roster"
	"cotenant/agent/meter"
	"cotenant/agent/share"
	"cotenant/agent/timeslice"
)

// Enforcer needs no lock: its map never changes, and each scheduler has its own.
type Enforcer struct {
	enforce.Idle
	schedulers map[*roster.Card]*timeslice.Scheduler
}

// New makes a scheduler for each card.
func New(node *roster.Roster) *Enforcer {
	e := &Enforcer{schedulers: map[*roster.Card]*timeslice.Scheduler{}}
	for _, c := range node.Cards {
		e.schedulers[c] = timeslice.New(timeslice.Options{
			MaxQuota:   node.Settings().Timeslice.MaxQuota,
			SwitchCost: node.Settings().Timeslice.SwitchCost,
			Warn:       func(err error) { node.Log.WithField("gpu", c.UUID).Warn(err) },
		})
	}
	return e
}

// Run runs the schedulers.
func (e *Enforcer) Run(ctx context.Context) {
	var running sync.WaitGroup
	for _, scheduler := range e.schedulers {
		running.Go(func() { scheduler.Run(ctx) })
	}
	running.Wait()
}

// Acquire puts the job under its card's scheduler, or tells it why that cannot be done.
func (e *Enforcer) Acquire(_ context.Context, j *roster.Job, grant *share.Grant) error {
	page, err := preload.Attach(j, grant, meter.Settings{})
	if err != nil {
		runUnscheduled(j, grant, err)
	} else {
		e.schedule(j, page)
	}
	return nil
}

func (e *Enforcer) schedule(j *roster.Job, page *meter.Page) {
	a, scheduler, owner := j.Allocation(), e.schedulers[j.Card()], roster.Owner(j.JobID)
	scheduler.Add(owner, page, min(a.Share, a.ComputeLimit), a.ComputeLimit)
	scheduler.SetCollective(owner, len(j.Nodes) > 1)
}

func runUnscheduled(j *roster.Job, grant *share.Grant, cause error) {
	warning := fmt.Sprintf("the job runs without the interposer (%v), so its share of GPU time is not enforced, "+
		"and its memory limit of %s is only checked now and then.", cause, share.FormatSize(*j.Allocation().MemoryLimit))
	enforce.Warn(j, grant, share.NoteNotEnforced, warning)
	j.Update(func(run *share.Run) {
		run.Allocations[0].Cap = share.Uncapped
		run.Allocations[0].ComputeLimit = 1
	})
}

// Release frees the job. The scheduler does not touch its page afterwards.
func (e *Enforcer) Release(_ context.Context, j *roster.Job) error {
	e.schedulers[j.Card()].Remove(roster.Owner(j.JobID))
	return nil
}
