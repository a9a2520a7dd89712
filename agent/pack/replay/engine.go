// Package replay simulates jobs that arrive, wait in order, share GPUs and end. Nothing migrates.
// True speeds come from outside the policy, which sees only what the live co-scheduler would:
// requests, the nodes' state, and the records of runs that have ended.
package replay

import (
	"cmp"
	"errors"
	"math"
	"slices"

	"cotenant/agent/internal/guestrule"
	"cotenant/agent/pack/place"
	"cotenant/agent/pack/profile"
	"cotenant/agent/share"
)

// truth gives the speeds of the jobs on one GPU under MPS. A site that has none uses only time slices.
type truth func(jobs []*running) []float64

// device is one GPU's jobs, in the order of its place.GPU's.
type device struct {
	jobs    []*running
	updated float64
	// changing is the job whose change is due first, and changesAt the work at which it comes.
	// It is nil if the guest's is.
	changing  *running
	changesAt float64

	guest  *guest
	closed bool    // to another guest
	idle   float64 // the part of the last minutes that its jobs left unused; kept only for guests
}

// outcome is one policy's replay of one trace.
type outcome struct {
	completions, waits, slowdowns []float64
	joules, gpuSeconds            float64
	shared, refused, onMIG        int
	shrunk                        Shrunk
	guestWork                     GuestWork
	known                         []profile.Profile // by job, when it was last sized
}

// queue holds the jobs that wait for one type of GPU. Those that were requeued have kept their place, at its head.
type queue struct{ requeued, fresh []*running }

func (q *queue) isEmpty() bool { return len(q.requeued)+len(q.fresh) == 0 }

type engine struct {
	site      Site
	speeds    truth
	scheduler *scheduler
	nodes     []place.Node
	devices   []device // node by node
	agenda    *agenda
	// Each type of GPU has its queue, since Slurm's backfill lets one type pass another.
	plain, mig queue
	backlog    *backlog // nil if there are no guests
	now        float64
	scratch    []float64
	outcome
}

func play(site Site, speeds truth, trace Trace, policy policy) (outcome, error) {
	if widest(trace.Jobs) > site.GPUs() {
		return outcome{}, errors.New("a job asks for more GPUs than the cluster has: simulate a larger one")
	}
	site.Modes = policy.modes()
	e := &engine{site: site, speeds: speeds, nodes: newNodes(site, policy.migGPUs), devices: make([]device, site.GPUs()), agenda: newAgenda(site.GPUs())}
	e.scheduler = newScheduler(site, policy, e.nodes, trace)
	if policy.lends != lendsNothing {
		e.backlog = newBacklog(e, trace.backlog, policy.lends)
	}
	for next := 0; len(e.completions) < len(trace.Jobs); {
		arrival, guestDue, guest := math.Inf(1), math.Inf(1), 0
		if next < len(trace.Jobs) {
			arrival = trace.Jobs[next].Submit
		}
		if e.backlog != nil {
			guest, guestDue = e.backlog.timers.next()
		}
		switch soonest, due := e.agenda.next(); {
		case guestDue < min(arrival, due):
			e.now = guestDue
			e.backlog.try(guest)
		case arrival < due:
			e.now = arrival
			e.scheduler.takeCensuses(e.now)
			var together []*running
			for ; next < len(trace.Jobs) && trace.Jobs[next].Submit == e.now; next++ {
				together = append(together, e.scheduler.submit(&trace.Jobs[next]))
			}
			e.arrive(together)
		default:
			e.now = due
			e.change(soonest)
		}
	}
	for i := range e.devices {
		e.advance(i)
	}
	e.known = e.scheduler.known
	if e.backlog != nil {
		e.guestWork = e.backlog.work
		for i := range trace.Jobs {
			e.guestWork.OwnerHours += trace.Jobs[i].work() / 3600
		}
	}
	return e.outcome, nil
}

func widest(jobs []Job) (gpus int) {
	for i := range jobs {
		gpus = max(gpus, jobs[i].GPUs)
	}
	return gpus
}

