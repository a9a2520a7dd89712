// Package refinetest makes up a site's runs, for tests. Nothing in it was measured.
package refinetest

import (
	"fmt"
	"math/rand/v2"
	"time"

	"cotenant/agent/pack/speed"
	"cotenant/agent/share"
)

// Runs has four jobs of user 7 run twice alone on node n1, and then in so many pairs under MPS, which
// overlap for two thirds of each one's time. Their speeds are the model's, give or take 2%.
func Runs(truth speed.Model, start time.Time, pairs int) (runs []share.Run) {
	const jobs, seconds = 4, 300
	r := rand.New(rand.NewPCG(1, 0))
	use := func(job int) speed.Use { return speed.Use{Busy: 0.2 * float64(job+1)} }
	add := func(job, from int, part, speed float64) {
		held := share.Allocation{Node: "n1", GPUUUID: "GPU-1", GRES: "shard", Count: int(8 * part), CountPerGPU: 8, Share: part, Mode: share.MPS, ComputeLimit: 1}
		run := share.Run{Node: "n1", Allocations: []share.Allocation{held}}
		run.JobID, run.UID, run.User, run.Name, run.Nodes = uint32(len(runs)+1), 7, "ada", fmt.Sprint("job", job), []string{"n1"}
		run.DisplayID, run.Start = fmt.Sprint(run.JobID), start.Add(time.Duration(from)*time.Second)
		run.Submit, run.End = run.Start, new(run.Start.Add(seconds*time.Second))
		run.Usage = share.Usage{
			Seconds: seconds, GPUBusy: &share.Stat{Mean: 1 - speed*(1-use(job).Busy), Peak: 1, Seconds: seconds},
			Kernels: &share.Kernels{Launches: uint64(seconds * 100 * float64(job+1) * speed * (0.98 + 0.04*r.Float64()))},
		}
		runs = append(runs, run)
	}
	for i := range 2 * jobs {
		add(i%jobs, i*seconds, 1, 1)
	}
	for i := range pairs {
		a, b, from := r.IntN(jobs), r.IntN(jobs), (jobs+i)*2*seconds
		speeds := truth.Predict(speed.Mix{Uses: []speed.Use{use(a), use(b)}, Caps: []float64{1, 1}})
		add(a, from, 0.5, (1+2*speeds[0])/3)
		add(b, from+seconds/3, 0.5, (1+2*speeds[1])/3)
	}
	return runs
}

// Harsh is a site whose jobs delay each other more than the model that ships expects.
func Harsh() speed.Model {
	model := speed.Fitted()
	model.Contention, model.BaseWidth = 3, 0.3
	return model
}
