package replay

import (
	"slices"
	"testing"
)

var sizingAll = ours(OneGPUAuto, asksAsGiven).with(sizesAll)

func thrice(j Job) []Job { return []Job{j, j, j} }

func TestLearnsOnlyFromRunsThatHaveEnded(t *testing.T) {
	trace := Trace{Jobs: []Job{job("a", 0, 100, 0.1, 5), job("a", 1, 100, 0.1, 5), job("a", 500, 100, 0.1, 5), job("a", 500, 100, 0.1, 5)}}
	if got := mustPlay(t, oneGPU, trace, ours(Cotenant, asksAuto)); got.shared != 2 || mean(got.waits) != 99.0/4 {
		t.Errorf("got %+v", got)
	}
}

func TestThePolicyShrinksOnlyOnFirmEvidence(t *testing.T) {
	light := job("a", 0, 100, 0.1, 5)
	for want, history := range map[string][]Job{
		"no run": nil, "two runs": {light, light}, "runs that differ": {light, light, job("a", 0, 100, 0.1, 12)},
		"another job": thrice(job("b", 0, 100, 0.1, 5)), "shrunk": thrice(light),
	} {
		if got := mustPlay(t, oneGPU, Trace{Jobs: []Job{light}, History: history}, sizingAll); (got.shrunk.Jobs == 1) != (want == "shrunk") {
			t.Errorf("%s: %+v", want, got.shrunk)
		}
	}
}

func TestAShrunkJobThatFailsLosesItsWorkAndKeepsItsPlace(t *testing.T) {
	grows := job("a", 0, 1000, 0.1, 16)
	grows.growsAt = 400
	trace := Trace{Jobs: []Job{grows, job("later", 1, 100, 1, 5), job("a", 5000, 100, 0.1, 5)}, History: thrice(job("a", 0, 1000, 0.05, 5))}
	got := mustPlay(t, oneGPU, trace, sizingAll)
	if want := []float64{400 + requeueing + 1000, 400 + requeueing + 1099, 100}; !slices.EqualFunc(got.completions, want, near) || got.shrunk != (Shrunk{Jobs: 1, RunTwice: 1}) {
		t.Errorf("got %v and %+v, want %v", got.completions, got.shrunk, want)
	}
}

func TestAFirstRunGrows(t *testing.T) {
	got := mustPlay(t, oneGPU, Trace{Jobs: []Job{job("a", 0, 100, 1, 30)}}, ours(FirstRun, asksAuto).with(func(p *policy) { p.firstRun = 0.25 }))
	if got.refused != 1 || got.shared != 1 || !near(got.completions[0], startUp+requeueing+100) {
		t.Errorf("got %+v", got)
	}
}

func TestPendingTasksLearnFromTheirSiblings(t *testing.T) {
	tasks := slices.Repeat([]Job{job("sweep", 0, 100, 0.01, 5)}, 10)
	for i := range tasks {
		tasks[i].Identity.Array = "41"
	}
	if got := mustPlay(t, oneGPU, Trace{Jobs: tasks}, sizingAll); got.shrunk.Jobs != 8 {
		t.Errorf("got %+v", got.shrunk)
	}
}

func TestATimeLimitGrowsOnlySoFar(t *testing.T) {
	s := &scheduler{site: oneGPU}
	run := &running{Job: new(job("a", 0, 100, 1, 5)), by: "history", done: 100}
	run.request.Shards = 4
	if s.timedOut(run, 410) || !s.timedOut(run, 430) {
		t.Error("half a GPU should allow for four times the 105 s that were asked for, and no more")
	}
}
