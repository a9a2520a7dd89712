package node

import (
	"cmp"
	"context"
	"maps"
	"time"

	"cotenant/agent/api"
	"cotenant/agent/internal/loop"
)

// seekUnheard finds the jobs that hold a GPU here and have started no step, as after salloc. Without
// PrologFlags=Alloc no prolog tells of them, and a policy for idle jobs would miss the idlest of all.
func (n *Node) seekUnheard(ctx context.Context) {
	var seen map[uint32]int
	for ctx.Err() == nil {
		warning := n.roster.Settings().Policies.ShortestIdleWarning()
		loop.Pause(ctx, min(max(cmp.Or(warning/4, time.Minute), time.Second), time.Minute))
		if warning == 0 || !n.mayHaveUnheard(ctx) {
			continue
		}
		active, err := n.controller.AllActive(ctx, n.Name)
		if err != nil {
			continue // The audit reports that Slurm is away.
		}
		for id, restart := range maps.Clone(active) {
			if before, asked := seen[id]; asked && before == restart || n.roster.Job(id) != nil {
				continue
			}
			if n.prolog(ctx, api.Request{JobID: id, Restart: restart}) != nil {
				delete(active, id)
			}
		}
		seen = active
	}
}

// mayHaveUnheard compares Slurm's count of what is in use here with ours. That is far cheaper for slurmctld than listing jobs.
func (n *Node) mayHaveUnheard(ctx context.Context) bool {
	if facts, err := n.slurmFacts(ctx); err != nil || facts.prologAtAllocation {
		return false
	}
	self, err := n.controller.Node(ctx, n.Name)
	if err != nil {
		return false
	}
	known := map[string]int{}
	for _, j := range n.roster.Jobs() {
		for _, c := range j.Cards {
			a := j.AllocationOn(c)
			known[a.GRES] += cmp.Or(j.Padded, a.Count)
		}
	}
	return self.InUse("gpu") > known["gpu"] || self.InUse("shard") > known["shard"] || self.InUse("mps") > known["mps"]
}
