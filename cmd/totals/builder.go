package totals

import (
	"cmp"
	"hash/maphash"
	"maps"
	"slices"
	"time"

	"cotenant/agent/share"
	"cotenant/cmd/fleet"
)

// Builder takes jobs in any order. It keeps a few bytes of each.
type Builder struct {
	// These may be set before the first job is added.
	Prices       ByType // of a GPU-hour
	GPUMemory    ByType // in bytes, where no record says
	ShardsPerGPU int    // in which the shares that jobs could have had are counted

	since, until time.Time

	summary                                              Summary
	users, accounts, partitions, qos, modes, types, gpus groups
	seed                                                 maphash.Seed
	counted                                              map[uint64]struct{}
	sharing                                              sharing
	timeline                                             timeline
	waits                                                waits
	waste                                                waste
}

// NewBuilder counts only the time between since and until, either of which may be zero, and keeps
// this many of the most wasteful jobs.
func NewBuilder(since, until time.Time, wasters int) *Builder {
	return &Builder{
		since: since, until: until, waste: waste{keep: wasters}, summary: Summary{Total: &Totals{Name: "total"}},
		users: groups{}, accounts: groups{}, partitions: groups{}, qos: groups{}, modes: groups{}, types: groups{}, gpus: groups{},
		seed: maphash.MakeSeed(), counted: map[uint64]struct{}{},
	}
}

// period is the part of a run that lies in the window.
type period struct {
	start, end int64   // 0 if unknown
	hours      float64 // -1 if unknown
	part       float64 // of the run
}

func (b *Builder) periodOf(job fleet.Job) period {
	if job.Elapsed == nil {
		return period{hours: -1, part: 1}
	}
	p := period{hours: *job.Elapsed / hour, part: 1}
	if job.Start == nil {
		return p
	}
	p.start, p.end = job.Start.Unix(), job.Start.Unix()+int64(*job.Elapsed+0.5)
	length := p.end - p.start
	if !b.since.IsZero() {
		p.start = min(max(p.start, b.since.Unix()), p.end)
	}
	if !b.until.IsZero() {
		p.end = max(min(p.end, b.until.Unix()), p.start)
	}
	if length > 0 {
		p.part = float64(p.end-p.start) / float64(length)
	}
	p.hours *= p.part
	return p
}

// amounts are what a job adds on one GPU, or on all those of which there is no record.
type amounts struct {
	held, measured, used        float64
	peak                        float64 // the part of measured that is known only by its busiest moments
	sized, isMeasured, unjudged bool
	energy, freeable            *float64
	harm                        *Harm
	guests                      *Guests
	idle                        *Idle
}

func (t *Totals) take(a *amounts, price *float64) {
	if a.sized {
		add(&t.Held, a.held)
	}
	if a.isMeasured {
		t.Measured, t.peak = t.Measured+a.measured, t.peak+a.peak
		add(&t.Used, a.used)
	}
	if a.energy != nil {
		add(&t.Energy, *a.energy)
	}
	if a.freeable != nil {
		add(&t.Freeable, *a.freeable)
	}
	t.unjudged = t.unjudged || a.unjudged
	if a.harm != nil {
		made(&t.Harm).add(a.harm)
	}
	if a.guests != nil {
		made(&t.Guests).add(a.guests)
	}
	if a.idle != nil {
		made(&t.Idle).add(a.idle)
	}
	if price != nil && a.sized {
		made(&t.Cost).add(a, *price)
	}
}

func (t *Totals) count(kind requestKind, wait *float64, first bool) {
	t.Jobs += oneIf(first)
	if wait != nil {
		t.waits[kind].sum += *wait
		t.waits[kind].count++
	}
}

// owners are the groups that a job is in, whichever GPU it runs on. Its type of GPU is the last.
type owners [7]*Totals

func (o *owners) price() *float64 { return o[len(o)-1].price }

