package slurm

import (
	"context"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// PerGPU is what a site gives a job for each whole GPU: DefCpuPerGPU and DefMemPerGPU. 0 is not set.
type PerGPU struct{ CPUs, MiB int }

var perGPUDefault = regexp.MustCompile(`(?i)Def(Cpu|Mem)PerGPU=(\d+)`)

// ParsePerGPU reads the JobDefaults of the cluster or of a partition.
func ParsePerGPU(text string) (defaults PerGPU) {
	for _, match := range perGPUDefault.FindAllStringSubmatch(text, -1) {
		if number, _ := strconv.Atoi(match[2]); strings.EqualFold(match[1], "cpu") {
			defaults.CPUs = number
		} else {
			defaults.MiB = number
		}
	}
	return defaults
}

// PartitionDefaults has an entry for every partition.
func (c Client) PartitionDefaults(ctx context.Context) (map[string]PerGPU, error) {
	text, err := c.run(ctx, "scontrol", "--all", "--oneliner", "show", "partition")
	partitions := map[string]PerGPU{}
	for line := range strings.Lines(text) {
		if rest, found := strings.CutPrefix(line, "PartitionName="); found {
			name, rest, _ := strings.Cut(rest, " ")
			partitions[name] = ParsePerGPU(rest)
		}
	}
	return partitions, err
}

// HostLimit is the most that a QOS or an association lets one job have. 0 is no limit.
type HostLimit struct {
	CPUs, MiB         int // over all of its nodes
	NodeCPUs, NodeMiB int
	NeedsGPU          bool   // its MinTRES counts whole GPUs, which a share does not have
	OnlyQOS           string // an association's one QOS, which its jobs get though it is no default

	Shards, MPS, NodeShards, NodeMPS Count `json:",omitzero"`
}

// Count is a limit for which 0 means that none may be had.
type Count struct {
	Most  int
	IsSet bool
}

func (c Count) within(list, name string) Count {
	for entry := range strings.SplitSeq(list, ",") {
		value, found := strings.CutPrefix(entry, name+"=")
		if most, err := strconv.Atoi(value); found && err == nil && (!c.IsSet || most < c.Most) {
			c = Count{Most: most, IsSet: true}
		}
	}
	return c
}

// HostLimits has an entry for every QOS, and for every association as "account" or "account/user".
type HostLimits struct {
	QOS, Associations map[string]HostLimit
	CountsMilliGPU    bool // some limit is on MilliGPU
}

// MilliGPU is a licence that stands for thousandths of a GPU. Where a limit counts it, the submit filter gives it
// to jobs with whole GPUs and to those with shares, so that one limit holds for both together.
const (
	MilliGPU     = "milligpu"
	MilliGPUTRES = "license/" + MilliGPU
)

// HostLimits asks slurmdbd.
func (c Client) HostLimits(ctx context.Context) (HostLimits, error) {
	show := func(what, format string) (string, error) {
		return c.run(ctx, "sacctmgr", "--noheader", "--parsable2", "show", what, "format="+format)
	}
	qos, err := show("qos", "Name,MinTRES,MaxTRESPerNode,MaxTRES,GrpTRES,MaxTRESPerUser,MaxTRESPerAccount")
	if err != nil {
		return HostLimits{}, err
	}
	associations, err := show("associations", "Account,User,QOS,MaxTRESPerNode,MaxTRES,GrpTRES")
	if err != nil {
		return HostLimits{}, err
	}
	limits := parseHostLimits(qos, associations)
	all, err := c.Limits(ctx)
	limits.CountsMilliGPU = slices.ContainsFunc(all, func(l Limit) bool { return strings.Contains(l.TRES, MilliGPUTRES+"=") })
	return limits, err
}

var leastGPUs = regexp.MustCompile(`gres/gpu(:[^=]*)?=[1-9]`)

func parseHostLimits(qos, associations string) HostLimits {
	limits := HostLimits{QOS: map[string]HostLimit{}, Associations: map[string]HostLimit{}}
	for line := range strings.Lines(qos) {
		if cells := strings.Split(strings.TrimSpace(line), "|"); len(cells) > 3 {
			limits.QOS[cells[0]] = HostLimit{NeedsGPU: leastGPUs.MatchString(cells[1])}.within(cells[2], cells[3:])
		}
	}
	for line := range strings.Lines(associations) {
		if cells := strings.Split(strings.TrimSpace(line), "|"); len(cells) > 4 {
			name := strings.TrimSuffix(cells[0]+"/"+cells[1], "/")
			limit := limits.Associations[name].within(cells[3], cells[4:]) // a user may have one for each partition
			if !strings.Contains(cells[2], ",") && cells[2] != "normal" {
				limit.OnlyQOS = cells[2]
			}
			limits.Associations[name] = limit
		}
	}
	return limits
}

var hostTRES = regexp.MustCompile(`(?:^|,)(cpu|mem)=([\d.]+)([KMGTP]?)`)

// within lowers the limit to lists of TRES.
func (h HostLimit) within(perNode string, perJob []string) HostLimit {
	lower := func(list string, cpus, mib *int) {
		for _, match := range hostTRES.FindAllStringSubmatch(list, -1) {
			number, _ := strconv.ParseFloat(match[2], 64)
			limit, units := cpus, map[string]float64{"": 1, "K": 1 << 10, "M": 1 << 20}
			if match[1] == "mem" {
				limit, units = mib, map[string]float64{"": 1, "M": 1, "G": 1 << 10, "T": 1 << 20, "P": 1 << 30}
			}
			if most := int(number * units[match[3]]); most > 0 && (*limit == 0 || most < *limit) {
				*limit = most
			}
		}
	}
	lower(perNode, &h.NodeCPUs, &h.NodeMiB)
	all := strings.Join(perJob, ",")
	lower(all, &h.CPUs, &h.MiB)
	h.Shards, h.NodeShards = h.Shards.within(all, "gres/shard"), h.NodeShards.within(perNode, "gres/shard")
	h.MPS, h.NodeMPS = h.MPS.within(all, "gres/mps"), h.NodeMPS.within(perNode, "gres/mps")
	return h
}
