package fleet

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"sync"
	"sync/atomic"
	"time"

	"cotenant/agent/api"
	"cotenant/agent/share"
	"cotenant/agent/slurm"
	"cotenant/db/packed"
)

const callTimeout = 10 * time.Second

// ErrNoAgent marks a host on which no agent listens, such as a login node.
var ErrNoAgent = errors.New("there is no agent")

// agent is one that has answered.
type agent struct {
	socket string
	status share.Status
}

func call(ctx context.Context, socket string, request api.Request) (api.Reply, error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	return api.Call(ctx, socket, request)
}

// sockets are where this host's agents would listen. There is always one, so that an error can name it.
func (s *Source) sockets() (sockets []string) {
	for _, dir := range s.Site.RunDirs() {
		sockets = append(sockets, api.Socket(dir))
	}
	if len(sockets) == 0 {
		return []string{api.Socket(s.Site.RunDir)}
	}
	return sockets
}

// OwnGrant is the grant of the job that this process is in, or nil.
//
// Deprecated: `cotenant env` asks the agents itself.
func (s *Source) OwnGrant(ctx context.Context) (*share.Grant, error) {
	var failures []error
	for _, socket := range s.sockets() {
		reply, err := call(ctx, socket, api.Request{Op: api.OwnGrant})
		if reply.Grant != nil {
			return reply.Grant, nil
		}
		if !errors.Is(err, fs.ErrNotExist) {
			failures = append(failures, err)
		}
	}
	return nil, errors.Join(failures...)
}

// findAgents asks each agent on this host for its status.
func (s *Source) findAgents(ctx context.Context) (agents []agent, failures []error) {
	for _, socket := range s.sockets() {
		reply, err := call(ctx, socket, api.Request{Op: api.Status})
		switch {
		case err == nil && reply.Status != nil:
			agents = append(agents, agent{socket: socket, status: *reply.Status})
		case errors.Is(err, fs.ErrNotExist):
			failures = append(failures, fmt.Errorf("%w at %s", ErrNoAgent, socket))
		case errors.Is(err, api.ErrDown):
			failures = append(failures, fmt.Errorf("the agent at %s does not answer", socket))
		default:
			failures = append(failures, fmt.Errorf("the agent at %s gave no status: %w", socket, err))
		}
	}
	return agents, failures
}

// Statuses returns the live state of each node on this host.
func (s *Source) Statuses(ctx context.Context) ([]share.Status, error) {
	agents, failures := s.findAgents(ctx)
	if len(agents) == 0 {
		return nil, fmt.Errorf("%w\nStart cotenantd, or add --all to see what the nodes last told Slurm", errors.Join(failures...))
	}
	s.warnOf(failures)
	statuses := make([]share.Status, len(agents))
	for i, agent := range agents {
		statuses[i] = agent.status
	}
	return statuses, nil
}

// warnOf passes over a missing socket, which is the usual thing on a login node.
func (s *Source) warnOf(failures []error) {
	for _, failure := range failures {
		if !errors.Is(failure, ErrNoAgent) && !errors.Is(failure, slurm.ErrNoAccounting) {
			s.warn(failure.Error() + "; what only it knows is left out")
		}
	}
}

var runCodec = sync.OnceValue(packed.For[share.Run])

// eachRun reads an agent's runs a page at a time. It passes over a damaged record with a warning.
func (a agent) eachRun(ctx context.Context, query share.Query, warn func(string), visit func(share.Run)) error {
	var damaged atomic.Bool
	produce := func(send func(func() ([]share.Run, error))) error {
		for {
			reply, err := call(ctx, a.socket, api.Request{Op: api.Runs, Query: query})
			if err != nil {
				return err
			}
			page := orZero(reply.Runs)
			send(func() ([]share.Run, error) {
				runs, err := runCodec().UnmarshalAll(page.Packed, page.Runs)
				damaged.CompareAndSwap(false, err != nil)
				return runs, nil
			})
			if page.Next == 0 || page.Next == query.After {
				return nil
			}
			query.After = page.Next
		}
	}
	err := inParallel(produce, func(runs []share.Run) {
		for _, run := range runs {
			visit(run)
		}
	})
	if err != nil {
		return fmt.Errorf("the agent of %s: %w", a.status.Node, err)
	}
	if damaged.Load() {
		warn("the agent of " + a.status.Node + " has a damaged record, which is left out")
	}
	return nil
}
