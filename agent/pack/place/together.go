package place

import (
	"cmp"
	"slices"
)

const (
	// MostTogether is how many jobs are worth weighing as a group.
	MostTogether = 64
	// leastGain, in run times, is what a group must save for its jobs not to get their own best nodes.
	leastGain = 0.05
)

// NoNode stands for the node of a job that has no room.
const NoNode = -1

// Together gives a node for each of the jobs, which are in Slurm's order, or nil if each is as well
// off on its own best node. It books nothing. Allowed is as for Rank, and may be nil.
//
// Taken one at a time, light jobs pair up and leave the heavy ones only each other. So the jobs are
// also tried heaviest first. Those nodes are kept only if, with the jobs starting in Slurm's order,
// the same jobs have room and the cost is lower.
func (c *Cluster) Together(jobs []Job, allowed func(job, node int) bool) []int {
	inOrder := make([]int, len(jobs))
	for i := range inOrder {
		inOrder[i] = i
	}
	heavierFirst := func(a, b int) int { return cmp.Compare(jobs[b].Load.Work, jobs[a].Load.Work) }
	if slices.IsSortedFunc(inOrder, heavierFirst) {
		return nil
	}
	singly, singlyCost := c.try(jobs, inOrder, allowed)
	withRoom := slices.DeleteFunc(slices.Clone(inOrder), func(job int) bool { return singly[job] == NoNode })
	slices.SortStableFunc(withRoom, heavierFirst)
	tried, _ := c.try(jobs, withRoom, allowed)
	if slices.ContainsFunc(withRoom, func(job int) bool { return tried[job] == NoNode }) {
		return nil
	}
	together, cost := c.try(jobs, inOrder, func(job, node int) bool {
		return node == tried[job] || tried[job] == NoNode && (allowed == nil || allowed(job, node))
	})
	if !slices.Equal(together, tried) || cost >= singlyCost-leastGain {
		return nil
	}
	return tried
}

// try books some of the jobs in turn, and then takes them all back.
func (c *Cluster) try(jobs []Job, order []int, allowed func(job, node int) bool) (nodes []int, cost float64) {
	nodes = slices.Repeat([]int{NoNode}, len(jobs))
	before := map[int]Node{}
	for _, job := range order {
		for _, best := range c.Rank(jobs[job], 1, func(node int) bool { return allowed == nil || allowed(job, node) }) {
			if node := &c.nodes[best.Node]; before[best.Node].GPUs == nil {
				before[best.Node] = *node
				node.GPUs = slices.Clone(node.GPUs)
			}
			c.Take(jobs[job], best)
			nodes[job], cost = best.Node, cost+best.Cost
		}
	}
	for index, node := range before {
		c.nodes[index] = node
		c.Changed(index)
	}
	return nodes, cost
}
