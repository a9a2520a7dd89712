package main

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"cotenant/agent/config"
	"cotenant/agent/config/site"
	"cotenant/agent/pack/refine"
	"cotenant/agent/pack/speed"
	"cotenant/agent/slurm"
	"cotenant/cmd/fleet"
	"cotenant/cmd/text"
)

func predictFitCommand() *cobra.Command {
	var from sourceFlags
	var since string
	cmd := &cobra.Command{
		Use:   "fit [CSV]",
		Short: "Refine the speed model from your jobs' records, or your own measurements",
		Long: `Print the speed model as JSON, refined for your site. Little evidence moves it little.

With no CSV it learns as the co-scheduler does, from jobs that have run both alone and under MPS.
Run it as a user who may see everyone's jobs, or some neighbours will be missed.
A CSV has the columns of cotenant predict speed, with the measured speed where you have it.`,
		Example: "  cotenant predict fit > model.json\n  cotenant predict fit measured.csv > model.json\n  cotenant predict speed --model model.json mixes.csv",
		Args:    cobra.MaximumNArgs(1),
		RunE: func(cmd *cobra.Command, args []string) (err error) {
			var model speed.Model
			switch {
			case len(args) == 0:
				model, err = fitRecords(cmd, &from, &filterFlags{since: since, defaultSince: "now-30days"})
			case from.from != "" || since != "":
				err = errors.New("--from and -S choose records, and do not go with a CSV: leave out one or the other")
			default:
				model, err = fitTable(cmd, args[0])
			}
			if err != nil {
				return err
			}
			return text.JSON(cmd.OutOrStdout(), model)
		},
	}
	from.add(cmd)
	cmd.Flags().Lookup("shards-per-gpu").Hidden = true // it is for jobs with no record
	cmd.Flags().StringVarP(&since, "starttime", "S", "", "jobs that ran after this `TIME` (default now-30days; any time with --from)")
	addJSONFlag(cmd)
	return cmd
}

func fitRecords(cmd *cobra.Command, from *sourceFlags, selection *filterFlags) (model speed.Model, err error) {
	cfg, err := config.Load(site.Path())
	if err != nil {
		return model, err
	}
	if model, err = cfg.Pack.Model(); err != nil {
		return model, err
	}
	source, done, err := from.open(cmd)
	if err != nil {
		return model, err
	}
	defer done()
	filter, err := selection.parse(cmd, source)
	if err != nil {
		return model, err
	}
	var ledger refine.Ledger
	facts, users := refine.Site{OneServer: cfg.MPS.MultiUser}, userNumbers{}
	err = eachJob(cmd, source, filter, func(job fleet.Job) {
		if job.Start != nil && job.End == nil && job.GRES != "gpu" {
			nodes, _ := slurm.ExpandHosts(strings.Clone(string(job.NodeList)))
			facts.AddRunning(nodes, *job.Start)
		}
		for _, run := range job.Runs {
			run.UID, run.Name = users.of(job.User), string(job.Name)
			ledger.Add(run)
		}
	})
	if err != nil {
		return model, err
	}
	result := ledger.Refine(model, facts)
	complain(cmd.ErrOrStderr(), "the model was "+result.String())
	return result.Model, nil
}

func fitTable(cmd *cobra.Command, path string) (model speed.Model, err error) {
	t, err := readTable(cmd, path, "mix", "gpu_busy_pct", "thread_pct", "speed")
	if err != nil {
		return model, err
	}
	mixes, rows, err := readMixes(t)
	if err != nil {
		return model, err
	}
	known := 0
	for m := range mixes {
		mixes[m].Speeds = slices.Repeat([]float64{math.NaN()}, len(rows[m]))
		for job, row := range rows[m] {
			if measured := t.Rows[row].Optional("speed", 0, 2); measured != nil {
				mixes[m].Speeds[job] = *measured
				known++
			}
		}
	}
	if t.Err() != nil {
		return model, t.Err()
	}
	if known == 0 {
		return model, fmt.Errorf("%s has no measured speed to learn from: fill in that column", t.Name)
	}
	return speed.Fitted().Refine(mixes, nil), nil
}
