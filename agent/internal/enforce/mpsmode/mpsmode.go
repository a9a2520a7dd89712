// Package mpsmode enforces shares through NVIDIA's Multi-Process Service. It keeps a control daemon
// for each card and user, or one for all of a card's users where the site and the driver allow that.
package mpsmode

import (
	"context"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"cotenant/agent/internal/enforce"
	"cotenant/agent/internal/preload"
	"cotenant/agent/internal/roster"
	"cotenant/agent/jobdir"
	"cotenant/agent/meter"
	"cotenant/agent/mps"
	"cotenant/agent/share"
)

const (
	// everyUser stands for the uid of a card's multi-user server.
	everyUser = -1
	// nobodyGroup stands in for a user's group until one of their jobs tells it.
	nobodyGroup = 65534

	pipeVariable = "CUDA_MPS_PIPE_DIRECTORY"
)

// Controller is what MPS asks of Slurm.
type Controller interface {
	PrivateShm(ctx context.Context, node string) (file string, err error)
}

// Enforcer is the node's pool of MPS daemons.
type Enforcer struct {
	enforce.Idle
	node        *roster.Roster
	slurm       Controller
	mostClients int // of one server
	// shmIsPrivate is nil until Slurm's settings have been read.
	shmIsPrivate atomic.Pointer[bool]

	// mu comes after a server's lock, and is never held across a command to a daemon.
	mu      sync.Mutex
	servers map[serverKey]*server
	members map[*roster.Job]*member
	bell    *meter.Bell // rings when a process waits to die; nil unless Run runs
}

// serverKey is also the name of the daemon's folder.
type serverKey struct{ minor, uid int }

// New starts no daemon.
func New(node *roster.Roster, controller Controller, driverVersion string) *Enforcer {
	return &Enforcer{
		node: node, slurm: controller, mostClients: mostClients(driverVersion),
		servers: map[serverKey]*server{}, members: map[*roster.Job]*member{},
	}
}

func (e *Enforcer) root() string { return filepath.Join(e.node.RunDir, "mps") }

func (e *Enforcer) serverFor(c *roster.Card, uid int) *server {
	e.mu.Lock()
	defer e.mu.Unlock()
	key := serverKey{c.Minor, uid}
	if e.servers[key] == nil {
		daemon := mps.Daemon{Dir: e.dirOf(key), GPU: c.UUID, UID: uid, GID: nobodyGroup}
		if uid == everyUser {
			daemon.UID, daemon.GID, daemon.MultiUser = os.Geteuid(), os.Getegid(), true
		}
		e.servers[key] = &server{card: c, uid: uid, daemon: daemon, members: map[*roster.Job]*member{}}
	}
	return e.servers[key]
}

func (e *Enforcer) dirOf(key serverKey) string {
	return filepath.Join(e.root(), fmt.Sprintf("%d.%d", key.minor, key.uid))
}

// memberOf returns nil for a job that is on no server.
func (e *Enforcer) memberOf(j *roster.Job) *member {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.members[j]
}

// Acquire makes the job's processes clients of a server, within its limits. A new job that could
// not reach one, or whose daemon is missing or hangs, falls back to time slices.
func (e *Enforcer) Acquire(ctx context.Context, j *roster.Job, grant *share.Grant) error {
	if !j.Resumed && e.jobsHavePrivateShm(ctx) {
		return &enforce.Fallback{
			Mode: share.Timeslice, Reason: "jobs cannot reach MPS from their private /dev/shm",
			Warning: "Slurm gives each job a /dev/shm of its own here, from which MPS cannot be reached, so the job runs in time slices.",
		}
	}
	m, env, err := e.join(ctx, j)
	if err != nil && (j.Resumed || ctx.Err() != nil) {
		return err
	}
	if err != nil {
		j.Log.WithError(err).Error("MPS cannot be set up")
		return &enforce.Fallback{
			Mode: share.Timeslice, Reason: "MPS could not be set up",
			Warning: fmt.Sprintf("MPS cannot be set up on this node (%v), so the job runs in time slices.", err),
		}
	}
	maps.Copy(grant.Env, env)
	j.Update(func(run *share.Run) { run.Allocations[0].ThreadPercent = new(m.limits.ThreadPercent) })
	// Without the interposer, MPS still limits each of the job's processes.
	_, _ = preload.Attach(j, grant, meter.Settings{TerminateOnSignal: true, ThreadCap: j.Allocation().ComputeLimit})
	e.enrol(m)
	return nil
}

