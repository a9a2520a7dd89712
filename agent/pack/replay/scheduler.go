package replay

import (
	"slices"

	"cotenant/agent/pack/outlook"
	"cotenant/agent/pack/place"
	"cotenant/agent/pack/profile"
	"cotenant/agent/pack/speed"
	"cotenant/agent/share"
)

// scheduler is Slurm with or without the co-scheduler.
type scheduler struct {
	policy
	site    Site
	rule    place.Rule
	model   speed.Model
	nodes   []place.Node
	cluster *place.Cluster
	book    profile.Book
	learns  bool              // it keeps the book
	known   []profile.Profile // by job
	shapes  place.Demand

	submitted  int
	idle       int // GPUs with no job
	census     outlook.Census
	forecast   outlook.Forecast
	outlook    outlook.Outlook
	nextCensus float64
}

func newScheduler(site Site, policy policy, nodes []place.Node, trace Trace) *scheduler {
	s := &scheduler{policy: policy, site: site, model: speed.Fitted(), nodes: nodes, shapes: place.Demand{}, idle: site.GPUs()}
	if policy.spread {
		s.rule = place.LeastLoaded
	}
	s.cluster = place.NewCluster(nodes, s.rule, s.model, nil)
	s.census.GPUs = float64(site.GPUs())
	s.census.PlainGPUs = s.census.GPUs - float64(policy.migGPUs)
	s.book.PowerLimits = map[string]float64{"": site.PowerLimit}
	if s.known = trace.known; s.known != nil || !policy.cotenant {
		return s
	}
	s.learns, s.known = true, make([]profile.Profile, len(trace.Jobs))
	for i := 0; i < len(trace.History) && !policy.cold; i++ {
		past := running{Job: &trace.History[i], id: -1 - i, start: -trace.History[i].Seconds, done: trace.History[i].Seconds}
		past.request.Shards = site.Shards
		s.record(&past, 0)
	}
	return s
}

func (s *scheduler) profileOf(r *running) profile.Profile {
	if s.learns {
		s.known[r.id] = s.book.Lookup(r.Identity)
	}
	return s.known[r.id]
}

// takeCensuses takes the censuses that are due, as often as the co-scheduler does by default. It must
// be called before jobs come or go.
func (s *scheduler) takeCensuses(now float64) {
	const interval = 30
	const longestRest = 2 * 3600 // These censuses teach the forecast all that a longer quiet spell would.
	s.nextCensus = max(s.nextCensus, now-longestRest)
	for s.cotenant && s.nextCensus <= now {
		s.outlook = s.forecast.Add(s.census)
		s.nextCensus += interval
	}
}

// count adds a job to the census, or with a sign of -1 takes it out.
func (s *scheduler) count(job *running, sign float64) {
	s.census.Wanted += sign * job.wanted
	if job.request.Shards < s.site.Shards {
		s.census.Sharing, s.census.Busy = s.census.Sharing+sign, s.census.Busy+sign*job.request.Load.Busy
	}
}

func (s *scheduler) submit(job *Job) *running {
	r := &running{Job: job, id: s.submitted, queued: job.Submit}
	s.submitted++
	s.ask(r)
	s.count(r, 1)
	s.shapes[r.request.Shape]++
	if s.steering && s.submitted&(s.submitted-1) == 0 {
		s.cluster = place.NewCluster(s.nodes, s.rule, s.model, s.shapes)
	}
	return r
}

// isSteered leaves requests for whole GPUs to Slurm, as the co-scheduler does.
func (s *scheduler) isSteered(job *running) bool {
	return job.request.Shards < s.site.Shards || job.by == share.ByAuto
}

// together gives the node that each of some new jobs must have, if they gain as a group. Like steer,
// it calls refresh on a node before it looks at the jobs there.
func (s *scheduler) together(jobs []*running, refresh func(node int)) map[*running]int {
	var requests []place.Job
	for _, job := range jobs[:min(len(jobs), place.MostTogether)] {
		if !s.isSteered(job) {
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
	if !s.isSteered(job) {
		return s.place(job)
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
	if count > s.idle {
		return nil
	}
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

// take gives the cores that Slurm picks for the job.
func (s *scheduler) take(node, gpu int, job place.Job) (cores place.Cores) {
	n := &s.nodes[node]
	if g := &n.GPUs[gpu]; g.Free == g.Shards {
		s.idle--
	}
	before := n.Sockets.Free
	n.Take(job, gpu)
	for socket := range cores {
		cores[socket] = before[socket] - n.Sockets.Free[socket]
	}
	return cores
}

// release gives back what one of a GPU's jobs holds.
func (s *scheduler) release(node, gpu, job int, cores place.Cores) {
	n := &s.nodes[node]
	g := &n.GPUs[gpu]
	g.Free, n.MilliCPUs = g.Free+g.Jobs[job].Shards, n.MilliCPUs+g.Jobs[job].MilliCPUs
	for socket, count := range cores {
		n.Sockets.Free[socket] += count
	}
	if g.Jobs = slices.Delete(g.Jobs, job, job+1); len(g.Jobs) > 0 {
		return
	}
	s.idle++
	if g.Mode != share.MIG {
		g.Mode = ""
	}
}

func (s *scheduler) ended(job *running, now float64) {
	s.count(job, -1)
	if s.learns {
		s.record(job, now)
	}
}
