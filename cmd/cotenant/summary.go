package main

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"os"
	"slices"

	"github.com/spf13/cobra"

	"cotenant/cmd/fleet"
	"cotenant/cmd/text"
	"cotenant/cmd/totals"
)

type summaryOptions struct {
	sourceFlags
	filterFlags
	html              string
	top               uint16
	gpus              uint32
	prices, gpuMemory []string
	csv, noCompare    bool
}

func summaryCommand() *cobra.Command {
	var o summaryOptions
	cmd := &cobra.Command{
		Use:   "summary",
		Short: "Total what GPUs were used for, what sharing gained and cost, and what more it could gain",
		Long: `Total the GPU-hours installed, held and used, what sharing saved and what it cost jobs, and what it could
free. Compare that with the period before, divide it by account, user, partition, QOS and GPU, and list the
jobs that waste most.

It covers every user whose jobs Slurm lets you see. Only the hours between -S and -E count.
It needs nothing installed on the cluster: jobstats' records and, with --steps, Slurm's own figures
say what jobs used.`,
		Example: `  cotenant summary -S 2026-03-01 -E 2026-04-01 --price 2.50EUR --html march.html
  cotenant summary --steps --gpu-memory 80G
  cotenant summary --from march.txt --gpus 64 --csv > march.csv`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return o.run(cmd) },
	}
	o.filterFlags.add(cmd, "now-30days")
	flags := cmd.Flags()
	flags.BoolP("allusers", "a", false, "no effect: a summary is of all users unless -u is given")
	o.sourceFlags.add(cmd)
	flags.Uint32Var(&o.gpus, "gpus", 0, "`N` GPUs are installed (default: as many as Slurm has now; unknown with --from)")
	flags.StringArrayVar(&o.gpuMemory, "gpu-memory", nil, "the `SIZE` of a GPU for which no record gives it; repeat it as TYPE=SIZE for each type")
	flags.StringArrayVar(&o.prices, "price", nil, "the `PRICE` of a GPU-hour, as in 2.50 or 2.50EUR; repeat it as TYPE=PRICE for each type of GPU")
	flags.BoolVar(&o.noCompare, "no-compare", false, "do not read the period before, which halves slurmdbd's work")
	flags.Uint16Var(&o.top, "top", 10, "show `N` rows of each table; CSV and JSON have every group")
	flags.StringVar(&o.html, "html", "", "also write one self-contained page with plots to `FILE`")
	flags.BoolVar(&o.csv, "csv", false, "print CSV, with a row for the total and for each group")
	addJSONFlag(cmd)
	cmd.MarkFlagsMutuallyExclusive("csv", "json")
	return cmd
}

func (o *summaryOptions) run(cmd *cobra.Command) error {
	if dump, err := os.Stat(o.from); err == nil {
		if page, err := os.Stat(o.html); err == nil && os.SameFile(dump, page) {
			return fmt.Errorf("--html would overwrite the dump %s: name another file", o.from)
		}
	}
	if cmd.Flags().Changed("gpus") && o.gpus == 0 {
		return errors.New("--gpus is 0: give the number of GPUs that are installed")
	}
	source, done, err := o.open(cmd)
	if err != nil {
		return err
	}
	defer done()
	filter, err := o.parse(cmd, source)
	if err != nil {
		return err
	}
	top := max(int(o.top), 1)
	summary, err := o.sumUp(cmd, source, filter, top)
	if err != nil {
		return err
	}
	if o.html != "" {
		var page bytes.Buffer
		if err := summary.WriteHTML(&page, top); err != nil {
			return err
		}
		if err := os.WriteFile(o.html, page.Bytes(), 0o666); err != nil {
			return fmt.Errorf("--html: %w", err)
		}
		defer source.Warn("wrote " + o.html)
	}
	if o.csv {
		for _, caveat := range summary.Caveats() {
			source.Warn(caveat)
		}
		return summary.WriteCSV(cmd.OutOrStdout())
	}
	return show(cmd, summary, func(s *text.Screen) { summary.Draw(s, top) })
}

// sumUp reads the period and the one before in one pass.
func (o *summaryOptions) sumUp(cmd *cobra.Command, source *fleet.Source, filter fleet.Filter, top int) (totals.Summary, error) {
	live, named := source.Dump == nil, len(filter.IDs) > 0
	until := filter.Until
	if live && !named && (until.IsZero() || until.After(source.Now)) {
		until = source.Now
	}
	builder := totals.NewBuilder(filter.Since, until, top)
	builder.ShardsPerGPU = source.ShardsPerGPU
	var currency totals.Currency
	var err error
	if builder.Prices, currency, err = totals.ParsePrices(o.prices); err != nil {
		return totals.Summary{}, fmt.Errorf("--price: %w", err)
	}
	builder.GPUMemory, err = totals.ParseByType(o.gpuMemory, func(size string) (float64, error) {
		bytes, err := parseGPUMemory("a GPU", size)
		return float64(bytes), err
	})
	if err != nil {
		return totals.Summary{}, fmt.Errorf("--gpu-memory: %w", err)
	}
	wide, comparison := filter, builder.Comparison()
	if o.noCompare || named {
		comparison = nil
	} else if comparison != nil {
		wide.Since = comparison.Start
	}

	collectGarbageSeldom()
	err = eachJob(cmd, source, wide, func(job fleet.Job) {
		if filter.Matches(job) {
			builder.Add(job)
		}
		if comparison != nil {
			comparison.Add(job)
		}
	})
	if err != nil {
		return totals.Summary{}, err
	}

	summary := builder.Summary()
	summary.UnreadableRows, summary.ThisHostOnly, summary.Currency = source.BadRows, source.LocalOnly, currency
	if comparison != nil {
		summary.Before = comparison.Before()
	}
	if me := ownJobs(); live && !named && len(filter.Users) == 0 && len(me) > 0 {
		summary.OwnJobsOnly = !slices.ContainsFunc(summary.ByUser, func(user *totals.Totals) bool { return string(user.Name) != me[0] })
	}
	var installed fleet.Installed
	if live && !named && o.gpus == 0 {
		if installed, err = source.Installed(cmd.Context(), filter.Partitions); err != nil {
			source.Warn(fmt.Sprintf("the installed GPUs are unknown, and --gpus gives their number: %v", err))
		}
	}
	installed.GPUs = cmp.Or(int(o.gpus), installed.GPUs)
	summary.SetInstalled(installed)
	return summary, nil
}
