package main

import (
	"cmp"
	"maps"
	"math"
	"slices"
	"strings"

	"cotenant/agent/pack/replay"
	"cotenant/agent/slurm"
	"cotenant/cmd/fleet"
)

// place is where a job ran. Its type of GPU is empty if the record does not say, or names several.
type place struct{ partition, gpuType, nodeList string }

func placeOf(record fleet.Job) place {
	gpuType := strings.ToLower(string(record.GPUType))
	if record.GPUsByType() != nil {
		gpuType = ""
	}
	return place{string(record.Partition), gpuType, string(record.NodeList)}
}

func (p place) clone() place {
	return place{strings.Clone(p.partition), strings.Clone(p.gpuType), strings.Clone(p.nodeList)}
}

// placedJob is a job whose pool is not known until all have been read.
type placedJob struct {
	replay.Job
	place          place
	start, end     int64
	waited         *float64
	gpus           float64 // 0 for a share of unknown size
	shards         int     // of such a share
	memory         uint64  // of one GPU; 0 if unknown
	recordedPerGPU int     // the shards that its GPU had; 0 if unknown
}

// typeVotes counts the jobs of each type of GPU.
type typeVotes map[string]int

func (v typeVotes) commonest() string {
	if len(v) == 0 {
		return ""
	}
	return slices.MaxFunc(slices.Sorted(maps.Keys(v)), func(a, b string) int { return v[a] - v[b] })
}

func vote(votes map[string]typeVotes, key, gpuType string, jobs int) {
	if votes[key] == nil {
		votes[key] = typeVotes{}
	}
	votes[key][gpuType] += jobs
}

// typesOf gives a place with no type that of other jobs on its nodes, or else in its partition.
func typesOf(jobsAt map[place]int) map[place]string {
	byNode, byPartition := map[string]typeVotes{}, map[string]typeVotes{}
	for at, jobs := range jobsAt {
		if at.gpuType != "" {
			vote(byPartition, at.partition, at.gpuType, jobs)
			for _, node := range at.nodes() {
				vote(byNode, node, at.gpuType, jobs)
			}
		}
	}
	types := map[place]string{}
	for at := range jobsAt {
		if types[at] = at.gpuType; at.gpuType == "" {
			near := typeVotes{}
			for _, node := range at.nodes() {
				maps.Copy(near, byNode[node])
			}
			types[at] = cmp.Or(near.commonest(), byPartition[at.partition].commonest())
		}
	}
	return types
}

func (p place) nodes() []string {
	nodes, _ := slurm.ExpandHosts(p.nodeList) // A job with no nodes joins no partitions.
	return nodes
}

// poolNames puts partitions that ran jobs on the same GPUs into one pool, as in gpu+short/a100.
func poolNames(jobsAt map[place]int) map[place]string {
	type ofType struct{ gpuType, name string }
	types, firstOnNode, joined := typesOf(jobsAt), map[ofType]string{}, map[ofType][]string{}
	membersOf := func(gpuType, partition string) []string {
		if members := joined[ofType{gpuType, partition}]; members != nil {
			return members
		}
		return []string{partition}
	}
	for at, gpuType := range types {
		for _, node := range at.nodes() {
			first, seen := firstOnNode[ofType{gpuType, node}]
			if members := membersOf(gpuType, at.partition); !seen {
				firstOnNode[ofType{gpuType, node}] = at.partition
			} else if !slices.Contains(members, first) {
				members = slices.Sorted(slices.Values(slices.Concat(members, membersOf(gpuType, first))))
				for _, member := range members {
					joined[ofType{gpuType, member}] = members
				}
			}
		}
	}
	names := map[place]string{}
	for at, gpuType := range types {
		names[at] = cmp.Or(strings.Trim(strings.Join(membersOf(gpuType, at.partition), "+")+"/"+gpuType, "/"), "all")
	}
	return names
}

// groupIntoPools counts each GPU in one pool. A share of unknown size has shards like the others of its pool, or else usualShards to a GPU.
func groupIntoPools(jobs []placedJob, usualShards int) map[string]*sitePool {
	jobsAt := map[place]int{}
	for i := range jobs {
		jobsAt[jobs[i].place]++
	}
	names, pools, perGPU := poolNames(jobsAt), map[string]*sitePool{}, map[string]int{}
	for i := range jobs {
		name := names[jobs[i].place]
		perGPU[name] = cmp.Or(perGPU[name], jobs[i].recordedPerGPU)
	}
	for _, job := range jobs {
		name := names[job.place]
		if pools[name] == nil {
			pools[name] = &sitePool{held: map[int64]float64{}}
		}
		pool := pools[name]
		gpus := cmp.Or(job.gpus, float64(job.shards)/float64(cmp.Or(perGPU[name], usualShards)), 1)
		if job.GPUs = int(math.Ceil(gpus)); gpus < 1 {
			job.Share = gpus
		}
		pool.held[job.start] += gpus
		pool.held[job.end] -= gpus
		if job.waited != nil {
			pool.waited, pool.waits = pool.waited+*job.waited, pool.waits+1
		}
		pool.memory, pool.jobs = cmp.Or(pool.memory, job.memory), append(pool.jobs, job.Job)
	}
	return pools
}
