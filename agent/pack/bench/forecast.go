package main

import (
	"fmt"
	"path/filepath"
	"slices"

	"cotenant/agent/pack/forecast"
	"cotenant/agent/pack/forecast/forecasttest"
	"cotenant/agent/pack/measured"
)

const hour = 3600

func benchForecast(dir string, r *report) error {
	r.heading("Forecasts: RMSE over that of the best fixed EWMA, on the worst series")
	for _, kind := range forecasttest.Kinds {
		var worst float64
		for seed := range uint64(20) {
			worst = max(worst, forecast.Regret(kind.Series(seed, 1000)))
		}
		r.atMost(kind.Name+" (synthetic, 20 series of 1,000)", worst, 1.03)
	}
	var short float64
	for _, kind := range forecasttest.Kinds {
		for seed := range uint64(20) {
			short = max(short, forecast.Regret(kind.Series(seed, 200)))
		}
	}
	r.atMost("all of those, cut to 200 points", short, 1.03)
	dir = filepath.Join(dir, "itp-jobs")
	clusters, _ := filepath.Glob(filepath.Join(dir, "cluster*.csv"))
	if len(clusters) == 0 {
		return fmt.Errorf("%s has no cluster*.csv", dir)
	}
	var days, covered, kept, peaks float64
	for _, step := range []float64{hour / 12, hour, 6 * hour} {
		var worst float64
		for _, cluster := range clusters {
			series, err := measured.ReadDemand(dir, filepath.Base(cluster), step)
			if err != nil {
				return err
			}
			worst = max(worst, forecast.Regret(series))
			if step != hour {
				continue
			}
			var daily forecast.Forecaster
			total := slices.Max(series)
			for day := range slices.Chunk(series, 24) {
				if _, known := daily.Next(); known {
					keep := float64(daily.GPUsToKeep(int(total)))
					days, kept, peaks = days+1, kept+keep, peaks+total
					if keep >= slices.Max(day) {
						covered++
					}
				}
				daily.Add(slices.Max(day))
			}
		}
		r.atMost(fmt.Sprintf("GPU demand of %d real clusters, every %.0f minutes", len(clusters), step/60), worst, 1.03)
	}
	r.note("GPUs to keep, advised daily: enough on %.0f%% of days, with %.0f%% of the GPUs that the highest peak needs", 100*covered/days, 100*kept/peaks)
	return nil
}
