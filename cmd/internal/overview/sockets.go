package overview

import (
	"fmt"
	"slices"

	"cotenant/agent/slurm"
)

// doubleBooks tells whether this release of Slurm puts a share on a GPU that is held whole, if the job's cores are beside that one.
func (o *Overview) doubleBooks() bool {
	var v slurm.Version
	_, err := fmt.Sscanf(o.Settings["SLURM_VERSION"], "%d.%d.%d", &v[0], &v[1], &v[2])
	return err != nil || v.GivesGPUsOutTwice()
}

// socketsOf has a bit for each socket that a GPU's Cores= name.
func (n *node) socketsOf(g *gpu) (sockets uint64) {
	for _, core := range slurm.ParseCPUs(g.Cores) {
		sockets |= 1 << (core / max(n.CoresPerSocket, 1))
	}
	return sockets
}

// keepFromWholeGPUs leaves each GPU's shares only the CPUs that are free on its own sockets, where another socket has a GPU that is held whole.
// Slurm does not show which cores are free. So jobs with a GPU are taken to be beside it, and all others to be in the way.
func (n *node) keepFromWholeGPUs() {
	if n.Sockets < 2 || !slices.ContainsFunc(n.gpus, func(g gpu) bool { return g.whole }) {
		return
	}
	sockets, held := make([]uint64, len(n.gpus)), 0.0
	for i := range n.gpus {
		sockets[i], held = n.socketsOf(&n.gpus[i]), held+n.gpus[i].held()
	}
	withGPUs := float64(n.cpusOf((*slurm.Listed).HoldsGPU))
	for i := range n.gpus {
		var far, takenFar, heldFar = 0, 0, 0.0
		atRisk := false
		for other := range n.gpus {
			if g := &n.gpus[other]; sockets[i] != 0 && sockets[other] != 0 && sockets[other]&sockets[i] == 0 && !g.isFree() {
				atRisk, heldFar, takenFar = atRisk || g.whole, heldFar+g.held(), max(n.Threads, 1)
			}
		}
		for socket := range n.Sockets {
			if atRisk && sockets[i]&(1<<socket) == 0 {
				far += n.CPUs / n.Sockets
			}
		}
		n.gpus[i].farCPUs = max(far-max(takenFar, int(withGPUs*heldFar/held)), 0)
	}
}
