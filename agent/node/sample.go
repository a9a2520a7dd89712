package node

import (
	"cmp"
	"context"
	"io/fs"
	"slices"
	"time"

	"cotenant/agent/growth"
	"cotenant/agent/jobdir"
	"cotenant/agent/meter"
	"cotenant/agent/monitor"
	"cotenant/agent/proc"
	"cotenant/agent/share"
)

// A GPU with no job is read this often, for its idle power.
const idleReadInterval = 10 * time.Second

// observer is what sampling remembers of a tenant.
type observer struct {
	sampled time.Time
	steps   jobdir.StepList
	host    monitor.HostMeter
	reading *meter.Reading // the latest, if any
	growth  growth.Tracker

	overSince     time.Time // when it went past its memory limit
	limitedCgroup fs.FileInfo
	warnedOfSize  bool

	ages          map[int]int // for how many samples each process has held GPU memory
	shortOfMeters bool        // the interposer counted fewer of them
}

// observation is one tenant's part of one round of sampling.
type observation struct {
	sample  share.Sample
	claim   monitor.Claim
	kernels *share.Kernels
	uses    []monitor.Use // by seat

	meterOnly bool
}

func (n *Node) sampleLoop(ctx context.Context) {
	read := map[*card]time.Time{}
	var stats proc.Reader
	defer stats.Close()
	for ok := true; ok; {
		now := time.Now()
		n.sample(ctx, now, &monitor.Census{Stats: &stats}, read)
		stats.EndRound()
		ok = pause(ctx, n.settings().SampleInterval-time.Since(now))
	}
	n.saveUsage(context.WithoutCancel(ctx), true)
}

// sample takes one round. read holds when each GPU was last read.
func (n *Node) sample(ctx context.Context, now time.Time, census *monitor.Census, read map[*card]time.Time) {
	observations := map[*tenant]*observation{}
	for _, t := range n.allTenants() {
		if o := n.observe(t, census, now); o != nil {
			observations[t] = o
		}
	}
	for _, c := range n.cards {
		n.mu.Lock()
		seats := n.seatsOn(c)
		settled := c.reading.Busy == nil || *c.reading.Busy == 0
		n.mu.Unlock()
		if len(seats) > 0 || !settled || now.Sub(read[c]) >= idleReadInterval {
			n.sampleCard(ctx, c, seats, observations, min(now.Sub(read[c]), 2*idleReadInterval).Seconds())
			read[c] = now
		}
	}

	samples := map[share.Key]share.Sample{}
	for t, o := range observations {
		samples[n.record(t, o)] = o.sample
		n.serveDying(ctx, t)
		n.watchCPU(t, o)
		n.watchMemory(ctx, t, o)
		n.watchEscapes(ctx, t, o)
		n.watchGrowth(ctx, t, o)
	}
	n.tendServers(ctx)
	n.storeSamples(ctx, samples)
}

// observe reads a tenant's meter, and its processes if there is a census.
func (n *Node) observe(t *tenant, census *monitor.Census, now time.Time) *observation {
	n.mu.Lock()
	page, live, start, mode := t.page, t.ready && t.refusal == "", t.run.Start, t.run.Allocations[0].Mode
	n.mu.Unlock()
	if !live {
		return nil
	}
	t.sampling.Lock()
	defer t.sampling.Unlock()
	o := &observation{uses: make([]monitor.Use, len(t.seats)), meterOnly: census == nil}
	o.sample.Time, o.sample.Seconds = now, now.Sub(t.observer.sampled).Seconds()
	if o.sample.Seconds <= 0 {
		return nil
	}
	t.observer.sampled = now
	o.claim.MPS = mode == share.MPS
	if census != nil {
		o.claim.Host = t.observer.host.Read(census, t.observer.steps.Read(t.dir), now)
		if o.claim.Known {
			o.sample.CPUCores, o.sample.RSS = new(o.claim.Cores), new(float64(o.claim.RSS))
		}
		if o.claim.UnknownLayout {
			n.note(t, share.NoteNotEnforced, "Slurm's cgroup layout on this node is unknown to cotenant, so processes that detach from the job are not watched.")
		}
	}
	if page == nil {
		return o
	}
	reading, err := page.Read()
	if err != nil || !reading.Attached {
		t.observer.reading = &meter.Reading{}
		return o
	}
	if earlier := t.observer.reading; earlier != nil {
		o.claim.Metered = new(min(max((reading.Busy-earlier.Busy).Seconds()/o.sample.Seconds, 0), 1))
	}
	t.observer.reading, o.claim.MeteredProcesses = &reading, reading.Processes
	o.kernels = &share.Kernels{
		Launches: reading.Launches, LaunchRate: float64(reading.Launches) / max(now.Sub(start).Seconds(), 1),
		BusySeconds: reading.Busy.Seconds(),
		Bursts:      reading.Bursts, Gaps: reading.Gaps,
		MemoryPeak: reading.MemoryPeak, Refusals: reading.Refusals, LargestRefused: reading.LargestRefused,
	}
	if mode == share.Timeslice {
		o.kernels.WaitedSeconds = new(reading.Waited.Seconds())
	}
	return o
}

