package slurm

import (
	"context"
	"strings"
)

// RunningOf is List for the jobs that these users, or all, have running or suspended.
func (c Client) RunningOf(ctx context.Context, users []string) ([]Listed, error) {
	args := []string{"--states=RUNNING,SUSPENDED"}
	if len(users) > 0 {
		args = append(args, "--user="+strings.Join(users, ","))
	}
	return c.list(ctx, args...)
}

// QueueState is a job's state according to slurmctld, which knows of a change before accounting
// does and forgets a job some minutes after its end. It is "" if slurmctld does not say.
func (c Client) QueueState(ctx context.Context, job JobRef) string {
	listing, _ := c.run(ctx, "squeue", "--noheader", "--array", "--states=all", "--format=%A %i %T", "--jobs="+job.Display)
	for line := range strings.Lines(listing) {
		if fields := strings.Fields(line); len(fields) == 3 && (fields[0] == job.Display || fields[1] == job.Display) {
			return fields[2]
		}
	}
	return ""
}