func (e *engine) gpuAt(index int) *place.GPU {
	_, gpu := e.gpu(index)
	return gpu
}

func (e *engine) gpu(index int) (node int, gpu *place.GPU) {
	node = index / e.site.GPUsPerNode
	return node, &e.nodes[node].GPUs[index%e.site.GPUsPerNode]
}

func (e *engine) queueOf(job *running) *queue {
	if job.request.Types == migType {
		return &e.mig
	}
	return &e.plain
}

// arrive steers new jobs while they have room. As on a real cluster, those that must queue are left to Slurm.
func (e *engine) arrive(jobs []*running) {
	var pins map[*running]int
	if e.scheduler.steering && (e.plain.isEmpty() || e.scheduler.migGPUs > 0) {
		pins = e.scheduler.together(jobs, e.updateTimeLeft)
	}
	for _, job := range jobs {
		q := e.queueOf(job)
		if pins == nil || !q.isEmpty() || !e.start(job, e.scheduler.steer(job, pins, e.updateTimeLeft)) {
			q.fresh = append(q.fresh, job)
		}
	}
	e.serveQueues()
}

func (e *engine) serveQueues() {
	serve := func(jobs []*running) []*running {
		for len(jobs) > 0 && e.start(jobs[0], e.unsteered(jobs[0])) {
			jobs = jobs[1:]
		}
		return jobs
	}
	for _, q := range []*queue{&e.plain, &e.mig} {
		if q.requeued = serve(q.requeued); len(q.requeued) == 0 {
			q.fresh = serve(q.fresh)
		}
	}
}

func (e *engine) unsteered(job *running) []int {
	if e.scheduler.oracle {
		return e.placeByOracle(job)
	}
	e.scheduler.learnFromSiblings(job)
	return e.scheduler.place(job)
}

// start tells whether the job was given any GPUs.
func (e *engine) start(job *running, indexes []int) bool {
	if len(indexes) == 0 {
		return false
	}
	job.begin(e.now, e.scheduler.room(job))
	job.parts = new(len(indexes))
	for _, i := range indexes {
		e.advance(i)
		part := *job
		node, gpu := e.gpu(i)
		if gpu.Mode == share.MIG {
			part.instance = instanceFor(job.request.Shards, e.devices[i].jobs)
		}
		part.cores = e.scheduler.take(node, i%e.site.GPUsPerNode, job.request)
		part.request = gpu.Jobs[len(gpu.Jobs)-1] // it has its mode and cap now
		if part.request.Cap == 0 && part.request.Mode == share.MPS {
			part.request.Cap = float64(job.request.Shards) / float64(e.site.Shards)
		}
		e.devices[i].jobs = append(e.devices[i].jobs, &part)
		e.jobsChanged(i)
	}
	return true
}

// updateTimeLeft tells the policy how long each job on a node has been running.
func (e *engine) updateTimeLeft(node int) {
	for i := node * e.site.GPUsPerNode; i < (node+1)*e.site.GPUsPerNode; i++ {
		for at, job := range e.devices[i].jobs {
			e.gpuAt(i).Jobs[at].Seconds = job.known.Remaining(e.now - job.start)
		}
	}
}

// change makes the change that is due on a GPU.
func (e *engine) change(index int) {
	e.advance(index)
	d := &e.devices[index]
	job := d.changing
	if job == nil {
		e.backlog.change(d)
		e.updateSpeeds(index)
		return
	}
	if job.done = max(job.done, d.changesAt); job.done < job.stop {
		e.updateSpeeds(index)
		return
	}
	at := slices.Index(d.jobs, job)
	d.jobs = slices.Delete(d.jobs, at, at+1)
	e.scheduler.takeCensuses(e.now)
	e.scheduler.release(index/e.site.GPUsPerNode, index%e.site.GPUsPerNode, at, job.cores)
	e.jobsChanged(index)
	if *job.parts--; *job.parts == 0 {
		e.finish(job)
	}
	e.serveQueues()
}

