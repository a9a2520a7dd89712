package totals

import (
	"hash/maphash"
	"time"

	"cotenant/agent/share"
	"cotenant/cmd/fleet"
)

// Builder takes jobs in any order. It keeps a few bytes of each.
type Builder struct {
	since, until time.Time
	keep         int

	summary                                         Summary
	users, accounts, partitions, modes, types, gpus groups
	seed                                            maphash.Seed
	counted                                         map[uint64]struct{}
	sharing                                         sharing
	timeline                                        timeline
}

// NewBuilder counts only the time between since and until, either of which may be zero, and keeps
// this many of the most wasteful jobs.
func NewBuilder(since, until time.Time, wasters int) *Builder {
	return &Builder{
		since: since, until: until, keep: wasters, summary: Summary{Total: &Totals{Name: "total"}, Wasters: []Waster{}},
		users: groups{}, accounts: groups{}, partitions: groups{}, modes: groups{}, types: groups{}, gpus: groups{},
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
	held, measured, used float64
	sized, isMeasured    bool
	energy               *float64
}

func (t *Totals) take(a amounts) {
	if a.sized {
		add(&t.Held, a.held)
	}
	if a.isMeasured {
		t.Measured += a.measured
		add(&t.Used, a.used)
	}
	if a.energy != nil {
		add(&t.Energy, *a.energy)
	}
}

func (t *Totals) count(wait *float64, first bool) {
	if first {
		t.Jobs++
	}
	if wait != nil {
		t.waitSum, t.waits = t.waitSum+*wait, t.waits+1
	}
}

// owners are the groups that a job is in, whichever GPU it runs on.
type owners [6]*Totals

// Add takes in one run of a job.
func (b *Builder) Add(job fleet.Job) {
	mode := job.Mode()
	if mode == "" && job.GRES == "gpu" {
		mode = fleet.Text(share.Whole)
	}
	groups := owners{b.summary.Total, b.users.of(job.User), b.accounts.of(job.Account), b.partitions.of(job.Partition),
		b.modes.of(mode), b.types.of(job.GPUType)}
	identity := maphash.Comparable(b.seed, job.Identity())
	_, requeued := b.counted[identity]
	b.counted[identity] = struct{}{}
	p, wait := b.periodOf(job), job.Waited()
	for _, totals := range groups {
		totals.count(wait, !requeued || totals.Jobs == 0)
		if p.hours < 0 || job.GPUs == nil && len(job.Runs) == 0 {
			totals.UnsizedJobs++
		}
	}
	if b.summary.Cluster == "" {
		b.summary.Cluster = job.Cluster
	} else if job.Cluster != b.summary.Cluster && job.Cluster != "" {
		b.summary.Cluster = "several"
	}
	if len(job.MissingNodes) > 0 {
		b.summary.IncompleteJobs++
	}

	var whole amounts
	var recorded float64
	charge := func(gpu *Totals, a amounts) {
		gpu.count(wait, true)
		gpu.take(a)
		for _, totals := range groups {
			totals.take(a)
		}
		whole.held, whole.measured, whole.used = whole.held+a.held, whole.measured+a.measured, whole.used+a.used
	}
	for i := range job.Runs {
		run := &job.Runs[i]
		for _, allocation := range run.Allocations {
			gpu := b.gpu(run.Node, allocation.GPUUUID)
			charge(gpu, measure(run, allocation.Share, p))
			recorded += allocation.Share
			if allocation.GRES != "gpu" {
				b.sharing.add(gpu, groups, run, p)
			}
		}
	}
	if rest := value(job.GPUs) - recorded; rest > 1e-9 || len(job.Runs) == 0 {
		a := amounts{held: rest * max(p.hours, 0), sized: job.GPUs != nil && p.hours >= 0}
		if job.SacctBusy != nil && a.sized {
			a.measured, a.used, a.isMeasured = a.held, a.held**job.SacctBusy, true
		}
		charge(b.gpus.of(""), a)
		if job.GRES != "gpu" {
			b.sharing.addUnplaced(b.gpus.of(""), groups)
		}
	}
	b.timeline.add(p, whole)
	b.rank(job, whole)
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
	if used := run.Usage.GPUUsed; used != nil && p.hours > 0 {
		hours := min(used.Seconds/hour*p.part, p.hours)
		a.measured, a.used, a.isMeasured = held*hours, used.Mean*hours, true
	}
	if joules := run.Usage.EnergyJoules; joules != nil {
		a.energy = new(*joules / joulesInKWh * p.part / float64(len(run.Allocations)))
	}
	return a
}

// Summary ends the pass.
func (b *Builder) Summary() Summary {
	s := b.summary
	s.Sharing = b.sharing.settle()
	s.Total.finish()
	s.ByUser, s.ByAccount, s.ByPartition = b.users.ranked(), b.accounts.ranked(), b.partitions.ranked()
	s.ByMode, s.ByGPUType, s.ByGPU = b.modes.ranked(), b.types.ranked(), b.gpus.ranked()
	if s.Timeline = b.timeline.intervals(); len(s.Timeline) > 0 {
		s.Since, s.Until = new(time.Unix(b.timeline.from, 0)), new(time.Unix(b.timeline.to, 0))
	}
	return s
}
