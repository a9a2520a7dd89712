package fleet

import (
	"cmp"
	"context"
	"slices"
	"sort"
	"strconv"
	"strings"
	"time"

	"cotenant/agent/share"
	"cotenant/agent/slurm"
)

// newJob joins Slurm's record, which may be nil, with the runs on its nodes, of which there may be none.
func (s *Source) newJob(ctx context.Context, record *slurm.Record, runs []share.Run) Job {
	if record == nil {
		record = recordOf(runs, s.Now)
	}
	// One allocation holds what the job points to, and does not keep the record's batch alive.
	facts := &struct {
		submit, start, end time.Time
		id                 uint32
		held               slurm.TRES
	}{record.Submit, record.Start, record.End, record.JobID, record.Alloc}
	job := Job{
		JobID: nonZero(&facts.id), DisplayID: record.DisplayID, Cluster: Text(record.Cluster), Name: Text(record.Name),
		User: Text(record.User), Account: Text(record.Account), Partition: Text(record.Partition), QOS: Text(record.QOS),
		State: Text(record.State), Submit: nonZero(&facts.submit), Start: nonZero(&facts.start), End: nonZero(&facts.end),
		Elapsed: record.ElapsedSeconds, GPUType: Text(record.Alloc.GPUType), CPUs: nonZero(&facts.held.CPUs),
		NodeList: Text(record.NodeList), MissingNodes: []string{}, Runs: runs, NodeCount: record.Alloc.Nodes, typedGPUs: record.GPUsByType(),
	}
	switch held := &facts.held; {
	case held.GPUs > 0:
		job.GRES, job.GPUs = "gpu", new(float64(held.GPUs))
	case held.Shards > 0:
		job.GRES, job.Shards = "shard", &held.Shards
	case held.MPS > 0:
		job.GRES, job.Shards = "mps", &held.MPS
	case held.Guest:
		job.GRES = share.GuestGRES
	}
	perGPU := s.ShardsPerGPU
	if len(runs) == 0 {
		job.SacctBusy, job.otherPeak, job.otherHeld = record.GPUBusy, record.GPUMemoryPeak, record.GPUMemoryHeld
		job.otherSource = cmp.Or(record.UseSource, "sacct")
		if perGPU == 0 && s.Dump == nil && job.GRES == "shard" && job.State == Running {
			perGPU = s.shardsNow(ctx, record)
		}
	} else {
		perGPU = job.addRuns()
	}
	if job.GRES == share.GuestGRES {
		job.GPUs = new(0.0) // It holds nothing.
	}
	if job.GPUs == nil && job.Shards != nil && perGPU > 0 && (job.GRES == "shard" || len(runs) > 0) {
		job.GPUs = new(float64(*job.Shards) / float64(perGPU))
	}
	return job
}

// addRuns fills in what the nodes know, and returns the shards that one of their GPUs has.
func (j *Job) addRuns() (perGPU int) {
	slices.SortFunc(j.Runs, func(a, b share.Run) int { return cmp.Compare(a.Node, b.Node) })
	var gpus float64
	var count, cpus int
	var nodes []string
	for r := range j.Runs {
		run := &j.Runs[r]
		if len(run.Nodes) > len(nodes) {
			nodes = run.Nodes
		}
		for i, allocation := range run.Allocations {
			gpus, count, perGPU = gpus+allocation.Share, count+allocation.Count, allocation.CountPerGPU
			j.GRES, j.GPUType = allocation.GRES, cmp.Or(j.GPUType, Text(allocation.GPUType), Text(allocation.GPUName))
			if i == 0 {
				cpus += allocation.CPUs
			}
		}
	}
	if len(nodes) == 0 && j.NodeCount > len(j.Runs) {
		nodes, _ = slurm.ExpandHosts(string(j.NodeList))
	}
	for _, node := range nodes {
		if _, found := sort.Find(len(j.Runs), func(i int) int { return cmp.Compare(node, j.Runs[i].Node) }); !found {
			j.MissingNodes = append(j.MissingNodes, node)
		}
	}
	j.JobID, j.Start = cmp.Or(j.JobID, nonZero(&j.Runs[0].JobID)), cmp.Or(j.Start, nonZero(&j.Runs[0].Start))
	if j.Complete() && gpus > 0 {
		j.GPUs = new(gpus)
		if j.CPUs == nil && cpus > 0 {
			j.CPUs = new(cpus)
		}
		if j.GRES != "gpu" && orZero(j.Shards) != count {
			j.Shards = new(count)
		}
	}
	return perGPU
}

// recordOf stands in for sacct.
func recordOf(runs []share.Run, now time.Time) *slurm.Record {
	first := runs[0]
	record := &slurm.Record{
		Cluster: first.Cluster, JobID: first.JobID, DisplayID: cmp.Or(first.DisplayID, strconv.Itoa(int(first.JobID))),
		Name: first.Name, User: first.User, Account: first.Account, Partition: first.Partition, QOS: first.QOS,
		State: string(Ended), NodeList: cmp.Or(strings.Join(first.Nodes, ","), first.Node), Submit: first.Submit, Start: first.Start,
	}
	for _, run := range runs {
		if run.End == nil {
			record.State, record.End = string(Running), time.Time{}
			break
		}
		if run.End.After(record.End) {
			record.End = *run.End
		}
	}
	record.ElapsedSeconds = new(max(cmp.Or(record.End, now).Sub(record.Start).Seconds(), 0))
	return record
}
