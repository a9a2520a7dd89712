package waitroom

import (
	"testing"

	"cotenant/agent/internal/roster"
	"cotenant/agent/mig"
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
	scattered := space{sizes: sizes, freeShards: 4, fits: []int{1, 2}}
	empty := space{gpuType: "b", sizes: sizes, freeShards: 8, fits: sizes}
	for name, c := range map[string]struct {
		spaces []space
		job    waiter
		pad    bool
		want   int
	}{
		"Slurm would pick the useless shard": {[]space{sevenOnes, empty}, waiter{Shards: 1}, false, 0},
		"one more shard passes over it":      {[]space{sevenOnes, empty}, waiter{Shards: 1}, true, 2},
		"another job holds it":               {[]space{full, empty}, waiter{Shards: 1}, false, 1},
		"the type rules it out":              {[]space{sevenOnes, empty}, waiter{Shards: 1, Type: "b"}, false, 1},
		"enough shards, and no place":        {[]space{scattered}, waiter{Shards: 4}, true, 0},
		"three shards need four slices":      {[]space{scattered}, waiter{Shards: 3}, true, 0},
		"a padded count is never taken back": {[]space{empty}, waiter{Shards: 1, Padded: 2}, false, 2},
	} {
		if got := countToAsk(c.spaces, c.job, c.pad); got != c.want {
			t.Errorf("%s: %d", name, got)
		}
	}
}
