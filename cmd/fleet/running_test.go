package fleet

import (
	"slices"
	"testing"
	"time"

	"cotenant/agent/share"
	"cotenant/agent/slurm"
)

func TestAJobThatAccountingHasOnlyHalfHeardOfIsListedOnce(t *testing.T) {
	listed := &slurm.Listed{}
	listed.JobID, listed.State, listed.Start = 1, "RUNNING", time.Now()
	var states []string
	running := runningJobs{
		source: &Source{}, jobs: map[uint32]*slurm.Listed{1: listed},
		use: func(record *slurm.Record, _ []share.Run) { states = append(states, record.State) },
	}
	running.add(t.Context(), &slurm.Record{JobID: 1, Name: "allocation", State: "PENDING", Start: listed.Start}, nil)
	if running.flush(t.Context()); !slices.Equal(states, []string{"RUNNING"}) {
		t.Errorf("it is listed as %q", states)
	}
}
