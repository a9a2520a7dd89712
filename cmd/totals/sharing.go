package totals

import (
	"slices"

	"cotenant/agent/share"
)

// Sharing is how the saving comes about, for share jobs whose GPU is known: Hours - Slowdown - Repeated - Occupied.
type Sharing struct {
	Runs int `json:"runs"`
	// Hours is the sum of their lengths: what they would have held with a GPU each, at the same speed.
	Hours float64 `json:"job_hours"`
	// Slowdown is the part of Hours that they spent waiting for their turn, or under a cap.
	Slowdown float64 `json:"estimated_slowdown_hours"`
	// Repeated is the rest of those runs that were started again, since their share was too small.
	Repeated float64 `json:"repeated_hours"`
	// Occupied is how long their GPUs had at least one of them.
	Occupied float64 `json:"gpu_hours_occupied"`
	// UntimedRuns are those of Runs that took turns on their GPU, and whose waits for it were not measured.
	UntimedRuns int `json:"runs_with_unknown_slowdown"`
	// UnplacedRuns are left out, since their GPU or their times are unknown.
	UnplacedRuns int `json:"unplaced_runs"`
}

// stay is a share job's time on a GPU. It is small, since one is kept for each.
type stay struct {
	start, end uint32 // seconds since 1970
	owners     int32
}

type sharing struct {
	Sharing
	stays   map[*Totals][]stay // by GPU
	indexOf map[owners]int32
	owners  []owners
}

func (s *sharing) addUnplaced(gpu *Totals, groups owners) {
	s.UnplacedRuns++
	gpu.unplaced = true
	for _, totals := range groups {
		totals.unplaced = true
	}
}

// add credits a job with the hours that it would have held a whole GPU for. settle charges it for the GPU that it did.
func (s *sharing) add(gpu *Totals, groups owners, run *share.Run, p period, restarted bool) {
	if gpu.UUID == "" || p.start == 0 {
		s.addUnplaced(gpu, groups)
		return
	}
	if s.stays == nil {
		s.stays, s.indexOf = map[*Totals][]stay{}, map[owners]int32{}
	}
	index, found := s.indexOf[groups]
	if !found {
		index = int32(len(s.owners))
		s.indexOf[groups], s.owners = index, append(s.owners, groups)
	}
	s.stays[gpu] = append(s.stays[gpu], stay{start: uint32(p.start), end: uint32(p.end), owners: index})

	hours := float64(p.end-p.start) / hour
	slowdown := hours * slowed(run)
	s.Runs, s.Hours, s.Slowdown = s.Runs+1, s.Hours+hours, s.Slowdown+slowdown
	s.UntimedRuns += oneIf(hasUnknownWaits(run))
	repeated := (hours - slowdown) * float64(oneIf(restarted))
	s.Repeated += repeated
	credit(gpu, groups, hours-slowdown-repeated)
}

// slowed is the fraction of a run that a GPU of its own would have spared it. It takes the worst
// view of a cap: that every kernel could have filled the whole GPU.
func slowed(run *share.Run) float64 {
	usage := &run.Usage
	var lost, used float64
	if usage.Kernels != nil && usage.Seconds > 0 {
		lost = usage.Kernels.KnownWait() / usage.Seconds
	}
	if usage.GPUBusy != nil && usage.GPUUsed != nil {
		used = usage.GPUUsed.Mean
		lost += max(usage.GPUBusy.Mean-used, 0)
	}
	return max(min(lost, 1-used), 0)
}

// hasUnknownWaits is false under MPS and MIG, where a job does not wait for a turn.
func hasUnknownWaits(run *share.Run) bool {
	mode, kernels := run.Allocations[0].Mode, run.Usage.Kernels
	return mode != share.MPS && mode != share.MIG && (kernels == nil || kernels.WaitedSeconds == nil)
}

func credit(gpu *Totals, groups owners, hours float64) {
	price := groups.price()
	to := func(totals *Totals) {
		add(&totals.Saved, hours)
		if price != nil {
			add(&made(&totals.Cost).Saved, hours**price)
		}
	}
	to(gpu)
	for _, totals := range groups {
		to(totals)
	}
}

// settle divides each moment of a GPU equally among the jobs that were on it.
func (s *sharing) settle() Sharing {
	for gpu, stays := range s.stays {
		moments := make([]uint32, 0, 2*len(stays))
		for _, stay := range stays {
			moments = append(moments, stay.start, stay.end)
		}
		slices.Sort(moments)
		moments = slices.Compact(moments)
		at := func(moment uint32) int {
			index, _ := slices.BinarySearch(moments, moment)
			return index
		}
		arrivals := make([]int32, len(moments))
		for _, stay := range stays {
			arrivals[at(stay.start)]++
			arrivals[at(stay.end)]--
		}
		charged := make([]float64, len(moments)) // to a job that was there from the first moment until this one
		var tenants int32
		for i := 1; i < len(moments); i++ {
			charged[i] = charged[i-1]
			if tenants += arrivals[i-1]; tenants > 0 {
				hours := float64(moments[i]-moments[i-1]) / hour
				charged[i] += hours / float64(tenants)
				s.Occupied += hours
			}
		}
		for _, stay := range stays {
			credit(gpu, s.owners[stay.owners], charged[at(stay.start)]-charged[at(stay.end)])
		}
	}
	return s.Sharing
}

// Alone is the hours that the jobs would have taken with a GPU each.
func (s Sharing) Alone() float64 { return s.Hours - s.Slowdown - s.Repeated }

// Longest is the scale on which Alone and Occupied are drawn.
func (s Sharing) Longest() float64 { return max(s.Alone(), s.Occupied) }
