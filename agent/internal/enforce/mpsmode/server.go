package mpsmode

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"cotenant/agent/internal/roster"
	"cotenant/agent/mps"
	"cotenant/agent/share"
)

// server is a control daemon and the jobs that use it. It has a lock of its own because its user
// can stop the daemon, and must then hold up nobody else.
type server struct {
	card *roster.Card
	uid  int // or everyUser

	mu      sync.Mutex // is held across commands to the daemon
	daemon  mps.Daemon
	members map[*roster.Job]*member

	checking atomic.Bool // A periodic check is at work.
	checked  time.Time   // the round of samples in which one last began; only the watcher's goroutine uses it
}

// member is one job's place on a server.
type member struct {
	job    *roster.Job
	server *server
	limits mps.Limits

	// clients are the latest processes to have held GPU memory. They are kept past their end, since a
	// fault is logged after its culprit has died. The watcher replaces the list, and never changes it.
	clients atomic.Pointer[[]int]
	serving atomic.Bool // serveDying is at work.

	processes atomic.Int64 // how many used the GPU at the last sample
	overCap   int          // for how many samples in a row they did not share the cap; only the watcher's goroutine uses it
}

// join starts the daemon for its first job, and returns the variables that make a process its client.
func (s *server) join(ctx context.Context, m *member, control string) (map[string]string, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.daemon.Control = control
	if len(s.members) == 0 {
		if !s.daemon.MultiUser {
			s.daemon.GID = m.job.GID
		}
		if err := s.daemon.Start(ctx); err != nil {
			return nil, err
		}
	}
	if err := s.repairLocked(ctx); err != nil {
		return nil, err
	}
	s.members[m.job] = m
	if err := s.daemon.SetLimits(ctx, s.ceiling()); err != nil {
		delete(s.members, m.job)
		return nil, err
	}
	return s.daemon.ClientEnv(m.limits), nil
}

// ceiling is the largest of the members' limits, which is what a job gets if it unsets its own.
func (s *server) ceiling() mps.Limits {
	var ceiling mps.Limits
	for _, m := range s.members {
		ceiling.ThreadPercent = max(ceiling.ThreadPercent, m.limits.ThreadPercent)
		ceiling.MemoryBytes = max(ceiling.MemoryBytes, m.limits.MemoryBytes)
	}
	return ceiling
}

func (s *server) leave(ctx context.Context, j *roster.Job) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if fault, ok := s.daemon.NewFault(); ok {
		s.blame(fault)
		_ = s.daemon.ReplaceFaulted(ctx, true) // A failure shows in the next command too.
	}
	delete(s.members, j)
	if len(s.members) == 0 {
		return s.daemon.Stop(ctx)
	}
	return s.daemon.SetLimits(ctx, s.ceiling())
}

// repair restarts a dead daemon and replaces a faulted server.
func (s *server) repair(ctx context.Context) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.repairLocked(ctx)
}

func (s *server) repairLocked(ctx context.Context) error {
	if len(s.members) == 0 {
		return nil
	}
	if !s.daemon.Alive() {
		for j := range s.members {
			j.Note(share.NoteNotEnforced, "the job's MPS daemon died and was restarted. "+
				"A process that started in between had no cap on compute.")
		}
		if err := s.daemon.Start(ctx); err != nil {
			return err
		}
		return s.daemon.SetLimits(ctx, s.ceiling())
	}
	if fault, ok := s.daemon.NewFault(); ok {
		s.blame(fault)
		return s.daemon.ReplaceFaulted(ctx, true)
	}
	return nil
}

// stopIfUnused passes over a server that is busy, which is a sign of use.
func (s *server) stopIfUnused(ctx context.Context, control string, awaited func() bool) error {
	if !s.mu.TryLock() {
		return nil
	}
	defer s.mu.Unlock()
	if len(s.members) > 0 || awaited() {
		return nil
	}
	s.daemon.Control = control
	return s.daemon.Stop(ctx)
}

func (s *server) terminate(ctx context.Context, pids []int) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.daemon.Terminate(ctx, pids)
}

func (s *server) clients(ctx context.Context) (map[int]int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.daemon.Clients(ctx)
}
