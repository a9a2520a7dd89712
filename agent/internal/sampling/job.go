package sampling

import (
	"slices"
	"sync"
	"time"

	"cotenant/agent/internal/roster"
	"cotenant/agent/internal/watch"
	"cotenant/agent/jobdir"
	"cotenant/agent/meter"
	"cotenant/agent/monitor"
	"cotenant/agent/share"
)

// stallAfter is how late a sample must be for the agent itself to have been held up.
const stallAfter = 3 * time.Second

// jobMeter is what sampling remembers of a job.
type jobMeter struct {
	job    *roster.Job
	gauge  *gauge // is nil unless the interposer keeps a memory limit for the job
	outage watch.Outage

	mu       sync.Mutex // comes after the job's lock, and is never held across a call to the driver
	sampled  time.Time
	satOut   bool // It was left out of the last round, after a stall.
	steps    jobdir.StepList
	host     monitor.HostMeter
	busy     time.Duration      // the interposer's count at the last sample
	bySource map[string]float64 // for how many seconds each source has measured the job's busy time
}

func newJobMeter(j *roster.Job) *jobMeter {
	m := &jobMeter{job: j, gauge: newGauge(j), sampled: time.Now(), bySource: map[string]float64{}}
	m.host.Read(new(monitor.Census), j.Dir.Steps(), m.sampled)
	if page := j.Page(); page != nil {
		reading, _ := page.Read() // A damaged page starts from nothing.
		m.busy = reading.Busy
		m.outage = watch.Outage{Seconds: page.Unattended().Seconds(), Busy: m.busy.Seconds()}
	}
	usage := j.Record().Usage
	if usage.Kernels != nil {
		m.outage.Busy -= usage.Kernels.BusySeconds
	}
	if usage.BusySource != "" && usage.GPUBusy != nil {
		m.bySource[usage.BusySource] = usage.GPUBusy.Seconds
	}
	return m
}

// observe reads the job's processes and its meter page. It returns nil if the job sits this round out.
func (m *jobMeter) observe(census *monitor.Census, now time.Time, interval time.Duration) *watch.Observation {
	m.mu.Lock()
	defer m.mu.Unlock()
	if now.Sub(m.sampled) > interval+stallAfter && m.mayHaveEnded() {
		return nil
	}
	o := m.advance(now)
	if o == nil {
		return nil
	}
	o.Claim.Host = m.host.Read(census, m.steps.Read(m.job.Dir), now)
	if o.Claim.Known {
		o.Sample.CPUCores = new(o.Claim.Cores)
		o.Sample.RSS = new(float64(o.Claim.RSS))
	}
	if o.Claim.UnknownLayout {
		m.job.Note(share.NoteNotEnforced, "Slurm's cgroup layout on this node is unknown to cotenant, "+
			"so processes that detach from the job are not watched.")
	}
	return o
}

// mayHaveEnded keeps the time for which the agent was held up out of the record of a job that ended
// meanwhile. Its epilog has removed its folder, or is still waiting and will be heard by the next round.
func (m *jobMeter) mayHaveEnded() bool {
	if !m.job.Dir.Exists() {
		return true
	}
	m.satOut = !m.satOut && !slices.ContainsFunc(m.job.Dir.Steps(), jobdir.Step.Alive)
	return m.satOut
}

func (m *jobMeter) catchUp(until time.Time) {
	if m.job.Page() == nil {
		return
	}
	m.mu.Lock()
	o := m.advance(until)
	m.mu.Unlock()
	if o != nil && o.Claim.Metered != nil {
		o.Uses[0] = monitor.Use{Busy: o.Claim.Metered, Source: "interposer"}
		m.record(o)
	}
}

// advance begins the observation of the time since the last one, with what the meter page says.
// It returns nil if no time has passed. The caller holds m.mu.
func (m *jobMeter) advance(now time.Time) *watch.Observation {
	j, seconds := m.job, now.Sub(m.sampled).Seconds()
	if seconds <= 0 {
		return nil
	}
	m.sampled = now
	mode := j.Mode()
	o := &watch.Observation{Job: j, Sample: share.Sample{Time: now, Seconds: seconds}, Uses: make([]monitor.Use, len(j.Cards))}
	o.Claim.MPS, o.Outage = mode == share.MPS, m.outage
	page := j.Page()
	if page == nil {
		return o
	}
	reading, err := page.Read()
	if err != nil || !reading.Attached {
		m.busy = 0
		return o
	}
	o.Claim.Metered = new(min(max((reading.Busy-m.busy).Seconds()/seconds, 0), 1))
	o.Claim.MeteredProcesses = reading.Processes
	o.Meter, o.MeteredMemory = &reading, reading.MemoryUsed
	o.Sample.GPUAllocated = new(float64(reading.MemoryUsed))
	o.Kernels = kernelsOf(&reading, now.Sub(j.Start))
	if mode == share.Timeslice || mode == share.Guest { // Only their schedulers can tell waiting from running.
		o.Kernels.WaitedSeconds = new(reading.Waited.Seconds())
	}
	m.busy = reading.Busy
	return o
}

func kernelsOf(reading *meter.Reading, age time.Duration) *share.Kernels {
	return &share.Kernels{
		Launches: reading.Launches, LaunchRate: float64(reading.Launches) / max(age.Seconds(), 1),
		BusySeconds: reading.Busy.Seconds(), Bursts: reading.Bursts, Gaps: reading.Gaps,
		MemoryPeak: reading.MemoryPeak, Refusals: reading.Refusals, LargestRefused: reading.LargestRefused, GaveUp: reading.GaveUp,
	}
}

// record completes an observation's sample, and adds it to the job's record.
func (m *jobMeter) record(o *watch.Observation) {
	m.mu.Lock()
	defer m.mu.Unlock()
	// A total over several cards is unknown if any part is.
	busyKnown := !slices.ContainsFunc(o.Uses, func(use monitor.Use) bool { return use.Busy == nil })
	memoryKnown := !slices.ContainsFunc(o.Uses, func(use monitor.Use) bool { return use.Memory == nil })
	var held share.Allocation
	var before *share.Kernels
	m.job.Update(func(run *share.Run) {
		for i, use := range o.Uses {
			if busyKnown {
				busy := *use.Busy / float64(len(o.Uses))
				o.Sample.GPUBusy = share.Plus(o.Sample.GPUBusy, busy)
				o.Sample.GPUUsed = share.Plus(o.Sample.GPUUsed, busy*reach(run.Allocations[i]))
				m.credit(&run.Usage, use.Source, o.Sample.Seconds/float64(len(o.Uses)))
			}
			if memoryKnown {
				o.Sample.GPUMemory = share.Plus(o.Sample.GPUMemory, *use.Memory)
			}
		}
		run.Usage.Add(run.Start, o.Sample)
		held, before = run.Allocations[0], run.Usage.Kernels
		if o.Kernels != nil {
			run.Usage.Kernels = o.Kernels
		}
	})
	m.job.CountHarm(func(harm *share.Harm) { harm.Count(held, o.Sample, before, o.Kernels) })
	if limit := held.MemoryLimit; o.Kernels != nil && o.Kernels.Refusals > 0 && limit != nil {
		m.job.Note(share.NoteOutOfMemory, "an allocation was refused at the job's GPU memory limit of %s.", share.FormatSize(*limit))
	}
}

// credit labels a run with the source that has measured most of it.
func (m *jobMeter) credit(usage *share.Usage, source string, seconds float64) {
	if source == "" {
		return
	}
	m.bySource[source] += seconds
	if m.bySource[source] > m.bySource[usage.BusySource] {
		usage.BusySource = source
	}
}
