package policy

import "slices"

// HasGuests tells whether a job may be a guest, and whether its GPUs take guests.
func (t Terms) HasGuests() bool { return t.Guests != nil && *t.Guests }

// MayOptOut tells whether a job may keep guests off its GPUs.
func (t Terms) MayOptOut() bool { return t.OptOut != nil && *t.OptOut }

// HasGuests tells whether any policy lets guests in.
func (l List) HasGuests() bool { return slices.ContainsFunc(l, Policy.HasGuests) }

// HasGuestsIn tells whether any job of a partition may come under a policy that lets guests in.
func (l List) HasGuestsIn(partition string) (has bool) {
	for _, p := range l {
		if p.Guests != nil && admits(p.Partition, partition) && (*p.Guests || len(p.QOS)+len(p.Account) == 0) {
			has = *p.Guests
		}
	}
	return has
}
