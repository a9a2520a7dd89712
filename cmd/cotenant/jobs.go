package main

import (
	"cmp"
	"context"
	"fmt"
	"os/user"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"cotenant/cmd/fleet"
	"cotenant/cmd/report"
	"cotenant/cmd/text"
)

type jobsOptions struct {
	sourceFlags
	filterFlags
	format                                        string
	allUsers, duplicates, parsable, csv, noHeader bool
}

func jobsCommand() *cobra.Command {
	var o jobsOptions
	cmd := &cobra.Command{
		Use:   "jobs",
		Short: "List jobs that held a GPU or a share, with what they used",
		Long: `List jobs that held a GPU or a share, with what they used.

As with sacct, the default is your own jobs since midnight, and everyone's for root. With -P and --csv,
numbers have no units (seconds, bytes, joules, fractions of 1), and an unknown value is empty.

Busy is the part of the time in which the job's work ran on the GPU. ShareUsed compares that work with
the part of a GPU that the job held. MemPeak is the most GPU memory that it used, of MemHeld.
IdleAction is what a policy for idle jobs did to it, or would have done in a dry run.

Columns: ` + strings.Join(report.ColumnNames(), " "),
		Example: `  cotenant jobs -S now-7days
  cotenant jobs -a -A physics -o JobID,User,GPUs,Busy,EstEnergy --csv
  cotenant jobs --from march.txt --json`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return o.run(cmd) },
	}
	o.filterFlags.add(cmd, "midnight")
	flags := cmd.Flags()
	flags.BoolVarP(&o.allUsers, "allusers", "a", false, "every user's jobs, as far as Slurm lets you see them")
	flags.BoolVarP(&o.duplicates, "duplicates", "D", false, "every run of a requeued job, not only the last")
	flags.BoolP("allocations", "X", false, "no effect: steps are never listed")
	o.sourceFlags.add(cmd)
	flags.StringVarP(&o.format, "format", "o", "", "the `COLUMNS` to print, separated by commas, or all")
	flags.BoolVarP(&o.noHeader, "noheader", "n", false, "print no header")
	flags.BoolVarP(&o.parsable, "parsable2", "P", false, "separate values with |")
	flags.BoolVar(&o.csv, "csv", false, "print CSV")
	addJSONFlag(cmd)
	cmd.MarkFlagsMutuallyExclusive("parsable2", "csv", "json")
	_ = cmd.RegisterFlagCompletionFunc("format", completeColumns) // fails only for a flag that is not there
	return cmd
}

func (o *jobsOptions) run(cmd *cobra.Command) error {
	columns, err := report.ParseColumns(cmp.Or(o.format, report.DefaultColumns))
	if err != nil {
		return fmt.Errorf("-o: %w", err)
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
	if !o.allUsers && source.Dump == nil && len(filter.Users)+len(filter.IDs) == 0 {
		filter.Users = ownJobs()
	}
	collectGarbageSeldom()
	listing := report.Listing{Form: o.form(cmd, columns), AllRuns: o.duplicates}
	var count int
	var lastID string
	err = eachJob(cmd, source, filter, func(job fleet.Job) {
		count, lastID = count+1, job.DisplayID
		listing.Add(job)
	})
	if err != nil {
		return err
	}
	switch {
	case wantsJSON(cmd) || o.csv || o.parsable:
	case count == 0 && !filter.Since.IsZero():
		source.Warn(fmt.Sprintf("no job held a GPU or a share since %s: -S looks further back, and -a at all users", text.Time(filter.Since)))
	case count == 0:
		source.Warn("no job held a GPU or a share")
	case count == 1 && len(filter.IDs) == 1 && strings.HasPrefix(lastID, o.jobs+"_"):
		source.Warn(fmt.Sprintf("%s is the raw id of one task: -j '%[1]s_*' lists the whole array", o.jobs))
	}
	return listing.Write(cmd.OutOrStdout())
}

func (o *jobsOptions) form(cmd *cobra.Command, columns []report.Column) report.Form {
	switch {
	case wantsJSON(cmd):
		return report.AsJSON()
	case o.csv:
		return report.AsDelimited(columns, ",", !o.noHeader)
	case o.parsable:
		return report.AsDelimited(columns, "|", !o.noHeader)
	default:
		return report.AsTable(newScreen(cmd), columns, !o.noHeader)
	}
}

// ownJobs is the list of users that sacct selects by default.
func ownJobs() []string {
	if me, err := user.Current(); err == nil && me.Uid != "0" {
		return []string{me.Username}
	}
	return nil
}

func completeColumns(_ *cobra.Command, _ []string, typed string) ([]string, cobra.ShellCompDirective) {
	names := report.ColumnNames()
	for i := range names {
		names[i] = typed[:strings.LastIndexByte(typed, ',')+1] + names[i]
	}
	return names, cobra.ShellCompDirectiveNoFileComp | cobra.ShellCompDirectiveNoSpace
}

// completeJobID offers the user's jobs of the last day.
func completeJobID(cmd *cobra.Command, args []string, _ string) ([]string, cobra.ShellCompDirective) {
	var ids []string
	if len(args) == 0 {
		ctx, cancel := context.WithTimeout(cmp.Or(cmd.Context(), context.Background()), 2*time.Second)
		defer cancel()
		source := liveSource(cmd)
		source.Warn = nil
		_ = source.Each(ctx, fleet.Filter{Users: ownJobs(), Since: source.Now.Add(-24 * time.Hour)}, func(job fleet.Job) {
			ids = append(ids, cobra.CompletionWithDesc(text.Clean(job.DisplayID), text.Clean(job.Name)))
		}) // with no answer there is nothing to offer
	}
	return ids, cobra.ShellCompDirectiveNoFileComp
}
