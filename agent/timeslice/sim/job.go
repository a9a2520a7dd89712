package sim

import (
	"cmp"
	"math/rand/v2"
	"time"

	"cotenant/agent/timeslice"
)

const (
	queueDepth = 1024 // the driver's own bound
	bellDelay  = 100 * time.Microsecond

	// As in agent/interposer.
	samplePeriod = time.Millisecond
	longLaunch   = 100 * time.Millisecond
	restingQueue = 5 * time.Millisecond
	processTurn  = 20 * time.Millisecond
)

// job is a program under the interposer. One of its processes at a time has kernels queued.
type job struct {
	Job
	Result
	threads []*thread
	next    int // the thread that is first in line

	queue      []kernel
	queued     time.Duration
	process    int
	turnBegan  time.Duration
	restUntil  time.Duration
	batchBegan time.Duration

	verdict   timeslice.Verdict
	seen      timeslice.Job
	sampleAt  time.Duration
	pending   bool // at the last sample
	launches  uint64
	inBurst   bool
	burstFrom time.Duration
}

type thread struct {
	process int
	step    int
	readyAt time.Duration // of its next launch
	syncing bool
}

type kernel struct {
	left   time.Duration
	waiter *thread // which syncs on it, if any
}

func newJob(id string, terms Job) *job {
	j := &job{Job: terms, seen: timeslice.Job{ID: id, Share: terms.Share, Limit: cmp.Or(terms.Limit, 1), Collective: terms.Collective}}
	for process := range max(terms.Processes, 1) {
		for range max(terms.Threads, 1) {
			j.threads = append(j.threads, &thread{process: process, readyAt: terms.Steps[0].Host})
		}
	}
	return j
}

func (t *thread) isReady(now time.Duration) bool { return !t.syncing && t.readyAt <= now }

// launch queues what may be queued now, and tells whether that began a burst.
func (j *job) launch(now time.Duration) bool {
	wasEmpty := len(j.queue) == 0
	if wasEmpty {
		j.batchBegan = now
	}
	for !j.verdict.Hold && now >= j.restUntil && !j.queueIsFull(now) {
		t := j.nextInLine(now)
		if t == nil {
			break
		}
		step := j.Steps[t.step]
		t.step = (t.step + 1) % len(j.Steps)
		t.syncing, t.readyAt = step.Sync, now+j.Steps[t.step].Host
		launched := kernel{left: step.Kernel}
		if step.Sync {
			launched.waiter = t
		}
		j.queue, j.queued = append(j.queue, launched), j.queued+step.Kernel
		j.launches++
		j.inBurst = true
		j.Progress += step.Host + step.Kernel
	}
	began := wasEmpty && len(j.queue) > 0
	if began && j.verdict.First {
		j.seen.Wanting = true
	}
	return began
}

func (j *job) queueIsFull(now time.Duration) bool {
	switch {
	case j.verdict.Quota == 0 || len(j.queue) == 0:
		return len(j.queue) >= queueDepth
	case j.verdict.Rest > 0: // one batch at a time
		return j.batchBegan != now || j.queued > restingQueue || len(j.queue) >= queueDepth
	case len(j.queue) == 1:
		return j.queued > longLaunch
	default:
		return j.queued > j.verdict.Quota/2 || len(j.queue) >= queueDepth
	}
}

// nextInLine goes round the threads. A process gives way when it runs dry, or when its turn is over.
func (j *job) nextInLine(now time.Duration) *thread {
	for offset := range j.threads {
		index := (j.next + offset) % len(j.threads)
		t := j.threads[index]
		switch {
		case !t.isReady(now):
			continue
		case t.process != j.process && len(j.queue) == 0:
			j.process, j.turnBegan = t.process, now
		case t.process != j.process && now-j.turnBegan >= processTurn:
			return nil
		case t.process != j.process:
			continue
		}
		j.next = index + 1
		return t
	}
	return nil
}

func (j *job) run(length, now time.Duration) {
	j.Busy += length
	j.queued -= length
	head := &j.queue[0]
	if head.left -= length; head.left > 0 {
		return
	}
	j.queue = j.queue[1:]
	if j.verdict.Rest > 0 {
		j.restUntil = max(j.restUntil, now) + j.verdict.Rest
	}
	if t := head.waiter; t != nil {
		t.syncing, t.readyAt = false, now+j.Steps[t.step].Host
		if len(j.queue) == 0 {
			j.endBurst()
		}
	}
}

func (j *job) endBurst() {
	if j.inBurst {
		j.inBurst, j.seen.RanDry = false, true
		j.seen.Bursts++
	}
}

func (j *job) nextEvent(now time.Duration) time.Duration {
	next := j.sampleAt
	if j.restUntil > now {
		next = min(next, j.restUntil)
	}
	for _, t := range j.threads {
		if t.readyAt > now {
			next = min(next, t.readyAt)
		}
	}
	return next
}

// sample tells whether the job has just fallen idle.
func (j *job) sample(now time.Duration, random *rand.Rand) bool {
	j.sampleAt = now + samplePeriod*3/4 + time.Duration(random.Int64N(int64(samplePeriod/2)))
	if len(j.queue) == 0 {
		j.endBurst()
	}
	wanted, wasPending, waiting := j.seen.Wanting, j.pending, false
	for _, t := range j.threads {
		waiting = waiting || t.isReady(now)
	}
	j.pending = len(j.queue) > 0
	j.seen.Wanting = j.pending || wasPending || j.launches > 0 || waiting
	j.seen.Launches += j.launches
	j.launches = 0
	if j.seen.Wanting {
		j.seen.Merged = now - j.burstFrom
	} else {
		j.burstFrom = now
	}
	return wanted && !j.seen.Wanting
}
