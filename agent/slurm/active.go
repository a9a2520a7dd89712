package slurm

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
)

// activeStates are those in which a job holds resources.
var activeStates = []string{"RUNNING", "SUSPENDED", "STOPPED", "CONFIGURING", "COMPLETING"}

// Active returns the restart count of those of these jobs that hold resources on the node, and
// perhaps of others. It asks about each, since squeue fetches the whole cluster's jobs and nodes.
func (c Client) Active(ctx context.Context, node string, ids []uint32) (map[uint32]int, error) {
	active := map[uint32]int{}
	for _, id := range ids {
		switch job, err := c.Job(ctx, id, node); {
		case errors.Is(err, ErrNoJob):
		case IsAway(err):
			return nil, err
		case err != nil: // such as a job whose own text hides its state
			return c.AllActive(ctx, node)
		case !slices.Contains(activeStates, job.State):
		case len(job.CPUs) == 0: // it is elsewhere, or Slurm no longer shows where
			return c.AllActive(ctx, node)
		default:
			active[id] = job.Restart
		}
	}
	return active, nil
}

// AllActive is Active for every job on a node. It makes slurmctld list the whole queue.
func (c Client) AllActive(ctx context.Context, node string) (map[uint32]int, error) {
	text, err := c.run(ctx, "squeue", "--noheader", "--all", "--nodelist="+node,
		"--states="+strings.Join(activeStates, ","), "--Format=JobID:|,RestartCnt:")
	if err != nil {
		return nil, err
	}
	active := map[uint32]int{}
	for line := range strings.Lines(text) {
		var id uint32
		var restarts int
		if _, err := fmt.Sscanf(line, "%d|%d", &id, &restarts); err != nil {
			return nil, fmt.Errorf("unexpected squeue line %.60q: %w", line, err)
		}
		active[id] = restarts
	}
	return active, nil
}
