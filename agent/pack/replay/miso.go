package replay

import (
	"fmt"
	"math"
	"math/rand/v2"
	"slices"

	"cotenant/agent/pack/measured"
	"cotenant/agent/pack/profile"
	"cotenant/agent/share"
)

// Experiment is a replay of MISO's workloads.
type Experiment struct {
	Nodes, GPUsPerNode int
	FirstSeed          uint64
	Seeds              int
	// Interval is the mean time between arrivals. If 0, it is set so that whole GPUs give the paper's figure.
	Interval float64
}

// misoPolicies has time slices first, and then MPS.
var misoPolicies = []policy{
	wholeGPUs,
	stock(FirstFit, asksExactly).with(packed),
	stock(Spread, asksExactly),
	ours(CotenantExact, asksExactly),
	ours(Cotenant, asksAuto),
	ours(NoHistory, asksAuto).with(func(p *policy) { p.cold = true }),
	ours(FirstRun, asksAuto).with(func(p *policy) { p.cold, p.firstRun = true, 0.25 }),
	stock(SpreadMPS, asksExactly).with(mpsAllowed),
	ours(CotenantMPS, asksAuto).with(mpsAllowed),
	ours(OneInMIG, asksAuto).with(func(p *policy) { p.mps, p.migGPUs = true, 1 }),
	stock(Oracle, asksExactly).with(func(p *policy) { p.mps, p.oracle = true, true }),
	stock("the same, and it picks the GPU too", asksExactly).with(func(p *policy) { p.mps, p.oracle, p.anyGPU = true, true, true }),
}

// MISO replays the paper's run times, each with a workload drawn at random, under every policy.
func MISO(data *measured.MISO, x Experiment) (Report, error) {
	site := Site{
		Nodes: x.Nodes, GPUsPerNode: x.GPUsPerNode, Shards: 8, Memory: 40 * share.GiB,
		PowerLimit: measured.PowerLimit,
	}
	speeds := measuredSpeeds(data)
	if x.Interval == 0 {
		low, high := 0.01, 10*mean(data.RunTimes)
		for range 24 {
			x.Interval = math.Sqrt(low * high)
			whole, err := compare(site, speeds, x.traces(data), []policy{wholeGPUs})
			if err != nil {
				return Report{}, err
			}
			if whole.Results[0].Completion > data.WholeGPUs {
				low = x.Interval
			} else {
				high = x.Interval
			}
		}
	}
	policies := slices.DeleteFunc(slices.Clone(misoPolicies), func(p policy) bool { return p.migGPUs >= x.Nodes*x.GPUsPerNode })
	report, err := compare(site, speeds, x.traces(data), policies)
	report.Assumptions = []string{
		fmt.Sprintf("%d nodes of %d A100 40GB, 8 shards each. Poisson arrivals every %.1f s on average; jobs start in order and never migrate.",
			x.Nodes, x.GPUsPerNode, x.Interval),
		"Run times and workloads are MISO's (Li et al., SoCC 2022). Their pairing, the arrivals and the users are synthetic.",
		turnsAssumption,
		fmt.Sprintf("Speeds under MPS come from a table of MISO's measured MPS mixes, with its filler jobs taken out. Its mean error on mixes left out is %.3f.",
			truthError(data)),
		restartAssumption,
		fmt.Sprintf("Jobs recur: cotenant has seen each run %d times on a whole GPU, with the same memory peak and run times that vary by %.0f%% (lognormal).", pastRuns, 100*pastSpread),
		"cotenant is not told memory bandwidth use. Its speed model was fitted to the same workloads.",
		"No GPU is in MIG mode unless the row says so. Speeds there are MISO's, measured one job at a time, and the agent's policy places the instances.",
		slurmAssumption,
		fmt.Sprintf("Energy is estimated: %.0f W idle, and each job's measured power above that in proportion to its speed.", idlePower*measured.PowerLimit),
	}
	return report, err
}

// Jobs recur: each has run before, for a time that differs from this one by a lognormal factor.
const (
	pastRuns   = 3
	pastSpread = 0.25
)

func (x Experiment) traces(data *measured.MISO) []Trace {
	traces := make([]Trace, x.Seeds)
	for i := range traces {
		random := rand.New(rand.NewPCG(x.FirstSeed+uint64(i), 0))
		var now float64
		for number, pick := range random.Perm(len(data.RunTimes)) {
			w := random.IntN(len(data.Workloads))
			workload := &data.Workloads[w]
			job := Job{
				Identity: profile.Identity{UID: w, Name: workload.Name, Work: fmt.Sprint(number)}, Submit: now, Seconds: data.RunTimes[pick],
				GPUs: 1, Use: &workload.Use, Memory: workload.Memory, workload: w, onSlice: workload.MIG,
			}
			traces[i].Jobs = append(traces[i].Jobs, job)
			for range pastRuns {
				job.Seconds = data.RunTimes[pick] * math.Exp(pastSpread*random.NormFloat64())
				traces[i].History = append(traces[i].History, job)
			}
			now += random.ExpFloat64() * x.Interval
		}
	}
	return traces
}
