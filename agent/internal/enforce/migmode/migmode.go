// Package migmode gives each job on a card in MIG mode an instance of its own, and keeps it to that
// instance. A card whose journal or driver fails has no room until it is mended, and costs no other.
package migmode

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"cotenant/agent/confine"
	"cotenant/agent/gpu"
	"cotenant/agent/internal/enforce"
	"cotenant/agent/internal/preload"
	"cotenant/agent/internal/roster"
	"cotenant/agent/jobdir"
	"cotenant/agent/meter"
	"cotenant/agent/mig"
	"cotenant/agent/share"
)

// Options connect the enforcer to the rest of the node.
type Options struct {
	// Changed is called when a card's Layout has changed. It must not block.
	Changed func()
}

// Enforcer owns the node's MIG instances.
type Enforcer struct {
	enforce.Idle
	node        *roster.Roster
	dividers    map[*roster.Card]*divider // has every card, since any can be put in MIG mode later
	confinement confinement
}

// New adopts the instances that an earlier agent left, and changes none of them.
func New(node *roster.Roster, options Options) *Enforcer {
	e := &Enforcer{node: node, dividers: map[*roster.Card]*divider{}}
	e.confinement.node = node
	for _, c := range node.Cards {
		d := &divider{node: node, card: c, changed: options.Changed}
		e.dividers[c] = d
		_ = d.change(func(*mig.Manager) error { return nil }) // A card that cannot be used is logged.
	}
	if err := e.confinement.prepare(); err != nil {
		node.Log.WithError(err).Error("MIG instances cannot be opened to jobs")
	}
	return e
}

// Acquire gives the job an instance on each of its cards that is in MIG mode. If there is no room,
// the error wraps mig.ErrNoRoom.
func (e *Enforcer) Acquire(_ context.Context, j *roster.Job, grant *share.Grant) error {
	var devices []string
	for i, c := range j.Cards {
		if j.AllocationOn(c).Mode != share.MIG {
			devices = append(devices, c.UUID)
			continue
		}
		instance, largestSMs, err := e.acquireOn(j, c)
		if err != nil {
			return err
		}
		j.SetInstanceOn(c, instance.UUID)
		_ = c.MeasureInstance(instance.UUID, instance.GPUInstance) // Before Hopper, only the interposer can measure it.
		recordInstance(j, i, instance, largestSMs)
		devices = append(devices, instance.UUID)
	}
	if err := e.confinement.sync(); errors.Is(err, confine.ErrNotInForce) {
		j.Note(share.NoteNotEnforced, "%v.", err)
	} else if err != nil {
		return err
	}
	grant.Device = strings.Join(devices, ",")
	grant.InstanceFiles = e.confinement.instanceFiles(j.JobID)
	// "0" is the job's own instance only if every other is hidden from it, and the plugin can tell that by another card.
	grant.Numbered = grant.Numbered && len(e.node.Cards) > 1 && e.confinement.hidesOthers()
	_, _ = preload.Attach(j, grant, meter.Settings{}) // The instance limits the job with or without it.
	return nil
}

func (e *Enforcer) acquireOn(j *roster.Job, c *roster.Card) (instance mig.Instance, largestSMs int, err error) {
	if err := e.node.KnownFull(c, j); err != nil {
		return instance, 0, err
	}
	d := e.dividers[c]
	err = d.change(func(manager *mig.Manager) (err error) {
		largestSMs = d.largestSMs
		if roster.IsWhole(j.AllocationOn(c)) {
			instance, err = manager.AcquireLargest(roster.Owner(j.JobID))
		} else {
			instance, err = e.node.Acquire(manager, j, c)
		}
		return err
	})
	if errors.Is(err, errUnusable) || errors.Is(err, gpu.ErrHung) {
		// A batch job then waits in the queue, instead of failing as every later one would.
		err = fmt.Errorf("%w: %w", mig.ErrNoRoom, err)
	}
	return instance, largestSMs, err
}

