package main

import (
	"encoding/json"
	"fmt"
	"slices"
	"time"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"

	"cotenant/agent/share"
	"cotenant/sandbox/cluster"
)

const (
	gpus    = 8
	windows = 3
	window  = 10 * time.Second // the agent's longest regular cycle, but for those of a minute
	// youngJobs is how long the agent saves a new job's use at every sample.
	youngJobs = 30 * time.Second
)

func (b bench) footprint() error {
	if err := b.watchAgent(share.Auto, 0); err != nil {
		return err
	}
	for _, mode := range []share.Mode{share.MPS, share.MIG, share.Timeslice} {
		if err := b.watchAgent(mode, 7); err != nil {
			return err
		}
	}
	return nil
}

// scale stops at 240 jobs since the emulated driver holds 256 processes.
func (b bench) scale() error {
	for _, mode := range []share.Mode{share.MPS, share.Timeslice} {
		for _, perGPU := range []int{3, 30} {
			if err := b.watchAgent(mode, perGPU); err != nil {
				return err
			}
		}
	}
	return nil
}

// watchAgent fills each GPU with so many busy jobs, and measures the agent while they run.
func (b bench) watchAgent(mode share.Mode, perGPU int) error {
	jobs := gpus * perGPU
	return b.onSandbox(func(o *cluster.Options) {
		o.GPUs, o.Shards, o.CPUs, o.Set = gpus, perGPU+1, gpus*(perGPU+1), []string{"mode=" + string(mode)}
	}, func(s *sandbox) error {
		if jobs > 0 {
			s.fill(perGPU)
			time.Sleep(youngJobs)
		}
		agent := s.PID(cluster.AgentName(s.NodeNames[0]))
		var percents []float64
		for range windows {
			percent, err := percentOfCore(agent)
			if err != nil {
				return err
			}
			percents = append(percents, percent)
		}
		status, err := statusOf(agent)
		if running := s.busyJobs(); err == nil && running != jobs {
			err = fmt.Errorf("only %d of %d jobs stayed busy", running, jobs)
		}
		if err != nil {
			return err
		}
		slices.Sort(percents)
		fmt.Printf("%-30s %.2f%% of a core [%.2f, %.2f]; resident %s, at most %s, of which its own %s\n",
			fmt.Sprintf("agent, %d jobs, mode %s", jobs, mode), percents[windows/2], percents[0], percents[windows-1],
			share.FormatSize(status.VmRSS), share.FormatSize(status.VmHWM), share.FormatSize(status.RssAnon))
		return nil
	})
}

// fill goes one GPU at a time. An allocation with no step takes each one's last shard, since eight
// MIG slices hold only seven jobs. Long kernels keep the GPUs busy and leave the host's few cores free.
func (s *sandbox) fill(perGPU int) {
	for filled := 1; filled <= gpus; filled++ {
		s.allocate("--gres=shard:1")
		s.sh("sbatch --quiet --array=1-%d --gres=shard:1 --output=/dev/null --wrap='gpuload --kernel=10ms --burst=50ms alloc=64M busy=1h'", perGPU)
		s.await("every job's first sample", func() bool { return s.busyJobs() == filled*perGPU })
	}
}

// busyJobs counts the jobs whose latest sample shows GPU memory.
func (s *sandbox) busyJobs() int {
	var status struct{ GPUs []share.GPUStatus }
	if text := s.sh("cotenant status --json"); s.err == nil {
		s.err = json.Unmarshal([]byte(text), &status)
	}
	count := 0
	for _, gpu := range status.GPUs {
		for _, job := range gpu.Jobs {
			if job.Now != nil && job.Now.GPUMemory != nil && *job.Now.GPUMemory > 0 {
				count++
			}
		}
	}
	return count
}

// percentOfCore watches a process for a window. It counts the commands that the process runs too.
func percentOfCore(pid int) (float64, error) {
	before, err := cpuTime(pid)
	if err != nil {
		return 0, err
	}
	began := time.Now()
	time.Sleep(window)
	after, err := cpuTime(pid)
	return 100 * (after - before).Seconds() / time.Since(began).Seconds(), err
}

func cpuTime(pid int) (time.Duration, error) {
	const schedulerClock, tick = 2, 10 * time.Millisecond
	var own unix.Timespec // /proc counts in ticks, too coarse for an idle agent
	if err := unix.ClockGettime(int32(^pid<<3|schedulerClock), &own); err != nil {
		return 0, err
	}
	process, err := procfs.NewProc(pid)
	if err != nil {
		return 0, err
	}
	stat, err := process.Stat()
	return time.Duration(own.Nano()) + time.Duration(stat.CUTime+stat.CSTime)*tick, err
}

func statusOf(pid int) (procfs.ProcStatus, error) {
	process, err := procfs.NewProc(pid)
	if err != nil {
		return procfs.ProcStatus{}, err
	}
	return process.NewStatus()
}
