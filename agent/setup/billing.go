package setup

import (
	"slices"
	"strings"

	"cotenant/agent/internal/billing"
	"cotenant/agent/slurm"
)

func (p *planner) addBilling() {
	const reason = "A share is billed as its part of a GPU."
	cure := billing.Check(p.Conf.Partitions, p.gresOf)
	for name, weights := range cure.Weights {
		p.setInPartition(name, "TRESBillingWeights", weights, reason)
	}
	p.extend("AccountingStorageTRES", reason, cure.TRES...)
	if cure.Factor > 1 {
		p.leave("%s", cure.Warning())
	}
}

// MilliGPULicences is our item in Licenses=. There are so many that no job ever waits for one.
const MilliGPULicences = slurm.MilliGPU + ":1000000000"

// HasMilliGPU tells whether a limit can count slurm.MilliGPU.
func (s Site) HasMilliGPU() bool {
	return s.declaresMilliGPU() && s.Conf.Lists("AccountingStorageTRES", slurm.MilliGPUTRES)
}

func (s Site) declaresMilliGPU() bool {
	return slices.ContainsFunc(strings.Split(s.Conf.Get("Licenses"), ","), func(item string) bool { return strings.HasPrefix(item, slurm.MilliGPU+":") })
}

func (p *planner) addMilliGPU() {
	const reason = "One limit can count whole GPUs and shares together, as milligpu. No job gets that licence until a limit names it."
	enforces := func(word string) bool { return p.Conf.Lists("AccountingStorageEnforce", word) }
	if p.LacksLua || !p.Conf.UsesSlurmdbd() || !slices.ContainsFunc([]string{"limits", "safe", "all"}, enforces) {
		return
	}
	if !p.declaresMilliGPU() {
		p.extend("Licenses", reason, MilliGPULicences)
	}
	p.extend("AccountingStorageTRES", reason, slurm.MilliGPUTRES)
	if !p.HasMilliGPU() {
		p.leave("Shares escape your limits on gres/gpu. Once slurmctld has restarted, `cotenant doctor` prints the sacctmgr commands that mend them.")
	}
}
