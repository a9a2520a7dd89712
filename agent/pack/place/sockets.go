package place

import (
	"cmp"
	"slices"
)

// MaxSockets is the most sockets that are told apart. A node with more counts as having one.
const MaxSockets = 8

// Cores counts cores by socket.
type Cores [MaxSockets]int16

// Sockets is what decides Slurm's choice of GPU where GPUs have Cores=. The zero value is a node without.
type Sockets struct {
	Count       int
	CPUsPerCore int
	Free        Cores
}

func (s *Sockets) coresFor(shape Shape) int16 {
	perCore := 1000 * max(s.CPUsPerCore, 1)
	return int16(max((shape.MilliCPUs+perCore-1)/perCore, 1))
}

// Remove takes cores that a job is known to have.
func (s *Sockets) Remove(cores Cores) {
	for socket, count := range cores {
		s.Free[socket] = max(s.Free[socket]-count, 0)
	}
}

// Lowest is where Slurm puts the cores of a task that asks for no GPU: on the first sockets that have any.
func (s *Sockets) Lowest(count int) (cores Cores) {
	for socket := range s.Count {
		cores[socket] = min(s.Free[socket], int16(count))
		count -= int(cores[socket])
	}
	return cores
}

// coresOf predicts the cores that Slurm gives one task with shards or GPUs, as select/cons_tres does
// in gres_select_filter.c. It asks for the sockets with the most free cores, until they have enough
// of the GRES between them, and takes cores elsewhere only if those have too few.
func (n *Node) coresOf(shape Shape) Cores {
	s := &n.Sockets
	need, cores := s.coresFor(shape), s.Free
	var offered [MaxSockets]int
	for i := range n.GPUs {
		switch g := &n.GPUs[i]; {
		case g.Socket == 0 || !shape.Accepts(g.Type):
		case shape.Shards > 0:
			offered[g.Socket-1] += g.Free
		case g.Free == g.Shards:
			offered[g.Socket-1]++
		}
	}
	order := []int{0, 1, 2, 3, 4, 5, 6, 7}[:s.Count]
	slices.SortStableFunc(order, func(a, b int) int { return cmp.Compare(s.Free[b], s.Free[a]) })
	var wanted [MaxSockets]bool
	for missing := shape.Shards + shape.WholeGPUs; len(order) > 0 && missing > 0; order = order[1:] {
		wanted[order[0]], missing = true, missing-offered[order[0]]
	}

	surplus := -need
	for _, count := range cores {
		surplus += count
	}
	drop := func(goes func(socket int) bool) {
		for socket := range s.Count {
			if goes(socket) {
				dropped := min(cores[socket], max(surplus, 0))
				cores[socket], surplus = cores[socket]-dropped, surplus-dropped
			}
		}
	}
	drop(func(socket int) bool { return offered[socket] == 0 })
	drop(func(socket int) bool { return !wanted[socket] })
	for ; surplus > 0; surplus-- {
		cores[slices.Index(cores[:], slices.Max(cores[:]))]--
	}
	return cores
}

// pickNear is the first GPU with room on a socket where the job gets cores, or NoGPU.
func (r Rule) pickNear(node *Node, shape Shape) int {
	for socket, count := range node.coresOf(shape) {
		if count == 0 {
			continue
		}
		if gpu, _ := r.pickAmong(node, shape, socket+1); gpu != NoGPU {
			return gpu
		}
	}
	return NoGPU
}
