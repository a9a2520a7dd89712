package growth_test

import (
	"testing"

	"cotenant/agent/growth/growthtest"
)

func TestTargetsOnSyntheticCurves(t *testing.T) {
	const curvesPerFamily = 150
	alarms, curves := map[bool]float64{}, map[bool]float64{}
	for _, family := range growthtest.Families {
		if !family.Hard || !family.Overflows {
			alarms[family.Overflows] += float64(family.Alarms(growthtest.EvaluationSeed, curvesPerFamily))
			curves[family.Overflows] += curvesPerFamily
		}
	}
	if caught := alarms[true] / curves[true]; caught < 0.85 {
		t.Errorf("caught %.1f%% of overflows in the first half of the time to failure, want 85%%", 100*caught)
	}
	if wrong := alarms[false] / curves[false]; wrong >= 0.1 {
		t.Errorf("%.1f%% false alarms on curves that level off, want under 10%%", 100*wrong)
	}
}
