package measured

import (
	"fmt"
	"math"
	"path/filepath"
	"time"

	"cotenant/agent/pack/table"
	"cotenant/agent/timeslice/sim"
)

// A shorter gap is the GPU's own pause between two queued kernels, and counts as part of the second.
const shortestGap = 5 * time.Microsecond

// Timeline is a profiler's trace of a training job, as a program.
type Timeline struct {
	Name  string
	Steps []sim.Step
}

// ReadTimelines reads the traces that a folder's index.csv lists.
func ReadTimelines(dir string) ([]Timeline, error) {
	index, err := table.Open(filepath.Join(dir, "index.csv"), "trace")
	if err != nil {
		return nil, err
	}
	var timelines []Timeline
	for _, row := range index.Rows {
		steps, err := readSteps(filepath.Join(dir, row.Text("trace")+".csv"))
		if err != nil {
			return nil, err
		}
		timelines = append(timelines, Timeline{row.Text("trace"), steps})
	}
	return timelines, nil
}

// readSteps turns the union of a trace's compute events into a program. The traces do not say what
// the host waited for, so the program takes the cautious view: it syncs before every gap, and so
// can never make up for a delay.
func readSteps(path string) ([]sim.Step, error) {
	events, err := table.Open(path, "kind", "start_us", "dur_us")
	if err != nil {
		return nil, err
	}
	var steps []sim.Step
	var reached time.Duration
	for _, event := range events.Rows {
		if event.Text("kind") != "compute" {
			continue
		}
		start, length := microseconds(event, "start_us"), microseconds(event, "dur_us")
		if start+length <= reached {
			continue
		}
		step := sim.Step{Kernel: start + length - reached}
		if gap := start - reached; gap >= shortestGap && len(steps) > 0 {
			steps[len(steps)-1].Sync = true
			step = sim.Step{Host: gap, Kernel: length}
		}
		steps, reached = append(steps, step), start+length
	}
	if err := events.Err(); err != nil {
		return nil, err
	}
	if len(steps) == 0 {
		return nil, fmt.Errorf("%s has no compute events", path)
	}
	steps[len(steps)-1].Sync = true
	return steps, nil
}

func microseconds(row table.Row, column string) time.Duration {
	return time.Duration(row.Number(column, 0, float64(math.MaxInt64/time.Microsecond)) * float64(time.Microsecond))
}
