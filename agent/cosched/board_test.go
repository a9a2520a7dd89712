package cosched

import (
	"fmt"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"cotenant/agent/config"
	"cotenant/agent/pack/speed"
	"cotenant/agent/share"
	"cotenant/agent/slurm"
)

var epoch = time.Unix(1800000000, 0)

func defaultPolicy() policy { return policy{Config: config.Defaults(), model: speed.Fitted()} }

// ranAs is an ended run of user 7 that took 100 s, and 10 GiB.
func ranAs(name string, busy float64, changes ...func(*share.Run)) share.Run {
	run := share.Run{Node: "n", End: new(epoch), Allocations: []share.Allocation{{GRES: "shard", Share: 0.5, Mode: share.Timeslice}}}
	run.UID, run.Name, run.Start = 7, name, epoch.Add(-100*time.Second)
	run.Usage = share.Usage{
		Seconds: 100, GPUBusy: &share.Stat{Mean: busy, Peak: busy, Seconds: 100}, GPUMemory: &share.Stat{Peak: 10 << 30, Seconds: 100},
	}
	for _, change := range changes {
		change(&run)
	}
	return run
}

func needs(cores int) func(*share.Run) {
	return func(run *share.Run) { run.Usage.CPUNeed = &share.CPUNeed{Cores: cores, Threads: 1} }
}

func catalogOf(runs ...share.Run) *Catalog {
	catalog := &Catalog{}
	for i, run := range runs {
		run.JobID = uint32(i + 1)
		catalog.Add(run)
	}
	return catalog
}

func nodeOf(name string, gpus int) slurm.Node {
	return slurm.Node{
		Name: name, Partitions: []string{"gpu"}, Usable: true, FreeCPUs: 16 * gpus,
		Offer: &share.Offer{GPUs: slices.Repeat([]share.GPUOffer{{Type: "a", Shards: 8}}, gpus)},
	}
}

// queued is a job of half a GPU. It is pending unless it has a node.
func queued(id int, name, node string) slurm.Queued {
	job := slurm.Queued{
		JobID: uint32(id), DisplayID: fmt.Sprint(id), UID: 7, Name: name, State: "RUNNING", Reason: "None", Priority: 1e6 - id,
		Partitions: "gpu", Start: epoch, NodeList: node, NodeCount: 1, CPUs: 4, Shards: 4,
	}
	if node == "" {
		job.State = "PENDING"
	}
	return job
}

// planOf gives "JOB:NODE/OPEN NODES" for each pending job, in the order of the decisions.
func planOf(p policy, catalog *Catalog, nodes []slurm.Node, jobs []slurm.Queued, own string) (lines []string) {
	exclusions := map[string]string{}
	pending := slices.DeleteFunc(slices.Clone(jobs), func(job slurm.Queued) bool { return !job.Pending() || job.Marks.Steering != nil })
	for _, job := range pending {
		exclusions[job.DisplayID] = own
	}
	plan(p, catalog, snapshot{now: epoch, nodes: nodes, jobs: jobs}, pending, exclusions, func(d decision) bool {
		lines = append(lines, fmt.Sprintf("%s:%s/%s", d.job.DisplayID, d.node, strings.Join(d.open(), "")))
		return true
	})
	return lines
}

