// Package growth forecasts whether a job will outgrow its GPU memory. It is pure and keeps a bounded
// history. It speaks only of growth that has lasted, and only of an overflow that is near compared with
// how long it has watched. It advises a restart only where that costs less than waiting for the failure.
package growth

import (
	"cmp"
	"math"
	"time"
)

// DefaultWarmUp is long enough for most jobs to load their model and fill their caches.
const DefaultWarmUp = 2 * time.Minute

const (
	maxPoints = 256
	// The history is cut into equal windows. The first is start-up, and is not used.
	windows = 5
	// alarmWindows is how far ahead the trend is trusted. Steady growth raises the alarm at
	// 5/(5+6) of the way to the limit.
	alarmWindows = 6
	// peakWindows is how far ahead Peak looks when the time limit is further or unknown.
	peakWindows = 4 * windows
	// maxSpeedUp bounds how much faster each window may be expected to grow than the last.
	maxSpeedUp = 1.2
	margin     = 1.1
	// trendHolds is the chance that a trusted trend reaches the limit. It is never near 1, since a
	// caching allocator fills what it may have and then frees.
	trendHolds = 2.0 / 3
)

// Forecast is what the trend leads to.
type Forecast struct {
	// PeakBytes is the expected peak plus 10%, at the time limit or after five times the job's
	// age, whichever is sooner.
	PeakBytes uint64
	// TimeToOverflow is nil if the trend does not pass the limit in that time.
	TimeToOverflow *time.Duration
	// Near says that the overflow is close enough for the trend to be trusted, and so worth a warning.
	Near bool
}

// point is the most memory used up to a time.
type point struct {
	at   time.Duration
	peak float64
}

// Tracker follows one job. The zero value is ready.
type Tracker struct {
	// WarmUp is how long it watches before it may raise the alarm; DefaultWarmUp if 0.
	WarmUp time.Duration

	points  []point
	spacing time.Duration // the least time between points
	latest  point

	lastRise     time.Duration // when the peak last rose
	longestPause time.Duration // between two rises
}

// Add takes a sample, about once a second. It ignores those before the job first uses the GPU,
// and those out of order.
func (t *Tracker) Add(elapsed time.Duration, bytes uint64) {
	started := len(t.points) > 0
	if !started && bytes == 0 || started && elapsed <= t.latest.at {
		return
	}
	if float64(bytes) > t.latest.peak {
		if started {
			t.longestPause = max(t.longestPause, elapsed-t.lastRise)
		}
		t.lastRise = elapsed
	}
	t.latest = point{elapsed, max(t.latest.peak, float64(bytes))}
	if started && elapsed-t.points[len(t.points)-1].at < t.spacing {
		return
	}
	if len(t.points) == maxPoints {
		for i := range maxPoints / 2 {
			t.points[i] = t.points[2*i]
		}
		t.points = t.points[:maxPoints/2]
		t.spacing = t.age() / (maxPoints / 2)
	}
	t.points = append(t.points, t.latest)
}

func (t *Tracker) age() time.Duration { return t.latest.at - t.points[0].at }

// Forecast reports true when it is confident that the job will pass limit within the time that
// remains to it, and a restart now is cheaper than that failure. A remaining time of 0 or less means unknown.
func (t *Tracker) Forecast(limit uint64, remaining time.Duration) (Forecast, bool) {
	forecast := Forecast{PeakBytes: withMargin(t.latest.peak)}
	warmUp := cmp.Or(t.WarmUp, DefaultWarmUp)
	if len(t.points) == 0 || t.age() < warmUp {
		return forecast, false
	}
	gain, speedUp, growing := t.trend()
	if !growing {
		return forecast, false
	}
	window := float64(t.age()) / windows
	horizon := float64(peakWindows)
	if remaining > 0 {
		horizon = min(horizon, float64(remaining)/window)
	}
	level, overflow := t.latest.peak, math.Inf(1)
	for ahead := 0.0; ahead < horizon; ahead++ {
		if ahead >= alarmWindows {
			speedUp = min(speedUp, 1)
		}
		gain *= speedUp
		next := level + gain*min(1, horizon-ahead)
		if next > float64(limit) {
			overflow = min(overflow, ahead+max(0, float64(limit)-level)/gain)
		}
		level = next
	}
	forecast.PeakBytes = withMargin(level)
	if !math.IsInf(overflow, 1) {
		forecast.TimeToOverflow = new(time.Duration(overflow * window))
	}
	forecast.Near = overflow <= alarmWindows
	return forecast, forecast.Near && restartPays(t.age(), *forecast.TimeToOverflow, warmUp)
}

// restartPays compares the time that a restart now is sure to lose with the time that a failure may lose.
// Leaving the node and coming back to the GPU is taken to cost half of the warm-up.
func restartPays(age, timeToOverflow, warmUp time.Duration) bool {
	return float64(age+warmUp/2) <= trendHolds*float64(age+timeToOverflow)
}

// trend gives the bytes gained in the last window, and the factor by which the gain changes from
// one window to the next. Growth counts only if the peak rose in every window, has not now
// paused for longer than ever before, and is not mostly one jump.
func (t *Tracker) trend() (gain, speedUp float64, growing bool) {
	if t.latest.at-t.lastRise > t.longestPause {
		return 0, 0, false
	}
	var peaks, times, count, first, last [windows]float64
	var jump float64
	previous, perWindow := t.points[0].peak, windows/float64(t.age())
	for _, p := range t.points {
		at := float64(p.at-t.points[0].at) * perWindow
		w := min(int(at), windows-1)
		if count[w] == 0 {
			first[w] = previous
		}
		if w > 0 {
			jump = max(jump, p.peak-previous)
		}
		peaks[w] += p.peak
		times[w] += at
		count[w]++
		last[w], previous = p.peak, p.peak
	}
	if 2*jump > last[windows-1]-first[1] {
		return 0, 0, false
	}
	var gains []float64
	for w := 1; w < windows; w++ {
		if last[w] <= first[w] {
			return 0, 0, false
		}
		if w > 1 {
			// Samples fall unevenly, so two windows' means are not exactly one window apart.
			apart := times[w]/count[w] - times[w-1]/count[w-1]
			gains = append(gains, (peaks[w]/count[w]-peaks[w-1]/count[w-1])/apart)
		}
	}
	speedUp, growing = speedUpOf(gains[0], gains[1], gains[2], last[windows-1]-first[windows-1])
	return gains[2], speedUp, growing
}

// speedUpOf judges three gains from one window's mean to the next, and the gain within the last window.
// A cache that fills follows an S, which must not be carried on from its steep part.
func speedUpOf(early, middle, late, latest float64) (speedUp float64, lasting bool) {
	const (
		steepest = 2.1  // Growth with the square of time doubles its gain; only the foot of an S does more.
		rising   = 1.05 // Less than this is noise,
		falling  = 0.8  // and so is more than this.
	)
	slowsNow := latest < late
	if late > steepest*early || middle > rising*early && slowsNow {
		return 0, false
	}
	speedUp = min(math.Sqrt(late/early), maxSpeedUp)
	if late < falling*middle && slowsNow {
		speedUp = min(speedUp, late/middle)
	}
	return speedUp, true
}

func withMargin(bytes float64) uint64 { return uint64(min(bytes*margin, math.MaxInt64)) }
