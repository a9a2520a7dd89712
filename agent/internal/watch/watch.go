// Package watch hands each round of samples to the watchers, which act on what jobs do. Each watcher
// is a package below this one and has a goroutine of its own, so one that stalls holds up neither
// another nor the sampler.
package watch

import (
	"context"
	"fmt"
	"maps"
	"os"
	"strings"
	"sync"

	"cotenant/agent/internal/roster"
	"cotenant/agent/meter"
	"cotenant/agent/monitor"
	"cotenant/agent/share"
)

// Observation is what one round of sampling saw of one job. All watchers share it, so none may change it.
type Observation struct {
	Job    *roster.Job
	Sample share.Sample
	Claim  monitor.Claim // what the host and the interposer say of the job
	Uses   []monitor.Use // what it used of each of its cards

	// Kernels is nil, and MeteredMemory unknown, unless a process of the job has used the interposer.
	Kernels       *share.Kernels
	MeteredMemory uint64         // the bytes that count towards the job's limit
	Meter         *meter.Reading // is nil when Kernels is

	Device monitor.Device // what the driver says of its first card, or of its instance there
	Round  []*Observation // of all jobs that were sampled with it
	Outage Outage         // is the same in all of a job's observations
}

// Outage is the time before this agent's start for which a job in time slices had no scheduler.
type Outage struct {
	Seconds float64
	Busy    float64 // The job had work on the GPU for at most this many of them.
}

// UncappedClients is how many times over a job under MPS can take its cap. Only the processes that have
// the interposer take turns, and not if their kernels wait for each other.
func (o *Observation) UncappedClients() int {
	metered, together := o.Claim.MeteredProcesses, 1
	if o.Meter != nil && o.Meter.Coupled {
		together = metered
	}
	return min(metered, together) + max(len(o.Uses[0].Processes)-metered, 0)
}

// IsMPSServer tells whether a process that holds GPU memory is the server of others.
func IsMPSServer(pid int) bool {
	name, _ := os.ReadFile(fmt.Sprintf("/proc/%d/comm", pid))
	return strings.HasPrefix(string(name), "nvidia-cuda-mps")
}

// Watcher is one thing that is watched for in every job.
type Watcher interface {
	// Watch is called at a job's first sample. It returns nil if the job is not its concern.
	Watch(j *roster.Job) Observer
}

// Observer is given one job's observations in order, and is dropped after the job's end. All of a
// watcher's observers run on its one goroutine, so what they remember needs no lock. They leave
// whatever may wait for Slurm, the driver or a daemon to Roster.Tasks, so that no other job waits.
type Observer func(ctx context.Context, o *Observation)

// Set is a node's watchers.
type Set struct {
	watchers []Watcher
	inboxes  []chan []*Observation // Each holds the newest round that its watcher has not taken.
}

// NewSet starts nothing.
func NewSet(watchers ...Watcher) *Set {
	s := &Set{watchers: watchers}
	for range watchers {
		s.inboxes = append(s.inboxes, make(chan []*Observation, 1))
	}
	return s
}

// Deliver never blocks: a watcher that is behind misses the older round. It takes one caller at a time.
func (s *Set) Deliver(round []*Observation) {
	for _, inbox := range s.inboxes {
		select {
		case <-inbox:
		default:
		}
		inbox <- round
	}
}

// Run runs the watchers until ctx ends.
func (s *Set) Run(ctx context.Context) {
	var running sync.WaitGroup
	for i, watcher := range s.watchers {
		running.Go(func() { serve(ctx, watcher, s.inboxes[i]) })
	}
	running.Wait()
}

func serve(ctx context.Context, watcher Watcher, inbox <-chan []*Observation) {
	observers := map[*roster.Job]Observer{}
	for {
		select {
		case <-ctx.Done():
			return
		case round := <-inbox:
			for _, o := range round {
				observer, known := observers[o.Job]
				if !known {
					observer = watcher.Watch(o.Job)
					observers[o.Job] = observer
				}
				if observer != nil && o.Job.Stage() == roster.Running {
					observer(ctx, o)
				}
			}
			maps.DeleteFunc(observers, func(j *roster.Job, _ Observer) bool { return j.Stage() == roster.Ending })
		}
	}
}
