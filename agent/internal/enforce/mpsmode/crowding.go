package mpsmode

import (
	"fmt"

	"cotenant/agent/internal/watch"
	"cotenant/agent/share"
)

const (
	// nearlyFull is the part of a server's clients from which a job that holds too many is told.
	nearlyFull = 0.8
	// graceSamples is for how many samples in a row a job must be over its cap, since a process can start or exit between two readings.
	graceSamples = 3
)

// mostClients is how many processes one server takes, on Volta and later.
func mostClients(driver string) int {
	var branch int
	if _, err := fmt.Sscanf(driver, "%d", &branch); err == nil && branch >= 590 {
		return 60
	}
	return 48
}

// sharers lists the members of a server.
func (e *Enforcer) sharers(s *server) (members []*member) {
	for _, m := range e.allMembers() {
		if m.server == s {
			members = append(members, m)
		}
	}
	return members
}

// checkClients tells the jobs on a server if one of them is using up its clients. Slurm does not count
// those, and CUDA's error does not say who holds them.
func (e *Enforcer) checkClients(s *server) {
	members, total := e.sharers(s), 0
	for _, m := range members {
		total += int(m.processes.Load())
	}
	if float64(total) < nearlyFull*float64(e.mostClients) {
		return
	}
	for _, m := range members {
		part := max(int(m.job.Allocation().Share*float64(e.mostClients)), 1)
		if int(m.processes.Load()) <= part {
			continue
		}
		m.job.Note(share.NoteClients, "the job's MPS server takes %d processes and was nearly full, and the job had more than its part, which is %d. "+
			"Run fewer processes on the GPU, or use --gpu-mode=timeslice.", e.mostClients, part)
		for _, other := range members {
			if other != m && total >= e.mostClients {
				other.job.Note(share.NoteClients, "the job's MPS server was full, so a new process could not use the GPU: a neighbour, job %d, "+
					"had more than its part of the server's %d clients.", m.job.JobID, e.mostClients)
			}
		}
	}
}

// checkCap tells a job whose processes each have its whole cap, and those of its neighbours
// whose shortfall nothing can measure.
func (e *Enforcer) checkCap(m *member, o *watch.Observation) {
	if o.UncappedClients() <= 1 || m.limits.ThreadPercent >= 100 {
		m.overCap = 0
		return
	}
	if m.overCap++; m.overCap < graceSamples {
		return
	}
	cause := "some ran without cotenant's interposer"
	if o.Meter != nil && o.Meter.Coupled {
		cause = "their kernels wait for each other, and cannot take turns"
	}
	m.job.Note(share.NoteNotEnforced, "the job's cap of %s of the GPU applied to each of its processes, not to all together: %s. "+
		"Divide $CUDA_MPS_ACTIVE_THREAD_PERCENTAGE among them.", share.FormatPercent(m.limits.ThreadPercent/100), cause)
	for _, other := range e.node.JobsOn(m.server.card) {
		if other != m.job && other.Page() == nil {
			other.Note(share.NoteNotEnforced, "a neighbour, job %d, was not held to its cap under MPS, and may have slowed this job.", m.job.JobID)
		}
	}
}
