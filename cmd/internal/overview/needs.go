package overview

import (
	"cmp"
	"math"
	"slices"

	"cotenant/agent/share"
	"cotenant/agent/slurm"
)

// needs are what a job takes on each of its nodes.
type needs struct {
	gres    string // "gpu", "shard" or "mps"
	gpuType string // empty for any
	count   int
	perGPU  int // the shares that make a GPU, where that is known
	cpus    int
	mib     int // 0 where Slurm does not count host memory
	nodes   int
	minutes int // its time limit; 0 if Slurm chooses one
	bill    int // in one partition
}

func (n *node) hasCPUs(need needs) bool { return n.inWholeCores(need.cpus) <= n.FreeCPUs }

func (n *node) inWholeCores(cpus int) int {
	threads := max(n.Threads, 1)
	return (cpus + threads - 1) / threads * threads
}

func (n *node) hasMemory(need needs) bool { return need.mib <= n.FreeMemoryMiB || need.mib == 0 }

// shape is what the submit filter knows of a kind of GPU.
type shape struct {
	cores, threads, mib, gpus, perGPU int
	observed                          bool
}

func shapeOf(n *node, g *gpu) shape {
	return shape{n.Cores(), max(n.Threads, 1), n.MemoryMiB, len(n.gpus), g.shares(), g.Mode == share.Observed}
}

// host says what a job gets of cores and host memory if it asks for neither.
type host struct {
	slurm.MemoryRules
	perGPU            slurm.PerGPU
	countsMemory      bool
	filtered          bool // the submit filter is taken to be installed
	partitionCPUs     int
	mostCPUs, mostMiB int // by the asker's limits
}

func (o *Overview) hostRules(p slurm.Partition, limits quotas) host {
	site, perGPU := slurm.MemoryRulesOf(o.Settings), slurm.ParsePerGPU(o.Settings["JobDefaults"])
	h := host{
		MemoryRules: p.Memory, perGPU: slurm.PerGPU{CPUs: cmp.Or(p.PerGPU.CPUs, perGPU.CPUs), MiB: cmp.Or(p.PerGPU.MiB, perGPU.MiB)},
		countsMemory: o.setting("SelectTypeParameters", "memory"), filtered: o.setting("JobSubmitPlugins", "lua"),
		partitionCPUs: cmp.Or(p.MaxCPUsPerNode, math.MaxInt32), mostCPUs: limits.most("cpu"),
		mostMiB: min(limits.most("mem"), cmp.Or(p.Memory.MostPerNode, math.MaxInt32), cmp.Or(site.MostPerNode, math.MaxInt32)),
	}
	if h.PerCPU+h.PerNode == 0 {
		h.PerCPU, h.PerNode = site.PerCPU, site.PerNode
	}
	h.MostPerCPU = cmp.Or(h.MostPerCPU, site.MostPerCPU)
	return h
}

// bySlurm is the memory that Slurm itself gives a job with this many CPUs.
func (h host) bySlurm(cpus int, s shape) int {
	if !h.countsMemory {
		return 0
	}
	return cmp.Or(h.PerCPU*((cpus+s.threads-1)/s.threads*s.threads), h.PerNode, s.mib)
}

func (h host) forWholeGPU(s shape) (cpus, mib int) {
	cpus = max(h.perGPU.CPUs, 1)
	if h.countsMemory && h.perGPU.MiB > 0 {
		return cpus, h.perGPU.MiB
	}
	return cpus, h.bySlurm(cpus, s)
}

// forShare follows etc/cotenant_host.lua: a share gets its part of a GPU's cores and memory on the smallest kind.
func (h host) forShare(count int, kinds []shape) (cpus, mib int) {
	if !h.filtered || slices.ContainsFunc(kinds, func(s shape) bool { return s.observed }) {
		return 1, h.bySlurm(1, kinds[0])
	}
	const tolerance = 1e-9
	cpus, mib = math.MaxInt32, h.mostMiB
	for _, s := range kinds {
		if count > s.perGPU {
			continue
		}
		part, usable := float64(count)/float64(s.perGPU), min(float64(s.cores), float64(h.partitionCPUs)/float64(s.threads))
		whole := cmp.Or(float64(h.perGPU.CPUs)/float64(s.threads), usable/float64(s.gpus))
		cpus = min(cpus, max(min(int(whole*part+tolerance), int(usable), h.mostCPUs/s.threads), 1)*s.threads)
		mib = min(mib, s.mib, int(cmp.Or(float64(h.perGPU.MiB), float64(s.mib)/float64(s.gpus))*part))
	}
	if !h.countsMemory || h.PerCPU > 0 && h.perGPU.MiB == 0 && h.perGPU.CPUs > 0 {
		return cpus, h.bySlurm(cpus, kinds[0])
	}
	return cpus, max(min(mib, cmp.Or(h.MostPerCPU*cpus, mib)), 1)
}
