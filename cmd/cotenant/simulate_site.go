package main

import (
	"cmp"
	"fmt"
	"maps"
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
)

// siteTrace turns a site's records into jobs to replay.
type siteTrace struct {
	busy   *speed.Use // assumed where there is no record; nil for none
	memory uint64     // likewise

	jobs             []replay.Job
	users            userNumbers
	held             map[int64]float64 // the change in GPUs held at each second
	skipped, assumed int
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
	trace := &siteTrace{users: userNumbers{}, held: map[int64]float64{}}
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
	gpuMemory, err := share.ParseSize(f.gpuMemory)
	if err != nil || gpuMemory < share.GiB {
		return replay.Report{}, fmt.Errorf("--gpu-memory is %.40q: write a size of at least 1G", f.gpuMemory)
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
	gpus := cmp.Or(f.gpus, trace.peakGPUs())
	if len(trace.jobs) > replay.MaxJobs || gpus > maxReplayGPUs {
		return replay.Report{}, fmt.Errorf("%s has more than %d jobs or %d GPUs: dump a shorter time or one partition", source.DumpName, replay.MaxJobs, maxReplayGPUs)
	}
	site := replay.Site{Nodes: f.nodes(gpus), GPUsPerNode: f.perNode, Shards: cmp.Or(source.ShardsPerGPU, 8), Memory: gpuMemory}
	report, err := replay.WhatIf(site, trace.jobs)
	report.Assumptions = append(report.Assumptions, fmt.Sprintf(
		"%d jobs have an assumed busy share or memory (--assume-busy, --assume-memory). %d were left out for want of a start or a run time.",
		trace.assumed, trace.skipped))
	return report, err
}

func (t *siteTrace) add(record fleet.Job) {
	if record.Start == nil || record.Elapsed == nil || *record.Elapsed <= 0 {
		t.skipped++
		return
	}
	if len(t.jobs) > replay.MaxJobs {
		return
	}
	start, gpus := record.Start.Unix(), *cmp.Or(record.GPUs, new(1.0))
	t.held[start] += gpus
	t.held[start+int64(math.Ceil(*record.Elapsed))] -= gpus
	job := replay.Job{
		Identity: profile.Identity{UID: t.users.of(record.User), Name: strings.Clone(string(record.Name))},
		Submit:   float64(start) - *cmp.Or(record.Waited(), new(0.0)), Seconds: *record.Elapsed,
		GPUs: max(int(math.Ceil(gpus)), 1), Use: t.busy, Memory: t.memory,
	}
	usage := record.Usage()
	hasBusy, hasMemory := advice.Covers(usage.GPUBusy, job.Seconds), advice.Covers(usage.GPUMemory, job.Seconds)
	if hasBusy {
		job.Use = &speed.Use{Busy: min(usage.GPUBusy.Mean, 1)}
	}
	if hasMemory {
		job.Memory = uint64(max(usage.GPUMemory.Peak, *advice.MemoryPeak(usage), 1))
	}
	if job.GPUs == 1 && job.Use != nil && job.Memory > 0 && (!hasBusy || !hasMemory) {
		t.assumed++
	}
	t.jobs = append(t.jobs, job)
}

func (t *siteTrace) peakGPUs() int {
	var held, peak float64
	for _, second := range slices.Sorted(maps.Keys(t.held)) {
		held += t.held[second]
		peak = max(peak, held)
	}
	return max(int(math.Ceil(peak-1e-6)), 1)
}
