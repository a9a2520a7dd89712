package doctor

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"cotenant/agent/internal/billing"
	"cotenant/agent/setup"
	"cotenant/agent/share"
	"cotenant/agent/slurm"
)

func checkGuests(f Facts) Finding {
	f.Guests = &setup.Guests{Policies: f.Config.Policies, Room: f.Config.Guests.Room(), GRES: f.Version.GuestGRES()}
	hosts := slices.DeleteFunc(slices.Clone(f.Conf.Nodes), func(node slurm.ConfNode) bool { return slurm.GuestSlots(node.GRES).Count == 0 })
	switch wanted := f.Config.Policies.HasGuests(); {
	case f.ConfigErr != nil:
		return skip("needs the settings")
	case !wanted && len(hosts) > 0:
		return warn("nodes have slots for guests, but no policy lets any in").cure("Add guests: true to a policy in %s, on every host.", f.ConfigPath)
	case !wanted:
		return ok("no policy lets guests in")
	case f.VersionErr != nil:
		return skip("needs Slurm's release")
	case f.GuestGRESIsTaken():
		return fail("guests cannot be counted").cure(setup.GuestGRESCure)
	case !f.Config.Interposer.Enabled || f.Config.ObserveOnly:
		return fail("nothing could make a guest yield, so none may begin").cure("Set interposer.enabled: true and observe_only: false in %s.", f.ConfigPath)
	}
	for _, check := range []func(Facts, []slurm.ConfNode) Finding{checkGuestGRES, checkOwnGuestSlots, checkGuestRoom} {
		if finding := check(f, hosts); finding.Status != OK {
			return finding
		}
	}
	return ok("Slurm counts them as gres/%s, and the defaults leave them room", slurm.GuestSlots(hosts[0].GRES).Name)
}

func checkGuestGRES(f Facts, hosts []slurm.ConfNode) Finding {
	if len(hosts) == 0 {
		var names []string
		for _, node := range f.Conf.Nodes {
			if node.Count("gpu") > 0 {
				names = append(names, slices.DeleteFunc(slices.Clone(node.Names), func(name string) bool { return !f.WantsGuestsOn(name) })...)
			}
		}
		return fail("no GPU of %.200s has a slot for a guest, so --gpu-guest is refused", slurm.JoinHosts(names)).cure(runInit)
	}
	name := slurm.GuestSlots(hosts[0].GRES).Name
	for _, node := range hosts {
		if slots := slurm.GuestSlots(node.GRES); slots.Name != name || slots.Type == "" {
			return fail("%s: %s is not %s:%s:%d, so its guests are not steered", node.Line.Place(), slots.Text, name, slurm.GuestType, slots.Count).
				cure("Give every slot Name=%s Type=%s, in gres.conf and in Gres=.", name, slurm.GuestType)
		}
	}
	hasSlots := func(node slurm.Node) bool { return strings.Contains(","+node.GRES, ","+name+":") }
	switch {
	case name == share.GuestGRES && f.Guests.GRES != name:
		return fail("before Slurm 23.02, gres/%s opens no device", name).cure("Call it %s in slurm.conf and gres.conf.", f.Guests.GRES)
	case !f.Conf.Lists("GresTypes", name):
		return fail("nodes have gres/%s, but GresTypes lacks it", name).cure("Add %s to GresTypes.", name)
	case f.Conf.UsesSlurmdbd() && !f.Conf.Lists("AccountingStorageTRES", "gres/"+name):
		return fail("accounting does not record guests, so reports, bills and limits miss them").cure("Add gres/%s to AccountingStorageTRES, and restart slurmctld.", name)
	case f.ControllerErr == nil && !slices.ContainsFunc(f.Nodes, hasSlots):
		return fail("slurm.conf has slots for guests, but slurmctld runs without them").cure("Copy the same files to every host, and restart slurmctld and the slurmds.")
	}
	return ok("")
}

// checkOwnGuestSlots is for the node that doctor runs on.
func checkOwnGuestSlots(f Facts, _ []slurm.ConfNode) Finding {
	node, _ := f.Conf.Node(f.Node)
	declared := slurm.GuestSlots(node.GRES).Count
	if !f.onGPUNode() || f.DevicesErr != nil || f.Agent == nil {
		return ok("") // Other checks name what is missing.
	}
	onGPUs := slices.DeleteFunc(slices.Clone(f.Devices), func(d slurm.Device) bool { return d.Guest.GRES == "" })
	known := slices.DeleteFunc(slices.Clone(f.Agent.GPUs), func(gpu share.GPUStatus) bool { return gpu.Guests == nil })
	switch {
	case declared == 0 && f.WantsGuestsOn(f.Node) && len(f.sharedGPUs(false)) > 0:
		return warn("no GPU of %s has a slot for a guest", f.Node).cure(runInit)
	case len(onGPUs) != declared && node.Names != nil:
		return fail("%d of the %d slots for guests on %s have a GPU's File= in gres.conf", len(onGPUs), declared, f.Node).cure(runInit)
	case len(known) != len(onGPUs):
		return fail("the slots for guests have changed since the agent started").cure("systemctl restart cotenantd")
	}
	return ok("")
}

func checkGuestRoom(f Facts, _ []slurm.ConfNode) Finding {
	var lines []string
	gresOf := billing.GRESOf(f.Conf.Nodes)
	for _, partition := range f.Conf.Partitions {
		defaults := f.DefaultsForGuests(partition, gresOf)
		for _, key := range slices.Sorted(maps.Keys(defaults)) {
			lines = append(lines, fmt.Sprintf("%s=%d for %s", key, defaults[key], partition.Name))
		}
	}
	if len(lines) > 0 {
		return warn("whole GPUs come with all of a node's cores or memory, so guests and owners keep each other in the queue").
			cure("Set %s. `cotenant init` prints that as a patch.", some(lines))
	}
	return ok("")
}
