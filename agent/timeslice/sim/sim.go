// Package sim runs a time-slice policy over a model of one GPU and of the interposer.
// It is deterministic, and the policy sees only what it would see on a node: samples, not the truth.
package sim

import (
	"cmp"
	"math/rand/v2"
	"slices"
	"strconv"
	"time"

	"cotenant/agent/timeslice"
)

// The GPU gives each context with work a slice in turn. Both figures are assumptions.
const (
	slice             = 2 * time.Millisecond
	defaultSwitchCost = 25 * time.Microsecond
)

// Step is one launch of a program, which repeats its steps for ever.
type Step struct {
	Host   time.Duration // work on the CPU before the launch
	Kernel time.Duration
	Sync   bool // after it
}

// Job is a program and its terms. A Limit of 0 is none.
type Job struct {
	Share, Limit float64
	Collective   bool
	Steps        []Step
	// Each thread of each process runs the steps by itself. 0 means 1.
	Processes, Threads int
}

// Result is what one job got.
type Result struct {
	Busy     time.Duration // true GPU time
	Metered  time.Duration // what the policy took that to be
	Held     time.Duration
	Progress time.Duration // host and kernel time of the steps that it launched
}

// GPU is a model of the hardware.
type GPU struct {
	SwitchCost time.Duration // lost each time that it turns to another context; 25 µs if 0
}

type world struct {
	GPU
	jobs   []*job
	policy timeslice.Policy
	random *rand.Rand
	now    time.Duration

	running            int // the job whose context is on the GPU
	process            int // and which of its processes that is
	switchEnd, turnEnd time.Duration
	lastStep, nextStep time.Duration
}

// Run simulates the jobs on a GPU with cheap switches.
func Run(policy timeslice.Policy, length time.Duration, jobs ...Job) []Result {
	return GPU{}.Run(policy, length, jobs...)
}

// Run simulates the jobs for a length of time. With a nil policy there is no scheduler, and a job
// with several processes still has only one at a time on the GPU.
func (g GPU) Run(policy timeslice.Policy, length time.Duration, jobs ...Job) []Result {
	g.SwitchCost = cmp.Or(g.SwitchCost, defaultSwitchCost)
	w := &world{GPU: g, policy: policy, random: rand.New(rand.NewPCG(1, 2))}
	for i, terms := range jobs {
		w.jobs = append(w.jobs, newJob(strconv.Itoa(i), terms))
	}
	for w.now < length {
		if w.now >= w.nextStep {
			w.schedule()
		}
		until := length
		for _, j := range w.jobs {
			began := j.launch(w.now)
			fellIdle := w.now >= j.sampleAt && j.sample(w.now, w.random)
			if began && j.verdict.First || fellIdle && j.verdict.Favoured {
				w.nextStep = min(w.nextStep, max(w.now+bellDelay, w.lastStep+time.Millisecond))
			}
			until = min(until, j.nextEvent(w.now))
		}
		w.execute(min(until, w.nextStep))
	}
	results := make([]Result, len(jobs))
	for i, j := range w.jobs {
		results[i] = j.Result
	}
	return results
}

func (w *world) schedule() {
	elapsed := w.now - w.lastStep
	tick := timeslice.TickFor(len(w.jobs))
	w.lastStep, w.nextStep = w.now, w.now.Truncate(tick)+tick
	if w.policy == nil {
		return
	}
	var seen []timeslice.Job
	for _, j := range w.jobs {
		j.seen.Contexts = j.seen.Pending
		seen = append(seen, j.seen)
	}
	for i, verdict := range w.policy.Step(elapsed, seen) {
		j := w.jobs[i]
		j.verdict = verdict
		j.Metered += j.seen.Pending - verdict.Behind
		j.Held += verdict.Held
		j.seen.Pending, j.seen.Launches, j.seen.Bursts, j.seen.RanDry = 0, 0, 0, false
	}
}

// execute runs the GPU up to its next event, and at most until the given time.
func (w *world) execute(until time.Duration) {
	w.passTurn()
	j := w.jobs[w.running]
	running := len(j.queue) > 0 && w.now >= w.switchEnd
	if running {
		until = min(until, w.now+j.queue[0].left, w.turnEnd)
	} else if w.now < w.switchEnd {
		until = min(until, w.switchEnd)
	}
	elapsed := until - w.now
	w.now = until
	for _, other := range w.jobs {
		if other.pending {
			other.seen.Pending += elapsed
		}
	}
	if running {
		j.run(elapsed, w.now)
	}
}

func (w *world) passTurn() {
	if !slices.ContainsFunc(w.jobs, func(j *job) bool { return len(j.queue) > 0 }) {
		w.turnEnd = w.now + slice
		return
	}
	holder := w.jobs[w.running]
	if len(holder.queue) > 0 && holder.process == w.process && w.now < w.turnEnd {
		return
	}
	w.turnEnd = w.now + slice
	for w.running = (w.running + 1) % len(w.jobs); len(w.jobs[w.running].queue) == 0; {
		w.running = (w.running + 1) % len(w.jobs)
	}
	if next := w.jobs[w.running]; next != holder || next.process != w.process {
		w.process = next.process
		w.switchEnd = w.now + w.SwitchCost
		w.turnEnd += w.SwitchCost
	}
}
