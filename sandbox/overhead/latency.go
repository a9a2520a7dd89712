package main

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"time"

	"cotenant/sandbox/cluster"
)

func (b bench) latency() error {
	return b.onPair(func(*cluster.Options) {}, func(p pair) {
		p.compare("srun true, CPU only", b.rounds, timeCPUJob)
		p.compare("srun true, with a share", b.rounds, func(s *sandbox) time.Duration { return s.time("srun --gres=shard:2 true") })
		jobs := map[*sandbox]string{p.stock: p.stock.allocate("--gres=shard:2"), p.ours: p.ours.allocate("--gres=shard:2")}
		p.compare("a step in a share job", b.rounds, func(s *sandbox) time.Duration { return s.time("srun --jobid=%s true", jobs[s]) })
	})
}

func timeCPUJob(s *sandbox) time.Duration { return s.time("srun true") }

// migLatency is apart because every job on a node with a MIG GPU is kept from others' instances.
func (b bench) migLatency() error {
	return b.onPair(func(o *cluster.Options) { o.MIGGPUs = 1 }, func(p pair) {
		p.compare("CPU only, beside a MIG GPU", b.rounds, timeCPUJob)
		fmt.Printf("%-30s %s, with a driver that takes no time\n", "prolog to a MIG instance", migPrologs(p.ours, min(b.rounds, 40)))
	})
}

// migPrologs runs the prolog by hand, for allocations that have had none because they have no step.
func migPrologs(s *sandbox, rounds int) (times timings) {
	for range rounds {
		job := s.allocate("--gres=shard:2 --gpu-mode=mig")
		times = append(times, s.time("SLURM_JOB_GPUS=1 SLURM_JOB_ID=%s SLURMD_NODENAME=%s cotenant-prolog", job, s.NodeNames[0]))
		s.sh("cotenant status | grep 2g && scancel %s", job)
		s.settle()
	}
	return times
}

// programStart times a program that does nothing, which every command of a share job's script resembles.
func (b bench) programStart() error {
	library, err := filepath.Abs(filepath.Join(b.products, "libcotenant_interposer.so"))
	if err == nil {
		_, err = os.Stat(library) // the loader would only warn
	}
	if err != nil {
		return err
	}
	var times [2]timings
	for turn := range 20 * b.rounds {
		side := (turn + turn/2) % 2
		program := exec.CommandContext(b.ctx, "/bin/true")
		program.Env = []string{"LD_PRELOAD=" + []string{"", library}[side]}
		began := time.Now()
		if err := program.Run(); err != nil {
			return err
		}
		times[side] = append(times[side], time.Since(began))
	}
	fmt.Printf("%-30s alone %-27s preloaded %-26s %+.0f µs\n", "start of /bin/true", times[0], times[1], 1e6*(times[1].median()-times[0].median()))
	return nil
}