func (b *Builder) ownersOf(job *fleet.Job, gpuType fleet.Text) owners {
	mode := job.Mode()
	if mode == "" && job.GRES == "gpu" {
		mode = fleet.Text(share.Whole)
	} else if mode == "" && job.GRES == share.GuestGRES {
		mode = fleet.Text(share.Guest)
	}
	return owners{
		b.summary.Total, b.users.of(job.User), b.accounts.of(job.Account), b.partitions.of(job.Partition),
		b.qos.of(job.QOS), b.modes.of(mode), b.gpuType(gpuType),
	}
}

func (b *Builder) gpuType(name fleet.Text) *Totals {
	totals := b.types.of(name)
	if totals.Jobs == 0 {
		totals.price = b.Prices.For(name)
	}
	return totals
}

// Add takes in one run of a job.
func (b *Builder) Add(job fleet.Job) {
	// A job with several types of GPU is in the group of each, with the hours of that type.
	unrecorded, types := job.GPUsByType(), []fleet.Text{job.GPUType}
	if unrecorded != nil {
		types = slices.Sorted(maps.Keys(unrecorded))
	}
	groups, p := b.ownersOf(&job, types[0]), b.periodOf(job)
	kind, wait := kindOf(&job), job.Waited()
	identity := maphash.Comparable(b.seed, job.Identity())
	_, requeued := b.counted[identity]
	b.counted[identity] = struct{}{}
	for _, totals := range groups {
		totals.count(kind, wait, !requeued || totals.Jobs == 0)
		totals.UnsizedJobs += oneIf(p.hours < 0 || job.GPUs == nil && len(job.Runs) == 0)
	}
	for _, name := range types[1:] {
		totals := b.gpuType(name)
		totals.count(kind, wait, !requeued || totals.Jobs == 0)
	}
	b.summary.untimedRuns += oneIf(p.hours < 0)
	b.waits.add(kind, wait)
	if b.summary.Cluster == "" {
		b.summary.Cluster = job.Cluster
	} else if job.Cluster != b.summary.Cluster && job.Cluster != "" {
		b.summary.Cluster = "several"
	}
	b.summary.IncompleteJobs += oneIf(len(job.MissingNodes) > 0)
	b.summary.Policies.add(&job, p)

	// What belongs to the job as a whole goes to the first of its GPUs.
	evidence := b.evidenceOf(&job)
	harm, freeable := harmTo(&job, p), b.summary.Prospect.add(&job, evidence, p, cmp.Or(b.ShardsPerGPU, usualShards))
	var whole amounts
	charge := func(gpu *Totals, a amounts) {
		a.unjudged = freeable == nil && kind == oneGPU && job.HoldsOneGPU()
		a.harm, a.freeable, harm, freeable = harm, freeable, nil, nil
		gpu.count(kind, wait, true)
		gpu.take(&a, groups.price())
		for _, totals := range groups {
			totals.take(&a, groups.price())
		}
		whole.held, whole.measured, whole.used = whole.held+a.held, whole.measured+a.measured, whole.used+a.used
		whole.peak += a.peak
	}
	var recorded float64
	for i := range job.Runs {
		run := &job.Runs[i]
		for g, allocation := range run.Allocations {
			gpu, a := b.gpu(run.Node, allocation.GPUUUID), measure(run, allocation.Share, p)
			a.idle = idleOf(run, allocation.Share, p, g == 0)
			if name := fleet.Text(cmp.Or(allocation.GPUType, allocation.GPUName)); unrecorded[name] > 0 {
				groups[len(groups)-1] = b.gpuType(name)
				unrecorded[name] -= allocation.Share
			}
			charge(gpu, a)
			recorded += allocation.Share
			if kind == aShare {
				b.sharing.add(gpu, groups, run, p, wasRestarted(&job))
			}
		}
	}
	rest := value(job.GPUs) - recorded
	for i, name := range types {
		gpus := rest
		if i < len(types)-1 {
			gpus = min(unrecorded[name], rest)
		}
		if rest -= gpus; gpus > 1e-9 || len(job.Runs) == 0 {
			groups[len(groups)-1] = b.gpuType(name)
			a := measureBySite(&job, gpus, p)
			b.summary.PeakHours += a.peak
			charge(b.gpus.of(""), a)
			if kind == aShare {
				b.sharing.addUnplaced(b.gpus.of(""), groups)
			}
		}
	}
	b.timeline.add(p, whole)
	if whole.measured > 0 {
		b.summary.HoursByUse[int(min(whole.used/whole.measured*10, 9))] += whole.measured
	}
	b.waste.add(&job, evidence, whole)
}

