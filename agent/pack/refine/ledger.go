// Package refine fits the speed model to a site's own runs. A job's speed in a run is its rate of
// kernel launches over the rate that it has alone, so runs need not do the same amount of work.
// It is pure, and learns nothing from a run whose neighbours are not all known.
package refine

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"cotenant/agent/advice"
	"cotenant/agent/pack/profile"
	"cotenant/agent/share"
)

const (
	// keptRuns bounds a ledger's size. The latest are kept.
	keptRuns = 20_000
	// shortest is the length under which a run's start-up weighs too much in its rate.
	shortest = time.Minute
)

// Ledger holds what ended runs say of speeds. The zero value is empty and ready.
type Ledger struct{ runs map[runID]entry }

type runID struct {
	job   uint32
	start int64
	gpu   string
}

type entry struct {
	runID
	name       profile.Key
	uid        int
	node       string
	start, end time.Time

	mode       share.Mode
	part, cap  float64
	rate, busy float64 // launches a second, and the busy share; both 0 unless both are known
}

// Add takes in a run. Adding one twice changes nothing.
func (l *Ledger) Add(run share.Run) {
	if run.End == nil || len(run.Allocations) != 1 || run.Allocations[0].GPUUUID == "" || run.HasNote(share.NoteRefused) {
		return
	}
	held, length := run.Allocations[0], run.End.Sub(run.Start)
	e := entry{
		runID: runID{run.JobID, run.Start.Unix(), held.GPUUUID}, uid: run.UID, node: run.Node,
		start: run.Start.Truncate(time.Second), end: run.End.Truncate(time.Second), // Accounting has only whole seconds.
		// A job is as fast only on the same model of GPU. Accounting does not keep commands.
		name: profile.Identity{UID: run.UID, Name: run.Name}.Keys()[0] + profile.Key("/"+held.GPUName),
		mode: held.Mode, part: held.Share, cap: cmp.Or(held.ComputeLimit, 1),
	}
	sound := length >= shortest && len(run.Nodes) <= 1 && !slices.ContainsFunc(run.Notes, func(note share.Note) bool {
		return note.Kind != share.NoteMode && note.Kind != share.NoteGrowth && note.Kind != share.NoteFarCPUs && note.Kind != share.NoteTimeLimit
	})
	if usage := run.Usage; sound && usage.Kernels != nil && usage.Kernels.Launches > 0 && advice.Covers(usage.GPUBusy, length.Seconds()) {
		e.rate, e.busy = float64(usage.Kernels.Launches)/length.Seconds(), usage.GPUBusy.Mean
	}
	if l.runs == nil {
		l.runs = map[runID]entry{}
	}
	l.runs[e.runID] = e
	if len(l.runs) > 2*keptRuns {
		for _, old := range l.byEnd()[:keptRuns] {
			delete(l.runs, old.runID)
		}
	}
}

// Forget drops the runs that ended before a time.
func (l *Ledger) Forget(before time.Time) {
	maps.DeleteFunc(l.runs, func(_ runID, e entry) bool { return e.end.Before(before) })
}

func (l *Ledger) byEnd() []entry {
	return slices.SortedFunc(maps.Values(l.runs), func(a, b entry) int {
		return cmp.Or(a.end.Compare(b.end), cmp.Compare(a.job, b.job), cmp.Compare(a.gpu, b.gpu))
	})
}

// phase is a time in which the same runs held a GPU.
type phase struct {
	runs    []int
	seconds float64
}

// phasesOf gives the phases of each of the runs.
func phasesOf(runs []entry) [][]phase {
	type event struct {
		at  time.Time
		run int
	}
	byGPU := map[string][]event{}
	for i, e := range runs {
		byGPU[e.gpu] = append(byGPU[e.gpu], event{e.start, i}, event{e.end, i})
	}
	phases := make([][]phase, len(runs))
	for _, events := range byGPU {
		slices.SortStableFunc(events, func(a, b event) int { return a.at.Compare(b.at) })
		var present []int
		for i, next := range events {
			if len(present) > 0 && next.at.After(events[i-1].at) {
				p := phase{slices.Clone(present), next.at.Sub(events[i-1].at).Seconds()}
				for _, run := range present {
					phases[run] = append(phases[run], p)
				}
			}
			if at := slices.Index(present, next.run); at >= 0 {
				present = slices.Delete(present, at, at+1)
			} else {
				present = append(present, next.run)
			}
		}
	}
	return phases
}
