package overview

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"cotenant/agent/slurm"
	"cotenant/cmd/text"
)

// survey sorts the nodes that a job may use by how near each comes to taking it.
type survey struct {
	largeEnough       int      // would take it if they were empty
	room              []*node  // are open, and have its GPU or share free
	ready, kept, away []string // have all that it needs; but others are to have them soon; but are closed, and why
	closed, occupied  []string // are large enough, but kept from the job; but have jobs that it may not join

	freeShares, mostOnOne, partlyFree, freeGPUs int // over the open nodes
}

func (o *Overview) survey(job *slurm.Listed, need needs, groups []*group, allowed func(*node) bool) (s survey) {
	isOpen := map[*node]bool{} // in any of the job's partitions
	for _, g := range groups {
		for _, spot := range g.spots {
			isOpen[spot.node] = isOpen[spot.node] || spot.occupancy(g.partition, job.User) == ""
		}
	}
	seen := map[*node]bool{}
	for _, g := range groups {
		for _, spot := range g.spots {
			if n := spot.node; !seen[n] && allowed(n) {
				seen[n] = true
				occupancy := ""
				if !isOpen[n] {
					occupancy = n.occupancy(g.partition, job.User)
				}
				s.add(n, need, n.closure(job.User), occupancy, n.isFreeFor(job.Limit, o.Now))
			}
		}
	}
	return s
}

func (s *survey) add(n *node, need needs, closure, occupancy string, inTime bool) {
	obstacle := cmp.Or(closure, occupancy)
	isOpen := obstacle == ""
	var most, mostFree int // in the job's own unit: whole GPUs on the node, or shares of one
	for i := range n.gpus {
		g := &n.gpus[i]
		if need.gpuType != "" && !strings.EqualFold(g.Type, need.gpuType) {
			continue
		}
		free := n.freeShares(g)
		if need.gres != "gpu" {
			most, mostFree = max(most, g.shares()), max(mostFree, free)
		} else if most++; g.isFree() {
			mostFree++
		}
		if isOpen && g.isFree() {
			s.freeGPUs++
		}
		if isOpen && free > 0 {
			s.freeShares, s.mostOnOne, s.partlyFree = s.freeShares+free, max(s.mostOnOne, free), s.partlyFree+1
		}
	}
	if most >= need.count && need.cpus <= n.CPUs && need.mib <= n.MemoryMiB {
		if s.largeEnough++; closure != "" {
			s.closed = append(s.closed, n.Name+" "+closure)
		} else if occupancy != "" {
			s.occupied = append(s.occupied, n.Name+" "+occupancy)
		}
	}
	if mostFree < need.count {
		return
	}
	if isOpen {
		s.room = append(s.room, n)
	}
	switch {
	case !n.hasCPUs(need) || !n.hasMemory(need):
	case !isOpen:
		s.away = append(s.away, n.Name+" "+obstacle)
	case !inTime:
		s.kept = append(s.kept, n.Name)
	default:
		s.ready = append(s.ready, n.Name)
	}
}

func (need needs) describe() string {
	shares := text.Count(need.count, "shard")
	switch need.gres {
	case "gpu":
		return text.Count(need.count, "whole GPU")
	case "mps":
		shares = fmt.Sprint(need.count, " mps")
	}
	if need.count <= need.perGPU {
		shares += " (" + text.Percent(float64(need.count)/float64(need.perGPU)) + ")"
	}
	return shares + " on one GPU"
}

// hasRoom tells whether nothing that can be seen from here keeps the job waiting.
func (s survey) hasRoom(need needs) bool { return len(s.ready) >= need.nodes }

