package report

import (
	"fmt"
	"slices"

	"cotenant/agent/advice"
	"cotenant/agent/share"
	"cotenant/cmd/fleet"
	"cotenant/cmd/text"
)

// maxSizedListed is how many jobs fit in one screen. The JSON has all.
const maxSizedListed = 15

// Sizing is what one_gpu: auto did, and what it would have done in a dry run.
type Sizing struct {
	DryRun  SizingTotals `json:"dry_run"`
	InForce SizingTotals `json:"in_force"`
	Shrunk  []SizedRun   `json:"shrunk"`
}

// SizingTotals counts ended jobs. A job that was started again counts once.
type SizingTotals struct {
	Jobs     int `json:"jobs"`
	Shrunk   int `json:"shrunk"`
	TooSmall int `json:"too_small"`
	Unknown  int `json:"fit_unknown"`
	Extended int `json:"time_extended"`
	TimedOut int `json:"timed_out"`
	// GPUHours is what the jobs would have held as whole GPUs for as long as they ran. Freed is what their
	// shares left of that, less what runs that had to be repeated held.
	GPUHours float64 `json:"gpu_hours"`
	Freed    float64 `json:"estimated_gpu_hours_freed"`
}

// SizedRun is a run that got, or would have got, less than a whole GPU.
type SizedRun struct {
	JobID       *uint32    `json:"job_id"`
	DisplayID   string     `json:"display_id"`
	User        fleet.Text `json:"user"`
	Name        fleet.Text `json:"name"`
	DryRun      bool       `json:"dry_run"`
	Share       float64    `json:"share"`
	MemoryLimit *uint64    `json:"memory_limit_bytes"`
	MemoryNeed  *float64   `json:"memory_needed_bytes"` // its peak, or the total that it was refused
	Fitted      *bool      `json:"fitted"`
}

// NewSizing is empty.
func NewSizing() *Sizing { return &Sizing{Shrunk: []SizedRun{}} }

// Add takes in one run of a job, and passes over those that the policy did not see.
func (s *Sizing) Add(job fleet.Job) {
	if len(job.Runs) == 0 || job.Runs[0].End == nil || len(job.Runs[0].Allocations) == 0 {
		return
	}
	run := job.Runs[0]
	held, hours := run.Allocations[0], run.End.Sub(run.Start).Hours()
	sized := SizedRun{JobID: job.JobID, DisplayID: job.DisplayID, User: job.User, Name: job.Name, MemoryNeed: advice.TrustedPeak(run)}
	var totals *SizingTotals
	switch run.Sizing.By {
	case share.ByTrial:
		totals, sized.DryRun, sized.Share, sized.MemoryLimit = &s.DryRun, true, run.Sizing.TrialShare, &run.Sizing.TrialMemory
		if sized.MemoryNeed != nil {
			sized.Fitted = new(*sized.MemoryNeed <= float64(run.Sizing.TrialMemory))
		}
	case share.ByHistory:
		totals, sized.Share, sized.MemoryLimit = &s.InForce, held.Share, held.MemoryLimit
		sized.Fitted = new(!run.RanOutOfMemory() && !run.HasNote(share.NoteResized))
		if kernels := run.Usage.Kernels; run.RanOutOfMemory() && kernels != nil && kernels.LargestRefused > 0 {
			sized.MemoryNeed = new(float64(kernels.LargestRefused))
		}
	default:
		return
	}
	totals.GPUHours += hours
	if run.Sizing.Restarts == 0 {
		totals.Jobs++
	}
	if sized.Share == 0 || sized.Share >= 1 {
		return
	}
	s.Shrunk = append(s.Shrunk, sized)
	totals.Shrunk++
	switch {
	case sized.Fitted == nil:
		totals.Unknown++
	case *sized.Fitted:
		totals.Freed += (1 - sized.Share) * hours
	default:
		totals.TooSmall++
		totals.Freed -= sized.Share * hours
	}
	if run.Sizing.AddedSeconds > 0 {
		totals.Extended++
	}
	if job.State == "TIMEOUT" {
		totals.TimedOut++
	}
}

// Draw gives the totals, then the jobs whose share was too small, then the latest others.
func (s *Sizing) Draw(screen *text.Screen) {
	if s.DryRun.Jobs+s.InForce.Jobs == 0 {
		screen.Paragraph("", "No job has ended under one_gpu: auto or one_gpu: dry_run in this time. -S looks further back.")
		return
	}
	if t := s.DryRun; t.Jobs > 0 {
		screen.Paragraph(label(screen, "Dry run"), fmt.Sprintf("%d of %s would have got a share. For %d it would have been too small, so that the script started twice%s. %s",
			t.Shrunk, text.Count(t.Jobs, "job"), t.TooSmall, t.describeUnknown(), t.describeFreed("would have freed")))
	}
	if t := s.InForce; t.Jobs > 0 {
		screen.Paragraph(label(screen, "In force"), fmt.Sprintf("%d of %s got a share. For %d it was too small, %d got a longer time limit, and %d ran out of time. %s",
			t.Shrunk, text.Count(t.Jobs, "job"), t.TooSmall, t.Extended, t.TimedOut, t.describeFreed("freed")))
	}
	if len(s.Shrunk) == 0 {
		return
	}
	var misfits, others [][]string
	for _, run := range slices.Backward(s.Shrunk) {
		if run.Fitted != nil && !*run.Fitted {
			misfits = append(misfits, run.cells())
		} else if len(others) < maxSizedListed {
			others = append(others, run.cells())
		}
	}
	rows := append(misfits, others...)
	screen.Line("")
	screen.Table([]string{"JobID", "User", "Name", "Policy", "Share", "MemLimit", "MemNeeded", "Fitted"}, rows[:min(len(rows), maxSizedListed)])
	if more := len(s.Shrunk) - maxSizedListed; more > 0 {
		screen.Line("and %d more, which --json lists", more)
	}
}

func (t SizingTotals) describeUnknown() string {
	if t.Unknown == 0 {
		return ""
	}
	return fmt.Sprintf("; for %d that is unknown", t.Unknown)
}

func (t SizingTotals) describeFreed(verb string) string {
	if t.Freed < 0 {
		return fmt.Sprintf("The repeated runs cost %s GPU hours more than the shares %s (estimate).", text.Number(-t.Freed), verb)
	}
	return fmt.Sprintf("The shares %s %s of %s GPU hours (estimate).", verb, text.Number(t.Freed), text.Number(t.GPUHours))
}

func (r SizedRun) cells() []string {
	return []string{
		text.Clean(r.DisplayID), text.Word(r.User), text.Cut(text.Word(r.Name), 24), map[bool]string{true: "dry run", false: "auto"}[r.DryRun], text.Percent(r.Share),
		text.Or(r.MemoryLimit, share.FormatSize), text.Or(r.MemoryNeed, text.Size),
		text.Or(r.Fitted, func(fitted bool) string { return map[bool]string{true: "yes", false: "no"}[fitted] }),
	}
}
