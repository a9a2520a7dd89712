package doctor

import (
	"cmp"
	"context"
	"os"
	"slices"
	"sync"
	"time"

	"cotenant/agent/api"
	"cotenant/agent/config"
	"cotenant/agent/config/site"
	"cotenant/agent/filter"
	"cotenant/agent/setup"
	"cotenant/agent/share"
	"cotenant/agent/slurm"
)

const agentTimeout = 10 * time.Second

// Facts are the answers of programs and daemons. The checks read only these, and files.
type Facts struct {
	setup.Site
	ConfErr    error
	Host, Node string

	Config        config.Config
	ConfigErr     error
	AgentSettings string // the file that the agent's unit reads; empty on a host without it
	Version       slurm.Version
	VersionErr    error

	Settings      map[string]string // slurmctld's
	Nodes         []slurm.Node
	ControllerErr error
	Limits        []slurm.Limit
	LimitsErr     error
	// AccountingHidesJobs says that slurmdbd.conf makes jobs private, or may.
	AccountingHidesJobs bool
	Rules               filter.Rules
	RulesErr            error

	Inventory    setup.Inventory
	InventoryErr error
	Devices      []slurm.Device // this node's GPUs, as slurmd sees them
	DevicesErr   error
	Agent        *share.Status
	AgentErr     error
}

// Gather asks everything at once, since a daemon that is down takes seconds to say so.
func (f *Facts) Gather(ctx context.Context) {
	if f.Config, f.ConfigErr = config.Load(f.ConfigPath); f.ConfigErr != nil {
		f.Config = config.Defaults()
		f.Config.Settings = site.Load(f.ConfigPath)
	}
	if f.Conf == nil {
		return
	}
	f.Host, _ = os.Hostname()
	f.AgentSettings = agentSettings()
	f.Node = cmp.Or(f.Node, f.Conf.NodeOn(f.Host))
	client := slurm.Client{BinDir: f.Config.SlurmBinDir}

	var asking sync.WaitGroup
	defer asking.Wait()
	asking.Go(func() { f.Version, f.VersionErr = client.Version(ctx) })
	asking.Go(func() {
		if f.Settings, f.ControllerErr = client.Settings(ctx); f.ControllerErr == nil {
			f.Nodes, f.ControllerErr = client.Nodes(ctx)
			f.Rules, f.RulesErr = filter.FetchRules(ctx, client, f.Settings, f.Config.Policies)
		}
	})
	if f.Conf.UsesSlurmdbd() {
		asking.Go(func() { f.Limits, f.LimitsErr = client.Limits(ctx) })
		asking.Go(func() { f.AccountingHidesJobs, _ = client.AccountingHidesJobs(ctx) })
	}
	if f.onGPUNode() {
		asking.Go(func() { f.Inventory, f.InventoryErr = setup.TakeInventory(ctx, f.Home, f.Node) })
		asking.Go(func() { f.Devices, f.DevicesErr = client.Devices(ctx, f.Node) })
		asking.Go(func() { f.Agent, f.AgentErr = askAgent(ctx, site.ForNode(f.RunDir, f.Node)) })
	}
}

func askAgent(ctx context.Context, runDir string) (*share.Status, error) {
	ctx, cancel := context.WithTimeout(ctx, agentTimeout)
	defer cancel()
	reply, err := api.Call(ctx, api.Socket(runDir), api.Request{Op: api.Status})
	return reply.Status, err
}

// onGPUNode takes a node that slurm.conf lacks for a dynamic one, which the admin named for its GPUs.
func (f *Facts) onGPUNode() bool {
	node, declared := f.Conf.Node(f.Node)
	return node.Count("gpu") > 0 || !declared && f.Node != ""
}

// sharedGRES are those of "shard" and "mps" that any of the nodes has, or with no names any node at all.
func (f *Facts) sharedGRES(names ...string) []string {
	wanted := map[string]bool{}
	for _, name := range names {
		wanted[name] = true
	}
	return slices.DeleteFunc([]string{"shard", "mps"}, func(gres string) bool {
		return !slices.ContainsFunc(f.Conf.Nodes, func(node slurm.ConfNode) bool {
			return node.Count(gres) > 0 && (len(names) == 0 || slices.ContainsFunc(node.Names, func(name string) bool { return wanted[name] }))
		})
	})
}

// sharedGPU is a GPU of this node of which Slurm hands out shares.
type sharedGPU struct {
	setup.GPU
	gres slurm.Device
}

func (f *Facts) sharedGPUs(inMIGMode bool) []sharedGPU {
	var shared []sharedGPU
	for _, gres := range f.Devices {
		gpu, found := f.gpuAt(gres.File)
		if found && gres.Counts["shard"]+gres.Counts["mps"] > 0 && (gpu.MIGSlices > 0) == inMIGMode {
			shared = append(shared, sharedGPU{gpu, gres})
		}
	}
	return shared
}

func (f *Facts) gpuAt(file string) (setup.GPU, bool) {
	for _, gpu := range f.Inventory.GPUs {
		if gpu.Is(file) {
			return gpu, true
		}
	}
	return setup.GPU{}, false
}
