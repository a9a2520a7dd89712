package setup

import (
	"path/filepath"
	"strings"
	"testing"

	"cotenant/agent/config"
	"cotenant/agent/slurm"
)

func TestGuestsGetSlotsRoomAndAPrice(t *testing.T) {
	const node = "NodeName=g1 Sockets=2 CoresPerSocket=16 ThreadsPerCore=2 RealMemory=264192 MemSpecLimit=2048 "
	const shared = "Gres=gpu:a:2,gpu:a-mig:1,shard:a:16,shard:a-mig:8"
	const gres = "Name=gpu Type=a File=/dev/nvidia[0-1]\nName=gpu Type=a-mig File=/dev/nvidia2\n"
	const top = ready + "JobSubmitPlugins=lua\nSelectTypeParameters=CR_Core_Memory\nAccountingStorageType=accounting_storage/slurmdbd\n"
	for name, c := range map[string]struct {
		policies, gres, conf string
		want, wantNot        []string
		byHand               string
	}{
		"defaults that fill the node": {
			policies: "{partition: gpu, guests: true}", gres: "guest",
			conf: node + shared + "\nPartitionName=gpu Nodes=g1 DefCpuPerGPU=21 TRESBillingWeights=CPU=1,GRES/gpu=4\n",
			want: []string{
				shared + ",guest:idle:2\n", "GresTypes=gpu,shard,guest\n", "gres/guest", "DefCpuPerGPU=20 ", "DefMemPerGPU=81920",
				"CPU=2,GRES/gpu=8,GRES/shard=1,GRES/guest=1", "NodeName=g1 Name=guest Type=idle File=/dev/nvidia1 Flags=explicit\n",
			},
			wantNot: []string{"Type=idle File=/dev/nvidia2"},
		},
		"defaults that leave room, a price, and a policy for a QOS": {
			policies: "{qos: low, guests: true}", gres: "nic",
			conf:    node + "Gres=gpu:a:3\nDefMemPerCPU=1000\nPartitionName=gpu Nodes=ALL DefCpuPerGPU=8 TRESBillingWeights=GRES/gpu=8,GRES/nic=0\n",
			want:    []string{shared + ",nic:idle:2\n", "DefCpuPerGPU=8 TRESBillingWeights=GRES/gpu=8,GRES/nic=0,GRES/shard=1\n"},
			wantNot: []string{"DefMemPerGPU"},
		},
		"a default for each node": {
			policies: "{partition: gpu, guests: true}", gres: "guest",
			conf: node + shared + "\nDefMemPerCPU=100\nPartitionName=gpu Nodes=g1 DefMemPerNode=262144\n", want: []string{"DefMemPerGPU=81920"},
		},
		"a default for each CPU": {
			policies: "{partition: gpu, guests: true}", gres: "guest",
			conf: node + shared + "\nDefMemPerCPU=4200\nPartitionName=gpu Nodes=g1 DefCpuPerGPU=21\n", want: []string{"DefMemPerGPU=81920"},
		},
		"little memory": {
			policies: "{partition: gpu, guests: true}", gres: "guest", byHand: "lower guests.host_memory",
			conf: "NodeName=g1 CPUs=8 RealMemory=24102 " + shared + "\nPartitionName=gpu Nodes=g1\n", want: []string{"DefMemPerGPU=2572"},
		},
		"a later policy takes them away": {
			policies: "{qos: low, guests: true}, {partition: GPU, guests: false}", gres: "guest",
			conf: node + shared + "\nPartitionName=gpu Nodes=g1\n", wantNot: []string{"guest", "DefMemPerGPU"},
		},
		"real network cards on an old Slurm": {
			policies: "{partition: gpu, guests: true}", gres: "nic",
			conf: node + shared + "\nNodeName=c1 Gres=nic:2\nPartitionName=gpu Nodes=g1\n", wantNot: []string{"idle"}, byHand: "Upgrade Slurm",
		},
	} {
		t.Run(name, func(t *testing.T) {
			dir := files{"slurm.conf": top + c.conf, "gres.conf": gres}.write(t)
			settings, err := config.Parse([]byte("policies: [" + c.policies + "]"))
			must(t, err)
			plan := func() Plan {
				conf, err := slurm.ReadConf(filepath.Join(dir, "slurm.conf"))
				must(t, err)
				guests := Guests{Policies: settings.Policies, Room: settings.Guests.Room(), GRES: c.gres}
				plan, err := Site{Conf: conf, Home: dir + "/lib", Guests: &guests}.Plan(request("g1", 0, 0, 8))
				must(t, err)
				return plan
			}
			first := plan()
			apply(t, first)
			after := readFiles(t, dir)
			text := after["slurm.conf"] + after["gres.conf"] + strings.Join(first.ByHand, "\n")
			for _, want := range append(c.want, c.byHand) {
				if !strings.Contains(text, want) {
					t.Errorf("%q is missing from:\n%s", want, text)
				}
			}
			for _, unwanted := range c.wantNot {
				if strings.Contains(strings.ReplaceAll(text, dir, ""), unwanted) {
					t.Errorf("%q is in:\n%s", unwanted, text)
				}
			}
			if again := plan(); len(again.Changes) > 0 {
				t.Errorf("a second run wants %+v", again.Changes)
			}
		})
	}
}
