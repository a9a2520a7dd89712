package timeslice_test

import (
	"math"
	"math/rand/v2"
	"slices"
	"strconv"
	"testing"
	"time"

	"cotenant/agent/timeslice"
	"cotenant/agent/timeslice/sim"
)

const (
	us = time.Microsecond
	ms = time.Millisecond
)

func queueing(share float64, kernel time.Duration) sim.Job {
	return sim.Job{Share: share, Steps: []sim.Step{{Kernel: kernel}}}
}

func syncing(share float64, kernel, gap time.Duration) sim.Job {
	return sim.Job{Share: share, Steps: []sim.Step{{Host: gap, Kernel: kernel, Sync: true}}}
}

func limited(job sim.Job, limit float64) sim.Job {
	job.Limit = limit
	return job
}

const length = 20 * time.Second

func simulate(jobs ...sim.Job) []sim.Result {
	return sim.Run(timeslice.NewFair(timeslice.Options{SwitchCost: 25 * us}), length, jobs...)
}

func part(d time.Duration) float64 { return d.Seconds() / length.Seconds() }

func TestTheGPUIsDividedAsPromised(t *testing.T) {
	for name, c := range map[string]struct {
		jobs []sim.Job
		want []float64
	}{
		"alone":             {[]sim.Job{queueing(0.25, ms)}, []float64{1}},
		"alone and limited": {[]sim.Job{limited(queueing(0.25, 30*ms), 0.5)}, []float64{0.5}},
		"a limit gives way": {[]sim.Job{limited(queueing(0.5, ms), 0.5), queueing(0.125, ms)}, []float64{0.5, 0.5}},
		"overuse is charged": {
			[]sim.Job{queueing(0.25, 200*ms), queueing(0.75, 50*us)}, []float64{0.25, 0.75}},
		"a sync after every short kernel": {
			[]sim.Job{queueing(0.25, 20*ms), syncing(0.75, 200*us, 0)}, []float64{0.25, 0.75}},
		"four": {
			[]sim.Job{queueing(0.125, 50*ms), syncing(0.125, ms, 0), queueing(0.25, 100*us), syncing(0.5, 5*ms, 0)},
			[]float64{0.125, 0.125, 0.25, 0.5}},
		"spare time goes by share": {
			[]sim.Job{queueing(0.125, 5*ms), queueing(0.375, ms), syncing(0.5, 5*ms, 45*ms)}, []float64{0.225, 0.675, 0.1}},
	} {
		for i, result := range simulate(c.jobs...) {
			if got := part(result.Busy); math.Abs(got-c.want[i]) > 0.03 {
				t.Errorf("%s: job %d got %.3f, want %.3f", name, i, got, c.want[i])
			}
		}
	}
}

func TestSharesHoldForAnyKernelLengths(t *testing.T) {
	random := rand.New(rand.NewPCG(3, 4))
	for range 25 {
		var jobs []sim.Job
		var total float64
		for range 2 + random.IntN(7) {
			kernel := time.Duration(float64(100*us) * math.Pow(1000, random.Float64()))
			job := queueing(float64(1+random.IntN(4))/32, kernel)
			job.Steps[0].Sync = random.IntN(2) == 0
			jobs, total = append(jobs, job), total+job.Share
		}
		for i, result := range simulate(jobs...) {
			if got, want := part(result.Busy), jobs[i].Share/total; math.Abs(got-want) > 0.03 {
				t.Errorf("job %d of %v got %.3f, want %.3f", i, jobs, got, want)
			}
		}
	}
}

// The GPU's round robin gives such a job one short kernel for each whole slice of its neighbour's.
func TestAJobWithTinyGapsKeepsItsShareOfItsSpeed(t *testing.T) {
	jobs := []sim.Job{syncing(0.5, 100*us, 100*us), queueing(0.5, 2*ms)}
	if unprotected := part(sim.Run(nil, length, jobs...)[0].Progress); unprotected > 0.2 {
		t.Fatalf("it needs no protection: speed %.2f", unprotected)
	}
	for i, result := range simulate(jobs...) {
		if speed := part(result.Progress); speed < 0.47 {
			t.Errorf("job %d runs at %.2f", i, speed)
		}
	}
}

// Its gaps come and go, so it is dense at one moment and not at the next.
func TestDebtsSurviveAJobsChangesOfCharacter(t *testing.T) {
	steps := slices.Concat(slices.Repeat(syncing(0, ms, 0).Steps, 150), slices.Repeat(syncing(0, ms, 500*us).Steps, 100))
	results := simulate(sim.Job{Share: 0.75, Steps: steps}, syncing(0.25, 500*ms, 0))
	if speed, other := part(results[0].Progress), part(results[1].Busy); speed < 0.72 || other < 0.22 {
		t.Errorf("it runs at %.2f, and its neighbour at %.2f", speed, other)
	}
}

func TestShortGapsDoNotLetLongKernelsEscapeTheirDebt(t *testing.T) {
	steps := slices.Concat(slices.Repeat(syncing(0, ms, 0).Steps, 500), slices.Repeat(syncing(0, ms, ms).Steps, 20))
	if got := part(simulate(sim.Job{Share: 0.75, Steps: steps}, syncing(0.25, 500*ms, 0))[1].Busy); math.Abs(got-0.25) > 0.03 {
		t.Errorf("the long kernels got %.2f", got)
	}
}

func TestALightJobWithALargeShareLeavesTheRestToOthers(t *testing.T) {
	if got := part(simulate(syncing(0.875, 5*ms, 20*ms), queueing(0.125, 2*ms))[1].Busy); got < 0.7 {
		t.Errorf("its neighbour got %.2f", got)
	}
}

