package main

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"strconv"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"cotenant/agent/config"
	"cotenant/agent/config/site"
	"cotenant/agent/cosched"
	"cotenant/agent/share"
	"cotenant/cmd/fleet"
	"cotenant/cmd/text"
)

func migAdviceCommand() *cobra.Command {
	var from sourceFlags
	var selection filterFlags
	var periodText string
	var gpus uint16
	cmd := &cobra.Command{
		Use:   "mig-advice [CSV]",
		Short: "Estimate how many GPUs to keep in MIG mode",
		Long: `Estimate how many GPUs of each model to keep in MIG mode for the next period.

It forecasts the peak demand for instances from the peaks of earlier periods, and adds one typical
error. Demand is the share jobs that asked for MIG or would have been faster on an instance than
in the company that they had. Only GPUs on which a job has run are counted.
cotenant never switches a GPU's mode itself.

With a CSV it takes the peaks from there instead of from jobs' records. The columns are series, t_s
and value: for each GPU type, the peak demand for instances in each period, in whole GPUs.`,
		Example: "  cotenant mig-advice\n  cotenant mig-advice --period 7d -S now-26weeks\n  cotenant mig-advice daily-peaks.csv --gpus 16",
		Args:    cobra.MaximumNArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			if err := checkMIGFlags(cmd, len(args) > 0); err != nil {
				return err
			}
			if len(args) > 0 {
				return adviseFromPeaks(cmd, args[0], gpus)
			}
			period, err := share.ParseDuration(periodText)
			if err != nil || period < time.Minute {
				return fmt.Errorf("--period=%.40q must be a time of at least a minute, as in 12h or 7d", periodText)
			}
			cfg, err := config.Load(site.Path())
			if err != nil {
				return err
			}
			model, err := cfg.Pack.Model()
			if err != nil {
				return err
			}
			runs, until, err := readRuns(cmd, &from, &selection)
			if err != nil {
				return err
			}
			advice := cosched.AdviseMIG(runs, cfg, model, period, until)
			return show(cmd, advice, func(screen *text.Screen) { drawMIGAdvice(screen, advice, periodText) })
		},
	}
	selection.add(cmd, "now-30days")
	from.add(cmd)
	cmd.Flags().StringVar(&periodText, "period", "1d", "the `TIME` for which a GPU keeps its mode")
	cmd.Flags().Uint16Var(&gpus, "gpus", 0, "with a CSV: advise at most `N` of each type")
	addJSONFlag(cmd)
	return cmd
}

// predictMIGCommand keeps a former name of mig-advice working.
func predictMIGCommand() *cobra.Command {
	cmd := migAdviceCommand()
	cmd.Use, cmd.Hidden = "mig [CSV]", true
	return cmd
}

func checkMIGFlags(cmd *cobra.Command, hasCSV bool) (err error) {
	cmd.Flags().Visit(func(flag *pflag.Flag) {
		switch {
		case flag.Name == "gpus" && !hasCSV:
			err = errors.New("--gpus applies only with a CSV, since jobs' records say how many there are: leave it out")
		case flag.Name != "gpus" && flag.Name != "json" && hasCSV && cmd.LocalFlags().Lookup(flag.Name) != nil:
			err = fmt.Errorf("--%s applies to jobs' records, not to a CSV: leave it out", flag.Name)
		}
	})
	return err
}

type migAdvice struct {
	Series   string   `json:"series"`
	Forecast *float64 `json:"forecast"`
	Margin   *float64 `json:"typical_error"`
	Keep     *int     `json:"mig_gpus"`
}

func adviseFromPeaks(cmd *cobra.Command, path string, gpus uint16) error {
	t, err := readTable(cmd, path, "series", "t_s", "value")
	if err != nil {
		return err
	}
	_, forecasters, err := forecastSeries(t)
	if err != nil {
		return err
	}
	all, rows := []migAdvice{}, [][]string{}
	for _, name := range slices.Sorted(maps.Keys(forecasters)) {
		f, advice := forecasters[name], migAdvice{Series: name}
		if next, known := f.Next(); known {
			advice.Forecast, advice.Margin = &next, new(f.Margin())
			advice.Keep = new(f.GPUsToKeep(int(cmp.Or(gpus, math.MaxUint16))))
		}
		all = append(all, advice)
		rows = append(rows, []string{text.Clean(name), text.Or(advice.Forecast, text.Number), text.Or(advice.Margin, text.Number), text.Or(advice.Keep, strconv.Itoa)})
	}
	return show(cmd, all, func(s *text.Screen) { s.Table([]string{"SERIES", ">FORECAST", ">TYPICAL ERROR", ">MIG GPUS"}, rows) })
}

// readRuns also returns the time up to which they reach.
func readRuns(cmd *cobra.Command, from *sourceFlags, selection *filterFlags) (runs []share.Run, until time.Time, err error) {
	source, done, err := from.open(cmd)
	if err != nil {
		return nil, until, err
	}
	defer done()
	filter, err := selection.parse(cmd, source)
	if err != nil {
		return nil, until, err
	}
	filter.Detail = true // Only a detailed record has the bursts.
	err = eachJob(cmd, source, filter, func(job fleet.Job) {
		for _, run := range job.Runs {
			run.Submit, run.Usage.Timeline = *cmp.Or(job.Submit, &run.Start), share.Timeline{}
			runs = append(runs, run)
			if last := *cmp.Or(run.End, &run.Start); last.After(until) {
				until = last
			}
		}
	})
	if source.Dump == nil {
		until = source.Now
	}
	return runs, cmp.Or(filter.Until, until), err
}

func drawMIGAdvice(screen *text.Screen, advice []cosched.MIGAdvice, period string) {
	if len(advice) == 0 {
		screen.Line("cotenant has recorded no job in this time, so there is nothing to go by. Try an earlier -S.")
		return
	}
	var rows [][]string
	for _, a := range advice {
		rows = append(rows, []string{
			text.Clean(a.Model), fmt.Sprint(a.GPUs), fmt.Sprint(a.InMIG), fmt.Sprint(a.Keep),
			fmt.Sprintf("%.2f ± %.2f", a.Forecast, a.Error), fmt.Sprint(a.Periods), fmt.Sprint(a.Asked), fmt.Sprint(a.Gain),
		})
	}
	screen.Table([]string{"GPU", ">SEEN", ">IN MIG", ">KEEP", ">PEAK DEMAND", ">PERIODS", ">RUNS ASKED", ">RUNS GAIN"}, rows)
	screen.Line("\nKEEP and PEAK DEMAND are estimates in GPUs, for the next %s.", text.Clean(period))
}
