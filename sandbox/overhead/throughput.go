package main

import (
	"fmt"
	"slices"
	"strconv"
	"time"

	"cotenant/agent/share"
	"cotenant/sandbox/cluster"
)

func (b bench) roomForJobs(o *cluster.Options) {
	o.SlurmConf = append(o.SlurmConf, fmt.Sprint("MaxArraySize=", b.jobs+1), fmt.Sprint("MaxJobCount=", (2*b.batches+1)*b.jobs+1000))
}

// submissions holds its jobs, so that only submitting is timed. The sides take short turns within a
// batch, so that both meet the same noise.
func (b bench) submissions() error {
	const perTurn = 10
	gres := "shard:2"
	if b.policies > 0 {
		gres = "gpu:1"
	}
	return b.onPair(b.roomForJobs, func(p pair) {
		times := map[*sandbox]timings{}
		for range b.batches {
			took, sides := map[*sandbox]time.Duration{}, []*sandbox{p.stock, p.ours}
			for left := b.jobs; left > 0; left -= perTurn {
				for _, s := range sides {
					took[s] += s.time("for i in $(seq %d); do sbatch --quiet --hold --gres=%s --wrap=true || exit; done", min(left, perTurn), gres)
				}
				slices.Reverse(sides)
			}
			for _, s := range sides {
				times[s] = append(times[s], took[s])
				s.sh("scancel --partition=gpu")
				s.settle()
			}
		}
		p.print(fmt.Sprint(b.jobs, " submissions"), times)
	})
}

// drainOf times many jobs that run one script, and tells what each cost the agent.
func drainOf(script string) func(bench) error {
	return func(b bench) error {
		return b.onPair(b.roomForJobs, func(p pair) {
			p.compare(fmt.Sprintf("%d share jobs of %q", b.jobs, script), b.batches, func(s *sandbox) time.Duration {
				return s.runAll(b.jobs, script)
			})
			if p.ours.err == nil {
				p.ours.err = printAgentCost(p.ours, b.jobs*b.batches)
			}
		})
	}
}

func printAgentCost(s *sandbox, jobs int) error {
	agent := s.PID(cluster.AgentName(s.NodeNames[0]))
	used, err := cpuTime(agent)
	if err != nil {
		return err
	}
	status, err := statusOf(agent)
	if err == nil {
		fmt.Printf("%-30s %.1f ms of CPU a job; resident at most %s\n", "  the agent", 1000*used.Seconds()/float64(jobs), share.FormatSize(status.VmHWM))
	}
	return err
}

// runAll returns when the last job's epilog has ended. Each job must complete.
func (s *sandbox) runAll(jobs int, script string) time.Duration {
	done := s.Path("done")
	s.sh(": >%s", done)
	// The file is watched rather than the queue, since listing a long queue slows slurmctld.
	took := s.time(`sbatch --quiet --array=1-%d --gres=shard:1 --output=/dev/null --wrap='%s && echo >>%s' || exit
		while [ "$(wc -l <%[3]s)" -lt %[1]d ] && { [ $((polls += 1)) -lt 50 ] || { polls=0; squeue -h | grep -q .; }; }; do sleep 0.2; done
		while squeue -h | grep -q .; do sleep 0.02; done`, jobs, script, done)
	if completed := s.sh("wc -l <%s", done); s.err == nil && completed != strconv.Itoa(jobs) {
		s.err = fmt.Errorf("only %s of %d jobs completed", completed, jobs)
	}
	return took
}