// startObserving sets the point from which a tenant's first sample counts.
func (n *Node) startObserving(t *tenant) {
	n.mu.Lock()
	page := t.page
	n.mu.Unlock()
	t.sampling.Lock()
	defer t.sampling.Unlock()
	t.observer.sampled = time.Now()
	t.observer.host.Read(new(monitor.Census), t.dir.Steps(), t.observer.sampled)
	if page != nil {
		reading, _ := page.Read()
		t.observer.reading = &reading
	}
}

// sampleCard reads a GPU and divides what it reports among its jobs.
func (n *Node) sampleCard(ctx context.Context, c *card, seats []*seat, observations map[*tenant]*observation, seconds float64) {
	reading := n.read(ctx, c)
	used := make([]float64, len(seats))
	for i, s := range seats {
		o := observations[s.tenant]
		if o == nil {
			continue
		}
		n.mu.Lock()
		allocation, instance := *s.allocation(), s.instance
		n.mu.Unlock()
		claim := o.claim
		claim.Alone = allocation.GRES == "gpu" || instance != nil
		device := monitor.Device{Busy: reading.Busy, Memory: reading.Memory, ProcessBusy: reading.ProcessBusy, Source: "nvml"}
		if instance != nil && !c.beingRead.Load() {
			device = monitor.Device{Busy: instanceBusy(s), Memory: reading.InstanceMemory[instance.UUID], Source: "gpm"}
		}
		use := monitor.Attribute(device, claim)
		o.uses[s.index] = use
		if use.Busy != nil {
			used[i] = *use.Busy * reach(allocation)
		} else if len(use.Processes) > 0 {
			used[i] = allocation.Share // for want of a measurement
		}
	}

	n.mu.Lock()
	defer n.mu.Unlock()
	c.reading = reading
	for i, watts := range c.energy.Divide(reading.Joules, reading.Watts, seconds, used) {
		if o := observations[seats[i].tenant]; o != nil {
			// The GPU's interval is longer than the job's when the job is new.
			o.sample.Watts = share.Plus(o.sample.Watts, watts*seconds/o.sample.Seconds)
		}
	}
}

func instanceBusy(s *seat) *float64 {
	s.tenant.sampling.Lock()
	defer s.tenant.sampling.Unlock()
	if s.sampler != nil {
		if activity, err := s.sampler.Sample(); err == nil && activity != nil {
			return &activity.Busy
		}
	}
	return nil
}

// reach is the part of the GPU that a job's kernels can occupy while they run.
func reach(a share.Allocation) float64 {
	if a.Cap == share.Fixed {
		return a.ComputeLimit
	}
	return 1
}

// record completes an observation's sample, and adds it to the run.
func (n *Node) record(t *tenant, o *observation) share.Key {
	n.mu.Lock()
	defer n.mu.Unlock()
	// A total over several GPUs is unknown if any part is.
	busyKnown := !slices.ContainsFunc(o.uses, func(use monitor.Use) bool { return use.Busy == nil })
	memoryKnown := !slices.ContainsFunc(o.uses, func(use monitor.Use) bool { return use.Memory == nil })
	for i, use := range o.uses {
		if busyKnown {
			busy := *use.Busy / float64(len(o.uses))
			o.sample.GPUBusy, o.sample.GPUUsed = share.Plus(o.sample.GPUBusy, busy), share.Plus(o.sample.GPUUsed, busy*reach(t.run.Allocations[i]))
			t.run.Usage.BusySource = cmp.Or(use.Source, t.run.Usage.BusySource)
		}
		if memoryKnown {
			o.sample.GPUMemory = share.Plus(o.sample.GPUMemory, *use.Memory)
		}
		t.remember(use.Processes)
	}
	if !o.meterOnly {
		t.latest = &o.sample
	}
	t.run.Usage.Add(t.run.Start, o.sample)
	if o.kernels != nil {
		t.run.Usage.Kernels = o.kernels
		if limit := t.run.Allocations[0].MemoryLimit; o.kernels.Refusals > 0 && limit != nil {
			t.noteLocked(share.NoteOutOfMemory, "an allocation was refused at the job's GPU memory limit of "+share.FormatSize(*limit)+".")
		}
	}
	return t.run.Key
}

// sampleMeter takes in what the interposer has counted since the last sample, so that the end of a
// job, or all of a short one, is not lost.
func (n *Node) sampleMeter(t *tenant) {
	n.mu.Lock()
	metered := t.page != nil && len(t.seats) == 1
	n.mu.Unlock()
	if !metered {
		return
	}
	if o := n.observe(t, nil, time.Now()); o != nil && o.claim.Metered != nil {
		o.uses[0] = monitor.Use{Busy: o.claim.Metered, Source: "interposer"}
		n.record(t, o)
	}
}