// evidenceOf gives the runs by which a job is judged: cotenant's records, or else the site's own figures.
func (b *Builder) evidenceOf(job *fleet.Job) []share.Run {
	if len(job.Runs) == 0 {
		if run := job.StandIn(value(b.GPUMemory.For(job.GPUType))); run != nil {
			return []share.Run{*run}
		}
	}
	return job.Runs
}

func (b *Builder) gpu(node, uuid string) *Totals {
	gpu := b.gpus.of(fleet.Text(uuid))
	if gpu.UUID == "" && uuid != "" {
		gpu.UUID = string(gpu.Name)
		gpu.Name = fleet.Text(node + " " + uuid[:min(len(uuid), 12)])
	}
	return gpu
}

// measure gives a run's amounts on one of its GPUs. Its use is a mean over them, and its energy a sum.
func measure(run *share.Run, held float64, p period) amounts {
	a := amounts{held: held * max(p.hours, 0), sized: p.hours >= 0}
	if visit := run.Usage.Visit; visit != nil { // A guest holds nothing, so its work is no part of what is used of that.
		a.guests = guestsOf(visit, p)
	} else if used := run.Usage.GPUUsed; held > 0 && used != nil && p.hours > 0 {
		hours := min(used.Seconds/hour*p.part, p.hours)
		a.measured, a.used, a.isMeasured = held*hours, used.Mean*hours, true
	}
	if joules := run.Usage.EnergyJoules; joules != nil {
		a.energy = new(*joules / joulesInKWh * p.part / float64(len(run.Allocations)))
	}
	return a
}

// measureBySite gives a job's amounts on GPUs of which cotenant has no record.
func measureBySite(job *fleet.Job, gpus float64, p period) amounts {
	a := amounts{held: gpus * max(p.hours, 0), sized: job.GPUs != nil && p.hours >= 0}
	if job.SacctBusy != nil && a.sized {
		a.measured, a.used, a.isMeasured = a.held, a.held**job.SacctBusy, true
		a.peak = a.held * float64(oneIf(job.BusyIsPeak()))
	}
	return a
}

// Summary ends the pass.
func (b *Builder) Summary() Summary {
	s := b.summary
	s.Sharing = b.sharing.settle()
	s.Total.finish()
	s.ByUser, s.ByAccount, s.ByPartition = b.users.ranked(), b.accounts.ranked(), b.partitions.ranked()
	s.ByQOS, s.ByMode, s.ByGPUType, s.ByGPU = b.qos.ranked(), b.modes.ranked(), b.types.ranked(), b.gpus.ranked()
	s.Waits, s.Wasters = b.waits.summary(), b.waste.ranked()
	s.UnpricedTypes, s.UnusedPrices = b.Prices.mismatches(s.ByGPUType)
	if s.Timeline = b.timeline.intervals(); len(s.Timeline) > 0 {
		s.Since, s.Until = new(time.Unix(b.timeline.from, 0)), new(time.Unix(b.timeline.to, 0))
	}
	if start, end := orElse(b.since, s.Since), orElse(b.until, s.Until); !start.IsZero() && end.After(start) {
		s.Period = &Period{start, end}
	}
	return s
}

func orElse(asked time.Time, found *time.Time) time.Time {
	if asked.IsZero() && found != nil {
		return *found
	}
	return asked
}
