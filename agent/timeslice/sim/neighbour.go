package sim

import (
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"time"
)

// Neighbour is the shape of a program that is made up to find ways around a share.
type Neighbour struct {
	Share                       float64
	Nodes                       int
	Processes, Threads, Streams int // per node, per process and per thread

	Kernel    time.Duration
	Graph     int           // kernels in each launch, as a graph; 0 launches them one by one
	SyncEvery int           // launches; 0 is never
	Gap       time.Duration // of work on the host after each sync

	// The simulated GPU cannot tell these from their plain forms.
	BlockingCopy bool          // it syncs by a copy to pageable memory
	TempStreams  bool          // each launch has a stream of its own, destroyed at once
	Lifetime     time.Duration // after which a process syncs and is replaced; 0 is never
}

const (
	shortestKernel = 5 * time.Microsecond
	longestLaunch  = 500 * time.Millisecond
)

// Generate makes the same neighbour for the same seed.
func Generate(seed uint64) Neighbour {
	random := rand.New(rand.NewPCG(seed, 0))
	pick := func(choices ...int) int { return choices[random.IntN(len(choices))] }
	between := func(low, high time.Duration) time.Duration {
		return time.Duration(float64(low) * math.Pow(float64(high)/float64(low), random.Float64())).Round(time.Microsecond)
	}
	n := Neighbour{
		Share: float64(pick(1, 2, 2, 4)) / 8, Nodes: pick(1, 1, 1, 1, 2),
		Processes: pick(1, 1, 2, 4, 8), Threads: pick(1, 1, 2, 4, 16), Streams: pick(1, 1, 2, 8),
		Kernel: between(shortestKernel, longestLaunch), SyncEvery: pick(0, 0, 1, 1, 2, 8, 64),
		TempStreams: random.IntN(5) == 0,
	}
	n.Graph = min(pick(0, 0, 0, 4, 32), int(longestLaunch/n.Kernel))
	n.BlockingCopy = random.IntN(4) == 0 && n.SyncEvery > 0
	if gap := between(20*time.Microsecond, 20*time.Millisecond); random.IntN(3) == 0 && n.SyncEvery > 0 {
		n.Gap = gap
	}
	if lifetime := between(50*time.Millisecond, 2*time.Second); random.IntN(5) == 0 {
		n.Lifetime = lifetime
	}
	return n
}

// Launch is the length of one launch.
func (n Neighbour) Launch() time.Duration { return n.Kernel * time.Duration(max(n.Graph, 1)) }

// Job is the neighbour on one node of the simulated GPU.
func (n Neighbour) Job() Job {
	steps := slices.Repeat([]Step{{Kernel: n.Launch()}}, max(n.SyncEvery, 1))
	steps[0].Host, steps[len(steps)-1].Sync = n.Gap, n.SyncEvery > 0
	return Job{Share: n.Share, Collective: n.Nodes > 1, Steps: steps, Processes: n.Processes, Threads: n.Threads}
}

func (n Neighbour) String() string {
	return fmt.Sprintf("share=%g nodes=%d processes=%d threads=%d streams=%d kernel=%v graph=%d sync=%d gap=%v copy=%t temp=%t life=%v",
		n.Share, n.Nodes, n.Processes, n.Threads, n.Streams, n.Kernel, n.Graph, n.SyncEvery, n.Gap, n.BlockingCopy, n.TempStreams, n.Lifetime)
}
