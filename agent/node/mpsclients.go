package node

import (
	"context"
	"slices"
	"time"

	"cotenant/agent/meter"
	"cotenant/agent/monitor"
	"cotenant/agent/mps"
	"cotenant/agent/share"
)

// blame tells each job on a faulted server whose fault it was, as far as that is known.
func (n *Node) blame(s *mpsServer, fault mps.Fault) {
	var census monitor.Census
	var culprits, unseen []*tenant
	for t := range s.members {
		n.mu.Lock()
		clients := slices.Clone(t.processes)
		n.mu.Unlock()
		sampled := len(clients) > 0
		for _, step := range t.dir.Steps() {
			clients = append(clients, census.Members(step)...)
		}
		if slices.ContainsFunc(fault.Clients, func(pid int) bool { return slices.Contains(clients, pid) }) {
			culprits = append(culprits, t)
		} else if !sampled || len(s.members) == 1 {
			unseen = append(unseen, t)
		}
	}
	if len(culprits) == 0 && len(fault.Clients) > 0 && len(unseen) == 1 {
		culprits = unseen // the process came and went between two samples
	}
	const cure = " ended the GPU work of every job on the MPS server. --gpu-mode=timeslice or mig keeps faults apart."
	for t := range s.members {
		switch {
		case len(culprits) == 1 && culprits[0] == t:
			n.note(t, share.NoteOwnFault, "a fatal GPU error in this job"+cure)
		case len(culprits) == 1:
			n.note(t, share.NoteNeighbourFault, "a fatal GPU error in a neighbour, job %d,"+cure, culprits[0].id)
		default:
			n.note(t, share.NoteNeighbourFault, "a fatal GPU error, in this job or a neighbour,"+cure)
		}
	}
}

// terminateClients ends processes' GPU work, so that a signal to them cannot harm their neighbours.
func (n *Node) terminateClients(ctx context.Context, t *tenant, pids []int) {
	s := n.serverOf(t)
	if s == nil || len(pids) == 0 {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := s.daemon.Terminate(ctx, pids); err != nil {
		t.log.WithError(err).Warn("an MPS client may be killed with work in flight")
	}
}

// dyingRest spaces the searches for dying clients, however often jobs ring.
const dyingRest = 100 * time.Millisecond

// listenForDying lets a cancelled MPS client die at once. One that is not heard is found by the next sample.
func (n *Node) listenForDying(ctx context.Context) {
	var err error
	n.dyingBell, err = meter.NewBell(dyingRest, func() {
		for _, t := range n.allTenants() {
			n.serveDying(ctx, t)
		}
	})
	if err != nil {
		n.Log.Warn(err)
	}
}

// serveDying answers the processes that the interposer holds back from dying of a signal.
func (n *Node) serveDying(ctx context.Context, t *tenant) {
	n.mu.Lock()
	page, underMPS := t.page, t.server != nil
	n.mu.Unlock()
	if page == nil || !underMPS {
		return
	}
	dying := page.Dying()
	if len(dying) == 0 || !t.dying.CompareAndSwap(false, true) {
		return
	}
	go func() {
		n.terminateClients(ctx, t, dying)
		for _, pid := range dying {
			page.Acknowledge(pid)
		}
		t.dying.Store(false)
		if pause(ctx, dyingRest) {
			n.serveDying(ctx, t) // those that rang meanwhile
		}
	}()
}
