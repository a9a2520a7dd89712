package policy

import "slices"

// HasGuests tells whether a job may be a guest, and whether its GPUs take guests.
func (t Terms) HasGuests() bool { return t.Guests != nil && *t.Guests }

// MayOptOut tells whether a job may keep guests off its GPUs.
func (t Terms) MayOptOut() bool { return t.OptOut != nil && *t.OptOut }

// HasGuests tells whether any policy lets guests in.
func (l List) HasGuests() bool { return slices.ContainsFunc(l, Policy.HasGuests) }
