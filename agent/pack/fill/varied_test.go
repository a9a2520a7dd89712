package fill

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"cotenant/agent/pack/place"
	"cotenant/agent/pack/speed"
)

// unlike gives nodes of several kinds, and jobs of which hardly two are the same.
func unlike(nodeCount, jobCount int) (nodes []place.Node, jobs []place.Job) {
	random, types := rand.New(rand.NewPCG(1, 0)), []string{"a", "b", "c", "a|c", "", "", "", ""}
	for range nodeCount {
		gpus := slices.Repeat([]place.GPU{{Type: types[random.IntN(3)], Shards: shardsPerGPU, Free: shardsPerGPU}}, 1<<random.IntN(4))
		nodes = append(nodes, place.Node{MilliCPUs: len(gpus) * (8000 + random.IntN(8000)), Memory: uint64(len(gpus) * (800 + random.IntN(800))), GPUs: gpus})
	}
	unknown := speed.Fitted().Load(speed.Unknown())
	for range jobCount {
		job := place.Job{Memory: random.Uint64N(1000), Mode: "mps", Load: unknown}
		job.MilliCPUs, job.Types = random.IntN(10_000), types[random.IntN(len(types))]
		if job.Shards = 1 + random.IntN(1200); job.Shards >= shardsPerGPU {
			job.Shards, job.WholeGPUs = 0, 1+random.IntN(2)
		}
		jobs = append(jobs, job)
	}
	return nodes, jobs
}

func TestTheTreeFindsWhatAScanFinds(t *testing.T) {
	const count = 5
	nodes, jobs := unlike(70, 1500)
	rooms := newRoomTree(nodes)
	for number, job := range jobs {
		var want []int
		for i := range nodes {
			if _, fits := place.FirstFit.Pick(&nodes[i], job.Shape); fits && job.Memory <= nodes[i].Memory && len(want) < count {
				want = append(want, i)
			}
		}
		if got := rooms.first(job, count); !slices.Equal(got, want) {
			t.Fatalf("job %d: got %v, want %v", number, got, want)
		}
		if len(want) > 0 {
			last := want[len(want)-1]
			gpu, _ := place.FirstFit.Pick(&nodes[last], job.Shape)
			nodes[last].Take(job, gpu)
			rooms.changed(last)
		}
	}
}

func TestAJobOfAVariedListIsRatedOnFewNodes(t *testing.T) {
	nodes, jobs := unlike(10*candidates, 100)
	var ratings int
	put := highestOfSome(nodes, func(node *place.Node, shape place.Shape) (score, gpu int) {
		ratings++
		return firstFit(node, shape)
	})
	for _, job := range jobs {
		if ratings = 0; !put(job) || ratings != candidates {
			t.Fatalf("%d nodes were rated for %+v", ratings, job)
		}
	}
}

func TestAVariedListIsStillPackedWell(t *testing.T) {
	nodes, jobs := unlike(2*candidates, 2*maxAlike)
	first, _ := Run(nodes, jobs, "firstfit", 1)
	if got, err := Run(nodes, jobs, "cotenant", 1); err != nil || got.Allocated <= first.Allocated || !slices.Contains(got.Assumptions, variedAssumption) {
		t.Errorf("cotenant gives %v%% and first fit %v%%: %v, %q", got.Allocated, first.Allocated, err, got.Assumptions)
	}
}

func BenchmarkVaried(b *testing.B) {
	for _, policy := range Policies {
		for _, count := range []int{1250, 5000} {
			nodes, jobs := unlike(count, 10*count)
			b.Run(fmt.Sprintf("%s on %d nodes", policy, count), func(b *testing.B) {
				for b.Loop() {
					result, err := Run(nodes, jobs, policy, 1)
					if err != nil {
						b.Fatal(err)
					}
					b.ReportMetric(result.Allocated, "%allocated")
				}
			})
		}
	}
}
