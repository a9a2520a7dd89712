package main

import (
	"cmp"
	"fmt"
	"math"
	"path/filepath"
	"strings"

	"cotenant/agent/pack/fill"
	"cotenant/agent/pack/measured"
	"cotenant/agent/pack/replay"
	"cotenant/agent/pack/table"
)

var podLists = []string{"default", "gpushare60", "gpushare100", "multigpu20", "cpu050", "gpuspec10"}

const nodeList = "openb_node_list_gpu_node.csv"

// published is the paper's mean over its seeds, by pod list and policy.
func published(dir string) (map[[2]string]float64, error) {
	t, err := table.Open(filepath.Join(dir, "expected_allocation.csv"), "workload", "sc_policy", "130")
	if err != nil {
		return nil, err
	}
	means, counts := map[[2]string]float64{}, map[[2]string]float64{}
	for _, row := range t.Rows {
		_, policy, _ := strings.Cut(strings.ToLower(row.Text("sc_policy")), "-")
		key := [2]string{strings.TrimPrefix(row.Text("workload"), "openb_pod_list_"), policy}
		counts[key]++
		means[key] += (row.Number("130", 0, 100) - means[key]) / counts[key]
	}
	return means, t.Err()
}

func benchFill(dir string, r *report) error {
	const firstFillSeed = 42
	dir = filepath.Join(dir, "alibaba-gpu-2023")
	nodes, err := fill.ReadNodes(filepath.Join(dir, nodeList))
	paper, paperErr := published(dir)
	if err := cmp.Or(err, paperErr); err != nil {
		return err
	}
	r.heading(fmt.Sprintf("Fill (simulated): %% of GPUs allocated at 130%% demand, mean of %d seeds", *fillSeeds))
	for _, list := range podLists {
		jobs, err := fill.ReadJobs(filepath.Join(dir, "openb_pod_list_"+list+".csv"))
		if err != nil {
			return err
		}
		for _, policy := range []string{"bestfit", "fgd", "cotenant"} {
			var mean float64
			for seed := range *fillSeeds {
				result, err := fill.Run(nodes, jobs, policy, firstFillSeed+seed)
				if err != nil {
					return err
				}
				mean += result.Allocated / float64(*fillSeeds)
			}
			if policy == "cotenant" {
				r.atLeast(list+": cotenant, against the published FGD", mean, paper[[2]string{list, "fgd"}])
				continue
			}
			theirs := paper[[2]string{list, policy}]
			r.atMost(fmt.Sprintf("%s: %s gives %.2f; distance from the published %.2f", list, policy, mean, theirs), math.Abs(mean-theirs), 0.5)
		}
	}
	return nil
}

func benchReplay(dir string, r *report) error {
	data, err := measured.ReadMISO(filepath.Join(dir, "miso-a100"))
	if err != nil {
		return err
	}
	result, err := replay.MISO(data, replay.Experiment{Nodes: 4, GPUsPerNode: 2, FirstSeed: *firstSeed, Seeds: 20})
	if err != nil {
		return err
	}
	r.heading("MISO's workloads (simulated): % by which the mean completion time is lower, over 20 seeds")
	for _, pair := range [][2]string{
		{replay.Spread, replay.Whole}, {replay.CotenantExact, replay.Spread}, {replay.Cotenant, replay.Spread},
		{replay.NoHistory, replay.Spread}, {replay.FirstRun, replay.Spread}, {replay.CotenantMPS, replay.SpreadMPS}, {replay.Oracle, replay.SpreadMPS},
	} {
		r.note("%-42s %s than %s", pair[0], gainOf(result, pair[0], pair[1]), pair[1])
	}
	tuned := min(result.Result(replay.Spread).Completion, result.Result(replay.FirstFit).Completion)
	r.atMost("% later than tuned stock shards, with no history and first_run: 25%", 100*(result.Result(replay.FirstRun).Completion/tuned-1), 3)
	for _, row := range result.Results {
		r.note("%-42s %5.0f s  p95 slowdown %5.2f  %.2f kWh  %4.1f restarts", row.Policy, row.Completion, row.Slowdown, *row.Energy, row.Refused)
	}
	r.assumptions(result)
	return nil
}

// gainOf has the 95% interval over the traces, if there are several.
func gainOf(report replay.Report, policy, over string) string {
	gain, margin := report.Gain(policy, over)
	if margin == nil {
		return fmt.Sprintf("%5.2f%%", 100*gain)
	}
	return fmt.Sprintf("%6.2f%% (+/- %.2f)", 100*gain, 100**margin)
}

func (r *report) assumptions(of replay.Report) {
	for _, assumption := range of.Assumptions {
		r.note("- %s", assumption)
	}
}
