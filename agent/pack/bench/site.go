package main

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"cotenant/agent/pack/measured"
	"cotenant/agent/pack/replay"
)

// The parts of jobs that alternate between active and idle spells.
const usualIntermittent, lowIntermittent = 0.4, 0.1

// arrivalsFile takes a bare name to be one of the published files, unless there is such a file here.
func arrivalsFile(dir string) string {
	name := cmp.Or(*siteJobs, "cluster09.csv")
	if _, err := os.Stat(*siteJobs); err != nil && name == filepath.Base(name) {
		return filepath.Join(dir, "itp-jobs", name)
	}
	return name
}

func readWorkload(dir, arrivals string) (w replay.Workload, err error) {
	var busyErr, memoryErr error
	w = replay.Workload{Intermittent: usualIntermittent, FirstSeed: *firstSeed, Seeds: *siteSeeds}
	w.Arrivals, err = measured.ReadArrivals(arrivals)
	w.Busy, busyErr = measured.ReadDistribution(filepath.Join(dir, "utilization-cdfs"), "philly", "gpu_util")
	w.Memory, memoryErr = measured.ReadDistribution(filepath.Join(dir, "utilization-cdfs"), "seren", "gpu_memory")
	return w, cmp.Or(err, busyErr, memoryErr)
}

func compareRows(w replay.Workload, rows ...string) (*replay.Trial, replay.Report, error) {
	trial, err := w.Draw()
	if err != nil {
		return nil, replay.Report{}, err
	}
	result, err := trial.Compare(rows...)
	return trial, result, err
}

// siteFigures is what scripts read of bench-site.
type siteFigures struct {
	Basis      string         `json:"basis"`
	Jobs       int            `json:"jobs"`
	GPUs       int            `json:"gpus"`
	Whole      float64        `json:"whole_s"`
	Stock      float64        `json:"stock_s"`
	Policy     float64        `json:"policy_s"`
	Perfect    float64        `json:"stock_with_exact_requests_s"`
	PolicyGPUs *float64       `json:"policy_gpus_for_stock_s"`
	Shrunk     *replay.Shrunk `json:"shrunk"`
}

func benchSite(dir string, r *report) error {
	w, err := readWorkload(dir, arrivalsFile(dir))
	if err != nil {
		return err
	}
	rows := []string{replay.Whole, replay.Stock, replay.NoPolicy, replay.OneGPUAuto, replay.OneGPUExact, replay.StockExact, replay.CotenantExact}
	if w.MISO, err = measured.ReadMISO(filepath.Join(dir, "miso-a100")); err == nil {
		rows = append(rows, replay.StockMPS, replay.OneGPUAutoMPS)
	} else if !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	trial, result, err := compareRows(w, rows...)
	if err != nil {
		return err
	}
	stock, policy := result.Result(replay.Stock), result.Result(replay.OneGPUAuto)
	gpus, err := trial.GPUsFor(policy, stock.Completion)
	if err != nil {
		return err
	}
	r.heading(fmt.Sprintf("Site workload (simulated, partly synthetic): %d jobs of %s on %d GPUs, %d seeds", result.Jobs, filepath.Base(arrivalsFile(dir)), result.GPUs, result.Traces))
	r.note("%-36s %-7s %10s %8s  %s", "", "Slurm", "completion", "wait", "sooner than stock shards")
	for _, row := range result.Results {
		r.note("%-36s %-7s %8.0f s %6.0f s  %s", row.Policy, map[bool]string{true: "spreads", false: "packs"}[row.IsSpread], row.Completion, row.Wait, gainOf(result, row.Policy, replay.Stock))
	}
	if w.MISO == nil {
		r.note("The rows with MPS are left out, since %s has no miso-a100.", dir)
	} else {
		r.note("With MPS on both sides, one_gpu: auto is %s sooner.", gainOf(result, replay.OneGPUAutoMPS, replay.StockMPS))
	}
	r.atLeast("% sooner with one_gpu: auto than on stock shards", 100*(1-policy.Completion/stock.Completion), 10)
	if gpus != nil {
		r.atLeast(fmt.Sprintf("%% fewer GPUs for the same completion time (%.1f)", *gpus), 100*(1-*gpus/float64(result.GPUs)), 10)
	}
	r.shrunk(*policy.Shrunk)
	r.assumptions(result)
	r.forScripts = siteFigures{
		Basis: result.Basis, Jobs: result.Jobs, GPUs: result.GPUs, Whole: result.Result(replay.Whole).Completion, Stock: stock.Completion,
		Policy: policy.Completion, Perfect: result.Result(replay.StockExact).Completion, PolicyGPUs: gpus, Shrunk: policy.Shrunk,
	}
	return nil
}

