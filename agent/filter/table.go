// Package filter prepares the table from which the Lua submit filter learns the cluster's GPUs.
// The table is data only: every name in it is quoted.
package filter

import (
	"cmp"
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

// DefaultPath is where the filter looks for its table.
const DefaultPath = "/etc/cotenant/gpus.lua"

// Table is the text of the table, and the nodes with shared GPUs that it lacks.
type Table struct {
	Text    string
	Missing []string // their agents have published nothing
	Strays  []string // see Rules.Strays
}

// Fetch builds the table of a site with no policies.
func Fetch(ctx context.Context, client slurm.Client) (Table, error) {
	return FetchFor(ctx, client, nil)
}

// FetchFor builds the table from what Slurm holds, and from the site's policies.
func FetchFor(ctx context.Context, client slurm.Client, policies policy.List) (Table, error) {
	settings, err := client.Settings(ctx)
	if err != nil {
		return Table{}, err
	}
	version, err := client.Version(ctx)
	if err != nil {
		return Table{}, err
	}
	nodes, err := client.Nodes(ctx)
	if err != nil {
		return Table{}, err
	}
	rules, err := FetchRules(ctx, client, settings, policies)
	return rules.Build(nodes, settings, version), err
}

// Build makes the table of a site with no rules.
func Build(nodes []slurm.Node, settings map[string]string, version slurm.Version) Table {
	return Rules{}.Build(nodes, settings, version)
}

// Build writes a row for each kind of GPU: those of one type on nodes of one shape.
func (r Rules) Build(nodes []slurm.Node, settings map[string]string, version slurm.Version) Table {
	table := Table{Strays: r.Strays()}
	counts := map[string]int{}
	for _, node := range nodes {
		if node.Offer == nil && len(node.Counts("shard"))+len(node.Counts("mps")) > 0 {
			table.Missing = append(table.Missing, node.Name)
		}
		onNode := map[string]int{}
		gpus := gpusOf(node)
		for _, gpu := range gpus {
			onNode[gpu.Type]++
		}
		for _, gpu := range gpus {
			counts[describe(r.lessGuests(node), gpu, len(gpus), onNode[gpu.Type])]++
		}
	}

	var text strings.Builder
	prefix := "gres/"
	if version.Before(slurm.Version{23, 11}) {
		prefix = "gres:"
	}
	perCPU, _ := strconv.Atoi(settings["MaxMemPerCPU"]) // 0 for UNLIMITED
	perNode, _ := strconv.Atoi(settings["MaxMemPerNode"])
	defaultPerCPU, _ := strconv.Atoi(settings["DefMemPerCPU"])
	fmt.Fprintf(&text, "-- Written by `cotenant filter-table`. Run it again when GPUs, nodes, partitions, limits or policies change.\n"+
		"return {\n\tversion = 1, gres_prefix = %s,\n\tmemory_is_consumable = %t, max_mem_per_cpu = %d, max_mem_per_node = %d, def_mem_per_cpu = %d,\n",
		Quote(prefix), strings.Contains(strings.ToUpper(settings["SelectTypeParameters"]), "MEMORY"), perCPU, perNode, defaultPerCPU)
	r.write(&text, settings)
	writeGuests(&text, nodes)
	text.WriteString("\tkinds = {\n")
	for _, row := range slices.Sorted(maps.Keys(counts)) {
		fmt.Fprintf(&text, "\t\t{ %s, count = %d },\n", row, counts[row])
	}
	table.Text = text.String() + "\t},\n}\n"
	return table
}

// gpusOf includes the GPUs of nodes with no agent, since whole-GPU jobs can go there.
func gpusOf(node slurm.Node) []share.GPUOffer {
	if node.Offer != nil {
		return node.Offer.GPUs
	}
	var gpus []share.GPUOffer
	for gpuType, count := range node.Counts("gpu") {
		gpus = append(gpus, slices.Repeat([]share.GPUOffer{{Type: gpuType, Mode: share.Whole}}, count)...)
	}
	return gpus
}

func describe(node slurm.Node, gpu share.GPUOffer, nodeGPUs, ofType int) string {
	var partitions, sizes []string
	for _, name := range node.Partitions {
		partitions = append(partitions, fmt.Sprintf("[%s] = true", Quote(name)))
	}
	row := fmt.Sprintf("type = %s, mode = %s, shard = %d, mps = %d, free_mib = %d, overhead_mib = %d,\n\t\t  "+
		"partitions = { %s }, cores = %d, threads = %d, memory_mib = %d, node_gpus = %d, on_node = %d",
		Quote(gpu.Type), Quote(string(gpu.Mode)), gpu.Shards, gpu.MPS, gpu.Free/share.MiB, (gpu.Overhead()+share.MiB-1)/share.MiB,
		strings.Join(partitions, ", "), node.Cores(), cmp.Or(node.Threads, 1), node.MemoryMiB, nodeGPUs, ofType)
	if gpu.Guest != nil && gpu.Mode != share.Observed && len(gpu.MIGSizes) == 0 {
		row += ", guest = 1"
	}
	for _, size := range gpu.MIGSizes {
		sizes = append(sizes, fmt.Sprintf("{ shards = %d, mib = %d }", size.Shards, size.Bytes/share.MiB))
	}
	if len(sizes) > 0 && gpu.Mode != share.Observed {
		row += ",\n\t\t  mig = { " + strings.Join(sizes, ", ") + " }"
	}
	return row
}

// Quote writes any text as a string that every version of Lua reads back unchanged.
func Quote(text string) string {
	var quoted strings.Builder
	for _, b := range []byte(text) {
		if b < ' ' || b > '~' || b == '"' || b == '\\' {
			fmt.Fprintf(&quoted, `\%03d`, b)
		} else {
			quoted.WriteByte(b)
		}
	}
	return `"` + quoted.String() + `"`
}
