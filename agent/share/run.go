package share

import (
	"slices"
	"time"
)

// Key names one run of a job. Job ids wrap and requeued jobs keep theirs, so all four parts are needed.
type Key struct {
	Cluster string    `json:"cluster"`
	JobID   uint32    `json:"job_id"` // Slurm's raw id
	Restart int       `json:"restart"`
	Start   time.Time `json:"start"`
}

// Job is what Slurm says about a run. Name and Command are the user's own text.
type Job struct {
	Key
	DisplayID string    `json:"display_id"` // as squeue shows it: 41, 41_3 or 41+1
	UID       int       `json:"uid"`
	GID       int       `json:"gid"`
	User      string    `json:"user"`
	Account   string    `json:"account"`
	Partition string    `json:"partition"`
	QOS       string    `json:"qos"`
	Name      string    `json:"name"`
	Command   string    `json:"command"`
	Work      string    `json:"work,omitempty"` // the submit filter's digest of what it runs
	Submit    time.Time `json:"submit"`
	Batch     bool      `json:"batch"`
	Nodes     []string  `json:"nodes"` // every node on which the job holds a GPU or a share
}

// Run is the record of one run of a job on one node.
type Run struct {
	Job
	Node        string       `json:"node"`
	End         *time.Time   `json:"end"` // nil while it runs
	Request     Request      `json:"request"`
	Allocations []Allocation `json:"allocations"` // one per GPU; a share job has exactly one
	Usage       Usage        `json:"usage"`
	Notes       []Note       `json:"notes"`
	// AsOf is when a running job's node sent this record through Slurm. It is zero in any other record.
	AsOf    time.Time `json:"as_of,omitzero"`
	Sizing  Sizing    `json:"sizing,omitzero"`
	Outcome Outcome   `json:"outcome,omitempty"`
}

// Cap says whether a job can use more compute than its share while neighbours idle.
type Cap string

// The kinds of cap.
const (
	Fixed    Cap = "fixed"
	Elastic  Cap = "elastic"
	Uncapped Cap = "none"
)

// Allocation is what a run holds of one GPU.
type Allocation struct {
	Node    string `json:"node"`
	GPUUUID string `json:"gpu_uuid"`
	GPUName string `json:"gpu_name"`
	GPUType string `json:"gpu_type"` // Slurm's Type=
	Mode    Mode   `json:"mode"`
	Reason  string `json:"mode_reason"`

	GRES        string  `json:"gres"` // "shard", "mps", "gpu", or GuestGRES with a count of 0
	Count       int     `json:"count"`
	CountPerGPU int     `json:"count_per_gpu"`
	Share       float64 `json:"share"` // Count / CountPerGPU

	Cap           Cap      `json:"cap"`
	ComputeLimit  float64  `json:"compute_limit"`  // the most of the GPU that it can use, 0 to 1
	ThreadPercent *float64 `json:"thread_percent"` // under MPS
	MIGProfile    *string  `json:"mig_profile"`

	GPUMemory   uint64  `json:"gpu_memory_bytes"`   // the whole GPU's memory
	MemoryLimit *uint64 `json:"memory_limit_bytes"` // what the job can allocate; nil if not limited

	CPUs    int    `json:"cpus"`     // the job's, on this node
	CPUList string `json:"cpu_list"` // the same, as kernel CPU numbers
}

// NoteKind tells scripts what a note is about.
type NoteKind string

// The kinds of note.
const (
	NoteMode           NoteKind = "mode"            // it runs in another way than it asked for
	NoteNotEnforced    NoteKind = "not_enforced"    // a limit was not in force
	NoteFarCPUs        NoteKind = "far_cpus"        // Slurm gave it cores far from its GPU
	NoteOutOfMemory    NoteKind = "out_of_memory"   // an allocation was refused at the limit
	NoteWatchdog       NoteKind = "watchdog"        // it held more memory than its share
	NoteOwnFault       NoteKind = "own_fault"       // it faulted the MPS server
	NoteNeighbourFault NoteKind = "neighbour_fault" // another client faulted the MPS server
	NoteGrowth         NoteKind = "growth"          // its memory is forecast to outgrow the share
	NoteRefused        NoteKind = "refused"         // it was not allowed to start
	NoteShortfall      NoteKind = "shortfall"       // its guarantee was not in force
	NoteResized        NoteKind = "resized"         // its share proved too small, and it is started again
	NoteTimeLimit      NoteKind = "time_limit"      // it lost time to its share, and got that back or could not
	NoteGuest          NoteKind = "guest"           // it was a guest and was sent away, or it waited for one to leave
	NoteIdle           NoteKind = "idle"            // it was warned that its GPU was idle
	NoteIdleCancel     NoteKind = "idle_cancel"     // it was cancelled for that
	NoteClients        NoteKind = "mps_clients"     // its MPS server was short of room for processes
)

// Note is something that the job's owner should know.
type Note struct {
	Kind NoteKind `json:"kind"`
	Text string   `json:"text"`
}

// AddNote records a note once, and tells whether it was new.
func (r *Run) AddNote(kind NoteKind, text string) bool {
	note := Note{Kind: kind, Text: text}
	if slices.Contains(r.Notes, note) {
		return false
	}
	r.Notes = append(r.Notes, note)
	return true
}

// HasNote tells whether the run has a note of this kind.
func (r *Run) HasNote(kind NoteKind) bool {
	return slices.ContainsFunc(r.Notes, func(note Note) bool { return note.Kind == kind })
}

// Clone returns a copy that later samples and notes do not change.
func (r *Run) Clone() Run {
	clone := *r
	clone.Allocations = slices.Clone(r.Allocations)
	clone.Notes = slices.Clone(r.Notes)
	clone.Usage.Timeline.Points = slices.Clone(r.Usage.Timeline.Points)
	return clone
}
