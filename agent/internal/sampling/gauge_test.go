package sampling

import (
	"os"
	"path/filepath"
	"testing"

	"cotenant/agent/config"
	"cotenant/agent/internal/roster"
	"cotenant/agent/internal/watch"
	"cotenant/agent/meter"
	"cotenant/agent/monitor"
	"cotenant/agent/share"
)

func TestASteadyJobIsNotMeasuredAgain(t *testing.T) {
	page, err := meter.Create(filepath.Join(t.TempDir(), "meter"), os.Geteuid(), meter.Settings{})
	if err != nil {
		t.Fatal(err)
	}
	defer page.Close()
	g := &gauge{job: &roster.Job{Settings: config.Defaults()}, page: page, limit: 8192 * share.MiB}
	for _, step := range []struct {
		what                  string
		byDriver, own, excess uint64 // in MiB
		escaped, due          bool
	}{
		{what: "a context within the reserve", byDriver: 400},
		{what: "an allocation", byDriver: 1400, own: 1000},
		{what: "a module within the reserve", byDriver: 1500, own: 1000},
		{what: "a module past it", byDriver: 1812, own: 1000, due: true},
		{what: "still not charged", byDriver: 1812, own: 1000, due: true},
		{what: "charged", byDriver: 1812, own: 1000, excess: 300},
		{what: "another allocation", byDriver: 2812, own: 2000, excess: 300},
		{what: "the module unloaded", byDriver: 2500, own: 2000, excess: 300, due: true},
		{what: "a process around the interposer", byDriver: 4000, own: 2000, escaped: true, due: true},
		{what: "which cannot be charged", byDriver: 4000, own: 2000, escaped: true},
	} {
		use := monitor.Use{Memory: new(float64(step.byDriver * share.MiB)), Processes: map[int]uint64{1: 0}}
		if step.escaped {
			use.Processes[2] = 0
		}
		reading := &meter.Reading{Processes: 1, MemoryUsed: (step.own + step.excess) * share.MiB, MemoryExcess: step.excess * share.MiB}
		if due := g.isDue(&watch.Observation{Uses: []monitor.Use{use}, Meter: reading}); due != step.due {
			t.Errorf("%s: due is %v", step.what, due)
		}
	}
}
