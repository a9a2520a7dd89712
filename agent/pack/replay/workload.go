package replay

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"strconv"

	"cotenant/agent/pack/measured"
	"cotenant/agent/pack/profile"
	"cotenant/agent/pack/speed"
	"cotenant/agent/share"
)

// What the site workload assumes of its jobs, each as a part of them.
const (
	recurring   = 0.7  // have run pastRuns times before
	adopting    = 0.3  // ask for their peak, rounded up to eighths
	growing     = 0.2  // hold half of their memory until a random point
	outliers    = 0.05 // of runs need twice the memory
	runsDiffer  = 0.1  // the most by which a run's busy share and memory differ from its job's
	congestion  = 1.5  // the mean completion time on whole GPUs, over the mean time alone
	workloadGPU = 80 * share.GiB
)

// Workload makes a site's jobs from published arrivals and distributions of use. It is partly synthetic.
type Workload struct {
	Arrivals     []measured.Arrival
	Busy, Memory measured.Distribution
	// Intermittent is the part of the jobs that alternate between active and idle spells.
	Intermittent float64
	// MISO gives the speeds under MPS. Without it, the rows with MPS cannot be replayed.
	MISO *measured.MISO
	// LostGaps, unless it is 0, replaces the part of a job's gaps that its neighbours cannot use.
	LostGaps float64

	FirstSeed uint64
	Seeds     int
}

// The further rows of a Workload. In all but the first, some users ask for shares and the rest for whole GPUs.
const (
	StockExact    = "stock shards, with exact requests"
	Stock         = "stock shards"
	StockMPS      = "stock shards, with an MPS daemon"
	NoPolicy      = "cotenant, with no policy"
	OneGPUAutoMPS = "cotenant, one_gpu: auto, with MPS"
	OneGPUExact   = "one_gpu: auto, were peaks foreknown"
	Preemptible   = "a backlog that is preempted"
	Guests        = "a backlog of guests"
)

var workloadPolicies = []policy{
	wholeGPUs,
	stock(StockExact, asksExactly),
	ours(CotenantExact, asksExactly),
	stock(Stock, asksAsGiven),
	stock(StockMPS, asksAsGiven).with(mpsAllowed),
	ours(NoPolicy, asksAsGiven),
	ours(OneGPUAuto, asksAsGiven).with(sizesAll),
	ours(OneGPUAutoMPS, asksAsGiven).with(sizesAll).with(mpsAllowed),
	ours(OneGPUExact, asksAsGiven).with(sizesAll).with(func(p *policy) { p.knowsPeak = true }),
	ours(Preemptible, asksAsGiven).with(func(p *policy) { p.lends = lendsFreeGPUs }),
	ours(Guests, asksAsGiven).with(func(p *policy) { p.lends = lendsToGuests }),
}

// Trial is a workload's traces, on a cluster of a fitting size.
type Trial struct {
	site   Site
	speeds truth
	traces []Trace
}

// Draw makes the traces, and takes the fewest nodes of four GPUs on which whole GPUs complete jobs in
// one and a half times their time alone.
func (w Workload) Draw() (*Trial, error) {
	if len(w.Arrivals) == 0 || len(w.Arrivals) > MaxJobs || w.Seeds < 1 {
		return nil, fmt.Errorf("a workload takes from 1 to %d jobs, and at least one seed", MaxJobs)
	}
	t := &Trial{site: Site{GPUsPerNode: 4, Shards: 8, Memory: workloadGPU, lostGaps: w.LostGaps}}
	if w.MISO != nil {
		t.speeds = measuredSpeeds(w.MISO)
	}
	for seed := range uint64(w.Seeds) {
		t.traces = append(t.traces, t.site.lookedUp(w.trace(rand.New(rand.NewPCG(w.FirstSeed+seed, 0)))))
	}
	jobs := t.traces[0].Jobs
	var alone, held, end float64
	for _, job := range jobs {
		alone, held, end = alone+job.Seconds/float64(len(jobs)), held+job.Seconds*float64(job.GPUs), max(end, job.Submit+job.Seconds)
	}
	t.site.Nodes = t.site.nodesFor(max(int(2*held/end), widest(jobs)))
	first, err := play(t.site, nil, t.traces[0], wholeGPUs) // Whole GPUs are the same in every trace.
	if err != nil {
		return nil, err
	}
	found, err := resize(t.site, nil, t.traces[:1], wholeGPUs, mean(first.completions), congestion*alone, len(jobs))
	t.site.Nodes = found.nodes
	return t, err
}

// lookedUp learns a trace's history once for all policies. No job may come twice in it.
func (s Site) lookedUp(trace Trace) Trace {
	learner := newScheduler(s, policy{cotenant: true}, nil, trace)
	for i := range trace.Jobs {
		trace.known = append(trace.known, learner.book.Lookup(trace.Jobs[i].Identity))
	}
	trace.History = nil
	return trace
}

