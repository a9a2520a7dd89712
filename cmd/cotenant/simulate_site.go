package main

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"cotenant/agent/advice"
	"cotenant/agent/pack/profile"
	"cotenant/agent/pack/replay"
	"cotenant/agent/pack/speed"
	"cotenant/agent/share"
	"cotenant/cmd/fleet"
	"cotenant/cmd/text"
)

// manyJobs is how many it takes for a replay to say that it is slow.
const manyJobs = 50_000

// siteTrace turns a site's records into jobs to replay.
type siteTrace struct {
	busy   *speed.Use // assumed where there is no record; nil for none
	memory uint64     // likewise

	placed                 []placedJob
	places                 map[place]place // one copy of each, which keeps no row alive
	users                  userNumbers
	jobs, skipped, assumed int
	overstated             int // jobs whose busy share is only known at its highest
}

// userNumbers stand in for uids, which a dump from another host does not give.
type userNumbers map[fleet.Text]int

func (u userNumbers) of(user fleet.Text) int {
	if _, seen := u[user]; !seen {
		u[fleet.Text(strings.Clone(string(user)))] = len(u)
	}
	return u[user]
}

func (f *replayFlags) newSiteTrace() (*siteTrace, error) {
	trace := &siteTrace{users: userNumbers{}, places: map[place]place{}}
	if f.busy != "" {
		busy, err := share.ParsePercent(f.busy)
		if err != nil {
			return nil, fmt.Errorf("--assume-busy: %w", err)
		}
		trace.busy = &speed.Use{Busy: busy}
	}
	if f.jobMemory != "" {
		var err error
		if trace.memory, err = share.ParseSize(f.jobMemory); err != nil {
			return nil, fmt.Errorf("--assume-memory: %w", err)
		}
	}
	return trace, nil
}

func (f *replayFlags) replaySite(cmd *cobra.Command) (replay.Report, error) {
	gpuMemory, err := parseGPUMemory("--gpu-memory", f.gpuMemory)
	if err != nil {
		return replay.Report{}, err
	}
	trace, err := f.newSiteTrace()
	if err != nil {
		return replay.Report{}, err
	}
	source, done, err := f.source.open(cmd)
	if err != nil {
		return replay.Report{}, err
	}
	defer done()
	if err := eachJob(cmd, source, fleet.Filter{}, trace.add); err != nil {
		return replay.Report{}, err
	}
	if trace.jobs > replay.MaxJobs {
		return replay.Report{}, fmt.Errorf("%s has more than %d jobs: dump a shorter time or one partition", source.DumpName, replay.MaxJobs)
	}
	shards := cmp.Or(source.ShardsPerGPU, 8)
	pools, err := f.sizePools(groupIntoPools(trace.placed, shards), replay.Site{GPUsPerNode: f.perNode, Shards: shards, Memory: gpuMemory})
	if err != nil {
		return replay.Report{}, err
	}
	if trace.jobs > manyJobs {
		fmt.Fprintf(cmd.ErrOrStderr(), "Replaying %s under each policy and at several sizes. This can take some minutes.\n", text.Count(trace.jobs, "job"))
	}
	report, err := replay.WhatIfPools(pools...)
	report.Assumptions = append(report.Assumptions,
		"Where the simulated wait is far from the real one, compare the rows only with each other. Real waits include limits, holds and dependencies, which the replay lacks, and it lets partitions with a node in common use all of each other's.",
		"One user's jobs of the same name are taken to be the same job, unless cotenant recorded what they ran. Every job may be requeued.",
		fmt.Sprintf("Nodes have %s. A GPU whose size was not recorded or given has %s.", text.Count(f.perNode, "GPU"), share.FormatSize(gpuMemory)))
	if trace.assumed > 0 {
		report.Assumptions = append(report.Assumptions, fmt.Sprintf(
			"For %s the busy share or the memory is assumed (--assume-busy, --assume-memory). Assumed memory never varies, so it causes no restart.", text.Count(trace.assumed, "job")))
	}
	if trace.overstated > 0 {
		report.Assumptions = append(report.Assumptions, fmt.Sprintf(
			"For %s the busy share is Slurm's gres/gpuutil, which is the highest sample and not the mean. That understates the gain.", text.Count(trace.overstated, "job")))
	}
	if trace.skipped > 0 {
		report.Assumptions = append(report.Assumptions, fmt.Sprintf("%s had no start or no run time, and could not be replayed.", text.Count(trace.skipped, "job")))
	}
	return report, err
}

