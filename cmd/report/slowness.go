package report

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"cotenant/agent/share"
	"cotenant/cmd/fleet"
	"cotenant/cmd/text"
)

// Neighbourhood is what the other jobs on its GPU meant for a job. Usage.Neighbours says when it had any.
type Neighbourhood struct {
	Jobs        []Neighbour `json:"jobs"` // those that the reader may see; null if they were not looked up
	LostSeconds *float64    `json:"estimated_lost_seconds"`
	Speed       *float64    `json:"estimated_speed"` // beside busy neighbours, 1 being alone
}

// Neighbour is a job that shared the GPU, and when.
type Neighbour struct {
	JobID     *uint32    `json:"job_id"`
	DisplayID string     `json:"display_id"`
	User      fleet.Text `json:"user"`
	Name      fleet.Text `json:"name"`
	Share     float64    `json:"share"`
	Busy      *float64   `json:"gpu_busy"` // over its own whole run
	From      time.Time  `json:"from"`
	To        time.Time  `json:"to"`
}

// Comparison sets a job beside its owner's earlier jobs of the same name.
type Comparison struct {
	Jobs          []Row    `json:"jobs"`
	MedianSeconds float64  `json:"median_elapsed_seconds"`
	Ratio         *float64 `json:"elapsed_ratio"` // this job's time over that; null unless it ran to its end
}

// Relate adds the job's neighbours and its earlier runs.
func (r *Report) Relate(related fleet.Related, now time.Time) {
	if r.Neighbours != nil && related.Neighbours != nil {
		r.Neighbours.Jobs = []Neighbour{}
		for _, job := range related.Neighbours {
			r.Neighbours.Jobs = append(r.Neighbours.Jobs, Neighbour{
				JobID: job.JobID, DisplayID: job.DisplayID, User: job.User, Name: job.Name, Share: job.Allocations()[0].Share, Busy: job.Figures().Busy,
				From: slices.MaxFunc([]time.Time{*job.Start, *r.Start}, time.Time.Compare),
				To:   slices.MinFunc([]time.Time{*cmp.Or(job.End, &now), *cmp.Or(r.End, &now)}, time.Time.Compare),
			})
		}
	}
	if len(related.Earlier) > 0 {
		c := &Comparison{}
		for _, job := range related.Earlier {
			c.Jobs = append(c.Jobs, NewRow(job))
		}
		c.MedianSeconds = spreadOf(c.Jobs, func(row Row) *float64 { return row.Elapsed }).Median
		if r.State == "COMPLETED" || r.State == fleet.Ended {
			c.Ratio = ratio(r.Elapsed, &c.MedianSeconds)
		}
		r.Comparison = c
	}
	if r.MeasuredAt != nil {
		r.AgeSeconds = new(max(now.Sub(*r.MeasuredAt).Seconds(), 0))
	}
}

// neighbourhoodOf takes the time lost from the scheduler's count under time slices, and otherwise from the job's pace.
func neighbourhoodOf(usage share.Usage) *Neighbourhood {
	n, seen := &Neighbourhood{}, usage.Neighbours
	if seen != nil {
		n.Speed = seen.Speed()
	}
	unseenWork := usage.Shortfall != nil && usage.Shortfall.Cause != share.CauseNotHeld
	switch {
	case seen != nil && seen.Seconds == 0 && !unseenWork:
		n.LostSeconds = new(0.0)
	case usage.Kernels != nil && usage.Kernels.WaitedSeconds != nil && !unseenWork:
		n.LostSeconds = usage.Kernels.WaitedSeconds
	case n.Speed != nil:
		n.LostSeconds = new(seen.Beside.Seconds * max(1-*n.Speed, 0))
	}
	return n
}

func (r Report) drawNeighbours(s *text.Screen) {
	if r.Neighbours == nil {
		return
	}
	seen, jobs := r.Usage.Neighbours, r.Neighbours.Jobs
	if seen != nil && seen.Seconds == 0 {
		s.Line("%snone: no other job was on its GPU", label(s, "Neighbours"))
		r.drawOwnLimit(s)
		return
	}
	s.Paragraph(label(s, "Neighbours"), strings.TrimSpace(r.describeWhen()+" "+r.describeCost()))
	longest := slices.SortedStableFunc(slices.Values(jobs), func(a, b Neighbour) int { return cmp.Compare(b.To.Sub(b.From), a.To.Sub(a.From)) })
	for _, job := range longest[:min(len(longest), maxListed)] {
		seconds := job.To.Sub(job.From).Seconds()
		seconds = min(seconds, *cmp.Or(r.Elapsed, &seconds)) // Slurm and the nodes round a job's ends differently.
		s.Line("%s- job %s of %s (%s): %s, busy %s, for %s", label(s, ""), text.Clean(job.DisplayID), text.Word(job.User), text.Cut(text.Word(job.Name), 20),
			text.GPUs(job.Share), text.Or(job.Busy, text.Percent), text.Span(seconds))
	}
	switch {
	case len(jobs) > maxListed:
		s.Line("%s- and %d more", label(s, ""), len(jobs)-maxListed)
	case seen != nil && jobs != nil && len(jobs) < seen.Most:
		s.Line("%s- not named here: jobs that you may not see, or of which Slurm has no figures yet", label(s, ""))
	}
}

