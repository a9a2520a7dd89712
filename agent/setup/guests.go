package setup

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"cotenant/agent/internal/policy"
	"cotenant/agent/share"
	"cotenant/agent/slurm"
)

const guestReason = "Each GPU gets a slot for a guest, over the same device file, so the counts of GPUs and shards stay true."

// Guests is what a site's settings say of guests.
type Guests struct {
	Policies policy.List
	Room     share.HostRoom // for each GPU's guest
	GRES     string         // the name under which this release of Slurm can count them
}

// WantsGuestsOn tells whether a policy lets guests into any of a node's partitions.
func (s Site) WantsGuestsOn(node string) bool {
	return s.Guests != nil && slices.ContainsFunc(s.Conf.Partitions, func(partition slurm.ConfPartition) bool {
		return s.Guests.Policies.HasGuestsIn(partition.Name) && slices.Contains(partition.Nodes, node)
	})
}

// GuestGRESIsTaken tells whether the site has a GRES of its own under the guests' name, as it may before Slurm 23.02.
func (s Site) GuestGRESIsTaken() bool {
	return slices.ContainsFunc(s.Conf.Nodes, func(node slurm.ConfNode) bool {
		return slices.ContainsFunc(node.GRES, func(e slurm.GRESEntry) bool { return e.Name == s.Guests.GRES && !e.CountsGuests() })
	})
}

// GuestGRESCure is for a site whose GuestGRESIsTaken.
const GuestGRESCure = "Before Slurm 23.02 guests can be counted only as gres/nic, which this site uses for its network cards. Upgrade Slurm to take guests."

// addGuestSlots gives a slot to each of a group's cards that is not in MIG mode, and returns its Gres= with them.
func (p *planner) addGuestSlots(g group, cards []card, entries []slurm.GRESEntry) []slurm.GRESEntry {
	hosts := slices.DeleteFunc(slices.Clone(cards), func(c card) bool { return c.MIGSlices > 0 })
	if p.LacksLua || len(hosts) == 0 || !slices.ContainsFunc(g.chosen, p.WantsGuestsOn) {
		return entries
	}
	if p.GuestGRESIsTaken() {
		p.leave(GuestGRESCure)
		return entries
	}
	name := p.Guests.GRES
	for _, node := range p.Conf.Nodes { // The filter can ask for only one name, so a site keeps its own across an upgrade.
		name = cmp.Or(slurm.GuestSlots(node.GRES).Name, name)
	}
	flags := slurm.GuestFlags(p.Guests.GRES)
	for _, c := range hosts {
		lacking := slices.DeleteFunc(slices.Clone(g.chosen), func(node string) bool {
			return slices.ContainsFunc(p.Conf.GRESLines, func(l slurm.ConfGRES) bool {
				return l.Name == name && l.IsFor(node) && slices.ContainsFunc(l.Files, c.Is)
			})
		})
		if len(lacking) > 0 {
			p.open(p.Conf.GRES.Path, guestReason).add(fmt.Sprintf("NodeName=%s Name=%s Type=%s File=%s%s", slurm.JoinHosts(lacking), name, slurm.GuestType, c.File, flags))
		}
	}
	slots := slurm.GRESEntry{Name: name, Type: slurm.GuestType, Count: len(hosts), Text: fmt.Sprintf("%s:%s:%d", name, slurm.GuestType, len(hosts))}
	return append(slices.DeleteFunc(entries, slurm.GRESEntry.CountsGuests), slots)
}