func (e *engine) finish(job *running) {
	e.scheduler.ended(job, e.now)
	isShare := job.request.Shards < e.site.Shards
	if job.by.IsImposed() {
		e.shrunk.count(job, isShare && e.scheduler.timedOut(job, e.now))
	}
	if job.refused > 0 {
		e.refused++
		e.requeue(job)
		return
	}
	e.completions = append(e.completions, e.now-job.Submit)
	e.waits = append(e.waits, job.waited)
	e.slowdowns = append(e.slowdowns, (e.now-job.Submit)/job.Seconds)
	if isShare {
		e.shared++
	}
	if job.request.Mode == share.MIG {
		e.onMIG++
	}
}

func (e *engine) requeue(job *running) {
	e.scheduler.enlarge(job)
	job.queued = e.now
	q := e.queueOf(job)
	at, _ := slices.BinarySearchFunc(q.requeued, job, func(a, b *running) int { return cmp.Compare(a.id, b.id) })
	q.requeued = slices.Insert(q.requeued, at, job)
}

// idlePower is assumed, as a part of the limit. MISO's lightest job draws 27%.
const idlePower = 0.22

// advance brings a GPU's jobs and its energy up to now. A job draws its power above idle in
// proportion to its speed.
func (e *engine) advance(index int) {
	d := &e.devices[index]
	elapsed, power := e.now-d.updated, idlePower
	for _, job := range d.jobs {
		job.done += job.speed * elapsed
		if job.Use != nil && job.Use.Power != nil {
			power += job.speed * (*job.Use.Power - idlePower)
		}
	}
	if e.backlog != nil {
		e.backlog.pass(d, elapsed)
	}
	if len(d.jobs) > 0 {
		e.gpuSeconds += elapsed
	}
	e.joules += min(power, 1) * e.site.PowerLimit * elapsed
	d.updated = e.now
}

func (e *engine) jobsChanged(index int) {
	node, gpu := e.gpu(index)
	if gpu.Mode == share.MIG {
		gpu.MIGFits = migFits(e.devices[index].jobs)
	}
	e.scheduler.cluster.Changed(node)
	e.updateSpeeds(index)
}

func (e *engine) updateSpeeds(index int) {
	d, due := &e.devices[index], math.Inf(1)
	inCompany := len(d.jobs) > 1 || e.backlog != nil
	for i := 0; i < len(d.jobs) && inCompany; i++ {
		d.jobs[i].spells.reach(d.jobs[i].done)
	}
	if e.backlog != nil {
		e.backlog.review(d)
	}
	if d.guest != nil {
		due, d.changing = e.backlog.plan(d), nil
	}
	for i, speed := range e.trueSpeeds(index) {
		job := d.jobs[i]
		if d.guest != nil && job.busy() > 0 {
			speed *= 1 - guestrule.Budget
		}
		job.speed = speed
		next := job.nextChange(inCompany)
		if at := e.now + max(next-job.done, 0)/speed; at < due {
			due, d.changing, d.changesAt = at, job, next
		}
	}
	e.agenda.set(index, due)
}

// trueSpeeds is good until the next call.
func (e *engine) trueSpeeds(index int) []float64 {
	jobs := e.devices[index].jobs
	switch e.gpuAt(index).Mode {
	case share.MIG:
		return onSlices(jobs)
	case share.MPS:
		return e.speeds(jobs)
	}
	e.scratch = e.scratch[:0]
	for _, job := range jobs {
		e.scratch = append(e.scratch, job.busy())
	}
	takeTurns(e.scratch, cmp.Or(e.site.lostGaps, lostGaps))
	if e.scheduler.cotenant && len(jobs) > 1 {
		keepGuarantees(e.scratch, func(i int) (busy, part float64) {
			return jobs[i].busy(), float64(jobs[i].request.Shards) / float64(e.site.Shards)
		})
	}
	return e.scratch
}
