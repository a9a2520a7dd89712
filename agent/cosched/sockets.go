package cosched

import (
	"cmp"

	"cotenant/agent/pack/place"
	"cotenant/agent/share"
	"cotenant/agent/slurm"
)

// emptySockets describes a node with no job. It is the zero value if its GPUs have no Cores=.
func emptySockets(node slurm.Node) (sockets place.Sockets) {
	if node.Sockets < 2 || node.Sockets > place.MaxSockets {
		return sockets
	}
	for _, gpu := range node.Offer.GPUs {
		if socketOf(node, gpu) != 0 {
			sockets.Count, sockets.CPUsPerCore = node.Sockets, max(node.Threads, 1)
		}
	}
	for socket := range sockets.Count {
		sockets.Free[socket] = int16(node.CoresPerSocket)
	}
	return sockets
}

// socketOf counts from 1. It is 0 for a GPU that Slurm takes to be near every socket.
func socketOf(node slurm.Node, gpu share.GPUOffer) int {
	first, near := 0, 0
	for socket, count := range bySocket(node, gpu.Cores, 1) {
		if count == 0 {
			continue
		}
		if near++; near == 1 {
			first = socket + 1
		}
	}
	if near == node.Sockets {
		return 0
	}
	return first
}

// bySocket counts the cores in a list of Slurm's numbers, of which perCore make a core.
func bySocket(node slurm.Node, list string, perCore int) (cores place.Cores) {
	seen := map[int]bool{}
	for _, id := range slurm.ParseCPUs(list) {
		core := id / max(perCore, 1)
		if socket := core / max(node.CoresPerSocket, 1); socket < min(node.Sockets, place.MaxSockets) && !seen[core] {
			seen[core] = true
			cores[socket]++
		}
	}
	return cores
}

// freeSockets gives the cores that are free but for the GPU jobs whose cores the node has not published.
// Nothing tells which cores the jobs without a GPU have, so those are put where Slurm would put them in turn.
func freeSockets(node slurm.Node, running []*slurm.Queued) place.Sockets {
	sockets := emptySockets(node)
	if sockets.Count == 0 {
		return sockets
	}
	published := map[uint32]string{}
	for _, gpu := range node.Offer.GPUs {
		for _, job := range gpu.Jobs {
			published[job.JobID] = cmp.Or(published[job.JobID], job.CPUs)
		}
	}
	others := (node.CPUs - node.FreeCPUs) / sockets.CPUsPerCore
	for _, job := range running {
		_, placed := published[job.JobID]
		cores := bySocket(node, published[job.JobID], node.IDsPerCore)
		sockets.Remove(cores)
		for _, count := range cores {
			others -= int(count)
		}
		if !placed {
			others -= (job.CPUs/job.NodeCount + sockets.CPUsPerCore - 1) / sockets.CPUsPerCore
		}
	}
	sockets.Remove(sockets.Lowest(max(others, 0)))
	return sockets
}
