// Package speed estimates how fast jobs run when they share a GPU. A speed is above 0 and at most
// 1, which is the job alone on the whole GPU. Every function is pure, and a job of which nothing is
// known counts as one that fills the GPU.
package speed

import "math"

// Use is what a job does alone on a whole GPU, each part from 0 to 1.
type Use struct {
	Busy      float64  `json:"busy"`             // the part of the time that a kernel runs
	Bandwidth *float64 `json:"memory_bandwidth"` // the part of the time that memory is read or written
	Power     *float64 `json:"power"`            // the part of the GPU's power limit that it draws
	// Burst is the mean time in seconds from one gap in its kernels to the next.
	Burst *float64 `json:"burst_seconds,omitempty"`
}

// Unknown is the use assumed of a job that was never measured.
func Unknown() Use {
	all := 1.0
	return Use{Busy: 1, Bandwidth: &all, Power: &all}
}

// Model holds the fitted values. A job's "width" is the part of the GPU that its kernels fill, and
// its "traffic" the part of their time in which they use memory.
type Model struct {
	IdlePower   float64 `json:"idle_power"`  // the power drawn with a context and no work
	PowerRange  float64 `json:"power_range"` // the power that a full GPU draws on top of that
	BaseWidth   float64 `json:"base_width"`  // the width of a job that is hardly ever busy, if its power is unknown
	BusyWidth   float64 `json:"busy_width"`  // how much wider such a job is if it is always busy
	Traffic     float64 `json:"traffic"`     // the traffic of kernels that fill the GPU, if bandwidth is unknown
	CapRelief   float64 `json:"cap_relief"`  // a thread cap leaves bandwidth whole, so traffic softens it
	Contention  float64 `json:"contention"`  // delay per unit of a neighbour's work on the same threads
	Persistence float64 `json:"persistence"` // jobs heavy on bandwidth have long kernels, and queue less often
	HalfBusy    float64 `json:"half_busy"`   // the busy share at which a job meets half of that delay
	Spill       float64 `json:"spill"`       // delay per unit of work on other threads, through memory
	MIGMemory   float64 `json:"mig_memory"`  // how much a slice's memory counts beside its compute
}

// Load is a Use as the model sees it, with nothing left unknown.
type Load struct {
	Busy    float64 // the part of the time that a kernel runs
	Work    float64 // the part of the GPU's capacity that it takes alone: Busy times width
	Traffic float64
	Burst   float64 // the mean seconds from one gap in its kernels to the next; 0 counts as long
}

const (
	minWidth = 0.05
	minBusy  = 1e-4
	// powerWeight is not fitted. Power alone fits one GPU best, but other models stay far below
	// their limit when full, so it never has the only say.
	powerWeight = 0.7
)

// Load works out a job's width and traffic from the best evidence that there is.
func (m Model) Load(use Use) Load {
	busy := fraction(use.Busy, minBusy)
	width := min(m.BaseWidth+m.BusyWidth*busy, 1)
	if use.Power != nil {
		byPower := fraction((*use.Power-m.IdlePower)/m.PowerRange/busy, 0)
		width += powerWeight * (byPower - width)
	}
	traffic := m.Traffic * width * width
	if use.Bandwidth != nil {
		traffic = fraction(*use.Bandwidth/busy, 0)
		width = max(width, math.Sqrt(traffic))
	}
	load := Load{Busy: busy, Work: busy * max(width, minWidth), Traffic: traffic}
	if use.Burst != nil {
		load.Burst = *use.Burst
	}
	return load
}

// fraction keeps a value from low to 1.
func fraction(value, low float64) float64 { return min(max(value, low), 1) }

// Tenant is a job on a shared GPU.
type Tenant struct {
	Load
	Cap   float64 // the most that it gets of threads under MPS, or of time in slices; 1 is no cap
	Share float64 // the part of the time that it is guaranteed under time slices
}

// MPS gives each tenant's speed when all are clients of one server. A step that took 1 alone grows
// by what the cap adds to its GPU work, and by the time that it waits for its neighbours.
func (m Model) MPS(tenants []Tenant) []float64 {
	var caps, work float64
	for _, t := range tenants {
		caps += t.Cap
	}
	speeds := make([]float64, len(tenants))
	for i, t := range tenants {
		var others float64
		for j, other := range tenants {
			if j != i {
				others += other.Work * min(1, other.Cap/t.Cap)
			}
		}
		var overlap float64 // the chance that a neighbour's threads are also ours
		if caps > 1 && len(tenants) > 1 {
			overlap = (caps - 1) / (caps - t.Cap)
		}
		step := 1 + others*(overlap*m.exposure(t.Load)+(1-overlap)*m.Spill*t.Work)
		if t.Cap < 1 {
			step += t.Work * (math.Pow(t.Cap, m.CapRelief*t.Traffic-1) - 1)
		}
		speeds[i] = 1 / step
		work += t.Work / step
	}
	for i := range speeds {
		speeds[i] /= max(work, 1) // together they cannot do more than the GPU can
	}
	return speeds
}

// exposure is how much a job's step grows per unit of a neighbour's work on the same threads.
func (m Model) exposure(load Load) float64 {
	return m.Contention * (1 - m.Persistence*load.Traffic*load.Busy) * load.Busy / (load.Busy + m.HalfBusy)
}

// MIG gives a job's speed on an instance with these parts of the GPU's compute and memory slices.
func (m Model) MIG(load Load, compute, memory float64) float64 {
	return 1 / (1 - load.Work + load.Work/(compute+m.MIGMemory*(memory-compute)))
}

// Naive is the rule to beat: every job runs at 1 over the sum of the busy shares.
func Naive(uses []Use) float64 {
	var busy float64
	for _, use := range uses {
		busy += use.Busy
	}
	return 1 / max(busy, 1)
}
