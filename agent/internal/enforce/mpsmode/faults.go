package mpsmode

import (
	"context"
	"slices"

	"cotenant/agent/internal/roster"
	"cotenant/agent/internal/watch"
	"cotenant/agent/monitor"
	"cotenant/agent/mps"
	"cotenant/agent/share"
)

// keptClients is how many of a job's processes are remembered.
const keptClients = 128

// Watch makes the enforcer a watcher too: at each sample it checks the job's server and its clients.
func (e *Enforcer) Watch(j *roster.Job) watch.Observer {
	m := e.memberOf(j)
	if m == nil {
		return nil
	}
	return func(ctx context.Context, o *watch.Observation) {
		m.remember(o.Uses[0].Processes)
		e.serveDying(ctx, m)
		s := m.server
		m.processes.Store(int64(max(len(o.Uses[0].Processes), o.Claim.MeteredProcesses)))
		e.checkClients(s)
		e.checkCap(m, o)
		if s.checked.Equal(o.Sample.Time) || !s.checking.CompareAndSwap(false, true) {
			return
		}
		s.checked = o.Sample.Time
		e.node.Tasks.Go(func() {
			defer s.checking.Store(false)
			if err := s.repair(ctx); err != nil && ctx.Err() == nil {
				e.node.Log.WithField("gpu", s.card.UUID).WithError(err).Error("an MPS daemon cannot be restored")
			}
		})
	}
}

func (m *member) knownClients() []int {
	if clients := m.clients.Load(); clients != nil {
		return slices.Clip(*clients)
	}
	return nil
}

func (m *member) remember(processes map[int]uint64) {
	for pid := range processes {
		if known := m.knownClients(); !slices.Contains(known, pid) {
			m.clients.Store(new(append(known[max(len(known)-keptClients, 0):], pid)))
		}
	}
}

// blame tells each job on a faulted server whose fault it was, as far as that is known. The caller holds s.mu.
func (s *server) blame(fault mps.Fault) {
	const cure = " ended the GPU work of every job on the MPS server. --gpu-mode=timeslice or mig keeps faults apart."
	culprit := s.culprit(fault)
	for j := range s.members {
		switch culprit {
		case j:
			j.Note(share.NoteOwnFault, "a fatal GPU error in this job"+cure)
		case nil:
			j.Note(share.NoteNeighbourFault, "a fatal GPU error, in this job or a neighbour,"+cure)
		default:
			j.Note(share.NoteNeighbourFault, "a fatal GPU error in a neighbour, job %d,"+cure, culprit.JobID)
		}
	}
}

// culprit returns nil unless exactly one job can have caused the fault.
func (s *server) culprit(fault mps.Fault) *roster.Job {
	var census monitor.Census
	var culprits, unseen []*roster.Job
	for j, m := range s.members {
		clients := m.knownClients()
		sampled := len(clients) > 0
		for _, step := range j.Dir.Steps() {
			clients = append(clients, census.Members(step)...)
		}
		if slices.ContainsFunc(fault.Clients, func(pid int) bool { return slices.Contains(clients, pid) }) {
			culprits = append(culprits, j)
		} else if !sampled || len(s.members) == 1 {
			unseen = append(unseen, j)
		}
	}
	if len(culprits) == 0 && len(fault.Clients) > 0 {
		culprits = unseen // The process came and went between two samples.
	}
	if len(culprits) != 1 {
		return nil
	}
	return culprits[0]
}

// CheckProcesses notices processes that could not reach the MPS daemon, of which CUDA says nothing.
func (e *Enforcer) CheckProcesses(ctx context.Context, j *roster.Job, pids []int) {
	m := e.memberOf(j)
	if m == nil {
		return
	}
	clients, err := m.server.clients(ctx)
	if err != nil || j.Stage() != roster.Running {
		return
	}
	// A process that has exited meanwhile is no client either, nor is one that only draws.
	computing, _ := j.Card().ProcessLists()
	isHarmless := func(pid int) bool { return clients[pid] != 0 || !slices.Contains(computing, pid) }
	if outside := slices.DeleteFunc(slices.Concat(pids, j.MPS.Load().Outside), isHarmless); len(outside) > 0 {
		j.MPS.Store(&roster.MPSPlace{Server: m.server.uid, Outside: outside})
		j.Note(share.NoteNotEnforced, "a process used the GPU outside the job's MPS server, so it had no cap on compute. "+
			"It needs $CUDA_MPS_PIPE_DIRECTORY and the node's /dev/shm; or use --gpu-mode=timeslice, which needs neither.")
	}
}
