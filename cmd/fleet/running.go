package fleet

import (
	"context"
	"fmt"
	"slices"
	"time"

	"cotenant/agent/share"
	"cotenant/agent/slurm"
	"cotenant/agent/summary"
)

// liveTimeout is how long a busy slurmctld may take over the running jobs, where no agent could answer instead.
const liveTimeout = 15 * time.Second

// runningJobs adds what squeue shows of running jobs to sacct's records: the figures that their nodes
// have published, and the jobs that accounting lacks. It asks once, and only if that could add something.
type runningJobs struct {
	source  *Source
	filter  Filter
	timeout time.Duration
	use     recordUser

	jobs       map[uint32]*slurm.Listed // nil until squeue has been asked
	hadRecords bool
}

func (r *runningJobs) list(ctx context.Context) map[uint32]*slurm.Listed {
	if r.jobs != nil {
		return r.jobs
	}
	var ids []string
	for _, id := range r.filter.IDs {
		ids = append(ids, fmt.Sprint(id.Number))
	}
	ctx, cancel := context.WithTimeout(ctx, r.timeout)
	defer cancel()
	// The records answer without squeue, so its errors are dropped.
	var listed []slurm.Listed
	if client := (slurm.Client{BinDir: r.source.Site.SlurmBinDir}); r.filter.Running || len(ids) == 1 {
		listed, _ = client.List(ctx, slices.Compact(ids)...)
	} else {
		listed, _ = client.RunningOf(ctx, r.filter.Users)
	}
	r.jobs = map[uint32]*slurm.Listed{}
	for i := range listed {
		r.jobs[listed[i].JobID] = &listed[i]
	}
	return r.jobs
}

// add passes on one of sacct's records.
func (r *runningJobs) add(ctx context.Context, record *slurm.Record, runs []share.Run) {
	// slurmdbd makes a stand-in for a job whose first step it hears of before its start.
	if record.State == "PENDING" && !record.Start.IsZero() && r.list(ctx)[record.JobID] != nil {
		return
	}
	started := !record.Start.IsZero() && record.State != "PENDING"
	r.hadRecords = r.hadRecords || started && !mayRunAgain(record.State)
	if started && record.End.IsZero() {
		if job := r.list(ctx)[record.JobID]; job != nil && len(runs) == 0 {
			runs = r.runsOf(job)
		}
		delete(r.jobs, record.JobID)
	}
	r.use(record, runs)
}

// flush passes on the running jobs of which sacct had no record. It tells whether squeue showed any job.
func (r *runningJobs) flush(ctx context.Context) (found bool) {
	if r.hadRecords && r.jobs == nil {
		return false
	}
	for _, job := range r.list(ctx) {
		if found = true; job.Pending() || job.State == "COMPLETING" { // Only its node knows when it ended.
			continue
		}
		r.use(&slurm.Record{
			Cluster: job.Cluster, JobID: job.JobID, DisplayID: job.DisplayID, Name: job.Name, User: job.User, Account: job.Account,
			Partition: job.Partitions, QOS: job.QOS, State: job.State, NodeList: job.NodeList, Submit: job.Submit, Start: job.Start,
			ElapsedSeconds: new(max(r.source.Now.Sub(job.Start).Seconds(), 0)),
			Alloc: slurm.TRES{
				CPUs: job.CPUs, Nodes: job.NodeCount, Memory: job.Memory, GPUType: job.GPUType,
				GPUs: job.GPUs * job.NodeCount, Shards: job.Shards * job.NodeCount, MPS: job.MPS * job.NodeCount, Guest: job.IsGuest(),
			},
		}, r.runsOf(job))
	}
	return found
}

func (r *runningJobs) runsOf(job *slurm.Listed) (runs []share.Run) {
	marks, err := summary.DecodeLive(job.AdminComment, r.filter.Detail)
	if err != nil {
		r.source.warn(fmt.Sprintf("job %s: %v", job.DisplayID, err))
	}
	nodes, _ := slurm.ExpandHosts(job.NodeList)
	for _, mark := range marks {
		if mark.Run.Restart == job.Restart && mark.Run.JobID == job.JobID {
			mark.Run.Nodes, mark.Run.AsOf = nodes, mark.Recent.Time
			runs = append(runs, mark.Run)
		}
	}
	return runs
}

// MeasuredAt is the time of a running job's oldest figures, if they came through Slurm. Otherwise it is nil.
func (j Job) MeasuredAt() (oldest *time.Time) {
	for i := range j.Runs {
		if at := &j.Runs[i].AsOf; !at.IsZero() && (oldest == nil || at.Before(*oldest)) {
			oldest = at
		}
	}
	return oldest
}

// MeasuredSeconds is how much of the job its figures could cover: all that has elapsed, or up to MeasuredAt.
func (j Job) MeasuredSeconds() *float64 {
	if at := j.MeasuredAt(); at != nil && j.Start != nil {
		return new(max(at.Sub(*j.Start).Seconds(), 0))
	}
	return j.Elapsed
}
