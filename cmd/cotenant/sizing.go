package main

import (
	"github.com/spf13/cobra"

	"cotenant/cmd/report"
)

func sizingCommand() *cobra.Command {
	var source sourceFlags
	var selection filterFlags
	cmd := &cobra.Command{
		Use:   "sizing",
		Short: "Show what one_gpu: auto did, or would have done in a dry run",
		Long: `Show which requests for one GPU became shares under one_gpu: auto, and whether the jobs fitted.

Under one_gpu: dry_run every job keeps its GPU, and this shows the share that it would have got beside
the memory that it really used. It covers ended jobs of every user, as far as Slurm lets you see them.`,
		Example: "  cotenant sizing -S now-7days -r gpu",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			records, done, err := source.open(cmd)
			if err != nil {
				return err
			}
			defer done()
			filter, err := selection.parse(cmd, records)
			if err != nil {
				return err
			}
			sizing := report.NewSizing()
			if err := eachJob(cmd, records, filter, sizing.Add); err != nil {
				return err
			}
			return show(cmd, sizing, sizing.Draw)
		},
	}
	selection.add(cmd, "now-30days")
	source.add(cmd)
	addJSONFlag(cmd)
	return cmd
}
