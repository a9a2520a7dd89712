package slurm

import (
	"context"
	"errors"
	"fmt"
	"strings"
)

// ErrNoTerminal means that nothing listens for a job, as after salloc --no-shell.
var ErrNoTerminal = errors.New("the job has no terminal")

// Notify prints a line on the terminal of a job's srun or salloc, or into a batch job's standard error.
func (c Client) Notify(ctx context.Context, job Job, message string) error {
	_, err := c.run(ctx, "scontrol", "notify", fmt.Sprint(job.JobID), message)
	if err != nil && !job.Batch && strings.Contains(err.Error(), "presently disabled") {
		return ErrNoTerminal
	}
	return err
}

// Cancel ends a job. The last task of an array has the array's own id, by which all would be ended.
func (c Client) Cancel(ctx context.Context, job Job) error {
	_, err := c.run(ctx, "scancel", job.DisplayID)
	return err
}
