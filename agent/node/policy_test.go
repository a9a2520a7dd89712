package node

import (
	"strings"
	"testing"

	"cotenant/agent/mig"
	"cotenant/agent/share"
)

func TestChooseMode(t *testing.T) {
	const auto, mps, mig, slices = share.Auto, share.MPS, share.MIG, share.Timeslice
	for _, c := range []struct {
		asked, configured, current share.Mode
		safe                       bool
		want                       share.Mode
		told                       bool
	}{
		{auto, auto, "", false, slices, false},
		{auto, auto, "", true, mps, false},
		{auto, auto, mps, false, mps, false},
		{auto, auto, slices, true, slices, false},
		{auto, mps, "", false, mps, false},
		{auto, mps, slices, false, slices, true},
		{auto, mig, "", false, slices, true},
		{auto, mps, mig, false, mig, false},
		{mps, slices, "", false, mps, false},
		{mps, auto, slices, true, slices, true},
		{mps, auto, mig, false, mig, true},
		{slices, mps, mps, true, slices, true},
		{mig, mig, "", false, "", false},
	} {
		choice, err := chooseMode(modeInputs{asked: c.asked, configured: c.configured, current: c.current, mpsIsSafe: c.safe, interposer: true})
		if choice.mode != c.want || (choice.notice != "") != c.told || (err != nil) != (c.want == "") {
			t.Errorf("%+v: %+v, %v", c, choice, err)
		}
	}
}

func TestAShareTooSmallForAContext(t *testing.T) {
	allocation := share.Allocation{Mode: share.MPS, GRES: "shard", Count: 5, CountPerGPU: 1000}
	err := setLimits(&allocation, share.Request{}, share.Memory{Free: 80 * share.GiB, ContextReserve: 512 * share.MiB})
	if err == nil || !strings.Contains(err.Error(), "--gres=shard:8") {
		t.Error(err)
	}
}

// A job that is woken for room that its instance does not fit goes back to the queue without end.
func TestRoomIsJudgedAsInstancesAreSized(t *testing.T) {
	sizes := []mig.Size{{Slices: 1}, {Slices: 2}, {Slices: 4}, {Slices: 8}}
	for _, perGPU := range []int{3, 4, 7, 8, 16, 100} {
		c := &card{mig: &migGPU{slices: 8}}
		c.gres.Counts = map[string]int{"shard": perGPU}
		for largest, size := range sizes {
			r := room{sizes: c.shardCounts(sizes), fits: c.shardCounts(sizes[:largest+1])}
			for count := 1; count <= perGPU; count++ {
				if fits := c.mig.slicesFor(count, perGPU) <= size.Slices; r.holds(count) != fits {
					t.Errorf("%d of %d shards, with room for %d slices: holds is %v", count, perGPU, size.Slices, !fits)
				}
			}
		}
	}
}

func TestCountToAsk(t *testing.T) {
	sizes := []int{1, 2, 4, 8}
	full, sevenOnes := room{sizes: sizes}, room{sizes: sizes, freeShards: 1}
	scattered := room{sizes: sizes, freeShards: 4, fits: []int{1, 2}}
	empty := room{gpuType: "b", sizes: sizes, freeShards: 8, fits: sizes}
	for name, c := range map[string]struct {
		rooms []room
		job   waiter
		pad   bool
		want  int
	}{
		"Slurm would pick the useless shard": {[]room{sevenOnes, empty}, waiter{Shards: 1}, false, 0},
		"one more shard passes over it":      {[]room{sevenOnes, empty}, waiter{Shards: 1}, true, 2},
		"another job holds it":               {[]room{full, empty}, waiter{Shards: 1}, false, 1},
		"the type rules it out":              {[]room{sevenOnes, empty}, waiter{Shards: 1, Type: "b"}, false, 1},
		"enough shards, and no place":        {[]room{scattered}, waiter{Shards: 4}, true, 0},
		"three shards need four slices":      {[]room{scattered}, waiter{Shards: 3}, true, 0},
		"a padded count is never taken back": {[]room{empty}, waiter{Shards: 1, Padded: 2}, false, 2},
	} {
		if got := countToAsk(c.rooms, c.job, c.pad); got != c.want {
			t.Errorf("%s: %d", name, got)
		}
	}
}
