package main

import (
	"errors"
	"os"
	"os/user"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"cotenant/cmd/internal/overview"
)

func availCommand() *cobra.Command {
	var partitions []string
	var asker overview.Asker
	cmd := &cobra.Command{
		Use:   "avail",
		Short: "Show where there is room, and what to ask for to start now",
		Long: `Show, for each partition and type of GPU, the free GPUs and the largest share that would start now.

A share counts only if one GPU has room for it, its node has the cores and host memory that come
with it, and your QOS and account allow it.`,
		Example: "  cotenant avail\n  cotenant avail -p gpu --json",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			scope := overview.OpenPartitions
			if len(partitions) > 0 {
				scope = overview.AllPartitions
			}
			cluster, err := fetchCluster(cmd.Context(), scope)
			if err != nil {
				return err
			}
			asker.User, asker.Account, asker.QOS = ownName(), strings.ToLower(asker.Account), strings.ToLower(asker.QOS)
			if err = cluster.Identify(cmd.Context(), &asker); err == nil {
				err = cluster.ReadLimits(cmd.Context(), &asker)
			}
			if errors.Is(err, overview.ErrNoLimits) {
				complain(cmd.ErrOrStderr(), err.Error())
			} else if err != nil {
				return err
			}
			avail, err := cluster.Avail(asker, partitions)
			if err != nil {
				return err
			}
			return show(cmd, avail, avail.Draw)
		},
	}
	cmd.Flags().StringSliceVarP(&partitions, "partition", "p", nil, "only these `PARTITIONS`")
	cmd.Flags().StringVarP(&asker.Account, "account", "A", "", "for a job in this `ACCOUNT`, and not your default one")
	cmd.Flags().StringVarP(&asker.QOS, "qos", "q", "", "for a job with this `QOS`, and not your default one")
	addJSONFlag(cmd)
	return cmd
}

// ownName falls back on the environment, for accounts that only a directory service knows.
func ownName() string {
	if account, err := user.LookupId(strconv.Itoa(os.Getuid())); err == nil {
		return account.Username
	}
	return os.Getenv("USER")
}
