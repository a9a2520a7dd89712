// Package rig runs real processes under the interposer and the time-slice scheduler, on one emulated GPU.
// Closing a rig ends every process that it started.
package rig

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"sync"
	"sync/atomic"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"cotenant/agent/config"
	"cotenant/agent/meter"
	"cotenant/agent/mps"
	"cotenant/agent/timeslice"
	"cotenant/agent/timeslice/sim"
	"cotenant/sandbox/emu"
)

// Rig is one GPU. Its scheduler does nothing until Schedule.
type Rig struct {
	Scheduler *timeslice.Scheduler
	// Bare starts later jobs without the interposer.
	Bare bool

	products, dir string
	machine       *emu.Machine
	pages         []*meter.Page
	jobs          []*Job
	stop          func()
	daemon        *mps.Daemon // nil unless jobs run under MPS
}

// Job is a running replay of a program.
type Job struct {
	Page    *meter.Page
	Process *os.Process

	command *exec.Cmd
	memory  []byte // nil for a neighbour
}

// Options choose a rig's policy and its emulated GPU. The zero value gives cotenant's policy and the emulator's defaults.
type Options struct {
	Policy timeslice.Policy
	Driver emu.Settings
	Fabric string // as in emu.Spec
}

// Segments is the number of parts in which a pass over a program is timed.
const Segments = 32

// report is the head of struct script in replay.c.
type report struct {
	progress, bursts atomic.Uint64
	burstLengths     [4096]time.Duration
	segmentEnds      [Segments]atomic.Int64
}

// New makes a rig from the products in bin. A nil policy is cotenant's.
func New(bin string, policy timeslice.Policy) (*Rig, error) {
	return NewWith(bin, Options{Policy: policy})
}

// NewWith is New with more choices.
func NewWith(bin string, options Options) (*Rig, error) {
	bin, err := filepath.Abs(bin)
	if err != nil {
		return nil, err
	}
	dir, err := os.MkdirTemp("/dev/shm", "cotenant-rig")
	if err != nil {
		return nil, err
	}
	spec := emu.Spec{Products: filepath.Join(bin, "emu"), GPUs: 1, Settings: options.Driver, Fabric: options.Fabric}
	machine, err := emu.Create(filepath.Join(dir, "machine"), spec)
	if err != nil {
		return nil, errors.Join(err, os.RemoveAll(dir))
	}
	// The scheduler is not told the true cost, as on a node whose admin has not measured it.
	scheduler := timeslice.New(timeslice.Options{Policy: options.Policy, SwitchCost: config.Defaults().Timeslice.SwitchCost})
	return &Rig{Scheduler: scheduler, products: bin, dir: dir, machine: machine, stop: func() {}}, nil
}

// Schedule runs the scheduler until Close.
func (r *Rig) Schedule() {
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() { r.Scheduler.Run(ctx) })
	r.stop = func() {
		cancel()
		running.Wait()
	}
}

// Close ends the jobs and removes the GPU.
func (r *Rig) Close() error {
	r.stop()
	var problems []error
	for _, job := range r.jobs {
		_ = job.Process.Kill() // it may be dead already
		_ = job.command.Wait() // and reports the kill
		if job.memory != nil {
			problems = append(problems, unix.Munmap(job.memory))
		}
	}
	if r.daemon != nil {
		problems = append(problems, r.daemon.Stop(context.Background()))
	}
	for _, page := range r.pages {
		problems = append(problems, page.Close())
	}
	return errors.Join(append(problems, os.RemoveAll(r.dir))...)
}

// Command prepares the replay program as a new job, whose id is its number from 0.
func (r *Rig) Command(terms sim.Job, arguments ...string) (*exec.Cmd, *meter.Page, error) {
	return r.prepare(terms, "replay", arguments...)
}

func (r *Rig) prepare(terms sim.Job, program string, arguments ...string) (*exec.Cmd, *meter.Page, error) {
	var settings meter.Settings
	if r.daemon != nil {
		settings.ThreadCap = terms.Share
	}
	id := strconv.Itoa(len(r.pages))
	page, err := meter.Create(filepath.Join(r.dir, "page"+id), os.Getuid(), settings)
	if err != nil {
		return nil, nil, err
	}
	r.pages = append(r.pages, page)
	r.Scheduler.Add(id, page, terms.Share, terms.Limit)
	r.Scheduler.SetCollective(id, terms.Collective)

	command := exec.Command(filepath.Join(r.products, "emu", program), arguments...)
	command.Env = []string{"LD_LIBRARY_PATH=" + r.machine.LibDir()}
	if !r.Bare {
		command.Env = append(command.Env,
			"LD_PRELOAD="+filepath.Join(r.products, "libcotenant_interposer.so"), "COTENANT_METER="+page.Path())
	}
	if r.daemon != nil {
		for name, value := range r.daemon.ClientEnv(mps.Limits{ThreadPercent: 100 * terms.Share, MemoryBytes: 16 << 30}) {
			command.Env = append(command.Env, name+"="+value)
		}
	}
	command.Stderr = os.Stderr
	command.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	return command, page, nil
}

