package place

import (
	"iter"
	"maps"
	"math"
	"slices"

	"cotenant/agent/share"
)

// Order is how nodes with room are sorted. Equals keep the cluster's order.
type Order int

const (
	byRoughCost Order = iota
	// AsListed is Slurm's order by default.
	AsListed
	// FewestJobs is its order under CR_LLN, which goes by idle CPUs, if each job has as many.
	FewestJobs
)

// kind is all that a job's shortlist depends on, so that like jobs share an index.
type kind struct {
	Shape
	partitions string
	work       float64
	order      Order

	// speedMatters says that the job's speed is worth protecting in any mode. If not, its mode decides that.
	speedMatters bool
	asked        share.Mode
	noInterposer bool
}

func kindOf(job *Job) kind {
	const typicalWork = 0.4
	k := kind{Shape: job.Shape, partitions: job.Partitions, speedMatters: job.Measured || job.Cap > 0 || job.Advice != nil}
	if !k.speedMatters {
		k.asked, k.noInterposer = job.Mode, job.NoInterposer
	}
	if job.Load.Work > 0 {
		k.work = typicalWork
	}
	return k
}

// fit is how a kind of job fits a node.
type fit struct {
	gpu            int
	stranded, cost float64
}

// index finds the cheapest nodes for one kind of job without visiting the rest.
type index struct {
	seen int // how many of the cluster's changes it has taken in
	fits []fit
	// least is a binary tree from position 1. Its second half has the nodes' rough costs, infinite
	// where there is no room, and every other entry is the lesser of its two children.
	least []float64
}

// WithRoom yields each node that has room for a shape, with the GPU that Slurm would pick there.
// The cluster must not change meanwhile.
func (c *Cluster) WithRoom(shape Shape, order Order) iter.Seq2[int, int] {
	return func(yield func(node, gpu int) bool) {
		x := c.indexOf(kind{Shape: shape, order: order})
		x.cheapest(func(node int) bool { return yield(node, x.fits[node].gpu) })
	}
}

// indexOf brings a kind's index up to date. It costs as much as the nodes that have changed since.
func (c *Cluster) indexOf(k kind) *index {
	x := c.indexes[k]
	if x == nil {
		x = c.newIndex(k)
	}
	if len(c.changes)-x.seen >= len(c.nodes) {
		leaves := len(x.least) / 2
		for node := range c.nodes {
			if c.states[node].version > x.seen {
				x.fits[node], x.least[leaves+node] = c.fit(node, k)
			}
		}
		for at := leaves - 1; at > 0; at-- {
			x.least[at] = min(x.least[2*at], x.least[2*at+1])
		}
		x.seen = len(c.changes)
	}
	for ; x.seen < len(c.changes); x.seen++ {
		if node := c.changes[x.seen]; c.states[node].version == x.seen+1 {
			var rough float64
			x.fits[node], rough = c.fit(node, k)
			x.set(node, rough)
		}
	}
	return x
}

// newIndex makes room by dropping the index that has gone unused for longest.
func (c *Cluster) newIndex(k kind) *index {
	if len(c.indexes)*len(c.nodes) > MaxRemembered {
		delete(c.indexes, slices.MinFunc(slices.Collect(maps.Keys(c.indexes)), func(a, b kind) int { return c.indexes[a].seen - c.indexes[b].seen }))
	}
	c.indexes[k] = emptyIndex(len(c.nodes))
	return c.indexes[k]
}

func emptyIndex(nodes int) *index {
	leaves := 1
	for leaves < nodes {
		leaves *= 2
	}
	return &index{fits: make([]fit, nodes), least: slices.Repeat([]float64{math.Inf(1)}, 2*leaves)}
}

func (x *index) set(node int, cost float64) {
	at := len(x.least)/2 + node
	x.least[at] = cost
	for ; at > 1; at /= 2 {
		if other := x.least[at^1]; other < cost {
			cost = other
		}
		x.least[at/2] = cost
	}
}

// cheapest yields the nodes with room by their rough cost, the first among equals first.
func (x *index) cheapest(yield func(node int) bool) {
	type hidden struct {
		node int
		cost float64
	}
	seen, leaves := make([]hidden, 0, 2*shortlist), len(x.least)/2
	for !math.IsInf(x.least[1], 1) {
		at := 1
		for at < leaves {
			if at *= 2; x.least[at] > x.least[1] {
				at++
			}
		}
		if !yield(at - leaves) {
			break
		}
		seen = append(seen, hidden{at - leaves, x.least[at]})
		x.set(at-leaves, math.Inf(1))
	}
	for _, h := range seen {
		x.set(h.node, h.cost)
	}
}

func (c *Cluster) fit(index int, k kind) (f fit, rough float64) {
	node, before := &c.nodes[index], c.states[index]
	gpu, ok := c.rule.Pick(node, k.Shape)
	if !ok || k.partitions != "" && !node.In(k.partitions) {
		return fit{}, math.Inf(1)
	}
	if k.order != byRoughCost {
		for i := 0; i < len(node.GPUs) && k.order == FewestJobs; i++ {
			rough += float64(len(node.GPUs[i].Jobs))
		}
		return fit{gpu: gpu}, rough
	}
	c.scratch.MilliCPUs, c.scratch.GPUs = node.MilliCPUs, append(c.scratch.GPUs[:0], node.GPUs...)
	c.scratch.Subtract(k.Shape, gpu)
	f = fit{gpu: gpu, stranded: stranded(&c.scratch, c.demand) - before.stranded}
	f.cost = strandedWeight * (f.stranded + packingWeight*before.free)
	if gpu == NoGPU {
		return f, f.cost
	}
	return f, f.cost + roughDelay(&node.GPUs[gpu], k)
}
