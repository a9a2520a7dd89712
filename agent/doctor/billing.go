package doctor

import (
	"fmt"
	"maps"
	"math"
	"slices"
	"strconv"
	"strings"

	"cotenant/agent/internal/billing"
	"cotenant/agent/setup"
	"cotenant/agent/slurm"
)

func checkBilling(f Facts) Finding {
	cure := billing.Check(f.Conf.Partitions, billing.GRESOf(f.Conf.Nodes))
	if len(cure.Faults) == 0 {
		return ok("no partition bills GPUs and lets shares go free")
	}
	var weights []string
	for _, name := range slices.Sorted(maps.Keys(cure.Weights)) {
		weights = append(weights, fmt.Sprintf("%s for %s", cure.Weights[name], name))
	}
	text := fmt.Sprintf("Set TRESBillingWeights to %s. `cotenant init` prints that as a patch.", some(weights))
	if cure.Factor > 1 {
		text += " " + cure.Warning()
	}
	return fail("shares cost less than their part of a GPU in partition %s", some(cure.Faults)).cure("%s", text)
}

// overManyJobs are the limits to which a job with GPUs and one with a share both add.
var overManyJobs = []string{"GrpTRES", "GrpTRESMins", "GrpTRESRunMins", "MaxTRESPerUser", "MaxTRESPerAccount"}

// gap returns the items that would make a limit on GPUs hold for shares too, and whether shares escape it altogether.
func (f *Facts) gap(limit slurm.Limit) (items []string, escapes bool) {
	values := map[string]float64{}
	for item := range strings.SplitSeq(strings.ToLower(limit.TRES), ",") {
		name, value, _ := strings.Cut(strings.TrimSpace(item), "=")
		name, _, _ = strings.Cut(name, ":") // any type
		number, _ := strconv.ParseFloat(value, 64)
		values[name] = max(values[name], number)
	}
	gpus, counted := values["gres/gpu"]
	if _, covered := values[slurm.MilliGPUTRES]; !counted || covered {
		return nil, false
	}
	for _, gres := range f.sharedGRES() {
		count, covered := values["gres/"+gres]
		if !covered {
			count, escapes = math.Round(gpus*f.perGPU(gres)), true
		}
		items = append(items, fmt.Sprintf("gres/%s=%.0f", gres, count))
	}
	// A limit on one type of GPU says nothing of the others, which milligpu would count too.
	if gpus > 0 && slices.Contains(overManyJobs, limit.Field) && strings.Contains(limit.TRES, "gres/gpu=") {
		return append(items, fmt.Sprintf("%s=%.0f", slurm.MilliGPUTRES, 1000*gpus)), escapes
	}
	if !escapes {
		return nil, false
	}
	return items, true
}

// perGPU is how much of a GRES a GPU has, on the first node that has any.
func (f *Facts) perGPU(gres string) float64 {
	for _, node := range f.Conf.Nodes {
		if node.Count(gres) > 0 {
			return float64(node.Count(gres)) / float64(max(node.Count("gpu"), 1))
		}
	}
	return 1
}

func checkLimits(f Facts) Finding {
	if !f.Conf.UsesSlurmdbd() {
		return skip("there is no slurmdbd")
	}
	if f.LimitsErr != nil {
		return warn("the limits cannot be read: %v", f.LimitsErr).cure("Run doctor on a host that reaches slurmdbd.")
	}
	var commands []string
	escaped := 0
	for _, limit := range f.Limits {
		items, escapes := f.gap(limit)
		if escapes {
			escaped++
		}
		if len(items) > 0 {
			commands = append(commands, fmt.Sprintf("sacctmgr modify %s set %s=%s", limit.Owner, limit.Field, strings.Join(items, ",")))
		}
	}
	if len(commands) == 0 {
		return ok("every limit on GPUs holds for shares too")
	}
	finding := warn("under %d of the limits on GPUs, as much again can be held in shares", len(commands))
	if escaped > 0 {
		finding = fail("a job can go around %d of the limits on GPUs by asking for shares", escaped)
	}
	return finding.cure("%s", f.limitsCure(commands))
}

// limitsCure can be pasted into a shell, once slurm.conf has what it needs.
func (f *Facts) limitsCure(commands []string) string {
	cure := strings.Join(commands, "; ")
	switch {
	case !strings.Contains(cure, slurm.MilliGPUTRES):
		return cure
	case !f.HasMilliGPU():
		return fmt.Sprintf("Add %s to Licenses and %s to AccountingStorageTRES, and restart slurmctld. Then: %s; cotenant filter-table",
			setup.MilliGPULicences, slurm.MilliGPUTRES, cure)
	default:
		return cure + "; cotenant filter-table"
	}
}