// recordInstance records what an instance gives the job on its card with this index.
func recordInstance(j *roster.Job, index int, instance mig.Instance, largestSMs int) {
	compute := float64(instance.SMs) / float64(largestSMs)
	j.Update(func(run *share.Run) {
		a := &run.Allocations[index]
		if a.MemoryLimit == nil || a.MIGProfile == nil || *a.MIGProfile != instance.Profile {
			a.MemoryLimit = new(roster.UsableBytes(instance.MemoryBytes, j.ContextReserve()))
		}
		a.MIGProfile = &instance.Profile
		a.Cap, a.ComputeLimit = share.Fixed, compute
	})
	if !j.HoldsShare() {
		j.Note(share.NoteMode, "the job asked for a whole GPU and was given one in MIG mode, so it has a %s instance: "+
			"less compute than the whole GPU, and no NCCL, peer-to-peer or graphics. "+
			"Ask for another type with --gres=gpu:TYPE:N.", instance.Profile)
	}
	if instance.LastResort {
		j.Note(share.NoteMode, "no other place was free, so the job has a %s instance: "+
			"its full memory, but half the usual compute.", instance.Profile)
	}
	if limit := j.Request.Limit; limit > 0 && limit < compute {
		j.Note(share.NoteNotEnforced, "--gpu-limit is not in force under MIG: the instance sets the job's compute.")
	}
}

// Release removes the job's instances. Reconcile goes on trying for one that cannot be removed now.
func (e *Enforcer) Release(_ context.Context, j *roster.Job) error {
	var problems []error
	for _, c := range j.Cards {
		c.ForgetInstance(j.InstanceOn(c))
		err := e.dividers[c].change(func(manager *mig.Manager) error { return manager.Release(roster.Owner(j.JobID)) })
		if !errors.Is(err, errNotMIG) {
			problems = append(problems, err)
		}
	}
	if err := e.confinement.sync(); !errors.Is(err, confine.ErrNotInForce) {
		problems = append(problems, err)
	}
	return errors.Join(problems...)
}

// Reconcile removes the instances of jobs that have gone, tries stuck instances and unusable cards
// again, and follows a change of a card's mode.
func (e *Enforcer) Reconcile(context.Context) {
	for _, c := range e.node.Cards {
		// The owners are listed under the card's lock, or an instance made meanwhile would look ownerless.
		err := e.dividers[c].changeUnlessBusy(func(manager *mig.Manager) error { return manager.Reconcile(e.owners()) })
		if err != nil && !errors.Is(err, errNotMIG) && !errors.Is(err, errUnusable) {
			e.node.Log.WithField("gpu", c.UUID).Error(err)
		}
	}
	if err := e.confinement.sync(); err != nil && !errors.Is(err, confine.ErrNotInForce) {
		e.node.Log.Error(err)
	}
}

// owners includes the jobs that have only a folder, about which Slurm could not be asked yet.
func (e *Enforcer) owners() []string {
	var owners []string
	for _, j := range e.node.Jobs() {
		owners = append(owners, roster.Owner(j.JobID))
	}
	for _, id := range jobdir.List(e.node.RunDir) {
		owners = append(owners, roster.Owner(id))
	}
	return owners
}

// StepStarting opens the job's instances to the step. On cgroup v2 its slurmstepd is in the job's
// cgroup already, so the step then no longer depends on the agent.
func (e *Enforcer) StepStarting(_ context.Context, j *roster.Job, pid int, _ *share.Grant) {
	_ = e.confinement.letIn(j.JobID, pid) // Elsewhere this may be too early, and TaskStarting reports what still fails.
}

// TaskStarting opens the job's instances to the task's cgroup.
func (e *Enforcer) TaskStarting(j *roster.Job, pid int) {
	if err := e.confinement.letIn(j.JobID, pid); err != nil {
		j.Note(share.NoteNotEnforced, "%v.", err)
	}
}
