package cpu

import (
	"slices"

	"k8s.io/utils/cpuset"
)

// Want is what a job has and should get.
type Want struct {
	Allocated    []int // by Slurm, in its own numbering
	SlurmThreads int   // how many of those numbers make a core
	CoresAreCPUs bool  // The site counts a core as one CPU, however many threads it has.
	Cores        int   // the job's proportional part
	AskedCPUs    int   // what its request needs; a user who asked for more cores keeps them
	Near         cpuset.CPUSet
}

// Binding is the choice.
type Binding struct {
	CPUs  cpuset.CPUSet // kernel CPU numbers
	Count int           // in Slurm's CPUs; more than CPUs holds if the node declares more than it has
	Far   bool          // every chosen core is on another socket than the GPU
}

// Choose picks a job's cores from its allocation, nearest its GPU first.
func (t Topology) Choose(want Want) Binding {
	threads := max(want.SlurmThreads, 1)
	var cores []int
	held := map[int]int{}
	for _, id := range want.Allocated {
		if held[id/threads]++; held[id/threads] == 1 {
			cores = append(cores, id/threads)
		}
	}
	// Slurm folds CPUs that a node declares but lacks onto the real ones in the same way.
	physical := func(core int) Core { return t[core%len(t)] }
	slices.SortStableFunc(cores, func(a, b int) int {
		return t.distance(physical(a), want.Near) - t.distance(physical(b), want.Near)
	})

	binding := Binding{CPUs: cpuset.New()}
	for chosen, core := range cores {
		if chosen >= want.Cores && binding.Count >= want.AskedCPUs {
			break
		}
		binding.CPUs = binding.CPUs.Union(physical(core).Threads)
		if want.CoresAreCPUs {
			binding.Count++
		} else {
			binding.Count += held[core]
		}
	}
	binding.Far = len(cores) > 0 && t.distance(physical(cores[0]), want.Near) == 2
	return binding
}
