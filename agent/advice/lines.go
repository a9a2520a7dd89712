package advice

import (
	"fmt"

	"cotenant/agent/share"
)

// Lines are the three lines for the end of a job's output: what it held, what it used, and what to do.
func Lines(run share.Run) []string {
	if len(run.Allocations) == 0 {
		return nil
	}
	report := fmt.Sprintf("cotenant report %d", run.JobID)
	next := "details: " + report
	if advice := Next(run); advice.Changed {
		next = fmt.Sprintf("next time: %s   (why: %s)", advice.Line, report)
	} else if advice.Line != "" {
		next = fmt.Sprintf("keep: %s   (why: %s)", advice.Line, report)
	}
	return []string{heldLine(run), usedLine(run), next}
}

// SizingLines say what was done to a run because of its share, whether or not the site prints Lines.
func SizingLines(run share.Run) (lines []string) {
	sizing := run.Sizing
	if sizing.Restarts > 0 && (sizing.By == share.ByHistory || sizing.By == share.ByAuto) {
		lines = append(lines, fmt.Sprintf("this was start %d of the job's script, since its share seemed too small.", sizing.Restarts+1))
	}
	if sizing.AddedSeconds > 0 {
		lines = append(lines, "the job's time limit was "+DescribeExtension(sizing)+".")
	}
	return lines
}

// DescribeExtension continues "its time limit was".
func DescribeExtension(sizing share.Sizing) string {
	return fmt.Sprintf("raised from %s to %s, for the time that it lost to its share", clock(sizing.AskedSeconds), clock(sizing.AskedSeconds+sizing.AddedSeconds))
}

func heldLine(run share.Run) string {
	held := run.Allocations[0]
	if held.Mode == share.Whole {
		return fmt.Sprintf("job %s held %d x %s on %s", run.DisplayID, len(run.Allocations), held.GPUName, run.Node)
	}
	if held.Mode == share.Guest {
		return fmt.Sprintf("job %s was a guest on one %s on %s", run.DisplayID, held.GPUName, run.Node)
	}
	how := string(held.Mode)
	if held.Cap == share.Elastic {
		how += ", with more while its neighbours idle"
	}
	return fmt.Sprintf("job %s held %s of one %s on %s (%s)", run.DisplayID, share.FormatPercent(held.Share), held.GPUName, run.Node, how)
}

func usedLine(run share.Run) string {
	e := observe(run)
	compute, memory, cpus := "GPU time unknown", "GPU memory unknown", "CPU use unknown"
	if e.busy != nil {
		compute = "busy " + share.FormatPercent(*e.busy) + " of the time"
	}
	if e.memory != nil {
		memory = "GPU memory peak " + share.FormatSize(uint64(*e.memory))
		if e.held.MemoryLimit != nil {
			memory += " of " + share.FormatSize(*e.held.MemoryLimit)
		}
	}
	if e.outOfMemory {
		memory += " (it ran out)"
	}
	if e.cores != nil {
		cpus = fmt.Sprintf("%.1f of %d CPUs", *e.cores, e.held.CPUs)
	}
	return compute + ", " + memory + ", " + cpus
}
