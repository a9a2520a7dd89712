// Package memory is the watchdog: it deals with a job that has gone around its memory limit, and with that job alone.
package memory

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"syscall"
	"time"

	"cotenant/agent/config"
	"cotenant/agent/internal/enforce"
	"cotenant/agent/internal/roster"
	"cotenant/agent/internal/watch"
	"cotenant/agent/share"
)

const (
	// leastTolerance applies where context_reserve is smaller.
	leastTolerance = 256 * share.MiB
	// timeToCharge lets the interposer be told of memory that the driver has just taken by itself.
	timeToCharge = time.Second
	// lastResort is how much longer a job may keep such memory. Its allocations and launches fail meanwhile.
	lastResort = 5 * time.Minute
)

// ceilingOf is the most that the driver may count for a job: its limit, its context, and as much
// again, since a job that keeps to its limit has no say in the size of its context.
func ceilingOf(limit, contextReserve uint64) uint64 {
	return limit + contextReserve + max(contextReserve, leastTolerance)
}

// Watcher watches the jobs whose memory only software limits.
type Watcher struct {
	Node  *roster.Roster
	Modes enforce.Modes
}

type watched struct {
	Watcher
	job            *roster.Job
	limit, ceiling uint64

	over, escaped spell       // past its ceiling; and so even without what the interposer has charged
	limitedCgroup fs.FileInfo // the cgroup that the driver was last asked to limit
}

// Watch fixes the job's ceiling by the settings under which it was admitted.
func (w Watcher) Watch(j *roster.Job) watch.Observer {
	if !j.SharesMemory() {
		return nil
	}
	if cause := j.Card().NoProcesses; cause != nil {
		j.Note(share.NoteNotEnforced, "the memory watchdog was not in force, since %v.", cause)
	}
	limit := *j.Allocation().MemoryLimit
	return (&watched{Watcher: w, job: j, limit: limit, ceiling: ceilingOf(limit, j.ContextReserve())}).observe
}

func (w *watched) observe(ctx context.Context, o *watch.Observation) {
	w.limitCgroup(o.Claim.V2Cgroup)
	// What is done to an offender follows a reload, so that an admin can call the watchdog off at once.
	use, cfg := o.Uses[0], w.Node.Settings().Memory
	if !w.mustAct(o, cfg) {
		return
	}
	if cfg.Watchdog == config.WatchdogWarn {
		w.job.Note(share.NoteWatchdog, "the job held more GPU memory than its limit of %s, which can fail its neighbours. "+
			"Ask for a larger share.", share.FormatSize(w.limit))
		return
	}
	pid := largest(use.Processes)
	w.job.Note(share.NoteWatchdog, "the job held %s of GPU memory, past its limit of %s, so process %d was killed. "+
		"Ask for a larger share.", share.FormatSize(uint64(*use.Memory)), share.FormatSize(w.limit), pid)
	w.Node.Tasks.Go(func() { w.kill(ctx, pid) })
}

// mustAct leaves a job to its interposer for as long as that knows of the memory, and so refuses the job more.
func (w *watched) mustAct(o *watch.Observation, cfg config.Memory) bool {
	var held, charged uint64
	if bytes := o.Uses[0].Memory; bytes != nil {
		held = uint64(*bytes)
	}
	grace := cfg.WatchdogGrace
	if page := o.Meter; page != nil && page.Processes > 0 && cfg.Watchdog != config.WatchdogWarn {
		charged = min(page.MemoryExcess, page.MemoryUsed-min(page.MemoryUsed, w.limit), held)
		grace = max(grace, timeToCharge)
	}
	escaped := w.escaped.lasts(held-charged > w.ceiling, o.Sample.Time, grace)
	overdue := w.over.lasts(held > w.ceiling, o.Sample.Time, grace+lastResort)
	if escaped || overdue {
		w.over, w.escaped = spell{}, spell{}
	}
	return escaped || overdue
}

// spell is an unbroken time for which something has been so.
type spell struct{ since time.Time }

// lasts takes in whether it is so now, and tells whether it has been for this long.
func (s *spell) lasts(isSo bool, now time.Time, length time.Duration) bool {
	if !isSo {
		s.since = time.Time{}
	} else if s.since.IsZero() {
		s.since = now
	}
	return isSo && now.Sub(s.since) >= length
}

// limitCgroup has the driver keep the ceiling too, where it can. Between two steps of an allocation,
// Slurm can remove the job's cgroup and make it again.
func (w *watched) limitCgroup(dir string) {
	if dir == "" {
		return
	}
	cgroup, err := os.Stat(dir)
	if err != nil || os.SameFile(cgroup, w.limitedCgroup) {
		return
	}
	w.limitedCgroup = cgroup
	w.Node.Tasks.Go(func() {
		if err := w.job.Card().LimitCgroup(dir, w.ceiling); err != nil && !errors.Is(err, errors.ErrUnsupported) {
			w.job.Log.Warn(err)
		}
	})
}

// largest returns the process that holds the most. Of two that hold the same, it takes the higher pid.
func largest(processes map[int]uint64) (chosen int) {
	for pid, bytes := range processes {
		if bytes > processes[chosen] || bytes == processes[chosen] && pid > chosen {
			chosen = pid
		}
	}
	return chosen
}

func (w *watched) kill(ctx context.Context, pid int) {
	// This takes a handle, since the pid could be reused while the enforcer is at work.
	process, err := os.FindProcess(pid)
	if err != nil {
		return
	}
	defer process.Release() //nolint:errcheck // It cannot fail on Linux.
	w.Modes.For(w.job).BeforeKill(ctx, w.job, []int{pid})
	if err := process.Signal(syscall.SIGKILL); err != nil && !errors.Is(err, os.ErrProcessDone) {
		w.job.Log.WithError(err).Errorf("process %d was not killed", pid)
	}
}
