package main

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"cotenant/agent/share"
	"cotenant/cmd/fleet/fleettest"
)

type (
	cluster = fleettest.Cluster
	node    = fleettest.Node
	job     = fleettest.Job
)

func inMIGMode(fits ...int) func(*share.Offer) {
	return func(offer *share.Offer) {
		for _, shards := range []int{1, 2, 4, 8} {
			offer.GPUs[0].MIGSizes = append(offer.GPUs[0].MIGSizes, share.MIGSize{Shards: shards, Bytes: uint64(shards) * 9 * share.GiB})
		}
		offer.GPUs[0].MIGFits = fits
	}
}

func inAnHour() string { return fmt.Sprint(time.Now().Add(time.Hour + 30*time.Second).Unix()) }

// withLimits is a cluster that enforces these lines of QOS normal.
func withLimits(lines string, nodes []node, jobs ...job) cluster {
	return cluster{
		Nodes: nodes, Jobs: jobs, AssocMgr: "QOS Records\n\nQOS=normal(1)\n    " + lines + "\n",
		Settings: map[string]string{"AccountingStorageType": "accounting_storage/slurmdbd", "AccountingStorageEnforce": "associations,limits"},
	}
}

func TestAvailOffersWhatWouldStart(t *testing.T) {
	one := func(n node) []node { n.Name = "n1"; return []node{n} }
	empty := one(node{Taken: []int{0}})
	behind := func(offer *share.Offer) { offer.GPUs[0].Taken, offer.GPUs[1].Taken = new(0), new(0) }
	for name, c := range map[string]struct {
		cluster
		want []string
	}{
		"empty":         {cluster{Nodes: empty}, []string{"gpu a100 1 of 1 0 100% 79.5 GiB 8 --gpu-share=100%"}},
		"spread shards": {cluster{Nodes: one(node{Taken: []int{5, 6}})}, []string{"0 of 2 0 37.5% 29.5 GiB 3 --gpu-share=37.5%"}},
		"a newer Slurm": {cluster{Nodes: one(node{Taken: []int{6, 5}}), CountsByGPU: true}, []string{"0 of 2 0 37.5%"}},
		"held whole":    {cluster{Nodes: one(node{Taken: []int{-1, 7}})}, []string{"0 of 2 0 12.5%"}},
		"full":          {cluster{Nodes: one(node{Taken: []int{8}})}, []string{"0 of 1 0 none"}},
		"few cores":     {cluster{Nodes: one(node{Taken: []int{0}, CPUs: 6})}, []string{"1 of 1 0 25%", "1 GPU with 79.5 GiB: --gpu-share=100% --cpus-per-task=2 --mem=64000M"}},
		"no cores":      {cluster{Nodes: one(node{Taken: []int{0}, CPUs: 8})}, []string{"0 of 1 0 none"}},
		"little memory": {cluster{Nodes: one(node{Taken: []int{0}, MiB: 31000})}, []string{"0 50%", "--cpus-per-task=8 --mem=33000M"}},
		"drained":       {cluster{Nodes: one(node{Taken: []int{0}, State: "IDLE+DRAIN"})}, []string{"0 of 1 0 none"}},
		"reserved":      {cluster{Nodes: one(node{Taken: []int{0}, State: "IDLE+RESERVED"})}, []string{"0 of 1 0 none"}},
		"no MIG place":  {cluster{Nodes: one(node{Taken: []int{2}, Edit: inMIGMode(1, 2)})}, []string{"25% 18.0 GiB"}},
		"no filter":     {cluster{Nodes: one(node{Taken: []int{0}, CPUs: 7}), Settings: map[string]string{"JobSubmitPlugins": "(null)"}}, []string{"100% 79.5 GiB 1 --gres=shard:8"}},
		"DefCpuPerGPU":  {cluster{Nodes: one(node{Taken: []int{0}, CPUs: 6}), Settings: map[string]string{"JobDefaults": "DefCpuPerGPU=4"}}, []string{"62.5%"}},
		"a late offer":  {cluster{Nodes: one(node{Taken: []int{3, 0}, Edit: behind})}, []string{"1 of 2 0 100%"}},
		"an unsure one": {cluster{Nodes: one(node{Taken: []int{3, 2}, Edit: behind})}, []string{"0 of 2 0 37.5%", "room on n1 is uncertain"}},
		"old MIG places": {
			cluster{Nodes: one(node{Taken: []int{0}, Edit: func(offer *share.Offer) { inMIGMode()(offer); offer.GPUs[0].Taken = new(8) }})},
			[]string{"room on n1 is uncertain"},
		},
		"a lost ending":  {cluster{Nodes: one(node{Taken: []int{0}, Edit: func(o *share.Offer) { o.GPUs[0].Taken = new(4) }})}, []string{"1 of 1 0 100%"}},
		"a limit a job":  {withLimits("MaxTRESPJ=gres/shard=2", empty), []string{"25%", "QOS normal allows 2 shards for a job."}},
		"a used limit":   {withLimits("GrpTRES=cpu=N(6),gres/shard=8(5)", empty), []string{"37.5%", "with 5 shards in use"}},
		"another's use":  {withLimits("User Limits\n      someone(7)\n        MaxJobsPU=1(1)", empty), []string{"100%"}},
		"only whole GPU": {withLimits("MinTRESPJ=gres/gpu=1", empty), []string{"none --gres=gpu:1", "demands at least 1 whole GPU"}},
		"two types": {
			cluster{Nodes: []node{{Name: "n1", Taken: []int{4}}, {Name: "n2", Taken: []int{7}, Edit: func(o *share.Offer) { o.GPUs[0].Type = "h100" }}}},
			[]string{"--gres=shard:a100:4", "--gres=shard:h100:1"},
		},
		"another partition": {
			cluster{Nodes: one(node{Taken: []int{4}, Partition: "long,shut"}), Partitions: []string{"PartitionName=long State=UP", "PartitionName=shut State=DOWN"}},
			[]string{"--partition=long --gpu-share=50%", "shut a100 0 of 1 0 none", "Partition shut is not up"},
		},
		"planned for a waiting job": {
			cluster{Nodes: one(node{Taken: []int{4}}), Jobs: []job{{"JobID": "9", "JobArrayID": "9_[1-3]", "tres-per-node": "gres:gpu:1", "SchedNodes": "n1", "StartTime": inAnHour()}}},
			[]string{"0 of 1 3 none", "--gpu-share=50% --time=00:57:00"},
		},
		"maintenance ahead": {
			cluster{Nodes: empty, Reservations: "ReservationName=m StartTime=" + inAnHour() + " Nodes=n[1-2]"}, []string{"0 of 1 0 none", "--gpu-share=100% --time=00:57:00"},
		},
	} {
		t.Run(name, func(t *testing.T) {
			fleettest.NewHost(t).Slurm(c.cluster)
			printed(t, "avail", c.want...)
		})
	}
}

