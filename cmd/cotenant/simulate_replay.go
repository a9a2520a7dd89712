package main

import (
	"cmp"
	"errors"
	"fmt"
	"math"

	"github.com/spf13/cobra"

	"cotenant/agent/pack/measured"
	"cotenant/agent/pack/plot"
	"cotenant/agent/pack/replay"
	"cotenant/cmd/text"
)

const (
	maxReplayGPUs  = 4096
	maxReplaySeeds = 1000
)

type replayFlags struct {
	data            string
	gpus, perNode   int
	seeds           int
	seed            uint64
	interval        float64
	source          sourceFlags
	gpuMemory       string
	busy, jobMemory string
}

func simulateReplayCommand() *cobra.Command {
	var f replayFlags
	cmd := &cobra.Command{
		Use:   "replay --from SACCT_DUMP | --data DIR",
		Short: "Replay jobs in time on whole GPUs, on stock shards and with cotenant",
		Long: `Replay jobs in time on whole GPUs, on stock Slurm's shards and with cotenant's policies.

--from replays your own jobs. A job can share only if its busy share and memory peak are known, from
cotenant's records (observe_only makes them) or Slurm's gres/gpuutil, or are assumed.
--data replays the published MISO measurements: see docs/packing.md for the files.`,
		Example: `  sacct -a -P -S now-30days -o ALL > jobs.txt
  cotenant simulate replay --from jobs.txt --assume-busy 40% --assume-memory 20G --html gain.html`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if err := f.check(cmd); err != nil {
				return err
			}
			run := f.replaySite
			if f.data != "" {
				run = f.replayMISO
			}
			report, err := run(cmd)
			if err != nil {
				return err
			}
			return showSimulation(cmd, report, replayPage(report))
		},
	}
	f.source.add(cmd)
	flags := cmd.Flags()
	flags.StringVar(&f.busy, "assume-busy", "", "with --from: the busy share of jobs that have none recorded, as a `PERCENT`")
	flags.StringVar(&f.jobMemory, "assume-memory", "", "with --from: the GPU memory of jobs that have none recorded, as a `SIZE`")
	flags.StringVar(&f.gpuMemory, "gpu-memory", "80G", "with --from: the `SIZE` of one GPU")
	flags.StringVar(&f.data, "data", "", "the `DIR` of MISO's measurements")
	flags.IntVar(&f.seeds, "seeds", 20, "with --data: replay `N` traces")
	flags.Uint64Var(&f.seed, "seed", 1, "with --data: the first trace's seed `N`")
	flags.Float64Var(&f.interval, "interval", 0, "with --data: mean `SECONDS` between arrivals (default: so that whole GPUs give the paper's figure)")
	flags.IntVar(&f.gpus, "gpus", 0, "`N` GPUs in the cluster (default: the most that the dump held at once, or 8)")
	flags.IntVar(&f.perNode, "gpus-per-node", 2, "`N` GPUs in each node; the cluster is rounded up to whole nodes")
	addSimulationFlags(cmd)
	return cmd
}

func (f *replayFlags) check(cmd *cobra.Command) error {
	switch {
	case (f.data == "") == (f.source.from == ""):
		return errors.New("name the jobs to replay, with either --from SACCT_DUMP or --data DIR")
	case f.gpus < 0 || f.gpus > maxReplayGPUs || f.gpus == 0 && cmd.Flags().Changed("gpus"):
		return fmt.Errorf("--gpus must be from 1 to %d", maxReplayGPUs)
	case f.perNode < 1 || f.perNode > 64:
		return errors.New("--gpus-per-node must be from 1 to 64")
	case f.seeds < 1 || f.seeds > maxReplaySeeds:
		return fmt.Errorf("--seeds must be from 1 to %d", maxReplaySeeds)
	case math.IsNaN(f.interval) || f.interval < 0 || f.interval > 1e6:
		return errors.New("--interval must be from 0 to 1000000 seconds")
	case f.source.shardsPerGPU > 1000:
		return errors.New("--shards-per-gpu must be from 1 to 1000")
	}
	idle, other := []string{"seeds", "seed", "interval"}, "--data"
	if f.data != "" {
		idle, other = []string{"assume-busy", "assume-memory", "gpu-memory", "shards-per-gpu"}, "--from"
	}
	for _, name := range idle {
		if cmd.Flags().Changed(name) {
			return fmt.Errorf("--%s applies only with %s: leave it out", name, other)
		}
	}
	return nil
}

