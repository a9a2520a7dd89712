package cluster

import (
	"context"
	"fmt"
	"os"
	"slices"

	"go.yaml.in/yaml/v3"
)

// Whose changes to a job the site's slurm_job_modify refuses.
const (
	RefuseNone  = "none"
	RefuseUsers = "users" // all but root's and SlurmUser's
	RefuseAll   = "all"
)

// privateData hides from users all that Slurm can.
const privateData = "PrivateData=accounts,events,jobs,reservations,usage,users"

// asSite fills in what Site implies. What the caller has set stays.
func (o Options) asSite() Options {
	const leastCPUs = 16
	if !o.Site {
		return o
	}
	o.Accounting, o.Sockets, o.Threads = true, max(o.Sockets, 2), max(o.Threads, 2)
	if o.CPUs == Defaults().CPUs {
		o.CPUs = leastCPUs * ((o.CPUs + leastCPUs - 1) / leastCPUs)
	}
	if o.RefuseChanges == "" {
		o.RefuseChanges = RefuseUsers
	}
	return o
}

// allNodes includes the one that is reserved.
func (c *Cluster) allNodes() []string {
	if c.ReservedNode == "" {
		return c.NodeNames
	}
	return append(slices.Clone(c.NodeNames), c.ReservedNode)
}

// NodeSettings is the cotenant.yaml of the nodes. With it, a command finds every node's agent.
func (c *Cluster) NodeSettings() string { return c.Path("etc", "cotenant.yaml") }

func (c *Cluster) loginSettings() string { return c.Path("etc", "login.yaml") }

// writeLoginSettings is for a site's login node and controller, on which no agent runs.
func (c *Cluster) writeLoginSettings(settings map[string]any) error {
	if !c.Site {
		return nil
	}
	settings["run_dir"] = c.Path("no-agent")
	text, err := yaml.Marshal(settings)
	if err != nil {
		return err
	}
	return os.WriteFile(c.loginSettings(), text, 0o644)
}

// reserve keeps a node for an account that every system has, and that nothing here runs as.
func (c *Cluster) reserve(ctx context.Context) error {
	if c.ReservedNode == "" {
		return nil
	}
	// Under AccountingStorageEnforce the user needs an association, which reaches slurmctld a little later.
	if output, err := c.Command(ctx, "sacctmgr", "--immediate", "add", "user", "bin", "account=root").CombinedOutput(); err != nil {
		return fmt.Errorf("add the user of the reservation: %w\n%s", err, output)
	}
	return c.Await(ctx, "slurmctld", func() bool {
		return c.Command(ctx, "scontrol", "create", "reservation", "ReservationName=course", "Users=bin",
			"StartTime=now", "Duration=infinite", "Nodes="+c.ReservedNode).Run() == nil
	})
}

// PrivateData is the line for slurm.conf and slurmdbd.conf.
func (layout) PrivateData() string { return privateData }

// coresOf is a GPU's Cores=. The GPUs are spread over the sockets in order, as on a real board.
func (l layout) coresOf(gpu, gpus int) string {
	if l.Sockets == 1 || l.RealGPUs {
		return ""
	}
	first := gpu * l.Sockets / gpus * l.CoresPerSocket()
	return fmt.Sprintf("%d-%d", first, first+l.CoresPerSocket()-1)
}
