package fleet

import (
	"cmp"
	"context"
	"maps"
	"slices"

	"cotenant/agent/slurm"
)

// GPUsByType divides the GPUs of a job that has several types. It is nil for any other job.
func (j Job) GPUsByType() map[Text]float64 {
	var byType map[Text]float64
	add := func(gpuType string, gpus float64) {
		if byType == nil {
			byType = map[Text]float64{}
		}
		byType[Text(gpuType)] += gpus
	}
	if !j.Complete() {
		for gpuType, count := range j.typedGPUs {
			add(gpuType, float64(count))
		}
	} else if j.hasSeveralTypes() {
		for _, held := range j.Allocations() {
			add(cmp.Or(held.GPUType, held.GPUName), held.Share)
		}
	}
	return byType
}

func (j Job) hasSeveralTypes() bool {
	var first string
	for r := range j.Runs {
		for a := range j.Runs[r].Allocations {
			held := &j.Runs[r].Allocations[a]
			gpuType := cmp.Or(held.GPUType, held.GPUName)
			if first = cmp.Or(first, gpuType); gpuType != first {
				return true
			}
		}
	}
	return false
}

// shardsNow is how many shards a GPU of a running job's has, by Slurm's table of nodes. It is 0 if that does not tell.
func (s *Source) shardsNow(ctx context.Context, record *slurm.Record) (perGPU int) {
	if s.nodes == nil {
		ctx, cancel := context.WithTimeout(ctx, liveTimeout)
		defer cancel()
		nodes, _ := slurm.Client{BinDir: s.Site.SlurmBinDir}.Nodes(ctx) // With no answer, the size stays unknown.
		s.nodes = map[string]slurm.Node{}
		for _, node := range nodes {
			s.nodes[node.Name] = node
		}
	}
	names, _ := slurm.ExpandHosts(record.NodeList)
	for _, name := range names {
		gpus, shards := s.nodes[name].Counts("gpu"), s.nodes[name].Counts("shard")
		if _, typed := shards[record.Alloc.GPUType]; typed {
			shards = map[string]int{record.Alloc.GPUType: shards[record.Alloc.GPUType]}
		}
		for gpuType, count := range shards {
			cards := gpus[gpuType]
			if gpuType == "" && len(gpus) == 1 {
				cards = slices.Collect(maps.Values(gpus))[0]
			}
			if cards == 0 || count%cards != 0 || perGPU != 0 && perGPU != count/cards {
				return 0
			}
			perGPU = count / cards
		}
	}
	return perGPU
}
