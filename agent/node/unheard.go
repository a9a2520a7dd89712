package node

import (
	"cmp"
	"context"
	"maps"
	"time"

	"cotenant/agent/api"
	"cotenant/agent/internal/loop"
)

// listEvery is after how many looks the jobs are listed anyway, since one may have taken the place of another of its size.
const listEvery = 15

// seekUnheard finds the jobs that hold a GPU here and have started no step, as after salloc. Without
// PrologFlags=Alloc no prolog tells of them, and a policy for idle jobs would miss the idlest of all.
// Listing jobs is dear for slurmctld, so it waits for a change in the CPUs or memory that are free here.
func (n *Node) seekUnheard(ctx context.Context) {
	var asked map[uint32]int
	var listedWith [2]int
	for looks := 0; ctx.Err() == nil; looks++ {
		warning := n.roster.Settings().Policies.ShortestIdleWarning()
		loop.Pause(ctx, min(max(cmp.Or(warning/4, time.Minute), time.Second), time.Minute))
		if warning == 0 {
			continue
		}
		if facts, err := n.slurmFacts(ctx); err != nil || facts.prologAtAllocation {
			continue
		}
		self, err := n.controller.Node(ctx, n.Name)
		free := [2]int{self.FreeCPUs, self.FreeMemoryMiB}
		if err != nil || self.FreeCPUs == self.CPUs || free == listedWith && looks < listEvery {
			continue
		}
		if active, err := n.controller.AllActive(ctx, n.Name); err == nil {
			asked, listedWith, looks = n.admitUnheard(ctx, active, asked), free, 0
		}
	}
}

// admitUnheard returns the jobs that need not be asked about again, with their restart counts. Most hold no GPU.
func (n *Node) admitUnheard(ctx context.Context, active, asked map[uint32]int) map[uint32]int {
	maps.DeleteFunc(active, func(id uint32, restart int) bool {
		if before, known := asked[id]; known && before == restart || n.roster.Job(id) != nil {
			return false
		}
		return n.prolog(ctx, api.Request{JobID: id, Restart: restart}) != nil
	})
	return active
}
