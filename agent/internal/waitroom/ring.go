package waitroom

import (
	"context"
	"slices"
	"strings"
	"time"

	"cotenant/agent/internal/roster"
	"cotenant/agent/mig"
)

// ringInterval is how long a job waits before it is first taken to be in a ring, and between such looks.
const ringInterval = 30 * time.Second

// mayBeInRing tells whether a job waits for the instance of one that Slurm started no earlier, and that
// itself waits on another node. Jobs that hold room on one node and wait on another could wait for each
// other for ever, and every such ring has a link like this. A job that goes back to the queue breaks it,
// and returns as the later of the two.
func (q *Room) mayBeInRing(ctx context.Context, claim roster.Claim, c *roster.Card, w *wait) bool {
	if w.length() < ringInterval || claim.Place == nil {
		return false
	}
	if time.Since(w.ringChecked) < ringInterval {
		return w.inRing
	}
	w.ringChecked = time.Now()
	w.inRing = slices.ContainsFunc(q.node.JobsOn(c), func(other *roster.Job) bool {
		spans := len(other.Nodes) > 1 || strings.Contains(other.DisplayID, "+")
		if !spans || other.Start.Before(claim.Job.Start) || !isInTheWay(other, claim, c) {
			return false
		}
		// A site that refuses our remark on this job shows none on the other.
		job, err := q.slurm.Job(ctx, other.JobID, q.node.Name)
		return err == nil && (job.Remarks(waitingRemark) || !w.Remarked)
	})
	return w.inRing
}

// isInTheWay tells whether a job's instance is in the place that is kept for a claim, or alone in one that would do as well.
func isInTheWay(other *roster.Job, claim roster.Claim, c *roster.Card) bool {
	layout, owner := *c.Layout.Load(), roster.Owner(other.JobID)
	if slices.Contains(claim.Place.Blockers(layout.Instances), owner) {
		return true
	}
	holds := layout.Serves(other.JobID)
	layout.Instances = slices.DeleteFunc(slices.Clone(layout.Instances), func(i mig.Instance) bool { return i.Owner == owner })
	place, ok := layout.PlaceFor(claim.Job.AllocationOn(c), mig.Layout{})
	return holds && ok && place.InTheWay == 0
}
