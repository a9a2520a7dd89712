package doctor

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"cotenant/agent/config"
	"cotenant/agent/filter"
	"cotenant/agent/jobdir"
	"cotenant/agent/setup"
	"cotenant/agent/share"
	"cotenant/agent/slurm"
	"cotenant/sandbox/emu/emutest"
)

// patient is a healthy host that runs slurmctld and one node, whose second GPU is in MIG mode.
type patient struct {
	Facts
	t   *testing.T
	dir string
}

var errBroken = errors.New("broken")

func (p *patient) must(err error) {
	p.t.Helper()
	if err != nil {
		p.t.Fatal(err)
	}
}

func (p *patient) path(name string) string { return filepath.Join(p.dir, name) }

func (p *patient) write(name, text string) {
	p.must(os.MkdirAll(filepath.Dir(p.path(name)), 0o755))
	p.must(os.WriteFile(p.path(name), []byte(strings.ReplaceAll(text, "DIR", p.dir)), 0o755))
	p.must(errors.Join(os.Chmod(p.path(name), 0o755), os.Chmod(filepath.Dir(p.path(name)), 0o755)))
}

// edit replaces text in a file, and reads the configuration again.
func (p *patient) edit(name, old, replacement string) {
	text, err := os.ReadFile(p.path(name))
	p.must(err)
	before, after, found := strings.Cut(strings.ReplaceAll(string(text), p.dir, "DIR"), old)
	if !found {
		p.t.Fatalf("%s has no %q", name, old)
	}
	p.write(name, before+replacement+after)
	p.Conf, p.ConfErr = slurm.ReadConf(p.path("slurm.conf"))
}

func healthy(t *testing.T) *patient {
	p := &patient{t: t, dir: emutest.TempDir(t)}
	for _, name := range installedFiles {
		p.write("lib/"+name, "")
	}
	p.must(os.Remove(p.path("lib/" + setup.PluginName)))
	plugin, err := os.ReadFile(emutest.Product(t, setup.PluginName))
	p.must(errors.Join(err, os.WriteFile(p.path("lib/"+setup.PluginName), plugin, 0o644), os.Chmod(p.path("lib/"+setup.PluginName), 0o644)))
	p.Version, err = builtFor(p.path("lib/" + setup.PluginName))
	p.must(err)

	p.write("slurm.conf", `SlurmctldHost=g1
GresTypes=gpu,shard
Prolog=DIR/lib/cotenant-prolog
Epilog=DIR/epilog
JobSubmitPlugins=lua
TaskPlugin=task/cgroup
AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageTRES=gres/gpu,gres/shard
JobAcctGatherType=jobacct_gather/cgroup
JobAcctGatherParams=DisableGPUAcct
NodeName=g1 Sockets=2 CoresPerSocket=64 Gres=gpu:a:1,gpu:a-mig:1,shard:16
NodeName=whole Gres=gpu:4
PartitionName=shared Nodes=g1 TRESBillingWeights=CPU=1,GRES/gpu=8,GRES/shard=1
PartitionName=whole Nodes=whole TRESBillingWeights=GRES/gpu=2
`)
	p.write("epilog", "#!/bin/sh\nrun-parts DIR/epilog.d\n")
	p.write("epilog.d/10", "#!/bin/sh\nexec DIR/lib/cotenant-epilog\n")
	p.write("epilog.d/20", "#!/bin/sh\n# pkill nvidia-cuda-mps\nrm -rf /tmp/dumps && kill $helper\nnvidia-smi -rgc\n")
	p.write("gres.conf", "NodeName=g1 Name=gpu Type=a File=/dev/nvidia0 Cores=0-63\n")
	p.write("cgroup.conf", "ConstrainDevices=yes\n")
	p.write("plugstack.conf", "required DIR/lib/spank_cotenant.so run_dir=DIR/run\n")
	p.write("job_submit.lua", `slurm_job_submit = dofile("DIR/lib/cotenant_filter.lua").around(slurm_job_submit, "DIR/gpus.lua")`)
	p.Conf, err = slurm.ReadConf(p.path("slurm.conf"))
	p.must(err)

	p.Home, p.RunDir, p.Host, p.Node, p.Config = p.path("lib"), p.path("run"), "g1", "g1", config.Defaults()
	p.Settings = map[string]string{"GresTypes": "gpu,shard", "JobSubmitPlugins": "lua", "SelectType": "select/cons_tres"}
	p.Nodes = []slurm.Node{{Name: "g1", GRES: "gpu:a:1,gpu:a-mig:1,shard:16", Offer: &share.Offer{}}}
	p.write("gpus.lua", filter.Build(p.Nodes, p.Settings, p.Version).Text)
	p.Limits = []slurm.Limit{{TRES: "gres/gpu=4,gres/shard=32"}, {TRES: "cpu=4,gres/gpumem=1"}}
	p.Inventory = setup.Inventory{MPSControl: "/usr/bin/control", GPUs: []setup.GPU{
		{UUID: "GPU-0", File: "/dev/nvidia0"}, {UUID: "GPU-1", File: "/dev/nvidia1", MIGSlices: 8},
	}}
	p.Devices = []slurm.Device{
		{File: "/dev/nvidia0", Type: "a", Counts: map[string]int{"shard": 8}}, {File: "/dev/nvidia1", Type: "a-mig", Counts: map[string]int{"shard": 8}},
	}
	p.Agent = &share.Status{GPUs: []share.GPUStatus{{UUID: "GPU-0", Type: "a", Shards: 8}, {UUID: "GPU-1", Type: "a-mig", Shards: 8}}}
	return p
}

