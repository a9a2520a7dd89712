package totals

import (
	"cmp"
	"slices"
	"strings"

	"cotenant/agent/advice"
	"cotenant/agent/share"
	"cotenant/cmd/fleet"
)

// Waster is a run, or all the tasks of an array, that held much more than it used.
type Waster struct {
	JobID      *uint32    `json:"job_id"`     // of an array, its most wasteful task's
	DisplayID  string     `json:"display_id"` // of an array, as in 41_*
	Tasks      int        `json:"tasks"`      // the runs that are counted in this row
	Name       fleet.Text `json:"name"`
	User       fleet.Text `json:"user"`
	Unused     float64    `json:"gpu_hours_unused"`
	ShareUsed  float64    `json:"share_used"`
	MemoryUsed *float64   `json:"gpu_memory_used"` // its peak over what it held; of an array, the highest
	Advice     fleet.Text `json:"sbatch_line"`     // null unless it should ask for something else

	byPeaks bool // ShareUsed is an upper bound
	idle    bool // no run did any work on its GPU
}

// tally is a Waster that is being counted.
type tally struct {
	Waster
	measured, used float64
	peak           float64 // as in amounts
	worst          float64 // the most hours that one task left unused
	need           float64 // of the task that the advice is for
}

type arrayKey struct{ cluster, user, id string }

// maxArrays bounds the memory that tallies take.
const maxArrays = 100_000

// waste keeps the most wasteful runs, and a tally for each array.
type waste struct {
	keep   int
	most   []Waster
	arrays map[arrayKey]*tally
}

func (w *waste) add(job *fleet.Job, evidence []share.Run, a amounts) {
	id, _, isTask := strings.Cut(job.DisplayID, "_")
	starved := ranOutOfMemory(job) // Its share was too small, whatever it left unused.
	switch {
	case isTask && (a.measured > 0 || starved):
		array := w.array(job, id)
		if !starved {
			array.count(job, evidence, a)
		}
		// All tasks have one request, so it must suit the most demanding.
		if need := mostNeeded(evidence); need > array.need {
			array.need, array.Advice = need, adviceFor(job, evidence)
		}
	case !isTask && !starved && w.belongs(a.measured-a.used):
		single := tally{Waster: Waster{Advice: adviceFor(job, evidence)}}
		single.count(job, evidence, a)
		w.rank(single.Waster)
	}
}

func (w *waste) array(job *fleet.Job, id string) *tally {
	if array := w.arrays[arrayKey{string(job.Cluster), string(job.User), id}]; array != nil {
		return array
	}
	if w.arrays == nil {
		w.arrays = map[arrayKey]*tally{}
	}
	if len(w.arrays) >= maxArrays {
		w.forgetLesserHalf()
	}
	array := &tally{}
	w.arrays[arrayKey{clone(string(job.Cluster)), clone(string(job.User)), clone(id)}] = array
	return array
}

// forgetLesserHalf drops the arrays that have wasted least so far. One that goes on is counted afresh.
func (w *waste) forgetLesserHalf() {
	unused := make([]float64, 0, len(w.arrays))
	for _, array := range w.arrays {
		unused = append(unused, array.Unused)
	}
	slices.Sort(unused)
	median, room := unused[len(unused)/2], len(unused)/2
	kept := make(map[arrayKey]*tally, len(w.arrays))
	for key, array := range w.arrays {
		if array.Unused > median {
			kept[key] = array
		}
	}
	for key, array := range w.arrays {
		if array.Unused == median && len(kept) < room {
			kept[key] = array
		}
	}
	w.arrays = kept
}

// clone lets go of the row that a job's text is a part of.
func clone[S ~string](text S) S { return S(strings.Clone(string(text))) }

func (t *tally) count(job *fleet.Job, evidence []share.Run, a amounts) {
	if unused := a.measured - a.used; t.Tasks == 0 || unused > t.worst {
		t.worst, t.DisplayID, t.Name, t.User, t.JobID = unused, clone(job.DisplayID), clone(job.Name), clone(job.User), nil
		if job.JobID != nil {
			t.JobID = new(*job.JobID)
		}
	}
	t.Tasks, t.measured, t.used = t.Tasks+1, t.measured+a.measured, t.used+a.used
	t.Unused, t.ShareUsed = t.measured-t.used, t.used/t.measured
	figures := job.Figures()
	t.peak += a.peak
	t.byPeaks = mostlyPeaks(t.peak, t.measured)
	t.idle = (t.idle || t.Tasks == 1) && figures.Idle != nil && *figures.Idle
	if len(job.Runs) == 0 && len(evidence) > 0 { // A stand-in knows the GPU's size, which Slurm does not.
		figures.MemoryLimit = new(float64(evidence[0].Allocations[0].GPUMemory))
	}
	if memory := over(figures.MemoryPeak, figures.MemoryLimit); memory != nil {
		t.MemoryUsed = new(max(*memory, value(t.MemoryUsed)))
	}
}

func mostNeeded(evidence []share.Run) (most float64) {
	for i := range evidence {
		most = max(most, value(needOf(&evidence[i])))
	}
	return most
}

func adviceFor(job *fleet.Job, evidence []share.Run) fleet.Text {
	advise := advice.Next
	if job.State == "COMPLETED" {
		advise = advice.NextAfterSuccess
	}
	if next := advise(evidence...); next.Changed {
		return fleet.Text(next.Line)
	}
	return ""
}

func (w *waste) belongs(unused float64) bool {
	return unused > 0 && w.keep > 0 && (len(w.most) < w.keep || unused > w.most[w.keep-1].Unused)
}

func (w *waste) rank(waster Waster) {
	index, _ := slices.BinarySearchFunc(w.most, waster, func(a, b Waster) int {
		return cmp.Or(cmp.Compare(b.Unused, a.Unused), cmp.Compare(a.DisplayID, b.DisplayID))
	})
	w.most = slices.Insert(w.most, index, waster)
	w.most = w.most[:min(len(w.most), max(w.keep, 0))]
}

// ranked ends the pass.
func (w *waste) ranked() []Waster {
	for key, array := range w.arrays {
		if array.Tasks > 1 {
			array.DisplayID = key.id + "_*"
		}
		if array.Unused > 0 {
			w.rank(array.Waster)
		}
	}
	w.arrays = nil
	return append([]Waster{}, w.most...)
}
