package overview

import (
	"cmp"
	"maps"
	"slices"
	"strings"
	"time"

	"cotenant/agent/share"
	"cotenant/agent/slurm"
)

// node is a node with GPUs, and how full each is.
type node struct {
	*slurm.Node
	gpus []gpu
	jobs []*slurm.Listed // those that the caller may see
	// unsure says that some of its shares could not be traced to a GPU, so each GPU that might have them counts them.
	unsure bool
	// misleads says that Slurm has forgotten the shares on one of its GPUs, and may give that out whole.
	misleads bool
	// keptFrom is when a reservation or a waiting job is to have the node. It is zero if none is.
	keptFrom time.Time
}

// gpu is one GPU. Its shares are shards, or mps where it has only that.
type gpu struct {
	share.GPUOffer
	whole, hasGuest bool
	taken           int
	farCPUs         int // of the node's free ones, those that might draw a share onto a GPU that is held whole
}

func (g *gpu) gres() string {
	if g.Shards == 0 && g.MPS > 0 {
		return "mps"
	}
	return "shard"
}

func (g *gpu) shares() int { return cmp.Or(g.Shards, g.MPS) }

func (g *gpu) isFree() bool { return !g.whole && g.taken == 0 }

func (g *gpu) isMIG() bool { return len(g.MIGSizes) > 0 && g.Mode != share.Observed }

// held is the part that jobs hold.
func (g *gpu) held() float64 {
	if g.whole {
		return 1
	}
	return float64(g.taken) / float64(max(g.shares(), 1))
}

// memoryFor is what a job with count shares can allocate. It is 0 for a count that no job can have.
func (g *gpu) memoryFor(count int) uint64 {
	if count > g.shares() {
		return 0
	}
	if !g.isMIG() {
		return g.Limit(count, g.shares())
	}
	if at := slices.IndexFunc(g.MIGSizes, func(size share.MIGSize) bool { return size.Shards == count }); at >= 0 {
		return g.MIGSizes[at].Bytes
	}
	return 0
}

// hasPlace tells whether a job with count shares would get its MIG instance, if it needs one.
func (g *gpu) hasPlace(count int) bool {
	return !g.isMIG() || slices.ContainsFunc(g.MIGFits, func(fits int) bool { return fits >= count })
}

// isBehind tells whether the node's word on the GPU's MIG places is older than Slurm's on its shards.
func (g *gpu) isBehind() bool {
	inUse := slices.ContainsFunc(g.MIGInstances, func(instance share.MIGInstance) bool { return instance.State == "in use" })
	return g.isMIG() && !g.whole && (g.Taken != nil && *g.Taken != g.taken || g.taken == 0 && inUse)
}

// freeShares is what Slurm could give out of one of the node's GPUs. It gives out mps on one GPU at a time.
func (n *node) freeShares(g *gpu) int {
	if g.whole || g.gres() == "mps" && g.taken == 0 && slices.ContainsFunc(n.gpus, func(other gpu) bool { return other.taken > 0 }) {
		return 0
	}
	return g.shares() - g.taken
}

// takesShares is false where the node would refuse a share that Slurm started there.
func (n *node) takesShares() bool { return n.Offer != nil && !n.Offer.AgentDown }

// isFreeFor tells whether a job with this time limit would be gone before others need the node. 0 is no limit.
func (n *node) isFreeFor(limit time.Duration, now time.Time) bool {
	return n.keptFrom.IsZero() || limit > 0 && now.Add(limit).Before(n.keptFrom)
}

