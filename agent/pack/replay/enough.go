package replay

// enough is the smallest cluster that completes jobs in a given mean time.
type enough struct {
	nodes int
	// between is where that time falls between this size and the next smaller that was tried.
	between float64
}

// fewestNodes searches from a size whose mean completion time is known, to within 2% of the nodes. It takes more
// nodes to be no slower, and gives 0 if most are too few.
func fewestNodes(completion func(nodes int) (float64, error), goal float64, known int, atKnown float64, least, most int) (enough, error) {
	type trial struct {
		nodes int
		time  float64
	}
	var slow, fast trial
	try := func(t trial) {
		if t.time <= goal {
			fast = t
		} else {
			slow = t
		}
	}
	try(trial{known, atKnown})
	for step := max(known/8, 1); ; step *= 2 {
		var nodes int
		switch {
		case fast.nodes == 0 && slow.nodes >= most:
			return enough{}, nil
		case fast.nodes == 0:
			nodes = min(slow.nodes+step, most)
		case slow.nodes == 0 && fast.nodes <= least:
			return enough{fast.nodes, float64(fast.nodes)}, nil
		case slow.nodes == 0:
			nodes = max(fast.nodes-step, least)
		case fast.nodes-slow.nodes <= max(fast.nodes/50, 1):
			part := (slow.time - goal) / (slow.time - fast.time)
			return enough{fast.nodes, float64(slow.nodes) + part*float64(fast.nodes-slow.nodes)}, nil
		default:
			nodes = (slow.nodes + fast.nodes) / 2
		}
		time, err := completion(nodes)
		if err != nil {
			return enough{}, err
		}
		try(trial{nodes, time})
	}
}

// resize finds the fewest nodes on which a policy reaches a mean completion time, given its time on the
// site as it is. It tries at most growth times the site's nodes.
func resize(site Site, speeds truth, traces []Trace, p policy, now, goal float64, growth int) (enough, error) {
	completion := func(nodes int) (float64, error) {
		resized := site
		resized.Nodes = nodes
		outcomes, err := playAll(resized, speeds, traces, []policy{p})
		var sum float64
		for _, o := range outcomes[0] {
			sum += mean(o.completions)
		}
		return sum / float64(len(traces)), err
	}
	return fewestNodes(completion, goal, site.Nodes, now, site.nodesFor(widest(traces[0].Jobs)), growth*site.Nodes)
}

func (s Site) nodesFor(gpus int) int { return (gpus + s.GPUsPerNode - 1) / s.GPUsPerNode }