func TestPlan(t *testing.T) {
	catalog := catalogOf(ranAs("heavy", 0.95), ranAs("light", 0.1))
	two := func(change func(a, b *slurm.Node)) []slurm.Node {
		a, b := nodeOf("a", 1), nodeOf("b", 1)
		change(&a, &b)
		return []slurm.Node{a, b}
	}
	plain := two(func(_, _ *slurm.Node) {})
	mix := []slurm.Queued{queued(1, "heavy", "a"), queued(2, "light", "b"), queued(3, "heavy", "")}
	steered := queued(2, "heavy", "")
	steered.Marks.Steering = &slurm.Steering{Node: "a", Until: epoch.Add(time.Second)}
	unseen := steered
	unseen.Reason = "BeginTime"
	for name, c := range map[string]struct {
		nodes []slurm.Node
		jobs  []slurm.Queued
		own   string
		want  []string
	}{
		"heavy beside light":       {plain, mix, "", []string{"3:b/ab"}},
		"unknown is not light":     {plain, []slurm.Queued{queued(1, "new", "a"), mix[1], mix[2]}, "", []string{"3:b/ab"}},
		"the owner's exclusions":   {plain, mix, "b", []string{"3:a/a"}},
		"all excluded by owner":    {plain, mix, "a,b", []string{"3:/"}},
		"another partition":        {two(func(_, b *slurm.Node) { b.Partitions = []string{"other"} }), mix, "", []string{"3:a/a"}},
		"a drained node":           {two(func(_, b *slurm.Node) { b.Usable = false }), mix, "", []string{"3:a/a"}},
		"no CPUs left":             {two(func(_, b *slurm.Node) { b.FreeCPUs = 3 }), mix, "", []string{"3:a/a"}},
		"before Slurm has seen it": {plain, []slurm.Queued{unseen, mix[2]}, "", []string{"3:b/ab"}},
		"room kept for a steering": {plain, []slurm.Queued{steered, mix[2]}, "", []string{"3:b/ab"}},
		"by priority, until full": {
			plain, []slurm.Queued{queued(5, "heavy", ""), queued(4, "heavy", ""), mix[0], mix[1], mix[2]}, "", []string{"3:b/ab", "4:a/a", "5:/"},
		},
		"a free MIG placement": {two(func(a, b *slurm.Node) {
			a.Offer.GPUs[0].MIGSizes, a.Offer.GPUs[0].MIGFits = []share.MIGSize{{Shards: 4}}, []int{1, 2}
			b.Offer.GPUs[0].MIGSizes, b.Offer.GPUs[0].MIGFits = []share.MIGSize{{Shards: 4}}, []int{1, 2, 4}
		}), mix[2:], "", []string{"3:b/ab"}},
	} {
		if diff := cmp.Diff(c.want, planOf(defaultPolicy(), catalog, c.nodes, c.jobs, c.own)); diff != "" {
			t.Errorf("%s: %s", name, diff)
		}
	}
}

func TestJobsThatComeTogether(t *testing.T) {
	catalog := catalogOf(ranAs("H", 0.95), ranAs("L", 0.1))
	for _, order := range []string{"HHHLLL", "HLHLHL", "HHLLHL", "LLLHHH", "LHLHLHH"} {
		var jobs []slurm.Queued
		for i, kind := range order {
			jobs = append(jobs, queued(i, string(kind), ""))
		}
		heavy := map[byte]bool{}
		for i, line := range planOf(defaultPolicy(), catalog, []slurm.Node{nodeOf("a", 1), nodeOf("b", 1), nodeOf("c", 1)}, jobs, "") {
			node := line[2]
			if hasRoom := node != '/'; !strings.HasPrefix(line, fmt.Sprint(i, ":")) || hasRoom != (i < 6) {
				t.Errorf("%s: decision %d is %s, against the order of priority", order, i, line)
			}
			if order[i] == 'H' && heavy[node] {
				t.Errorf("%s: two heavy jobs on %c", order, node)
			}
			heavy[node] = heavy[node] || order[i] == 'H'
		}
	}
}

// Slurm's rule alone would put the running job on GPU 0, and the new one beside it.
func TestTheNodeKnowsBestWhereAJobIs(t *testing.T) {
	catalog := catalogOf(ranAs("heavy", 0.95), ranAs("light", 0.1))
	nodes := []slurm.Node{nodeOf("a", 2), nodeOf("b", 1)}
	jobs := []slurm.Queued{queued(1, "heavy", "a"), queued(2, "light", "b"), queued(3, "heavy", "")}
	before := planOf(defaultPolicy(), catalog, nodes, jobs, "")
	nodes[0].Offer.GPUs[0].Jobs = []share.Placed{{JobID: 99, Share: 1}} // it has ended
	nodes[0].Offer.GPUs[1].Jobs = []share.Placed{{JobID: 1, Share: 0.5, Mode: share.Timeslice, Limit: 1}}
	if after := planOf(defaultPolicy(), catalog, nodes, jobs, ""); before[0] != "3:b/ab" || after[0] != "3:a/ab" {
		t.Errorf("%v, then %v", before, after)
	}
}

func TestHungryBesideFrugal(t *testing.T) {
	catalog := catalogOf(ranAs("hungry", 0.3, needs(7)), ranAs("frugal", 0.3, needs(1)))
	lending := defaultPolicy()
	lending.CPU.Lend = true
	for name, want := range map[string]string{"hungry": "frugal", "frugal": "hungry"} {
		for _, nodes := range [][]string{{"hungry", "frugal"}, {"frugal", "hungry"}} {
			jobs := []slurm.Queued{queued(1, "hungry", "hungry"), queued(2, "frugal", "frugal"), queued(3, name, "")}
			got := planOf(lending, catalog, []slurm.Node{nodeOf(nodes[0], 1), nodeOf(nodes[1], 1)}, jobs, "")
			if !strings.HasPrefix(got[0], "3:"+want+"/") {
				t.Errorf("a %s job: %v", name, got)
			}
		}
	}
}

