package share

import "time"

const (
	// heldAbove is more memory than a CUDA context takes.
	heldAbove = float64(GiB)
	// LongIdle is how long a spell of idleness must last for moving the job's memory away and back to be worth it.
	LongIdle = 5 * time.Minute
)

// IdleWithMemory is the time for which a run's GPUs on one node were idle while it held over 1 GiB on them.
type IdleWithMemory struct {
	KnownSeconds float64 `json:"known_seconds"` // for which both its use and its memory were known
	Seconds      float64 `json:"seconds"`
	LongSeconds  float64 `json:"long_seconds"` // the part of Seconds that came after LongIdle of unbroken idleness
}

// with returns a new value, so that copies of a Usage never share one that changes. spell is how long the run has been idle.
func (i *IdleWithMemory) with(s Sample, spell float64) *IdleWithMemory {
	if s.GPUBusy == nil || s.GPUMemory == nil {
		return i
	}
	var next IdleWithMemory
	if i != nil {
		next = *i
	}
	next.KnownSeconds += s.Seconds
	if spell > 0 && *s.GPUMemory > heldAbove {
		next.Seconds += s.Seconds
		next.LongSeconds += min(max(spell-LongIdle.Seconds(), 0), s.Seconds)
	}
	return &next
}

// IdleAction is the most that a policy for idle jobs has done to a run.
type IdleAction string

// The actions. Under a dry run or observe_only, only the last two are recorded, and nothing is done.
const (
	IdleWarned      IdleAction = "warned"
	IdleCancelled   IdleAction = "cancelled"
	IdleWouldWarn   IdleAction = "would_warn"
	IdleWouldCancel IdleAction = "would_cancel"
)

// IdleSpell is one node's word that a job of several nodes left its GPUs there idle from one time to another.
type IdleSpell struct {
	JobID uint32 `json:"id"`
	From  int64  `json:"from"` // in seconds since 1970
	To    int64  `json:"to"`
}
