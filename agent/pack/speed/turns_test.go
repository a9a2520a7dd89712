package speed

import (
	"math"
	"math/rand/v2"
	"testing"
	"time"

	"cotenant/agent/timeslice"
	"cotenant/agent/timeslice/sim"
)

// The reference is the real time-slice policy on its simulated GPU, which shares no code with the model.
func TestBurstsExplainSpeedsInTurns(t *testing.T) {
	const pairs, length = 60, 4 * time.Second
	model, r := Fitted(), rand.New(rand.NewPCG(4, 0))
	var knowing, blind float64
	for range pairs {
		jobs, tenants := make([]sim.Job, 2), make([]Tenant, 2)
		for i := range jobs {
			busy, burst := 0.1+0.85*r.Float64(), 100e-6*math.Pow(300, r.Float64())
			jobs[i].Share = float64(1+r.IntN(4)) / 8
			for range 101 {
				about := func(seconds float64) time.Duration { return time.Duration((0.5 + r.Float64()) * seconds * 1e9) }
				jobs[i].Steps = append(jobs[i].Steps, sim.Step{Kernel: about(burst), Host: about(burst/busy - burst), Sync: true})
			}
			tenants[i] = Tenant{Load: model.Load(Use{Busy: busy, Burst: &burst}), Cap: 1, Share: jobs[i].Share}
		}
		with := Timeslice(tenants)
		tenants[0].Burst, tenants[1].Burst = 0, 0
		without := Timeslice(tenants)
		for i, result := range sim.Run(timeslice.NewFair(timeslice.Options{}), length, jobs...) {
			speed := result.Progress.Seconds() / length.Seconds()
			knowing += math.Abs(with[i]-speed) / (2 * pairs)
			blind += math.Abs(without[i]-speed) / (2 * pairs)
		}
	}
	t.Logf("mean error %.3f with bursts, %.3f without", knowing, blind)
	if knowing > 0.07 || knowing > 0.8*blind {
		t.Error("bursts explain too little")
	}
}
