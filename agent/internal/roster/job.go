package roster

import (
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sirupsen/logrus"

	"cotenant/agent/config"
	"cotenant/agent/jobdir"
	"cotenant/agent/meter"
	"cotenant/agent/share"
)

// Stage is how far a job has come on this node.
type Stage int

// The stages, in order.
const (
	Admitted Stage = iota // Its mode is chosen, but its limits are not set up.
	Running               // Its limits are in force, or it has been refused, and it has its grant.
	Ending                // What it held is being given back, or has been.
)

// maxNotes keeps a job that faults in a loop from growing its record without end.
const maxNotes = 32

// Job is one run of a Slurm job that holds cards, or a share of one, on this node.
type Job struct {
	// These do not change once the job is on the roster.
	share.Job
	Request share.Request
	Cards   []*Card // one for each allocation; a share has exactly one
	Dir     jobdir.Dir
	Log     logrus.FieldLogger
	// Settings are those for its first card when it was admitted. A reload does not change its limits.
	Settings  config.Config
	Refusal   string    // why it may not run, if it may not
	Resumed   bool      // An earlier agent admitted it, and its processes may be running.
	Priority  int       // Slurm's, at admission
	SlurmCPUs string    // its CPUs here in Slurm's numbers; empty if an earlier agent admitted it
	Rival     uint32    // a job to which Slurm has given the same card, or 0
	Ceiling   float64   // on its compute, by its own limit and its policy; 0 if it has none, or an earlier agent admitted it
	Padded    int       // the shards that Slurm counts for it, if the waiting room has raised them
	Gather    []string  // the command that waits for all its nodes, if it has several and this agent admitted it
	Deadline  time.Time // the end of its time limit at admission; zero if it has none, or that is unknown

	// The job's lock (Roster.Lock) guards these.
	Grant    share.Grant
	Recorded bool // Its record has gone to the database, and must be closed there.
	Requeued bool // We have sent it back to the queue.

	MPS atomic.Pointer[MPSPlace] // is nil unless the job has joined a server. The MPS enforcer writes it.
	// Idle is nil unless the job's first node is to hear that it is idle here. The idle watcher writes it.
	Idle atomic.Pointer[share.IdleSpell]

	mu        sync.Mutex
	run       share.Run
	stage     Stage
	page      *meter.Page
	instances []string // the UUID of its MIG instance on each card, if it has one
	latest    *share.Sample
	told      int // how many of its notes have been printed into the job
	stored    int // how many of its notes have gone to the database
}

// MPSPlace is where a job's processes run under MPS.
type MPSPlace struct {
	Server  int   // tells the servers of one card apart
	Outside []int // the latest processes that were found to be no clients of it
}

// NewJob prepares a job that is not on the roster yet.
func (r *Roster) NewJob(run share.Run) (*Job, error) {
	j := &Job{
		Job: run.Job, Request: run.Request, Dir: jobdir.For(r.RunDir, run.JobID), Log: r.Log.WithField("job", run.JobID),
		run: run, instances: make([]string, len(run.Allocations)), stored: len(run.Notes),
	}
	for _, allocation := range run.Allocations {
		c := r.FindCard(func(c *Card) bool { return c.UUID == allocation.GPUUUID })
		if c == nil {
			return nil, fmt.Errorf("job %d was on %s, which is gone", run.JobID, allocation.GPUUUID)
		}
		j.Cards = append(j.Cards, c)
	}
	if len(j.Cards) == 0 {
		return nil, fmt.Errorf("the record of job %d names no GPU", run.JobID)
	}
	j.Settings = r.SettingsFor(j.Card())
	return j, nil
}

// Card is the card of the job's share, or the first of its whole cards.
func (j *Job) Card() *Card { return j.Cards[0] }

// Allocation is what the job holds of that card.
func (j *Job) Allocation() share.Allocation { return j.AllocationOn(j.Card()) }

// AllocationOn is what the job holds of one of its cards.
func (j *Job) AllocationOn(c *Card) share.Allocation {
	j.mu.Lock()
	defer j.mu.Unlock()
	return j.run.Allocations[slices.Index(j.Cards, c)]
}

// IsWhole tells whether an allocation is of a whole card, and not of a share.
func IsWhole(a share.Allocation) bool { return a.GRES == "gpu" }

// HoldsShare tells whether the job has a part of a card.
func (j *Job) HoldsShare() bool { return !IsWhole(j.Allocation()) }

