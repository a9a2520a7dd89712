package overview

import (
	"fmt"
	"os/user"
	"slices"
	"strings"

	"cotenant/agent/slurm"
)

// whyShut continues "Partition NAME" if no job of the asker's on one node would start there. Otherwise it is empty.
func (a Asker) whyShut(p slurm.Partition) string {
	switch {
	case !p.IsUp:
		return "is not up"
	case !p.Admits(a.Account, a.QOS):
		return fmt.Sprintf("is closed to account %s with QOS %s. To ask about others, use -A and -q", a.Account, a.QOS)
	case p.RootOnly && a.User != "root":
		return "takes only root's jobs"
	case p.NeedsReservation:
		return "takes only jobs that have a reservation"
	case p.MinNodes > 1:
		return fmt.Sprintf("takes only jobs of %d nodes or more", p.MinNodes)
	}
	if member, known := a.isInAny(p.Groups); known && !member {
		return "is only for the groups " + someOf(p.Groups)
	}
	return ""
}

// isShown tells whether Slurm surely lists the partition for the asker.
func (a Asker) isShown(p slurm.Partition) bool {
	member, _ := a.isInAny(p.Groups)
	return member && !p.IsHidden
}

// isInAny is true of an empty list. The answer is unknown where only a directory service has the names.
func (a Asker) isInAny(groups []string) (member, known bool) {
	if len(groups) == 0 || a.User == "root" {
		return true, true
	}
	account, err := user.Lookup(a.User)
	if err != nil {
		return false, false
	}
	own, err := account.GroupIds()
	known = err == nil
	for _, name := range groups {
		if group, err := user.LookupGroup(name); err != nil {
			known = false
		} else if slices.Contains(own, group.Gid) {
			return true, true
		}
	}
	return false, known
}

// closure continues a node's name if a user's job could not be given it now, whatever its room. One that backfill
// has planned for a job that the user cannot see is closed, since there is no telling for how long it is free.
func (n *node) closure(user string) string {
	for _, state := range [][2]string{
		{"DOWN", "is down"}, {"NOT_RESPONDING", "is down"}, {"DRAIN", "is drained"}, {"MAINT", "is under maintenance"},
		{"RESERVED", "is reserved"}, {"REBOOT", "is to be rebooted"}, {"POWER", "is powered down"},
	} {
		if strings.Contains(n.State, state[0]) {
			return state[1]
		}
	}
	switch planned := strings.Contains(n.State, "PLANNED"); {
	case !n.Usable:
		return "is down"
	case !n.SetAside || n.Owner == user && user != "" || planned && !n.keptFrom.IsZero():
		return ""
	case planned:
		return "is planned for another job"
	default:
		return "is kept for another user or group"
	}
}

// occupancy continues a node's name if the partition's jobs may not join those that it has.
func (n *node) occupancy(p slurm.Partition, user string) string {
	switch {
	case n.FreeCPUs == n.CPUs:
		return ""
	case p.WholeNodes:
		return "is in use, and partition " + p.Name + " gives only whole nodes"
	case p.OneUser && n.Owner != user && n.cpusOf(func(job *slurm.Listed) bool { return job.User == user }) < n.CPUs-n.FreeCPUs:
		return "has another user's job, and partition " + p.Name + " gives a node to one user at a time"
	default:
		return ""
	}
}

// cpusOf sums what some of the node's visible jobs hold of it.
func (n *node) cpusOf(counts func(*slurm.Listed) bool) (cpus int) {
	for _, job := range n.jobs {
		if counts(job) {
			cpus += job.CPUs / job.NodeCount
		}
	}
	return cpus
}
