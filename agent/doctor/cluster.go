package doctor

import (
	"cmp"
	"slices"
	"strings"

	"cotenant/agent/slurm"
)

func checkController(f Facts) Finding {
	if f.ControllerErr != nil {
		return fail("%v", f.ControllerErr).cure("Check `scontrol ping`. The agent asks slurmctld what each job was given.")
	}
	const cure = "Copy the same files to every host, and restart slurmctld and the slurmds."
	for _, setting := range [][2]string{{"GresTypes", "shard"}, {"GresTypes", "mps"}, {"JobSubmitPlugins", "lua"}} {
		key, item := setting[0], setting[1]
		if f.Conf.Lists(key, item) && !slurm.HasFold(strings.Split(f.Settings[key], ","), item) {
			return fail("slurm.conf has %s in %s, but slurmctld runs without it", item, key).cure(cure)
		}
	}
	declared, _ := f.Conf.Node(f.Node)
	for _, node := range f.Nodes {
		running := 0
		for _, count := range node.Counts("shard") {
			running += count
		}
		if node.Name == f.Node && declared.Names != nil && running != declared.Count("shard") {
			return fail("slurm.conf gives %s %d shards, but slurmctld has %d", f.Node, declared.Count("shard"), running).cure(cure)
		}
	}
	return ok("Slurm %s answers", f.Settings["SLURM_VERSION"])
}

func checkShards(f Facts) Finding {
	shared := f.sharedGRES()
	if len(shared) == 0 {
		return warn("no node has shards, so jobs are only recorded").cure("When you are ready to share GPUs, " + runInit)
	}
	if selector := cmp.Or(f.Settings["SelectType"], f.Conf.Get("SelectType")); selector != "" && !strings.HasSuffix(strings.ToLower(selector), "cons_tres") {
		return fail("Slurm cannot share GPUs with %s", selector).cure("Set SelectType=select/cons_tres. Read slurm.conf(5) first: some changes of it end all jobs.")
	}
	for _, gres := range shared {
		if !f.Conf.Lists("GresTypes", gres) {
			return fail("nodes have gres/%s, but GresTypes lacks it", gres).cure("Add %s to GresTypes.", gres)
		}
	}
	if strings.Contains(strings.ToUpper(f.Conf.Get("SelectTypeParameters")), "MULTIPLE_SHARING_GRES_PJ") {
		return fail("Slurm may split a share over several GPUs, and such a job is refused when it starts").
			cure("Take MULTIPLE_SHARING_GRES_PJ out of SelectTypeParameters.")
	}
	if names := f.exclusivePartitions(); len(names) > 0 {
		return warn("every partition with shares gives a job whole nodes, so no GPU is shared: %s", some(names)).
			cure("Put the shared nodes in a partition without OverSubscribe=EXCLUSIVE.")
	}
	if f.Config.ObserveOnly && f.Node != "" && len(f.sharedGRES(f.Node)) > 0 {
		return warn("Slurm hands out shares of this node's GPUs, but observe_only leaves them without limits").
			cure("Set observe_only: false in %s, and run: systemctl reload cotenantd", f.ConfigPath)
	}
	return ok("Slurm hands out gres/%s", strings.Join(shared, " and gres/"))
}

// exclusivePartitions are those with shares, unless one of them lets jobs share a node.
func (f *Facts) exclusivePartitions() []string {
	var names []string
	for _, partition := range f.Conf.Partitions {
		if len(partition.Nodes) == 0 || len(f.sharedGRES(partition.Nodes...)) == 0 {
			continue
		}
		if !strings.EqualFold(partition.Get("OverSubscribe", "Shared"), "exclusive") {
			return nil
		}
		names = append(names, partition.Name)
	}
	return names
}

func checkTypes(f Facts) Finding {
	var untyped []string
	for _, node := range f.Conf.Nodes {
		if node.Count("shard", "mps") > 0 && slices.ContainsFunc(node.GRES, func(e slurm.GRESEntry) bool { return e.Name == "gpu" && e.Type == "" }) {
			untyped = append(untyped, node.Names...)
		}
	}
	if len(untyped) == 0 && f.Version.GivesGPUsOutTwice() {
		return warn("Slurm before 23.11.5 can give a GPU out whole and as shares at once. A batch job then goes back to the queue, and srun and salloc fail").
			cure("Upgrade Slurm, or keep whole GPUs and shares on different nodes. --gpu-share=100%% is safe in place of one GPU.")
	}
	if len(untyped) == 0 {
		return ok("every shared GPU has a Type=")
	}
	nodes := slurm.JoinHosts(untyped)
	finding := warn("the GPUs of %.200s have no Type=, so the submit filter cannot tell them from others", nodes)
	if f.Version.GivesGPUsOutTwice() {
		finding = fail("the GPUs of %.200s have no Type=, so Slurm before 23.11.5 can give one out whole and as shares at once", nodes)
	}
	return finding.cure("Give them a Type= in gres.conf and in Gres=. " + runInit)
}

func checkCores(f Facts) Finding {
	nodes := map[string]slurm.ConfNode{}
	for _, node := range f.Conf.Nodes {
		for _, name := range node.Names {
			nodes[name] = node
		}
	}
	for _, line := range f.Conf.GRESLines {
		cores, served := line.Get("CPUs", "Cores"), line.Nodes
		if served == nil {
			served = []string{f.Node}
		}
		for _, name := range served {
			if node := nodes[name]; line.Name == "gpu" && !node.CoversSockets(cores) {
				sockets, size := node.Shape()
				return warn("%s: %.60s is not whole sockets of %s, which has %d of %d cores. Newer Slurm takes such a node out of service",
					line.Place(), cores, name, sockets, size).
					cure("List all cores of the GPU's socket, not threads, as in Cores=0-%d. For NUMA nodes, see l3cache_as_socket in slurm.conf(5).", size-1)
			}
		}
	}
	return ok("no Cores= in gres.conf splits a socket")
}

func checkDeviceCgroup(f Facts) Finding {
	constrains := slurm.HasFold([]string{"yes", "true", "1"}, f.Conf.Cgroup.Get("ConstrainDevices"))
	if constrains && strings.Contains(strings.ToLower(f.Conf.Get("TaskPlugin")), "cgroup") {
		return ok("a job can open only its own GPU")
	}
	return warn("a job can open any GPU or MIG instance of its node, and so go around its limits").
		cure("Set ConstrainDevices=yes in cgroup.conf, and add task/cgroup to TaskPlugin. That holds for all jobs.")
}

func checkAccounting(f Facts) Finding {
	if !f.Conf.UsesSlurmdbd() {
		return warn("there is no slurmdbd, so a job's report can be read only on its node").
			cure("If you want reports on login nodes, set AccountingStorageType=accounting_storage/slurmdbd.")
	}
	var missing []string
	for _, gres := range append([]string{"gpu"}, f.sharedGRES()...) {
		if !f.Conf.Lists("AccountingStorageTRES", "gres/"+gres) {
			missing = append(missing, "gres/"+gres)
		}
	}
	if len(missing) > 0 {
		return fail("accounting does not record %s, so reports, billing and limits miss those jobs", strings.Join(missing, " or ")).
			cure("Add %s to AccountingStorageTRES, and restart slurmctld.", strings.Join(missing, ","))
	}
	return ok("slurmdbd records GPUs and their shares")
}
