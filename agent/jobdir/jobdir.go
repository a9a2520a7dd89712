// Package jobdir is the part of the run directory that the hooks, the plugin and the agent share.
// Only root writes there, so what it holds can be trusted while the agent is down.
//
//	jobs/ID/grant        marks a job that the plugin must act on (spank/step.c looks for it)
//	jobs/ID/options      the job's options, for an agent that has no record of it
//	jobs/ID/run          the run's record as it was when its limits were set up
//	jobs/ID/steps/PID    a step: named after its slurmstepd, holding a task's /proc/PID/cgroup
//	jobs/ID/meter        the page shared with the interposer
//	jobs/ID/guest        marks a guest whose prolog found no agent
//	jobs/ID/lease        marks a guest, which goes once the agent stops touching this
//	jobs/ID/leave        says that a guest is sent away, and why
//	jobs/ID/script       marks a guest that is a batch job, and jobs/ID/requeued one that Slurm has requeued
//	jobs/ID/unmetered    marks a job that hosts no guests, since it has processes without the interposer
//	guests               says that the node may have guests
//	ended/ID.RESTART     an epilog that the agent missed
//	awaited              the GPUs on which a whole-GPU job's prolog must wait for the agent
package jobdir

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"cotenant/agent/share"
)

// Dir is one job's folder.
type Dir string

// For names a job's folder.
func For(runDir string, jobID uint32) Dir {
	return Dir(filepath.Join(runDir, "jobs", fmt.Sprint(jobID)))
}

// List returns the jobs that have a folder.
func List(runDir string) []uint32 {
	entries, _ := os.ReadDir(filepath.Join(runDir, "jobs"))
	var ids []uint32
	for _, entry := range entries {
		if id, err := strconv.ParseUint(entry.Name(), 10, 32); err == nil {
			ids = append(ids, uint32(id))
		}
	}
	return ids
}

// Create makes the folder. A job's user must be able to pass through it, to reach the meter.
func (d Dir) Create() error { return os.MkdirAll(d.steps(), 0o711) }

// Exists tells whether the folder is there.
func (d Dir) Exists() bool {
	_, err := os.Stat(string(d))
	return err == nil
}

// Remove deletes the folder.
func (d Dir) Remove() error { return os.RemoveAll(string(d)) }

// Meter is the path of the job's meter page.
func (d Dir) Meter() string { return filepath.Join(string(d), "meter") }

func (d Dir) steps() string { return filepath.Join(string(d), "steps") }
func (d Dir) grant() string { return filepath.Join(string(d), "grant") }
func (d Dir) run() string   { return filepath.Join(string(d), "run") }

// WriteGrant replaces the grant in one step. It does not wait for the disk: a reboot ends the job too.
func (d Dir) WriteGrant(grant share.Grant) error { return writeJSON(d.grant(), grant) }

func writeJSON(path string, value any) error {
	text, err := json.Marshal(value)
	if err != nil {
		return err
	}
	// An agent that restarts must be able to take up its jobs in a run directory that is full.
	if present, _ := os.ReadFile(path); bytes.Equal(present, text) {
		return nil
	}
	draft := fmt.Sprintf("%s.%d", path, os.Getpid())
	if err := os.WriteFile(draft, text, 0o600); err != nil {
		return err
	}
	return os.Rename(draft, path)
}

// ReadGrant returns the grant, or false if there is none.
func (d Dir) ReadGrant() (share.Grant, bool) {
	var grant share.Grant
	text, err := os.ReadFile(d.grant())
	return grant, err == nil && json.Unmarshal(text, &grant) == nil
}

// WriteOptions keeps a job's options for an agent that comes later.
func (d Dir) WriteOptions(options share.Options) error {
	return writeJSON(filepath.Join(string(d), "options"), options)
}

// ReadOptions returns what WriteOptions kept, if anything.
func (d Dir) ReadOptions() (options share.Options) {
	text, _ := os.ReadFile(filepath.Join(string(d), "options"))
	_ = json.Unmarshal(text, &options)
	return options
}

// MarkRestartable says that the job may be started again when its script ends. spank/step.c then waits for the agent.
func (d Dir) MarkRestartable() error { return os.WriteFile(d.restartable(), nil, 0o600) }

// IsRestartable tells whether MarkRestartable was called.
func (d Dir) IsRestartable() bool {
	_, err := os.Stat(d.restartable())
	return err == nil
}

func (d Dir) restartable() string { return filepath.Join(string(d), "restartable") }

// WriteRun says which run the folder belongs to, and on what terms it runs.
func (d Dir) WriteRun(run share.Run) error { return writeJSON(d.run(), run) }