// Start replays a job's steps for ever.
func (r *Rig) Start(terms sim.Job) (*Job, error) {
	script := binary.NativeEndian.AppendUint64(make([]byte, unsafe.Sizeof(report{})), uint64(len(terms.Steps)))
	for _, step := range terms.Steps {
		fields := [3]uint64{uint64(step.Host), uint64(step.Kernel)}
		if step.Sync {
			fields[2] = 1
		}
		for _, field := range fields {
			script = binary.NativeEndian.AppendUint64(script, field)
		}
	}
	file, err := os.CreateTemp(r.dir, "script")
	if err != nil {
		return nil, err
	}
	defer file.Close()
	if _, err := file.Write(script); err != nil {
		return nil, err
	}
	job := &Job{}
	if job.command, job.Page, err = r.Command(terms, "steps", file.Name()); err != nil {
		return nil, err
	}
	if job.memory, err = unix.Mmap(int(file.Fd()), 0, len(script), unix.PROT_READ, unix.MAP_SHARED); err != nil {
		return nil, err
	}
	if err := job.command.Start(); err != nil {
		return nil, errors.Join(fmt.Errorf("%w: run make", err), unix.Munmap(job.memory))
	}
	job.Process = job.command.Process
	r.jobs = append(r.jobs, job)
	return job, nil
}

func (j *Job) report() *report { return (*report)(unsafe.Pointer(&j.memory[0])) }

// Progress is the host and kernel time of the steps launched so far.
func (j *Job) Progress() time.Duration {
	if j.memory == nil {
		return 0
	}
	return time.Duration(j.report().progress.Load())
}

// FirstPass says how long each part of the first pass over the steps took, once that is done.
func (j *Job) FirstPass() (parts [Segments]time.Duration, done bool) {
	ends := &j.report().segmentEnds
	if ends[Segments-1].Load() == 0 {
		return parts, false
	}
	var previous int64
	for i := range parts {
		parts[i], previous = time.Duration(ends[i].Load()-previous), ends[i].Load()
	}
	return parts, true
}

// Bursts gives, for the first 4096 bursts, the time from the first launch to the sync's return.
func (j *Job) Bursts() []time.Duration {
	return append([]time.Duration(nil), j.report().burstLengths[:j.report().bursts.Load()]...)
}

// Use is what a job did over a stretch of time, as fractions of it.
type Use struct {
	Busy    float64 // by the emulator's count
	Metered float64 // by the job's page
	Waited  float64 // likewise
	Speed   float64 // Progress
	Work    float64 // what its kernels would have taken on the whole GPU, without any waiting for other ranks
}

// Watch measures all jobs over the next stretch of time.
func (r *Rig) Watch(length time.Duration) ([]Use, error) {
	before, start, err := r.totals()
	if err != nil {
		return nil, err
	}
	time.Sleep(length)
	uses, end, err := r.totals()
	if err != nil {
		return nil, err
	}
	elapsed := end.Sub(start).Seconds()
	for i, use := range uses {
		was := before[i]
		uses[i] = Use{(use.Busy - was.Busy) / elapsed, (use.Metered - was.Metered) / elapsed,
			(use.Waited - was.Waited) / elapsed, (use.Speed - was.Speed) / elapsed, (use.Work - was.Work) / elapsed}
	}
	return uses, nil
}

func (r *Rig) totals() ([]Use, time.Time, error) {
	contexts, err := r.machine.Usage()
	now := time.Now()
	if err != nil {
		return nil, now, err
	}
	totals := make([]Use, len(r.jobs))
	for i, job := range r.jobs {
		reading, err := job.Page.Read()
		if err != nil {
			return nil, now, err
		}
		totals[i] = Use{Metered: reading.Busy.Seconds(), Waited: reading.Waited.Seconds(), Speed: job.Progress().Seconds()}
		for _, context := range contexts {
			if r.ownerOf(context.PID) == job {
				totals[i].Busy += context.Busy.Seconds()
				totals[i].Work += (context.Work - context.Spin).Seconds()
			}
		}
	}
	return totals, now, nil
}
