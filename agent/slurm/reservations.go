package slurm

import (
	"slices"
	"time"
)

// covers errs towards yes, so that a list which cannot be read still bounds a job.
func (r Reservation) covers(nodes []string) bool {
	if r.Nodes == "" {
		return false
	}
	reserved, err := ExpandHosts(r.Nodes)
	return err != nil || slices.ContainsFunc(nodes, func(node string) bool { return slices.Contains(reserved, node) })
}

// LatestEnd is the time beyond which a running job's limit must not be moved, and what sets it: its
// own reservation's end, another's start on one of its nodes, or its --deadline. It is zero if nothing does.
func (j Job) LatestEnd(reservations []Reservation) (latest time.Time, cause string) {
	bound := func(at time.Time, why string) {
		if !at.IsZero() && (latest.IsZero() || at.Before(latest)) {
			latest, cause = at, why
		}
	}
	bound(j.FinishBy, "its --deadline")
	for _, r := range reservations {
		switch {
		case r.Name == j.Reservation:
			bound(r.End, "the end of its reservation")
		case r.End.After(j.Deadline) && r.covers(j.Nodes):
			bound(r.Start, "a reservation of its node")
		}
	}
	return latest, cause
}
