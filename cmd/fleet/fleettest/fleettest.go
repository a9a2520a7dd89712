// Package fleettest makes up runs and dumps for tests and benchmarks. Nothing in it was measured.
package fleettest

import (
	"bufio"
	"fmt"
	"io"
	"math/rand/v2"
	"strconv"
	"time"

	"cotenant/agent/share"
	"cotenant/agent/summary"
)

// Header is that of the rows that Row writes.
const Header = "JobID|JobIDRaw|JobName|Cluster|User|Account|Partition|State|Submit|Start|End|ElapsedRaw|NodeList|AllocTRES|AdminComment"

// Epoch is when a Spec's offset counts from.
var Epoch = time.Date(2026, 3, 1, 0, 0, 0, 0, time.UTC)

// Spec describes a run on a GPU of 80 GiB and 8 shards.
type Spec struct {
	ID             uint32
	Node           string // n1 if empty
	GPU            int
	Shards         int // 0 for the whole GPU
	Mode           share.Mode
	Offset, Length time.Duration
	Busy           float64 // negative if it is not measured
	MemoryGiB      float64
}

const gpuName = "NVIDIA A100-SXM4-80GB"

func gpuUUID(node string, gpu int) string {
	return fmt.Sprintf("GPU-%08x-%s-4d2e-9c1b-0123456789ab", gpu, node)
}

// Run samples a steady run 16 times.
func Run(spec Spec) share.Run {
	if spec.Node == "" {
		spec.Node = "n1"
	}
	start := Epoch.Add(spec.Offset)
	held := share.Allocation{
		Node: spec.Node, GPUUUID: gpuUUID(spec.Node, spec.GPU), GPUName: gpuName,
		GPUType: "a100", GPUMemory: 80 * share.GiB, Mode: share.Whole, GRES: "gpu", Count: 1, CountPerGPU: 1, Share: 1,
		Cap: share.Uncapped, ComputeLimit: 1, CPUs: 8, CPUList: "0-7",
	}
	if spec.Shards > 0 {
		held.GRES, held.Count, held.CountPerGPU, held.Share = "shard", spec.Shards, 8, float64(spec.Shards)/8
		held.MemoryLimit, held.CPUs = new(uint64(spec.Shards)*10*share.GiB-512*share.MiB), spec.Shards
		held.Mode, held.Cap, held.Reason = share.Timeslice, share.Elastic, "the default"
		if spec.Mode == share.MPS {
			held.Mode, held.Cap, held.ComputeLimit = share.MPS, share.Fixed, held.Share
		}
	}
	run := share.Run{
		Job: share.Job{
			Key: share.Key{Cluster: "example", JobID: spec.ID, Start: start}, DisplayID: strconv.Itoa(int(spec.ID)), User: "ada",
			Account: "physics", Partition: "gpu", Name: "train", Submit: start.Add(-time.Minute), Nodes: []string{spec.Node},
		},
		Node: spec.Node, End: new(start.Add(spec.Length)), Request: share.Request{Mode: share.Auto}, Allocations: []share.Allocation{held},
	}
	for i := range 16 {
		sample := share.Sample{
			Time: start.Add(spec.Length * time.Duration(i+1) / 16), Seconds: spec.Length.Seconds() / 16,
			GPUMemory: new(spec.MemoryGiB * float64(share.GiB)), CPUCores: new(0.7 * float64(held.CPUs)), RSS: new(float64(share.GiB)),
		}
		if spec.Busy >= 0 {
			run.Usage.BusySource = "interposer"
			sample.GPUBusy, sample.GPUUsed = &spec.Busy, new(spec.Busy*held.ComputeLimit)
			sample.Watts = new(60*held.Share + 300**sample.GPUUsed)
		}
		run.Usage.Add(start, sample)
	}
	return run
}

// Guest is a guest's run on a GPU that others held throughout.
func Guest(spec Spec) share.Run {
	run := Run(spec)
	held, seconds := &run.Allocations[0], spec.Busy*spec.Length.Seconds()
	held.Mode, held.GRES, held.Count, held.Share, held.MemoryLimit = share.Guest, share.GuestGRES, 0, 0, new(10*share.GiB)
	run.Usage.Visit = &share.Visit{GPUSeconds: seconds, GainedSeconds: seconds, OwnersLostSeconds: seconds / 100}
	return run
}

// Row is the line that sacct would print for a job that ended, with the summaries of these runs.
func Row(runs ...share.Run) string {
	run, comment := runs[0], ""
	for _, run := range runs {
		comment = summary.Merge(comment, run)
	}
	held, nodes := run.Allocations[0], run.Nodes[0]
	for _, node := range run.Nodes[1:] {
		nodes += "," + node
	}
	return fmt.Sprintf("%s|%d|%s|%s|%s|%s|%s|COMPLETED|%d|%d|%d|%.0f|%s|cpu=%d,gres/%s=%d,mem=32G,node=%d|%s",
		run.DisplayID, run.JobID, run.Name, run.Cluster, run.User, run.Account, run.Partition, run.Submit.Unix(), run.Start.Unix(), run.End.Unix(),
		run.End.Sub(run.Start).Seconds(), nodes, held.CPUs*len(run.Nodes), held.GRES, held.Count*len(run.Nodes), len(run.Nodes), comment)
}

// Each makes up the jobs of 64 GPUs, of which a quarter are held whole. The same count gives the same jobs.
func Each(count int, visit func(share.Run)) {
	random := rand.New(rand.NewPCG(1, 2))
	var free [64][4]time.Duration // when each quarter of each GPU is next free
	for id := range uint32(count) {
		gpu, quarter := random.IntN(len(free)), random.IntN(4)
		spec := Spec{
			ID: id + 1, Node: fmt.Sprint("n", gpu/8+1), GPU: gpu, Shards: 1 + random.IntN(2), Length: time.Duration(60+random.IntN(7200)) * time.Second,
			Busy: random.Float64() * random.Float64() / 3, MemoryGiB: 1 + 8*random.Float64(),
		}
		switch gpu % 4 {
		case 0:
			quarter, spec.Shards, spec.Length, spec.Busy = 0, 0, spec.Length/4/time.Second*time.Second, random.Float64()
		case 1:
			spec.Mode, spec.Busy = share.MPS, spec.Busy*2
		}
		spec.Offset = free[gpu][quarter] + time.Duration(random.IntN(300))*time.Second
		free[gpu][quarter] = spec.Offset + spec.Length
		run, user := Run(spec), int(random.ExpFloat64()*30)
		run.User, run.Account = fmt.Sprint("user", user), []string{"physics", "biology", "chemistry", "vision", "language"}[user%5]
		if spec.Shards > 0 {
			seconds := spec.Length.Seconds()
			run.Usage.Kernels = &share.Kernels{
				Launches: uint64(seconds * 900), LaunchRate: 900, BusySeconds: seconds * spec.Busy, WaitedSeconds: new(seconds * spec.Busy / 4),
				MemoryPeak: uint64(run.Usage.GPUMemory.Peak), Bursts: share.Histogram{10: 4000, 11: 90000, 12: 700}, Gaps: share.Histogram{14: 94000, 15: 700},
			}
		}
		visit(run)
	}
}

// WriteDump writes the jobs of Each, every one with its summary.
func WriteDump(out io.Writer, count int) error {
	buffered := bufio.NewWriter(out)
	fmt.Fprintln(buffered, Header)
	Each(count, func(run share.Run) { fmt.Fprintln(buffered, Row(run)) })
	return buffered.Flush()
}
