package replay

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
)

// A month of a site whose GPUs are nearly all held, at two sizes.
func BenchmarkWhatIf(b *testing.B) {
	const month, jobsPerNode = 30 * 24 * 3600, 160
	for _, count := range []int{MaxJobs / 10, MaxJobs} {
		site, random := oneGPU, rand.New(rand.NewPCG(1, 0))
		site.Nodes, site.GPUsPerNode = count/jobsPerNode, 2
		jobs := make([]Job, count)
		for i := range jobs {
			kind := random.IntN(5)
			jobs[i] = job(fmt.Sprint(kind), float64(i)*month/float64(count), float64(kind+1)*(5000+9000*random.Float64()), 0.2*float64(kind+1), 20)
			jobs[i].Identity.UID, jobs[i].GPUs = random.IntN(site.Nodes), 1+random.IntN(20)/19
		}
		b.Run(fmt.Sprintf("%d jobs on %d nodes", count, site.Nodes), func(b *testing.B) {
			for b.Loop() {
				if _, err := WhatIf(site, slices.Clone(jobs)); err != nil {
					b.Fatal(err)
				}
			}
		})
	}
}