// addGuestSettings comes once every node's Gres= is known.
func (p *planner) addGuestSettings() {
	for _, node := range p.Nodes {
		if name := slurm.GuestSlots(p.gresOf[node]).Name; name != "" {
			p.extend("GresTypes", guestReason, name)
			if p.Conf.UsesSlurmdbd() {
				p.extend("AccountingStorageTRES", "Guests have a TRES of their own, for limits and bills.", "gres/"+name)
			}
		}
	}
	for _, partition := range p.Conf.Partitions {
		defaults := p.DefaultsForGuests(partition, p.gresOf)
		for _, key := range slices.Sorted(maps.Keys(defaults)) {
			p.setInPartition(partition.Name, key, strconv.Itoa(defaults[key]), "A job with whole GPUs leaves cores and host memory for their guests.")
		}
		if mib := defaults["DefMemPerGPU"]; mib > 0 && mib < p.Guests.Room.MiB {
			p.leave("In partition %s, a whole GPU would come with %d MiB of host memory, less than a guest's %d. "+
				"If its jobs need more, lower guests.host_memory and run `cotenant init` again.", partition.Name, mib, p.Guests.Room.MiB)
		}
	}
}

// DefaultsForGuests gives the values that a partition needs, by key, so that jobs which hold all of a node's GPUs
// and ask for no cores or memory leave its guests their room. It is empty if the partition does so already.
func (s Site) DefaultsForGuests(partition slurm.ConfPartition, gresOf map[string][]slurm.GRESEntry) map[string]int {
	inPartition := func(key string) string { return partition.Get(key) }
	setting := func(key string) int {
		value, _ := strconv.Atoi(cmp.Or(partition.Get(key), s.Conf.Get(key)))
		return value
	}
	countsMemory := strings.Contains(strings.ToLower(cmp.Or(partition.Get("SelectTypeParameters"), s.Conf.Get("SelectTypeParameters"))), "memory")
	needed := map[string]int{}
	keepTo := func(key string, now, most int) {
		if most > 0 && now > most {
			needed[key] = min(most, cmp.Or(needed[key], most))
		}
	}
	for _, node := range s.Conf.Nodes {
		for _, name := range among(node.Names, partition.Nodes) {
			node.GRES = gresOf[name]
			guests, gpus := slurm.GuestSlots(node.GRES).Count, node.Count("gpu")
			if guests == 0 || gpus == 0 || s.Guests == nil || !s.Guests.Policies.HasGuestsIn(partition.Name) {
				continue
			}
			cpus, threads, mib := hostOf(node)
			keepTo("DefCpuPerGPU", setting("DefCpuPerGPU"), (cpus-guests*s.Guests.Room.Cores*threads)/threads/gpus*threads)
			if countsMemory {
				cores := (max(cmp.Or(needed["DefCpuPerGPU"], setting("DefCpuPerGPU")), 1) + threads - 1) / threads
				// With no default at all, a job gets all of its node's memory. DefMemPerGPU comes before the others.
				now := cmp.Or(setting("DefMemPerGPU"), defaultMemory(inPartition, cores*threads), defaultMemory(s.Conf.Get, cores*threads), mib)
				keepTo("DefMemPerGPU", now, (mib-guests*s.Guests.Room.MiB)/gpus)
			}
		}
	}
	return needed
}

// defaultMemory is the MiB that a job with these CPUs gets by a partition's or the cluster's settings, or 0 if they do not say.
func defaultMemory(get func(string) string, cpus int) int {
	perCPU, _ := strconv.Atoi(get("DefMemPerCPU"))
	perNode, _ := strconv.Atoi(get("DefMemPerNode"))
	return cmp.Or(perCPU*cpus, perNode)
}

// hostOf is what jobs can have of a node. Its CPUs and memory are 0 or less if slurm.conf does not say.
func hostOf(node slurm.ConfNode) (cpus, threads, mib int) {
	number := func(keys ...string) int {
		value, _ := strconv.Atoi(node.Settings.Get(keys...))
		return value
	}
	sockets, cores := node.Shape()
	threads = max(number("ThreadsPerCore"), 1)
	cpus = cmp.Or(number("CPUs", "Procs"), sockets*cores*threads)
	if cpus == sockets*cores {
		threads = 1 // The site counts cores as CPUs.
	}
	reserved := cmp.Or(len(slurm.ParseCPUs(node.Settings.Get("CpuSpecList"))), number("CoreSpecCount")*threads)
	return cpus - reserved, threads, number("RealMemory") - number("MemSpecLimit")
}
