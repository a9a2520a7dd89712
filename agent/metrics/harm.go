package metrics

import (
	"maps"

	"cotenant/agent/share"
)

var (
	gpuEvents   = describe("gpu_job_events_total", "Jobs to which each kind of event has happened, since the agent started.", "uuid", "kind")
	gpuSentBack = describe("gpu_requeued_jobs_total", "Jobs that the agent sent back to Slurm's queue.", "uuid")
	gpuRefusals = describe("gpu_refused_allocations_total", "Allocations of GPU memory that were refused at a job's limit.", "uuid")
	gpuTimeLost = describe("gpu_lost_seconds_total", "Estimate of the time that jobs in shares lost by waiting for their turn, or to a cap.", "uuid", "cause")

	guestWork       = describe("gpu_guest_seconds_total", "Time for which guests' kernels ran.", "uuid")
	guestGain       = describe("gpu_guest_gained_seconds_total", "The part of that time in which other jobs held the GPU.", "uuid")
	guestOwnersLost = describe("gpu_guest_owners_lost_seconds_total", "Upper bound on the time for which guests delayed the GPU's owners.", "uuid", "cause")
	guestsSentAway  = describe("gpu_guests_sent_away_total", "Guests that had to leave the GPU.", "uuid")
)

// harmful are the events that are served before they first happen: Prometheus sees no increase in a
// series that begins at 1.
var harmful = []share.NoteKind{
	share.NoteRefused, share.NoteOutOfMemory, share.NoteWatchdog, share.NoteResized,
	share.NoteNeighbourFault, share.NoteNotEnforced, share.NoteShortfall, share.NoteIdle, share.NoteIdleCancel,
}

func (s series) collectHarm(harm *share.Harm) {
	if harm == nil {
		return
	}
	events := map[share.NoteKind]int64{}
	for _, kind := range harmful {
		events[kind] = 0
	}
	maps.Copy(events, harm.Noted)
	for kind, count := range events {
		s.counter(gpuEvents, float64(count), string(kind))
	}
	s.counter(gpuSentBack, float64(harm.SentBack))
	s.counter(gpuRefusals, float64(harm.RefusedAllocations))
	s.counter(gpuTimeLost, harm.WaitedSeconds, "waiting")
	s.counter(gpuTimeLost, harm.CappedSeconds, "cap")
}

func (s series) collectGuests(guests *share.GuestCounts) {
	if guests == nil {
		return
	}
	s.counter(guestWork, guests.GPUSeconds)
	s.counter(guestGain, guests.GainedSeconds)
	s.counter(guestOwnersLost, guests.OwnersLostSeconds, "kernels")
	s.counter(guestOwnersLost, guests.MemoryWaitSeconds, "memory")
	s.counter(guestsSentAway, float64(guests.SentAway))
}
