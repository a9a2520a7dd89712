package report

import (
	"fmt"
	"math"
	"slices"
	"strings"

	"cotenant/agent/advice"
	"cotenant/agent/share"
	"cotenant/cmd/text"
)

const (
	gaugeWidth    = 20
	timelineWidth = 64
)

// busySources name who measured a job, where that was not cotenant's own library inside it.
var busySources = map[string]string{
	"nvml": ", by the driver's samples", "gpm": ", by the driver's samples", "sacct": ", at most: Slurm keeps only its busiest sample", "jobstats": ", by jobstats",
}

// useStyle draws the eye to what is held and not used.
func useStyle(fraction *float64) text.Style {
	switch {
	case fraction == nil:
		return text.Dim
	case *fraction < 0.15:
		return text.Red
	case *fraction < 0.5:
		return text.Yellow
	default:
		return text.Green
	}
}

func ratio(used, held *float64) *float64 {
	if used == nil || held == nil || *held <= 0 {
		return nil
	}
	return new(*used / *held)
}

func (r Report) drawGauges(s *text.Screen) {
	gauge := func(name string, fraction *float64, detail func() string) {
		bar := label(s, name) + s.Gauge(fraction, gaugeWidth, useStyle(fraction))
		if fraction == nil {
			s.Line("%s  unknown", bar)
		} else {
			s.Line("%s %5s  %s", bar, text.Percent(*fraction), detail())
		}
	}
	gauge("GPU busy", r.Busy, func() string {
		return "of the time its kernels ran" + busySources[r.Usage.BusySource]
	})
	if r.ShareUsed != nil {
		gauge("Share used", new(min(*r.ShareUsed, 1)), r.describeCompute)
	} else if r.GRES != share.GuestGRES {
		gauge("Share used", nil, nil)
	}
	if r.MemoryPeak != nil && r.MemoryLimit == nil {
		s.Line("%speak %s", label(s, "GPU memory"), text.Size(*r.MemoryPeak))
	} else {
		gauge("GPU memory", ratio(r.MemoryPeak, r.MemoryLimit), func() string {
			detail := fmt.Sprintf("peak %s of %s", text.Size(*r.MemoryPeak), text.Size(*r.MemoryLimit))
			if len(r.Runs) > 1 {
				detail += fmt.Sprintf(", summed over %d nodes", len(r.Runs))
			}
			return detail
		})
	}
	var cpus float64
	for _, run := range r.Runs {
		if len(run.Allocations) > 0 {
			cpus += float64(run.Allocations[0].CPUs)
		}
	}
	gauge("CPU", ratio(r.CPUCores, &cpus), func() string {
		detail := fmt.Sprintf("%.2f of %s", *r.CPUCores, text.Count(int(cpus), "CPU"))
		if r.Usage.RSS != nil {
			detail += "; host memory peak " + text.Size(r.Usage.RSS.Peak)
		}
		return detail
	})
}

// drawCoverage says how much of the run the gauges rest on, unless that is all of it.
func (r Report) drawCoverage(s *text.Screen) {
	series := []*share.Stat{r.Usage.GPUBusy, r.Usage.GPUMemory, r.Usage.CPUCores}
	// A short run always lacks its first and last second.
	lacking := func(known *share.Stat) bool {
		length := r.MeasuredSeconds()
		return known == nil || length != nil && *length-known.Seconds > max(2, *length/20)
	}
	byOthers := len(r.Runs) == 0 && r.MemoryPeak != nil // Slurm and jobstats do not say how much they saw
	if byOthers || len(r.MissingNodes) == 0 && !slices.ContainsFunc(series, lacking) {
		return
	}
	part := func(i int) string { return text.Or(r.CoverageOf(series[i]), text.Percent) }
	s.Line("%s%s", label(s, "Coverage"),
		s.Paint(text.Yellow, fmt.Sprintf("GPU time was measured for %s of the run, GPU memory for %s and CPU for %s", part(0), part(1), part(2))))
}

func (r Report) describeCompute() string {
	used := r.Usage.GPUUsed.Mean
	if r.GRES == "gpu" {
		if r.BusyIsPeak {
			return "of the GPU time that it held, at most"
		}
		return "of the GPU time that it held"
	}
	switch whole := text.Percent(used) + " of the whole GPU"; {
	case r.Usage.GPUBusy != nil && used < r.Usage.GPUBusy.Mean:
		return "of its share, which makes " + whole + " (estimate)"
	case *r.ShareUsed > 1.05:
		return "of its share, and idle time on top: " + whole + " in all"
	default:
		return "of its share, which makes " + whole
	}
}

