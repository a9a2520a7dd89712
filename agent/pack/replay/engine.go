// Package replay simulates jobs that arrive, wait in order, share GPUs and end. Nothing migrates.
// True speeds come from outside the policy, which sees only what the live co-scheduler would:
// requests, the nodes' state, and the records of runs that have ended.
package replay

import (
	"cmp"
	"errors"
	"math"
	"slices"

	"cotenant/agent/mig"
	"cotenant/agent/pack/place"
	"cotenant/agent/pack/profile"
	"cotenant/agent/pack/speed"
	"cotenant/agent/share"
)

// Job is one job of a trace, as it truly is.
type Job struct {
	Identity profile.Identity
	Submit   float64 // seconds from the trace's start
	Seconds  float64 // alone
	GPUs     int     // more than one are always whole
	// Use and Memory are the job's alone on a GPU. A job without both always gets whole GPUs.
	Use      *speed.Use
	Memory   uint64
	workload int             // its index in the measurements, if it is one of theirs
	onSlice  map[int]float64 // its measured speed by a MIG instance's compute slices
}

// Site is a cluster of like GPUs.
type Site struct {
	Nodes       int
	GPUsPerNode int
	Shards      int
	Memory      uint64       // the memory of one GPU
	PowerLimit  float64      // watts; 0 if unknown
	Modes       []share.Mode // the modes that our policy may choose from
}

// Trace is a workload, with the runs that the policy may learn from beforehand.
type Trace struct {
	Jobs    []Job // in order of submission
	History []Job // each ran once on a whole GPU
}

// truth gives the speeds of the jobs on one GPU under MPS. A site that has none uses only time slices.
type truth func(jobs []*running) []float64

// running is a job from its submission.
type running struct {
	*Job
	request     place.Job
	known       profile.Profile
	wanted      float64       // GPUs, before any scaling down
	instance    mig.Placement // its instance, if it is on a GPU in MIG mode
	start, left float64
	speed       float64
	reports     bool
}

// device is one GPU's jobs, in the order of its place.GPU's.
type device struct {
	jobs    []*running
	updated float64
}

// outcome is one policy's replay of one trace.
type outcome struct {
	completions, waits, slowdowns []float64
	joules, gpuSeconds            float64
	shared, refused, onMIG        int
}

type engine struct {
	site      Site
	speeds    truth
	scheduler *scheduler
	nodes     []place.Node
	devices   []device // node by node
	agenda    *agenda
	queues    map[string][]*running // by type of GPU, since Slurm's backfill lets one type pass another
	now       float64
	outcome
}

func play(site Site, speeds truth, trace Trace, policy policy) (outcome, error) {
	e := &engine{site: site, speeds: speeds, queues: map[string][]*running{}, nodes: newNodes(site, policy.migGPUs)}
	e.devices = make([]device, site.Nodes*site.GPUsPerNode)
	e.agenda = newAgenda(len(e.devices))
	e.scheduler = newScheduler(site, policy, e.nodes, trace.History)
	for next := 0; len(e.completions) < len(trace.Jobs); {
		switch soonest, due := e.agenda.next(); {
		case next < len(trace.Jobs) && trace.Jobs[next].Submit < due:
			e.now = trace.Jobs[next].Submit
			e.scheduler.takeCensuses(e.now)
			var together []*running
			for ; next < len(trace.Jobs) && trace.Jobs[next].Submit == e.now; next++ {
				together = append(together, e.scheduler.submit(&trace.Jobs[next]))
			}
			e.arrive(together)
		case math.IsInf(due, 1):
			return outcome{}, errors.New("a job asks for more GPUs than the cluster has: simulate a larger one")
		default:
			e.now = due
			e.scheduler.takeCensuses(e.now)
			e.finish(soonest)
		}
		for _, gpuType := range []string{plainType, migType} {
			queue := e.queues[gpuType]
			for len(queue) > 0 && e.start(queue[0], e.unsteered(queue[0])) {
				queue = queue[1:]
			}
			e.queues[gpuType] = queue
		}
	}
	for i := range e.devices {
		e.advance(i)
	}
	e.refused = e.scheduler.refused
	return e.outcome, nil
}

func (e *engine) gpu(index int) (node int, gpu *place.GPU) {
	node = index / e.site.GPUsPerNode
	return node, &e.nodes[node].GPUs[index%e.site.GPUsPerNode]
}