func editing(name, old, replacement string) func(*patient) {
	return func(p *patient) { p.edit(name, old, replacement) }
}

func untypedOn(version slurm.Version) func(*patient) {
	return func(p *patient) { p.Version = version; p.edit("slurm.conf", "gpu:a:1,gpu:a-mig:1", "gpu:2") }
}

func inEpilog(code string) func(*patient) {
	return func(p *patient) { p.write("epilog.d/30", "#!/bin/sh\n"+code+"\n") }
}

func withJobContainer(text string) func(*patient) {
	return func(p *patient) {
		p.write("job_container.conf", text)
		p.edit("slurm.conf", "\n", "\nJobContainerType=job_container/tmpfs\n")
	}
}

func withPolicy(keys string) func(*patient) {
	return func(p *patient) {
		var err error
		p.Config, err = config.Parse([]byte("policies: [{" + keys + "}]"))
		p.must(err)
		p.Rules = filter.Rules{Policies: p.Config.Policies, Partitions: map[string]slurm.PerGPU{"shared": {}, "whole": {}}}
	}
}

// withGuests lets guests onto the first GPU as init would, and then spoils that.
func withGuests(spoil func(*patient)) func(*patient) {
	return func(p *patient) {
		withPolicy("partition: shared, guests: true")(p)
		p.edit("slurm.conf", "gpu,shard", "gpu,shard,guest")
		p.edit("slurm.conf", "gres/shard", "gres/shard,gres/guest")
		p.edit("slurm.conf", "shard:16", "shard:16,guest:idle:1")
		p.Version, p.Nodes[0].GRES = slurm.Version{24, 11}, p.Nodes[0].GRES+",guest:idle:1"
		p.Devices[0].Guest, p.Agent.GPUs[0].Guests = slurm.GuestSlot{GRES: share.GuestGRES}, &share.GuestCounts{}
		if finding := checkGuests(p.Facts); finding.Status != OK {
			p.t.Errorf("%+v", finding)
		}
		spoil(p)
	}
}

// sizingWith turns one_gpu: auto on, and gives the co-scheduler's folder these files.
func sizingWith(files ...string) func(*patient) {
	return func(p *patient) {
		withPolicy("partition: shared, one_gpu: auto")(p)
		p.Config.Pack.Dir = p.path("pack")
		for _, name := range files {
			p.write("pack/"+name, "")
		}
	}
}

