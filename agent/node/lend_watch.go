package node

import (
	"time"

	"k8s.io/utils/cpuset"

	"cotenant/agent/cpu"
	"cotenant/agent/cpu/lend"
	"cotenant/agent/share"
)

// Reading each thread's wait costs a little, so it is done seldom where it only serves a report.
const (
	lendingWindow = 400 * time.Millisecond
	adviceWindow  = 2500 * time.Millisecond
	settledWindow = 10 * time.Second // once the report has enough to go on
)

// cpuJob is what lending knows of a tenant. It is guarded by lending.mu.
type cpuJob struct {
	learner      *lend.Learner // nil if its cores are not real ones
	own          cpuset.CPUSet
	cores        []int
	distance     []int
	slurmThreads int
	share        bool           // it holds a share under our limits
	earlier      *share.CPUNeed // what an earlier agent had learnt

	queue   cpu.QueueMeter
	window  cpuWindow
	watched float64 // seconds

	cpuset   string // Slurm's, once a step has shown it
	barred   error  // why it neither lends nor borrows
	borrowed []int
	changed  time.Time // when their number last did
}

// cpuWindow adds up samples.
type cpuWindow struct {
	seconds, used float64
	busy          *share.Stat
	before        share.Kernels // the counts at its start
}

func (n *Node) newCPUJob(t *tenant) *cpuJob {
	run := n.snapshot(t)
	first := run.Allocations[0]
	own, _ := cpuset.Parse(first.CPUList) // we wrote it
	j := &cpuJob{
		own: own, cores: n.Topology.CoresIn(own), distance: n.Topology.Distances(t.seats[0].card.NearCPUs),
		earlier: run.Usage.CPUNeed,
		share:   first.GRES != "gpu" && first.Mode != share.Observed && first.Mode != share.Unenforced,
	}
	// A node that declares more CPUs than it has folds them onto each other.
	if len(j.cores) > 0 && first.CPUs <= own.Size() {
		j.learner = lend.NewLearner(len(j.cores), own.Size()/len(j.cores))
		j.slurmThreads = max(first.CPUs/len(j.cores), 1)
	}
	return j
}

// watchCPU is given each sample of each admitted job. No lock is held.
func (n *Node) watchCPU(t *tenant, o *observation) {
	l := &n.lending
	l.mu.Lock()
	defer l.mu.Unlock()
	if n.tenant(t.id) != t || o.sample.CPUCores == nil {
		return
	}
	if l.jobs == nil {
		l.jobs = map[*tenant]*cpuJob{}
	}
	if l.jobs[t] == nil {
		l.jobs[t] = n.newCPUJob(t)
	}
	j, lends, length := l.jobs[t], n.settings().CPU.Lend, adviceWindow
	if lends {
		length = lendingWindow
	} else if j.watched > youngRun.Seconds() {
		length = settledWindow
	}
	if j.learner == nil || !j.observe(o, length) {
		return
	}
	l.read = time.Now()
	need := j.learner.Need(j.slurmThreads)
	if need == nil || j.earlier != nil && j.earlier.Confidence > need.Confidence {
		return
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	t.run.Usage.CPUNeed = need
	if lends && j.share && need.Starved && j.barred != nil {
		t.noteLocked(share.NoteMode, "the job could not borrow idle cores: "+j.barred.Error()+".")
	}
}

// observe tells whether the sample has completed a reading.
func (j *cpuJob) observe(o *observation, length time.Duration) bool {
	w := &j.window
	j.watched += o.sample.Seconds
	w.seconds += o.sample.Seconds
	w.used += *o.sample.CPUCores * o.sample.Seconds
	if busy := o.sample.GPUBusy; busy != nil {
		w.busy = w.busy.Merge(&share.Stat{Mean: *busy, Seconds: o.sample.Seconds})
	}
	if w.seconds < length.Seconds() && j.queue.Started() {
		return false
	}
	after := w.before
	if o.kernels != nil {
		after = *o.kernels
	}
	queued, known := j.queue.Read(o.claim.PIDs)
	if known {
		reading := w.reading(after, queued)
		reading.Cores = len(j.cores) + len(j.borrowed)
		reading.Mixed = o.sample.Time.Sub(j.changed).Seconds() < 0.75*w.seconds
		j.learner.Observe(reading)
	}
	*w = cpuWindow{before: after}
	return known
}

func (w *cpuWindow) reading(after share.Kernels, queued time.Duration) lend.Reading {
	reading := lend.Reading{
		Seconds: w.seconds, Used: w.used / w.seconds, Runnable: (w.used + queued.Seconds()) / w.seconds,
		// A job that damages its meter page starts the counts again.
		LaunchRate: float64(after.Launches-min(w.before.Launches, after.Launches)) / w.seconds,
		GPUWaited:  max(after.KnownWait()-w.before.KnownWait(), 0) / w.seconds,
	}
	if w.busy != nil {
		reading.GPUBusy = &w.busy.Mean
	}
	return reading
}
