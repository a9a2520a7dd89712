// Package place ranks nodes for a pending job. It chooses only the node: the GPU is the one that
// Slurm's own rule will pick there. It does no I/O, and the same state gives the same ranking.
package place

import (
	"slices"
	"strings"

	"cotenant/agent/internal/moderule"
	"cotenant/agent/pack/speed"
	"cotenant/agent/share"
)

// Shape is what a job asks of one node: shards of one GPU, whole GPUs, or neither.
type Shape struct {
	Shards    int
	WholeGPUs int
	MilliCPUs int
	Types     string // the GPU types that it accepts, joined by |; any if empty
}

// Job is a pending or running job.
type Job struct {
	Shape
	Memory     uint64 // bytes of host memory
	Partitions string // joined by commas; any node will do if it is empty

	Mode     share.Mode // the mode that it asks for or runs in
	Cap      float64    // the ceiling on compute; 0 means its share under MPS, and none under time slices
	Load     speed.Load // what its profile says of it
	Measured bool       // false if Load is only the assumption for unknown jobs
	Seconds  float64    // how long it is expected still to need, alone; 0 if unknown
	CPUNeed  int        // CPUs that keep its GPU fed; 0 if unknown, or if CPUs are not lent

	// Started says that Mode and Cap are what the job has got. Until then the mode rule decides, and also reads the rest.
	Started      bool
	Advice       *moderule.Advice
	NoInterposer bool
}

// Shortfall is how many more CPUs the job needs than it holds. It is negative if it has some to lend.
func (j *Job) Shortfall() int {
	if j.CPUNeed == 0 {
		return 0
	}
	return j.CPUNeed - j.MilliCPUs/1000
}

// GPU is one GPU's state.
type GPU struct {
	Type         string
	Shards, Free int        // a whole-GPU job leaves none free; give 1 to a GPU with no shards
	Mode         share.Mode // MIG for a GPU in MIG mode; else that of its jobs, or "" if it has none
	MIGFits      []int      // in MIG mode, the shard counts for which there is a placement
	Jobs         []Job
	Site         moderule.Site
	Socket       int // the one that its Cores= name, counted from 1; 0 for none
}

// Node is what a node has free.
type Node struct {
	Name      string
	MilliCPUs int
	Memory    uint64
	GPUs      []GPU // in Slurm's order
	Sockets   Sockets

	Partitions []string
	Shortfall  int // the sum over its jobs
}

// In tells whether the node is in one of a job's partitions.
func (n *Node) In(partitions string) bool {
	for name := range strings.SplitSeq(partitions, ",") {
		if slices.Contains(n.Partitions, name) {
			return true
		}
	}
	return partitions == ""
}

// Rule is how Slurm picks the GPU for shards. Where GPUs have Cores=, it looks first at the sockets on which the job gets cores.
type Rule int

// The rules.
const (
	FirstFit    Rule = iota // the default: the first GPU with enough shards free
	LeastLoaded             // with LL_SHARED_GRES: the one with the largest part free
)

// NoGPU stands for the GPU of a job that asks for no shards.
const NoGPU = -1

// Pick tells whether Slurm could start this shape on the node, and on which GPU its shards would be.
func (r Rule) Pick(node *Node, shape Shape) (gpu int, ok bool) {
	if shape.MilliCPUs > node.MilliCPUs {
		return NoGPU, false
	}
	gpu, idle := r.pickAmong(node, shape, 0)
	if gpu != NoGPU && node.Sockets.Count > 1 {
		if near := r.pickNear(node, shape); near != NoGPU {
			gpu = near
		}
	}
	return gpu, idle >= shape.WholeGPUs && (shape.Shards == 0 || gpu != NoGPU)
}

// pickAmong looks at one socket's GPUs, or at all for 0. It also counts those that are idle.
func (r Rule) pickAmong(node *Node, shape Shape, socket int) (gpu, idle int) {
	gpu = NoGPU
	for i := range node.GPUs {
		g := &node.GPUs[i]
		if g.Free < shape.Shards || !shape.Accepts(g.Type) || socket != 0 && g.Socket != socket {
			continue
		}
		if g.Free == g.Shards {
			idle++
		}
		if shape.Shards > 0 && (gpu == NoGPU || r == LeastLoaded && g.Free*node.GPUs[gpu].Shards > node.GPUs[gpu].Free*g.Shards) {
			gpu = i
		}
	}
	return gpu, idle
}

// Accepts tells whether the job may run on this type of GPU.
func (s Shape) Accepts(gpuType string) bool {
	for rest := s.Types; rest != ""; {
		var name string
		name, rest, _ = strings.Cut(rest, "|")
		if name == gpuType {
			return true
		}
	}
	return s.Types == ""
}

// Take starts a job on the node, with its shards on the given GPU.
func (n *Node) Take(job Job, gpu int) {
	n.Subtract(job.Shape, gpu)
	n.Memory, n.Shortfall = n.Memory-job.Memory, n.Shortfall+job.Shortfall()
	if gpu == NoGPU {
		return
	}
	g := &n.GPUs[gpu]
	job, _ = g.start(job)
	g.Mode = moderule.GPUMode(g.Mode, job.Mode)
	g.Jobs = append(slices.Clip(g.Jobs), job)
	// A guess, since only the node can tell. If it is wrong, the agent finds the job other room.
	g.MIGFits = slices.DeleteFunc(slices.Clone(g.MIGFits), func(shards int) bool { return shards > g.Free })
}

// Subtract takes only the shape's CPUs and GPUs, for trying out a placement on a copy.
func (n *Node) Subtract(shape Shape, gpu int) {
	if n.Sockets.Count > 1 {
		n.Sockets.Remove(n.coresOf(shape))
	}
	n.MilliCPUs -= shape.MilliCPUs
	if gpu != NoGPU {
		n.GPUs[gpu].Free -= shape.Shards
	}
	for i, wanted := 0, shape.WholeGPUs; wanted > 0; i++ {
		if g := &n.GPUs[i]; g.Free == g.Shards && shape.Accepts(g.Type) {
			g.Free = 0
			wanted--
		}
	}
}

// start returns the job as the agent would start it on this GPU, and false if the agent could not.
func (g *GPU) start(job Job) (started Job, ok bool) {
	if job.Started {
		return job, true
	}
	mode, limit, admitted := moderule.Predict(moderule.Inputs{
		Job: moderule.Job{
			Asked: job.Mode, Limit: job.Cap, GRES: "shard", Share: float64(job.Shards) / float64(g.Shards),
			Advice: job.Advice, NoInterposer: job.NoInterposer,
		},
		Site: g.Site, Current: g.Mode,
	})
	job.Started, job.Mode = true, mode
	if job.Cap > 0 || job.Advice != nil {
		job.Cap = limit
	}
	return job, admitted && (mode != share.MIG || slices.Contains(g.MIGFits, job.Shards))
}

// guarantees tells whether a started job gets the share of time that its mode promises. One that
// takes turns with an MPS server does not.
func (g *GPU) guarantees(job *Job) bool { return job.Mode != share.Timeslice || g.Mode != share.MPS }
