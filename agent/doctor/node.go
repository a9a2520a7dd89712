package doctor

import (
	"slices"
	"strings"
	"syscall"

	"cotenant/agent/internal/quirks"
	"cotenant/agent/share"
	"cotenant/agent/slurm"
)

func checkDriver(f Facts) Finding {
	if f.InventoryErr != nil && strings.Contains(f.InventoryErr.Error(), "Insufficient Permissions") { // NVML's, on a GPU in MIG mode
		return warn("%v", f.InventoryErr).cure("Run doctor as root.")
	}
	if f.InventoryErr != nil {
		return fail("%v", f.InventoryErr).cure("Check that `nvidia-smi` works on this node.")
	}
	if err := quirks.ProcessLists(f.Inventory.Driver); err != nil {
		return fail("%v", err).cure("Upgrade NVIDIA's driver on this node.")
	}
	if f.DevicesErr != nil {
		return fail("%v", f.DevicesErr).cure("Correct gres.conf until `slurmd -G` lists the GPUs.")
	}
	known := 0
	for _, gres := range f.Devices {
		if _, found := f.gpuAt(gres.File); found {
			known++
		} else if gres.Counts["shard"]+gres.Counts["mps"] > 0 {
			return fail("Slurm hands out shares of %s, which is no whole NVIDIA GPU, so those jobs are refused", gres.File).
				cure("Take its shards out of gres.conf. " + runInit)
		}
	}
	if known == 0 {
		return fail("none of the driver's %d GPUs is in Slurm's GRES for %s", len(f.Inventory.GPUs), f.Node).cure(runInit)
	}
	return ok("%s, with %d of its %d GPUs in Slurm", f.Inventory.Driver, known, len(f.Inventory.GPUs))
}

func checkAgent(f Facts) Finding {
	if f.AgentErr != nil || f.Agent == nil {
		return fail("%v", f.AgentErr).cure("systemctl enable --now cotenantd, and see: journalctl -u cotenantd")
	}
	for _, gpu := range append(f.sharedGPUs(false), f.sharedGPUs(true)...) {
		if !slices.ContainsFunc(f.Agent.GPUs, func(known share.GPUStatus) bool {
			return known.UUID == gpu.UUID && known.Type == gpu.gres.Type && (gpu.gres.Counts["shard"] == 0 || known.Shards == gpu.gres.Counts["shard"])
		}) {
			return fail("gres.conf has changed for %s since the agent started", gpu.File).cure("systemctl restart cotenantd")
		}
	}
	return ok("answers on %s", f.Node)
}

func checkDatabase(f Facts) Finding {
	if f.Inventory.StateDirProblem != "" {
		return fail("%s", f.Inventory.StateDirProblem).cure("Change state_dir in %s, and restart cotenantd.", f.ConfigPath)
	}
	return ok("state_dir is on a local filesystem")
}

func checkComputeMode(f Facts) Finding {
	var uuids []string
	for _, gpu := range f.sharedGPUs(false) {
		if gpu.Exclusive {
			uuids = append(uuids, gpu.UUID)
		}
	}
	if len(uuids) > 0 {
		return fail("the compute mode of %d of the shared GPUs keeps a second job out", len(uuids)).
			cure("nvidia-smi -c DEFAULT -i %s, and change any boot script or prolog that sets the mode.", strings.Join(uuids, ","))
	}
	return ok("every shared GPU admits several processes")
}

func checkMPS(f Facts) Finding {
	if f.Inventory.MPSControl != "" {
		return ok("%s", f.Inventory.MPSControl)
	}
	finding := warn("%s is not installed, so --gpu-mode=mps cannot work", f.Config.MPS.Control)
	for _, gpu := range f.sharedGPUs(false) {
		if f.Config.ForGPU(gpu.UUID, gpu.gres.File, gpu.gres.Type).Mode == share.MPS {
			finding = fail("the mode is mps, but %s is not installed", f.Config.MPS.Control)
		}
	}
	return finding.cure("Install it from the driver's packages, or give its path as mps.control in %s.", f.ConfigPath)
}

