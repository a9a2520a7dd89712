package rig

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"cotenant/agent/mps"
	"cotenant/agent/timeslice/sim"
)

// Collective adds a kernel that waits for other ranks to a neighbour. The zero value adds none.
type Collective struct {
	Kernel uint64 // from emu.CollectiveKernel
	Every  int    // launches
}

// UseMPS makes later jobs clients of an MPS server, each capped at its share.
func (r *Rig) UseMPS() error {
	r.daemon = &mps.Daemon{
		Control: filepath.Join(r.machine.BinDir(), "nvidia-cuda-mps-control"), Dir: filepath.Join(r.dir, "mps"),
		GPU: r.machine.GPUs()[0].UUID, UID: os.Getuid(), GID: os.Getgid(),
	}
	return r.daemon.Start(context.Background())
}

// StartNeighbour runs a made-up program for ever. A rig can have one, since its processes are told
// from the other jobs' by not being any of those. A limit of 0 is none.
func (r *Rig) StartNeighbour(n sim.Neighbour, limit float64, collective Collective) (*Job, error) {
	if r.ownerOf(0) != nil {
		return nil, errors.New("the rig already has a neighbour")
	}
	number := map[bool]int{true: 1}
	var arguments []string
	for _, field := range []any{
		n.Processes, n.Threads, n.Streams, n.Kernel, n.Graph, n.SyncEvery, n.Gap,
		number[n.BlockingCopy], number[n.TempStreams], n.Lifetime, collective.Kernel, collective.Every,
	} {
		arguments = append(arguments, fmt.Sprintf("%d", field))
	}
	terms := n.Job()
	terms.Limit = limit
	command, page, err := r.prepare(terms, "neighbour", arguments...)
	if err != nil {
		return nil, err
	}
	if err := command.Start(); err != nil {
		return nil, fmt.Errorf("%w: run make", err)
	}
	job := &Job{Page: page, Process: command.Process, command: command}
	r.jobs = append(r.jobs, job)
	return job, nil
}

func (r *Rig) ownerOf(pid int) *Job {
	i := slices.IndexFunc(r.jobs, func(job *Job) bool { return job.Process.Pid == pid })
	if i < 0 {
		i = slices.IndexFunc(r.jobs, func(job *Job) bool { return job.memory == nil })
	}
	if i < 0 {
		return nil
	}
	return r.jobs[i]
}
