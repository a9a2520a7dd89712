package replay

import (
	"math"
	"runtime"
	"slices"

	"golang.org/x/sync/errgroup"
)

// atOnce is how many replays run side by side. It is few, since a login node is shared.
func atOnce() int { return min(runtime.GOMAXPROCS(0), 4) }

// Report compares the policies on the same traces. Every figure in it is simulated.
type Report struct {
	Basis       string   `json:"basis"`
	GPUs        int      `json:"gpus"`
	Jobs        int      `json:"jobs"` // the number of jobs in each trace
	Traces      int      `json:"traces"`
	Results     []Result `json:"policies"`
	Assumptions []string `json:"assumptions"`
	// Pools has the parts of a site whose jobs are replayed apart.
	Pools []PoolReport `json:"pools,omitempty"`
}

// Result is one policy's figures, as means over the traces.
type Result struct {
	Policy     string   `json:"policy"`
	Asks       string   `json:"users_ask_for"`
	IsSpread   bool     `json:"spread"` // Slurm has CR_LLN and LL_SHARED_GRES
	Completion float64  `json:"mean_completion_seconds"`
	Wait       float64  `json:"mean_wait_seconds"`
	Slowdown   float64  `json:"p95_slowdown"` // completion time over run time alone, of all jobs together
	GPUHours   float64  `json:"occupied_gpu_hours"`
	Energy     *float64 `json:"energy_kwh"` // what all GPUs use until the last job ends
	Shared     float64  `json:"jobs_on_shares"`
	OnMIG      float64  `json:"jobs_on_mig"`
	Refused    float64  `json:"runs_out_of_memory"`
	// ByTrace is each trace's mean completion time, and Slowdowns every percentile from 0 to 100.
	ByTrace   []float64 `json:"mean_completion_seconds_by_trace"`
	Slowdowns []float64 `json:"slowdown_percentiles"`

	// GPUsNeeded would complete a site's jobs as soon as they were. It is nil if unknown.
	GPUsNeeded *int       `json:"gpus_needed"`
	Shrunk     *Shrunk    `json:"shrunk,omitempty"` // under one_gpu: auto
	Guests     *GuestWork `json:"guests,omitempty"`
}

// Shrunk counts the jobs that asked for a whole GPU and were given a share, in all traces together.
type Shrunk struct {
	Jobs     int `json:"jobs"`
	RunTwice int `json:"run_twice"`
	TimedOut int `json:"timed_out"`
	Lost     int `json:"lost"` // their second run failed too
}

func (s *Shrunk) count(run *running, timedOut bool) {
	if run.restarts == 0 {
		s.Jobs++
	}
	switch {
	case timedOut:
		s.TimedOut++
	case run.refused > 0 && run.restarts == 0:
		s.RunTwice++
	case run.refused > 0:
		s.Lost++
	}
}

func (s *Shrunk) add(other Shrunk) {
	*s = Shrunk{s.Jobs + other.Jobs, s.RunTwice + other.RunTwice, s.TimedOut + other.TimedOut, s.Lost + other.Lost}
}

// Result gives the figures of a policy that the report has.
func (r Report) Result(policy string) Result {
	return r.Results[slices.IndexFunc(r.Results, func(result Result) bool { return result.Policy == policy })]
}

// Gain is the part by which one policy's mean completion time is below another's, with the half
// width of its 95% interval over the traces, which is unknown for a single trace.
func (r Report) Gain(policy, over string) (gain float64, margin *float64) {
	ours, theirs := r.Result(policy), r.Result(over)
	ratio := ours.Completion / theirs.Completion
	n := float64(len(ours.ByTrace))
	if n < 2 {
		return 1 - ratio, nil
	}
	var squares float64
	for i, completion := range ours.ByTrace {
		residual := completion - ratio*theirs.ByTrace[i]
		squares += residual * residual
	}
	freedom := n - 1
	studentsT := 1.96 + 2.4/freedom + 8.3/(freedom*freedom*freedom) // within 3% for any n
	return 1 - ratio, new(studentsT * math.Sqrt(squares/(n-1)/n) / theirs.Completion)
}

// playAll gives the outcomes by policy and trace.
func playAll(site Site, speeds truth, traces []Trace, policies []policy) ([][]outcome, error) {
	var group errgroup.Group
	group.SetLimit(atOnce())
	outcomes := make([][]outcome, len(policies))
	for p, policy := range policies {
		outcomes[p] = make([]outcome, len(traces))
		for t, trace := range traces {
			group.Go(func() (err error) {
				outcomes[p][t], err = play(site, speeds, trace, policy)
				return err
			})
		}
	}
	return outcomes, group.Wait()
}

func compare(site Site, speeds truth, traces []Trace, policies []policy) (Report, error) {
	outcomes, err := playAll(site, speeds, traces, policies)
	if err != nil {
		return Report{}, err
	}
	report := Report{Basis: "simulated", GPUs: site.GPUs(), Jobs: len(traces[0].Jobs), Traces: len(traces)}
	for p, policy := range policies {
		report.Results = append(report.Results, summarize(policy, outcomes[p]...))
	}
	return report, nil
}

func summarize(policy policy, outcomes ...outcome) Result {
	result, n := Result{Policy: policy.name, Asks: string(policy.asks), IsSpread: policy.spread}, float64(len(outcomes))
	var slowdowns []float64
	var joules float64
	var shrunk Shrunk
	var guests GuestWork
	for _, o := range outcomes {
		result.ByTrace = append(result.ByTrace, mean(o.completions))
		result.Wait += mean(o.waits) / n
		result.GPUHours += o.gpuSeconds / 3600 / n
		result.Shared += float64(o.shared) / n
		result.OnMIG += float64(o.onMIG) / n
		result.Refused += float64(o.refused) / n
		joules += o.joules / n
		slowdowns = append(slowdowns, o.slowdowns...)
		shrunk.add(o.shrunk)
		guests.add(o.guestWork, 1/n)
	}
	slices.Sort(slowdowns)
	for percent := range 101 {
		result.Slowdowns = append(result.Slowdowns, slowdowns[(len(slowdowns)-1)*percent/100])
	}
	result.Completion, result.Slowdown = mean(result.ByTrace), result.Slowdowns[95]
	if joules > 0 {
		result.Energy = new(joules / 3.6e6)
	}
	if policy.oneGPUAuto {
		result.Shrunk = &shrunk
	}
	if policy.lends != lendsNothing {
		result.Guests = &guests
	}
	return result
}

func mean(values []float64) float64 {
	var sum float64
	for _, value := range values {
		sum += value
	}
	return sum / float64(len(values))
}
