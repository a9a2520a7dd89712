package cosched

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"cotenant/agent/config"
	"cotenant/agent/pack/forecast"
	"cotenant/agent/pack/outlook"
	"cotenant/agent/pack/profile"
	"cotenant/agent/pack/speed"
	"cotenant/agent/share"
)

// MIGAdvice is how many GPUs of one model to keep in MIG mode for the next period. Demand is in GPUs.
type MIGAdvice struct {
	Model    string  `json:"gpu_name"`
	GPUs     int     `json:"gpus_seen"`
	InMIG    int     `json:"gpus_in_mig_mode"` // judged by each GPU's latest job
	Keep     int     `json:"keep_in_mig_mode"`
	Forecast float64 `json:"estimated_peak_demand"`
	Error    float64 `json:"typical_error"`
	Periods  int     `json:"periods"`
	Asked    int     `json:"runs_that_asked"`
	Gain     int     `json:"runs_estimated_to_gain"`
}

// demandStep is a rise or fall in the demand for instances.
type demandStep struct {
	at   time.Time
	gpus float64
}

// AdviseMIG forecasts each model's peak demand for instances from its runs up to now. A run counts,
// from its submission, if it asked for MIG, if the site's mode is mig, or if the speed model would
// choose a slice for it among the share jobs that ran then. Merely having been put on one is no demand.
func AdviseMIG(runs []share.Run, cfg config.Config, model speed.Model, period time.Duration, now time.Time) []MIGAdvice {
	byModel := map[string][]share.Run{}
	for _, run := range runs {
		if len(run.Allocations) > 0 {
			name := cmp.Or(run.Allocations[0].GPUName, run.Allocations[0].GPUType)
			byModel[name] = append(byModel[name], run)
		}
	}
	all := []MIGAdvice{}
	for _, name := range slices.Sorted(maps.Keys(byModel)) {
		runs := byModel[name]
		slices.SortStableFunc(runs, func(a, b share.Run) int { return a.Start.Compare(b.Start) })
		advice, inMIG := MIGAdvice{Model: name}, map[string]bool{}
		var ends []time.Time // when each share job ended
		for _, run := range runs {
			for _, held := range run.Allocations {
				inMIG[held.GPUUUID] = held.Mode == share.MIG
			}
			if isShare(run) {
				ends = append(ends, *cmp.Or(run.End, &now))
			}
		}
		slices.SortFunc(ends, time.Time.Compare)
		var changes []demandStep
		for started, run := range slices.DeleteFunc(slices.Clone(runs), func(run share.Run) bool { return !isShare(run) }) {
			ended, _ := slices.BinarySearchFunc(ends, run.Start.Add(1), time.Time.Compare)
			switch {
			case run.Request.Mode == share.MIG || cfg.Mode == share.MIG && leftToUs(run):
				advice.Asked++
			case gainsOnSlice(run, cfg, model, max(started-ended, 0)/len(inMIG)):
				advice.Gain++
			default:
				continue
			}
			part := run.Allocations[0].Share
			changes = append(changes, demandStep{cmp.Or(run.Submit, run.Start), part}, demandStep{*cmp.Or(run.End, &now), -part})
		}
		for uuid, mig := range inMIG {
			if uuid != "" {
				advice.GPUs++
			}
			if uuid != "" && mig {
				advice.InMIG++
			}
		}
		var f forecast.Forecaster
		for _, peak := range peaks(changes, runs[0].Start, now, period) {
			f.Add(peak)
			advice.Periods++
		}
		advice.Forecast, _ = f.Next()
		advice.Error, advice.Keep = f.Margin(), f.GPUsToKeep(advice.GPUs)
		all = append(all, advice)
	}
	return all
}

func isShare(run share.Run) bool {
	return run.Allocations[0].GRES != "gpu" && !run.HasNote(share.NoteRefused)
}

func leftToUs(run share.Run) bool { return cmp.Or(run.Request.Mode, share.Auto) == share.Auto }

// gainsOnSlice supposes that the other jobs were like this one.
func gainsOnSlice(run share.Run, cfg config.Config, model speed.Model, jobsPerGPU int) bool {
	part := run.Allocations[0].Share
	if !leftToUs(run) || part <= 0 || part > 0.5 {
		return false
	}
	var book profile.Book
	book.Add(run)
	known := book.Lookup(profile.IdentityOf(run.Job))
	const mostNeighbours = 6
	company := outlook.Outlook{JobsPerGPU: min(jobsPerGPU, mostNeighbours), TypicalBusy: known.Load(model).Busy}
	_, better := company.OnSlice(model, known, part, plainModes(cfg.MPS)...)
	return better
}

// peaks gives the highest demand in each period, oldest first. The last period ends now.
func peaks(changes []demandStep, first, now time.Time, period time.Duration) []float64 {
	slices.SortFunc(changes, func(a, b demandStep) int { return cmp.Or(a.at.Compare(b.at), cmp.Compare(a.gpus, b.gpus)) })
	var level float64
	var all []float64
	for end := now.Add(-now.Sub(first).Truncate(period)); !end.After(now); end = end.Add(period) {
		peak := level
		for ; len(changes) > 0 && changes[0].at.Before(end); changes = changes[1:] {
			level += changes[0].gpus
			peak = max(peak, level)
		}
		if end.After(first) {
			all = append(all, max(peak, 0))
		}
	}
	return all
}
