// Package fill simulates how much of a cluster can be allocated, by the method of Weng et al.,
// "Beware of Fragmentation", USENIX ATC 2023: jobs arrive in random order until they have asked for
// 130% of the GPUs, never leave, and are dropped if they fit nowhere. A seed gives every policy the
// same jobs.
package fill

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"

	"cotenant/agent/pack/place"
	"cotenant/agent/pack/speed"
)

const (
	demandPercent = 130
	maxArrivals   = 200_000
)

// Policies are the names that Run knows.
var Policies = []string{"cotenant", "fgd", "bestfit", "firstfit"}

var assumptions = []string{
	"Jobs arrive in random order, are drawn again until they have asked for 130% of the GPUs, never leave, and are dropped if they fit nowhere.",
	"A GPU has 1,000 shards. The list gives requests and no use, so only fragmentation counts.",
	"cotenant picks the node for every job, knows only earlier jobs, and leaves the GPU to Slurm's first fit. fgd and bestfit pick the GPU too, and fgd knows the whole list.",
}

// Result is one simulated fill.
type Result struct {
	Basis     string  `json:"basis"`
	Policy    string  `json:"policy"`
	Seed      uint64  `json:"seed"`
	GPUs      int     `json:"gpus"`
	Submitted int     `json:"jobs_submitted"`
	Placed    int     `json:"jobs_placed"`
	Allocated float64 `json:"gpu_allocated_pct"`
	// Curve is the percentage allocated when demand reached 0%, 1% and so on.
	Curve       []float64 `json:"gpu_allocated_pct_by_demand"`
	Assumptions []string  `json:"assumptions"`
}

// A policy puts a job on a node, and tells whether there was room.
type policy func(job place.Job) bool

// Run fills a copy of the nodes.
func Run(nodes []place.Node, jobs []place.Job, name string, seed uint64) (Result, error) {
	result := Result{Basis: "simulated", Seed: seed, Assumptions: assumptions}
	result.Policy = strings.NewReplacer("-", "", "_", "").Replace(strings.ToLower(name))
	nodes = slices.Clone(nodes)
	for i := range nodes {
		nodes[i].GPUs = slices.Clone(nodes[i].GPUs)
		result.GPUs += len(nodes[i].GPUs)
	}
	random := rand.New(rand.NewPCG(seed, 0))
	capacity := result.GPUs * shardsPerGPU
	arrivals, err := drawArrivals(jobs, capacity*demandPercent/100, random)
	if err != nil {
		return Result{}, err
	}
	random.Shuffle(len(nodes), func(i, j int) { nodes[i], nodes[j] = nodes[j], nodes[i] })
	varied := isVaried(jobs)
	if varied {
		result.Assumptions = append(slices.Clip(assumptions), variedAssumption)
	}
	put, err := newPolicy(result.Policy, nodes, jobs, varied)
	if err != nil {
		return Result{}, err
	}
	var asked, allocated int
	for _, job := range arrivals {
		asked += shards(job)
		for len(result.Curve)*capacity < asked*100 && len(result.Curve) < demandPercent {
			result.Curve = append(result.Curve, result.Allocated)
		}
		if result.Submitted++; put(job) {
			result.Placed++
			allocated += shards(job)
			result.Allocated = 100 * float64(allocated) / float64(capacity)
		}
	}
	result.Curve = append(result.Curve, result.Allocated)
	return result, nil
}

func shards(job place.Job) int { return job.Shards + job.WholeGPUs*shardsPerGPU }

// drawArrivals takes the list in random order, then draws from it again, until the demand is reached.
func drawArrivals(jobs []place.Job, demand int, random *rand.Rand) ([]place.Job, error) {
	if !slices.ContainsFunc(jobs, func(job place.Job) bool { return shards(job) > 0 }) {
		return nil, errors.New("no job asks for a GPU, so demand can never reach 130%: check num_gpu and gpu_milli")
	}
	order := random.Perm(len(jobs))
	var arrivals []place.Job
	for i := 0; demand > 0; i++ {
		if i == maxArrivals {
			return nil, fmt.Errorf("130%% demand takes more than %d of these jobs: use fewer nodes", maxArrivals)
		}
		if i == len(order) {
			order = append(order, random.IntN(len(jobs)))
		}
		arrivals = append(arrivals, jobs[order[i]])
		demand -= shards(jobs[order[i]])
	}
	return arrivals, nil
}

func newPolicy(name string, nodes []place.Node, jobs []place.Job, varied bool) (policy, error) {
	ours, byScore := steer, highestScore
	if varied {
		ours, byScore, jobs = steerAmongSome, highestOfSome, sample(jobs)
	}
	switch name {
	case "cotenant":
		return ours(nodes), nil
	case "fgd":
		return byScore(nodes, fgd(jobs)), nil
	case "bestfit":
		return byScore(nodes, bestFit), nil
	case "firstfit":
		return byScore(nodes, firstFit), nil
	default:
		return nil, fmt.Errorf("%.40q is not a policy: use %s", name, strings.Join(Policies, ", "))
	}
}

// steer is the co-scheduler's policy. It knows only the jobs that have arrived, and takes a fresh
// look at their shapes each time that their number has doubled.
func steer(nodes []place.Node) policy {
	model, demand, seen := speed.Fitted(), place.Demand{}, 0
	var cluster *place.Cluster
	return func(job place.Job) bool {
		demand[job.Shape]++
		seen++
		if seen&(seen-1) == 0 {
			cluster = place.NewCluster(nodes, place.FirstFit, model, demand)
		}
		best := cluster.Rank(job, 1, nil)
		if len(best) > 0 {
			cluster.Take(job, best[0])
		}
		return len(best) > 0
	}
}