// timeline leaves out the steps in which the job was not yet, or no longer, sampled: Slurm's start is in
// whole seconds, and a process is gone before its last sample.
func (r Report) timeline() share.Timeline {
	const lastSeconds = 2
	points, step := r.Usage.Timeline.Points, r.Usage.Timeline.StepSeconds
	for last := len(points) - 1; last > 0 && r.Elapsed != nil; last-- {
		if points[last].GPUMemory != nil || float64(last)*step < *r.MeasuredSeconds()-lastSeconds {
			break
		}
		points = points[:last]
	}
	if len(points) > 0 && step <= 1 && points[0] == (share.Point{}) {
		points = points[1:]
	}
	return share.Timeline{StepSeconds: step, Points: points}
}

func (r Report) drawTimeline(s *text.Screen) {
	timeline := r.timeline()
	if len(timeline.Points) < 2 {
		return
	}
	cell := min(max(timelineWidth/len(timeline.Points), 1), 4)
	var busy, memory, neighbours strings.Builder
	seen, skipped := r.Usage.Neighbours, 0
	if timeline.Points[0] != r.Usage.Timeline.Points[0] {
		skipped = 1
	}
	for i, point := range timeline.Points {
		if from := float64(i+skipped) * timeline.StepSeconds; seen != nil {
			neighbours.WriteString(strings.Repeat(text.Spark(neighboursDuring(seen, from, from+timeline.StepSeconds)), cell))
		}
		var mean, peak *float64
		if point.GPUBusy != nil {
			mean = &point.GPUBusy.Mean
		}
		if point.GPUMemory != nil {
			peak = ratio(&point.GPUMemory.Peak, r.MemoryLimit)
		}
		busy.WriteString(strings.Repeat(text.Spark(mean), cell))
		memory.WriteString(strings.Repeat(text.Spark(peak), cell))
	}
	s.Line("")
	s.Line("%s%s  GPU busy, from start to %s", label(s, "Timeline"), s.Paint(text.Cyan, busy.String()), map[bool]string{true: "now", false: "end"}[r.End == nil])
	s.Line("%s%s  GPU memory", label(s, ""), s.Paint(text.Cyan, memory.String()))
	if seen != nil && seen.Seconds > 0 {
		s.Line("%s%s  neighbours", label(s, ""), s.Paint(text.Cyan, neighbours.String()))
	}
}

func (r Report) drawActivity(s *text.Screen) {
	if kernels := r.Usage.Kernels; kernels != nil {
		bursts := text.Count(int(kernels.Launches), "kernel")
		if typical, count := median(kernels.Bursts); count > 0 {
			bursts += fmt.Sprintf(" in %s, typically %s long", text.Count(int(count), "burst"), text.Span(typical))
		}
		if typical, count := median(kernels.Gaps); count > 0 {
			bursts += fmt.Sprintf(" and %s apart", text.Span(typical))
		}
		s.Line("%s%s", label(s, "Bursts"), bursts)
	} else if r.GRES != "gpu" {
		s.Line("%sunknown: no kernels were observed", label(s, "Bursts"))
	}
	r.drawNeighbours(s)
	r.drawGuests(s)
	r.drawComparison(s)
	if short := r.Usage.Shortfall; short != nil {
		s.Paragraph(label(s, "Shortfall"), fmt.Sprintf("For %s %s", text.Span(short.Seconds), short.HowMuch()))
	}
	if need := r.Usage.CPUNeed; need != nil {
		s.Line("%s%s", label(s, "CPU need"), advice.DescribeCPUNeed(*need))
	}
	energy := "unknown"
	if r.EnergyJoules != nil {
		energy = text.Energy(*r.EnergyJoules) + " (estimate: its part of the GPU's measured power)"
	}
	s.Line("%s%s", label(s, "Energy"), energy)
}

// median is in seconds, and good to a factor of 1.4: it is the geometric middle of a bucket.
func median(histogram share.Histogram) (seconds float64, count uint64) {
	for _, inBucket := range histogram {
		count += inBucket
	}
	var below uint64
	for i, inBucket := range histogram {
		below += inBucket
		if 2*below >= count {
			return math.Ldexp(math.Sqrt2, i) / 1e6, count
		}
	}
	return 0, count
}
