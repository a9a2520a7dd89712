package filter

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"cotenant/agent/internal/policy"
	"cotenant/agent/share"
	"cotenant/agent/slurm"
)

// Rules are what the site has laid down for jobs: its policies, and what Slurm hides from a Lua script.
type Rules struct {
	Policies   policy.List
	Partitions map[string]slurm.PerGPU
	Limits     slurm.HostLimits // empty where there is no slurmdbd
}

// FetchRules asks slurmctld and, if the settings name one, slurmdbd.
func FetchRules(ctx context.Context, client slurm.Client, settings map[string]string, policies policy.List) (Rules, error) {
	rules := Rules{Policies: policies}
	var err error
	if rules.Partitions, err = client.PartitionDefaults(ctx); err == nil && strings.Contains(settings["AccountingStorageType"], "slurmdbd") {
		rules.Limits, err = client.HostLimits(ctx)
	}
	return rules, err
}

// Strays lists the names in policies that Slurm does not know. Such a policy would match nothing, unseen.
func (r Rules) Strays() []string {
	var strays []string
	for i, p := range r.Policies {
		check := func(key string, names, known []string) {
			for _, name := range names {
				if !slurm.HasFold(known, name) {
					strays = append(strays, fmt.Sprintf("policies[%d].%s: Slurm has no %[2]s %q", i, key, name))
				}
			}
		}
		check("partition", p.Partition, slices.Collect(maps.Keys(r.Partitions)))
		check("qos", p.QOS, slices.Collect(maps.Keys(r.Limits.QOS)))
		if r.Limits.Associations != nil { // without slurmdbd, a job may name any account
			check("account", p.Account, slices.Collect(maps.Keys(r.Limits.Associations)))
		}
	}
	return strays
}

func (r Rules) write(text *strings.Builder, settings map[string]string) {
	fmt.Fprintf(text, "\tper_gpu = %s,\n", perGPURow(slurm.ParsePerGPU(settings["JobDefaults"])))
	perNode, _ := strconv.Atoi(settings["DefMemPerNode"]) // 0 for UNLIMITED
	fmt.Fprintf(text, "\tjob_requeue = %t, def_mem_per_node = %d,\n", !slices.Contains([]string{"0", "no"}, strings.ToLower(settings["JobRequeue"])), perNode)
	writeRows(text, "partition_per_gpu", r.Partitions, perGPURow)

	enforced := strings.Contains(settings["AccountingStorageEnforce"], "limits")
	limitRow := func(l slurm.HostLimit) string {
		if !enforced {
			l = slurm.HostLimit{OnlyQOS: l.OnlyQOS}
		}
		return row(field("cpus", l.CPUs), field("mib", l.MiB), field("node_cpus", l.NodeCPUs), field("node_mib", l.NodeMiB),
			count("shard", l.Shards), count("mps", l.MPS), count("node_shard", l.NodeShards), count("node_mps", l.NodeMPS),
			field("needs_gpu", l.NeedsGPU), field("only_qos", l.OnlyQOS))
	}
	fmt.Fprintf(text, "\tmilligpu = %t,\n", r.Limits.CountsMilliGPU && strings.Contains(settings["AccountingStorageTRES"], slurm.MilliGPUTRES))
	writeRows(text, "qos", r.Limits.QOS, limitRow)
	// Most users have only what their account has, and the table must not change whenever one is added.
	associations := maps.Clone(r.Limits.Associations)
	maps.DeleteFunc(associations, func(name string, limit slurm.HostLimit) bool {
		account, _, isUser := strings.Cut(name, "/")
		return isUser && limit == r.Limits.Associations[account]
	})
	writeRows(text, "associations", associations, limitRow)

	text.WriteString("\tpolicies = {\n")
	for _, p := range r.Policies {
		fmt.Fprintf(text, "\t\t%s,\n", row(nameSet("partition", p.Partition), nameSet("qos", p.QOS), nameSet("account", p.Account),
			amount("one_gpu", p.OneGPU), amount("first_run", p.FirstRun), field("extend_time", float64(p.ExtendTime)),
			amount("max_share", p.MaxShare), field("mode", string(p.Mode)), field("limit", float64(p.Limit)),
			choice("guests", p.Guests), choice("guests_opt_out", p.OptOut)))
	}
	text.WriteString("\t},\n")
}

func writeRows[T any](text *strings.Builder, name string, values map[string]T, describe func(T) string) {
	fmt.Fprintf(text, "\t%s = {\n", name)
	for _, key := range slices.Sorted(maps.Keys(values)) {
		if described := describe(values[key]); described != row() {
			fmt.Fprintf(text, "\t\t[%s] = %s,\n", Quote(key), described)
		}
	}
	text.WriteString("\t},\n")
}

func perGPURow(d slurm.PerGPU) string { return row(field("cpus", d.CPUs), field("mib", d.MiB)) }

func row(fields ...string) string {
	return "{ " + strings.Join(slices.DeleteFunc(fields, func(field string) bool { return field == "" }), ", ") + " }"
}

// field is empty for a zero value, which Lua then reads as nil.
func field[T comparable](name string, value T) string {
	var zero T
	if value == zero {
		return ""
	}
	if text, isText := any(value).(string); isText {
		return name + " = " + Quote(text)
	}
	return fmt.Sprintf("%s = %v", name, value)
}

func count(name string, limit slurm.Count) string {
	if !limit.IsSet {
		return ""
	}
	return fmt.Sprintf("%s = %d", name, limit.Most)
}

func nameSet(key string, names []string) string {
	if len(names) == 0 {
		return ""
	}
	var fields []string
	for _, name := range names {
		fields = append(fields, fmt.Sprintf("[%s] = true", Quote(strings.ToLower(name))))
	}
	return key + " = " + row(fields...)
}

func amount(key string, a policy.Amount) string {
	if a == (policy.Amount{}) {
		return ""
	}
	return key + " = " + row(field("text", a.String()), field("whole", a.Whole), field("auto", a.Auto), field("dry_run", a.DryRun),
		field("fraction", a.Fraction), field("mib", a.Bytes/share.MiB))
}
