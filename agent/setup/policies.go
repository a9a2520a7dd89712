package setup

import (
	"regexp"
	"slices"
	"strings"
)

// PoliciesArgument is the plugin's leave for srun to hand its request for one GPU to the submit filter.
const PoliciesArgument = "policies=on"

// PluginFollowsPolicies tells whether plugstack.conf has PoliciesArgument.
func (s Site) PluginFollowsPolicies() bool {
	plugins := s.Plugins()
	return len(plugins) > 0 && slices.Contains(plugins[0].Args, PoliciesArgument)
}

func (p *planner) addPlugin() {
	p.SharesOneGPU = p.SharesOneGPU && !p.Observe && !p.LacksLua // without the filter, srun would get no GPU
	switch plugins := p.Plugins(); {
	case len(plugins) == 0:
		p.open(p.Conf.Plugstack.Path, "The plugin adds the --gpu-* options and gives each task its limits.").add(p.PluginLine())
	case p.SharesOneGPU && !p.PluginFollowsPolicies():
		p.replace(plugins[0].ConfLine, "With "+PoliciesArgument+", a policy's one_gpu holds for srun too.", p.PluginLine())
	}
}

var (
	readsRequest = regexp.MustCompile(`tres_per_|\.gres\b`)
	seeksGPU     = regexp.MustCompile(`(?i)(find|match|==|~=)[^\n]*["'][^"'\n]*gpu`)
)

// SiteRuleCure is for a script that RuleSeeksGPU.
const SiteRuleCure = `Let it take "shard" (or "mps") in a job's GRES as it takes "gpu". ` +
	"Until then, such jobs pass it with --gres=gpu:1 beside --gpu-share."

// RuleSeeksGPU tells whether the site's job_submit.lua seems to look for "gpu" in a request, and for no share.
func (s Site) RuleSeeksGPU() bool {
	code := ReadCode(s.SubmitScript())
	return readsRequest.MatchString(code) && seeksGPU.MatchString(code) && !strings.Contains(code, "shard") && !strings.Contains(code, "mps")
}
