package main

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/spf13/cobra"

	"cotenant/agent/share"
	"cotenant/agent/slurm"
	"cotenant/cmd/fleet"
	"cotenant/cmd/internal/overview"
	"cotenant/cmd/report"
)

const whereStatusReads = `On a login node it covers the cluster, with the figures that the nodes last gave Slurm, and their age.
On a GPU node it covers that node, with figures that are a second old; --all adds the other nodes.
You see other users' jobs as far as Slurm's PrivateData lets you.`

func statusCommand() *cobra.Command {
	var view viewFlags
	cmd := &cobra.Command{
		Use:     "status",
		Short:   "Show the GPUs, their modes and their jobs",
		Long:    "Show the GPUs, their modes, their MIG instances and their jobs.\n\n" + whereStatusReads,
		Example: "  cotenant status\n  cotenant status --me\n  cotenant status -w gpu[01-04] --json",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			status, err := view.read(cmd.Context(), liveSource(cmd))
			if err != nil {
				return err
			}
			return show(cmd, status, status.Draw)
		},
	}
	view.add(cmd)
	addJSONFlag(cmd)
	return cmd
}

// viewFlags say what status, top and idle cover, with squeue's names.
type viewFlags struct {
	all, me           bool
	nodes             string
	users, partitions []string
}

func (v *viewFlags) add(cmd *cobra.Command) {
	flags := cmd.Flags()
	flags.BoolVarP(&v.all, "all", "a", false, "cover the whole cluster, also on a GPU node")
	flags.StringVarP(&v.nodes, "nodelist", "w", "", "only these `NODES`")
	flags.StringSliceVarP(&v.partitions, "partition", "p", nil, "only the nodes of these `PARTITIONS`")
	flags.StringSliceVarP(&v.users, "user", "u", nil, "only the GPUs on which these `USERS` have jobs")
	flags.BoolVar(&v.me, "me", false, "only the GPUs on which you have jobs")
}

// read asks this host's agents, and Slurm if there are none or more is wanted.
func (v *viewFlags) read(ctx context.Context, source *fleet.Source) (report.Status, error) {
	names, err := slurm.ExpandHosts(v.nodes)
	if err != nil {
		return report.Status{}, fmt.Errorf("--nodelist: %w", err)
	}
	local, err := source.Statuses(ctx)
	status := report.NewStatus(local)
	if errors.Is(err, fleet.ErrNoAgent) || v.all || len(names)+len(v.partitions) > 0 {
		status, err = v.readCluster(ctx, local, names)
	}
	users := v.users
	if v.me {
		users = append(slices.Clip(users), ownName())
	}
	return status.Of(users), err
}

func (v *viewFlags) readCluster(ctx context.Context, local []share.Status, names []string) (report.Status, error) {
	cluster, err := fetchCluster(ctx, overview.Running)
	if err != nil {
		return report.Status{}, fmt.Errorf("%w\nRun this where squeue works, or on a GPU node", err)
	}
	if err := cluster.Narrow(names, v.partitions); err != nil {
		return report.Status{}, err
	}
	nodes, unreported := cluster.Statuses()
	if len(nodes) == 0 {
		return report.Status{}, errors.New("none of these nodes has told Slurm of its GPUs. Is cotenantd running on them, with `publish: true`?")
	}
	return report.NewClusterStatus(nodes, unreported, local), nil
}
