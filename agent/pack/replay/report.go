package replay

import (
	"math"
	"slices"
)

// Report compares the policies on the same traces. Every figure in it is simulated.
type Report struct {
	Basis       string   `json:"basis"`
	GPUs        int      `json:"gpus"`
	Jobs        int      `json:"jobs"` // the number of jobs in each trace
	Traces      int      `json:"traces"`
	Results     []Result `json:"policies"`
	Assumptions []string `json:"assumptions"`
}

// Result is one policy's figures, as means over the traces.
type Result struct {
	Policy     string   `json:"policy"`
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

func compare(site Site, speeds truth, traces []Trace, policies []policy) (Report, error) {
	report := Report{Basis: "simulated", GPUs: site.Nodes * site.GPUsPerNode, Jobs: len(traces[0].Jobs), Traces: len(traces)}
	for _, policy := range policies {
		result, n := Result{Policy: policy.name}, float64(len(traces))
		var slowdowns []float64
		var joules float64
		for _, trace := range traces {
			o, err := play(site, speeds, trace, policy)
			if err != nil {
				return Report{}, err
			}
			result.ByTrace = append(result.ByTrace, mean(o.completions))
			result.Wait += mean(o.waits) / n
			result.GPUHours += o.gpuSeconds / 3600 / n
			result.Shared += float64(o.shared) / n
			result.OnMIG += float64(o.onMIG) / n
			result.Refused += float64(o.refused) / n
			joules += o.joules / n
			slowdowns = append(slowdowns, o.slowdowns...)
		}
		slices.Sort(slowdowns)
		for percent := range 101 {
			result.Slowdowns = append(result.Slowdowns, slowdowns[(len(slowdowns)-1)*percent/100])
		}
		result.Completion, result.Slowdown = mean(result.ByTrace), result.Slowdowns[95]
		if site.PowerLimit > 0 {
			result.Energy = new(joules / 3.6e6)
		}
		report.Results = append(report.Results, result)
	}
	return report, nil
}

func mean(values []float64) float64 {
	var sum float64
	for _, value := range values {
		sum += value
	}
	return sum / float64(len(values))
}
