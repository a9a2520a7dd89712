package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/spf13/cobra"

	"cotenant/agent/config"
	"cotenant/agent/config/site"
	"cotenant/agent/setup"
	"cotenant/agent/slurm"
	"cotenant/cmd/text"
)

type initFlags struct {
	slurmConf, nodes, inventory string
	request                     setup.Request
}

func initCommand() *cobra.Command {
	var flags initFlags
	cmd := &cobra.Command{
		Use:   "init",
		Short: "Print the lines that your Slurm configuration needs",
		Long: `Print the lines that your Slurm configuration needs, as a patch. It changes nothing itself.

It reads this node's GPUs, and slurm.conf, gres.conf and plugstack.conf with the files that they include.
Only the nodes that you name get shards. Your GPU types, hooks and submit script are kept.`,
		Example: `  cotenant init >cotenant.patch
  patch -d / -p1 --binary <cotenant.patch
  ssh gpu01 cotenantd inventory >gpus.json && cotenant init --inventory gpus.json --nodes 'gpu[01-16]'`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			plan, err := flags.plan(cmd.Context())
			if err != nil {
				return err
			}
			return show(cmd, plan, func(screen *text.Screen) { drawPlan(screen, plan) })
		},
	}
	cmd.Flags().StringVar(&flags.slurmConf, "slurm-conf", "", "the site's slurm.conf (default: where Slurm finds it)")
	cmd.Flags().StringVar(&flags.nodes, "nodes", "", "the nodes to share, all with the same GPUs, as in gpu[01-16] (default: this one)")
	cmd.Flags().StringVar(&flags.inventory, "inventory", "", "a file with what \"cotenantd inventory\" printed on one of them (default: this host's GPUs)")
	cmd.Flags().IntVar(&flags.request.Shards, "shards", 0, "shards for each GPU that is not in MIG mode (default: what it has now, or 8)")
	cmd.Flags().BoolVar(&flags.request.Observe, "observe", false, "only what recording jobs needs: no shards and no submit filter")
	addJSONFlag(cmd)
	return cmd
}

// findSite reads the site's files. Its Conf is nil if there is an error.
func findSite(ctx context.Context, slurmConf string) (setup.Site, error) {
	settings := site.Load(site.Path())
	home, err := setup.Home()
	found := setup.Site{Home: home, ConfigPath: site.Path(), RunDir: settings.RunDir}
	if cfg, err := config.Load(site.Path()); err == nil {
		found.SharesOneGPU = cfg.Policies.SharesOneGPU()
		found.Guests = &setup.Guests{Policies: cfg.Policies, Room: cfg.Guests.Room()}
		if cfg.Pack.Dir != config.Defaults().Pack.Dir {
			found.PackDir = cfg.Pack.Dir
		}
	}
	client := slurm.Client{BinDir: settings.SlurmBinDir}
	if err == nil && slurmConf == "" {
		slurmConf, err = client.FindConf(ctx)
	}
	if err == nil {
		found.Conf, err = slurm.ReadConf(slurmConf)
	}
	found.LacksLua = err == nil && client.LacksLua(found.Conf)
	return found, err
}

func (f initFlags) plan(ctx context.Context) (setup.Plan, error) {
	found, err := findSite(ctx, f.slurmConf)
	if err != nil {
		return setup.Plan{}, err
	}
	if _, err := config.Load(found.ConfigPath); err != nil && !errors.Is(err, os.ErrNotExist) {
		return setup.Plan{}, err // the plan depends on its policies
	}
	if f.request.Observe {
		return found.Plan(f.request)
	}
	if found.Guests != nil && found.Guests.Policies.HasGuests() {
		version, err := slurm.Client{BinDir: site.Load(found.ConfigPath).SlurmBinDir}.Version(ctx)
		if err != nil {
			return setup.Plan{}, fmt.Errorf("the guests' GRES depends on Slurm's release: %w", err)
		}
		found.Guests.GRES = version.GuestGRES()
	}
	if host, _ := os.Hostname(); f.nodes == "" {
		f.nodes = found.Conf.NodeOn(host)
	}
	if f.request.Nodes, err = slurm.ExpandHosts(f.nodes); err != nil {
		return setup.Plan{}, err
	}
	if len(f.request.Nodes) == 0 {
		return setup.Plan{}, errors.New("this host is no node in slurm.conf: run init on a node with GPUs, or give --nodes and --inventory")
	}
	if f.inventory == "" {
		f.request.Inventory, err = setup.TakeInventory(ctx, found.Home, f.request.Nodes[0])
	} else {
		f.request.Inventory, err = setup.ReadInventory(f.inventory)
	}
	if err != nil {
		return setup.Plan{}, err
	}
	return found.Plan(f.request)
}

// drawPlan makes comments of all but the diffs, so that patch can read the whole output.
func drawPlan(screen *text.Screen, plan setup.Plan) {
	comment := func(lead, words string) { screen.Line("# %s%s", lead, text.Clean(words)) }
	if len(plan.Changes)+len(plan.ByHand) == 0 {
		comment("", "Slurm's files have all that cotenant needs. `cotenant doctor` checks the rest.")
		return
	}
	styles := map[byte]text.Style{'+': text.Green, '-': text.Red}
	for _, change := range plan.Changes {
		for _, reason := range change.Reasons {
			comment("", reason)
		}
		for line := range strings.Lines(change.Diff) {
			if style, found := styles[line[0]]; found {
				line = screen.Paint(style, line)
			}
			screen.WriteString(line)
		}
		screen.Line("")
	}
	for _, task := range plan.ByHand {
		comment("By hand: ", task)
	}
	for i, step := range plan.Steps {
		comment(fmt.Sprintf("%d. ", i+1), step)
	}
}
