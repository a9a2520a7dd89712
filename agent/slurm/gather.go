package slurm

import "fmt"

// GatherCommand is a step with a task on each of a batch job's nodes. It does nothing, and ends once
// the plugin has let every task start. A job of one node needs none. The variable is spank/plugin.h's.
// With any option for the count of tasks, srun would take one node instead of all.
func (c Client) GatherCommand(job Job) []string {
	if !job.Batch || len(job.Nodes) < 2 && job.Components < 2 {
		return nil
	}
	command := []string{
		c.locate("srun"), fmt.Sprint("--jobid=", job.JobID), "--job-name=cotenant-wait", "--export=COTENANT_GATHER=1",
		"--overlap", "--cpu-bind=none", "--mpi=none", "--wait=0", "--chdir=/", "--input=none", "--quiet",
	}
	if job.Components > 1 {
		command = append(command, fmt.Sprint("--het-group=0-", job.Components-1))
	}
	return append(command, "/bin/true")
}