func TestAJobThatRestsRunsUpNoDebt(t *testing.T) {
	policy := timeslice.NewFair(timeslice.Options{})
	jobs := []timeslice.Job{{ID: "rests", Share: 0.125, Limit: 1, Wanting: true}, {ID: "works", Share: 0.875, Limit: 1, Wanting: true}}
	step := func() (held bool) {
		verdicts := policy.Step(timeslice.Tick, jobs)
		for i, verdict := range verdicts {
			if jobs[i].Pending = 0; jobs[i].Wanting && !verdict.Hold {
				jobs[i].Pending = timeslice.Tick
			}
		}
		return verdicts[0].Hold
	}
	for i, held := 0, false; i < 500 || !held; i++ {
		held = step()
	}
	jobs[0].Wanting = false
	for range 2000 {
		step()
	}
	if jobs[0].Wanting = true; step() {
		t.Error("it is held on its return")
	}
}

func TestNobodyIsHeldWhenThatProtectsNobody(t *testing.T) {
	for i, result := range simulate(syncing(0.5, 300*us, 700*us), syncing(0.5, 4*ms, 9*ms)) {
		if held := part(result.Held); held > 0.04 {
			t.Errorf("job %d was held for %.3f of the time", i, held)
		}
	}
}

func TestWaitingBehindANeighbourIsNotUse(t *testing.T) {
	neverSyncing := sim.Job{Share: 0.5, Steps: []sim.Step{{Host: ms, Kernel: 100 * us}}}
	for _, job := range []sim.Job{syncing(0.5, 5*ms, 20*ms), syncing(0.5, 100*us, 400*us), neverSyncing} {
		for i, result := range simulate(job, queueing(0.5, 2*ms)) {
			if metered, busy := part(result.Metered), part(result.Busy); math.Abs(metered-busy) > 0.03 {
				t.Errorf("job %d with %v: metered %.3f, true %.3f", i, job.Steps, metered, busy)
			}
		}
	}
}

func TestTheQuotaFollowsBurstsUpToItsCap(t *testing.T) {
	policy := timeslice.NewFair(timeslice.Options{MaxQuota: 100 * ms})
	for _, c := range [][2]time.Duration{{40 * ms, 40 * ms}, {time.Hour, 100 * ms}, {ms, 20 * ms}} {
		var quota time.Duration
		for range 600 {
			job := timeslice.Job{Share: 0.5, Limit: 0.5, Wanting: true, Merged: c[0]}
			quota = policy.Step(timeslice.Tick, []timeslice.Job{job})[0].Quota
		}
		if (quota - c[1]).Abs() > ms {
			t.Errorf("bursts of %v earn %v, want %v", c[0], quota, c[1])
		}
	}
}

// Whatever a job reports, it can cost a saturating neighbour no more than its own share.
func TestALyingJobTakesNoMoreThanItsShare(t *testing.T) {
	random := rand.New(rand.NewPCG(5, 6))
	for name, lie := range map[string]func() timeslice.Job{
		"always pending": func() timeslice.Job { return timeslice.Job{Pending: timeslice.Tick, Wanting: true, Merged: time.Hour} },
		"only wanting":   func() timeslice.Job { return timeslice.Job{Wanting: true, RanDry: true} },
		"always starving": func() timeslice.Job {
			return timeslice.Job{Pending: timeslice.Tick, Wanting: true, RanDry: true, Launches: 3}
		},
		"at random": func() timeslice.Job {
			pending := time.Duration(random.Int64N(int64(timeslice.Tick)))
			return timeslice.Job{Pending: pending, Contexts: 64 * pending, Launches: random.Uint64N(1e6), RanDry: true, Wanting: true}
		},
	} {
		policy := timeslice.NewFair(timeslice.Options{})
		honest := timeslice.Job{ID: "honest", Share: 0.75, Limit: 1, Wanting: true}
		var held time.Duration
		for range length / timeslice.Tick {
			liar := lie()
			liar.ID, liar.Share, liar.Limit = "liar", 0.25, 1
			honest.Pending = timeslice.Tick
			if policy.Step(timeslice.Tick, []timeslice.Job{liar, honest})[1].Hold {
				held += timeslice.Tick
			}
		}
		if part(held) > 0.28 {
			t.Errorf("%s: the neighbour was held for %.2f of the time", name, part(held))
		}
	}
}

func TestSomebodyAlwaysRunsAndCollectivesAlwaysDo(t *testing.T) {
	random := rand.New(rand.NewPCG(7, 8))
	policy := timeslice.NewFair(timeslice.Options{})
	var jobs []timeslice.Job
	for step := range 30000 {
		if step%300 == 0 {
			jobs = append(jobs[max(len(jobs)-4, 0):], timeslice.Job{
				ID: strconv.Itoa(step), Share: 0.01 + random.Float64()/5, Limit: 1, Collective: random.IntN(6) == 0})
		}
		elapsed := time.Duration(random.Int64N(int64(2 * timeslice.Tick)))
		for i := range jobs {
			job := &jobs[i]
			job.Pending = time.Duration(float64(elapsed) * min(random.Float64()*float64(1+5*i), 1))
			job.Launches, job.RanDry, job.Wanting = random.Uint64N(50), random.IntN(2) == 0, random.IntN(5) > 0
		}
		running := false
		for i, verdict := range policy.Step(elapsed, jobs) {
			running = running || jobs[i].Wanting && !verdict.Hold
			if jobs[i].Collective && verdict.Hold || verdict.Behind < 0 || verdict.Behind > elapsed {
				t.Fatalf("step %d: %+v for %+v", step, verdict, jobs[i])
			}
		}
		if !running && !slices.ContainsFunc(jobs, func(job timeslice.Job) bool { return !job.Wanting }) {
			t.Fatalf("step %d: all want the GPU, and all are held", step)
		}
	}
}
