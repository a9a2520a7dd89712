package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"cotenant/agent/slurm"
	"cotenant/cmd/fleet"
	"cotenant/cmd/internal/overview"
	"cotenant/cmd/report"
)

func reportCommand() *cobra.Command {
	var from sourceFlags
	var array bool
	cmd := &cobra.Command{
		Use:   "report [JOBID]",
		Short: "Show what a job held and used, and what to ask for next time",
		Long: `Show what a job held and used, what slowed it down, and the #SBATCH line to use next time.

JOBID is 41, 41_3, 41+1 or slurm-41.out; inside a job you may leave it out. A bare number is a raw
job id, also where it is an array's id too. The job may still be running. Of a requeued job, the
last run is shown.

With --array, or an id such as '41_*' or '41_[1-20]', it shows one report for all those tasks.`,
		Example:           "  cotenant report 41\n  cotenant report 41_3 --json\n  cotenant report --array 41",
		ValidArgsFunction: completeJobID,
		RunE: func(cmd *cobra.Command, args []string) error {
			ids, err := namedJobs("report", args, array)
			if err != nil {
				return err
			}
			source, done, err := from.open(cmd)
			if err != nil {
				return err
			}
			defer done()
			if len(ids) > 1 || ids[0].All {
				result, err := reportArray(cmd.Context(), source, ids)
				if err != nil {
					return err
				}
				return show(cmd, result, result.Draw)
			}
			runs, err := source.Find(cmd.Context(), ids[0])
			if err != nil {
				return err
			}
			result := report.New(runs)
			result.Waiting = waitForMIG(cmd.Context(), source, result.Job)
			result.Relate(source.Related(cmd.Context(), result.Job), time.Now())
			return show(cmd, result, result.Draw)
		},
	}
	cmd.Flags().BoolVar(&array, "array", false, "report on all the tasks of the job's array")
	from.add(cmd)
	addJSONFlag(cmd)
	return cmd
}

// waitForMIG asks slurmctld only about a running job of which nothing has been measured.
func waitForMIG(ctx context.Context, source *fleet.Source, job fleet.Job) fleet.Text {
	if source.Dump != nil || job.State != fleet.Running || job.JobID == nil || job.Usage().GPUBusy != nil {
		return ""
	}
	ctx, cancel := context.WithTimeout(ctx, queueTimeout)
	defer cancel()
	queue, _ := slurm.Client{BinDir: source.Site.SlurmBinDir}.List(ctx, fmt.Sprint(*job.JobID)) // The report can do without.
	for i := range queue {
		if queue[i].JobID == *job.JobID && overview.WaitsForMIG(&queue[i]) {
			return fleet.Text(queue[i].OurRemark())
		}
	}
	return ""
}

// namedJobs reads a command's argument: one job, or tasks of one array. With none, it is the job that the command runs in.
func namedJobs(command string, args []string, wholeArray bool) ([]fleet.ID, error) {
	own := os.Getenv("SLURM_JOB_ID")
	if wholeArray {
		own = cmp.Or(os.Getenv("SLURM_ARRAY_JOB_ID"), own)
	}
	if len(args) == 0 && own != "" {
		args = []string{own}
	}
	if len(args) != 1 {
		return nil, fmt.Errorf("%s takes one job id, as in `cotenant %[1]s 41`, unless it runs inside a job; `cotenant jobs` lists your jobs", command)
	}
	ids, err := fleet.ParseIDs(args[0])
	switch {
	case err != nil:
		return nil, err
	case slices.ContainsFunc(ids, func(id fleet.ID) bool { return id.Number != ids[0].Number }):
		return nil, fmt.Errorf("%s is for one job or one array: for several, use `cotenant jobs -j`", command)
	case wholeArray:
		return fleet.ParseIDs(fmt.Sprint(ids[0].Number, "_*"))
	default:
		return ids, nil
	}
}

func reportArray(ctx context.Context, source *fleet.Source, ids []fleet.ID) (report.Array, error) {
	var runs []fleet.Job
	if err := source.Each(ctx, fleet.Filter{IDs: ids, Running: true}, func(job fleet.Job) { runs = append(runs, job) }); err != nil {
		return report.Array{}, err
	}
	array, pending := fmt.Sprint(ids[0].Number), 0
	isPlain := slices.ContainsFunc(runs, func(job fleet.Job) bool { return job.DisplayID == array })
	if source.Dump == nil {
		ctx, cancel := context.WithTimeout(ctx, queueTimeout)
		defer cancel()
		queue, _ := slurm.Client{BinDir: source.Site.SlurmBinDir}.List(ctx, array) // Tasks that have run are reported without it.
		for _, row := range queue {
			if isPlain = isPlain || row.DisplayID == array; !row.Pending() {
				continue
			}
			runs = slices.DeleteFunc(runs, func(job fleet.Job) bool { return job.DisplayID == row.DisplayID }) // It has been requeued.
			if ids[0].All {
				pending += row.Tasks()
			} else {
				pending += len(slices.DeleteFunc(slices.Clone(ids), func(id fleet.ID) bool { return !row.Is(id.JobRef) }))
			}
		}
	}
	switch {
	case isPlain:
		return report.Array{}, fmt.Errorf("job %s is no array: use `cotenant report %[1]s`", array)
	case len(runs) > 0:
		return report.NewArray(array, runs, pending), nil
	case pending > 0:
		return report.Array{}, fmt.Errorf("no task of array %s has started yet: `cotenant explain %[1]s` says why", array)
	default:
		return report.Array{}, errors.New("there is no such task that held a GPU or a share, and that you may see: `cotenant jobs` lists yours")
	}
}
