package main

import (
	"maps"
	"path/filepath"
	"slices"
	"time"

	"cotenant/agent/growth"
	"cotenant/agent/growth/growthtest"
	"cotenant/agent/pack/table"
	"cotenant/agent/share"
)

func benchGrowth(dir string, r *report) error {
	const curves = 1000
	percent := func(f growthtest.Family) float64 {
		return 100 * float64(f.Alarms(growthtest.EvaluationSeed, curves)) / curves
	}
	meaning := map[bool]string{true: "caught in the first half", false: "restarted for nothing"}
	r.heading("Growth forecast (simulated): 1,000 synthetic curves a family")
	percents := map[bool][]float64{}
	for _, family := range growthtest.Families {
		alarms := percent(family)
		r.note("%-20s %5.1f%% %s", family.Name, alarms, meaning[family.Overflows])
		if !family.Hard || !family.Overflows {
			percents[family.Overflows] = append(percents[family.Overflows], alarms)
		}
	}
	r.atLeast("% of steady overflows caught in the first half", mean(percents[true]), 85)
	r.atMost("% of false restarts, in all families that level off", mean(percents[false]), 10)
	for _, family := range growthtest.Unseen {
		r.note("%-20s %5.1f%% %s (a shape that was not tuned on)", family.Name, percent(family), meaning[false])
	}
	return benchRealGrowth(filepath.Join(dir, "uio-ml-node", "samples.csv"), r)
}

type memorySample struct {
	at    time.Duration
	bytes uint64
}

// benchRealGrowth gives each recorded job limits from half to twice its own peak.
func benchRealGrowth(path string, r *report) error {
	t, err := table.Open(path, "time_s", "job", "gpu_memory_mib")
	if err != nil {
		return err
	}
	jobs, peaks := map[string][]memorySample{}, map[string]uint64{}
	for _, row := range t.Rows {
		job, sample := row.Text("job"), memorySample{time.Duration(row.Int("time_s", 0, 1e9)) * time.Second, uint64(row.Int("gpu_memory_mib", 0, 1e9)) * share.MiB}
		jobs[job], peaks[job] = append(jobs[job], sample), max(peaks[job], sample.bytes)
	}
	var fitting, wrong, overflowing, caught int
	var wasted, saved time.Duration
	for _, job := range slices.Sorted(maps.Keys(jobs)) {
		for _, percent := range []uint64{50, 70, 80, 90, 95, 99, 101, 105, 110, 125, 150, 200} {
			switch restart, failure, fails := firstRestart(jobs[job], peaks[job]*percent/100); {
			case !fails && restart > 0:
				fitting, wrong, wasted = fitting+1, wrong+1, wasted+restart
			case !fails:
				fitting++
			case restart > 0:
				overflowing, caught, saved = overflowing+1, caught+1, saved+failure-restart
			case failure > 0:
				overflowing++
			}
		}
	}
	r.note("On %d real jobs, %d of %d limits that hold cause a restart, which wastes %v.", len(jobs), wrong, fitting, wasted)
	r.note("Of %d limits that are passed after the first sample, %d are foreseen, which saves %v.", overflowing, caught, saved)
	return t.Err()
}

// firstRestart gives times from the first sample. The restart's is 0 if none comes before the failure or the end.
func firstRestart(samples []memorySample, limit uint64) (restart, failure time.Duration, fails bool) {
	var tracker growth.Tracker
	var warned bool // The agent decides on a restart once, when it warns.
	for _, sample := range samples {
		age := sample.at - samples[0].at
		if sample.bytes > limit {
			return restart, age, true
		}
		tracker.Add(age, sample.bytes)
		forecast, pays := tracker.Forecast(limit, 0)
		if pays && !warned {
			restart = age
		}
		warned = warned || forecast.Near
	}
	return restart, 0, false
}

func mean(values []float64) (mean float64) {
	for _, value := range values {
		mean += value / float64(len(values))
	}
	return mean
}
