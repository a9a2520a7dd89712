package replay

import (
	"math"
	"math/rand/v2"
	"reflect"
	"testing"

	"pgregory.net/rapid"

	"cotenant/agent/pack/measured"
)

func smallWorkload(jobs int) Workload {
	w := Workload{Intermittent: 0.4, MISO: madeUp(), FirstSeed: 1, Seeds: 1}
	w.Busy = measured.Distribution{Values: []float64{0, 0.2, 0.6, 1}, Cumulative: []float64{0.3, 0.5, 0.8, 1}}
	w.Memory = measured.Distribution{Values: []float64{0, 0.1, 0.3, 0.6}, Cumulative: []float64{0.3, 0.5, 0.8, 1}}
	for i := range jobs {
		w.Arrivals = append(w.Arrivals, measured.Arrival{Submit: float64(i / 25 * 5000), Seconds: float64(500 + i%7*300), GPUs: 1 + i%20/19})
	}
	return w
}

func TestTheWorkloadIsAsDescribed(t *testing.T) {
	const jobs = 4000
	trace := smallWorkload(jobs).trace(rand.New(rand.NewPCG(1, 0)))
	parts := map[string]float64{"recur": float64(len(trace.History)) / pastRuns / jobs}
	for _, j := range trace.Jobs {
		for name, holds := range map[string]bool{"adopt": j.Share > 0, "grow": j.growsAt > 0, "sleep": j.spellSeed != 0, "are unused": j.Use.Busy == 0 || j.Memory == 0} {
			if holds {
				parts[name] += 1.0 / jobs
			}
		}
	}
	for name, want := range map[string]float64{"recur": 0.7 * 0.95, "adopt": 0.3 * 0.95, "grow": 0.2, "sleep": 0.4, "are unused": 0} {
		if math.Abs(parts[name]-want) > 0.025 {
			t.Errorf("%.3f of jobs %s, want %.3f", parts[name], name, want)
		}
	}
}

func TestEveryRowOfAWorkload(t *testing.T) {
	trial, err := smallWorkload(100).Draw()
	if err != nil {
		t.Fatal(err)
	}
	var rows []string
	for _, p := range workloadPolicies {
		rows = append(rows, p.name)
	}
	report, err := trial.Compare(rows...)
	if err != nil {
		t.Fatal(err)
	}
	stock, auto := report.Result(Stock), report.Result(OneGPUAuto)
	if s := auto.Shrunk; s.Jobs < 20 || s.Lost+s.TimedOut > 0 || auto.Shared <= stock.Shared || auto.Wait >= stock.Wait || report.Result(Guests).Guests.Finished == 0 {
		t.Errorf("got %+v\nagainst %+v", auto, stock)
	}
	if exact := report.Result(OneGPUExact).Shrunk; exact.Jobs == 0 || exact.RunTwice > 0 {
		t.Errorf("with peaks foreknown: %+v", exact)
	}
	if gpus, err := trial.GPUsFor(stock, stock.Completion); err != nil || *gpus != float64(report.GPUs) {
		t.Errorf("stock needs %v GPUs for what it does on %d: %v", *gpus, report.GPUs, err)
	}
	if again, _ := trial.Compare(rows...); !reflect.DeepEqual(report, again) {
		t.Error("the same traces gave different figures")
	}
}

func TestFewestNodesAgreesWithAScan(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		least := rapid.IntRange(1, 30).Draw(t, "least")
		known := rapid.IntRange(least, 60).Draw(t, "known")
		most, enough := rapid.IntRange(known, 90).Draw(t, "most"), rapid.IntRange(1, 99).Draw(t, "enough")
		completion := func(nodes int) (float64, error) {
			if nodes < least || nodes > most {
				t.Fatalf("tried %d nodes", nodes)
			}
			return -float64(nodes), nil
		}
		want := max(enough, least)
		if enough > most {
			want = 0
		}
		if got, _ := fewestNodes(completion, -float64(enough), known, -float64(known), least, most); got.nodes != want {
			t.Fatalf("got %+v, want %d", got, want)
		}
	})
}
