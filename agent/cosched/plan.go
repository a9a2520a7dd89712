package cosched

import (
	"fmt"
	"slices"

	"cotenant/agent/pack/place"
	"cotenant/agent/slurm"
)

// decision is where one job should go. With no node, there is nothing to choose by.
type decision struct {
	job          slurm.Queued
	node, reason string
	gpu          int    // the one that Slurm would pick there
	own          string // its owner's exclusions
	// open lists where Slurm could start it. It is good only until the next decision.
	open func() []string
}

// plan decides for each of the jobs, highest priority first, until visit returns false. A job that
// was steered earlier and has not started keeps its room.
func plan(p policy, catalog *Catalog, s snapshot, jobs []slurm.Queued, exclusions map[string]string, visit func(decision) bool) {
	b := newBoard(p, catalog, s)
	for i := range s.jobs {
		// Until Slurm's next pass, a job that was let go still shows the reason of its hold.
		job := &s.jobs[i]
		if aboutToStart := job.WaitsForRoom() || job.Pending() && !wasPassedOver(*job); aboutToStart && job.Marks.Steering != nil && job.Marks.Steering.Until.After(s.now) {
			b.book(b.describe(*job), job.Marks.Steering.Node)
		}
	}
	var pending []*slurm.Queued
	for i := range jobs {
		if _, still := exclusions[jobs[i].DisplayID]; still {
			pending = append(pending, &jobs[i])
		}
	}
	slices.SortStableFunc(pending, func(x, y *slurm.Queued) int { return y.Priority - x.Priority })
	pins := b.placeTogether(pending[:min(len(pending), place.MostTogether)], exclusions)
	for i, queued := range pending {
		job, own := b.describe(*queued), exclusions[queued.DisplayID]
		allowed := b.allowedBy(own)
		d := decision{job: *queued, own: own, open: func() []string { return b.openTo(job, allowed) }}
		target := b.targets(allowed)
		among, why := func(node int) bool { return target(node) && b.spares(job, node) }, ""
		if i < len(pins) && pins[i] != place.NoNode && among(pins[i]) {
			among, why = func(node int) bool { return node == pins[i] }, fmt.Sprintf("; chosen for the %d jobs that came together", len(pins))
		}
		ranked := b.cluster.Rank(job, 2, among)
		if len(ranked) == 0 {
			ranked, why = b.cluster.Rank(job, 2, target), ""
		}
		if len(ranked) > 0 {
			d.node, d.gpu, d.reason = ranked[0].Name, ranked[0].GPU, reasonFor(job, ranked)+why
		}
		if !visit(d) {
			return
		}
		if len(ranked) > 0 {
			b.book(job, d.node)
		}
	}
}

func (b *board) placeTogether(group []*slurm.Queued, exclusions map[string]string) []int {
	jobs, allowed := make([]place.Job, len(group)), make([]func(int) bool, len(group))
	for i, queued := range group {
		jobs[i], allowed[i] = b.describe(*queued), b.targets(b.allowedBy(exclusions[queued.DisplayID]))
	}
	return b.cluster.Together(jobs, func(job, node int) bool { return allowed[job](node) })
}

func reasonFor(job place.Job, ranked []place.Choice) string {
	best := ranked[0]
	reason := best.Reason()
	switch {
	case best.Hunger < 0:
		reason += "; jobs there can borrow its idle CPUs"
	case best.Hunger == 0 && job.Shortfall() > 0:
		reason += "; jobs there have the idle CPUs that it needs"
	}
	if len(ranked) > 1 && ranked[1].Company() != best.Company() {
		reason += "; on the next best node " + ranked[1].Company()
	}
	if !job.Measured {
		reason += "; its use is unknown, so it counts as filling the GPU"
	}
	return reason
}