var faults = []struct {
	check  string
	status Status
	says   string
	cause  func(*patient)
}{
	{"files", Fail, "no such file", func(p *patient) { p.must(os.Remove(p.path("lib/libcotenant_step.so"))) }},
	{"files", Fail, "chmod go-w", func(p *patient) { p.must(os.Chmod(p.path("lib"), 0o777)) }},
	{"files", Fail, "cannot read", func(p *patient) { p.must(os.Chmod(p.path("lib/libcotenant_interposer.so"), 0o700)) }},
	{"files", Fail, "cannot enter", func(p *patient) { p.must(os.Chmod(p.dir, 0o700)) }},
	{"settings", Fail, "broken", func(p *patient) { p.ConfigErr = errBroken }},
	{"slurm.conf", Fail, "slurm.conf:2", editing("slurm.conf", "GresTypes=", "GresTypes ")},
	{"settings-path", Fail, "which differs", func(p *patient) {
		p.must(os.WriteFile(p.Conf.Beside("cotenant.yaml"), []byte("on_agent_down: run\n"), 0o644))
		p.AgentSettings = p.path("none.yaml")
	}},
	{"privacy", Warn, "list transactions", editing("slurm.conf", "\n", "\nPrivateData=usage,jobs\n")},
	{"privacy", Warn, "delivery: none", func(p *patient) { p.AccountingHidesJobs = true }},
	{"slurmctld", Fail, "scontrol ping", func(p *patient) { p.ControllerErr = errBroken }},
	{"slurmctld", Fail, "lua in JobSubmitPlugins", func(p *patient) { p.Settings["JobSubmitPlugins"] = "(null)" }},
	{"slurmctld", Fail, "32 shards, but slurmctld has 16", editing("slurm.conf", "shard:16", "shard:32")},
	{"plugin", Fail, "does not load", editing("plugstack.conf", "required", "#")},
	{"plugin", Fail, "optional", editing("plugstack.conf", "required", "optional")},
	{"plugin", Fail, "twice", editing("plugstack.conf", "\n", "\nrequired /opt/spank_cotenant.so")},
	{"plugin", Fail, "another installation", editing("plugstack.conf", "DIR/lib", "/opt")},
	{"plugin", Fail, "looks for the agent in /run/cotenant", editing("plugstack.conf", "run_dir=DIR/run", "")},
	{"plugin-build", Fail, "make packages SLURM_CFLAGS", func(p *patient) { p.Version[1]++ }},
	{"plugin-build", Fail, "slurm_bin_dir", func(p *patient) { p.VersionErr = errBroken }},
	{"plugin-build", Fail, "read the plugin", func(p *patient) { p.write("lib/"+setup.PluginName, "text") }},
	{"hooks", Fail, "Prolog (not set)", editing("slurm.conf", "Prolog=", "#")},
	{"hooks", Fail, "does not run cotenant-epilog", editing("epilog.d/10", "exec", "# exec")},
	{"hooks", Fail, "drains", func(p *patient) { p.must(os.Chmod(p.path("lib/cotenant-prolog"), 0o644)) }},
	{"site-scripts", Warn, "epilog.d/30 seems to stop MPS", inEpilog("echo quit | nvidia-cuda-mps-control")},
	{"site-scripts", Warn, "stop MPS", inEpilog("killall -9 nvidia-cuda-mps-server")},
	{"site-scripts", Warn, "stop MPS", inEpilog("for p in $(pgrep -f nvidia-cuda-mps); do\nkill $p\ndone")},
	{"site-scripts", Warn, "kill a GPU's", inEpilog("for p in $(nvidia-smi --query-compute-apps=pid); do\nkill -9 $p\ndone")},
	{"site-scripts", Warn, "replace LD_PRELOAD", func(p *patient) {
		p.write("task-prolog", "#!/bin/sh\necho export LD_PRELOAD=/opt/xalt/libxalt_init.so\n")
		p.edit("slurm.conf", "\n", "\nTaskProlog=DIR/task-prolog\n")
	}},
	{"site-scripts", Warn, "reset", inEpilog("nvidia-smi -i 0 -r")},
	{"shards", Warn, "only recorded", editing("slurm.conf", ",shard:16", "")},
	{"shards", Warn, "observe_only", func(p *patient) { p.Config.ObserveOnly = true }},
	{"shards", Fail, "select/linear", func(p *patient) { p.Settings["SelectType"] = "select/linear" }},
	{"shards", Fail, "GresTypes lacks", editing("slurm.conf", "gpu,shard", "gpu")},
	{"shards", Warn, "no GPU is shared: shared", editing("slurm.conf", "Nodes=g1", "Nodes=g1 OverSubscribe=Exclusive")},
	{"gpu-types", Fail, "whole and as shares", untypedOn(slurm.Version{23, 11, 4})},
	{"gpu-types", Warn, "whole and as shares", func(p *patient) { p.Version = slurm.Version{23, 2, 7} }},
	{"gpu-types", Warn, "g1 have no Type=", untypedOn(slurm.Version{23, 11, 5})},
	{"gpu-cores", Warn, "gres.conf:1: 48-63", editing("gres.conf", "0-63", "48-63")},
	{"gpu-cores", Warn, "not threads", editing("gres.conf", "Cores=0-63", "CPUs=0-63,128-191")},
	{"device-cgroup", Warn, "ConstrainDevices=yes", editing("cgroup.conf", "yes", "no")},
	{"device-cgroup", Warn, "task/cgroup", editing("slurm.conf", "task/cgroup", "task/affinity")},
	{"submit-filter", Warn, "has no lua", editing("slurm.conf", "=lua", "=throttle")},
	{"submit-filter", Warn, "Lua's headers", func(p *patient) { p.LacksLua = true; p.edit("slurm.conf", "=lua", "=throttle") }},
	{"submit-filter", Fail, "slurmctld does not start", func(p *patient) { p.LacksLua = true }},
	{"submit-filter", Warn, "does not load", editing("job_submit.lua", "slurm", "-- slurm")},
	{"submit-filter", Fail, "cannot load", editing("job_submit.lua", "DIR/lib", "/absent")},
	{"filter-table", Fail, "cotenant filter-table --output", func(p *patient) { p.must(os.Remove(p.path("gpus.lua"))) }},
	{"filter-table", Warn, "out of date", func(p *patient) { p.Settings["MaxMemPerCPU"] = "1000" }},
	{"filter-table", Warn, "published the GPUs of g1", func(p *patient) { p.Nodes[0].Offer = nil }},
	{"filter-table", Fail, "other policies", withPolicy("partition: shared, max_share: 50%")},
	{"site-rule", Warn, "job_submit.lua seems to look", editing("job_submit.lua", "slurm", "ok = job.tres_per_node:find('gpu')\nslurm")},
	{"policies", Fail, `policies[0].partition: Slurm has no partition "sharde"`, withPolicy("partition: sharde, limit: 50%")},
	{"policies", Fail, "Add policies=on to", withPolicy("partition: shared, one_gpu: 25%")},
	{"policies", Warn, "no effect in whole", func(p *patient) {
		p.edit("plugstack.conf", "\n", " policies=on\n")
		withPolicy("partition: whole, one_gpu: 25%")(p)
	}},
	{"policies", Warn, "cannot run on whole", func(p *patient) {
		p.edit("plugstack.conf", "\n", " policies=on\n")
		p.edit("slurm.conf", "Nodes=g1", "Nodes=ALL")
		withPolicy("partition: shared, one_gpu: 25%")(p)
	}},
	{"policies", Warn, "--core-spec", func(p *patient) {
		p.Version = slurm.Version{24, 11}
		p.edit("plugstack.conf", "\n", " policies=on\n")
		p.edit("slurm.conf", "\n", "\nAllowSpecResourcesUsage=YES\n")
		withPolicy("partition: shared, one_gpu: 25%")(p)
	}},
	{"policies", Fail, "idle.command", func(p *patient) {
		withPolicy("partition: shared, idle_warn: 1h")(p)
		p.Config.Idle.Command = p.path("no-mailer")
	}},
	{"policies", Fail, "not in force", func(p *patient) {
		p.edit("slurm.conf", "=lua", "=throttle")
		withPolicy("partition: shared, max_share: 25%")(p)
	}},
	{"policies", Fail, "srun gets no GPU", func(p *patient) {
		p.edit("plugstack.conf", "\n", " policies=on\n")
		p.edit("job_submit.lua", "slurm", "-- slurm")
	}},
	{"sizing", Fail, "cotenant-coschedule", sizingWith()},
	{"sizing", Fail, "slurm_job_modify", sizingWith("version", "refused")},
	{"sizing", Warn, "no slurmdbd", sizingWith("version")},
	{"sizing", Warn, "--requeue", func(p *patient) { sizingWith("version")(p); p.Settings["JobRequeue"] = "0" }},
	{"shards", Fail, "MULTIPLE_SHARING", editing("slurm.conf", "\n", "\nSelectTypeParameters=CR_Core,multiple_sharing_gres_pj\n")},
	{"guests", Fail, "no GPU of g1 has a slot", withPolicy("partition: shared, guests: true")},
	{"guests", Fail, "Upgrade Slurm", withGuests(func(p *patient) {
		p.Version = slurm.Version{22, 5}
		p.edit("slurm.conf", "Gres=gpu:4", "Gres=gpu:4,nic:2")
	})},
	{"guests", Fail, "opens no device", withGuests(func(p *patient) { p.Version = slurm.Version{22, 5} })},
	{"guests", Fail, "GresTypes lacks", withGuests(editing("slurm.conf", "shard,guest", "shard"))},
	{"guests", Fail, "restart slurmctld", withGuests(func(p *patient) { p.Nodes[0].GRES = "gpu:a:1" })},
	{"guests", Fail, "AccountingStorageTRES", withGuests(editing("slurm.conf", ",gres/guest", ""))},
	{"guests", Fail, "Type=idle", withGuests(editing("slurm.conf", "guest:idle:1", "guest:1"))},
	{"guests", Fail, "interposer.enabled", withGuests(func(p *patient) { p.Config.Interposer.Enabled = false })},
	{"guests", Fail, "0 of the 1 slots", withGuests(func(p *patient) { p.Devices[0].Guest = slurm.GuestSlot{} })},
	{"guests", Fail, "systemctl restart", withGuests(func(p *patient) { p.Agent.GPUs[0].Guests = nil })},
	{"guests", Warn, "DefCpuPerGPU=63", withGuests(editing("slurm.conf", "Nodes=g1", "Nodes=g1 DefCpuPerGPU=64"))},
	{"guests", Warn, "no policy", withGuests(withPolicy("partition: shared, guests: false"))},
	{"billing", Fail, "GRES/shard=1,GRES/guest=1 for shared", withGuests(func(*patient) {})},
	{"accounting", Fail, "Add gres/shard", editing("slurm.conf", ",gres/shard", "")},
	{"accounting", Warn, "no slurmdbd", editing("slurm.conf", "/slurmdbd", "/none")},
	{"billing", Fail, "CPU=1,GRES/gpu=8,GRES/shard=1 for shared", editing("slurm.conf", ",GRES/shard=1", "")},
	{"billing", Fail, "CPU=4,GRES/gpu=8,GRES/shard=1 for shared; GRES/gpu=8 for whole", editing("slurm.conf", "8,GRES/shard=1", "2,GRES/shard=0.25")},
	{"limits", Warn, "GrpTRES=gres/shard=32,license/milligpu=4000", func(p *patient) { p.Limits[0].Field = "GrpTRES" }},
	{"limits", Fail, "sacctmgr modify qos where name=q set MaxTRES=gres/shard=16", func(p *patient) {
		p.Limits = append(p.Limits, slurm.Limit{Owner: "qos where name=q", Field: "MaxTRES", TRES: "cpu=8,gres/gpu:a=2"})
	}},
	{"limits", Fail, "gres/shard=0", func(p *patient) { p.Limits[0].TRES = "gres/gpu=0" }},
	{"limits", Warn, "cannot be read", func(p *patient) { p.LimitsErr = errBroken }},
	{"driver", Fail, "nvidia-smi", func(p *patient) { p.InventoryErr = errBroken }},
	{"driver", Warn, "as root", func(p *patient) { p.InventoryErr = errors.New("Insufficient Permissions") }},
	{"driver", Fail, "535.104 or later", func(p *patient) { p.Inventory.Driver = "535.86.10" }},
	{"driver", Fail, "slurmd -G", func(p *patient) { p.DevicesErr = errBroken }},
	{"driver", Fail, "no whole NVIDIA GPU", func(p *patient) { p.Devices[0].File = "/dev/nvidia-caps/nvidia-cap66" }},
	{"driver", Fail, "none of the driver's 2", func(p *patient) { p.Devices = nil }},
	{"agent", Fail, "systemctl enable", func(p *patient) { p.AgentErr = errBroken }},
	{"agent", Fail, "systemctl restart", func(p *patient) { p.Agent.GPUs[0].Shards = 0 }},
	{"database", Fail, "on NFS", func(p *patient) { p.Inventory.StateDirProblem = "/var is on NFS" }},
	{"compute-mode", Fail, "nvidia-smi -c DEFAULT -i GPU-0", func(p *patient) { p.Inventory.GPUs[0].Exclusive = true }},
	{"mps", Warn, "--gpu-mode=mps", func(p *patient) { p.Inventory.MPSControl = "" }},
	{"mps", Fail, "the mode is mps", func(p *patient) { p.Inventory.MPSControl, p.Config.Mode = "", share.MPS }},
	{"mps-shm", Warn, "without /dev/shm in", withJobContainer("BasePath=/scratch")},
	{"mps-shm", Warn, "job_container.conf:1", withJobContainer("BasePath /scratch")},
	{"mig-mode", Fail, "nvidia-smi -i GPU-1 -mig 1", func(p *patient) { p.Inventory.GPUs[1].MIGSlices = 0 }},
	{"mig-filter", Warn, "Linux 6.1", func(p *patient) { p.Inventory.MIGByUser = true }},
	{"mig-filter", Warn, "as root", func(p *patient) { p.Inventory.MIGFilterProblem = "load: operation not permitted" }},
	{"mig-filter", Fail, "CONFIG_CGROUP_BPF", func(p *patient) { p.Inventory.MIGFilterProblem = "load: invalid argument" }},
	{"mig-gres", Fail, "AutoDetect=off", editing("gres.conf", "\n", "\nAutoDetect=NVML")},
	{"mig-gres", Fail, "no Type= of its own", func(p *patient) { p.Devices[1].Type = "a" }},
	{"mig-gres", Warn, "7 shards for 8", func(p *patient) { p.Devices[1].Counts["shard"] = 7 }},
	{"mig-nvml", Fail, "AcctGatherEnergyType", editing("slurm.conf", "\n", "\nAcctGatherEnergyType=acct_gather_energy/gpu\n")},
	{"mig-nvml", Warn, "DisableGPUAcct", func(p *patient) { p.Version = slurm.Version{24, 11}; p.edit("slurm.conf", "DisableGPUAcct", "UsePss") }},
}

