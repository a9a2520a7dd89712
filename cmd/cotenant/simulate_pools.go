package main

import (
	"cmp"
	"fmt"
	"maps"
	"math"
	"slices"
	"strconv"
	"strings"

	"cotenant/agent/pack/replay"
	"cotenant/agent/share"
	"cotenant/cmd/text"
)

// sitePool gathers the jobs that ran on the same GPUs.
type sitePool struct {
	jobs          []replay.Job
	held          map[int64]float64 // the change in GPUs held at each second
	waited, waits float64           // the sum and the number of the waits that are known
	gpus          int               // 0 until it is sized
	memory        uint64            // of one GPU; 0 if unknown
}

// peak is the most GPUs that the pool's jobs held at once.
func (p *sitePool) peak() int {
	var held, peak float64
	for _, second := range slices.Sorted(maps.Keys(p.held)) {
		held += p.held[second]
		peak = max(peak, held)
	}
	return max(int(math.Ceil(peak-1e-6)), 1)
}

func (p *sitePool) widest() int {
	return slices.MaxFunc(p.jobs, func(a, b replay.Job) int { return a.GPUs - b.GPUs }).GPUs
}

// applyPoolFlag reads NAME=GPUS[:SIZE].
func applyPoolFlag(flag string, pools map[string]*sitePool) error {
	name, value, _ := strings.Cut(flag, "=")
	count, size, hasSize := strings.Cut(value, ":")
	gpus, err := strconv.Atoi(strings.TrimSpace(count))
	if err != nil || gpus < 1 || gpus > maxReplayGPUs {
		return fmt.Errorf("--pool is %.60q: write a name and from 1 to %d GPUs, as in gpu/a100=64 or gpu/v100=16:32G", flag, maxReplayGPUs)
	}
	names := slices.Sorted(maps.Keys(pools))
	at := slices.IndexFunc(names, func(each string) bool { return strings.EqualFold(each, strings.TrimSpace(name)) })
	if at < 0 {
		return fmt.Errorf("--pool: no job ran in %.60q: the dump has %.300s", name, text.Clean(strings.Join(names, ", ")))
	}
	pool := pools[names[at]]
	if pool.gpus = gpus; hasSize {
		pool.memory, err = parseGPUMemory("--pool", size)
	}
	return err
}

func parseGPUMemory(flag, size string) (uint64, error) {
	bytes, err := share.ParseSize(size)
	if err != nil || bytes < share.GiB {
		return 0, fmt.Errorf("%s has the size %.40q: write one of at least 1G", flag, size)
	}
	return bytes, nil
}

// sizePools gives each pool its GPUs. Like has what is the same in all of them, and the memory of GPUs that have none recorded.
func (f *replayFlags) sizePools(pools map[string]*sitePool, like replay.Site) (sized []replay.Pool, err error) {
	var peaks, total int
	for _, pool := range pools {
		pool.gpus = pool.peak()
		peaks += pool.gpus
	}
	for _, flag := range f.pools {
		if err := applyPoolFlag(flag, pools); err != nil {
			return nil, err
		}
	}
	for _, name := range slices.Sorted(maps.Keys(pools)) {
		pool, site := pools[name], like
		if f.gpus > 0 {
			pool.gpus = max(int(math.Round(float64(f.gpus*pool.gpus)/float64(peaks))), 1)
		}
		site.Nodes, site.Memory = f.nodesFor(pool.gpus), cmp.Or(pool.memory, like.Memory)
		if total += pool.gpus; total > maxReplayGPUs {
			return nil, fmt.Errorf("the pools have more than %d GPUs: dump one partition", maxReplayGPUs)
		}
		if widest := pool.widest(); widest > site.GPUs() {
			return nil, fmt.Errorf("a job in %s asks for %d GPUs, and that pool would have %d: simulate a larger one, with --pool or --gpus", text.Clean(name), widest, site.GPUs())
		}
		next := replay.Pool{Name: name, Site: site, Jobs: pool.jobs}
		if pool.waits > 0 {
			next.RealWait = new(pool.waited / pool.waits)
		}
		sized = append(sized, next)
	}
	return sized, nil
}
