package timeslice

import "math"

// A job that spans nodes is slowed by a pause for each launch, and not by holds. While one rank is held,
// the others spin in their next collective and are charged for it. They are then held for longer, the
// first one spins in its turn, and the waits grow without end. Pauses that are short, and change slowly,
// are much the same on every node, so the ranks stay in step.
const (
	costMemory  = 0.3  // seconds of the job's own GPU time over which the cost of a launch is averaged
	debtScale   = 0.1  // a debt of this many seconds halves its use
	deepestCut  = 0.25 // of its fair use, however large the debt
	nearlyAll   = 0.9  // a job that may use this much is not slowed, since pausing at all has a cost
	longestRest = 10.0
)

// launchCost is the recent GPU time for each launch.
type launchCost struct{ time, launches float64 }

func (c *launchCost) add(own float64, launches uint64) {
	keep := math.Exp(-own / max(costMemory, 4*c.mean()))
	c.time, c.launches = c.time*keep+own, c.launches*keep+float64(launches)
}

func (c *launchCost) mean() float64 { return c.time / max(c.launches, 1) }

// rest is the pause for each launch that brings the job's use to what it may have.
func (t *tenant) rest(tenants []*tenant) float64 {
	use := 1.0
	if t.Limit < 1 {
		use = t.allowedUse(t.Limit, -t.allowance, t.Limit*limitBurst)
	}
	for _, other := range tenants {
		if c := other.claims[t]; c != nil && other.idleFor < maxPatience {
			slack := claimSlack / max(t.Share, other.Share)
			use = min(use, t.allowedUse(t.Share/activeShares(tenants), c.amount*t.Share, slack*t.Share))
		}
	}
	if use > nearlyAll {
		return 0
	}
	return min(t.cost.mean()*(1/use-1), longestRest)
}

// allowedUse is fair for a job that owes nothing, less for one in debt, and 1 for one that is owed so much.
func (t *tenant) allowedUse(fair, debt, fullCredit float64) float64 {
	if debt < 0 {
		return min(fair+(1-fair)*-debt/fullCredit, 1)
	}
	// The fair pause is itself the payment for the last launch.
	debt = max(debt-t.cost.mean(), 0)
	return min(fair, 1) * max(1/(1+debt/debtScale), deepestCut)
}

func activeShares(tenants []*tenant) (total float64) {
	for _, t := range tenants {
		if t.idleFor < maxPatience {
			total += t.Share
		}
	}
	return total
}
