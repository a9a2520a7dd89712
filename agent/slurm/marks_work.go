package slurm

import (
	"context"
	"fmt"
	"math"
	"strconv"
	"time"

	"cotenant/agent/share"
)

// noLimit is what backfill writes as the limit of a job that has none.
const noLimit = 365 * 24 * time.Hour

// MarkedWork is what the filter found of a job that has a share, or that a policy would size.
// etc/cotenant_work.lua writes it.
type MarkedWork struct {
	ID string // the digest of what it runs
	By share.Sizer
	// Most is the largest count that its policy and QOS allow; 0 if they set none.
	Most int

	// The rest is there only for a job whose size we may change.
	Restartable bool
	PerGPU      int     // the count of a whole GPU
	Count       int     // what the filter gave it
	GPUMemory   uint64  // what is free on the smallest GPU that it can get; 0 if its pending tasks cannot be resized
	Least       float64 // the smallest share that it may be given
	// CPUs and HostMiB are what it has with a whole GPU. They are 0 if they do not change with its share.
	CPUs, HostMiB int
	Limited       bool // a limit of its QOS or association counts what a resize changes

	TrialCount int // what a dry run would have given it; 0 for a whole GPU
	TrialMiB   int // the GPU memory of that
}

func parseWork(text string) MarkedWork {
	values := markedValues(text)
	number := func(key string) int {
		value, _ := strconv.Atoi(values[key])
		return max(value, 0)
	}
	least, _ := strconv.ParseFloat(values["least"], 64)
	return MarkedWork{
		ID: values["id"][:min(len(values["id"]), 32)], By: share.Sizer(values["by"][:min(len(values["by"]), 32)]), Most: number("most"),
		Restartable: values["restart"] != "", PerGPU: number("of"), Count: number("count"), GPUMemory: uint64(number("gpu_mib")) * share.MiB, Least: least,
		CPUs: number("cpus"), HostMiB: number("mib"), Limited: values["limited"] != "",
		TrialCount: number("trial"), TrialMiB: number("trial_mib"),
	}
}

// Sizing is the part of the mark that stays in a run's record.
func (j Job) Sizing() share.Sizing {
	work := j.Marks.Work
	sizing := share.Sizing{By: work.By, Most: work.Most, Restarts: j.Growths()}
	if j.Limit != noLimit {
		sizing.AskedSeconds = j.Limit.Seconds()
	}
	if work.TrialCount > 0 && work.PerGPU > 0 {
		sizing.TrialShare, sizing.TrialMemory = float64(work.TrialCount)/float64(work.PerGPU), uint64(work.TrialMiB)*share.MiB
	}
	return sizing
}

// MayRestartLarger tells whether the job holds a share that was chosen from its history, and could have a larger one.
func (j Job) MayRestartLarger() bool {
	work := j.Marks.Work
	return work.Restartable && j.Batch && j.HoldsShare() && j.GPUs[0].Count < work.PerGPU
}

// HostChanges give a pending job the CPUs and host memory that go with a count, and at least those named.
func (w MarkedWork) HostChanges(count, leastCPUs, leastMiB int) (changes []string) {
	part := func(whole, least int) int {
		return min(max(int(math.Floor(float64(whole*count)/float64(max(w.PerGPU, 1)))), least, 1), whole)
	}
	if w.CPUs > 0 {
		cpus := part(w.CPUs, leastCPUs)
		changes = append(changes, fmt.Sprint("CPUsPerTask=", cpus), fmt.Sprint("MinCPUsNode=", cpus), fmt.Sprint("NumCPUs=", cpus))
	}
	if w.HostMiB > 0 {
		changes = append(changes, fmt.Sprint("MinMemoryNode=", part(w.HostMiB, leastMiB)))
	}
	return changes
}

// Sparing keeps HostChanges from CPUs and memory that are above a whole GPU's, since somebody has raised those by hand.
func (w MarkedWork) Sparing(cpus, memoryMiB int) MarkedWork {
	if cpus > w.CPUs {
		w.CPUs = 0
	}
	if memoryMiB > w.HostMiB {
		w.HostMiB = 0
	}
	return w
}

// Enlarged gives a job that has been requeued a larger count with the CPUs and memory for it, and counts the restart.
func (j Job) Enlarged(count int) []string {
	return append(j.Marks.Work.Sparing(j.AskedCPUs, j.MemoryMiB).HostChanges(count, j.AskedCPUs, j.MemoryMiB), j.Resized(count), j.Grown(count))
}

// TrueMarks reads a job's marks in a way that its owner's text cannot imitate, as it can those of Job.
func (c Client) TrueMarks(ctx context.Context, job Job) (Marks, error) {
	rows, err := c.Queued(ctx, job.DisplayID)
	for _, row := range rows {
		if row.JobID == job.JobID {
			return row.Marks, nil
		}
	}
	if err == nil {
		err = fmt.Errorf("job %s: %w", job.DisplayID, ErrNoJob)
	}
	return Marks{}, err
}

// UpdateAs is Update with the rights of a user. Slurm exempts an admin's change from the job's limits.
func (c Client) UpdateAs(ctx context.Context, uid int, displayID string, changes ...string) error {
	_, err := c.run(ctx, "scontrol", append([]string{fmt.Sprint("--uid=", uid), "update", "JobId=" + displayID}, changes...)...)
	return err
}
