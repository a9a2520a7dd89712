package overview

import (
	"cmp"
	"math"
	"slices"

	"cotenant/agent/share"
	"cotenant/agent/slurm"
	"cotenant/agent/summary"
)

// Statuses describes each node that has published its GPUs, with the jobs whose figures have come from it.
// It also returns, for each node, the running jobs of which none have. Those have no GPU's UUID.
func (o *Overview) Statuses() (statuses []share.Status, unreported []share.JobStatus) {
	byGPU, index := map[[2]string]*share.GPUStatus{}, map[string]*node{}
	var nodes []*node
	for _, n := range o.gpuNodes(0) {
		if n.Offer == nil {
			continue
		}
		status := share.Status{Node: n.Name, Time: o.Now, Driver: n.Offer.Driver, GPUs: make([]share.GPUStatus, len(n.gpus))}
		for i := range n.gpus {
			status.GPUs[i] = n.describe(&n.gpus[i])
			byGPU[[2]string{n.Name, n.gpus[i].UUID}] = &status.GPUs[i]
		}
		statuses, nodes, index[n.Name] = append(statuses, status), append(nodes, n), n
	}
	spansGPUs := map[uint32]bool{}
	for i := range o.Jobs {
		job := &o.Jobs[i]
		if job.Pending() || job.State == "COMPLETING" {
			continue
		}
		marks, _ := summary.DecodeLive(job.AdminComment, false) // A job whose mark is damaged is one that has not reported.
		for _, name := range hostsOf(job.NodeList) {
			status := share.JobStatus{
				JobID: job.JobID, DisplayID: job.DisplayID, UID: job.UID, User: job.User, Account: job.Account,
				Partition: job.Partitions, Name: job.Name, Start: job.Start, Paused: whyPaused(job),
			}
			at := slices.IndexFunc(marks, func(m summary.Live) bool { return m.Run.Node == name && m.Run.Restart == job.Restart })
			if at >= 0 && place(status, &marks[at], byGPU) {
				spansGPUs[job.JobID] = len(marks[at].Run.Allocations) > 1
			} else if n := index[name]; n != nil && (job.HoldsGPU() || job.IsGuest()) {
				status.Allocation = n.guessHolding(job, o.needsOf(job))
				unreported = append(unreported, status)
			}
		}
	}
	for i, n := range nodes {
		for g := range n.gpus {
			sumJobs(&statuses[i].GPUs[g], spansGPUs, n.gpus[g].hasGuest)
		}
	}
	return statuses, unreported
}

func whyPaused(job *slurm.Listed) string {
	switch {
	case job.State == "SUSPENDED" || job.State == "STOPPED":
		return "suspended"
	case WaitsForMIG(job):
		return "waits for MIG"
	default:
		return ""
	}
}

func (n *node) describe(g *gpu) share.GPUStatus {
	status := share.GPUStatus{
		Node: n.Name, UUID: g.UUID, Name: g.Name, Type: g.Type, Device: g.Device, Mode: "idle", Shards: g.Shards,
		MemoryBytes: cmp.Or(g.Bytes, g.Free), MIGInstances: slices.Clone(g.MIGInstances), MIGFits: g.MIGRoom,
	}
	if !n.unsure || g.whole {
		status.Held = new(g.held())
	}
	switch {
	case g.isMIG():
		status.Mode = string(share.MIG)
	case g.whole:
		status.Mode = string(share.Whole)
	case g.taken > 0:
		status.Mode = "shared"
	case g.hasGuest:
		status.Mode = string(share.Guest)
	}
	return status
}

// place puts a job on its GPUs, and tells whether it found them.
func place(status share.JobStatus, mark *summary.Live, byGPU map[[2]string]*share.GPUStatus) (found bool) {
	status.Now, status.IdleSeconds = &mark.Recent, mark.Run.Usage.IdleSeconds
	if status.Paused != "" { // Its last figures may be from before.
		status.Now.GPUBusy, status.Now.GPUUsed, status.Now.CPUCores = nil, nil, nil
	}
	status.Visit, status.Hosting = mark.Run.Usage.Visit, mark.Run.Usage.Hosting
	for _, held := range mark.Run.Allocations {
		gpu := byGPU[[2]string{held.Node, held.GPUUUID}]
		if gpu == nil {
			continue
		}
		status.Allocation, found = held, true
		if gpu.Jobs = append(gpu.Jobs, status); gpu.Mode == "shared" && held.Mode != share.Guest {
			gpu.Mode = string(held.Mode)
		}
		for i, instance := range gpu.MIGInstances {
			if mark.MIGStart != nil && instance.Start == int(*mark.MIGStart) && instance.State == "in use" {
				gpu.MIGInstances[i].JobID = new(status.JobID)
			}
		}
	}
	return found
}

// guessHolding is what a job holds on a node by Slurm's word alone. For whole GPUs, Share counts them.
func (n *node) guessHolding(job *slurm.Listed, need needs) share.Allocation {
	if job.IsGuest() {
		return share.Allocation{Node: n.Name, Mode: share.Guest, GRES: share.GuestGRES, MemoryLimit: new(job.GuestMemory()), CPUs: need.cpus}
	}
	held := share.Allocation{Node: n.Name, GPUType: need.gpuType, GRES: need.gres, Count: need.count, CountPerGPU: 1, CPUs: need.cpus}
	at := max(slices.IndexFunc(n.gpus, func(g gpu) bool { return g.Type == need.gpuType }), 0)
	if held.GPUMemory = n.gpus[at].Bytes; need.gres != "gpu" {
		held.CountPerGPU = max(n.gpus[at].shares(), need.count)
		if limit := n.gpus[at].memoryFor(need.count); limit > 0 {
			held.MemoryLimit = &limit
		}
	}
	held.Share = float64(held.Count) / float64(held.CountPerGPU)
	return held
}

// sumJobs gives a GPU the sums of its jobs' figures, if all its jobs are there and each figure is for this GPU alone.
// The GPU's own load is not published, since it would tell anyone what its jobs do.
func sumJobs(gpu *share.GPUStatus, spansGPUs map[uint32]bool, hasGuest bool) {
	var held float64
	lacksGuest := hasGuest
	busy, memory := new(0.0), new(0.0)
	for _, job := range gpu.Jobs {
		if spansGPUs[job.JobID] {
			return
		}
		lacksGuest = lacksGuest && job.Mode != share.Guest
		held, busy, memory = held+job.Share, plus(busy, job.Now.GPUUsed), plus(memory, job.Now.GPUMemory)
	}
	if len(gpu.Jobs) == 0 || lacksGuest || gpu.Held == nil || math.Abs(held-*gpu.Held) > 1e-6 {
		return
	}
	if gpu.MemoryUsed = memory; busy != nil {
		gpu.Busy = new(min(*busy, 1))
	}
}

// plus is unknown if either is.
func plus(a, b *float64) *float64 {
	if a == nil || b == nil {
		return nil
	}
	return new(*a + *b)
}