func find(report Report, check string) Finding {
	return report.Checks[slices.IndexFunc(report.Checks, func(f Finding) bool { return f.Check == check })]
}

// isAboutAnOldSlurm is true of the one warning that no setting cures. The release is that of the plugin under test.
func (p *patient) isAboutAnOldSlurm(finding Finding) bool {
	return p.Version.GivesGPUsOutTwice() && finding.Check == "gpu-types" && finding.Status == Warn
}

func TestEveryCheckPassesOnAHealthyHost(t *testing.T) {
	p := healthy(t)
	for _, finding := range Examine(p.Facts).Checks {
		if finding.Status != OK && !p.isAboutAnOldSlurm(finding) {
			t.Errorf("%+v", finding)
		}
	}
}

func TestEveryCheckFindsItsFaults(t *testing.T) {
	untested := checks()
	for _, fault := range faults {
		untested = slices.DeleteFunc(untested, func(c check) bool { return c.name == fault.check })
		p := healthy(t)
		fault.cause(p)
		report := Examine(p.Facts)
		got := find(report, fault.check)
		if got.Status != fault.status || got.Cure == "" || !strings.Contains(got.Detail+got.Cure, fault.says) {
			t.Errorf("got %+v, want %s with %q", got, fault.status, fault.says)
		}
		if fault.status == Fail && report.Failed == 0 {
			t.Errorf("%s is not counted", fault.check)
		}
	}
	for _, c := range untested {
		t.Errorf("no fault tests %s", c.name)
	}
}

