package fill

import (
	"math"
	"slices"

	"cotenant/agent/pack/place"
)

// A scorer rates a node on which a shape fits, and picks the GPU. The published policies are
// Kubernetes plugins, so their scores are whole numbers up to 100, and the first node wins a tie.
type scorer func(node *place.Node, shape place.Shape) (score, gpu int)

func highestScore(nodes []place.Node, rate scorer) policy {
	type rating struct {
		version, score, gpu int
		fits                bool
	}
	versions := slices.Repeat([]int{1}, len(nodes))
	remembered := map[place.Shape][]rating{}
	return func(job place.Job) bool {
		if remembered[job.Shape] == nil {
			if len(remembered)*len(nodes) > place.MaxRemembered {
				clear(remembered)
			}
			remembered[job.Shape] = make([]rating, len(nodes))
		}
		ratings, best := remembered[job.Shape], -1
		for i := range nodes {
			r := &ratings[i]
			if r.version != versions[i] {
				r.version = versions[i]
				_, r.fits = place.FirstFit.Pick(&nodes[i], job.Shape)
				if r.fits {
					r.score, r.gpu = rate(&nodes[i], job.Shape)
				}
			}
			if r.fits && job.Memory <= nodes[i].Memory && (best < 0 || r.score > ratings[best].score) {
				best = i
			}
		}
		if best >= 0 {
			nodes[best].Take(job, ratings[best].gpu)
			versions[best]++
		}
		return best >= 0
	}
}

func firstFit(node *place.Node, shape place.Shape) (score, gpu int) {
	gpu, _ = place.FirstFit.Pick(node, shape)
	return 0, gpu
}

// bestFit leaves the least free, weighing CPUs and GPUs alike against the paper's largest node.
func bestFit(node *place.Node, shape place.Shape) (score, gpu int) {
	const largestCPUs, largestShards = 128_000, 8 * shardsPerGPU
	gpu = place.NoGPU
	left := -shards(place.Job{Shape: shape})
	for i, g := range node.GPUs {
		left += g.Free
		if holds(g, shape) && (gpu == place.NoGPU || g.Free < node.GPUs[gpu].Free) {
			gpu = i
		}
	}
	return int(100 - 50*float64(node.MilliCPUs-shape.MilliCPUs)/largestCPUs - 50*float64(left)/largestShards), gpu
}

func holds(g place.GPU, shape place.Shape) bool {
	return shape.Shards > 0 && g.Free >= shape.Shards && shape.Accepts(g.Type)
}

// fgd is fragmentation gradient descent. As in the paper, it picks the GPU too, and is told in
// advance the shapes that make up 95% of the list.
func fgd(jobs []place.Job) scorer {
	var typical []place.Weighted
	var covered float64
	for _, shape := range demandOf(jobs).Commonest() {
		if covered < 0.95 {
			typical, covered = append(typical, shape), covered+shape.Weight
		}
	}
	var after place.Node
	return func(node *place.Node, shape place.Shape) (score, gpu int) {
		before := fragments(node, typical)
		rate := func(gpu int) int {
			after.MilliCPUs, after.GPUs = node.MilliCPUs, append(after.GPUs[:0], node.GPUs...)
			after.Subtract(shape, gpu)
			return int(100 / (1 + math.Exp((fragments(&after, typical)-before)/covered/shardsPerGPU)))
		}
		if shape.Shards == 0 {
			return rate(place.NoGPU), place.NoGPU
		}
		score = -1
		for i, g := range node.GPUs {
			if !holds(g, shape) || slices.ContainsFunc(node.GPUs[:i], func(other place.GPU) bool { return other.Free == g.Free }) {
				continue
			}
			if s := rate(i); s > score {
				score, gpu = s, i
			}
		}
		return score, gpu
	}
}

// fragments is the paper's measure: the free shards that a typical job could not use.
func fragments(node *place.Node, typical []place.Weighted) float64 {
	var expected float64
	for _, t := range typical {
		need := t.Shards
		if t.WholeGPUs > 0 {
			need = shardsPerGPU
		}
		var free, small, fitting int
		for i := range node.GPUs {
			g := &node.GPUs[i]
			free += g.Free
			if g.Free < need {
				small += g.Free
			} else {
				fitting++
			}
		}
		if need == 0 || fitting < max(t.WholeGPUs, 1) || t.MilliCPUs > node.MilliCPUs || !t.Accepts(node.GPUs[0].Type) {
			small = free
		}
		expected += t.Weight * float64(small)
	}
	return expected
}