func (s survey) verdict(job *slurm.Listed, need needs) (cause Cause, reason string) {
	wants := "it needs " + need.describe()
	if need.nodes > 1 {
		wants += fmt.Sprintf(" on each of %d nodes", need.nodes)
	}
	switch {
	case s.largeEnough < need.nodes:
		return TooLarge, fmt.Sprintf("%s, with %s, and too few nodes that it may use have that even when empty. %s", wants, need.describeHost(), never)
	case s.hasRoom(need):
		return s.despiteRoom(job)
	case len(s.ready)+len(s.kept) >= need.nodes:
		return Priority, fmt.Sprintf("there is room on %s, but a reservation or a job ahead of it will need that before its time limit would end", someOf(s.kept))
	case s.largeEnough-len(s.closed) < need.nodes:
		return SetAside, fmt.Sprintf("%s, and cannot do without a node that is closed to it: %s", wants, someOf(s.closed))
	case s.largeEnough-len(s.closed)-len(s.occupied) < need.nodes:
		return Full, fmt.Sprintf("%s, and cannot do without a node that is taken: %s", wants, someOf(s.occupied))
	case len(s.room) >= need.nodes:
		cause, reason = s.shortOfHost(need)
	default:
		cause, reason = s.shortOfGPUs(need, wants)
	}
	if len(s.ready)+len(s.kept)+len(s.away) >= need.nodes {
		reason += ". It would fit elsewhere, but " + someOf(s.away)
		if strings.HasPrefix(job.Reason, "ReqNodeNotAvail") || strings.HasPrefix(job.Reason, "Nodes required") {
			cause = SetAside
		}
	}
	return cause, reason
}

func (need needs) describeHost() string {
	if need.mib == 0 {
		return text.Count(need.cpus, "CPU")
	}
	return text.Count(need.cpus, "CPU") + " and " + text.Size(float64(need.mib)*(1<<20)) + " of host memory"
}

func (s survey) despiteRoom(job *slurm.Listed) (Cause, string) {
	room := "there is room for it on " + someOf(s.ready)
	switch reason := job.Reason; {
	case strings.Contains(reason, "eserved for"):
		return SetAside, room + ", but Slurm keeps that for a reservation or another job, which lies ahead and which you may not see. With a shorter --time it may start sooner"
	case reason == "None":
		return Priority, room + ", and Slurm has not looked at it yet"
	case reason == "Priority":
		return Priority, room + ", but jobs ahead of it go first. Slurm's backfill starts it sooner if it would not delay them, which a short --time helps"
	default:
		return Other, room + " by its GPUs, CPUs and memory. It is about to start, or needs something else: Slurm's reason is " + job.Reason
	}
}

func (s survey) shortOfHost(need needs) (Cause, string) {
	withCPUs := slices.DeleteFunc(slices.Clone(s.room), func(n *node) bool { return !n.hasCPUs(need) })
	if len(withCPUs) < need.nodes {
		best := slices.MaxFunc(s.room, func(a, b *node) int { return a.FreeCPUs - b.FreeCPUs })
		return Cores, fmt.Sprintf("it waits for cores, and not for a GPU. It needs %s, and of the nodes with room on a GPU, %s has the most free: %d",
			text.Count(need.cpus, "CPU"), best.Name, best.FreeCPUs)
	}
	best := slices.MaxFunc(withCPUs, func(a, b *node) int { return a.FreeMemoryMiB - b.FreeMemoryMiB })
	return HostMemory, fmt.Sprintf("it waits for host memory, and not for a GPU. It needs %s, and of the nodes with room on a GPU, %s has the most free: %s",
		text.Size(float64(need.mib)*(1<<20)), best.Name, text.Size(float64(best.FreeMemoryMiB)*(1<<20)))
}

func (s survey) shortOfGPUs(need needs, wants string) (Cause, string) {
	switch {
	case len(s.room) > 0:
		return Full, fmt.Sprintf("%s, and that is free only on %s", wants, text.Count(len(s.room), "node"))
	case need.gres == "gpu" && s.freeGPUs >= need.count:
		return Spread, fmt.Sprintf("%s on one node. %d are free, but they are spread over several nodes", wants, s.freeGPUs)
	case need.gres == "gpu" && s.partlyFree > s.freeGPUs:
		return Full, fmt.Sprintf("%s, with %d free. Shares hold a part of %s", wants, s.freeGPUs, text.Count(s.partlyFree-s.freeGPUs, "other"))
	case need.gres == "gpu":
		return Full, fmt.Sprintf("%s, with %d free", wants, s.freeGPUs)
	case s.freeShares >= need.count:
		return Spread, fmt.Sprintf("%s. %d are free, but they are spread over %d GPUs, and the most on one is %d", wants, s.freeShares, s.partlyFree, s.mostOnOne)
	case s.freeShares > 0:
		return Full, fmt.Sprintf("%s, and the most that is free on one is %d", wants, s.mostOnOne)
	case len(s.closed)+len(s.occupied) > 0:
		return Full, wants + ", and every GPU on the nodes that are open to it is full"
	default:
		return Full, wants + ", and every GPU that it may use is full"
	}
}
