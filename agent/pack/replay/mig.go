package replay

import (
	"math"
	"slices"
	"sync"

	"cotenant/agent/internal/migguide"
	"cotenant/agent/mig"
	"cotenant/agent/pack/place"
	"cotenant/agent/share"
)

// Slurm's types for the two kinds of GPU.
const plainType, migType = "plain", "mig"

// a100 is how an A100 is cut, and the agent's policy for placing instances on it.
var a100 = sync.OnceValues(func() (*mig.Geometry, mig.Policy) {
	geometry, err := mig.NewGeometry(migguide.A100(), false)
	if err != nil {
		panic(err)
	}
	return geometry, mig.KeepRoom(geometry)
})

// jobCores is what every job asks for with each GPU or share.
const jobCores = 2

// newNodes makes nodes of two sockets whose GPUs have Cores=, and enough cores for a job on every shard.
// It puts the last GPU of each of the first nodes in MIG mode.
func newNodes(site Site, migGPUs int) []place.Node {
	nodes := make([]place.Node, site.Nodes)
	plain := place.GPU{Type: plainType, Shards: site.Shards, Free: site.Shards}
	plain.Site.MPSIsSafe = slices.Contains(site.Modes, share.MPS)
	for n := range nodes {
		nodes[n].GPUs = slices.Repeat([]place.GPU{plain}, site.GPUsPerNode)
		for i := range nodes[n].GPUs {
			nodes[n].GPUs[i].Socket = 1 + 2*i/site.GPUsPerNode
		}
		cores := jobCores * site.Shards * site.GPUsPerNode
		perSocket := int16(min(cores, math.MaxInt16/2))
		nodes[n].MilliCPUs, nodes[n].Sockets = 1000*cores, place.Sockets{Count: 2, Free: place.Cores{perSocket, perSocket}}
		if gpu := &nodes[n].GPUs[site.GPUsPerNode-1]; n < migGPUs {
			gpu.Type, gpu.Mode, gpu.MIGFits = migType, share.MIG, migFits(nil)
		}
	}
	return nodes
}

func layoutOf(jobs []*running) (layout mig.Layout) {
	for _, job := range jobs {
		layout = layout.With(job.instance)
	}
	return layout
}

// migFits lists the sizes that have a placement beside these jobs.
func migFits(jobs []*running) (sizes []int) {
	geometry, _ := a100()
	for _, size := range geometry.Fits(layoutOf(jobs)) {
		sizes = append(sizes, size.Slices)
	}
	return sizes
}

// instanceFor must be given a size that fits.
func instanceFor(size int, beside []*running) mig.Placement {
	geometry, policy := a100()
	return geometry.Rank(policy, layoutOf(beside), size)[0]
}

// sliceSize is the size of instance to which the submit filter rounds a count of shards up.
func sliceSize(shards int) int {
	geometry, _ := a100()
	size, _ := geometry.RoundUp(shards) // no count is above the whole GPU
	return size.Slices
}

// onSlices gives true speeds on MIG instances, as they were measured. A job that was not run on so
// small an instance gets its part of the speed on the next larger one.
func onSlices(jobs []*running) []float64 {
	const allCompute = 7
	speeds := make([]float64, len(jobs))
	for i, job := range jobs {
		compute := job.instance.Profile.ComputeSlices
		speeds[i] = float64(compute) / allCompute
		for larger := allCompute; larger >= compute; larger-- {
			if measured, ok := job.onSlice[larger]; ok {
				speeds[i] = min(measured*float64(compute)/float64(larger), 1)
			}
		}
	}
	return speeds
}
