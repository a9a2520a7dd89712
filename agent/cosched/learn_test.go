package cosched

import (
	"testing"

	"github.com/sirupsen/logrus"

	"cotenant/agent/config"
	"cotenant/agent/pack/refine/refinetest"
	"cotenant/agent/pack/speed"
	"cotenant/agent/share"
	"cotenant/agent/slurm"
)

func TestARefinedModelReachesTheFilter(t *testing.T) {
	for _, refine := range []bool{true, false} {
		cfg := config.Defaults()
		cfg.Pack.Refine = refine
		s, _ := New(cfg, logrus.New(), nil)
		l := s.newLearner()
		for _, run := range refinetest.Runs(refinetest.Harsh(), epoch, 50) {
			l.add(run)
		}
		before := s.policy().table(s.catalog.Of(7), conditions{})
		if l.caughtUp = true; l.refine() {
			t.Error("refined before the running jobs were known")
		}
		s.tellLearner(snapshot{})
		if changed := l.refine(); changed != refine || (s.policy().table(s.catalog.Of(7), conditions{}) != before) != refine {
			t.Errorf("pack.refine=%v: changed is %v", refine, changed)
		}
	}
}

func TestPowerIsJudgedByThePublishedLimit(t *testing.T) {
	work := func(limits ...int) float64 {
		node := nodeOf("n", len(limits))
		for i, watts := range limits {
			node.Offer.GPUs[i].Watts = watts
		}
		var catalog Catalog
		catalog.SetPowerLimits(powerLimits([]slurm.Node{node}))
		catalog.Add(ranAs("train", 0.9, func(run *share.Run) {
			run.Allocations[0].Share, run.Allocations[0].GPUType, run.Usage.EnergyJoules = 1, "a", new(100*120.0)
		}))
		return catalog.Lookup(identity(queued(1, "train", ""))).Load(speed.Fitted()).Work
	}
	if known, unknown := work(400, 400), work(0); known > unknown/2 || work(400, 250, 400) != unknown {
		t.Errorf("a job that draws 120 W has work %.2f with a limit of 400 W, and %.2f with none", known, unknown)
	}
}
