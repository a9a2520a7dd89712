package main

import (
	"cmp"
	"errors"
	"fmt"
	"math"

	"github.com/spf13/cobra"

	"cotenant/agent/pack/measured"
	"cotenant/agent/pack/replay"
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
	pools           []string
	gpuMemory       string
	busy, jobMemory string
}

func simulateReplayCommand() *cobra.Command {
	var f replayFlags
	cmd := &cobra.Command{
		Use:   "replay --from SACCT_DUMP | --data DIR",
		Short: "Replay jobs in time on whole GPUs, on stock shards and with cotenant",
		Long: `Replay jobs in time on whole GPUs, on stock Slurm's shards and with cotenant's policies.

--from replays your own jobs, and says how many GPUs would do with each policy. A job can share only if
it is known how busy it kept its GPU and how much memory it took: from cotenant's records (observe_only
makes them), from Slurm's or jobstats' figures, or from what you assume.
Each partition and type of GPU is a pool of its own. A pool has the most GPUs that its jobs held at
once, unless --pool or --gpus says otherwise.

--data replays the published MISO measurements: see docs/packing.md for the files.`,
		Example: `  sacct -a -P -S now-30days -o ALL > jobs.txt
  cotenant simulate replay --from jobs.txt --assume-busy 40% --assume-memory 20G --html gain.html
  cotenant simulate replay --from jobs.txt --gpus-per-node 4 --pool gpu/a100=64 --pool gpu/v100=16:32G`,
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
	flags.StringVar(&f.gpuMemory, "gpu-memory", "80G", "with --from: the `SIZE` of one GPU, where it was not recorded")
	flags.StringArrayVar(&f.pools, "pool", nil, "with --from: a pool's GPUs and their size, as `NAME=GPUS[:SIZE]`; may be repeated")
	flags.StringVar(&f.data, "data", "", "the `DIR` of MISO's measurements")
	flags.IntVar(&f.seeds, "seeds", 20, "with --data: replay `N` traces")
	flags.Uint64Var(&f.seed, "seed", 1, "with --data: the first trace's seed `N`")
	flags.Float64Var(&f.interval, "interval", 0, "with --data: mean `SECONDS` between arrivals (default: so that whole GPUs give the paper's figure)")
	flags.IntVar(&f.gpus, "gpus", 0, "`N` GPUs in the cluster, divided among its pools by their use (default: the most that the dump held at once, or 8)")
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
	case f.gpus > 0 && len(f.pools) > 0:
		return errors.New("--gpus and --pool both give the number of GPUs: leave one out")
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
		idle, other = []string{"assume-busy", "assume-memory", "gpu-memory", "shards-per-gpu", "pool"}, "--from"
	}
	for _, name := range idle {
		if cmd.Flags().Changed(name) {
			return fmt.Errorf("--%s applies only with %s: leave it out", name, other)
		}
	}
	return nil
}

func (f *replayFlags) nodesFor(gpus int) int { return (gpus + f.perNode - 1) / f.perNode }

func (f *replayFlags) replayMISO(*cobra.Command) (replay.Report, error) {
	data, err := measured.ReadMISO(f.data)
	if err != nil {
		return replay.Report{}, fmt.Errorf("--data: %w", err)
	}
	return replay.MISO(data, replay.Experiment{Nodes: f.nodesFor(cmp.Or(f.gpus, 8)), GPUsPerNode: f.perNode, FirstSeed: f.seed, Seeds: f.seeds, Interval: f.interval})
}
