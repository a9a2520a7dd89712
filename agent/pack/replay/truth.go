package replay

import (
	"math"
	"slices"

	"cotenant/agent/pack/measured"
)

// lookup gives true speeds under MPS from MISO's mixes. Most mixes were never run, so it fills the
// gaps with a table that knows workloads only by name, and shares nothing with the policy's model:
//
//	1/speed = alone + sensitivity x crowding x the sum of the neighbours' pressure
type lookup struct {
	alone, sensitivity, pressure []float64 // by workload
	crowding                     []float64 // by the number of jobs
	// fillers is the delay from each of the tiny jobs that padded every measured mix to seven.
	fillers []float64
}

func (l *lookup) step(mix []int, job, fillers int) float64 {
	return l.alone[mix[job]] + float64(fillers)*l.fillers[mix[job]] + l.delay(mix, job)
}

func (l *lookup) delay(mix []int, job int) float64 {
	var pressure float64
	for other, w := range mix {
		if other != job {
			pressure += l.pressure[w]
		}
	}
	return l.delayFrom(pressure, mix[job], len(mix))
}

func (l *lookup) delayFrom(pressure float64, workload, jobs int) float64 {
	return l.sensitivity[workload] * l.crowding[min(jobs, len(l.crowding)-1)] * pressure
}

// newLookup fits the table for one of measured.Caps.
func newLookup(workloads int, mixes []measured.Mix, c int) *lookup {
	const largestMix, rounds = 7, 30
	ones := func(n int) []float64 { return slices.Repeat([]float64{1}, n) }
	l := &lookup{ones(workloads), ones(workloads), ones(workloads), ones(largestMix + 1), make([]float64, workloads)}
	lone := make([]float64, workloads)
	for _, mix := range mixes {
		if w := mix.Workloads[0]; len(mix.Workloads) == 1 {
			lone[w]++
			// With no cap, whatever a lone job lost it lost to the fillers. Under a cap the two cannot be told apart.
			if measured.Caps[c] == 1 && mix.Fillers > 0 {
				l.fillers[w] += (max(1/mix.Speeds[c][0]-1, 0)/float64(mix.Fillers) - l.fillers[w]) / lone[w]
			} else if measured.Caps[c] < 1 {
				l.alone[w] += (1/mix.Speeds[c][0] - l.alone[w]) / lone[w]
			}
		}
	}
	for range rounds {
		l.rescale(mixes, c, l.sensitivity, func(mix []int, job int) []int { return mix[job : job+1] })
		l.rescale(mixes, c, l.pressure, func(mix []int, job int) []int { return slices.Concat(mix[:job], mix[job+1:]) })
		l.rescale(mixes, c, l.crowding, func(mix []int, _ int) []int { return []int{min(len(mix), largestMix)} })
	}
	return l
}

// rescale moves each factor by the ratio of measured to tabled delay in the runs that it bears on.
// Runs are weighted so that errors in speed count alike.
func (l *lookup) rescale(mixes []measured.Mix, c int, factors []float64, bearsOn func(mix []int, job int) []int) {
	seen, tabled := make([]float64, len(factors)), make([]float64, len(factors))
	for _, mix := range mixes {
		for job, speed := range mix.Speeds[c] {
			delay := l.delay(mix.Workloads, job)
			excess := max(1/speed-l.step(mix.Workloads, job, mix.Fillers)+delay, 0)
			for _, i := range bearsOn(mix.Workloads, job) {
				seen[i] += speed * speed * excess
				tabled[i] += speed * speed * delay
			}
		}
	}
	for i := range factors {
		if tabled[i] > 0 {
			factors[i] *= seen[i] / tabled[i]
		}
	}
}

// measuredSpeeds interpolates between the caps that were measured. Mixes of different caps never were,
// so there a job gets the worse of both: its own cap, and the delay of the loosest. A job that is less
// busy than its workload meets and causes that much less delay.
func measuredSpeeds(data *measured.MISO) truth {
	var tables [len(measured.Caps)]*lookup
	for c := range tables {
		tables[c] = newLookup(len(data.Workloads), data.Mixes, c)
	}
	atCap := func(limit float64, value func(*lookup) float64) float64 {
		below := 1
		if limit < measured.Caps[below] {
			below++
		}
		part := max((limit-measured.Caps[below])/(measured.Caps[below-1]-measured.Caps[below]), 0)
		return part*value(tables[below-1]) + (1-part)*value(tables[below])
	}
	return func(jobs []*running) []float64 {
		weights, speeds := make([]float64, len(jobs)), make([]float64, len(jobs))
		var active int
		var loosest float64
		for i, job := range jobs {
			if weights[i] = min(job.busy()/max(data.Workloads[job.workload].Use.Busy, 0.01), 1); weights[i] > 0 {
				active, loosest = active+1, max(loosest, job.request.Cap)
			}
		}
		for i, job := range jobs {
			capped := atCap(job.request.Cap, func(l *lookup) float64 { return l.alone[job.workload] })
			delay := atCap(loosest, func(l *lookup) float64 {
				var pressure float64
				for other, neighbour := range jobs {
					if other != i {
						pressure += weights[other] * l.pressure[neighbour.workload]
					}
				}
				return l.delayFrom(pressure, job.workload, active)
			})
			speeds[i] = 1 / (1 + weights[i]*(capped-1+delay))
		}
		return speeds
	}
}

// truthError is the table's mean absolute error in speed on mixes left out of it, with no cap.
func truthError(data *measured.MISO) float64 {
	const folds = 4
	var sum, count float64
	for fold := range folds {
		isHeld := func(mix measured.Mix) bool { return len(mix.Workloads) > 1 && mix.Fold(folds) == fold }
		l := newLookup(len(data.Workloads), slices.DeleteFunc(slices.Clone(data.Mixes), isHeld), 0)
		for _, mix := range data.Mixes {
			if !isHeld(mix) {
				continue
			}
			for job, speed := range mix.Speeds[0] {
				sum, count = sum+math.Abs(1/l.step(mix.Workloads, job, mix.Fillers)-speed), count+1
			}
		}
	}
	return sum / max(count, 1)
}
