package roster

import (
	"cmp"
	"slices"

	"cotenant/agent/mig"
	"cotenant/agent/share"
)

// Claim is a job that Slurm has put on a card in MIG mode, and that has no instance there yet.
type Claim struct {
	Job *Job
	// Place is kept for it. It is nil while the claims before it leave none.
	Place *mig.Place
}

// Claims lists a card's claims in the order in which Slurm started their jobs. They follow from the
// roster and the card's instances alone, so room is kept only for a job that holds an allocation.
func (r *Roster) Claims(c *Card) []Claim {
	layout := c.Layout.Load()
	if layout == nil {
		return nil
	}
	jobs := slices.DeleteFunc(r.JobsOn(c), func(j *Job) bool {
		return j.Stage() != Admitted || j.Resumed || j.AllocationOn(c).Mode != share.MIG || layout.Serves(j.JobID)
	})
	slices.SortFunc(jobs, func(a, b *Job) int {
		return cmp.Or(a.Start.Compare(b.Start), cmp.Compare(b.Priority, a.Priority), cmp.Compare(a.JobID, b.JobID))
	})
	var kept mig.Layout
	claims := make([]Claim, len(jobs))
	for i, j := range jobs {
		claims[i].Job = j
		if place, ok := layout.PlaceFor(j.AllocationOn(c), kept); ok {
			claims[i].Place, kept = &place, kept.With(place.Placement)
		}
	}
	return claims
}

// keptFrom gives the room on a card that is kept for the jobs before this one, or for all if it is nil.
func (r *Roster) keptFrom(c *Card, j *Job) (kept mig.Layout) {
	for _, claim := range r.Claims(c) {
		if claim.Job == j {
			break
		}
		if claim.Place != nil {
			kept = kept.With(claim.Place.Placement)
		}
	}
	return kept
}

// RoomOn lists the sizes of instance that a job would get at once if Slurm put it on the card now.
func (r *Roster) RoomOn(c *Card) []mig.Size {
	layout := c.Layout.Load()
	if layout == nil || layout.Geometry == nil {
		return nil
	}
	return layout.fitsAround(r.keptFrom(c, nil))
}

func (l *Layout) fitsAround(kept mig.Layout) []mig.Size {
	return l.Geometry.Fits(mig.Taken(l.Instances).Overlaid(kept))
}

// Serves tells whether a job has an instance on the card.
func (l *Layout) Serves(jobID uint32) bool {
	owner := Owner(jobID)
	return slices.ContainsFunc(l.Instances, func(i mig.Instance) bool { return i.Owner == owner && i.State != mig.Lost })
}

// PlaceFor is the place to keep for an allocation, clear of those that are kept already. A job that
// holds the whole card takes any instance.
func (l *Layout) PlaceFor(a share.Allocation, kept mig.Layout) (mig.Place, bool) {
	switch {
	case l.Geometry == nil:
		return mig.Place{}, false
	case IsWhole(a):
		return l.Geometry.Keep(l.Instances, kept, 1)
	default:
		return l.Geometry.Keep(l.Instances, kept, l.SlicesFor(a.Count, a.CountPerGPU))
	}
}

// LayoutOf describes a card as its manager last saw it.
func LayoutOf(m *mig.Manager) *Layout {
	return &Layout{Slices: m.Slices(), Sizes: m.Sizes(), Instances: m.Instances(), Geometry: m.Geometry()}
}

// Acquire gives a share its instance, outside the room that is kept for others. The caller holds the card's lock.
func (r *Roster) Acquire(m *mig.Manager, j *Job, c *Card) (mig.Instance, error) {
	a := j.AllocationOn(c)
	return m.AcquireAround(Owner(j.JobID), c.Layout.Load().SlicesFor(a.Count, a.CountPerGPU), r.keptFrom(c, j))
}

// KnownFull returns the error that Acquire would, if it takes no call to the driver to know it. A job
// that waits asks several times a second.
func (r *Roster) KnownFull(c *Card, j *Job) error {
	layout, a := c.Layout.Load(), j.AllocationOn(c)
	if layout == nil || layout.Geometry == nil || IsWhole(a) || j.Resumed || layout.Serves(j.JobID) {
		return nil
	}
	size, err := layout.Geometry.RoundUp(layout.SlicesFor(a.Count, a.CountPerGPU))
	fits := layout.fitsAround(r.keptFrom(c, j))
	if err == nil && !slices.Contains(fits, size) {
		return &mig.NoRoomError{Asked: size, Fits: fits}
	}
	return nil
}