func TestAvailKeepsToTheSitesPolicy(t *testing.T) {
	host := fleettest.NewHost(t)
	host.Slurm(cluster{Nodes: []node{{Name: "n1", Taken: []int{0, 3}}}})
	host.Write("cotenant.yaml", fmt.Sprintf("slurm_bin_dir: %q\npolicies: [{partition: gpu, max_share: 50%%}]\n", host.SlurmBinDir))
	printed(t, "avail --json", `"name": "gpu", "gpus": 2, "free_gpus": 1, "closed_gpus": 0, "largest_share": 0.5,`, "policy allows no larger share")
	if _, _, err := invoke(t, "avail", "-p", "gpus"); err == nil || !strings.Contains(err.Error(), "sinfo") {
		t.Errorf("a partition that is not there: %v", err)
	}
}

func TestExplainSaysWhyAJobWaits(t *testing.T) {
	asking := func(gres string, more ...string) job {
		j := job{"JobID": "9", "tres-per-node": "gres:" + gres}
		for i := 0; i < len(more); i += 2 {
			j[more[i]] = more[i+1]
		}
		return j
	}
	on := func(j job, nodes ...node) cluster {
		for i := range nodes {
			nodes[i].Name = fmt.Sprint("n", i+1)
		}
		return cluster{Nodes: nodes, Jobs: []job{j}, Partitions: []string{"PartitionName=other State=UP"}}
	}
	free, limit := node{Name: "n1", Taken: []int{0}}, "User Limits\n      ada(1000)\n        MaxTRESPU=cpu=N(3),gres/shard=8(6)"
	byNumber := withLimits(strings.Replace(limit, "ada(1000)", "1000", 1), []node{free}, asking("shard:4")) // as Slurm 22.05 has it
	byNumber.AssocMgr = "ClusterName=c Account=physics UserName=ada(1000) Partition=\n" + byNumber.AssocMgr
	for _, c := range []struct {
		cluster
		cause string
		want  []string
	}{
		{on(asking("shard:4"), node{Taken: []int{5, 6}}), "spread", []string{"needs 4 shards (50%) on one GPU. 5 are free, but they are spread over 2 GPUs, and the most on one is 3", "--gpu-share=37.5%"}},
		{on(asking("shard:4"), node{Taken: []int{8}}), "full", []string{"every GPU that it may use is full"}},
		{on(asking("shard:4"), node{Taken: []int{8}}, node{Taken: []int{0}, Partition: "other"}), "full", []string{"--partition=other --gpu-share=50%"}},
		{on(asking("shard:4", "ReqNodes", "n1"), node{Taken: []int{7}}, free), "full", []string{"the most that is free on one is 1"}},
		{on(asking("gpu:1"), node{Taken: []int{1, -1}}), "full", []string{"Shares hold a part of 1 other", "--gpu-share=87.5%"}},
		{on(asking("gpu:2"), node{Taken: []int{0, -1}}, node{Taken: []int{0, -1}}), "spread", []string{"spread over several nodes"}},
		{on(asking("shard:2", "tres-alloc", "cpu=6,mem=1G"), node{Taken: []int{0}, CPUs: 7}), "cores", []string{"needs 6 CPUs", "n1 has the most free: 1", "--gpu-share=25% --cpus-per-task=1"}},
		{on(asking("shard:2", "tres-alloc", "cpu=1,mem=40G"), node{Taken: []int{0}, MiB: 60000}), "host_memory", []string{"needs 40.0 GiB", "--mem=4000M"}},
		{on(asking("shard:9"), node{Taken: []int{0, 0}}), "too_large", []string{"never start"}},
		{on(asking("shard:2", "Reason", "Priority"), free), "priority", []string{"jobs ahead of it go first"}},
		{on(asking("shard:2", "Reason", "ReqNodeNotAvail, UnavailableNodes:n1"), node{Taken: []int{0}, State: "DOWN"}), "nodes_set_aside", []string{"closed to it: n1 is down"}},
		{on(asking("shard:2", "Reason", "JobHeldUser"), free), "held", []string{"scontrol release 9"}},
		{on(asking("shard:2", "Reason", "Dependency", "Dependency", "afterok:8(unfulfilled)"), free), "dependency", []string{"--dependency=afterok:8."}},
		{on(asking("shard:2", "Reason", "AssocGrpBillingMinutes"), free), "limit", []string{"a limit of account physics"}},
		{withLimits(limit, []node{free}, asking("shard:4", "Reason", "QOSMaxGRESPerUser")), "limit", []string{"allows 8 shards for each user, with 6 shards in use, and this job asks for 4", "--gpu-share=25%"}},
		{byNumber, "limit", []string{"with 6 shards in use"}},
		{withLimits("MaxTRESPJ=gres/shard=3", []node{free}, asking("shard:4")), "limit", []string{"never start", "--gpu-share=37.5%"}},
		{
			on(asking("shard:4", "State", "RUNNING", "NodeList", "n1", "Comment", "mine [cotenant: waiting for room for a MIG instance on n1]"), node{Taken: []int{6}, Edit: inMIGMode(1)}),
			"mig_place", []string{"MIG instance on n1", "--gpu-share=12.5%"},
		},
	} {
		t.Run(c.cause, func(t *testing.T) {
			fleettest.NewHost(t).Slurm(c.cluster)
			printed(t, "explain 9", c.want...)
			printed(t, "explain 9 --json", `"cause": "`+c.cause+`"`)
		})
	}
}

