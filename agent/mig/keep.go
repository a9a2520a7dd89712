package mig

import "slices"

// Overlaid is a layout in which the slices of both are taken. It is for asking what is free.
func (l Layout) Overlaid(other Layout) Layout {
	return Layout{l.used | other.used, l.starts | other.starts}
}

// Taken is the layout that a new instance must fit into. Idle instances give way.
func Taken(instances []Instance) Layout {
	var layout Layout
	for _, instance := range instances {
		if instance.takesRoom() {
			layout = layout.with(instance.span())
		}
	}
	return layout
}

func (i Instance) takesRoom() bool { return i.State != Idle && i.State != Lost }

// Place is where a job that waits is to go.
type Place struct {
	Placement
	InTheWay int // how many jobs must end before it is free
}

// Blockers lists the owners of the instances that are in the place's way.
func (p Place) Blockers(instances []Instance) (owners []string) {
	for _, i := range instances {
		if i.takesRoom() && i.span().overlaps(p.span()) {
			owners = append(owners, i.Owner)
		}
	}
	return owners
}

// Keep chooses the place to keep for a job that waits for this many slices, clear of those that are
// kept already. There is none if no job's end would free one.
//
// It takes the place with the fewest jobs in the way, and the last among equals, which leaves the
// others the slices that pack best. While new jobs stay out of it, the choice can only change for a
// place that is nearer to being free, so the wait ends although nothing remembers the choice.
func (g *Geometry) Keep(instances []Instance, kept Layout, request int) (best Place, ok bool) {
	size, err := g.RoundUp(request)
	if err != nil {
		return best, false
	}
	for _, p := range g.offered {
		if p.Profile.Slices != size.Slices || !kept.free(p.span()) {
			continue
		}
		inTheWay := slices.DeleteFunc(slices.Clone(instances), func(i Instance) bool {
			return !i.takesRoom() || !i.span().overlaps(p.span())
		})
		if slices.ContainsFunc(inTheWay, func(i Instance) bool { return i.State == Stuck || i.State == Foreign }) {
			continue
		}
		if !ok || len(inTheWay) <= best.InTheWay {
			best, ok = Place{p, len(inTheWay)}, true
		}
	}
	return best, ok
}