func (r *report) shrunk(s replay.Shrunk) {
	r.atMost(fmt.Sprintf("of %d jobs that were shrunk: lost or timed out", s.Jobs), float64(s.Lost+s.TimedOut), 0)
	r.atMost("% of them that ran twice", 100*float64(s.RunTwice)/float64(max(s.Jobs, 1)), 6)
}

// benchClusters shows how far the gain rests on one cluster's arrivals, and on the two weakest assumptions.
func benchClusters(dir string, r *report) error {
	type variant struct {
		name, file             string
		intermittent, lostGaps float64
	}
	own := arrivalsFile(dir)
	variants := []variant{{"few jobs have idle spells", own, lowIntermittent, 0}, {"dear switches", own, usualIntermittent, dearLostGaps}}
	files, _ := filepath.Glob(filepath.Join(dir, "itp-jobs", "*.csv"))
	for _, file := range files {
		if file != own {
			variants = append(variants, variant{filepath.Base(file), file, usualIntermittent, 0})
		}
	}
	r.heading("Other site workloads (simulated, partly synthetic): % sooner with one_gpu: auto than on stock shards")
	for _, v := range variants {
		w, err := readWorkload(dir, v.file)
		if err != nil {
			return err
		}
		w.Intermittent, w.LostGaps = v.intermittent, v.lostGaps
		_, result, err := compareRows(w, replay.Stock, replay.OneGPUAuto)
		if err != nil {
			return err
		}
		gain, _ := result.Gain(replay.OneGPUAuto, replay.Stock)
		r.atLeast(fmt.Sprintf("%s, on %d GPUs: %s", v.name, result.GPUs, gainOf(result, replay.OneGPUAuto, replay.Stock)), 100*gain, 0)
		r.shrunk(*result.Result(replay.OneGPUAuto).Shrunk)
	}
	return nil
}

func benchBacklog(dir string, r *report) error {
	w, err := readWorkload(dir, arrivalsFile(dir))
	if err != nil {
		return err
	}
	for _, w.Intermittent = range []float64{usualIntermittent, lowIntermittent} {
		_, result, err := compareRows(w, replay.NoPolicy, replay.Preemptible, replay.Guests)
		if err != nil {
			return err
		}
		r.heading(fmt.Sprintf("Site workload with a backlog (simulated, partly synthetic): %d GPUs, and %.0f%% of jobs have idle spells", result.GPUs, 100*w.Intermittent))
		for _, row := range result.Results[1:] {
			work := row.Guests
			r.note("%-28s %.1f%% more work, %.1f points of it on held GPUs; %.0f finished, %.0f times sent away; owners end %s sooner",
				row.Policy, 100*work.Hours/work.OwnerHours, 100*work.OnHeld/work.OwnerHours, work.Finished, work.SentAway, gainOf(result, row.Policy, replay.NoPolicy))
		}
		work, stock := result.Result(replay.Guests).Guests, result.Result(replay.Preemptible).Guests
		r.note("In all, %.1f%% more work is done with guests than with the same backlog preempted, which stock Slurm can do.",
			100*((work.OwnerHours+work.Hours)/(stock.OwnerHours+stock.Hours)-1))
		gain, _ := result.Gain(replay.Guests, replay.NoPolicy)
		r.atLeast("% more GPU work done, by guests that finished", 100*work.Hours/work.OwnerHours, 100.0/3)
		r.atMost("% by which the owners' jobs complete later", -100*gain, 2)
	}
	return nil
}
