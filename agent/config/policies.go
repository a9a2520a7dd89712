package config

import (
	"fmt"
	"regexp"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"

	"cotenant/agent/internal/policy"
)

// maxPolicies keeps a submission quick: the filter looks at each of them.
const maxPolicies = 1000

const policyKeys = "one_gpu, first_run, max_share, extend_time, idle_warn, idle_cancel, guests, guests_opt_out, mode or limit"

var (
	policyKey = regexp.MustCompile(`^policies\[\d+\]\.(.*)$`)
	slurmName = regexp.MustCompile(`^[^\s,*?[:cntrl:]]{1,200}$`)
)

// unknownPolicyKey is nil for a key that is not in a policy.
func unknownPolicyKey(key string) error {
	switch match := policyKey.FindStringSubmatch(key); {
	case match == nil:
		return nil
	case strings.EqualFold(match[1], "dry_run"):
		return fmt.Errorf("unknown key %.60q: for a dry run, write one_gpu: dry_run in place of one_gpu: auto", key)
	default:
		return fmt.Errorf("unknown key %.60q: a policy matches by partition, qos or account, and sets %s", key, policyKeys)
	}
}

// checkPolicyForm finds what would be decoded as something else: a key with no value matches every job.
func checkPolicyForm(value any) error {
	entries, isList := value.([]any)
	if value != nil && !isList {
		return fmt.Errorf("policies must be a list: write it as in %q", "policies: [{partition: class, one_gpu: 25%}]")
	}
	for i, entry := range entries {
		keys, isMap := entry.(map[string]any)
		if !isMap {
			return fmt.Errorf("policies[%d] must be keys with values, as in %q", i, "{partition: class, one_gpu: 25%}")
		}
		for key, value := range keys {
			if value == nil || strings.Trim(fmt.Sprint(value), "[] ,;") == "" {
				return fmt.Errorf("policies[%d].%.60s has no value: give it one, or take the key out", i, key)
			}
		}
	}
	return nil
}

// checkPolicyNames finds a key given twice in different case, and a name that YAML reads as another, as 0123 is 83.
func checkPolicyNames(text []byte) error {
	var file map[string]yaml.Node
	_ = yaml.Unmarshal(text, &file) // its form is checked elsewhere
	for key, list := range file {
		var entries []map[string]yaml.Node
		if !strings.EqualFold(key, "policies") || list.Decode(&entries) != nil {
			continue
		}
		for i, entry := range entries {
			seen := map[string]bool{}
			for key, value := range entry {
				if key = strings.ToLower(key); seen[key] {
					return fmt.Errorf("policies[%d].%.60s is given twice: keep one", i, key)
				}
				seen[key] = true
				if name := misread(&value); name != "" && slices.Contains([]string{"partition", "qos", "account"}, key) {
					return fmt.Errorf("policies[%d].%s: %.40s would be read as a number or date: put it in quotes", i, key, name)
				}
			}
		}
	}
	return nil
}

func misread(names *yaml.Node) string {
	for _, name := range append(names.Content, names) {
		var read any
		if name.Kind == yaml.ScalarNode && name.Decode(&read) == nil && read != nil && fmt.Sprint(read) != name.Value {
			return name.Value
		}
	}
	return ""
}

func validatePolicies(policies policy.List) []error {
	if len(policies) > maxPolicies {
		return []error{fmt.Errorf("policies: %d is more than %d. One policy can list many names, as in account: [a, b]", len(policies), maxPolicies)}
	}
	var problems []error
	for i, p := range policies {
		fault := func(format string, args ...any) {
			problems = append(problems, fmt.Errorf("policies[%d]%s", i, fmt.Sprintf(format, args...)))
		}
		names := slices.Concat(p.Partition, p.QOS, p.Account)
		if len(names) == 0 {
			fault(" names no jobs: give it a partition, qos or account")
		}
		if at := slices.IndexFunc(names, func(name string) bool { return !slurmName.MatchString(name) }); at >= 0 {
			fault(": %.40q is no name of a partition, QOS or account: list each in full, as in [a, b]", names[at])
		}
		if p.Terms == (policy.Terms{}) {
			fault(" sets nothing: give it %s", policyKeys)
		}
		if p.IdleCancel > 0 && (p.IdleWarn >= p.IdleCancel || p.IdleWarn == policy.Never) {
			fault(".idle_warn must come before idle_cancel, since no job is cancelled unwarned: give it a shorter time, or take it out")
		}
		if p.MaxShare.Whole || p.MaxShare.Auto {
			fault(".max_share: %v is not a share: write 100%% for no limit", p.MaxShare)
		}
		if p.FirstRun.Auto {
			fault(".first_run: %v is not a share: write one, as in 25%%, or whole", p.FirstRun)
		}
		checkWithin := func(key string, one, most policy.Amount) {
			if most.Fraction > 0 && one.Fraction > most.Fraction || most.Bytes > 0 && one.Bytes > most.Bytes {
				fault(".%s: %v is above max_share, %v: lower the one or raise the other", key, one, most)
			}
		}
		checkWithin("one_gpu", p.OneGPU, p.MaxShare)
		checkWithin("first_run", p.FirstRun, p.MaxShare)
	}
	return problems
}
