package share

import "time"

// idleBelow is the busy fraction under which a sample counts as idle.
const idleBelow = 0.005

// timelinePoints is the most that a timeline holds; it halves its resolution to stay within it.
const timelinePoints = 32

// Sample is one run's use over one interval.
type Sample struct {
	Time    time.Time `json:"time"`    // the interval's end
	Seconds float64   `json:"seconds"` // its length

	GPUBusy   *float64 `json:"gpu_busy"` // fraction of the time that its kernels ran; the mean over its GPUs
	GPUUsed   *float64 `json:"gpu_used"` // GPUBusy times the part of the GPU that its kernels may occupy
	GPUMemory *float64 `json:"gpu_memory_bytes"`
	Watts     *float64 `json:"watts"` // an estimate
	CPUCores  *float64 `json:"cpu_cores"`
	RSS       *float64 `json:"rss_bytes"`

	// GPUAllocated is the part of GPUMemory that counts towards a share's limit, which leaves out its CUDA context. It is not stored.
	GPUAllocated *float64 `json:"gpu_allocated_bytes"`
}

// Stat sums up one series of samples.
type Stat struct {
	Mean    float64 `json:"mean"`
	Peak    float64 `json:"peak"`
	Seconds float64 `json:"seconds"` // how long the value was known
}

// with returns a new Stat, so that copies of a Usage never share a value that changes.
func (s *Stat) with(value *float64, seconds float64) *Stat {
	if value == nil || seconds <= 0 {
		return s
	}
	if s == nil {
		return &Stat{Mean: *value, Peak: *value, Seconds: seconds}
	}
	total := s.Seconds + seconds
	return &Stat{Mean: s.Mean + (*value-s.Mean)*seconds/total, Peak: max(s.Peak, *value), Seconds: total}
}

// Histogram counts lengths of time: bucket i holds those from 2^i up to 2^(i+1) microseconds.
type Histogram [24]uint64

// Kernels is what the interposer saw of a run, from its start.
type Kernels struct {
	Launches      uint64    `json:"launches"`
	LaunchRate    float64   `json:"launches_per_second"`
	BusySeconds   float64   `json:"busy_seconds"`
	WaitedSeconds *float64  `json:"waited_seconds"` // held back, or behind a neighbour; known only under time slices
	Bursts        Histogram `json:"bursts"`
	Gaps          Histogram `json:"gaps"`

	MemoryPeak     uint64 `json:"allocated_peak_bytes"` // counts towards the memory limit
	Refusals       uint64 `json:"refused_allocations"`
	LargestRefused uint64 `json:"largest_refused_bytes"` // the total that it would have needed
	// GaveUp says that one of its processes was refused memory, and has failed or not allocated since.
	GaveUp bool `json:"gave_up,omitempty"`
}

// KnownWait is the time that the run is known to have waited, for sums that leave out what is unknown.
func (k *Kernels) KnownWait() float64 {
	if k.WaitedSeconds == nil {
		return 0
	}
	return *k.WaitedSeconds
}

// Usage sums up a run's samples.
type Usage struct {
	Seconds    float64 `json:"sampled_seconds"`
	BusySource string  `json:"busy_source"` // "interposer", "nvml", "gpm", or "" if unknown

	GPUBusy   *Stat `json:"gpu_busy"`
	GPUUsed   *Stat `json:"gpu_used"`
	GPUMemory *Stat `json:"gpu_memory_bytes"` // as the driver counts it, with CUDA contexts
	CPUCores  *Stat `json:"cpu_cores"`
	RSS       *Stat `json:"rss_bytes"`

	EnergyJoules *float64 `json:"estimated_energy_joules"`
	// IdleSeconds is how long the GPU has been known to be idle without a break, up to the last sample.
	IdleSeconds float64  `json:"idle_seconds"`
	Kernels     *Kernels `json:"kernels"`
	Timeline    Timeline `json:"timeline"`
	CPUNeed     *CPUNeed `json:"cpu_need"`
	// Shortfall is nil unless the run was seen to get less than it was promised.
	Shortfall *Shortfall `json:"shortfall"`
	// Visit is nil unless the run was a guest, and Hosting unless it had one.
	Visit   *Visit   `json:"guest"`
	Hosting *Hosting `json:"hosted_guests"`
	// Neighbours is nil for whole GPUs, and where they were not watched.
	Neighbours *Neighbours `json:"neighbours"`

	IdleWithMemory *IdleWithMemory `json:"idle_with_memory"`
	IdleAction     IdleAction      `json:"idle_action"` // empty if there was none
}

// Add takes in a sample of a run that began at start.
func (u *Usage) Add(start time.Time, s Sample) {
	u.Seconds += s.Seconds
	u.GPUBusy = u.GPUBusy.with(s.GPUBusy, s.Seconds)
	u.GPUUsed = u.GPUUsed.with(s.GPUUsed, s.Seconds)
	u.GPUMemory = u.GPUMemory.with(s.GPUMemory, s.Seconds)
	u.CPUCores = u.CPUCores.with(s.CPUCores, s.Seconds)
	u.RSS = u.RSS.with(s.RSS, s.Seconds)
	if s.Watts != nil {
		u.EnergyJoules = Plus(u.EnergyJoules, *s.Watts*s.Seconds)
	}
	if s.GPUBusy != nil && *s.GPUBusy < idleBelow {
		u.IdleSeconds += s.Seconds
	} else {
		u.IdleSeconds = 0
	}
	u.IdleWithMemory = u.IdleWithMemory.with(s, u.IdleSeconds)
	u.Timeline.add(s.Time.Sub(start).Seconds()-s.Seconds/2, s)
}

// Plus adds to a total that may be unknown so far. The old total is left as it is, since copies share it.
func Plus(total *float64, more float64) *float64 {
	if total != nil {
		more += *total
	}
	return &more
}

// Timeline is a sketch of a run in equal steps from its start.
type Timeline struct {
	StepSeconds float64 `json:"step_seconds"`
	Points      []Point `json:"points"`
}

// Point is one step of a timeline.
type Point struct {
	GPUBusy   *Stat `json:"gpu_busy"`
	GPUMemory *Stat `json:"gpu_memory_bytes"`
}

func (t *Timeline) add(elapsed float64, s Sample) {
	t.StepSeconds = max(t.StepSeconds, 1)
	for elapsed >= t.StepSeconds*timelinePoints {
		t.coarsen()
	}
	index := int(max(elapsed, 0) / t.StepSeconds)
	for len(t.Points) <= index {
		t.Points = append(t.Points, Point{})
	}
	point := &t.Points[index]
	point.GPUBusy = point.GPUBusy.with(s.GPUBusy, s.Seconds)
	point.GPUMemory = point.GPUMemory.with(s.GPUMemory, s.Seconds)
}

func (t *Timeline) coarsen() {
	merged := make([]Point, (len(t.Points)+1)/2)
	for i, point := range t.Points {
		into := &merged[i/2]
		into.GPUBusy = into.GPUBusy.Merge(point.GPUBusy)
		into.GPUMemory = into.GPUMemory.Merge(point.GPUMemory)
	}
	t.Points, t.StepSeconds = merged, t.StepSeconds*2
}

// Merge returns the Stat of both series, one after the other. Either may be nil.
func (s *Stat) Merge(other *Stat) *Stat {
	if other == nil || other.Seconds <= 0 {
		return s
	}
	merged := s.with(&other.Mean, other.Seconds)
	merged.Peak = max(merged.Peak, other.Peak)
	return merged
}
