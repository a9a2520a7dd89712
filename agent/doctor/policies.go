package doctor

import (
	"slices"
	"strings"

	"cotenant/agent/internal/policy"
	"cotenant/agent/setup"
	"cotenant/agent/slurm"
)

func checkPolicies(f Facts) Finding {
	policies := f.Config.Policies
	seesScript := f.Conf.IsController(f.Host) && !f.Conf.CopiedFromSlurmctld
	hasFilter := f.Conf.Lists("JobSubmitPlugins", "lua") && (f.HasFilter() || !seesScript)
	switch {
	case f.ConfigErr != nil:
		return skip("needs the settings")
	case f.PluginFollowsPolicies() && !hasFilter:
		return fail("the plugin has %s, but there is no submit filter, so srun gets no GPU", setup.PoliciesArgument).
			cure("Take it out of %s, or add the filter: %s", f.Plugins()[0].Place(), runInit)
	case len(policies) == 0:
		return ok("there are none, so only jobs that ask for a share get one")
	case !hasFilter:
		return fail("there is no submit filter, so one_gpu and max_share are not in force").cure(runInit)
	case policies.SharesOneGPU() && len(f.Plugins()) > 0 && !f.PluginFollowsPolicies():
		return fail("one_gpu is not in force for srun").cure("Add %s to %s, on every host.", setup.PoliciesArgument, f.Plugins()[0].Place())
	case f.ControllerErr != nil:
		return skip("needs slurmctld")
	case f.RulesErr != nil:
		return warn("the policies' names cannot be checked: %v", f.RulesErr).cure("Run doctor on a host that reaches slurmdbd.")
	}
	if strays := f.Rules.Strays(); len(strays) > 0 {
		return fail("%s", some(strays)).cure("Correct the name in %s, or take it out.", f.ConfigPath)
	}
	if names := f.unsharedPolicyPartitions(); len(names) > 0 {
		return warn("one_gpu has no effect in %s, where no GPU is shared", some(names)).cure("Give those nodes shards: " + runInit)
	}
	if nodes := f.unsharedPolicyNodes(); len(nodes) > 0 {
		return warn("jobs that one_gpu turns into shares cannot run on %.200s, so they may wait while those GPUs are idle", slurm.JoinHosts(nodes)).
			cure("Give those nodes shards, or keep the policy to a partition of the nodes that have them.")
	}
	if policies.SharesOneGPU() && f.Conf.Lists("AllowSpecResourcesUsage", "yes") && f.Version.Before(slurm.Version{26, 5}) {
		return warn("under one_gpu, a job with --core-spec or --thread-spec may never start, since this Slurm may hide those from the filter").
			cure("Set AllowSpecResourcesUsage=no, or have such jobs use a partition with no one_gpu.")
	}
	if err := f.Config.Idle.FindCommand(); err != nil && f.onGPUNode() {
		return fail("idle.command cannot be run: %v", err).cure("Install the program on every GPU node, or correct its path in %s.", f.ConfigPath)
	}
	return ok("%d, and Slurm knows every name in them", len(policies))
}

// oneGPUPartitions are those that a policy names to give shares in place of one GPU.
func (f *Facts) oneGPUPartitions() []slurm.ConfPartition {
	return slices.DeleteFunc(slices.Clone(f.Conf.Partitions), func(partition slurm.ConfPartition) bool {
		return !slices.ContainsFunc(f.Config.Policies, func(p policy.Policy) bool {
			return (p.OneGPU.IsShare() || p.OneGPU.Auto) && slurm.HasFold(p.Partition, partition.Name)
		})
	})
}

func (f *Facts) unsharedPolicyPartitions() []string {
	var names []string
	for _, partition := range f.oneGPUPartitions() {
		if len(f.sharedGRES(partition.Nodes...)) == 0 {
			names = append(names, partition.Name)
		}
	}
	return names
}

// unsharedPolicyNodes have GPUs and no shares, in a partition whose requests for one GPU become shares.
func (f *Facts) unsharedPolicyNodes() []string {
	underPolicy := map[string]bool{}
	for _, partition := range f.oneGPUPartitions() {
		for _, name := range partition.Nodes {
			underPolicy[name] = true
		}
	}
	var names []string
	for _, node := range f.Conf.Nodes {
		if node.Count("gpu") > 0 && node.Count("shard", "mps") == 0 {
			names = append(names, slices.DeleteFunc(slices.Clone(node.Names), func(name string) bool { return !underPolicy[name] })...)
		}
	}
	return names
}

func checkSiteRule(f Facts) Finding {
	if f.Conf.Lists("JobSubmitPlugins", "lua") && f.RuleSeeksGPU() {
		return warn(`%s seems to look for "gpu" in a job's request, so it may turn shares away or miss them`, f.SubmitScript()).cure(setup.SiteRuleCure)
	}
	return ok("no rule in the submit script seems to know only whole GPUs")
}

// policiesIn is the part of the filter's table that holds them.
func policiesIn(table string) string {
	_, rest, _ := strings.Cut(table, "\n\tpolicies = {")
	policies, _, _ := strings.Cut(rest, "\n\t},")
	return policies
}
