package main

import (
	"github.com/spf13/cobra"

	"cotenant/cmd/internal/jobenv"
)

func envCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "env",
		Short: "Print the shell commands that give an ssh login its job's GPU limits",
		Long: "Print the shell commands that give an ssh login its job's GPU limits.\n\n" +
			"pam_slurm_adopt puts a login into a job, but not into the job's environment.\n" +
			"Outside a job with a share, this prints nothing.",
		Example: `  eval "$(cotenant env)"`,
		Args:    cobra.NoArgs,
		RunE:    func(cmd *cobra.Command, _ []string) error { return jobenv.Print(cmd.Context(), cmd.OutOrStdout()) },
	}
}
