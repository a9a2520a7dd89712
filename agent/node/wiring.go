package node

import (
	"context"

	"cotenant/agent/history"
	"cotenant/agent/internal/enforce"
	"cotenant/agent/internal/enforce/guestmode"
	"cotenant/agent/internal/enforce/migmode"
	"cotenant/agent/internal/enforce/mpsmode"
	"cotenant/agent/internal/enforce/slicemode"
	"cotenant/agent/internal/enforce/wholemode"
	"cotenant/agent/internal/lending"
	"cotenant/agent/internal/publish"
	"cotenant/agent/internal/recorder"
	"cotenant/agent/internal/roster"
	"cotenant/agent/internal/sampling"
	"cotenant/agent/internal/waitroom"
	"cotenant/agent/internal/watch"
	"cotenant/agent/internal/watch/cpuneed"
	"cotenant/agent/internal/watch/escape"
	"cotenant/agent/internal/watch/extend"
	"cotenant/agent/internal/watch/grow"
	"cotenant/agent/internal/watch/guarantee"
	"cotenant/agent/internal/watch/idle"
	"cotenant/agent/internal/watch/memory"
	"cotenant/agent/internal/watch/neighbours"
	"cotenant/agent/share"
	"cotenant/agent/slurm"
)

// cluster is all that the node and its parts ask of Slurm. Each part declares its own share of it.
type cluster interface {
	controller
	inventory
	extend.Controller
	grow.Controller
	idle.Controller
	guestmode.Controller
	mpsmode.Controller
	publish.Controller
	publish.Comments
	sampling.Controller
	waitroom.Controller
}

// waitingRoom deals with the jobs whose enforcer has no room for them.
type waitingRoom interface {
	// Arrived gives a job the count that it asked for. It returns Slurm's larger count, or 0.
	Arrived(ctx context.Context, job *slurm.Job) (padded int)
	// NoRoom returns what to tell a step, which asks again unless it is refused.
	NoRoom(ctx context.Context, j *roster.Job, batchStep bool, cause error) (message string, refused bool)
	// Started ends a job's wait, if it had one.
	Started(ctx context.Context, j *roster.Job)
	YieldToRival(ctx context.Context, j *roster.Job, holdsScript bool) error
}

// wired holds the parts that the node calls in the course of a job's life.
type wired struct {
	modes     enforce.Modes
	guests    *guestmode.Enforcer
	waiting   waitingRoom
	sampler   *sampling.Sampler
	recorder  *recorder.Recorder
	publisher *publish.Publisher
	history   *history.Service

	// These are called with the job's lock held.
	onScriptEnd   []func(context.Context, *roster.Job)
	beforeRelease []func(*roster.Job)
	afterRelease  []func(*roster.Job)

	// Each of these runs in a goroutine of its own until the agent stops.
	loops []func(context.Context)
}

// wire makes the node's parts. A new mode or watcher is one more line in one of the two lists here.
func (n *Node) wire(ctx context.Context, cluster cluster) {
	node := n.roster
	room := waitroom.New(ctx, node, cluster, n.Store)
	lender := lending.New(node, n.Topology, n.slurmCores)
	grower := grow.Watcher{Node: node, Slurm: cluster, Queue: room}
	extender := extend.Watcher{Node: node, Slurm: cluster, GiveBackGPU: grower.GiveBackGPU}
	n.waiting = room
	n.publisher = publish.New(node, cluster, n.Driver.Version)
	n.history = history.New(*node.Settings(), n.Store, n.Slurm, n.Status, n.Log)
	n.recorder = recorder.New(node, n.Store, n.history.RunEnded)
	n.guests = guestmode.New(node, cluster, n.publisher.Changed)

	n.modes = enforce.Modes{
		share.Guest:     n.guests,
		share.Whole:     wholemode.Enforcer{},
		share.Timeslice: slicemode.New(node),
		share.MPS:       mpsmode.New(node, cluster, n.Driver.Version),
		share.MIG:       migmode.New(node, migmode.Options{Changed: n.publisher.Changed}),
	}
	watchers := []watch.Watcher{
		memory.Watcher{Node: node, Modes: n.modes},
		escape.Watcher{Node: node, Modes: n.modes},
		guarantee.Watcher{},
		neighbours.Watcher{},
		grower,
		extender,
		idle.Watcher{Node: node, Slurm: cluster, Changed: n.publisher.Changed},
		cpuneed.Watcher{Node: node, Learner: lender},
	}

	for _, enforcer := range n.modes {
		n.loops = append(n.loops, enforcer.Run)
		if watcher, ok := enforcer.(watch.Watcher); ok {
			watchers = append(watchers, watcher)
		}
	}
	watching := watch.NewSet(watchers...)
	n.sampler = sampling.New(node, cluster, func(ctx context.Context, round []*watch.Observation) {
		n.recorder.StoreSamples(ctx, round)
		watching.Deliver(round)
	})
	n.onScriptEnd = append(n.onScriptEnd, grower.ScriptEnded)
	n.beforeRelease = append(n.beforeRelease, n.guests.ReleaseOwner, lender.Leave)
	n.afterRelease = append(n.afterRelease, room.Leave, extender.Leave, n.publisher.Released)
	n.loops = append(n.loops, n.reconcileLoop, n.fetchFactsEarly, n.seekUnheard,
		n.sampler.Run, watching.Run, n.publisher.Run, publish.NewLive(node, cluster).Run, room.Run, lender.Run, n.history.Run)
}

// fetchFactsEarly is for lending, which may need the node's count of cores before a job is admitted.
func (n *Node) fetchFactsEarly(ctx context.Context) {
	if n.roster.Settings().CPU.LendUnallocated {
		_, _ = n.slurmFacts(ctx) // If slurmctld is away, the next admission asks again.
	}
}

// slurmCores is how many cores the node offers through Slurm, or 0 while that is unknown.
func (n *Node) slurmCores() int {
	if facts := n.facts.Load(); facts != nil {
		return facts.cores
	}
	return 0
}
