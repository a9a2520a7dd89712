package node

import (
	"cmp"
	"fmt"
	"time"

	"cotenant/agent/share"
	"cotenant/agent/slurm"
)

// watchedFor is how long after the last steered job the node goes on publishing its jobs. Without a
// co-scheduler it never does, and jobs cost slurmctld no more calls.
const watchedFor = time.Hour

// sizing is what the node knows of the co-scheduler. It is guarded by Node.mu.
type sizing struct{ lastSteered time.Time }

func (s sizing) watched() bool { return time.Since(s.lastSteered) < watchedFor }

// past is what earlier runs say of a job, as the submit filter marked it. A user who imitates the
// mark gains nothing that --gpu-mode and --gpu-limit do not give.
type past struct {
	advice  *slurm.MarkedAdvice
	bursty  bool
	steered bool
}

// recall reads a new tenant's marks. No other code sees t yet.
func (n *Node) recall(t *tenant, marks slurm.Marks) {
	t.past = past{advice: marks.Advice, bursty: marks.Use != nil && marks.Use.Bursty, steered: marks.Steering != nil || !marks.HeldUntil.IsZero()}
}

// announce tells the co-scheduler on which GPU a new job is. The caller holds n.mu.
func (n *Node) announce(t *tenant) {
	if t.past.steered {
		n.sizing.lastSteered = time.Now()
	}
	if n.sizing.watched() {
		n.offerStale.raise()
	}
}

// advise suggests a mode for a job that leaves the choice to us. The caller holds n.mu.
func (n *Node) advise(t *tenant, in modeInputs) modeChoice {
	advice := t.past.advice
	if advice == nil || !in.mpsIsSafe && (advice.Mode == share.MPS || !t.past.bursty) {
		return modeChoice{}
	}
	return modeChoice{mode: advice.Mode, reason: "by its earlier runs, " + advice.Reason}
}

// adviseLimit gives the ceiling on compute. It is the model's where both the site and the job have
// left MPS to us, and never under the share. The caller holds n.mu.
func (t *tenant) adviseLimit(in modeInputs, asked float64) float64 {
	a := t.seats[0].allocation()
	ours := in.asked == share.Auto && in.configured == share.Auto && in.mpsIsSafe && a.GRES == "shard"
	if asked > 0 || !ours || a.Mode != share.MPS || t.past.advice == nil {
		return asked
	}
	limit := max(t.past.advice.Cap, a.Share)
	if a.Reason != in.advised.reason {
		a.Reason += fmt.Sprintf("; by its earlier runs, it gets %.0f%% of threads", 100*limit)
	}
	return limit
}

// describeLoad adds a GPU's jobs to its offer. The caller holds n.mu.
func (n *Node) describeLoad(c *card, offer *share.GPUOffer) {
	if !n.sizing.watched() {
		return
	}
	for _, s := range n.seatsOn(c) {
		a := s.allocation()
		offer.Jobs = append(offer.Jobs, share.Placed{
			JobID: s.tenant.id, Share: float64(cmp.Or(s.tenant.padded, a.Count)) / float64(a.CountPerGPU), Mode: a.Mode, Limit: a.ComputeLimit,
		})
	}
}