func (e *Enforcer) jobsHavePrivateShm(ctx context.Context) bool {
	if known := e.shmIsPrivate.Load(); known != nil {
		return *known
	}
	file, err := e.slurm.PrivateShm(ctx, e.node.Name)
	if err != nil {
		e.node.Log.WithError(err).Warn("Slurm's settings for jobs' /dev/shm cannot be read")
	} else {
		e.shmIsPrivate.Store(new(file != ""))
	}
	return file != ""
}

// join returns the job's place on a server, and the variables that lead its processes there.
func (e *Enforcer) join(ctx context.Context, j *roster.Job) (*member, map[string]string, error) {
	a := j.Allocation()
	// MPS counts a process's context against its limit.
	limits := mps.Limits{ThreadPercent: 100 * a.ComputeLimit, MemoryBytes: *a.MemoryLimit + j.ContextReserve()}
	control := e.node.Settings().MPS.Control

	multiUser := j.Settings.MPS.MultiUser
	if earlier, ok := j.Dir.ReadGrant(); ok {
		// The job's processes stay where they are, whatever the setting is now.
		multiUser = strings.Contains(earlier.Env[pipeVariable], fmt.Sprintf(".%d/", everyUser))
	}
	if multiUser {
		m := &member{job: j, server: e.serverFor(j.Card(), everyUser), limits: limits}
		if env, err := m.server.join(ctx, m, control); err == nil {
			return m, env, nil
		}
		j.Log.Warn("mps.multi_user is set, but no multi-user server starts on this driver: each user gets their own")
	}
	m := &member{job: j, server: e.serverFor(j.Card(), j.UID), limits: limits}
	env, err := m.server.join(ctx, m, control)
	return m, env, err
}

// enrol records a job that has joined a server, and tells it and its neighbours if their servers must take turns.
func (e *Enforcer) enrol(m *member) {
	const turns = "another user's MPS server shared the GPU. Servers take turns, so the job's cap on compute applied within its turns only."
	e.mu.Lock()
	defer e.mu.Unlock()
	e.members[m.job] = m
	m.job.MPS.Store(&roster.MPSPlace{Server: m.server.uid})
	e.listenTo(m.job)
	for _, other := range e.members {
		if other.server.card == m.server.card && other.server != m.server {
			m.job.Note(share.NoteMode, turns)
			other.job.Note(share.NoteMode, turns)
		}
	}
}

// Release takes the job off its server, and stops the daemon after its last job.
func (e *Enforcer) Release(ctx context.Context, j *roster.Job) error {
	e.mu.Lock()
	m := e.members[j]
	delete(e.members, j)
	e.mu.Unlock()
	if m == nil {
		return nil
	}
	return m.server.leave(ctx, j)
}

// StepStarting makes sure that the step's processes will find a sound server.
func (e *Enforcer) StepStarting(ctx context.Context, j *roster.Job, _ int, grant *share.Grant) {
	if m := e.memberOf(j); m != nil {
		if err := m.server.repair(ctx); err != nil {
			grant.Warning = fmt.Sprintf("the job's MPS daemon cannot be restored (%v), so this step has no cap on compute.", err)
		}
	}
}

// Reconcile stops the daemons that no job uses, such as one that was started just before a crash.
func (e *Enforcer) Reconcile(ctx context.Context) {
	entries, _ := os.ReadDir(e.root())
	for _, entry := range entries {
		var key serverKey
		if _, err := fmt.Sscanf(entry.Name(), "%d.%d", &key.minor, &key.uid); err != nil {
			continue
		}
		c := e.node.FindCard(func(c *roster.Card) bool { return c.Minor == key.minor })
		if c == nil {
			continue
		}
		awaited := func() bool { return e.isAwaited(c, key) }
		if err := e.serverFor(c, key.uid).stopIfUnused(ctx, e.node.Settings().MPS.Control, awaited); err != nil {
			e.node.Log.WithError(err).Warn("an unused MPS daemon was not removed")
		}
	}
}

// isAwaited tells whether a daemon with no members may have a job that is yet to be picked up.
func (e *Enforcer) isAwaited(c *roster.Card, key serverKey) bool {
	isPending := func(j *roster.Job) bool { return j.Stage() == roster.Admitted && j.Mode() == share.MPS }
	isGranted := func(id uint32) bool {
		grant, _ := jobdir.For(e.node.RunDir, id).ReadGrant()
		return filepath.Dir(grant.Env[pipeVariable]) == e.dirOf(key)
	}
	return slices.ContainsFunc(e.node.JobsOn(c), isPending) || slices.ContainsFunc(jobdir.List(e.node.RunDir), isGranted)
}
