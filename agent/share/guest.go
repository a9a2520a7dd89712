package share

import (
	"cmp"
	"fmt"
)

// GuestGRES is what a guest's Allocation holds, by whichever name Slurm counts it.
const GuestGRES = "guest"

// Departure says why a guest went back to the queue.
type Departure string

// The reasons.
const (
	NoRoom      Departure = "no_room"      // its GPU had too little free memory when it arrived
	BetterPlace Departure = "better_place" // another GPU had far more idle time when it arrived
	Unwelcome   Departure = "unwelcome"    // its GPU, or a job that holds it, hosts no guests
	MemoryTaken Departure = "memory"       // an owner needed the memory
	Starved     Departure = "starved"      // the owners left it next to no time
	Overstayed  Departure = "overstayed"   // its kernels were too long to yield
	Escaped     Departure = "escaped"      // it used the GPU without the interposer
	Unwatched   Departure = "unwatched"    // the agent or the driver did not answer
)

// Why completes a sentence that begins "the guest was sent away, since".
func (d Departure) Why() string {
	reason, known := map[Departure]string{
		NoRoom:      "its GPU had too little free memory for it",
		BetterPlace: "another GPU had far more idle time",
		Unwelcome:   "its GPU, or a job that holds it, can host no guest",
		MemoryTaken: "the GPU's owner needed the memory",
		Starved:     "the GPU's owners left it next to no time",
		Overstayed:  "its kernels or graphs ran on for too long after the GPU's owner came back",
		Escaped:     "it used the GPU without cotenant's interposer, and so could not yield to the GPU's owners",
		Unwatched:   "the agent on its node, or the driver, did not answer",
	}[d]
	if !known { // A later release has written it.
		return string(d)
	}
	return reason
}

// Visit is what a guest's run got, and what it cost.
type Visit struct {
	GPUSeconds float64 `json:"gpu_seconds"` // for which its kernels ran
	// GainedSeconds is the part of that time in which other jobs held the GPU, so that Slurm alone would have left it idle.
	GainedSeconds float64 `json:"gained_gpu_seconds"`
	// OwnersLostSeconds is an upper bound: the time for which its kernels still ran after an owner's launch.
	OwnersLostSeconds float64   `json:"estimated_owners_lost_seconds"`
	SentAway          Departure `json:"sent_away"` // is empty unless the run ended in that way
}

// Hosting is what guests cost a run that held their GPU.
type Hosting struct {
	Seconds float64 `json:"seconds"` // with a guest on any of its GPUs
	// LostSeconds is an upper bound: the time for which guests' kernels still ran after a launch by the GPU's owners.
	LostSeconds       float64 `json:"estimated_lost_seconds"`
	MemoryWaitSeconds float64 `json:"memory_wait_seconds"` // for which its allocations waited for guests to leave
}

// Merge returns what guests cost a job on two of its nodes, and changes neither. Either may be nil.
func (h *Hosting) Merge(other *Hosting) *Hosting {
	if h == nil || other == nil {
		return cmp.Or(h, other)
	}
	return &Hosting{max(h.Seconds, other.Seconds), h.LostSeconds + other.LostSeconds, h.MemoryWaitSeconds + other.MemoryWaitSeconds}
}

// Describe is one sentence for a report.
func (h *Hosting) Describe() string {
	text := fmt.Sprintf("Guests used the job's idle GPU time for %s, and delayed its kernels by at most %s (estimate).", FormatSpan(h.Seconds), FormatSpan(h.LostSeconds))
	if h.MemoryWaitSeconds > 0 {
		text += fmt.Sprintf(" Its allocations waited %s for guests to leave.", FormatSpan(h.MemoryWaitSeconds))
	}
	return text
}

// GuestCounts are one GPU's totals since the agent started.
type GuestCounts struct {
	GPUSeconds        float64 `json:"gpu_seconds"`
	GainedSeconds     float64 `json:"gained_gpu_seconds"`
	OwnersLostSeconds float64 `json:"estimated_owners_lost_seconds"`
	MemoryWaitSeconds float64 `json:"memory_wait_seconds"`
	SentAway          int64   `json:"sent_away"`
}

// GuestOffer is what a GPU has for a guest. It is coarse, since anyone can read it.
type GuestOffer struct {
	Room uint64  `json:"room_bytes"` // the most memory that a guest may ask for; 0 if it hosts none now
	Idle float64 `json:"idle"`       // the part of the last minutes that its owners left unused
}

// HostRoom is the cores and host memory that one guest may have.
type HostRoom struct {
	Cores int `json:"cores"`
	MiB   int `json:"mib"`
}
