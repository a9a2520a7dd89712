package main

import (
	"fmt"

	"github.com/spf13/cobra"

	"cotenant/agent/share"
	"cotenant/cmd/report"
)

func idleCommand() *cobra.Command {
	var atLeast string
	var view viewFlags
	cmd := &cobra.Command{
		Use:   "idle",
		Short: "List the jobs that hold a GPU and do not use it",
		Long: `List the running jobs whose GPU has done nothing, with what they hold and for how long.

A job whose GPU time is not measured is never called idle: it is listed apart, as unknown.

` + whereStatusReads,
		Example: "  cotenant idle --for 30m",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			duration, err := share.ParseDuration(atLeast)
			if err != nil {
				return fmt.Errorf("--for: %w", err)
			}
			status, err := view.read(cmd.Context(), liveSource(cmd))
			if err != nil {
				return err
			}
			idle := report.NewIdle(status, duration)
			return show(cmd, idle, idle.Draw)
		},
	}
	cmd.Flags().StringVar(&atLeast, "for", "2s", "only jobs idle for at least this `TIME`, as in 90s or 2h")
	view.add(cmd)
	addJSONFlag(cmd)
	return cmd
}
