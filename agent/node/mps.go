package node

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"cotenant/agent/mps"
	"cotenant/agent/share"
)

// everyUser is the key of a GPU's multi-user server.
const everyUser = -1

// nobodyGroup stands in for a user's group until one of their jobs tells it.
const nobodyGroup = 65534

// mpsServer is a control daemon and the jobs that use it. It has a lock of its own because its user
// can stop the daemon, and must then hold up nobody else.
type mpsServer struct {
	mu      sync.Mutex
	daemon  mps.Daemon
	members map[*tenant]mps.Limits
	tending atomic.Bool
}

func (n *Node) mpsRoot() string { return filepath.Join(n.runDir, "mps") }

func (n *Node) serverFor(c *card, key int) *mpsServer {
	n.mu.Lock()
	defer n.mu.Unlock()
	if c.servers[key] == nil {
		daemon := mps.Daemon{Dir: filepath.Join(n.mpsRoot(), fmt.Sprintf("%d.%d", c.Minor, key)), GPU: c.UUID, UID: key, GID: nobodyGroup}
		if key == everyUser {
			daemon.UID, daemon.GID, daemon.MultiUser = os.Geteuid(), os.Getegid(), true
		}
		c.servers[key] = &mpsServer{daemon: daemon, members: map[*tenant]mps.Limits{}}
	}
	return c.servers[key]
}

// joinMPS returns the variables that make the job's processes clients within its limits.
func (n *Node) joinMPS(ctx context.Context, t *tenant) (map[string]string, error) {
	c, run := t.seats[0].card, n.snapshot(t)
	cfg, first := n.settingsFor(c), run.Allocations[0]
	// MPS counts a process's context against its limit.
	limits := mps.Limits{ThreadPercent: *first.ThreadPercent, MemoryBytes: *first.MemoryLimit + uint64(cfg.Memory.ContextReserve)}

	multiUser := cfg.MPS.MultiUser
	if earlier, ok := t.dir.ReadGrant(); ok { // its processes stay where they are, whatever the setting is now
		multiUser = strings.Contains(earlier.Env["CUDA_MPS_PIPE_DIRECTORY"], fmt.Sprintf(".%d/", everyUser))
	}
	server := n.serverFor(c, run.UID)
	if multiUser {
		if shared := n.serverFor(c, everyUser); n.join(ctx, shared, t, limits) == nil {
			server = shared
		} else {
			t.log.Warn("mps.multi_user is set, but no multi-user server starts on this driver: each user gets their own")
		}
	}
	if !server.daemon.MultiUser {
		if err := n.join(ctx, server, t, limits); err != nil {
			return nil, err
		}
	}

	n.mu.Lock()
	defer n.mu.Unlock()
	t.server = server
	for _, other := range n.seatsOn(c) {
		if other.tenant.server != nil && other.tenant.server != server {
			const turns = "another user's MPS server shared the GPU. Servers take turns, so the job's thread cap applied within its turns only."
			t.noteLocked(share.NoteMode, turns)
			other.tenant.noteLocked(share.NoteMode, turns)
		}
	}
	return server.daemon.ClientEnv(limits), nil
}

func (n *Node) join(ctx context.Context, s *mpsServer, t *tenant, limits mps.Limits) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.daemon.Control = n.settings().MPS.Control
	if len(s.members) == 0 {
		if !s.daemon.MultiUser {
			s.daemon.GID = n.snapshot(t).GID
		}
		if err := s.daemon.Start(ctx); err != nil {
			return err
		}
	}
	if err := n.tend(ctx, s); err != nil {
		return err
	}
	s.members[t] = limits
	err := s.daemon.SetLimits(ctx, s.ceiling())
	if err != nil {
		delete(s.members, t)
	}
	return err
}

// ceiling is the largest of the members' limits: what a job gets if it unsets its own.
func (s *mpsServer) ceiling() mps.Limits {
	var ceiling mps.Limits
	for _, limits := range s.members {
		ceiling.ThreadPercent = max(ceiling.ThreadPercent, limits.ThreadPercent)
		ceiling.MemoryBytes = max(ceiling.MemoryBytes, limits.MemoryBytes)
	}
	return ceiling
}

func (n *Node) serverOf(t *tenant) *mpsServer {
	n.mu.Lock()
	defer n.mu.Unlock()
	return t.server
}

func (n *Node) leaveMPS(ctx context.Context, t *tenant) error {
	s := n.serverOf(t)
	if s == nil {
		return nil
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if fault, ok := s.daemon.NewFault(); ok {
		n.blame(s, fault)
		_ = s.daemon.ReplaceFaulted(ctx, true) // a failure shows in the next command too
	}
	delete(s.members, t)
	if len(s.members) == 0 {
		return s.daemon.Stop(ctx)
	}
	return s.daemon.SetLimits(ctx, s.ceiling())
}

// checkServer makes sure that a new process of the job would find a sound server.
func (n *Node) checkServer(ctx context.Context, t *tenant) error {
	s := n.serverOf(t)
	if s == nil {
		return nil
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	return n.tend(ctx, s)
}

// tendServers checks every server in use without making the caller wait.
func (n *Node) tendServers(ctx context.Context) {
	inUse := map[*mpsServer]bool{}
	n.mu.Lock()
	for _, t := range n.tenants {
		inUse[t.server] = true
	}
	n.mu.Unlock()
	for s := range inUse {
		if s == nil || !s.tending.CompareAndSwap(false, true) {
			continue
		}
		n.background.Go(func() {
			defer s.tending.Store(false)
			s.mu.Lock()
			defer s.mu.Unlock()
			if err := n.tend(ctx, s); err != nil && ctx.Err() == nil {
				n.Log.WithField("gpu", s.daemon.GPU).WithError(err).Error("an MPS daemon cannot be restored")
			}
		})
	}
}

// tend restarts a dead daemon and replaces a faulted server. The caller holds s.mu.
func (n *Node) tend(ctx context.Context, s *mpsServer) error {
	if len(s.members) == 0 {
		return nil
	}
	if !s.daemon.Alive() {
		for t := range s.members {
			n.note(t, share.NoteNotEnforced, "the job's MPS daemon died and was restarted. A process that started in between had no thread limit.")
		}
		if err := s.daemon.Start(ctx); err != nil {
			return err
		}
		return s.daemon.SetLimits(ctx, s.ceiling())
	}
	if fault, ok := s.daemon.NewFault(); ok {
		n.blame(s, fault)
		return s.daemon.ReplaceFaulted(ctx, true)
	}
	return nil
}

// sweepMPS stops the daemons that no job uses, such as one started just before a crash.
func (n *Node) sweepMPS(ctx context.Context) {
	entries, _ := os.ReadDir(n.mpsRoot())
	for _, entry := range entries {
		var minor, key int
		if _, err := fmt.Sscanf(entry.Name(), "%d.%d", &minor, &key); err != nil {
			continue
		}
		c := n.findCard(func(c *card) bool { return c.Minor == minor })
		if c == nil || n.hasUnreadyTenant(c) {
			continue
		}
		s := n.serverFor(c, key)
		s.mu.Lock()
		if s.daemon.Control = n.settings().MPS.Control; len(s.members) == 0 {
			if err := s.daemon.Stop(ctx); err != nil {
				n.Log.WithError(err).Warn("an unused MPS daemon was not removed")
			}
		}
		s.mu.Unlock()
	}
}

func (n *Node) hasUnreadyTenant(c *card) bool {
	n.mu.Lock()
	defer n.mu.Unlock()
	return slices.ContainsFunc(n.seatsOn(c), func(s *seat) bool { return !s.tenant.ready })
}