func TestOnlyOurOwnHoldIsEnded(t *testing.T) {
	job := queued(1, "a", "")
	job.Marks.HeldUntil, job.Eligible = epoch.Add(time.Second), epoch.Add(time.Second)
	postponed, onHold := job, job
	postponed.Eligible, onHold.Priority = epoch.Add(time.Hour), 0
	if !heldForSteering(job, epoch) || heldForSteering(postponed, epoch) || heldForSteering(onHold, epoch) || heldForSteering(job, epoch.Add(time.Minute)) {
		t.Error("wrong about who holds a job")
	}
}

func TestBudget(t *testing.T) {
	b, spent, began := budget{perSecond: 5}, 0, time.Now()
	for range 1000 {
		if b.spend() {
			spent++
		}
	}
	if most := 10 + 5*time.Since(began).Seconds(); spent < 10 || float64(spent) > most {
		t.Errorf("%d calls", spent)
	}
}

// BenchmarkPass plans 10,000 pending jobs of 200 kinds on 1,213 nodes, with room for all of them,
// and then ten times as many of both.
func BenchmarkPass(b *testing.B) {
	for _, scale := range []int{1, 10} {
		b.Run(fmt.Sprintf("jobs=%d,nodes=%d", 10_000*scale, 1213*scale), func(b *testing.B) { benchmarkPass(b, 10_000*scale, 1213*scale) })
	}
}

func benchmarkPass(b *testing.B, jobCount, nodeCount int) {
	b.ReportAllocs()
	var runs []share.Run
	for kind := range 200 {
		runs = append(runs, ranAs(fmt.Sprint("kind", kind), float64(kind+1)/200))
	}
	catalog, exclusions := catalogOf(runs...), map[string]string{}
	var nodes []slurm.Node
	var jobs []slurm.Queued
	for i := range nodeCount {
		nodes = append(nodes, nodeOf(fmt.Sprint("n", i), 2<<(i%3)))
	}
	for i := range jobCount {
		job := queued(i+1, fmt.Sprint("kind", i*7%200), "")
		job.Shards, job.CPUs = 1+i%4, 1+i%5
		jobs, exclusions[job.DisplayID] = append(jobs, job), ""
	}
	began := cpuSeconds()
	for b.Loop() {
		placed := 0
		plan(defaultPolicy(), catalog, snapshot{now: epoch, nodes: nodes, jobs: jobs}, jobs, exclusions, func(d decision) bool {
			if d.node != "" {
				placed++
			}
			return true
		})
		if placed != len(jobs) {
			b.Fatalf("placed %d", placed)
		}
	}
	b.ReportMetric((cpuSeconds()-began)/float64(b.N), "cpu-s/op")
}

func cpuSeconds() float64 {
	var usage syscall.Rusage
	_ = syscall.Getrusage(syscall.RUSAGE_SELF, &usage)
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano()).Seconds()
}

func TestTheBoardExpectsWhatTheAgentWillDo(t *testing.T) {
	halfThreads := &slurm.MarkedAdvice{Mode: share.MPS, Cap: 0.5}
	for name, c := range map[string]struct {
		safe     bool
		offered  share.Mode
		advice   *slurm.MarkedAdvice
		wantMode share.Mode
		wantCap  float64 // 0 is the mode's own
	}{
		"by default":                        {false, share.Auto, halfThreads, share.Timeslice, 1},
		"a cap is never under the share":    {true, share.Auto, halfThreads, share.MPS, 0.75},
		"the admin set MPS for this GPU":    {false, share.MPS, nil, share.MPS, 0},
		"or time slices, where MPS is safe": {true, share.Timeslice, halfThreads, share.Timeslice, 1},
	} {
		p, node, job := defaultPolicy(), nodeOf("a", 1), queued(1, "new", "a")
		p.MPS.AcceptSharedFaults, p.MPS.MultiUser = c.safe, c.safe
		node.Offer.GPUs[0].Mode, job.Shards, job.Marks.Advice = c.offered, 6, c.advice
		b := newBoard(p, catalogOf(), snapshot{now: epoch, nodes: []slurm.Node{node}, jobs: []slurm.Queued{job}})
		if got := b.free[0].GPUs[0].Jobs[0]; got.Mode != c.wantMode || got.Cap != c.wantCap {
			t.Errorf("%s: %s at %v", name, got.Mode, got.Cap)
		}
	}
}
