// Package node keeps the records of one node's jobs, and takes each job through its life: admission,
// its steps, its end, and being picked up by a later agent. Modes, watchers and all else are parts
// under agent/internal, which wiring.go joins to it.
//
// Every operation can be repeated, and when the node is unsure whether a job is alive it deletes
// nothing. docs/architecture.md gives the order of the locks.
package node

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/sirupsen/logrus"

	"cotenant/agent/api"
	"cotenant/agent/config"
	"cotenant/agent/cpu"
	"cotenant/agent/gpu"
	"cotenant/agent/internal/roster"
	"cotenant/agent/monitor"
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
	Topology cpu.Topology // is empty if the machine's cores are unknown
	Log      logrus.FieldLogger
}

// controller is what a job's life asks of Slurm.
type controller interface {
	Job(ctx context.Context, id uint32, node string) (slurm.Job, error)
	Active(ctx context.Context, node string, ids []uint32) (map[uint32]int, error)
	AllActive(ctx context.Context, node string) (map[uint32]int, error)
	Node(ctx context.Context, name string) (slurm.Node, error)
	Settings(ctx context.Context) (map[string]string, error)
	Drain(ctx context.Context, node, reason string) error
}

// Node is the agent's state.
type Node struct {
	Parts
	wired

	controller controller
	roster     *roster.Roster
	unopened   []int                      // the places in Slurm's list of the GPUs that NVML would not open
	facts      atomic.Pointer[slurmFacts] // is nil until slurmctld has answered
	stepCalls  sync.Map                   // from stepCall to chan stepAnswer

	// deciding is held from the choice of a job's mode until the job is on the roster, so that two
	// jobs that arrive together agree on their card's mode.
	deciding sync.Mutex
}

// New finds the node's GPUs and picks up the jobs that an earlier agent left.
func New(ctx context.Context, cfg config.Config, parts Parts) (*Node, error) {
	return newNode(ctx, cfg, parts, parts.Slurm, monitor.CgroupRoot)
}

func newNode(ctx context.Context, cfg config.Config, parts Parts, cluster cluster, cgroupRoot string) (*Node, error) {
	cards, unopened, err := findCards(ctx, parts, cluster)
	if err != nil {
		return nil, err
	}
	n := &Node{Parts: parts, controller: cluster, unopened: unopened}
	n.roster = roster.New(parts.Name, cgroupRoot, cards, cfg, parts.Log)
	n.wire(ctx, cluster)
	n.resume(ctx)
	return n, nil
}

// Run does the periodic work until ctx ends. It leaves the jobs as they are.
func (n *Node) Run(ctx context.Context) {
	for _, work := range n.loops {
		n.roster.Tasks.Go(func() { work(ctx) })
	}
	n.roster.Tasks.Wait()
	n.recorder.SaveAllUsage(context.WithoutCancel(ctx))
}

// Reload applies new settings to the jobs that start from now on.
func (n *Node) Reload(cfg config.Config) {
	n.roster.Reload(cfg)
	n.history.Reload(cfg)
	n.publisher.Changed()
}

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
		if wait, ok := errors.AsType[noRoomYet](err); ok {
			reply.Waiting, err = string(wait), nil
		}
		if j := n.roster.Job(request.JobID); j != nil && request.Batch && j.HoldsShare() && j.Mode() == share.MIG && j.Refusal == "" {
			reply.Gather = j.Gather
		}
	case api.TaskStart:
		n.taskStart(request)
	case api.StepEnd:
		reply = n.stepEnd(ctx, caller, request)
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
	coresAreCPUs   bool
	// prologAtAllocation says that every node of a job runs the prolog, whether or not a step starts there.
	prologAtAllocation bool
}

func (n *Node) slurmFacts(ctx context.Context) (*slurmFacts, error) {
	if facts := n.facts.Load(); facts != nil {
		return facts, nil
	}
	settings, err := n.controller.Settings(ctx)
	if err != nil {
		return nil, err
	}
	self, err := n.controller.Node(ctx, n.Name)
	if err != nil {
		return nil, err
	}
	facts := &slurmFacts{cluster: settings["ClusterName"], cores: self.Cores(), threads: max(self.IDsPerCore, self.Threads)}
	facts.coresAreCPUs = self.IDsPerCore > self.Threads
	facts.prologAtAllocation = strings.Contains(settings["PrologFlags"], "Alloc")
	n.facts.Store(facts)
	return facts, nil
}
