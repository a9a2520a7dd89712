package replay

import (
	"math"
	"slices"
	"time"

	"cotenant/agent/internal/moderule"
	sitepolicy "cotenant/agent/internal/policy"
	"cotenant/agent/pack/place"
	"cotenant/agent/pack/profile"
	"cotenant/agent/share"
)

const (
	// contextBytes is assumed of the memory that a job holds, and is what the agent reserves by default.
	contextBytes = 512 * share.MiB
	// maxRestarts is the default of memory.max_growths.
	maxRestarts = 3
	// timeAsked is a job's time limit over its time alone. Users seldom cut it so fine.
	timeAsked = 1.05
)

func (s *scheduler) memory() share.Memory {
	return share.Memory{Free: s.site.Memory, ContextReserve: contextBytes}
}

func duration(seconds float64) time.Duration { return time.Duration(seconds * float64(time.Second)) }

func allocated(held uint64) uint64 { return held - min(held, contextBytes) }

// room is the most GPU memory that a job can hold, with its context. What its owner asks for is taken to be enough.
func (s *scheduler) room(r *running) uint64 {
	if r.by == "" || r.request.Shards == s.site.Shards {
		return math.MaxUint64
	}
	return s.memory().Limit(r.request.Shards, s.site.Shards) + contextBytes
}

// ask makes a job's request, as its owner and the submit filter would. What cotenant chooses, it chooses
// from the job's identity alone.
func (s *scheduler) ask(r *running) {
	shards := s.ownersCount(r.Job)
	r.by, r.wanted = "", float64(r.GPUs*shards)/float64(s.site.Shards)
	if s.cotenant && r.GPUs == 1 {
		r.known = s.profileOf(r)
		if size, by := s.sizeFromHistory(r); by != "" {
			shards, r.by, r.wanted = size.Shards(s.memory(), s.site.Shards), by, r.known.Size(s.model, 0).Share
			if s.knowsPeak {
				shards = profile.Size{Memory: allocated(r.Memory)}.Shards(s.memory(), s.site.Shards)
			}
		}
	}
	s.setRequest(r, shards)
}

func (s *scheduler) ownersCount(job *Job) int {
	part := job.Share
	if s.asks == asksExactly && job.CanShare() {
		part = float64(job.Memory) / float64(s.site.Memory)
	}
	if s.asks == asksWhole || part == 0 {
		return s.site.Shards
	}
	count := sitepolicy.Amount{Fraction: part}.Count(s.site.Shards, s.memory())
	if s.cotenant && s.memory().CountFor(allocated(job.Memory), s.site.Shards) > count {
		count++ // Its limit is a little below its share.
	}
	return min(count, s.site.Shards)
}

// sizeFromHistory gives no sizer if the owner's request stands.
func (s *scheduler) sizeFromHistory(r *running) (profile.Size, share.Sizer) {
	switch {
	case !r.CanShare():
	case s.asks == asksAuto:
		return r.known.FirstRun(s.outlook.Pressure, sitepolicy.Amount{Fraction: s.firstRun}), share.ByAuto
	case s.oneGPUAuto && r.Share == 0:
		if size, shrunk := r.known.OneGPU(s.outlook.Pressure, 0); shrunk && size.Shards(s.memory(), s.site.Shards) < s.site.Shards {
			return size, share.ByHistory
		}
	}
	return profile.Size{}, ""
}

func (s *scheduler) setRequest(r *running, shards int) {
	r.request = place.Job{Shape: place.Shape{Shards: shards, MilliCPUs: 1000 * jobCores, Types: plainType}, Mode: share.Timeslice, Cap: 1}
	if !s.cotenant {
		r.request.Mode = s.site.Modes[0]
		return
	}
	r.request.Mode, r.request.Cap, r.request.Seconds = share.Auto, 0, r.known.Remaining(0)
	r.request.Load, r.request.Measured = r.known.Load(s.model), r.known.Use != nil
	if s.mps && r.known.AdvisesMode() && shards < s.site.Shards {
		advice := s.outlook.Advise(s.model, r.known, s.site.Modes...)
		r.request.Advice = &moderule.Advice{Mode: advice.Mode, Cap: advice.Cap, Bursty: r.known.Bursty}
	}
	if s.migGPUs > 0 {
		s.offerSlice(r)
	}
}

// offerSlice sends a job to the GPUs in MIG mode if it would gain there, and one has room.
func (s *scheduler) offerSlice(r *running) {
	size := sliceSize(r.request.Shards)
	hasRoom := slices.ContainsFunc(s.nodes[:s.migGPUs], func(node place.Node) bool {
		return slices.Contains(node.GPUs[len(node.GPUs)-1].MIGFits, size)
	})
	if _, better := s.outlook.OnSlice(s.model, r.known, float64(size)/float64(s.site.Shards), s.site.Modes...); better && hasRoom {
		r.request.Mode, r.request.Shards, r.request.Types = share.MIG, size, migType
	}
}

// learnFromSiblings sizes a pending task of an array again, as the co-scheduler does once others have ended.
func (s *scheduler) learnFromSiblings(r *running) {
	if s.learns && s.migGPUs == 0 && r.Identity.Array != "" && r.restarts == 0 && r.known.Doubt() != "" {
		s.count(r, -1)
		s.ask(r)
		s.count(r, 1)
	}
}

// enlarge gives a job that ran out of memory the request of its next run.
func (s *scheduler) enlarge(r *running) {
	r.restarts++
	shortage := profile.Shortage{By: r.by, Count: r.request.Shards, PerGPU: s.site.Shards, Needed: allocated(r.refused), LastRestart: r.restarts >= maxRestarts}
	shards := shortage.Next(s.memory())
	if r.by.IsImposed() {
		r.wanted = float64(shards) / float64(s.site.Shards)
	}
	s.setRequest(r, shards)
	s.count(r, 1)
}

// timedOut tells whether a run on a share has passed its time limit, with what extend_time adds by default.
func (s *scheduler) timedOut(r *running, now float64) bool {
	factor := sitepolicy.Factor(0).For(r.by, float64(r.request.Shards)/float64(s.site.Shards))
	return r.refused == 0 && duration(now-r.start) > factor.Extend(duration(timeAsked*r.Seconds), duration(now-r.start-r.done))
}