// SharesMemory tells whether only software keeps the job's memory from its neighbours'.
func (j *Job) SharesMemory() bool {
	a := j.Allocation()
	return a.MemoryLimit != nil && a.MIGProfile == nil
}

// ContextReserve is the memory that was set aside for the job's CUDA context when its limit was worked out.
func (j *Job) ContextReserve() uint64 { return uint64(j.Settings.Memory.ContextReserve) }

// Mode names the enforcer of the job. A job of whole cards needs one if any of them does.
func (j *Job) Mode() share.Mode {
	j.mu.Lock()
	defer j.mu.Unlock()
	for i := range j.run.Allocations {
		if mode := j.run.Allocations[i].Mode; mode != share.Whole {
			return mode
		}
	}
	return share.Whole
}

// Record returns a copy of the job's record.
func (j *Job) Record() share.Run {
	j.mu.Lock()
	defer j.mu.Unlock()
	return j.run.Clone()
}

// Update changes the job's record. The change must be quick, and must call no method of the job.
func (j *Job) Update(change func(*share.Run)) {
	j.mu.Lock()
	defer j.mu.Unlock()
	change(&j.run)
}

// Stage is how far the job has come.
func (j *Job) Stage() Stage {
	j.mu.Lock()
	defer j.mu.Unlock()
	return j.stage
}

// SetStage is for the node alone.
func (j *Job) SetStage(stage Stage) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.stage = stage
}

// Page is the job's meter page, or nil if it runs without the interposer.
func (j *Job) Page() *meter.Page {
	j.mu.Lock()
	defer j.mu.Unlock()
	return j.page
}

// SwapPage replaces the job's meter page, and returns the one that the caller must now close, or nil.
func (j *Job) SwapPage(page *meter.Page) (earlier *meter.Page) {
	j.mu.Lock()
	defer j.mu.Unlock()
	earlier, j.page = j.page, page
	return earlier
}

// InstanceOn is the UUID of the job's MIG instance on one of its cards, or "".
func (j *Job) InstanceOn(c *Card) string {
	j.mu.Lock()
	defer j.mu.Unlock()
	return j.instances[slices.Index(j.Cards, c)]
}

// SetInstanceOn records the job's MIG instance on one of its cards.
func (j *Job) SetInstanceOn(c *Card, uuid string) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.instances[slices.Index(j.Cards, c)] = uuid
}

// SetLatest keeps a full sample for Status.
func (j *Job) SetLatest(sample *share.Sample) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.latest = sample
}

// StatusOn describes the job on one of its cards.
func (j *Job) StatusOn(c *Card) share.JobStatus {
	j.mu.Lock()
	defer j.mu.Unlock()
	return share.JobStatus{
		JobID: j.JobID, DisplayID: j.DisplayID, UID: j.UID, User: j.User, Account: j.Account,
		Partition: j.Partition, Name: j.Name, Start: j.Start,
		Allocation: j.run.Allocations[slices.Index(j.Cards, c)], Now: j.latest, IdleSeconds: j.run.Usage.IdleSeconds,
		Kernels: j.run.Usage.Kernels, Visit: j.run.Usage.Visit, Hosting: j.run.Usage.Hosting,
	}
}

// Note tells the job's owner, in the job's output and its report, and the admin in the log.
// A note that the job already has is dropped.
func (j *Job) Note(kind share.NoteKind, format string, args ...any) {
	text := fmt.Sprintf(format, args...)
	j.mu.Lock()
	first := !j.run.HasNote(kind)
	added := len(j.run.Notes) < maxNotes && j.run.AddNote(kind, text)
	j.mu.Unlock()
	if added && first {
		j.CountHarm(func(harm *share.Harm) { harm.Noted[kind]++ })
	}
	if added {
		j.Log.WithField("note", kind).Info(text)
	}
}

// TakeUntoldNotes returns the notes that have not been printed into the job, and counts them as printed.
func (j *Job) TakeUntoldNotes() []share.Note {
	j.mu.Lock()
	defer j.mu.Unlock()
	notes := slices.Clone(j.run.Notes[j.told:])
	j.told = len(j.run.Notes)
	return notes
}

// HasUnstoredNotes tells whether the job has had a note since RecordToStore.
func (j *Job) HasUnstoredNotes() bool {
	j.mu.Lock()
	defer j.mu.Unlock()
	return j.stored < len(j.run.Notes)
}

// RecordToStore is Record for a caller that will write the whole of it to the database.
func (j *Job) RecordToStore() share.Run {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.stored = len(j.run.Notes)
	return j.run.Clone()
}
