package replay

import (
	"math"
	"math/rand/v2"
	"reflect"
	"slices"
	"testing"

	"cotenant/agent/pack/measured"
	"cotenant/agent/pack/profile"
	"cotenant/agent/pack/speed"
	"cotenant/agent/share"
)

var oneGPU = Site{Nodes: 1, GPUsPerNode: 1, Shards: 8, Memory: 80 * share.GiB, PowerLimit: 100}

func job(name string, submit, seconds, busy float64, gib uint64) Job {
	return Job{Identity: profile.Identity{Name: name, Work: name}, Submit: submit, Seconds: seconds, GPUs: 1, Use: &speed.Use{Busy: busy, Power: new(1.0)}, Memory: gib * share.GiB}
}

func near(a, b float64) bool { return math.Abs(a-b) < 1e-6 }

func mustPlay(t *testing.T, site Site, trace Trace, p policy) outcome {
	t.Helper()
	got, err := play(site, nil, trace, p)
	if err != nil {
		t.Fatal(err)
	}
	return got
}

func TestTimesWorkedOutByHand(t *testing.T) {
	trace := Trace{Jobs: []Job{job("a", 0, 100, 1, 29), job("b", 50, 10, 1, 9)}}
	for p, want := range map[policy][]float64{
		wholeGPUs:                        {100, 60},
		stock(Spread, asksExactly):       {22.2, 112.2}, // half of the time each, less 11% for switching
		ours(CotenantExact, asksExactly): {44.4, 114.4}, // a quarter and three quarters
	} {
		got := mustPlay(t, oneGPU, trace, p)
		if !slices.EqualFunc(got.completions, want, near) {
			t.Errorf("%s: got %v, want %v", p.name, got.completions, want)
		}
		if p == wholeGPUs && !near(got.joules, 110*100) {
			t.Errorf("%v J", got.joules)
		}
	}
}

// Slurm looks first at the socket with the most free cores, so even when it packs it goes from one GPU to the other.
func TestSharesFollowTheirCoresToEachSocket(t *testing.T) {
	site := oneGPU
	site.GPUsPerNode = 2
	trace := Trace{Jobs: []Job{job("a", 0, 100, 1, 5), job("b", 1, 100, 1, 5), job("c", 200, 100, 1, 5), job("d", 201, 100, 1, 5)}}
	if got := mustPlay(t, site, trace, stock(FirstFit, asksExactly).with(packed)); !near(slices.Max(got.completions), 100) {
		t.Errorf("got %v", got.completions)
	}
}

func TestANeighbourRunsAtFullSpeedInIdleSpells(t *testing.T) {
	sleeper := job("sleeper", 0, 1e6, 1, 5)
	sleeper.spellSeed = 7
	if active := sleeper.activeSeconds(1e6) / 1e6; math.Abs(active-0.2) > 0.02 {
		t.Fatalf("active for %v of the time", active)
	}
	got := mustPlay(t, oneGPU, Trace{Jobs: []Job{sleeper, job("steady", 0, 1e7, 1, 5)}}, stock(Spread, asksExactly))
	if lost := 1.22 * sleeper.activeSeconds(1e6); math.Abs(got.completions[0]-1e6-lost) > 0.01 || math.Abs(got.completions[1]-1e7-lost) > 0.01 {
		t.Errorf("got %v, and each should lose %v", got.completions, lost)
	}
}

func TestJobsOfSeveralGPUs(t *testing.T) {
	wide := job("wide", 1, 10, 0.1, 1)
	wide.GPUs = 2
	site := oneGPU
	if _, err := WhatIf(site, []Job{wide}); err == nil {
		t.Error("two GPUs were found in one")
	}
	site.Nodes = 2
	report, err := WhatIf(site, []Job{wide, job("a", 0, 100, 0.1, 1)})
	if got := report.Result(Cotenant); err != nil || got.Completion != (100+109)/2.0 || math.Abs(got.GPUHours*3600-120) > 1e-9 {
		t.Errorf("got %+v, %v", got, err)
	}
}

func TestSpeedsOnSlicesAreTheMeasuredOnes(t *testing.T) {
	var jobs []*running
	for _, size := range []int{4, 2, 1} {
		next := &running{Job: &Job{onSlice: map[int]float64{2: 0.5, 3: 0.6, 4: 0.6, 7: 1}}, instance: instanceFor(size, jobs)}
		jobs = append(jobs, next)
	}
	if got := onSlices(jobs); !slices.Equal(got, []float64{0.6, 0.5, 0.25}) || slices.Contains(migFits(jobs), 2) {
		t.Errorf("speeds %v, and room for %v", got, migFits(jobs))
	}
}

// madeUp has four workloads, whose delay is the product of their numbers, and 1% for each filler.
func madeUp() *measured.MISO {
	data, r := &measured.MISO{WholeGPUs: 400}, rand.New(rand.NewPCG(1, 0))
	for w := range 4 {
		data.Workloads = append(data.Workloads, measured.Workload{Use: speed.Use{Busy: 0.25 * float64(w+1)}, Memory: 4 * share.GiB})
	}
	for i := range 200 {
		mix := measured.Mix{Fillers: 6 - i%4}
		for range 1 + i%4 {
			mix.Workloads = append(mix.Workloads, r.IntN(4))
		}
		for at, w := range mix.Workloads {
			step := 1 + 0.01*float64(mix.Fillers)
			for other, neighbour := range mix.Workloads {
				if other != at {
					step += 0.05 * float64((w+1)*(neighbour+1))
				}
			}
			for c := range mix.Speeds {
				mix.Speeds[c] = append(mix.Speeds[c], 1/step)
			}
		}
		data.Mixes, data.RunTimes = append(data.Mixes, mix), append(data.RunTimes, 50+float64(i))
	}
	data.RunTimes = data.RunTimes[:40]
	return data
}

func TestTruthRecoversTheMeasurementsWithoutFillers(t *testing.T) {
	data := madeUp()
	table := newLookup(4, data.Mixes, 0)
	if alone, pair := table.step([]int{2}, 0, 0), table.step([]int{1, 3}, 0, 0); alone != 1 || math.Abs(pair-1.4) > 0.01 || truthError(data) > 0.005 {
		t.Errorf("steps of %v alone and %v in a pair; error %v", alone, pair, truthError(data))
	}
}

func TestExperiment(t *testing.T) {
	x := Experiment{Nodes: 2, GPUsPerNode: 2, FirstSeed: 1, Seeds: 3}
	data := madeUp()
	data.WholeGPUs = 150
	report, err := MISO(data, x)
	if err != nil || math.Abs(report.Result(Whole).Completion-150) > 0.1 {
		t.Fatalf("got %+v, %v", report, err)
	}
	if gain, margin := report.Gain(Cotenant, Whole); gain <= 0 || *margin <= 0 || report.Result(Cotenant).Slowdowns[0] < 1-1e-9 {
		t.Errorf("gain %v +/- %v", gain, *margin)
	}
	if on, off := report.Result(OneInMIG).OnMIG, report.Result(Cotenant).OnMIG; on == 0 || off > 0 {
		t.Errorf("%v jobs on MIG with a GPU in that mode, and %v with none", on, off)
	}
	if again, _ := MISO(data, x); !reflect.DeepEqual(report, again) {
		t.Error("the same seeds gave different figures")
	}
}
