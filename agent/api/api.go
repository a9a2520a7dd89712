// Package api is the agent's socket protocol: one JSON request and one JSON reply a connection.
// Who the caller is comes from the kernel, never from a request.
package api

import (
	"time"

	"cotenant/agent/share"
)

// Op is an operation. Each one can be repeated without harm.
type Op string

// Operations for Slurm's daemons only.
const (
	Prolog    Op = "prolog"
	Epilog    Op = "epilog"
	StepStart Op = "step_start"
	TaskStart Op = "task_start" // a MIG job's task is in its cgroup, and has not run yet
	StepEnd   Op = "step_end"
)

// Operations for anyone. They return only the jobs that the caller may see.
const (
	Status   Op = "status"
	Runs     Op = "runs"
	OwnGrant Op = "own_grant" // asks for the grant of the job that the calling process is in
)

// Request is one call to the agent.
type Request struct {
	Op      Op            `json:"op"`
	JobID   uint32        `json:"job_id,omitempty"`
	Restart int           `json:"restart,omitempty"` // Prolog, Epilog; -1 if Slurm did not say
	Options share.Options `json:"options,omitzero"`  // Prolog, StepStart
	Batch   bool          `json:"batch,omitempty"`   // StepStart, StepEnd: this is the batch step
	Gather  bool          `json:"gather,omitempty"`  // StepStart: this is the step of Reply.Gather
	PID     int           `json:"pid,omitempty"`     // TaskStart: the task. StepEnd: its slurmstepd, if not the caller
	Failed  bool          `json:"failed,omitempty"`  // StepEnd: a task did not exit 0
	Query   share.Query   `json:"query,omitzero"`    // Runs
	Time    time.Time     `json:"time,omitzero"`     // Epilog: when the hook began; an older hook does not say
	Records bool          `json:"records,omitempty"` // answer with Reply.Records instead of JSON
}

// Reply is the agent's answer.
type Reply struct {
	Error  string        `json:"error,omitempty"`
	Grant  *share.Grant  `json:"grant,omitempty"`  // StepStart; nil means ask again. OwnGrant
	Lines  []string      `json:"lines,omitempty"`  // StepEnd: to print after the job's output
	Status *share.Status `json:"status,omitempty"` // Status
	Runs   *share.Page   `json:"runs,omitempty"`   // Runs
	// Waiting comes instead of StepStart's grant while the job's GPU has no room for it, and says so to its owner.
	Waiting string `json:"waiting,omitempty"`
	// Gather is a command that a batch step runs before the job's script. It ends once every node has room for the job.
	Gather []string `json:"gather,omitempty"`
}
