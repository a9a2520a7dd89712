package sim

import (
	"errors"
	"math"
	"math/rand/v2"
	"os"
	"testing"
)

func TestSynergyTargets(t *testing.T) {
	models, err := ReadSynergy("../../../../shared/data/synergy-cpu/throughput.csv")
	if errors.Is(err, os.ErrNotExist) {
		t.Skip("Synergy's curves are missing: see docs/benchmarks.md")
	} else if err != nil {
		t.Fatal(err)
	}
	// Few mixes have an optimum of their own, so the target is scaled: 1.20 where 1.23 is possible.
	got := Mixes(Setting{Models: models, Lend: true, Noise: 0.1}, 40, 600, 1)
	if got.Throughput-1 < (got.Optimum-1)*20/23 || got.Throughput > got.Optimum || got.Slowest < 0.98 {
		t.Errorf("%+v", got)
	}
}

func TestOwnersAreSafeThroughChangesOfPhase(t *testing.T) {
	setting := Setting{Models: Poster(rand.New(rand.NewPCG(1, 1))), Noise: 0.2, Phase: 30, Spinning: 0.2}
	if got := Mixes(setting, 10, 300, 1); math.Abs(got.Throughput-1) > 1e-9 {
		t.Errorf("with no loans: %+v", got)
	}
	setting.Lend = true
	if got := Mixes(setting, 10, 300, 1); got.Throughput < 1.02 || got.Slowest < 0.98 {
		t.Errorf("with loans: %+v", got)
	}
}

func TestQueueWithoutLoansMatchesErlangC(t *testing.T) {
	const want = 100 * 1.286 // M/M/8 at a load of 0.8
	got := Queue(Setting{Models: Poster(rand.New(rand.NewPCG(1, 1)))}, 40000, 100, 0.8, 1)
	if math.Abs(got/want-1) > 0.08 {
		t.Errorf("the mean completion time is %.0f s, and theory says %.0f", got, want)
	}
}
