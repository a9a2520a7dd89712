package report

import (
	"fmt"

	"cotenant/agent/share"
	"cotenant/cmd/text"
)

func (r Report) drawGuests(s *text.Screen) {
	if hosting := r.Usage.Hosting; hosting != nil {
		s.Paragraph(label(s, "Guests"), hosting.Describe())
	}
	if visit := r.Usage.Visit; visit != nil {
		sentence := fmt.Sprintf("Its kernels ran for %s, of which %s was time that others held and left idle. They lost %s to it (estimate).",
			text.Span(visit.GPUSeconds), text.Span(visit.GainedSeconds), describeLoss(visit.OwnersLostSeconds))
		if visit.SentAway != "" {
			sentence += " It was sent away, since " + text.Clean(visit.SentAway.Why()) + "."
		}
		s.Paragraph(label(s, "As a guest"), sentence)
	}
}

// describeGuests says what a GPU's guest has gained and what each of its owners has lost. Only the agent has the totals.
func describeGuests(gpu share.GPUStatus) (lines []string) {
	for _, job := range gpu.Jobs {
		if visit := job.Visit; visit != nil {
			lines = append(lines, fmt.Sprintf("job %s, a guest, has gained %s of GPU time that others held and left idle",
				text.Word(job.DisplayID), text.Span(visit.GainedSeconds)))
		}
		if hosting := job.Hosting; hosting != nil && hosting.Seconds > 0 {
			lines = append(lines, fmt.Sprintf("job %s has had guests for %s, and lost %s to them (estimate)",
				text.Word(job.DisplayID), text.Span(hosting.Seconds), describeLoss(hosting.LostSeconds+hosting.MemoryWaitSeconds)))
		}
	}
	if counts := gpu.Guests; counts != nil && (counts.GPUSeconds > 0 || counts.SentAway > 0) {
		lines = append(lines, fmt.Sprintf("since the agent started, guests have gained %s, owners have lost %s (estimate), and %s had to leave",
			text.Span(counts.GainedSeconds), describeLoss(counts.OwnersLostSeconds+counts.MemoryWaitSeconds), text.Count(int(counts.SentAway), "guest")))
	}
	return lines
}

// describeLoss prints an upper bound on a loss.
func describeLoss(seconds float64) string {
	if seconds == 0 {
		return "no time"
	}
	return "at most " + text.Span(seconds)
}