// ReadRun returns what WriteRun kept, or false if there is none.
func (d Dir) ReadRun() (share.Run, bool) {
	var run share.Run
	text, err := os.ReadFile(d.run())
	return run, err == nil && json.Unmarshal(text, &run) == nil
}

// ForgetRun removes what WriteRun kept, so that a run that has ended is not picked up again.
func (d Dir) ForgetRun() error { return os.RemoveAll(d.run()) }

// Step is a running step, as the plugin noted it.
type Step struct {
	Daemon  int    // its slurmstepd
	Cgroups string // the text of a task's /proc/PID/cgroup
}

// NoteStep does what the plugin does for most steps.
func (d Dir) NoteStep(s Step) error {
	return os.WriteFile(filepath.Join(d.steps(), strconv.Itoa(s.Daemon)), []byte(s.Cgroups), 0o600)
}

// Alive tells whether the step's slurmstepd is still there. One that was killed leaves its note.
func (s Step) Alive() bool {
	name, _ := os.ReadFile(fmt.Sprintf("/proc/%d/comm", s.Daemon))
	return string(name) == "slurmstepd\n"
}

// Steps lists the job's running steps.
func (d Dir) Steps() []Step {
	entries, _ := os.ReadDir(d.steps())
	var steps []Step
	for _, entry := range entries {
		pid, err := strconv.Atoi(entry.Name())
		if text, readErr := os.ReadFile(filepath.Join(d.steps(), entry.Name())); err == nil && readErr == nil {
			steps = append(steps, Step{Daemon: pid, Cgroups: string(text)})
		}
	}
	return steps
}

// StepList is Steps for a caller that asks at every sample. The zero value is ready.
type StepList struct {
	steps   []Step
	changed syscall.Timespec
	current bool // The steps were read after the last change had ended.
}

// Read lists the steps again only if the folder has changed. After a change it does so twice, since
// a note is filled after it is made, and the folder's time is too coarse to tell two changes apart.
func (l *StepList) Read(d Dir) []Step {
	var info syscall.Stat_t
	_ = syscall.Stat(d.steps(), &info) // A folder that has gone has no steps.
	same := info.Mtim == l.changed
	if !same || !l.current {
		l.steps, l.changed = d.Steps(), info.Mtim
		l.current = same && !slices.ContainsFunc(l.steps, func(step Step) bool { return step.Cgroups == "" })
	}
	return l.steps
}

// Ending is the end of a run that the agent has not heard of.
type Ending struct {
	JobID   uint32
	Restart int
	Time    time.Time
}

func (e Ending) path(runDir string) string {
	return filepath.Join(runDir, "ended", fmt.Sprintf("%d.%d", e.JobID, e.Restart))
}

// Leave notes the ending for the agent. The file's time is that of the ending, or the present if Time is zero.
func (e Ending) Leave(runDir string) error {
	path := e.path(runDir)
	return errors.Join(os.MkdirAll(filepath.Dir(path), 0o711), os.WriteFile(path, nil, 0o600), os.Chtimes(path, e.Time, e.Time))
}

// Forget removes the note.
func (e Ending) Forget(runDir string) error { return os.Remove(e.path(runDir)) }

// Endings lists the notes that hooks left.
func Endings(runDir string) []Ending {
	entries, _ := os.ReadDir(filepath.Join(runDir, "ended"))
	var endings []Ending
	for _, entry := range entries {
		var ending Ending
		_, err := fmt.Sscanf(entry.Name(), "%d.%d", &ending.JobID, &ending.Restart)
		if info, statErr := entry.Info(); err == nil && statErr == nil {
			ending.Time = info.ModTime()
			endings = append(endings, ending)
		}
	}
	return endings
}

func awaitedPath(runDir string) string { return filepath.Join(runDir, "awaited") }

// SetAwaited names the GPUs on which a job that holds them whole needs a grant before its first step.
// Nothing else would make the plugin ask about such a job.
func SetAwaited(runDir string, gpus []int) error { return writeJSON(awaitedPath(runDir), gpus) }

// PrologMustWait tells whether a job is on one of those GPUs, given the prolog's SLURM_JOB_GPUS.
// It is also true if the agent has not said which they are.
func PrologMustWait(runDir, jobGPUs string) bool {
	var awaited []int
	if text, err := os.ReadFile(awaitedPath(runDir)); err != nil || json.Unmarshal(text, &awaited) != nil {
		return true
	}
	return len(awaited) > 0 && slices.ContainsFunc(strings.Split(jobGPUs, ","), func(word string) bool {
		gpu, err := strconv.Atoi(word)
		return err != nil || slices.Contains(awaited, gpu)
	})
}
