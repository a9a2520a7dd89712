package fill

import (
	"fmt"

	"cotenant/agent/pack/place"
	"cotenant/agent/pack/speed"
)

// A policy's rating of a node is remembered for the next job of the same shape. That saves nothing where
// few jobs are alike, so there each job is rated on only some of the nodes.
const (
	maxAlike   = 1000 // different requests in a list that is rated on all nodes
	candidates = 100  // nodes
	sampled    = 48   // requests that stand for the demand
)

var variedAssumption = fmt.Sprintf("The list has more than %d different requests. So each job goes to the best of the first %d nodes with room for it, "+
	"and a sample of %d requests stands for the demand.", maxAlike, candidates, sampled)

func isVaried(jobs []place.Job) bool {
	type request struct {
		place.Shape
		memory uint64
	}
	seen := map[request]bool{}
	for i := 0; i < len(jobs) && len(seen) <= maxAlike; i++ {
		seen[request{jobs[i].Shape, jobs[i].Memory}] = true
	}
	return len(seen) > maxAlike
}

// sample takes jobs at even steps.
func sample(jobs []place.Job) []place.Job {
	some := make([]place.Job, min(sampled, len(jobs)))
	for i := range some {
		some[i] = jobs[i*len(jobs)/len(some)]
	}
	return some
}

func demandOf(jobs []place.Job) place.Demand {
	demand := place.Demand{}
	for _, job := range jobs {
		demand[job.Shape]++
	}
	return demand
}

// highestOfSome is highestScore for a varied list.
func highestOfSome(nodes []place.Node, rate scorer) policy {
	rooms := newRoomTree(nodes)
	return func(job place.Job) bool {
		best, bestScore, bestGPU := -1, 0, 0
		for _, i := range rooms.first(job, candidates) {
			if score, gpu := rate(&nodes[i], job.Shape); best < 0 || score > bestScore {
				best, bestScore, bestGPU = i, score, gpu
			}
		}
		if best >= 0 {
			nodes[best].Take(job, bestGPU)
			rooms.changed(best)
		}
		return best >= 0
	}
}

// steerAmongSome is steer for a varied list.
func steerAmongSome(nodes []place.Node) policy {
	model, rooms := speed.Fitted(), newRoomTree(nodes)
	var seen []place.Job
	var cluster *place.Cluster
	return func(job place.Job) bool {
		if seen = append(seen, job); len(seen)&(len(seen)-1) == 0 {
			cluster = place.NewCluster(nodes, place.FirstFit, model, demandOf(sample(seen)))
		}
		best := cluster.RankAmong(job, 1, rooms.first(job, candidates))
		if len(best) > 0 {
			cluster.Take(job, best[0])
			rooms.changed(best[0].Node)
		}
		return len(best) > 0
	}
}
