package main

import (
	"context"
	"time"

	"cotenant/agent/api"
	"cotenant/agent/config/site"
	"cotenant/agent/jobdir"
	"cotenant/agent/meter"
	"cotenant/agent/share"
	"cotenant/agent/slurm"
)

// A job that one_gpu: auto has made a share of asked for a whole GPU, and would have needed no agent there.
// So an agent that is down must not cost it its run.

// sizedByHistory returns the step's job if one_gpu: auto chose its share.
func (s step) sizedByHistory(ctx context.Context, client slurm.Client) (job slurm.Job, is bool) {
	node := s.node
	if node == "" {
		node, _ = client.NodeName(ctx)
	}
	job, err := client.Job(ctx, s.request.JobID, node)
	if err != nil || job.State != "RUNNING" || job.Marks.Work.By != share.ByHistory || !job.HoldsShare() {
		return job, false
	}
	job.Marks, err = client.TrueMarks(ctx, job)
	return job, err == nil && job.Marks.Work.By == share.ByHistory
}

// withoutAgent tells whether the job has all of its GPU, and so can run with no limits. If it has less and this
// is its script, it is sent back to the queue for all of one.
func (s step) withoutAgent(settings site.Settings) (hasAll, sentBack bool) {
	ctx, client := context.Background(), slurm.Client{BinDir: settings.SlurmBinDir}
	job, isOurs := s.sizedByHistory(ctx, client)
	if !isOurs || !job.MayRestartLarger() {
		return isOurs, false
	}
	if !s.request.Batch || job.Growths() > 0 || !job.Requeue || client.Update(ctx, job.DisplayID, "Requeue=1") != nil {
		return false, false
	}
	if client.Requeue(ctx, job, false) != nil {
		return false, false
	}
	changes := job.Enlarged(job.Marks.Work.PerGPU)
	if client.UpdateAs(ctx, job.UID, job.DisplayID, changes...) != nil {
		_ = client.Update(ctx, job.DisplayID, changes...) // If this fails too, the job runs at its old size.
	}
	return false, true
}

// awaitScriptEnd is for a script that ended while the agent did not answer. If it failed or hid a
// shortage of memory, and the agent stays away, its share is taken to have been too small.
func (s step) awaitScriptEnd() api.Reply {
	const growthTimeout = 45 * time.Second
	if !s.request.Failed && !meter.GaveUp(jobdir.For(s.runDir, s.request.JobID).Meter()) {
		return api.Reply{}
	}
	settings := site.Load(site.Path())
	ctx, stop := s.whileJobRuns(settings) // Slurm drains the node over a cancelled step that lingers.
	defer stop()
	for deadline := time.Now().Add(settings.AgentWait); time.Now().Before(deadline) && ctx.Err() == nil; time.Sleep(time.Second) {
		if reply, err := s.ask(ctx, growthTimeout); reply.Waiting != "" {
			deadline = time.Now().Add(settings.AgentWait + time.Second)
		} else if err == nil {
			return reply
		}
	}
	stop()
	if _, sentBack := s.withoutAgent(settings); sentBack {
		return api.Reply{Lines: []string{"the script failed, or ran out of GPU memory, while the agent on this node was down. In case its share was too small, it starts again with 100% of a GPU."}}
	}
	return api.Reply{}
}