func checkSharedMemory(f Facts) Finding {
	file, err := f.Conf.PrivateShm(f.Node)
	switch {
	case err != nil:
		return warn("%v", err).cure("Correct the file. Until then, jobs get time slices instead of MPS.")
	case file != "" && len(f.sharedGPUs(false)) > 0:
		return warn("each job has a /dev/shm of its own, from which it cannot reach an MPS server, so it gets time slices instead").
			cure("If you want MPS, list the private folders without /dev/shm in %s (Slurm 23.02 and later), and restart slurmd and cotenantd.", file)
	}
	return ok("no job is parted from its MPS server by a private /dev/shm")
}

// checkMIGMode goes by the Type= that init gives a GPU in MIG mode.
func checkMIGMode(f Facts) Finding {
	var lost []string
	for _, gpu := range f.sharedGPUs(false) {
		if strings.Contains(strings.ToLower(gpu.gres.Type), "mig") {
			lost = append(lost, gpu.UUID)
		}
	}
	if len(lost) > 0 {
		return fail("%d of the GPUs with a MIG Type= in gres.conf are not in MIG mode, which GPUs since Hopper forget at a reboot", len(lost)).
			cure("With the GPUs idle, stop cotenantd, run `nvidia-smi -i %s -mig 1`, and start it again. To set the mode at each boot, see mig.md.", strings.Join(lost, ","))
	}
	return ok("every GPU with a MIG Type= is in MIG mode")
}

func checkMIGFilter(f Facts) Finding {
	switch problem := f.Inventory.MIGFilterProblem; {
	case strings.Contains(problem, syscall.EPERM.Error()):
		return warn("%s", problem).cure("Run doctor as root.")
	case problem != "":
		return fail("jobs cannot be kept from each other's MIG instances: %s", problem).cure("Use a kernel with CONFIG_CGROUP_BPF, or cgroup v1.")
	case f.Inventory.MIGByUser:
		return warn("this kernel keeps users from each other's MIG instances, but not one user's jobs").
			cure("If that matters to you, use Linux 6.1 or later, or cgroup v1.")
	}
	return ok("the kernel can keep each job to its own MIG instance")
}

func checkMIG(f Facts) Finding {
	if method := f.Conf.AutoDetect(f.Node); method == "nvml" || method == "full" {
		return fail("AutoDetect=%s lists the MIG instances of the moment, so a restart of slurmd changes the node's GRES", method).
			cure("Set AutoDetect=off for this node, and list its GPUs. " + runInit)
	}
	for _, gpu := range f.sharedGPUs(true) {
		sameType := func(other slurm.Device) bool {
			found, _ := f.gpuAt(other.File)
			return found.MIGSlices == 0 && other.Type == gpu.gres.Type
		}
		if gpu.gres.Type == "" || slices.ContainsFunc(f.Devices, sameType) {
			return fail("%s is in MIG mode but has no Type= of its own, so whole-GPU jobs cannot be kept off it", gpu.File).cure(runInit)
		}
		if shards := gpu.gres.Counts["shard"]; shards%gpu.MIGSlices != 0 {
			return warn("%s has %d shards for %d memory slices, so Slurm admits jobs that do not fit", gpu.File, shards, gpu.MIGSlices).cure(runInit)
		}
	}
	return ok("GPUs in MIG mode have their own Type=, and whole shards to a slice")
}

func checkNVMLHolders(f Facts) Finding {
	if strings.Contains(strings.ToLower(f.Conf.Get("AcctGatherEnergyType")), "gpu") {
		return fail("for GPU energy slurmd holds NVML open, which can block changes to MIG instances").
			cure("Choose another AcctGatherEnergyType. cotenant estimates each job's GPU energy itself.")
	}
	gather := strings.ToLower(f.Conf.Get("JobAcctGatherType"))
	if gather != "" && !strings.HasSuffix(gather, "none") && !f.Version.Before(slurm.Version{23, 2}) &&
		!f.Conf.Lists("JobAcctGatherParams", "DisableGPUAcct") {
		return warn("for GPU usage slurmstepd may hold NVML open, which can block changes to MIG instances").
			cure("Add DisableGPUAcct to JobAcctGatherParams (Slurm 23.02.7 and later). sacct then loses gres/gpuutil and gres/gpumem.")
	}
	return ok("Slurm's accounting does not hold NVML open")
}
