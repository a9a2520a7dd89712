package fill

import (
	"cmp"
	"fmt"
	"slices"

	"cotenant/agent/pack/place"
	"cotenant/agent/pack/speed"
	"cotenant/agent/pack/table"
	"cotenant/agent/share"
)

const (
	shardsPerGPU = 1000
	maxPerNode   = 64
	maxGPUs      = 20_000
	maxAmount    = 1 << 30
)

// ReadNodes reads a node list in the form of Alibaba's 2023 GPU trace.
func ReadNodes(path string) ([]place.Node, error) {
	t, err := table.Open(path, "cpu_milli", "memory_mib", "gpu")
	if err != nil {
		return nil, err
	}
	var nodes []place.Node
	gpus := 0
	for i, row := range t.Rows {
		gpu, count := place.GPU{Type: row.Text("model"), Shards: shardsPerGPU, Free: shardsPerGPU}, row.Int("gpu", 0, maxPerNode)
		gpus += count
		if gpus > maxGPUs || i >= maxGPUs {
			return nil, fmt.Errorf("%s has more than %d nodes or GPUs: simulate a part of the cluster", path, maxGPUs)
		}
		nodes = append(nodes, place.Node{
			Name:      cmp.Or(row.Text("sn"), fmt.Sprint(i)),
			MilliCPUs: row.Int("cpu_milli", 0, maxAmount),
			Memory:    uint64(row.Int("memory_mib", 0, maxAmount)) * share.MiB,
			GPUs:      slices.Repeat([]place.GPU{gpu}, count),
		})
	}
	if t.Err() == nil && gpus == 0 {
		return nil, fmt.Errorf("%s lists no GPU, so there is nothing to fill", path)
	}
	return nodes, t.Err()
}

// ReadJobs reads a pod list of the same trace. It has requests and no use, so each job is unknown
// and held to its share.
func ReadJobs(path string) ([]place.Job, error) {
	t, err := table.Open(path, "cpu_milli", "memory_mib", "num_gpu", "gpu_milli")
	if err != nil {
		return nil, err
	}
	unknown := speed.Fitted().Load(speed.Unknown())
	var jobs []place.Job
	for _, row := range t.Rows {
		job := place.Job{Memory: uint64(row.Int("memory_mib", 0, maxAmount)) * share.MiB, Mode: share.MPS, Load: unknown}
		job.MilliCPUs = row.Int("cpu_milli", 0, maxAmount)
		if gpus := row.Int("num_gpu", 0, maxPerNode); gpus > 0 {
			job.Types = row.Text("gpu_spec")
			switch milli := row.Int("gpu_milli", 1, shardsPerGPU); {
			case milli == shardsPerGPU:
				job.WholeGPUs = gpus
			case gpus == 1:
				job.Shards = milli
			default:
				row.Refuse("gpu_milli", "1000 for a job with several GPUs")
			}
		}
		jobs = append(jobs, job)
	}
	return jobs, t.Err()
}
