package share

// Sizer says who chose the size of a job's request, and in what form.
type Sizer string

// The sizers. A job that typed --gres itself has none.
const (
	ByPercent Sizer = "percent" // --gpu-share=25%
	ByMemory  Sizer = "memory"  // --gpu-share=10G
	ByAuto    Sizer = "auto"    // --gpu-share=auto
	ByPolicy  Sizer = "policy"  // one GPU, under a policy that names a share
	ByHistory Sizer = "history" // one GPU, under one_gpu: auto
	ByTrial   Sizer = "trial"   // the same in a dry run, which changes nothing
)

// IsImposed tells whether the job asked for a whole GPU, which a policy may have replaced.
func (s Sizer) IsImposed() bool { return s == ByPolicy || s == ByHistory }

// Sizing is how a run came by its size and its time limit.
type Sizing struct {
	By   Sizer `json:"by,omitempty"`
	Most int   `json:"most_count,omitempty"` // the largest count that its policy and QOS allow; 0 if none is known
	// Restarts is how often the job has been started again because its share was too small.
	Restarts int `json:"restarts,omitempty"`

	// TrialShare and TrialMemory are what a dry run would have given the job. They are 0 for a whole GPU.
	TrialShare  float64 `json:"trial_share,omitempty"`
	TrialMemory uint64  `json:"trial_memory_bytes,omitempty"`

	AskedSeconds float64 `json:"time_limit_seconds,omitempty"` // its time limit at its start; 0 if none is known
	AddedSeconds float64 `json:"time_added_seconds,omitempty"` // what it was given for the time that it lost
}

// Outcome is how a run's script ended or, with no script, its steps. It is empty while that is unknown.
type Outcome string

// The outcomes.
const (
	Completed Outcome = "completed"
	Failed    Outcome = "failed" // also cancelled, or out of time
)

// WasRefusedMemory tells whether any of the run's allocations was refused at its limit.
func (r *Run) WasRefusedMemory() bool {
	return r.Usage.Kernels != nil && r.Usage.Kernels.Refusals > 0 || r.HasNote(NoteOutOfMemory)
}

// RanOutOfMemory tells whether the run's share was too small. A refusal that it survived is no
// shortage: frameworks meet one, free their cache and carry on.
func (r *Run) RanOutOfMemory() bool {
	gaveUp := r.Usage.Kernels != nil && r.Usage.Kernels.GaveUp
	return r.HasNote(NoteWatchdog) || r.WasRefusedMemory() && (r.Outcome != Completed || gaveUp)
}
