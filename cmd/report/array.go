package report

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"cotenant/agent/share"
	"cotenant/cmd/fleet"
	"cotenant/cmd/text"
)

const maxOutliers = 5

// Array is one report on the tasks of an array.
type Array struct {
	ID       string             `json:"array_id"`
	Name     fleet.Text         `json:"name"`
	User     fleet.Text         `json:"user"`
	Tasks    int                `json:"tasks"` // pending ones included
	States   map[fleet.Text]int `json:"states"`
	Measured int                `json:"measured_tasks"`

	Held       *Distribution `json:"gpus"`
	Elapsed    *Distribution `json:"elapsed_seconds"` // of the tasks that have ended
	Busy       *Distribution `json:"gpu_busy"`
	ShareUsed  *Distribution `json:"share_used"`
	MemoryPeak *Distribution `json:"gpu_memory_peak_bytes"`
	MemoryHeld *Distribution `json:"gpu_memory_held_bytes"`
	CPUCores   *Distribution `json:"cpu_cores"`

	Outliers []Outlier `json:"outliers"`
	Advice   Advice    `json:"advice"`
}

// Distribution is the spread of one figure over the tasks for which it is known.
type Distribution struct {
	Tasks  int     `json:"tasks"`
	Min    float64 `json:"min"`
	Low    float64 `json:"p25"`
	Median float64 `json:"median"`
	High   float64 `json:"p75"`
	Max    float64 `json:"max"`

	secondLeast, secondMost float64
}

// Outlier is a task that stands apart.
type Outlier struct {
	JobID     *uint32  `json:"job_id"`
	DisplayID string   `json:"display_id"`
	Reasons   []string `json:"reasons"`
}

// spreadOf is nil if no row has the figure.
func spreadOf(rows []Row, figure func(Row) *float64) *Distribution {
	var values []float64
	for _, row := range rows {
		if value := figure(row); value != nil {
			values = append(values, *value)
		}
	}
	if len(values) == 0 {
		return nil
	}
	slices.Sort(values)
	at := func(part float64) float64 {
		place := part * float64(len(values)-1)
		below := int(place)
		return values[below] + (place-float64(below))*(values[min(below+1, len(values)-1)]-values[below])
	}
	return &Distribution{
		Tasks: len(values), Min: at(0), Low: at(0.25), Median: at(0.5), High: at(0.75), Max: at(1),
		secondLeast: values[min(1, len(values)-1)], secondMost: values[max(len(values)-2, 0)],
	}
}

// setsApart tells whether a value is past Tukey's fences, half as large again or small again as the median, and
// more than slack from it. Among three or four tasks one outlier would move the fences past itself,
// so there it must be further from the next than the others are spread.
func (d *Distribution) setsApart(value *float64, slack float64) bool {
	if d == nil || value == nil || d.Tasks < 3 {
		return false
	}
	reach := 1.5 * (d.High - d.Low)
	above, below := d.High+reach, d.Low-reach
	if d.Tasks < 5 {
		above, below = 2*d.secondMost-d.Min, 2*d.secondLeast-d.Max
	}
	high := *value > max(1.5*d.Median, d.Median+slack, above)
	low := *value < min(d.Median/1.5, d.Median-slack, below)
	return high || low
}

// NewArray sums up the last run of each task. pending counts the tasks that have yet to start.
func NewArray(id string, runs []fleet.Job, pending int) Array {
	a := Array{ID: id, States: map[fleet.Text]int{}, Outliers: []Outlier{}}
	var rows []Row
	runs = slices.SortedFunc(slices.Values(runs), fleet.Compare)
	for i, job := range runs {
		if i+1 < len(runs) && runs[i+1].DisplayID == job.DisplayID {
			continue
		}
		rows, a.Name, a.User = append(rows, NewRow(job)), job.Name, job.User
		if a.States[job.State]++; len(job.Runs) > 0 {
			a.Measured++
		}
	}
	if a.Tasks = len(rows) + pending; pending > 0 {
		a.States["PENDING"] += pending
	}
	a.Held = spreadOf(rows, func(r Row) *float64 { return r.GPUs })
	a.Elapsed = spreadOf(rows, endedAfter)
	a.Busy = spreadOf(rows, func(r Row) *float64 { return r.Busy })
	a.ShareUsed = spreadOf(rows, func(r Row) *float64 { return r.ShareUsed })
	a.MemoryPeak = spreadOf(rows, func(r Row) *float64 { return r.MemoryPeak })
	a.MemoryHeld = spreadOf(rows, func(r Row) *float64 { return r.MemoryLimit })
	a.CPUCores = spreadOf(rows, func(r Row) *float64 { return r.CPUCores })
	for _, row := range rows {
		if reasons := a.oddities(row); len(reasons) > 0 {
			a.Outliers = append(a.Outliers, Outlier{JobID: row.JobID, DisplayID: row.DisplayID, Reasons: reasons})
		}
	}
	slices.SortStableFunc(a.Outliers, func(x, y Outlier) int { return len(y.Reasons) - len(x.Reasons) })
	a.advise(rows)
	return a
}

func endedAfter(r Row) *float64 {
	if r.End == nil {
		return nil
	}
	return r.Elapsed
}

