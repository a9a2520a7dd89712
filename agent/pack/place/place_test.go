package place

import (
	"math/rand/v2"
	"reflect"
	"slices"
	"testing"

	"cotenant/agent/pack/speed"
	"cotenant/agent/share"
)

var model = speed.Fitted()

func node(name string, gpus int, jobs ...Job) Node {
	n := Node{Name: name, MilliCPUs: 16_000, Memory: 100, GPUs: slices.Repeat([]GPU{{Type: "a", Shards: 8, Free: 8}}, gpus)}
	for _, job := range jobs {
		gpu, _ := FirstFit.Pick(&n, job.Shape)
		n.Take(job, gpu)
	}
	return n
}

func job(shards int, busy, seconds float64) Job {
	return Job{Shape: Shape{Shards: shards, MilliCPUs: 1000}, Load: model.Load(speed.Use{Busy: busy}), Measured: true, Seconds: seconds}
}

func names(choices []Choice) (all string) {
	for _, choice := range choices {
		all += choice.Name
	}
	return all
}

// The first-fit order was measured on Slurm 22.05 and 26.05.
func TestSlurmsRule(t *testing.T) {
	for rule, want := range map[Rule][]int{FirstFit: {0, 0, 1, 0}, LeastLoaded: {0, 1, 0, 1}} {
		n := node("n", 2)
		for i, shards := range []int{3, 3, 4, 2} {
			gpu, ok := rule.Pick(&n, Shape{Shards: shards})
			if !ok || gpu != want[i] {
				t.Fatalf("rule %d, job %d: GPU %d", rule, i, gpu)
			}
			n.Take(job(shards, 1, 0), gpu)
		}
	}
	n := node("n", 2, job(1, 1, 0))
	for shape, want := range map[Shape]bool{
		{WholeGPUs: 1}: true, {WholeGPUs: 2}: false, {Shards: 9}: false, {MilliCPUs: 15_001}: false,
		{Shards: 1, Types: "b|a"}: true, {Shards: 1, Types: "aa"}: false,
	} {
		if _, ok := FirstFit.Pick(&n, shape); ok != want {
			t.Errorf("%+v: fits is %v", shape, ok)
		}
	}
}

func TestRank(t *testing.T) {
	unknown := Job{Shape: Shape{Shards: 2}, Load: model.Load(speed.Unknown())}
	capped := unknown
	capped.Mode = share.MPS
	apart, large := job(2, 0.5, 0), job(2, 0.5, 0)
	apart.Mode, large.Memory = share.Timeslice, 101
	inMIG := func(name string, fits ...int) Node {
		n := node(name, 1)
		n.GPUs[0].Mode, n.GPUs[0].MIGFits = share.MIG, fits
		return n
	}
	for name, c := range map[string]struct {
		job   Job
		nodes []Node
		want  string
	}{
		"idle, light, heavy, unknown": {job(2, 0.7, 0), []Node{node("u", 1, unknown), node("h", 1, job(2, 0.8, 0)), node("l", 1, job(2, 0.1, 0)), node("i", 1)}, "ilhu"},
		"a neighbour about to end":    {job(2, 0.7, 1000), []Node{node("l", 1, job(2, 0.4, 5000)), node("h", 1, job(2, 0.9, 10))}, "hl"},
		"Slurm passes an idle GPU by": {job(2, 0.7, 0), []Node{node("h", 2, job(2, 0.9, 0)), node("l", 1, job(2, 0.1, 0))}, "lh"},
		"fixed shares are packed":     {capped, []Node{node("i", 1), node("p", 1, capped, capped, capped)}, "pi"},
		"no MIG placement":            {job(2, 0.5, 0), []Node{inMIG("n", 1), inMIG("y", 1, 2)}, "y"},
		"apart from MPS comes last":   {apart, []Node{node("m", 1, capped), node("t", 1, apart)}, "tm"},
		"no host memory":              {large, []Node{node("i", 1)}, ""},
	} {
		cluster := NewCluster(c.nodes, FirstFit, model, Demand{{WholeGPUs: 1}: 1, {Shards: 2}: 1})
		if got := cluster.Rank(c.job, 9, nil); names(got) != c.want {
			t.Errorf("%s: got %+v", name, got)
		}
	}
	cluster := NewCluster([]Node{node("a", 1), node("b", 1), node("c", 1)}, FirstFit, model, nil)
	if got := cluster.Rank(apart, 1, func(i int) bool { return i > 0 }); names(got) != "b" {
		t.Errorf("with a excluded: got %+v", got)
	}
}

