package mpsmode

import (
	"context"
	"maps"
	"slices"
	"time"

	"cotenant/agent/internal/enforce"
	"cotenant/agent/internal/loop"
	"cotenant/agent/internal/roster"
	"cotenant/agent/meter"
	"cotenant/agent/monitor"
)

const (
	// faultLogDelay lets an MPS server log a fault of which its clients have already died.
	faultLogDelay = 200 * time.Millisecond
	// dyingRest spaces the searches for dying clients, however often jobs ring.
	dyingRest = 100 * time.Millisecond
)

// BeforeKill ends the processes' GPU work, so that a signal to them cannot harm their neighbours.
func (e *Enforcer) BeforeKill(ctx context.Context, j *roster.Job, pids []int) {
	m := e.memberOf(j)
	if m == nil || len(pids) == 0 {
		return
	}
	if err := m.server.terminate(ctx, pids); err != nil {
		j.Log.WithError(err).Warn("an MPS client may be killed with work in flight")
	}
}

// StepEnding ends the GPU work of what the step has left, and looks for a fault that the step should hear of.
func (e *Enforcer) StepEnding(ctx context.Context, j *roster.Job, ending enforce.EndingStep) {
	m := e.memberOf(j)
	if m == nil {
		return
	}
	e.checkClients(m.server) // A step that was refused its context may never have been sampled.
	var census monitor.Census
	var leftovers []int
	for _, step := range j.Dir.Steps() {
		if step.Daemon == ending.Daemon || ending.Batch {
			leftovers = append(leftovers, census.Members(step)...)
		}
	}
	e.BeforeKill(ctx, j, leftovers)
	if ending.Failed {
		loop.Pause(ctx, faultLogDelay)
	}
	if err := m.server.repair(ctx); err != nil {
		j.Log.WithError(err).Warn("the MPS daemon cannot be restored")
	}
}

// Run lets a cancelled client die at once. One that is not heard is found by the next sample.
func (e *Enforcer) Run(ctx context.Context) {
	bell, err := meter.NewBell(dyingRest, func() {
		for _, m := range e.allMembers() {
			e.serveDying(ctx, m)
		}
	})
	if err != nil {
		e.node.Log.Warn(err)
		return
	}
	defer bell.Close()
	e.setBell(bell)
	defer e.setBell(nil)
	<-ctx.Done()
}

func (e *Enforcer) allMembers() []*member {
	e.mu.Lock()
	defer e.mu.Unlock()
	return slices.Collect(maps.Values(e.members))
}

func (e *Enforcer) setBell(bell *meter.Bell) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.bell = bell
	for j := range e.members {
		e.listenTo(j)
	}
}

// listenTo adds the job's meter page to the bell, until the page is removed. The caller holds e.mu.
func (e *Enforcer) listenTo(j *roster.Job) {
	if page := j.Page(); page != nil {
		if _, err := e.bell.Watch(page); err != nil {
			j.Log.Warn(err)
		}
	}
}

// serveDying answers the processes that the interposer holds back from dying of a signal.
func (e *Enforcer) serveDying(ctx context.Context, m *member) {
	page := m.job.Page()
	if page == nil {
		return
	}
	dying := page.Dying()
	if len(dying) == 0 || !m.serving.CompareAndSwap(false, true) {
		return
	}
	e.node.Tasks.Go(func() {
		e.BeforeKill(ctx, m.job, dying)
		for _, pid := range dying {
			page.Acknowledge(pid)
		}
		m.serving.Store(false)
		if loop.Pause(ctx, dyingRest) {
			e.serveDying(ctx, m) // Others may have rung meanwhile.
		}
	})
}