func (a *Array) oddities(row Row) (reasons []string) {
	const someSeconds, someBusy, someBytes = 5, 0.1, 512 << 20
	if slices.Contains([]fleet.Text{"FAILED", "TIMEOUT", "OUT_OF_MEMORY", "NODE_FAIL"}, row.State) {
		reasons = append(reasons, "ended as "+string(row.State))
	}
	if ranOutOfMemory(row) {
		reasons = append(reasons, "ran out of GPU memory")
	}
	if a.Elapsed.setsApart(endedAfter(row), someSeconds) {
		reasons = append(reasons, "ran for "+text.Span(*row.Elapsed))
	}
	if a.Busy.setsApart(row.Busy, someBusy) {
		reasons = append(reasons, "kept the GPU busy "+text.Percent(*row.Busy)+" of the time")
	}
	if a.MemoryPeak.setsApart(row.MemoryPeak, someBytes) {
		reasons = append(reasons, "peaked at "+text.Size(*row.MemoryPeak)+" of GPU memory")
	}
	return reasons
}

// advise gives one request for all the tasks. Taken together as if they were one job's nodes, they are sized
// by the most that any needed of each thing.
func (a *Array) advise(rows []Row) {
	rows = slices.DeleteFunc(slices.Clone(rows), func(row Row) bool { return adviceFor(row.Job).Line == "" })
	if len(rows) == 0 {
		a.Advice.Reasons = []string{"No task's use of its GPU was measured well enough."}
		return
	}
	// The first stands for what the tasks held, and for how long.
	slices.SortStableFunc(rows, func(x, y Row) int {
		return cmp.Or(cmp.Compare(y.Runs[0].Allocations[0].Share, x.Runs[0].Allocations[0].Share), cmp.Compare(y.Runs[0].Usage.Seconds, x.Runs[0].Usage.Seconds))
	})
	all := fleet.Job{State: "COMPLETED"}
	for _, row := range rows {
		if all.Runs = append(all.Runs, row.Runs...); row.State != "COMPLETED" && row.State != fleet.Running && ranOutOfMemory(row) {
			all.State = row.State
		}
	}
	basis := "It is enough for the most demanding task."
	if len(rows) < a.Tasks {
		basis = fmt.Sprintf("It is enough for the %d of %d tasks that were measured. The others may need more.", len(rows), a.Tasks)
	}
	next := adviceFor(all)
	a.Advice = Advice{Line: fleet.Text(next.Line), Changed: next.Changed, Reasons: append([]string{basis}, next.Reasons...)}
}

func ranOutOfMemory(row Row) bool {
	return slices.ContainsFunc(row.Runs, func(run share.Run) bool { return run.RanOutOfMemory() })
}

// Draw lays the report out in one screen, however many tasks there are.
func (a Array) Draw(s *text.Screen) {
	var states []string
	for _, state := range slices.SortedFunc(maps.Keys(a.States), func(x, y fleet.Text) int { return cmp.Or(a.States[y]-a.States[x], cmp.Compare(x, y)) }) {
		states = append(states, fmt.Sprint(text.Number(float64(a.States[state])), " ", paintState(s, state)))
	}
	s.Line("%s  %s  of %s", s.Paint(text.Bold, "Array "+text.Clean(a.ID)), text.Cut(text.Clean(a.Name), 60), text.Word(a.User))
	s.Line("%s%s: %s", label(s, "Tasks"), text.Number(float64(a.Tasks)), strings.Join(states, ", "))
	if a.Held != nil {
		held := text.GPUs(a.Held.Min)
		if a.Held.Max > a.Held.Min {
			held = "from " + held + " to " + text.GPUs(a.Held.Max)
		} else if a.MemoryHeld != nil {
			held += ", with " + text.Size(a.MemoryHeld.Min)
		}
		s.Line("%s%s", label(s, "Each held"), held)
	}
	s.Line("")
	a.drawSpread(s)
	s.Line("")
	name := "Outliers"
	for _, task := range a.Outliers[:min(len(a.Outliers), maxOutliers)] {
		s.Paragraph(label(s, name), text.Clean(task.DisplayID+" "+strings.Join(task.Reasons, ", and ")))
		name = ""
	}
	if more := len(a.Outliers) - maxOutliers; more > 0 {
		s.Line("%sand %d more, which --json lists", label(s, ""), more)
	} else if len(a.Outliers) == 0 {
		s.Line("%snone", label(s, name))
	}
	s.Line("")
	a.Advice.draw(s, a.States[fleet.Running] > 0)
}

func (a Array) drawSpread(s *text.Screen) {
	var rows [][]string
	add := func(name string, d *Distribution, format func(float64) string) {
		if d == nil {
			rows = append(rows, []string{name, text.Unknown, text.Unknown, text.Unknown, "0"})
		} else {
			rows = append(rows, []string{name, format(d.Min), format(d.Median), format(d.Max), text.Number(float64(d.Tasks))})
		}
	}
	add("Run time", a.Elapsed, text.Span)
	add("GPU busy", a.Busy, text.Percent)
	add("GPU memory peak", a.MemoryPeak, text.Size)
	add("CPUs used", a.CPUCores, func(cores float64) string { return fmt.Sprintf("%.1f", cores) })
	s.Table([]string{"", ">Least", ">Median", ">Most", ">Tasks measured"}, rows)
}
