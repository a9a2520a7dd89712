package memory

import (
	"testing"
	"time"

	"cotenant/agent/config"
	"cotenant/agent/internal/watch"
	"cotenant/agent/meter"
	"cotenant/agent/monitor"
	"cotenant/agent/share"
)

func TestWhenTheWatchdogActs(t *testing.T) {
	const gib, grace, never = share.GiB, 2 * time.Second, time.Hour
	charged := func(used, excess uint64) *meter.Reading {
		return &meter.Reading{Processes: 1, MemoryUsed: used * gib, MemoryExcess: excess * gib}
	}
	for name, c := range map[string]struct {
		held uint64
		page *meter.Reading
		warn bool
		want time.Duration
	}{
		"at its limit, with large contexts":     {held: 11, page: charged(10, 3), want: never},
		"around the interposer":                 {held: 12, want: grace},
		"one process of two around it":          {held: 12, page: charged(5, 0), want: grace},
		"the same, with an excess in its limit": {held: 12, page: charged(5, 3), want: grace},
		"the driver's own, and charged":         {held: 14, page: charged(14, 4), want: grace + lastResort},
		"the same, and more around it":          {held: 17, page: charged(14, 4), want: grace},
		"charged, where no launch is refused":   {held: 14, page: charged(14, 4), warn: true, want: grace},
	} {
		w, cfg := watched{limit: 10 * gib, ceiling: 11 * gib}, config.Memory{WatchdogGrace: grace}
		if c.warn {
			cfg.Watchdog = config.WatchdogWarn
		}
		o := &watch.Observation{Uses: []monitor.Use{{Memory: new(float64(c.held * gib))}}, Meter: c.page}
		var after time.Duration
		for ; after < never; after += time.Second {
			if o.Sample.Time = time.Unix(1e9, 0).Add(after); w.mustAct(o, cfg) {
				break
			}
		}
		if after != c.want {
			t.Errorf("%s: it acts after %v, want %v", name, after, c.want)
		}
	}
}
