package replay

import (
	"cmp"
	"math"
	"slices"
)

// placeByOracle is no policy of ours but a yardstick for steering. It knows true speeds and the work
// that each job has left, and takes the GPU where the job adds the least to the sum
// of completion times. It does not know the jobs to come.
func (e *engine) placeByOracle(job *running) []int {
	var best []int
	least := math.Inf(1)
	for i := range e.devices {
		node, gpu := e.gpu(i)
		picked, _ := e.scheduler.rule.Pick(&e.nodes[node], job.request.Shape)
		if gpu.Free < job.request.Shards || !e.scheduler.anyGPU && picked != i%e.site.GPUsPerNode {
			continue
		}
		e.advance(i)
		jobs := e.devices[i].jobs
		job.stop = job.Seconds
		if added := e.timeToEnd(append(slices.Clip(jobs), job)) - e.timeToEnd(jobs); added < least {
			best, least = []int{i}, added
		}
	}
	return best
}

// timeToEnd sums the times that the jobs would take from now, with no others arriving.
func (e *engine) timeToEnd(jobs []*running) (sum float64) {
	copies := make([]*running, len(jobs))
	for i, job := range jobs {
		copies[i] = new(*job)
	}
	for len(copies) > 0 {
		for i, s := range e.speeds(copies) {
			copies[i].speed = s
		}
		first := slices.MinFunc(copies, func(a, b *running) int { return cmp.Compare(a.secondsLeft(), b.secondsLeft()) })
		elapsed := first.secondsLeft()
		sum += elapsed * float64(len(copies))
		for _, job := range copies {
			job.done += elapsed * job.speed
		}
		copies = slices.DeleteFunc(copies, func(job *running) bool { return job == first })
	}
	return sum
}
