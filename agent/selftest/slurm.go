package selftest

import (
	"context"
	"encoding/json"
	"fmt"
	"os/exec"
	"strings"

	"cotenant/agent/share"
)

const (
	shards  = 8 // of a GPU in the private Slurm
	jobName = "selftest"
)

// sayJob makes a job's first line its id.
const sayJob = `echo "{\"phase\":\"job\",\"job\":$SLURM_JOB_ID}"; exec "$@"`

// inJob is the command that runs a program as a job with so many shards, or with the whole GPU for 0.
func inJob(count int, argv []string, options ...string) []string {
	gres := fmt.Sprint("--gres=shard:", count)
	if count == 0 {
		gres = "--gres=gpu:1"
	}
	command := append([]string{"srun", "--quiet", "--job-name=" + jobName, "--ntasks=1", "--cpus-per-task=4", gres}, options...)
	return append(append(command, "sh", "-c", sayJob, "job"), argv...)
}

// command runs one of Slurm's commands or of ours.
func (t *trial) command(ctx context.Context, name string, arguments ...string) (string, error) {
	var complaint strings.Builder
	command := exec.CommandContext(ctx, name, arguments...)
	command.Stderr = &complaint
	output, err := command.Output()
	if err != nil {
		return "", fmt.Errorf("%s ended with %w: %s", name, err, complaint.String())
	}
	return string(output), nil
}

// joinSlurm finds whether the Slurm is of the kind needed, and sees to it that the check leaves no job in it.
func (t *trial) joinSlurm(n needs) error {
	help, err := t.command(t.ctx, "srun", "--help")
	if err != nil {
		return err
	}
	if ours := strings.Contains(help, "--gpu-share"); ours == (n&stockSlurm != 0) {
		return skipped(fmt.Sprintf("it needs a sandbox that was started with --stock=%t", ours))
	}
	t.atEnd(func() {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(t.ctx), settleLimit)
		defer cancel()
		_, _ = t.command(ctx, "scancel", "--me", "--name="+jobName) // a job that stays shows in the next check
	})
	return nil
}

// jobReport is what the checks read of `cotenant report --json`.
type jobReport struct {
	State       string             `json:"state"`
	Allocations []share.Allocation `json:"allocations"`
	Usage       share.Usage        `json:"usage"`
	PeakBytes   *uint64            `json:"gpu_memory_peak_bytes"`
	Notes       []jobNote          `json:"notes"`
}

type jobNote struct {
	Kind share.NoteKind `json:"kind"`
}

func (t *trial) reportOf(job *process) (jobReport, error) {
	var report jobReport
	text, err := t.command(t.ctx, "cotenant", "report", "--json", fmt.Sprint(job.job.Load()))
	if err == nil {
		err = json.Unmarshal([]byte(text), &report)
	}
	if err == nil && len(report.Allocations) != 1 {
		err = fmt.Errorf("the report of job %d has %d allocations", job.job.Load(), len(report.Allocations))
	}
	return report, err
}

// finalReportOf waits until the agent has seen the job end.
func (t *trial) finalReportOf(job *process) (report jobReport, err error) {
	t.eventually(func() bool {
		report, err = t.reportOf(job)
		return err != nil || report.State != "RUNNING"
	})
	return report, err
}

// limitOf is a job's memory limit, as its report gives it.
func (t *trial) limitOf(job *process) (uint64, error) {
	report, err := t.reportOf(job)
	if err != nil {
		return 0, err
	}
	if report.Allocations[0].MemoryLimit == nil {
		return 0, fmt.Errorf("job %d has no memory limit", job.job.Load())
	}
	return *report.Allocations[0].MemoryLimit, nil
}

// nearLimit fails unless a job got its limit, or at most so much less.
func (t *trial) nearLimit(job *process, what string, got, short uint64) error {
	limit, err := t.limitOf(job)
	if err != nil {
		return err
	}
	t.figure(what, float64(got/share.MiB), fmt.Sprintf("of %d MiB", limit/share.MiB))
	if got > limit || got+short < limit {
		return fmt.Errorf("%s: %d MiB, where the job's limit is %d", what, got/share.MiB, limit/share.MiB)
	}
	return nil
}
