package main

import (
	"context"
	"fmt"
	"io"
	"maps"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"cotenant/agent/config/site"
	"cotenant/agent/share"
	"cotenant/cmd/fleet"
	"cotenant/cmd/text"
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
		RunE: func(cmd *cobra.Command, _ []string) error {
			ctx, cancel := context.WithTimeout(cmd.Context(), 2*time.Second) // it runs in login scripts
			defer cancel()
			grant, err := (&fleet.Source{Site: site.Load(site.Path())}).OwnGrant(ctx)
			if err != nil {
				return fmt.Errorf("if this login is in a job with a GPU share, its limits are not in force here: %w", err)
			}
			if grant != nil {
				printExports(cmd.OutOrStdout(), *grant)
			}
			return nil
		},
	}
}

func printExports(out io.Writer, grant share.Grant) {
	env := map[string]string{"CUDA_VISIBLE_DEVICES": grant.Device}
	for name, value := range grant.Defaults {
		if _, own := os.LookupEnv(name); !own {
			env[name] = value
		}
	}
	maps.Copy(env, grant.Env)
	if own := os.Getenv("LD_PRELOAD"); grant.Preload != "" && !strings.Contains(own, grant.Preload) {
		env["LD_PRELOAD"] = strings.TrimPrefix(own+":"+grant.Preload, ":")
	}
	for _, name := range slices.Sorted(maps.Keys(env)) {
		if env[name] != "" {
			fmt.Fprintln(out, text.Export(name, env[name]))
		}
	}
}
