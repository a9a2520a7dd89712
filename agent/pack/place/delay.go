package place

import (
	"cmp"
	"slices"

	"cotenant/agent/pack/mode"
	"cotenant/agent/pack/speed"
	"cotenant/agent/share"
)

const (
	// A neighbour of unknown length is taken to outlast the job by this factor.
	outlast = 4
	// linger lengthens the time that a neighbour has left, since its place is often taken when it ends.
	linger = 1.5
	// phases is how many departures from a GPU are followed. Later speeds are taken to stay.
	phases = 3
)

// speedMatters tells whether a started job's speed is worth protecting. One that was never measured and is held
// to its share gets what it asked for anywhere. It still weighs on its neighbours in full.
func (j *Job) speedMatters() bool { return j.Measured || j.Mode != share.MPS || j.Cap > 0 }

// roughDelay only orders nodes for the shortlist.
func roughDelay(g *GPU, k kind) float64 {
	if g.Mode == share.MIG || len(g.Jobs) == 0 {
		return 0
	}
	speedMatters := k.speedMatters
	if !speedMatters {
		job, _ := g.start(Job{Shape: k.Shape, Mode: k.asked, NoInterposer: k.noInterposer})
		speedMatters = job.speedMatters()
	}
	var work float64
	for i := range g.Jobs {
		if other := &g.Jobs[i]; speedMatters || other.speedMatters() {
			work += other.Load.Work + k.work
		}
	}
	return work / (1 + work)
}

// hunger is how much more of a need for CPUs would go unmet on a node, for the job or its
// neighbours, as a part of the job's CPUs. It is negative if they could borrow the job's.
func hunger(node *Node, job *Job) float64 {
	if job.CPUNeed == 0 {
		return 0
	}
	return float64(max(node.Shortfall+job.Shortfall(), 0)-max(node.Shortfall, 0)) / float64(max(job.CPUNeed, job.MilliCPUs/1000))
}

// resident is a job on its way to its end.
type resident struct {
	left         float64 // the work that it has left, in run times of the new job
	speedMatters bool
}

// delay gives a started job's first speed on a GPU, and how much later it and its neighbours would end in
// all than if it had a GPU of its own, in units of its run time.
func (c *Cluster) delay(g *GPU, job *Job) (own, delay float64) {
	running := job.Mode
	if running == share.MIG {
		part := float64(job.Shards) / float64(g.Shards)
		own = c.model.MIG(job.Load, mode.MIGCompute(part), part)
		return own, 1/own - 1
	}
	speeds := speed.Timeslice
	if running == share.MPS {
		speeds = c.model.MPS
	}
	n := len(g.Jobs)
	tenants, residents := make([]speed.Tenant, n+1), make([]resident, n+1)
	tenants[n], residents[n] = job.tenant(g), resident{1, job.speedMatters()}
	for i := range g.Jobs {
		other := &g.Jobs[i]
		tenants[i], residents[i] = other.tenant(g), resident{outlast, other.speedMatters()}
		if other.Seconds > 0 && job.Seconds > 0 {
			residents[i].left = linger * other.Seconds / job.Seconds
		}
	}
	first := speeds(tenants)
	without := lateness(speeds, nil, slices.Clone(tenants[:n]), slices.Clone(residents[:n]))
	return first[n], lateness(speeds, first, tenants, residents) - without
}

func (j *Job) tenant(g *GPU) speed.Tenant {
	t := speed.Tenant{Load: j.Load, Cap: cmp.Or(j.Cap, 1), Share: float64(max(j.Shards, 1)) / float64(g.Shards)}
	if j.Cap == 0 && j.Mode == share.MPS {
		t.Cap = t.Share
	}
	return t
}

// lateness sums how much longer the jobs take than alone. Their first speeds may be given.
// It uses up its arguments.
func lateness(speedsOf func([]speed.Tenant) []float64, speeds []float64, tenants []speed.Tenant, residents []resident) (late float64) {
	for phase := 0; slices.ContainsFunc(residents, func(r resident) bool { return r.speedMatters }); phase++ {
		if phase > 0 || speeds == nil {
			speeds = speedsOf(tenants)
		}
		first := 0
		for i, r := range residents {
			if r.left/speeds[i] < residents[first].left/speeds[first] {
				first = i
			}
		}
		elapsed := residents[first].left / speeds[first]
		for i, r := range residents {
			if phase == phases {
				elapsed = r.left / speeds[i]
			}
			if r.speedMatters {
				late += elapsed * (1 - speeds[i])
			}
			residents[i].left -= elapsed * speeds[i]
		}
		if phase == phases {
			break
		}
		tenants, residents = slices.Delete(tenants, first, first+1), slices.Delete(residents, first, first+1)
	}
	return late
}
