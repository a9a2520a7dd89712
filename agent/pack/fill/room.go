package fill

import (
	"cmp"
	"slices"
	"strings"

	"cotenant/agent/pack/place"
)

// roomTree finds the first nodes on which a job fits, and passes over whole stretches of nodes that cannot hold it.
type roomTree struct {
	nodes    []place.Node
	typeBits map[string]uint64
	// stairs is a binary tree from position 1, whose second half has the nodes.
	stairs [][]stair
}

// stair has the most of each resource on the nodes with at least this much GPU room. In a list, room falls and the rest rises.
type stair struct {
	room      int // the shards of all idle GPUs, or with none the most that one GPU has free
	milliCPUs int
	memory    uint64
	types     uint64 // a bit for each; several types may have the same
}

func newRoomTree(nodes []place.Node) *roomTree {
	leaves := 1
	for leaves < len(nodes) {
		leaves *= 2
	}
	t := &roomTree{nodes: nodes, typeBits: map[string]uint64{}, stairs: make([][]stair, 2*leaves)}
	for i := range nodes {
		for _, g := range nodes[i].GPUs {
			t.typeBits[g.Type] = cmp.Or(t.typeBits[g.Type], 1<<(len(t.typeBits)%64))
		}
		t.changed(i)
	}
	return t
}

// changed must be called when a job has been put on a node.
func (t *roomTree) changed(index int) {
	node, at := &t.nodes[index], len(t.stairs)/2+index
	own := stair{milliCPUs: node.MilliCPUs, memory: node.Memory}
	var idle int
	for _, g := range node.GPUs {
		if g.Free == g.Shards {
			idle += g.Shards
		}
		own.room, own.types = max(own.room, idle, g.Free), own.types|t.typeBits[g.Type]
	}
	t.stairs[at] = []stair{own}
	for at /= 2; at > 0; at /= 2 {
		t.stairs[at] = merged(t.stairs[at][:0], t.stairs[2*at], t.stairs[2*at+1])
	}
}

func merged(into, a, b []stair) []stair {
	var most stair
	for len(a)+len(b) > 0 {
		if len(a) == 0 || len(b) > 0 && b[0].room > a[0].room {
			a, b = b, a
		}
		next := stair{most.room, max(most.milliCPUs, a[0].milliCPUs), max(most.memory, a[0].memory), most.types | a[0].types}
		if next != most || len(into) == 0 {
			most, most.room = next, a[0].room
			into = append(into, most)
		}
		a = a[1:]
	}
	return into
}

// first gives up to count nodes on which the job fits, in the cluster's order.
func (t *roomTree) first(job place.Job, count int) []int {
	var types uint64
	for name := range strings.SplitSeq(job.Types, "|") {
		types |= t.typeBits[name]
	}
	room := shards(job)
	suffices := func(s stair) bool {
		return s.room >= room && s.milliCPUs >= job.MilliCPUs && s.memory >= job.Memory && (job.Types == "" || s.types&types != 0)
	}
	found, leaves := make([]int, 0, count), len(t.stairs)/2
	var visit func(at int)
	visit = func(at int) {
		switch {
		case len(found) == count || !slices.ContainsFunc(t.stairs[at], suffices):
		case at < leaves:
			visit(2 * at)
			visit(2*at + 1)
		default:
			if _, fits := place.FirstFit.Pick(&t.nodes[at-leaves], job.Shape); fits {
				found = append(found, at-leaves)
			}
		}
	}
	visit(1)
	return found
}
