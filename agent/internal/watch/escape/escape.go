// Package escape tells a job whose processes use the GPU outside its limits, as happens in a
// container that does not get our files or variables, and in an ssh login.
package escape

import (
	"context"

	"cotenant/agent/internal/enforce"
	"cotenant/agent/internal/roster"
	"cotenant/agent/internal/watch"
	"cotenant/agent/share"
)

// graceSamples is for how many samples a process may hold GPU memory before its limits should show.
const graceSamples = 3

// Watcher watches the jobs that only software limits.
type Watcher struct {
	Node  *roster.Roster
	Modes enforce.Modes
}

type watched struct {
	Watcher
	job *roster.Job

	ages       map[int]int // for how many samples each process has held GPU memory
	wasMissing bool        // At the last sample, the interposer counted fewer processes than the driver.
}

// Watch begins to count the job's processes.
func (w Watcher) Watch(j *roster.Job) watch.Observer {
	if !j.SharesMemory() || j.IsGuest() { // A guest that does this is sent away.
		return nil
	}
	return (&watched{Watcher: w, job: j}).observe
}

func (w *watched) observe(ctx context.Context, o *watch.Observation) {
	pastGrace, justPast := w.age(o.Uses[0].Processes)

	// It must be so twice in a row, since a process can exit between the two readings.
	missing := w.job.Page() != nil && pastGrace > o.Claim.MeteredProcesses
	if missing && w.wasMissing {
		w.job.Note(share.NoteNotEnforced, "a process used the GPU without cotenant's interposer, so it was not held to the job's share, "+
			"and its memory was only checked now and then. In a container, mount the files in $LD_PRELOAD and $COTENANT_METER and keep both variables; "+
			"in a TaskProlog, add to $LD_PRELOAD; in an ssh login, run: eval \"$(cotenant env)\"")
	}
	w.wasMissing = missing
	if len(justPast) > 0 {
		w.Node.Tasks.Go(func() { w.Modes.For(w.job).CheckProcesses(ctx, w.job, justPast) })
	}
}

// age counts one more sample for each process. It returns how many have used up their grace, and
// which have done so just now.
func (w *watched) age(processes map[int]uint64) (pastGrace int, justPast []int) {
	ages := map[int]int{}
	for pid := range processes {
		age, known := w.ages[pid]
		if !known && watch.IsMPSServer(pid) {
			continue // The job runs an MPS daemon of its own.
		}
		age++
		ages[pid] = age
		if age == graceSamples {
			justPast = append(justPast, pid)
		}
		if age >= graceSamples {
			pastGrace++
		}
	}
	w.ages = ages
	return pastGrace, justPast
}
