// Command cotenant-sandbox runs a private Slurm cluster with emulated GPUs, or with the machine's own.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"strings"
	"syscall"

	"github.com/spf13/cobra"

	"cotenant/cmd/text"
	"cotenant/sandbox/cluster"
	"cotenant/sandbox/emu"
)

// exitStatus passes on the status of the command that was run.
type exitStatus int

func (s exitStatus) Error() string { return fmt.Sprint("exit status ", int(s)) }

func main() {
	root := &cobra.Command{
		Use:   "cotenant-sandbox",
		Short: "Try cotenant on a private, real Slurm with emulated GPUs",
		Long: "Try cotenant on a private, real Slurm with emulated GPUs.\n\n" +
			"Everything lives in one temporary directory, and a site's own Slurm is never touched.\n" +
			"As root the sandbox uses cgroups; as another user it runs without them.\n" +
			"With --real-gpus it takes this machine's GPUs, which must be idle, and changes none of their settings.",
		SilenceUsage: true, SilenceErrors: true,
	}
	root.AddCommand(runCommand(), upCommand(), downCommand(), agentCommand(), restartCommand())
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP)
	err := root.ExecuteContext(ctx)
	stop()
	if status, ok := errors.AsType[exitStatus](err); ok {
		os.Exit(int(status))
	}
	if errors.Is(err, context.Canceled) {
		os.Exit(128 + int(syscall.SIGINT))
	}
	if err != nil {
		say("%v", err)
		os.Exit(1)
	}
}

func say(format string, args ...any) {
	fmt.Fprintf(os.Stderr, "cotenant-sandbox: "+format+"\n", args...)
}

func addFlags(cmd *cobra.Command) *cluster.Options {
	o, flags := cluster.Defaults(), cmd.Flags()
	flags.IntVar(&o.Nodes, "nodes", o.Nodes, "nodes")
	flags.IntVar(&o.GPUs, "gpus", o.GPUs, "GPUs on each node")
	flags.StringVar(&o.Model, "model", o.Model, "GPU model: "+strings.Join(emu.Models(), ", "))
	flags.StringVar(&o.Driver, "driver", "", "driver to emulate: 535.54, 535, 550, 580, 595 (the default) or 615")
	flags.StringArrayVar(&o.Emulate, "emulate", nil, "a `KEY=VALUE` for the emulated GPU, of "+strings.Join(emu.SettingNames(), ", ")+"; may be repeated")
	flags.IntVar(&o.Shards, "shards", o.Shards, "shards on each GPU")
	flags.BoolVar(&o.MPS, "mps", false, "offer --gres=mps, 100 on each GPU, instead of shards")
	flags.IntVar(&o.MIGGPUs, "mig-gpus", o.MIGGPUs, "GPUs in MIG mode on each node; -1 is all with --set mode=mig, and none otherwise")
	flags.IntVar(&o.CPUs, "cpus", o.CPUs, "CPUs that each node declares; may be more than the machine has")
	flags.IntVar(&o.Sockets, "sockets", o.Sockets, "sockets that each node declares; with several, its GPUs have Cores=")
	flags.IntVar(&o.Threads, "threads", o.Threads, "threads for each core that each node declares")
	flags.BoolVar(&o.Accounting, "accounting", false, "start slurmdbd on MariaDB")
	flags.BoolVar(&o.Site, "site", false, "a cluster as sites run it: Slurm's own scheduling intervals, two sockets with SMT, "+
		"multifactor priority, JobRequeue=0, accounting with PrivateData, one more node that is reserved, "+
		"no agent in sight of the login shell, and --refuse-changes=users")
	flags.StringVar(&o.RefuseChanges, "refuse-changes", "", "whose changes to jobs the site's slurm_job_modify refuses: none, users or all")
	flags.BoolVar(&o.Stock, "stock", false, "the same cluster with no plugin, filter or agent, and hooks that do nothing")
	flags.BoolVar(&o.NoFilter, "no-filter", false, "leave out the submit filter")
	flags.BoolVar(&o.NoCoscheduler, "no-coscheduler", false, "leave out the co-scheduler, so that nothing is learnt or steered")
	flags.StringArrayVar(&o.Set, "set", nil, "a `KEY=VALUE` for cotenant.yaml; may be repeated")
	flags.StringArrayVar(&o.SlurmConf, "slurm-conf", nil, "a `LINE` to add to slurm.conf; may be repeated")
	flags.BoolVar(&o.NoCgroups, "no-cgroups", false, "use no cgroups, even as root")
	flags.StringVar(&o.KeepLogs, "keep-logs", "", "copy the daemons' logs and settings to this `DIR` at the end")
	flags.BoolVar(&o.RealGPUs, "real-gpus", false, "use this machine's driver and all its GPUs, or the one that CUDA_VISIBLE_DEVICES names")
	for _, emulated := range []string{"nodes", "gpus", "model", "driver", "emulate", "mig-gpus"} {
		cmd.MarkFlagsMutuallyExclusive("real-gpus", emulated)
	}
	return &o
}

func upCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "up [FLAGS]",
		Short:   "Start a cluster, and print the shell commands that point at it",
		Example: "  eval \"$(cotenant-sandbox up --cpus 16)\"",
		Args:    cobra.NoArgs,
	}
	options := addFlags(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		c, err := cluster.New(*options)
		if err != nil {
			return err
		}
		if err := c.Start(cmd.Context()); err != nil {
			return errors.Join(err, c.Stop())
		}
		for _, variable := range c.Variables() {
			name, value, _ := strings.Cut(variable, "=")
			fmt.Println(text.Export(name, value))
		}
		say("up in %s. `cotenant-sandbox down` removes it.", c.Dir)
		return nil
	}
	return cmd
}

func downCommand() *cobra.Command {
	var afterInput bool
	cmd := &cobra.Command{
		Use:   "down [DIRECTORY]",
		Short: "Stop a cluster and remove it: this shell's, or the only one that you have",
		Args:  cobra.MaximumNArgs(1),
		RunE: func(_ *cobra.Command, args []string) error {
			c, err := cluster.Find(append(args, os.Getenv(cluster.DirVariable))[0])
			if err != nil {
				return err
			}
			if afterInput {
				_, _ = os.Stdin.Read(make([]byte, 1))
			}
			return c.Stop()
		},
	}
	cmd.Flags().BoolVar(&afterInput, "after-input", false, "wait until standard input closes")
	cmd.Flags().Lookup("after-input").Hidden = true
	return cmd
}

func restartCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "restart",
		Short: "Restart the cluster's slurmctld and slurmds, while no job runs",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			c, err := cluster.Find(os.Getenv(cluster.DirVariable))
			if err != nil {
				return err
			}
			return c.RestartSlurm(cmd.Context())
		},
	}
}

func agentCommand() *cobra.Command {
	return &cobra.Command{
		Use:       "agent kill|start",
		Short:     "Send SIGKILL to the cluster's agents, or start them",
		Args:      cobra.MatchAll(cobra.ExactArgs(1), cobra.OnlyValidArgs),
		ValidArgs: []string{"kill", "start"},
		RunE: func(cmd *cobra.Command, args []string) error {
			c, err := cluster.Find(os.Getenv(cluster.DirVariable))
			if err != nil {
				return err
			}
			if args[0] == "kill" {
				return c.KillAgents()
			}
			return c.StartAgents(cmd.Context())
		},
	}
}