// drawOwnLimit accounts for the waits of a job that had no neighbour.
func (r Report) drawOwnLimit(s *text.Screen) {
	if kernels := r.Usage.Kernels; kernels != nil && kernels.KnownWait() >= 1 && r.Allocations[0].ComputeLimit < 1 {
		s.Line("%sIts own limit of %s held it back for %s (estimate).", label(s, ""), text.Percent(r.Allocations[0].ComputeLimit), text.Span(kernels.KnownWait()))
	}
}

func (r Report) describeWhen() string {
	seen := r.Usage.Neighbours
	if seen == nil {
		return ""
	}
	count := "One"
	if seen.Most > 1 {
		count = fmt.Sprintf("Up to %d at once", seen.Most)
	}
	if length := r.MeasuredSeconds(); length != nil && *length-seen.Seconds <= max(2, *length/50) || r.Start == nil || len(seen.Spans) == 0 {
		return count + ", for all of the run."
	}
	layout := time.TimeOnly
	if seen.Spans[len(seen.Spans)-1].To > 12*3600 {
		layout = "Jan 2 15:04"
	}
	clock := func(seconds float64) string {
		return r.Start.Add(time.Duration(seconds * float64(time.Second))).Local().Format(layout)
	}
	within := "from %s to %s"
	if len(seen.Spans) > 1 {
		within = "at times between %s and %s"
	}
	return fmt.Sprintf("%s, for %s, "+within+".", count, text.Span(seen.Seconds), clock(seen.Spans[0].From), clock(seen.Spans[len(seen.Spans)-1].To))
}

func (r Report) describeCost() string {
	lost, speed := r.Neighbours.LostSeconds, r.Neighbours.Speed
	part := ratio(lost, r.MeasuredSeconds())
	switch {
	case part != nil && speed != nil && *speed < 0.95:
		return fmt.Sprintf("Beside busy neighbours it ran at %s of its speed alone, and it lost %s, %s of the run (estimates).",
			text.Percent(*speed), text.Span(*lost), text.Percent(min(*part, 1)))
	case part != nil && *part < 0.005:
		return "It lost next to no time to other jobs (estimate)."
	case part != nil:
		return fmt.Sprintf("It lost %s waiting for its turn, %s of the run (estimate).", text.Span(*lost), text.Percent(min(*part, 1)))
	case r.Usage.Kernels == nil:
		return "The time lost to other jobs is unknown, since none of the job's kernels were observed."
	case r.Usage.Kernels.WaitedSeconds != nil:
		return "The time lost to other jobs is unknown, since cotenant did not see all their work."
	default:
		return "The time lost to other jobs is unknown: in this mode, that takes some seconds of work both alone and beside them."
	}
}

func (r Report) drawComparison(s *text.Screen) {
	c := r.Comparison
	if c == nil {
		return
	}
	earlier := "Your last job of this name took " + text.Span(c.MedianSeconds)
	if len(c.Jobs) > 1 {
		earlier = fmt.Sprintf("Your last %d jobs of this name typically took %s", len(c.Jobs), text.Span(c.MedianSeconds))
	}
	if held := spreadOf(c.Jobs, func(row Row) *float64 { return row.GPUs }); held != nil && r.GPUs != nil && held.Median != *r.GPUs {
		earlier += ", on " + text.GPUs(held.Median)
	}
	switch {
	case c.Ratio == nil:
		earlier += "."
	case *c.Ratio > 1.1:
		earlier += fmt.Sprintf(". This one took %s times as long.", text.Number(*c.Ratio))
	case *c.Ratio < 0.9:
		earlier += fmt.Sprintf(". This one took %s of that time.", text.Percent(*c.Ratio))
	default:
		earlier += ". This one took about as long."
	}
	s.Paragraph(label(s, "Before"), earlier)
}

// neighboursDuring is the part of a span in which the job had neighbours.
func neighboursDuring(seen *share.Neighbours, from, to float64) *float64 {
	var shared float64
	for _, span := range seen.Spans {
		shared += max(min(span.To, to)-max(span.From, from), 0)
	}
	return new(shared / (to - from))
}