func TestReasonMentionsOnlyWhatMatters(t *testing.T) {
	for choice, want := range map[Choice]string{
		{Speed: 1, Stranded: 0.001}: "it would have no neighbour",
		{Speed: 1, Stranded: 0.375}: "it would have no neighbour; the room that it leaves there is too small for most jobs",
		{GPU: 1, Neighbours: 2, Speed: 0.8, Delay: 0.35, Stranded: -0.25}: "it would be one of 3 jobs on its GPU, and run at an estimated 80% of its speed alone; " +
			"it fills a gap that is too small for most jobs",
	} {
		if got := choice.Reason(); got != want {
			t.Errorf("%+v: got %q", choice, got)
		}
	}
}

func TestAPassNeverOverbooksAndForgetsNothing(t *testing.T) {
	r := rand.New(rand.NewPCG(1, 0))
	var nodes []Node
	for range 30 {
		nodes = append(nodes, node("n", 1+r.IntN(4)))
	}
	demand := Demand{{Shards: 3, MilliCPUs: 4000}: 2, {WholeGPUs: 2}: 1}
	cluster := NewCluster(nodes, LeastLoaded, model, demand)
	for range 400 {
		next := job(r.IntN(5), r.Float64(), 100*r.Float64())
		if next.Memory = uint64(r.IntN(30)); next.Shards == 0 {
			next.WholeGPUs = r.IntN(3)
		}
		got := cluster.Rank(next, 3, nil)
		if fresh := NewCluster(nodes, LeastLoaded, model, demand).Rank(next, 3, nil); !slices.Equal(got, fresh) {
			t.Fatalf("remembered %+v, fresh %+v", got, fresh)
		}
		if len(got) > 0 {
			cluster.Take(next, got[0])
		}
	}
	for _, n := range nodes {
		if n.MilliCPUs < 0 || n.Memory > 100 || slices.ContainsFunc(n.GPUs, func(g GPU) bool { return g.Free < 0 }) {
			t.Errorf("overbooked: %+v", n)
		}
	}
}

func TestBurstsThatComplement(t *testing.T) {
	bursts := func(seconds float64) Job {
		j := job(4, 0.5, 0)
		j.Load.Burst = seconds
		return j
	}
	cluster := NewCluster([]Node{node("l", 1, bursts(0.02)), node("s", 1, bursts(0.0002))}, FirstFit, model, nil)
	if got := cluster.Rank(bursts(0.0002), 2, nil); names(got) != "sl" || got[0].Speed < got[1].Speed+0.1 {
		t.Errorf("short bursts beside long and short ones: got %+v", got)
	}
}

func TestTogetherKeepsHeavyJobsApartAndBooksNothing(t *testing.T) {
	nodes := []Node{node("a", 1), node("b", 1)}
	cluster := NewCluster(nodes, FirstFit, model, nil)
	light, heavy := job(4, 0.1, 0), job(4, 0.95, 0)
	jobs := []Job{light, heavy, light, heavy, heavy}
	if got := cluster.Together(jobs, nil); len(got) != 5 || got[1] == got[3] || got[4] != NoNode {
		t.Errorf("got %v", got)
	}
	if got := cluster.Together(jobs, func(_, node int) bool { return node == 0 }); got != nil {
		t.Errorf("with one node allowed: got %v", got)
	}
	if !reflect.DeepEqual(nodes, []Node{node("a", 1), node("b", 1)}) {
		t.Errorf("left behind: %+v", nodes)
	}
}

func TestAnEmptyClusterHasNoRoom(t *testing.T) {
	if got := NewCluster(nil, FirstFit, model, nil).Rank(job(1, 1, 0), 1, nil); len(got) > 0 {
		t.Errorf("got %+v", got)
	}
}

func TestWithRoomFollowsChanges(t *testing.T) {
	small := job(1, 0.1, 0)
	c := NewCluster([]Node{node("a", 1, small, small), node("b", 1, job(7, 0.1, 0)), node("c", 1, small), node("d", 1, small)}, FirstFit, model, nil)
	withRoom := func(order Order) (all string) {
		for n := range c.WithRoom(Shape{Shards: 2}, order) {
			all += c.nodes[n].Name
		}
		return all
	}
	if listed, fewest := withRoom(AsListed), withRoom(FewestJobs); listed != "acd" || fewest != "cda" {
		t.Errorf("%s as listed, %s by fewest jobs", listed, fewest)
	}
	c.Take(job(6, 0.1, 0), Choice{Node: 0})
	c.Take(small, Choice{Node: 2})
	if listed, fewest := withRoom(AsListed), withRoom(FewestJobs); listed != "cd" || fewest != "dc" {
		t.Errorf("after two jobs: %s as listed, %s by fewest jobs", listed, fewest)
	}
}
