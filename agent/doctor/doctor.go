// Package doctor checks an installation. It changes nothing, gives a cure with every fault, and
// never passes a check that it could not make.
package doctor

import (
	"fmt"
	"strings"
)

// Status is a check's outcome.
type Status string

// The outcomes. Only Fail makes the command fail.
const (
	OK   Status = "ok"
	Warn Status = "warn"
	Fail Status = "fail"
	Skip Status = "skip" // it does not apply to this host, or rests on a check that failed
)

// Finding is what one check found.
type Finding struct {
	Check  string `json:"check"`
	Status Status `json:"status"`
	Detail string `json:"detail"`
	Cure   string `json:"cure,omitempty"`
}

// Report is every finding.
type Report struct {
	Failed   int       `json:"failed"`
	Warnings int       `json:"warnings"`
	Checks   []Finding `json:"checks"`
}

// need returns why a check cannot be made, or "".
type need func(Facts) string

type check struct {
	name  string
	run   func(Facts) Finding
	needs []need
}

func checks() []check {
	conf, node, gpus := []need{hasConf}, []need{hasConf, isGPUNode}, []need{hasConf, isGPUNode, hasGPUs}
	shares := []need{hasConf, sharesGPUs}
	return []check{
		{"files", checkFiles, nil},
		{"settings", checkSettings, nil},
		{"slurm.conf", checkConf, nil},
		{"settings-path", checkSettingsPath, conf},
		{"slurmctld", checkController, conf},
		{"plugin", checkPlugin, conf},
		{"plugin-build", checkPluginBuild, conf},
		{"hooks", checkHooks, conf},
		{"site-scripts", checkSiteScripts, conf},
		{"shards", checkShards, conf},
		{"gpu-types", checkTypes, shares},
		{"gpu-cores", checkCores, conf},
		{"device-cgroup", checkDeviceCgroup, shares},
		{"submit-filter", checkFilter, shares},
		{"filter-table", checkTable, []need{hasConf, sharesGPUs, isController}},
		{"site-rule", checkSiteRule, []need{hasConf, sharesGPUs, isController}},
		{"policies", checkPolicies, conf},
		{"guests", checkGuests, conf},
		{"sizing", checkSizing, conf},
		{"accounting", checkAccounting, conf},
		{"privacy", checkPrivacy, conf},
		{"billing", checkBilling, shares},
		{"limits", checkLimits, shares},
		{"driver", checkDriver, node},
		{"agent", checkAgent, node},
		{"database", checkDatabase, gpus},
		{"compute-mode", checkComputeMode, gpus},
		{"mps", checkMPS, gpus},
		{"mps-shm", checkSharedMemory, gpus},
		{"mig-mode", checkMIGMode, gpus},
		{"mig-filter", checkMIGFilter, append(gpus, hasMIG)},
		{"mig-gres", checkMIG, append(gpus, hasMIG)},
		{"mig-nvml", checkNVMLHolders, append(gpus, hasMIG)},
	}
}

// Examine makes every check that applies to this host.
func Examine(facts Facts) Report { return examine(facts, checks()) }

func examine(facts Facts, checks []check) Report {
	var report Report
	for _, c := range checks {
		finding := c.make(facts)
		finding.Check = c.name
		report.Checks = append(report.Checks, finding)
		switch finding.Status {
		case Fail:
			report.Failed++
		case Warn:
			report.Warnings++
		}
	}
	return report
}

func (c check) make(facts Facts) Finding {
	for _, need := range c.needs {
		if why := need(facts); why != "" {
			return skip(why)
		}
	}
	return c.run(facts)
}

func unless(met bool, why string) string {
	if met {
		return ""
	}
	return why
}

func hasConf(f Facts) string      { return unless(f.Conf != nil, "needs slurm.conf") }
func isGPUNode(f Facts) string    { return unless(f.onGPUNode(), "for nodes with GPUs") }
func isController(f Facts) string { return unless(f.Conf.IsController(f.Host), "for slurmctld's host") }
func hasGPUs(f Facts) string      { return unless(f.InventoryErr == nil, "needs the driver") }
func hasMIG(f Facts) string {
	return unless(len(f.sharedGPUs(true)) > 0, "no shared GPU is in MIG mode")
}
func sharesGPUs(f Facts) string { return unless(len(f.sharedGRES()) > 0, "no node has shards") }

func ok(format string, args ...any) Finding {
	return Finding{Status: OK, Detail: fmt.Sprintf(format, args...)}
}

func warn(format string, args ...any) Finding {
	return Finding{Status: Warn, Detail: fmt.Sprintf(format, args...)}
}

func fail(format string, args ...any) Finding {
	return Finding{Status: Fail, Detail: fmt.Sprintf(format, args...)}
}

func skip(why string) Finding { return Finding{Status: Skip, Detail: why} }

func (f Finding) cure(format string, args ...any) Finding {
	f.Cure = fmt.Sprintf(format, args...)
	return f
}

// some lists the first few of what may be thousands.
func some(items []string) string {
	const most = 5
	if len(items) > most {
		return fmt.Sprintf("%s; and %d more", strings.Join(items[:most], "; "), len(items)-most)
	}
	return strings.Join(items, "; ")
}
