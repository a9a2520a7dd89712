package node

import (
	"context"

	"k8s.io/utils/cpuset"

	"cotenant/agent/internal/preload"
	"cotenant/agent/internal/roster"
	"cotenant/agent/share"
)

// establish puts an admitted job's limits in force, records it, and writes its grant. After an error
// or a restart it can be called again. The caller holds the job's lock.
func (n *Node) establish(ctx context.Context, j *roster.Job) error {
	if j.Stage() != roster.Admitted {
		return nil
	}
	if err := j.Dir.Create(); err != nil {
		return err
	}
	if err := n.guests.BeforeOwner(j); err != nil {
		return err
	}
	grant, err := n.enforce(ctx, j)
	if err != nil {
		return err
	}
	if j.Refusal == "" && !j.IsGuest() {
		n.guests.AdmitOwner(j)
	}
	keepTerms(j)
	n.waiting.Started(ctx, j)
	j.Recorded = true
	n.recorder.Save(ctx, j)
	// Without a grant the plugin leaves a job alone, and does not even ask us.
	if grant.Mode != share.Whole || grant.Preload != "" {
		if err := j.Dir.WriteGrant(grant); err != nil {
			return err
		}
	}
	j.Grant = grant
	if j.Refusal == "" {
		n.sampler.Follow(j)
	}
	j.SetStage(roster.Running)
	a := j.Allocation()
	j.Log.WithField("gpu", a.GPUUUID).Infof("admitted with %s:%d in mode %s", a.GRES, a.Count, a.Mode)
	return nil
}

// keepTerms puts the job's record in its folder, once. A later agent then needs neither the database nor Slurm to pick it up.
func keepTerms(j *roster.Job) {
	if kept, ok := j.Dir.ReadRun(); ok && isSameRun(kept.Key, j.Key) {
		return
	}
	if err := j.Dir.WriteRun(j.Record()); err != nil {
		j.Log.WithError(err).Warn("the job's terms are in the database alone")
	}
}

func (n *Node) enforce(ctx context.Context, j *roster.Job) (share.Grant, error) {
	if j.Refusal != "" {
		return share.Grant{Refusal: j.Refusal}, nil
	}
	if mode := j.Mode(); mode == share.Observed || mode == share.Unenforced {
		earlier, _ := j.Dir.ReadGrant()
		return share.Grant{Mode: mode, Warning: earlier.Warning}, nil
	}
	grant, err := n.modes.Acquire(ctx, j, n.placement(j))
	preload.AddVariables(j, &grant)
	return grant, err
}

// placement is the part of a grant that names a share's card and cores. An enforcer may narrow it.
func (n *Node) placement(j *roster.Job) share.Grant {
	if !j.HoldsShare() {
		return share.Grant{}
	}
	// A number is safe only if the plugin can check that every other GPU is hidden from the job.
	knowsEveryGPU := len(n.roster.Cards) == len(n.Driver.Devices()) && len(n.Driver.Unreadable) == 0
	grant := share.Grant{Device: j.Card().UUID, Numbered: knowsEveryGPU}
	for _, other := range n.roster.Cards {
		if other != j.Card() {
			grant.OtherDevices = append(grant.OtherDevices, other.GRES.File)
		}
	}
	if cpus, err := cpuset.Parse(j.Allocation().CPUList); err == nil && j.Settings.CPU.Bind {
		grant.CPUs = cpus.List()
	}
	return grant
}
