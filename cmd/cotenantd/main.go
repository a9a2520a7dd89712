// Command cotenantd is the node agent.
package main

import (
	"context"
	"fmt"
	"os"
	"os/signal"
	"syscall"

	"github.com/sirupsen/logrus"
	"github.com/spf13/cobra"

	"cotenant/agent"
	"cotenant/agent/config"
	"cotenant/agent/config/site"
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := rootCommand().ExecuteContext(ctx)
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "cotenantd:", err)
		os.Exit(1)
	}
}

func rootCommand() *cobra.Command {
	var configPath, node string
	var check bool
	root := &cobra.Command{
		Use:   "cotenantd",
		Short: "Enforce and record GPU shares on this Slurm node",
		Long: "Enforce and record GPU shares on this Slurm node.\n\n" +
			"SIGHUP reloads the settings. Stopping or restarting the agent leaves running jobs as they are.",
		Args: cobra.NoArgs, SilenceUsage: true, SilenceErrors: true,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if !check {
				return agent.Run(cmd.Context(), configPath, node, logrus.New())
			}
			cfg, err := config.Load(configPath)
			if err != nil {
				return err
			}
			fmt.Fprintf(cmd.OutOrStdout(), "valid: mode %s, observe_only %t, on_agent_down %s\n", cfg.Mode, cfg.ObserveOnly, cfg.OnAgentDown)
			// This is no error, since the file may be checked on a host that runs no jobs.
			if err := cfg.Idle.FindCommand(); err != nil {
				cmd.PrintErrf("warning: idle.command cannot be run on this host, and every GPU node needs it: %v\n", err)
			}
			return nil
		},
	}
	root.Flags().StringVar(&configPath, "config", site.Path(), "the settings file")
	root.Flags().StringVar(&node, "node", "", "this node's name in Slurm, where the host runs several")
	root.Flags().BoolVar(&check, "check", false, "check the settings file and exit")
	root.AddCommand(inventoryCommand())
	root.AddCommand(coscheduleCommand())
	root.AddCommand(outboxCommand())
	return root
}
