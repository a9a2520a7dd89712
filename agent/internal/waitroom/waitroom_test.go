package waitroom

import (
	"testing"

	"cotenant/agent/internal/roster"
	"cotenant/agent/mig"
	"cotenant/agent/share"
	"cotenant/agent/slurm"
)

// A job that is woken for room that its instance does not fit goes back to the queue without end.
func TestRoomIsJudgedAsInstancesAreSized(t *testing.T) {
	sizes := []mig.Size{{Slices: 1}, {Slices: 2}, {Slices: 4}, {Slices: 8}}
	for _, perGPU := range []int{3, 4, 7, 8, 16, 100} {
		layout := roster.Layout{Slices: 8}
		for largest, size := range sizes {
			r := space{sizes: layout.ShardCounts(sizes, perGPU), fits: layout.ShardCounts(sizes[:largest+1], perGPU)}
			for count := 1; count <= perGPU; count++ {
				if fits := layout.SlicesFor(count, perGPU) <= size.Slices; r.holds(count) != fits {
					t.Errorf("%d of %d shards, with room for %d slices: holds is %v", count, perGPU, size.Slices, !fits)
				}
			}
		}
	}
}

func TestCountToAsk(t *testing.T) {
	sizes := []int{1, 2, 4, 8}
	full, sevenOnes := space{sizes: sizes}, space{sizes: sizes, freeShards: 1}
	scattered := space{sizes: sizes, freeShards: 5, fits: []int{1}}
	half := space{sizes: sizes, freeShards: 4, fits: []int{1, 2, 4}}
	empty := space{sizes: sizes, freeShards: 8, fits: sizes}
	for name, c := range map[string]struct {
		spaces              []space
		shards, least, want int
	}{
		"one more shard passes over the useless one": {[]space{sevenOnes, empty}, 1, 1, 2},
		"no other card has room":                     {[]space{sevenOnes, full, sevenOnes}, 1, 1, 0},
		"it passes over every useless card":          {[]space{{freeShards: 2}, scattered, empty}, 2, 2, 6},
		"Slurm may pick the right one":               {[]space{{freeShards: 2}, scattered, half}, 2, 2, 3},
		"the card with room has too few shards":      {[]space{scattered, half}, 2, 2, 0},
		"a raised count is never taken back":         {[]space{{freeShards: 3}, empty}, 2, 5, 5},
		"it is at most tripled":                      {[]space{{freeShards: 3}, empty}, 1, 1, 0},
	} {
		if got := countToAsk(c.spaces, c.shards, c.least); got != c.want {
			t.Errorf("%s: %d", name, got)
		}
	}
}

func TestAnotherNodeMustTakeTheWholeJob(t *testing.T) {
	job := slurm.Job{AskedCPUs: 2, MemoryMiB: 500}
	job.Partition = "gpu"
	for name, change := range map[string]func(*slurm.Node){
		"":          func(*slurm.Node) {},
		"memory":    func(n *slurm.Node) { n.FreeMemoryMiB = 499 },
		"CPUs":      func(n *slurm.Node) { n.FreeCPUs = 1 },
		"reserved":  func(n *slurm.Node) { n.SetAside = true },
		"partition": func(n *slurm.Node) { n.Partitions = nil },
		"instance":  func(n *slurm.Node) { n.Offer.GPUs[0].MIGFits = nil },
	} {
		offer := &share.Offer{GPUs: []share.GPUOffer{{MIGSizes: []share.MIGSize{{Shards: 1}}, MIGFits: []int{1}}}}
		node := slurm.Node{Usable: true, FreeCPUs: 2, FreeMemoryMiB: 500, Partitions: []string{"gpu"}, Offer: offer}
		if change(&node); hasRoom(node, job, 1) != (name == "") {
			t.Errorf("%q is misjudged", name)
		}
	}
}