// arrive steers new jobs while they have room. As on a real cluster, those that must queue are left to Slurm.
func (e *engine) arrive(jobs []*running) {
	var pins map[*running]int
	if e.scheduler.steering && (len(e.queues[plainType]) == 0 || e.scheduler.migGPUs > 0) {
		pins = e.scheduler.together(jobs, e.updateTimeLeft)
	}
	for _, job := range jobs {
		queue := e.queues[job.request.Types]
		if pins == nil || len(queue) > 0 || !e.start(job, e.scheduler.steer(job, pins, e.updateTimeLeft)) {
			e.queues[job.request.Types] = append(queue, job)
		}
	}
}

func (e *engine) unsteered(job *running) []int {
	if e.scheduler.oracle {
		return e.placeByOracle(job)
	}
	return e.scheduler.place(job)
}

// start tells whether the job was given any GPUs.
func (e *engine) start(job *running, indexes []int) bool {
	job.start = e.now
	for _, i := range indexes {
		e.advance(i)
		node, gpu := e.gpu(i)
		if gpu.Mode == share.MIG {
			job.instance = instanceFor(job.request.Shards, e.devices[i].jobs)
		}
		e.nodes[node].Take(job.request, i%e.site.GPUsPerNode)
		// Each GPU of a job counts down on its own copy, and only the first reports.
		part := *job
		part.request = gpu.Jobs[len(gpu.Jobs)-1] // it has its mode and cap now
		if part.request.Cap == 0 && part.request.Mode == share.MPS {
			part.request.Cap = float64(job.request.Shards) / float64(e.site.Shards)
		}
		part.reports = i == indexes[0]
		e.devices[i].jobs = append(e.devices[i].jobs, &part)
		e.updateSpeeds(i)
	}
	return len(indexes) > 0
}

// updateTimeLeft tells the policy how long each job on a node has been running.
func (e *engine) updateTimeLeft(node int) {
	for i := node * e.site.GPUsPerNode; i < (node+1)*e.site.GPUsPerNode; i++ {
		_, gpu := e.gpu(i)
		for at, job := range e.devices[i].jobs {
			gpu.Jobs[at].Seconds = job.known.Remaining(e.now - job.start)
		}
	}
}

func bySecondsLeft(a, b *running) int { return cmp.Compare(a.left/a.speed, b.left/b.speed) }

func (e *engine) finish(index int) {
	e.advance(index)
	d := &e.devices[index]
	job := slices.MinFunc(d.jobs, bySecondsLeft)
	at := slices.Index(d.jobs, job)
	d.jobs = slices.Delete(d.jobs, at, at+1)
	_, gpu := e.gpu(index)
	gpu.Jobs = slices.Delete(gpu.Jobs, at, at+1)
	gpu.Free += job.request.Shards
	if len(gpu.Jobs) == 0 && gpu.Mode != share.MIG {
		gpu.Mode = ""
	}
	e.updateSpeeds(index)
	if !job.reports {
		return
	}
	e.scheduler.ended(job, e.now)
	e.completions = append(e.completions, e.now-job.Submit)
	e.waits = append(e.waits, job.start-job.Submit)
	e.slowdowns = append(e.slowdowns, (e.now-job.Submit)/job.Seconds)
	if job.request.Shards < e.site.Shards {
		e.shared++
	}
	if gpu.Mode == share.MIG {
		e.onMIG++
	}
}

// idlePower is assumed, as a part of the limit. MISO's lightest job draws 27%.
const idlePower = 0.22

// advance brings a GPU's jobs and its energy up to now. A job draws its power above idle in
// proportion to its speed.
func (e *engine) advance(index int) {
	d := &e.devices[index]
	elapsed, power := e.now-d.updated, idlePower
	for _, job := range d.jobs {
		job.left -= job.speed * elapsed
		if job.Use != nil && job.Use.Power != nil {
			power += job.speed * (*job.Use.Power - idlePower)
		}
	}
	if len(d.jobs) > 0 {
		e.gpuSeconds += elapsed
	}
	e.joules += min(power, 1) * e.site.PowerLimit * elapsed
	d.updated = e.now
}

func (e *engine) updateSpeeds(index int) {
	d, due := &e.devices[index], math.Inf(1)
	node, gpu := e.gpu(index)
	var speeds []float64
	switch gpu.Mode {
	case share.MIG:
		speeds, gpu.MIGFits = onSlices(d.jobs), migFits(d.jobs)
	case share.MPS:
		speeds = e.speeds(d.jobs)
	default:
		speeds = takingTurns(d.jobs, e.scheduler.switchCost)
	}
	for i, s := range speeds {
		d.jobs[i].speed = s
		due = min(due, e.now+max(d.jobs[i].left, 0)/s)
	}
	e.agenda.set(index, due)
	e.scheduler.cluster.Changed(node)
}