func (f *replayFlags) nodes(defaultGPUs int) int {
	return (cmp.Or(f.gpus, defaultGPUs) + f.perNode - 1) / f.perNode
}

func (f *replayFlags) replayMISO(*cobra.Command) (replay.Report, error) {
	data, err := measured.ReadMISO(f.data)
	if err != nil {
		return replay.Report{}, fmt.Errorf("--data: %w", err)
	}
	return replay.MISO(data, replay.Experiment{Nodes: f.nodes(8), GPUsPerNode: f.perNode, FirstSeed: f.seed, Seeds: f.seeds, Interval: f.interval})
}

func replayPage(report replay.Report) plot.Page {
	ours, spread := report.Result(replay.Cotenant), report.Result(replay.Spread)
	page := plot.Page{
		Title: "What sharing GPUs would give (simulated)",
		Lead: fmt.Sprintf("Simulated, %s on %s: with cotenant the mean completion time is %s stock shards that are spread, %s stock first fit and %s whole GPUs. The 95th-percentile slowdown is %.2f, against %.2f when spread.",
			text.Count(report.Jobs, "job"), text.Count(report.GPUs, "GPU"),
			gainOver(report, replay.Spread), gainOver(report, replay.FirstFit), gainOver(report, replay.Whole), ours.Slowdown, spread.Slowdown),
		Headings:    []string{"POLICY", "COMPLETION", "WAIT", "P95 SLOWDOWN", "GPU-HOURS", "KWH", "OUT OF MEMORY"},
		Assumptions: report.Assumptions,
	}
	if spread.Shared == 0 {
		page.Lead = fmt.Sprintf("Simulated: none of the %s can share a GPU, as far as is known. For jobs with no record of their use, try --assume-busy and --assume-memory.",
			text.Count(report.Jobs, "job"))
	}
	if spread.Shared > 0 && report.Result(replay.Whole).Wait < 1 {
		page.Lead += " Hardly a job waits for a whole GPU at this size: try fewer --gpus to see how many would do."
	}
	bars := plot.Bars{Title: "Mean completion time (s)", Marked: replay.Cotenant}
	for _, r := range report.Results {
		page.Rows = append(page.Rows, []string{
			r.Policy, fmt.Sprintf("%.0f s", r.Completion), fmt.Sprintf("%.0f s", r.Wait), fmt.Sprintf("%.2f", r.Slowdown),
			fmt.Sprintf("%.1f", r.GPUHours), text.Or(r.Energy, func(kwh float64) string { return fmt.Sprintf("%.2f", kwh) }), fmt.Sprintf("%.0f", r.Refused),
		})
		bars.Labels, bars.Values = append(bars.Labels, r.Policy), append(bars.Values, r.Completion)
	}
	lines := plot.Lines{Title: "Slowdown: completion time over run time alone", X: "percentile of jobs"}
	for _, name := range []string{replay.Cotenant, replay.Spread, replay.FirstFit} {
		lines.Names, lines.Series = append(lines.Names, name), append(lines.Series, report.Result(name).Slowdowns[:96])
	}
	page.Bars, page.Lines = []plot.Bars{bars}, []plot.Lines{lines}
	return page
}

func gainOver(report replay.Report, other string) string {
	gain, margin := report.Gain(replay.Cotenant, other)
	amount := fmt.Sprintf("%.1f%%", 100*math.Abs(gain))
	if margin != nil {
		amount += fmt.Sprintf(" (±%.1f)", 100**margin)
	}
	switch {
	case math.Abs(gain) < 0.0005:
		return "the same as with"
	case gain < 0:
		return amount + " above"
	default:
		return amount + " below"
	}
}
