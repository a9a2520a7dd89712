package replay

import (
	"fmt"

	"cotenant/agent/pack/speed"
)

// What holds in every replay, in the words of its report.
var (
	turnsAssumption = fmt.Sprintf("Under time slices, on stock shards and with cotenant alike, jobs that want the GPU at once take even turns, "+
		"switching costs %.0f%%, and %.0f%% of a job's gaps are too short for a neighbour to use.", 100*speed.SwitchCost, 100*lostGaps)
	restartAssumption = fmt.Sprintf("A run whose share is too small fails when it first needs the memory, at the earliest after %d s. "+
		"It loses its work and %d s more, and keeps its place in the queue.", startUp, requeueing)
	slurmAssumption = "Jobs start in order of submission, with no priorities or backfill. Nodes have two sockets, and Slurm picks the GPU by its own rule. " +
		"Steering takes no time, and a job that has to queue is left to Slurm. CPUs and host memory never run short."
)