func (t *siteTrace) add(record fleet.Job) {
	switch {
	case record.GRES == share.GuestGRES: // It held no GPU.
		return
	case record.Start == nil || record.Elapsed == nil || *record.Elapsed <= 0:
		t.skipped++
		return
	}
	if t.jobs++; t.jobs > replay.MaxJobs {
		return
	}
	at, start := placeOf(record), record.Start.Unix()
	if _, seen := t.places[at]; !seen {
		kept := at.clone()
		t.places[kept] = kept
	}
	job := placedJob{place: t.places[at], start: start, end: start + int64(math.Ceil(*record.Elapsed)), waited: record.Waited()}
	switch {
	case record.GPUs != nil:
		job.gpus = *record.GPUs
	case record.Shards != nil && record.GRES == "shard":
		job.shards = *record.Shards
	}
	job.Job = replay.Job{Identity: t.identity(record), Submit: float64(start), Seconds: *record.Elapsed, GPUs: max(int(math.Ceil(job.gpus)), 1)}
	if job.waited != nil {
		job.Submit -= *job.waited
	}
	allocations, usage := record.Allocations(), record.Usage()
	if run := record.StandIn(0); run != nil && len(record.Runs) == 0 {
		allocations, usage = run.Allocations, run.Usage
	}
	for _, held := range allocations {
		if job.memory = cmp.Or(job.memory, held.GPUMemory); held.GRES == "shard" {
			job.recordedPerGPU = held.CountPerGPU
		}
	}
	if t.addUse(&job.Job, usage); job.CanShare() && usage.BusySource == "sacct" {
		t.overstated++
	}
	t.placed = append(t.placed, job)
}

// identity lets a name stand for what the job runs, unless it is one that unrelated jobs have.
func (t *siteTrace) identity(record fleet.Job) profile.Identity {
	id := profile.IdentityOf(share.Job{UID: t.users.of(record.User), Name: strings.Clone(string(record.Name)), DisplayID: strings.Clone(record.DisplayID)})
	switch {
	case len(record.Runs) > 0 && record.Runs[0].Work != "":
		id.Work = strings.Clone(record.Runs[0].Work)
	case slices.ContainsFunc(id.Keys(), func(key profile.Key) bool { return key.Level() == profile.ByName }):
		id.Work = id.Name
	}
	return id
}

// addUse takes out the time that the job is known to have waited for neighbours.
func (t *siteTrace) addUse(job *replay.Job, usage share.Usage) {
	elapsed := job.Seconds
	if usage.Kernels != nil && usage.Kernels.KnownWait() < elapsed {
		job.Seconds -= usage.Kernels.KnownWait()
	}
	job.Use, job.Memory = t.busy, t.memory
	hasBusy, hasMemory := advice.Covers(usage.GPUBusy, elapsed), advice.Covers(usage.GPUMemory, elapsed) && advice.MemoryPeak(usage) != nil
	if hasBusy {
		job.Use = &speed.Use{Busy: min(usage.GPUBusy.Mean*elapsed/job.Seconds, 1)}
	}
	if hasMemory {
		job.Memory = uint64(max(usage.GPUMemory.Peak, *advice.MemoryPeak(usage), 1))
	}
	if job.CanShare() && (!hasBusy || !hasMemory) {
		t.assumed++
	}
}
