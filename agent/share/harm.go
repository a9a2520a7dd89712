package share

// Harm is what happened to one GPU's jobs since the agent started.
type Harm struct {
	// Noted counts the jobs that got a note of each kind.
	Noted map[NoteKind]int64 `json:"jobs_by_note"`
	// SentBack counts the jobs that the agent returned to Slurm's queue.
	SentBack           int64  `json:"jobs_sent_back"`
	RefusedAllocations uint64 `json:"refused_allocations"`
	// WaitedSeconds is the time for which jobs in shares waited for their turn.
	WaitedSeconds float64 `json:"waited_seconds"`
	// CappedSeconds is an upper bound on what they lost to a cap: it takes each kernel to have been able to fill the GPU.
	CappedSeconds float64 `json:"estimated_capped_seconds"`
}

// Count takes in a job's sample, and what the interposer had seen before it and has now. Either may be nil.
func (h *Harm) Count(held Allocation, s Sample, before, now *Kernels) {
	if before == nil {
		before = &Kernels{}
	}
	if now != nil && now.Refusals > before.Refusals {
		h.RefusedAllocations += now.Refusals - before.Refusals
	}
	if held.GRES == "gpu" || held.GRES == GuestGRES { // The one waits for nobody, and the other was promised nothing.
		return
	}
	if now != nil {
		h.WaitedSeconds += max(now.KnownWait()-before.KnownWait(), 0)
	}
	if s.GPUBusy != nil && s.GPUUsed != nil {
		h.CappedSeconds += max(*s.GPUBusy-*s.GPUUsed, 0) * s.Seconds
	}
}