func TestALoginNodeSkipsWhatItCannotSee(t *testing.T) {
	p := healthy(t)
	p.Host, p.Node, p.Agent, p.Devices, p.Inventory = "login", "", nil, nil, setup.Inventory{}
	report := Examine(p.Facts)
	if slices.ContainsFunc(report.Checks, p.isAboutAnOldSlurm) {
		report.Warnings--
	}
	if report.Failed+report.Warnings > 0 || find(report, "agent").Status != Skip || find(report, "plugin-build").Status != OK {
		t.Errorf("%+v", report)
	}
}

func TestBeforeUpgrade(t *testing.T) {
	p := healthy(t)
	for target, failed := range map[string]int{release(p.Version): 0, release(p.Version) + ".99": 0, "99.05": 1} {
		if report, err := BeforeUpgrade(p.Facts, target); err != nil || report.Failed != failed {
			t.Errorf("%s: %+v, %v", target, report, err)
		}
	}
	if _, err := BeforeUpgrade(p.Facts, "next"); err == nil {
		t.Error("a word passed for a release")
	}
}

func TestBeforeRemoval(t *testing.T) {
	p := healthy(t)
	job := jobdir.For(p.RunDir, 7)
	step := fmt.Sprint("run/jobs/7/steps/", os.Getpid())
	p.write(step, "")
	p.must(job.WriteGrant(share.Grant{}))
	for _, stage := range []struct {
		says string
		cure func(*patient)
	}{
		{"sbatch and srun would fail", editing("plugstack.conf", "required", "#")},
		{"Prolog runs", editing("slurm.conf", "Prolog=", "#")},
		{"Epilog runs", editing("epilog.d/10", "exec", "#")},
		{"loads the filter", editing("job_submit.lua", "slurm", "--")},
		{"interposer: 7", func(p *patient) { p.must(os.Rename(p.path(step), p.path("run/jobs/7/steps/99999999"))) }},
	} {
		if report := BeforeRemoval(p.Facts); report.Failed == 0 || !strings.Contains(fmt.Sprint(report), stage.says) {
			t.Errorf("got %+v, want %q", report, stage.says)
		}
		stage.cure(p)
	}
	for confErr, failed := range map[error]int{nil: 0, slurm.ErrNoConf: 0, errBroken: 1} {
		p.ConfErr = confErr
		if report := BeforeRemoval(p.Facts); report.Failed != failed {
			t.Errorf("with %v: %+v", confErr, report)
		}
	}
}