func TestTheCallsToSlurmDoNotGrowWithTheCluster(t *testing.T) {
	for _, nodes := range []int{1, 20} {
		host, c := fleettest.NewHost(t), fleettest.BusyCluster(nodes, 20*nodes)
		c.Settings = withLimits("", nil).Settings
		for command, want := range map[string]int{"avail": 8, fmt.Sprint("explain ", 20*nodes): 9, "top": 3} {
			host.Slurm(c)
			printed(t, command)
			if calls, _ := os.ReadFile(filepath.Join(host.SlurmBinDir, "calls")); strings.Count(string(calls), "\n") != want {
				t.Errorf("%s on %d nodes should make %d calls:\n%s", command, nodes, want, calls)
			}
		}
	}
}

func TestAvailRefusesAnAccountOrQOSThatSlurmWould(t *testing.T) {
	c := withLimits("", []node{{Name: "n1", Taken: []int{0}}})
	c.Settings["AccountingStorageEnforce"] += ",qos"
	fleettest.NewHost(t).Slurm(c)
	printed(t, "avail -A Physics -q normal", "--gpu-share=100%")
	for option, want := range map[string]string{"-A": "choose from physics", "-q": "choose from normal"} {
		if _, _, err := invoke(t, "avail", option, "other"); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: %v", option, err)
		}
	}
}

func TestAvailWarnsWhereSlurmHasForgottenAGPUsShares(t *testing.T) {
	host := fleettest.NewHost(t)
	host.Slurm(cluster{Nodes: []node{{Name: "n1", Taken: []int{3, 0}}}})
	const warning = "On n1, this release of Slurm may give --gres=gpu a GPU that has shares"
	if out := printed(t, "avail"); strings.Contains(out, warning) {
		t.Error(out)
	}
	record, _ := os.ReadFile(filepath.Join(host.SlurmBinDir, "node"))
	host.Write("node", strings.Replace(string(record), "shard:a100:1(IDX:0)", "shard:a100:0(IDX:N/A)", 1))
	printed(t, "avail", warning, "1 of 2")
}
