package roster

import (
	"slices"

	"cotenant/agent/meter"
	"cotenant/agent/share"
)

// TakesGuests tells whether Slurm offers the card to guests.
func (c *Card) TakesGuests() bool { return c.GRES.Guest.GRES != "" }

// IsGuest tells whether the job holds nothing of its card, and uses what others leave idle.
func (j *Job) IsGuest() bool { return j.Allocation().GRES == share.GuestGRES }

// GuestsOn lists a card's guests. Slurm gives it one at a time, but the last may not have been cleared away.
func (r *Roster) GuestsOn(c *Card) []*Job {
	return slices.DeleteFunc(slices.Clone(r.Jobs()), func(j *Job) bool { return j.Refusal != "" || j.Card() != c || !j.IsGuest() })
}

// LendsCards tells whether the site and the job let guests onto its cards.
func (j *Job) LendsCards() bool {
	terms := j.Settings.Policies.For(j.Partition, j.QOS, j.Account)
	optedOut := j.Request.Alone && terms.MayOptOut()
	return terms.HasGuests() && !optedOut && !j.IsGuest() && len(j.Cards) <= meter.Cards && slices.ContainsFunc(j.Cards, (*Card).TakesGuests)
}
