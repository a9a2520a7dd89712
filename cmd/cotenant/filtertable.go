package main

import (
	"fmt"
	"strings"

	"github.com/google/renameio/v2"
	"github.com/spf13/cobra"

	"cotenant/agent/config"
	"cotenant/agent/config/site"
	"cotenant/agent/filter"
	"cotenant/agent/slurm"
)

func filterTableCommand() *cobra.Command {
	var path string
	var partial bool
	cmd := &cobra.Command{
		Use:   "filter-table",
		Short: "Write the table of GPUs and policies that the submit filter reads",
		Long: "Write the table of GPUs and policies that the submit filter reads.\n\n" +
			"Run it on slurmctld's host once the agents are up, and again when GPUs, nodes, partitions, limits\n" +
			"or policies change. " +
			"The filter notices the new table within a second. After an error, the old table stays.",
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			settings, err := config.Load(site.Path())
			if err != nil {
				return err
			}
			table, err := filter.FetchFor(cmd.Context(), slurm.Client{BinDir: settings.SlurmBinDir}, settings.Policies)
			if err != nil {
				return err
			}
			for _, stray := range table.Strays { // it may be about to be made
				cmd.PrintErrf("cotenant: warning: %s, so that name matches no job.\n", stray)
			}
			if len(table.Missing) > 0 && !partial {
				return fmt.Errorf("no agent has published the GPUs of %.200s: start cotenantd there and give it a few seconds, or leave those nodes out with --partial",
					strings.Join(table.Missing, ", "))
			}
			if path == "" {
				found, _ := findSite(cmd.Context(), "")
				path = found.TableInUse()
			}
			if path == "-" {
				_, err = fmt.Fprint(cmd.OutOrStdout(), table.Text)
				return err
			}
			return renameio.WriteFile(path, []byte(table.Text), 0o644, renameio.WithStaticPermissions(0o644))
		},
	}
	cmd.Flags().StringVarP(&path, "output", "o", "",
		"the file to replace, or - for standard output (default: the one that job_submit.lua names, or "+filter.DefaultPath+")")
	cmd.Flags().BoolVar(&partial, "partial", false, "go on without the nodes whose agents have published nothing")
	return cmd
}
