package replay

import (
	"math"
	"slices"

	"cotenant/agent/internal/moderule"
	"cotenant/agent/pack/outlook"
	"cotenant/agent/pack/place"
	"cotenant/agent/pack/profile"
	"cotenant/agent/pack/speed"
	"cotenant/agent/share"
)

// contextBytes is assumed of the memory that a job holds, and is what the agent reserves by default.
const contextBytes = 512 * share.MiB

// scheduler is Slurm with or without the co-scheduler.
type scheduler struct {
	policy
	site    Site
	rule    place.Rule
	model   speed.Model
	nodes   []place.Node
	cluster *place.Cluster
	book    profile.Book
	shapes  place.Demand

	submitted, recorded, refused int
	census                       outlook.Census
	forecast                     outlook.Forecast
	outlook                      outlook.Outlook
	nextCensus                   float64
}

func newScheduler(site Site, policy policy, nodes []place.Node, history []Job) *scheduler {
	s := &scheduler{policy: policy, site: site, model: speed.Fitted(), nodes: nodes, shapes: place.Demand{}}
	if policy.spread {
		s.rule = place.LeastLoaded
	}
	s.cluster = place.NewCluster(nodes, s.rule, s.model, nil)
	s.census.GPUs = float64(site.Nodes * site.GPUsPerNode)
	s.census.PlainGPUs = s.census.GPUs - float64(policy.migGPUs)
	s.book.PowerLimits = map[string]float64{"": site.PowerLimit}
	for i := 0; i < len(history) && policy.sizing && !policy.cold; i++ {
		s.record(&history[i], site.Shards, -history[i].Seconds, 0)
	}
	return s
}

// takeCensuses takes the censuses that are due, as often as the co-scheduler does by default. It must
// be called before jobs come or go.
func (s *scheduler) takeCensuses(now float64) {
	const interval = 30
	const longestRest = 24 * 3600 // A day of censuses teaches the forecast all that a longer quiet spell would.
	s.nextCensus = max(s.nextCensus, now-longestRest)
	for s.sizing && s.nextCensus <= now {
		s.outlook = s.forecast.Add(s.census)
		s.nextCensus += interval
	}
}

// count adds a job to the census, or with a sign of -1 takes it out.
func (s *scheduler) count(job *running, sign float64) {
	s.census.Wanted += sign * job.wanted
	if job.request.Measured {
		s.census.Sharing, s.census.Busy = s.census.Sharing+sign, s.census.Busy+sign*job.request.Load.Busy
	}
}

// submit makes a job's request, as the user or the submit filter would.
func (s *scheduler) submit(job *Job) *running {
	r := &running{Job: job, wanted: float64(job.GPUs), left: job.Seconds}
	r.request = place.Job{Shape: place.Shape{Shards: s.site.Shards, Types: plainType}, Mode: share.Timeslice, Cap: 1}
	if s.mps {
		r.request.Mode = share.MPS
	}
	s.submitted++
	switch {
	case s.whole || job.GPUs > 1 || job.Use == nil || job.Memory == 0:
	case s.sizing:
		// A guess that is too small fails at once, and the job is submitted again.
		for s.advise(r); r.request.Shards < s.exactShards(job); s.advise(r) {
			s.refuse(job, r.request.Shards)
		}
	default:
		r.request.Shards = s.exactShards(job)
	}
	s.count(r, 1)
	s.shapes[r.request.Shape]++
	if s.steering && s.submitted&(s.submitted-1) == 0 {
		s.cluster = place.NewCluster(s.nodes, s.rule, s.model, s.shapes)
	}
	return r
}

func (s *scheduler) exactShards(job *Job) int {
	return min(int(math.Ceil(float64(job.Memory)*float64(s.site.Shards)/float64(s.site.Memory))), s.site.Shards)
}

// advise reads nothing of the job but its identity.
func (s *scheduler) advise(r *running) {
	known := s.book.Lookup(r.Identity)
	if s.timeless {
		known.Seconds = nil
	}
	r.known, r.request.Seconds = known, known.Remaining(0)
	r.wanted = known.Size(s.model, 0).Share
	memory := share.Memory{Free: s.site.Memory, ContextReserve: contextBytes}
	r.request.Shards = known.Size(s.model, s.outlook.Pressure).Shards(memory, s.site.Shards)
	r.request.Load, r.request.Measured = known.Load(s.model), known.Use != nil
	if !s.modes {
		return
	}
	r.request.Mode, r.request.Cap, r.request.Types, r.request.Advice = share.Auto, 0, plainType, nil
	if known.AdvisesMode() {
		advice := s.outlook.Advise(s.model, known, s.site.Modes...)
		r.request.Advice = &moderule.Advice{Mode: advice.Mode, Cap: advice.Cap, Bursty: known.Bursty}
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

// together gives the node that each of some new jobs must have, if they gain as a group. Like steer,
// it calls refresh on a node before it looks at the jobs there.
func (s *scheduler) together(jobs []*running, refresh func(node int)) map[*running]int {
	var requests []place.Job
	for _, job := range jobs[:min(len(jobs), place.MostTogether)] {
		if job.GPUs > 1 {
			break
		}
		requests = append(requests, job.request)
	}
	pins := map[*running]int{}
	for i, pin := range s.cluster.Together(requests, func(_, node int) bool { refresh(node); return true }) {
		pins[jobs[i]] = pin
	}
	return pins
}

// steer gives the GPUs on which the job starts now, or none.
func (s *scheduler) steer(job *running, pins map[*running]int, refresh func(node int)) []int {
	if job.GPUs > 1 {
		return s.idleGPUs(job.GPUs)
	}
	pin, pinned := pins[job]
	allowed := func(node int) bool {
		if pinned && node != pin {
			return false
		}
		refresh(node)
		return true
	}
	for _, choice := range s.cluster.Rank(job.request, 1, allowed) {
		return []int{choice.Node*s.site.GPUsPerNode + choice.GPU}
	}
	return nil
}

// place gives the GPUs on which Slurm by itself starts the job now, or none.
func (s *scheduler) place(job *running) []int {
	if job.GPUs > 1 {
		return s.idleGPUs(job.GPUs)
	}
	order := place.AsListed
	if s.spread {
		order = place.FewestJobs
	}
	for n, gpu := range s.cluster.WithRoom(job.request.Shape, order) {
		if job.request.Mode != share.MIG || slices.Contains(s.nodes[n].GPUs[gpu].MIGFits, job.request.Shards) {
			return []int{n*s.site.GPUsPerNode + gpu}
		}
	}
	return nil
}

func (s *scheduler) idleGPUs(count int) []int {
	var idle []int
	for n := range s.cluster.WithRoom(place.Shape{Shards: s.site.Shards, Types: plainType}, place.AsListed) {
		for i, g := range s.nodes[n].GPUs {
			if g.Free < g.Shards || g.Mode == share.MIG {
				continue
			}
			idle = append(idle, n*s.site.GPUsPerNode+i)
			if len(idle) == count {
				return idle
			}
		}
	}
	return nil
}

func (s *scheduler) ended(job *running, now float64) {
	s.count(job, -1)
	if s.sizing {
		s.record(job.Job, job.request.Shards, job.start, now)
	}
}