func (w Workload) trace(random *rand.Rand) (trace Trace) {
	arrivals := slices.SortedStableFunc(slices.Values(w.Arrivals), func(a, b measured.Arrival) int { return cmp.Compare(a.Submit, b.Submit) })
	for number, arrival := range arrivals {
		kind := w.kind(arrival, random)
		kind.Identity, kind.Submit = profile.Identity{UID: number, Work: strconv.Itoa(number)}, arrival.Submit-arrivals[0].Submit
		job := kind.vary(random)
		if random.Float64() < adopting && job.GPUs == 1 {
			job.Share = math.Ceil(8*float64(job.Memory)/float64(workloadGPU)) / 8
		}
		trace.Jobs = append(trace.Jobs, job)
		if random.Float64() < recurring && job.GPUs == 1 {
			for range pastRuns {
				past := kind.vary(random)
				past.Seconds *= math.Exp(pastSpread * random.NormFloat64())
				trace.History = append(trace.History, past)
			}
		}
	}
	for range arrivals {
		guest := w.kind(arrivals[random.IntN(len(arrivals))], random)
		guest.GPUs, guest.Memory = 1, min(guest.Memory, workloadGPU-share.GiB)
		trace.backlog = append(trace.backlog, guest)
	}
	return trace
}

// kind is a job before its runs differ.
func (w Workload) kind(arrival measured.Arrival, random *rand.Rand) Job {
	const least = 0.01
	job := Job{
		Seconds: arrival.Seconds, GPUs: arrival.GPUs,
		Use:    &speed.Use{Busy: w.Busy.Above(least, random.Float64())},
		Memory: uint64(w.Memory.Above(least, random.Float64()) * float64(workloadGPU)),
	}
	if random.Float64() < growing {
		job.growsAt = random.Float64() * job.Seconds
	}
	if seed := random.Uint64(); random.Float64() < w.Intermittent {
		job.spellSeed = seed
	}
	if pick := random.Float64(); w.MISO != nil {
		job.workload = likeWorkload(w.MISO, job.Use.Busy, pick)
	}
	return job
}

// likeWorkload picks one of the few whose busy share is closest.
func likeWorkload(data *measured.MISO, busy, pick float64) int {
	const few = 4
	order := make([]int, len(data.Workloads))
	for i := range order {
		order[i] = i
	}
	slices.SortFunc(order, func(a, b int) int {
		return cmp.Compare(math.Abs(data.Workloads[a].Use.Busy-busy), math.Abs(data.Workloads[b].Use.Busy-busy))
	})
	return order[int(pick*float64(min(few, len(order))))]
}

// vary gives one run of a job.
func (j Job) vary(random *rand.Rand) Job {
	noise := func() float64 { return 1 + runsDiffer*(2*random.Float64()-1) }
	j.Use = &speed.Use{Busy: min(j.Use.Busy*noise(), 1)}
	memory := float64(j.Memory) * noise()
	if random.Float64() < outliers {
		memory *= 2
	}
	j.Memory = min(uint64(memory), workloadGPU)
	if j.spellSeed != 0 {
		j.spellSeed = random.Uint64()
	}
	return j
}

func (t *Trial) policy(name string) (policy, error) {
	at := slices.IndexFunc(workloadPolicies, func(p policy) bool { return p.name == name })
	switch {
	case at < 0:
		return policy{}, fmt.Errorf("a workload has no row %q", name)
	case workloadPolicies[at].mps && t.speeds == nil:
		return policy{}, errors.New("speeds under MPS need MISO's measurements")
	default:
		return workloadPolicies[at], nil
	}
}

// Compare replays each row with Slurm set to spread jobs and to pack them, and keeps the one that completes them sooner.
func (t *Trial) Compare(rows ...string) (Report, error) {
	var policies []policy
	for _, name := range rows {
		p, err := t.policy(name)
		if err != nil {
			return Report{}, err
		}
		policies = append(policies, p.with(spread), p.with(packed))
	}
	report, err := compare(t.site, t.speeds, t.traces, policies)
	var tuned []Result
	for pair := range slices.Chunk(report.Results, 2) {
		tuned = append(tuned, slices.MinFunc(pair, func(a, b Result) int { return cmp.Compare(a.Completion, b.Completion) }))
	}
	report.Results = tuned
	report.Assumptions = []string{slurmAssumption, turnsAssumption, restartAssumption}
	return report, err
}

// GPUsFor tells how many GPUs give a row of Compare some mean completion time. It interpolates between
// whole nodes, and is nil if twice the cluster would not do.
func (t *Trial) GPUsFor(row Result, completion float64) (*float64, error) {
	p, err := t.policy(row.Policy)
	if err != nil {
		return nil, err
	}
	p.spread = row.IsSpread
	found, err := resize(t.site, t.speeds, t.traces, p, row.Completion, completion, mostGrowth)
	if found.nodes == 0 {
		return nil, err
	}
	return new(found.between * float64(t.site.GPUsPerNode)), nil
}
