package fleet

import (
	"context"
	"slices"
	"strings"

	"cotenant/agent/slurm"
)

// Installed counts GPUs as Slurm does, whether or not their nodes are up.
type Installed struct {
	GPUs                int
	ByPartition, ByType map[string]int
}

// Installed counts the GPUs that these partitions, or all, have now. Where only this host's jobs
// could be read, it counts this host's GPUs.
func (s *Source) Installed(ctx context.Context, partitions []string) (Installed, error) {
	var names []string
	if s.LocalOnly {
		agents, _ := s.findAgents(ctx) // Each has warned of those that do not answer.
		for _, agent := range agents {
			names = append(names, agent.status.Node)
		}
		if len(names) == 0 {
			return Installed{}, ErrNoAgent
		}
	}
	nodes, err := slurm.Client{BinDir: s.Site.SlurmBinDir}.Nodes(ctx, names...)
	installed := Installed{ByPartition: map[string]int{}, ByType: map[string]int{}}
	for _, node := range nodes {
		if !slices.ContainsFunc(node.Partitions, func(name string) bool { return among(partitions, Text(name)) }) {
			continue
		}
		for gpuType, count := range node.Counts("gpu") {
			installed.GPUs += count
			installed.ByType[strings.ToLower(gpuType)] += count
			for _, partition := range node.Partitions {
				installed.ByPartition[partition] += count
			}
		}
	}
	return installed, err
}