// gpuNodes describes the nodes that have GPUs. The plans of the job with this id, if any, are left out.
func (o *Overview) gpuNodes(except uint32) []*node {
	visible, kept, jobsOn := map[string]int{}, map[string]time.Time{}, map[string][]*slurm.Listed{}
	keep := func(list string, from time.Time) {
		for _, name := range hostsOf(list) {
			if earlier, planned := kept[name]; !planned || from.Before(earlier) {
				kept[name] = from
			}
		}
	}
	var ownPlan []string
	for i := range o.Jobs {
		switch job := &o.Jobs[i]; {
		case !job.Pending():
			for _, name := range hostsOf(job.NodeList) {
				visible[name] += job.Shards + job.MPS
				jobsOn[name] = append(jobsOn[name], job)
			}
		case job.JobID == except:
			ownPlan = hostsOf(job.PlannedNodes)
		case job.WaitsForRoom() && !job.Start.IsZero():
			keep(job.PlannedNodes, job.Start)
		}
	}
	for _, reservation := range o.Reservations {
		if reservation.Start.After(o.Now) {
			keep(reservation.Nodes, reservation.Start)
		}
	}
	var nodes []*node
	doubleBooks := o.doubleBooks()
	for _, facts := range o.Nodes {
		n := &node{Node: &facts, keptFrom: kept[facts.Name], jobs: jobsOn[facts.Name]}
		if strings.Contains(n.State, "PLANNED") && n.keptFrom.IsZero() && slices.Contains(ownPlan, n.Name) {
			n.SetAside = false
		}
		switch total := n.SharesTaken; {
		case n.Offer == nil:
			n.countGPUs()
		case total == nil && (o.SeesAllJobs || n.FreeCPUs == n.CPUs):
			n.readGPUs(new(visible[n.Name]))
		default:
			n.readGPUs(total)
		}
		if doubleBooks {
			n.keepFromWholeGPUs()
		}
		if n.seatGuests(); len(n.gpus) > 0 {
			nodes = append(nodes, n)
		}
	}
	return nodes
}

// countGPUs is for a node whose agent has published nothing. Its GPUs can be had only whole.
func (n *node) countGPUs() {
	counts, whole, shards, mps := n.Counts("gpu"), n.UsedCounts("gpu"), n.UsedCounts("shard"), n.UsedCounts("mps")
	for _, gpuType := range slices.Sorted(maps.Keys(counts)) {
		for i := range counts[gpuType] {
			isShared := shards[gpuType]+shards[""]+mps[gpuType]+mps[""] > 0 || n.SharesTaken != nil && *n.SharesTaken > 0
			n.gpus = append(n.gpus, gpu{GPUOffer: share.GPUOffer{Type: gpuType}, whole: i < whole[gpuType] || isShared})
			n.unsure = n.unsure || isShared
		}
	}
}

// readGPUs takes each GPU's use from Slurm where it gives that, and otherwise from the node's offer. An
// offer may be a moment behind Slurm's total for the node, which is nil if it is unknown.
func (n *node) readGPUs(total *int) {
	types := make([]string, len(n.Offer.GPUs))
	for i := range types {
		types[i] = n.Offer.GPUs[i].Type
	}
	var marked, inUse, shareable []*gpu
	exact, counted := false, true
	n.gpus = make([]gpu, len(types))
	for i, use := range n.GPUUse(types) {
		g := &n.gpus[i]
		*g = gpu{GPUOffer: n.Offer.GPUs[i], whole: use.Whole}
		if g.whole || g.shares() == 0 {
			continue
		}
		exact, counted = exact || use.Taken != nil, counted && g.Taken != nil
		g.taken = *cmp.Or(use.Taken, g.Taken, new(0))
		if shareable = append(shareable, g); use.Shared {
			marked = append(marked, g)
		}
		if g.taken > 0 {
			inUse = append(inUse, g)
			n.misleads = n.misleads || !use.Shared && use.Taken == nil
		}
	}
	if exact {
		return
	}
	if total == nil {
		for _, g := range marked {
			if g.taken == 0 {
				g.taken, n.unsure = g.shares(), true
			}
		}
		return
	}
	untraced := *total
	for _, g := range inUse {
		untraced -= g.taken
	}
	switch {
	case untraced < 0 && (*total == 0 || len(inUse) == 1):
		for _, g := range inUse {
			g.taken = *total
		}
		n.misleads = n.misleads && *total > 0
	case untraced < 0:
		n.unsure = true
	case untraced > 0:
		if !counted || len(marked) == 0 {
			marked = shareable
		}
		for _, g := range marked {
			g.taken = min(g.taken+untraced, g.shares())
		}
		n.unsure = len(marked) > 1
	}
}
