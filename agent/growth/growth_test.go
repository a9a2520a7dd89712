package growth

import (
	"math"
	"math/rand/v2"
	"testing"
	"time"

	"pgregory.net/rapid"
)

const mib = 1 << 20

// steady feeds 1000 MiB plus 1 MiB a second.
func steady(tracker *Tracker, seconds int) *Tracker {
	for second := 0; second <= seconds; second++ {
		tracker.Add(time.Duration(second)*time.Second, uint64(1000+second)*mib)
	}
	return tracker
}

func TestSteadyGrowthGivesPeakAndTime(t *testing.T) {
	forecast, confident := steady(&Tracker{}, 1000).Forecast(3000*mib, 2000*time.Second)
	if !confident || forecast.TimeToOverflow == nil {
		t.Fatalf("no alarm: %+v", forecast)
	}
	if got := forecast.TimeToOverflow.Seconds(); math.Abs(got-1000) > 50 {
		t.Errorf("overflow in %.0f s, want 1000", got)
	}
	if got := float64(forecast.PeakBytes) / mib; math.Abs(got-4400) > 200 {
		t.Errorf("peak of %.0f MiB, want 4000 and a tenth", got)
	}
}

// A loaded agent samples late or not at all, which leaves some windows fuller than others.
func TestUnevenSamplesDoNotBendSteadyGrowth(t *testing.T) {
	const lifetime = 100 * time.Second
	grown := func(at time.Duration) uint64 { return uint64((1000 + 100*at.Seconds()) * mib) }
	for seed := range uint64(200) {
		random, tracker := rand.New(rand.NewPCG(seed, 0)), Tracker{WarmUp: 20 * time.Second}
		for at := time.Duration(0); at < lifetime; at += time.Second + time.Duration(random.Int64N(int64(time.Second))) {
			tracker.Add(at, grown(at))
			if forecast, confident := tracker.Forecast(grown(lifetime+time.Second), lifetime-at); confident {
				t.Errorf("seed %d: after %v it forecast %d MiB for a job that ends at %d", seed, at, forecast.PeakBytes/mib, grown(lifetime)/mib)
				break
			}
		}
	}
}

func TestNoAlarm(t *testing.T) {
	for name, c := range map[string]struct {
		tracker   *Tracker
		limit     uint64
		remaining time.Duration
	}{
		"no samples":                 {&Tracker{}, mib, 0},
		"warming up":                 {steady(&Tracker{}, 100), 1150 * mib, 0},
		"the time limit comes first": {steady(&Tracker{}, 1000), 3000 * mib, 900 * time.Second},
		"too far ahead to trust":     {steady(&Tracker{}, 1000), 5000 * mib, math.MaxInt64},
	} {
		if forecast, confident := c.tracker.Forecast(c.limit, c.remaining); confident {
			t.Errorf("%s: alarm with %+v", name, forecast)
		}
	}
}

func TestAFailureThatIsCloseIsWaitedFor(t *testing.T) {
	forecast, restart := steady(&Tracker{}, 1000).Forecast(2200*mib, 0)
	if restart || !forecast.Near {
		t.Errorf("to save 200 s at the price of 1000: restart is %t, with %+v", restart, forecast)
	}
}

func TestAnSIsNotCarriedOnFromItsSteepPart(t *testing.T) {
	var tracker Tracker
	for second := range 3000 {
		tracker.Add(time.Duration(second)*time.Second, uint64((500+8500/(1+math.Exp(4-float64(second)/150)))*mib))
		if forecast, _ := tracker.Forecast(10000*mib, 0); forecast.Near {
			t.Fatalf("after %d s: %+v", second, forecast)
		}
	}
}

// Real jobs creep by a few MiB between the jumps that start their phases.
func TestJumpsAreNoTrendEvenWithACreep(t *testing.T) {
	var tracker Tracker
	for second := range uint64(3000) {
		tracker.Add(time.Duration(second)*time.Second, (1700+second/100+400*min(second/1000, 1)+750*min(second/2100, 1))*mib)
		if forecast, _ := tracker.Forecast(4000*mib, 0); forecast.Near {
			t.Fatalf("after %d s: %+v", second, forecast)
		}
	}
}

func TestShorterWarmUp(t *testing.T) {
	if _, confident := steady(&Tracker{WarmUp: 5 * time.Second}, 10).Forecast(1020*mib, 0); !confident {
		t.Error("no alarm after the warm-up")
	}
}

func TestWarmUpBeginsWithGPUUse(t *testing.T) {
	var tracker Tracker
	for second := range 1060 {
		tracker.Add(time.Duration(second)*time.Second, uint64(max(0, second-1000))*mib)
	}
	if got := tracker.age(); got >= time.Minute {
		t.Errorf("age is %v, though the GPU has been in use for under a minute", got)
	}
}

func TestWeekLongJobKeepsBoundedHistory(t *testing.T) {
	const week = 7 * 24 * 3600
	tracker := steady(&Tracker{}, week)
	if len(tracker.points) > maxPoints {
		t.Errorf("%d points kept", len(tracker.points))
	}
	if _, confident := tracker.Forecast(2*week*mib, 0); !confident {
		t.Error("thinning the history lost the trend")
	}
}

func TestAnySamplesGiveASoundForecast(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		tracker := Tracker{WarmUp: time.Second}
		var at time.Duration
		var bytes uint64
		for range rapid.IntRange(0, 600).Draw(t, "samples") {
			at += time.Duration(rapid.IntRange(-2, 600).Draw(t, "gap")) * time.Second
			bytes += rapid.Uint64Range(0, 1<<30).Draw(t, "rise")
			tracker.Add(at, bytes)
		}
		limit := rapid.Uint64Range(0, 1<<40).Draw(t, "limit")
		forecast, confident := tracker.Forecast(limit, time.Duration(rapid.Int64().Draw(t, "remaining")))
		if float64(forecast.PeakBytes) < tracker.latest.peak {
			t.Fatalf("peak %d is below what was seen", forecast.PeakBytes)
		}
		if confident && (forecast.PeakBytes < limit || *forecast.TimeToOverflow < 0) {
			t.Fatalf("alarm with %+v under limit %d", forecast, limit)
		}
	})
}
