// Package node owns the state of one node's GPUs and jobs. Every operation can be repeated, what it
// sets up outlives the agent, and when it is unsure whether a job is alive it deletes nothing.
//
// Locks are taken in this order: a job's, then an MPS server's or a MIG GPU's, then Node.mu.
// Node.mu is never held across a call to Slurm, the driver or the database.
package node

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sirupsen/logrus"

	"cotenant/agent/api"
	"cotenant/agent/config"
	"cotenant/agent/cpu"
	"cotenant/agent/gpu"
	"cotenant/agent/history"
	"cotenant/agent/meter"
	"cotenant/agent/share"
	"cotenant/agent/slurm"
	"cotenant/db"
)

// Parts are what a Node works with.
type Parts struct {
	Name     string // Slurm's name for the node
	Driver   *gpu.Driver
	Slurm    slurm.Client
	Store    *db.DB
	Topology cpu.Topology
	Log      logrus.FieldLogger
}

// Node is the agent's state.
type Node struct {
	Parts
	runDir  string
	config  atomic.Pointer[config.Config]
	history *history.Service

	cards       []*card // in Slurm's order
	confinement confinement
	lending     lending
	sizing      sizing
	dyingBell   *meter.Bell
	jobLocks    jobLocks
	stepCalls   sync.Map // stepCall to chan stepAnswer
	offerStale  signal
	roomChanged signal
	background  sync.WaitGroup
	saving      sync.Mutex  // held while unsaved runs, or the waiters, are written
	storing     atomic.Bool // a round of samples is being written
	usageSaved  time.Time   // guarded by storing

	mu      sync.Mutex
	facts   *slurmFacts
	tenants map[uint32]*tenant
	waiters []*waiter   // oldest first
	unsaved []share.Run // records that the database has not taken yet
}

// New finds the node's GPUs and picks up the jobs that an earlier agent left.
func New(ctx context.Context, cfg config.Config, parts Parts) (*Node, error) {
	n := &Node{
		Parts: parts, runDir: cfg.RunDir, tenants: map[uint32]*tenant{},
		offerStale: newSignal(), roomChanged: newSignal(),
	}
	n.config.Store(&cfg)
	n.history = history.New(cfg, n.Store, n.Slurm, n.Status, n.Log)
	if err := n.findCards(ctx); err != nil {
		return nil, err
	}
	n.listenForDying(ctx)
	return n, n.resume(ctx)
}

// Run does the periodic work until ctx ends. It leaves the jobs as they are.
func (n *Node) Run(ctx context.Context) {
	for _, loop := range []func(context.Context){n.sampleLoop, n.reconcileLoop, n.offerLoop, n.waiterLoop, n.lendLoop, n.history.Run} {
		n.background.Go(func() { loop(ctx) })
	}
	for _, card := range n.cards {
		n.background.Go(func() { card.scheduler.Run(ctx) })
	}
	n.background.Wait()
}

// Reload applies new settings to the jobs that start from now on.
func (n *Node) Reload(cfg config.Config) {
	n.config.Store(&cfg)
	n.history.Reload(cfg)
	n.offerStale.raise()
}

func (n *Node) settings() config.Config { return *n.config.Load() }

// Handle answers one request. The server has checked that the caller may make it.
func (n *Node) Handle(ctx context.Context, caller api.Caller, request api.Request) (api.Reply, error) {
	var reply api.Reply
	var err error
	switch request.Op {
	case api.Prolog:
		err = n.prolog(ctx, request)
	case api.Epilog:
		n.epilog(ctx, request)
	case api.StepStart:
		reply.Grant, err = n.stepStart(ctx, caller, request)
	case api.TaskStart:
		n.taskStart(request)
	case api.StepEnd:
		reply.Lines = n.stepEnd(ctx, caller, request)
	case api.Status:
		reply.Status = new(n.statusFor(ctx, caller))
	case api.OwnGrant:
		reply.Grant = n.ownGrant(caller)
	case api.Runs:
		reply.Runs, err = n.runs(ctx, caller, request.Query)
	default:
		err = fmt.Errorf("unknown operation %.40q: is the agent older than this program?", request.Op)
	}
	if err != nil && caller.Trusted && ctx.Err() == nil {
		n.Log.WithFields(logrus.Fields{"op": request.Op, "job": request.JobID}).Error(err)
	}
	return reply, err
}

// slurmFacts are what only slurmctld can tell. They are fetched once, when first needed, so that
// the agent can start while slurmctld is away.
type slurmFacts struct {
	cluster        string
	cores, threads int
}

func (n *Node) slurmFacts(ctx context.Context) (*slurmFacts, error) {
	n.mu.Lock()
	facts := n.facts
	n.mu.Unlock()
	if facts != nil {
		return facts, nil
	}
	settings, err := n.Slurm.Settings(ctx)
	if err != nil {
		return nil, err
	}
	self, err := n.Slurm.Node(ctx, n.Name)
	if err != nil {
		return nil, err
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	n.facts = &slurmFacts{cluster: settings["ClusterName"], cores: self.Cores(), threads: self.Threads}
	return n.facts, nil
}
