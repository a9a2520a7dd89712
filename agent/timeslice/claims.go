package timeslice

import (
	"cmp"
	"slices"
)

// claim is what one job is owed by another, in seconds per share.
type claim struct {
	amount   float64
	enforced bool
}

// overuses says that the job has queued far more than its quota, which long kernels cannot help.
func (t *tenant) overuses() bool { return t.sinceLaunch > 2*t.quota }

// patience is how long a debtor stays held once its creditor is idle. It is 0 unless the debt comes
// from overuse: then any short gap would let in another long kernel, and the debt would never be paid.
func (t *tenant) patience(debtor *tenant) float64 {
	return clamp((t.claims[debtor].amount*debtor.Share-4*debtor.quota)/10, 0, maxPatience)
}

func (t *tenant) presses(debtor *tenant) bool {
	c := t.claims[debtor]
	return c != nil && c.enforced && !debtor.Collective && (t.Wanting || t.idleFor < t.patience(debtor))
}

// fairProgress counts a job that waits for its own limit or debt as running, since nobody else is to blame.
func (t *tenant) fairProgress(dt float64) float64 {
	if t.overLimit() || t.Rest > 0 {
		return dt
	}
	return t.progress
}

func (t *tenant) updateClaims(dt float64, tenants []*tenant) {
	progress := t.fairProgress(dt)
	for _, other := range tenants {
		if other == t {
			continue
		}
		c := t.claims[other]
		if c == nil {
			c = &claim{}
			t.claims[other] = c
		}
		// The token settles what dense jobs owe each other, but a debt outlasts their being dense.
		if t.takesTurns() && other.takesTurns() {
			c.amount = other.virtual - t.virtual
			c.enforced = t.patience(other) > 0
			continue
		}
		// Only waiting earns a claim, and only overuse takes it far.
		threshold := other.quota / other.Share
		ceiling := max(c.amount, 2*threshold)
		if other.overuses() || other.Collective {
			ceiling = maxDebt / other.Share
		}
		floor := -claimSlack / max(t.Share, other.Share)
		if opposite := other.claims[t]; opposite != nil {
			floor -= max(opposite.amount, 0)
		}
		// A neighbour with short gaps uses little, but its switches cost this job much. So the job may also
		// ask to progress as well as that neighbour does, up to its guarantee.
		due := other.own / other.Share
		if other.Wanting {
			due += dt * max(min(other.speed/other.Share, 1)-other.use/other.Share, 0)
		}
		change := min(due-progress/t.Share, (dt-progress)*(1/t.Share+1/other.Share))
		c.amount = clamp(c.amount+change, floor, ceiling)
		c.enforced = c.amount > threshold || c.enforced && c.amount > 0
	}
}

// enforceClaims goes from those who owe least, and a job that is held has no say. So claims cannot deadlock.
func enforceClaims(tenants []*tenant) {
	debts := make(map[*tenant]float64)
	for _, t := range tenants {
		for other, c := range t.claims {
			if t.presses(other) {
				debts[other] = max(debts[other], c.amount)
			}
		}
	}
	if len(debts) == 0 {
		return
	}
	ordered := slices.Clone(tenants)
	slices.SortStableFunc(ordered, func(a, b *tenant) int { return cmp.Compare(debts[a], debts[b]) })
	for i, t := range ordered {
		if t.Hold {
			continue
		}
		for _, other := range ordered[i+1:] {
			if t.presses(other) {
				other.Hold, t.Favoured = true, true
			}
		}
	}
}
