package place

import (
	"fmt"
	"iter"
	"slices"

	"cotenant/agent/pack/speed"
)

const (
	// shortlist is how many nodes, at least, are judged by the full speed model.
	shortlist = 12
	// strandedWeight prices a stranded GPU against delay. Delay comes for certain and at
	// once; room is lost only if a job comes that needs it.
	strandedWeight = 0.1
	// packingWeight settles near ties in favour of the fuller node.
	packingWeight = 0.005
	// hungerWeight prices a job that gets none of the CPUs it needs, in its run times.
	hungerWeight = 1
	// unguaranteedCost makes a GPU on which the job would have no guarantee the last resort.
	unguaranteedCost = 1000
)

// MaxRemembered bounds the pairs of shape and node whose sums are kept, and so the memory used.
const MaxRemembered = 2_000_000

// Choice is one node on which a job could start now.
type Choice struct {
	Node int    `json:"-"` // index in the cluster
	Name string `json:"node"`
	GPU  int    `json:"gpu"` // the one that Slurm would pick, or NoGPU

	Speed      float64 `json:"estimated_speed"` // the job's speed there
	Delay      float64 `json:"estimated_delay"` // the time that it and its neighbours lose together, over its run time
	Stranded   float64 `json:"gpus_stranded"`   // how many more GPUs are stranded than before; may be negative
	Hunger     float64 `json:"cpu_need_unmet"`  // how much more need for CPUs is unmet, as a part of the job's CPUs
	Neighbours int     `json:"neighbours"`
	Cost       float64 `json:"cost"` // the lowest wins
}

// Reason says in one line what the choice rests on.
func (c Choice) Reason() string {
	const visible = 0.005 // of a GPU
	reason := c.Company()
	if c.Stranded >= visible {
		reason += "; the room that it leaves there is too small for most jobs"
	} else if c.Stranded <= -visible {
		reason += "; it fills a gap that is too small for most jobs"
	}
	return reason
}

// Company says how the job would fare with its neighbours.
func (c Choice) Company() string {
	if c.Neighbours == 0 {
		return "it would have no neighbour"
	}
	return fmt.Sprintf("it would be one of %d jobs on its GPU, and run at an estimated %.0f%% of its speed alone", c.Neighbours+1, 100*c.Speed)
}

// Cluster ranks nodes. It remembers its sums for the nodes that have not changed, and is not safe
// for concurrent use.
type Cluster struct {
	rule    Rule
	model   speed.Model
	demand  []Weighted
	nodes   []Node
	states  []state
	indexes map[kind]*index
	changes []int // the node of each change, in order
	scratch Node
}

// state is what is known of a node whatever the job.
type state struct {
	version        int // the number of changes up to its last
	stranded, free float64
}

// NewCluster takes over the nodes. The demand is that of recent and pending jobs, and may be nil.
func NewCluster(nodes []Node, rule Rule, model speed.Model, demand Demand) *Cluster {
	c := &Cluster{rule: rule, model: model, nodes: nodes, states: make([]state, len(nodes)), indexes: map[kind]*index{}}
	c.demand = slices.DeleteFunc(demand.Commonest(), func(d Weighted) bool { return d.Shards+d.WholeGPUs == 0 })
	c.demand = c.demand[:min(len(c.demand), commonShapes)]
	for i := range nodes {
		c.Changed(i)
	}
	return c
}

// Changed must be called after a node's state has been changed by other means than Take.
func (c *Cluster) Changed(node int) {
	c.changes = append(c.changes, node)
	s := state{version: len(c.changes), stranded: stranded(&c.nodes[node], c.demand)}
	for _, g := range c.nodes[node].GPUs {
		s.free += float64(g.Free) / float64(max(g.Shards, 1))
	}
	c.states[node] = s
}

// Take books a job on the node of a choice, so that the next job of a pass sees it there.
func (c *Cluster) Take(job Job, choice Choice) {
	c.nodes[choice.Node].Take(job, choice.GPU)
	c.Changed(choice.Node)
}

// Rank gives up to limit nodes on which the job could start now, best first. Allowed, unless it
// is nil, says by index which nodes of its partitions its owner's lists leave it.
func (c *Cluster) Rank(job Job, limit int, allowed func(node int) bool) []Choice {
	x := c.indexOf(kindOf(&job))
	return c.judge(job, limit, func(yield func(int, fit) bool) {
		x.cheapest(func(i int) bool {
			return job.Memory > c.nodes[i].Memory || allowed != nil && !allowed(i) || yield(i, x.fits[i])
		})
	})
}

// RankAmong is Rank for a few nodes. It remembers nothing, and so suits a job that is like no other.
func (c *Cluster) RankAmong(job Job, limit int, nodes []int) []Choice {
	x, k := emptyIndex(len(nodes)), kindOf(&job)
	for at, i := range nodes {
		if job.Memory <= c.nodes[i].Memory {
			var rough float64
			x.fits[at], rough = c.fit(i, k)
			x.set(at, rough)
		}
	}
	return c.judge(job, limit, func(yield func(int, fit) bool) {
		x.cheapest(func(at int) bool { return yield(nodes[at], x.fits[at]) })
	})
}

// judge ranks the first of some nodes with room, which come by their rough cost.
func (c *Cluster) judge(job Job, limit int, withRoom iter.Seq2[int, fit]) []Choice {
	var ranked []Choice
	left := max(limit, shortlist)
	for i, f := range withRoom {
		node := &c.nodes[i]
		choice := Choice{Node: i, Name: node.Name, GPU: f.gpu, Speed: 1, Stranded: f.stranded, Cost: f.cost}
		if f.gpu != NoGPU {
			g := &node.GPUs[f.gpu]
			started, ok := g.start(job)
			if !ok {
				continue
			}
			// Delay only adds to the cost, so a node that has lost already needs no estimate of it.
			if hasLost := len(ranked) == limit && limit > 0 && f.cost >= ranked[limit-1].Cost && job.CPUNeed == 0; !hasLost {
				choice.Speed, choice.Delay = c.delay(g, &started)
			}
			choice.Neighbours, choice.Hunger = len(g.Jobs), hunger(node, &job)
			choice.Cost += choice.Delay + hungerWeight*choice.Hunger
			if !g.guarantees(&started) { // such a node must not use up the shortlist either
				choice.Cost += unguaranteedCost
				left++
			}
		}
		ranked = insert(ranked, choice, limit)
		left--
		if left == 0 {
			break
		}
	}
	return ranked
}

// insert keeps the cheapest choices in order, the earlier first among equals.
func insert(choices []Choice, choice Choice, limit int) []Choice {
	at := len(choices)
	for at > 0 && choices[at-1].Cost > choice.Cost {
		at--
	}
	if at >= limit {
		return choices
	}
	return slices.Insert(choices[:min(len(choices), limit-1)], at, choice)
}
