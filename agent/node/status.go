package node

import (
	"cmp"
	"context"
	"slices"
	"time"

	"cotenant/agent/api"
	"cotenant/agent/internal/roster"
	"cotenant/agent/share"
)

// Status is the node's state as of the latest sample.
func (n *Node) Status() share.Status {
	status := share.Status{Node: n.Name, Time: time.Now(), Driver: n.Driver.Version}
	for _, c := range n.roster.Cards {
		status.GPUs = append(status.GPUs, n.describeCard(c))
	}
	return status
}

func (n *Node) describeCard(c *roster.Card) share.GPUStatus {
	gpu := share.GPUStatus{
		Node: n.Name, UUID: c.UUID, Name: c.Name, Type: c.GRES.Type, Device: c.GRES.File,
		Mode: cmp.Or(string(n.modeOf(c)), "idle"), Shards: c.Shards(), MemoryBytes: c.MemoryBytes,
		Jobs: []share.JobStatus{}, MIGInstances: []share.MIGInstance{}, MIGFits: []string{},
		Shortfalls: c.Shortfalls.Load(), ShortfallSeconds: time.Duration(c.TimeShort.Load()).Seconds(), Harm: c.Harm.Read(),
	}
	gpu.Guests = n.guests.Counts(c)
	if load := c.Load.Load(); load != nil {
		gpu.MemoryUsed, gpu.Busy, gpu.Watts = load.MemoryUsed, load.Busy, load.Watts
		gpu.EnergyJoules, gpu.IdleEnergyJoules = load.Joules, load.IdleJoules
	}
	gpu.Held = new(0.0)
	for _, j := range n.roster.JobsOn(c) {
		*gpu.Held += j.AllocationOn(c).Share
	}
	for _, j := range slices.Concat(n.roster.JobsOn(c), n.roster.GuestsOn(c)) {
		if j.Stage() != roster.Admitted {
			gpu.Jobs = append(gpu.Jobs, j.StatusOn(c))
		}
	}
	if layout := c.Layout.Load(); layout != nil {
		for _, instance := range layout.Instances {
			gpu.MIGInstances = append(gpu.MIGInstances, roster.DescribeInstance(instance))
		}
		for _, size := range n.roster.RoomOn(c) {
			gpu.MIGFits = append(gpu.MIGFits, size.Profile)
		}
	}
	return gpu
}

// statusFor leaves out the jobs that Slurm would hide from the caller.
func (n *Node) statusFor(ctx context.Context, caller api.Caller) share.Status {
	isHidden := func(job share.JobStatus) bool { return !n.history.MaySee(ctx, caller, job.UID, job.Account) }
	status := n.Status()
	for g := range status.GPUs {
		gpu := &status.GPUs[g]
		gpu.Jobs = slices.DeleteFunc(gpu.Jobs, isHidden)
		for i, instance := range gpu.MIGInstances {
			ownsIt := func(job share.JobStatus) bool { return job.JobID == *instance.JobID }
			if instance.JobID != nil && !slices.ContainsFunc(gpu.Jobs, ownsIt) {
				gpu.MIGInstances[i].JobID = nil
			}
		}
	}
	return status
}

// runs answers from the database, with the latest figures for the jobs that are running.
func (n *Node) runs(ctx context.Context, caller api.Caller, query share.Query) (*share.Page, error) {
	page, err := n.history.Runs(ctx, caller, query)
	for i, run := range page.Runs {
		if run.End != nil || query.Brief {
			continue
		}
		if j := n.roster.Job(run.JobID); j != nil && isSameRun(j.Key, run.Key) {
			page.Runs[i] = j.Record()
		}
	}
	return &page, err
}
