// Package selftest checks what cotenant assumes of a GPU and its driver, with the packages that the
// agent uses. Unless it is told to, it changes no setting, faults or kills no MPS client, and stays
// off a GPU that has other processes. Every check ends in time, and cleans up after itself.
package selftest

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"cotenant/agent/config"
	"cotenant/agent/gpu"
)

// The products that checks run, all in one folder.
const (
	gpuloadFile    = "gpuload"
	probeFile      = "cotenant-probe"
	interposerFile = "libcotenant_interposer.so"
)

// DefaultWindow is how long a speed is measured for, unless Options say.
const DefaultWindow = 4 * time.Second

// Options say what to check, and what is allowed.
type Options struct {
	Products string // the folder of gpuload, the probe and the interposer
	Config   config.Config
	GPUs     []string // UUIDs or NVML indexes; by default an idle GPU, and an idle one in MIG mode
	Only     []string // names of checks, or of groups such as mps
	Python   string   // empty skips the frameworks
	Jobs     bool     // the checks that submit jobs to a sandbox's Slurm, in place of the others

	Quick      bool // short runs, whose speeds are reported but not judged
	Faults     bool // fault and kill CUDA processes
	CreateMIG  bool
	CheckLimit time.Duration // for each check
	Window     time.Duration // for each speed; 0 is DefaultWindow

	Progress func(Result) // may be nil
}

// needs are a check's conditions, as a set.
type needs int

const (
	migMode     needs = 1 << iota // without it, a GPU that is not in MIG mode
	anyMode                       // either
	twoContexts                   // which an exclusive compute mode forbids
	soleUse                       // no process of anybody else's
	mpsControl
	pyTorch
	jax
	tensorFlow
	ourSlurm   // a sandbox with cotenant
	stockSlurm // one without
	faultsAllowed
	migAllowed
)

type check struct {
	name    string
	needs   needs
	run     func(*trial) error
	assumes string
}

// Harmful checks come last, so that they spoil no measurement.
func allChecks(jobs bool) []check {
	if jobs {
		return slices.Concat(jobChecks, guestChecks, trainingChecks, stockChecks)
	}
	return slices.Concat(nvmlChecks, cudaChecks, interposerChecks, timesliceChecks, mpsChecks, migChecks,
		torchChecks, otherFrameworkChecks, faultChecks, parkingChecks)
}

// suite is one run's state.
type suite struct {
	Options
	dir    string
	report *Report
	hung   bool // a call into NVML has not returned, so no other may be made

	missing map[framework]error // nil for one that was found
}

// Run gives a report whatever the driver does. An error means that nothing was checked.
func Run(ctx context.Context, options Options) (*Report, error) {
	checks, err := choose(options.Only, options.Jobs)
	if err != nil {
		return nil, err
	}
	for _, name := range []string{gpuloadFile, probeFile, interposerFile} {
		if _, err := os.Stat(filepath.Join(options.Products, name)); err != nil {
			return nil, fmt.Errorf("%w: keep the bundle's files together, or run make", err)
		}
	}
	if strings.ContainsAny(options.Products, " :") {
		return nil, fmt.Errorf("LD_PRELOAD cannot name a file in %q: move it to a path with no space or colon", options.Products)
	}
	dir, err := os.MkdirTemp("", "selftest")
	if err != nil {
		return nil, fmt.Errorf("make a working folder (set TMPDIR): %w", err)
	}
	defer os.RemoveAll(dir)

	s := &suite{Options: options, dir: dir, report: NewReport(options.Quick), missing: map[framework]error{}}
	if err := s.writeScripts(); err != nil {
		return nil, err
	}
	targets, err := s.open(ctx)
	if err != nil {
		return nil, err
	}
	for _, c := range checks {
		for _, target := range targets {
			if c.needs&anyMode != 0 || target.MIG == (c.needs&migMode != 0) {
				s.record(s.attempt(ctx, c, target))
			}
		}
		if len(targets) > 0 && !slices.ContainsFunc(s.report.Checks, func(r Result) bool { return r.Name == c.name }) {
			s.record(Result{Name: c.name, Assumes: c.assumes, Status: Skipped, Reason: noGPUFor(c)})
		}
	}
	s.report.Finish(ctx.Err() == nil && !s.hung && len(targets) > 0)
	return s.report, nil
}

func noGPUFor(c check) string {
	if c.needs&migMode != 0 {
		return "no GPU under test is in MIG mode, and the test never switches that"
	}
	return "every GPU under test is in MIG mode"
}

// Matches tells whether a check is the one, or is in the group, that the user named.
func Matches(check, name string) bool { return strings.HasPrefix(check+".", strings.ToLower(name)+".") }

func choose(only []string, jobs bool) ([]check, error) {
	checks := allChecks(jobs)
	matches := func(c check, name string) bool { return Matches(c.name, name) }
	for _, name := range only {
		if !slices.ContainsFunc(checks, func(c check) bool { return matches(c, name) }) {
			return nil, fmt.Errorf("no check is called %q: see --list", name)
		}
	}
	return slices.DeleteFunc(checks, func(c check) bool {
		return len(only) > 0 && !slices.ContainsFunc(only, func(name string) bool { return matches(c, name) })
	}), nil
}

// List gives every check's name and assumption.
func List() []Result { return describe(allChecks(false)) }

// ListJobs is List for Options.Jobs.
func ListJobs() []Result { return describe(allChecks(true)) }

func describe(checks []check) []Result {
	var results []Result
	for _, c := range checks {
		results = append(results, Result{Name: c.name, Assumes: c.assumes})
	}
	return results
}

// open is the first check, since NVML can fail or hang here too. The session lasts as long as the process.
func (s *suite) open(ctx context.Context) ([]*target, error) {
	type opened struct {
		driver  Driver
		gpus    []GPU
		targets []*target
		err     error
	}
	found := make(chan opened, 1)
	opening := check{name: "nvml.open", assumes: "NVML starts, and gives each GPU's UUID, device number and memory."}
	opening.run = func(t *trial) error {
		driver, err := gpu.Open("")
		if err != nil {
			return err
		}
		if len(driver.Devices()) == 0 {
			return errors.New("the driver lists no GPU: in a Slurm job, ask for a whole one")
		}
		t.see("driver %s, GPUs: %d", driver.Version, len(driver.Devices()))
		o := opened{driver: describeDriver(driver.Version)}
		o.targets, o.gpus, o.err = chooseGPUs(driver.Devices(), s.GPUs)
		found <- o
		return nil
	}
	result := s.attempt(ctx, opening, nil)
	var o opened
	if result.Status == Passed {
		o = <-found
		s.report.Driver, s.report.GPUs = o.driver, o.gpus
	}
	if o.err == nil {
		s.record(result)
	}
	return o.targets, o.err
}

func (s *suite) record(result Result) {
	result = result.Scrubbed(s.dir, s.Products)
	s.report.Checks = append(s.report.Checks, result)
	if s.Progress != nil {
		s.Progress(result)
	}
}

// attempt runs a check in a goroutine that it can abandon, since a call into NVML cannot be cancelled.
func (s *suite) attempt(parent context.Context, c check, on *target) Result {
	ctx, cancel := context.WithTimeout(parent, s.CheckLimit)
	defer cancel()
	t := &trial{suite: s, ctx: ctx, gpu: on, needs: c.needs, result: Result{Name: c.name, Assumes: c.assumes}}
	if on != nil {
		t.result.GPU = &on.Index
	}
	switch {
	case s.hung:
		return t.conclude(skipped("an earlier check is still waiting for the driver"))
	case parent.Err() != nil:
		return t.conclude(skipped("the run was stopped: " + context.Cause(parent).Error()))
	}
	began, outcome := time.Now(), make(chan error, 1)
	go func() { outcome <- t.perform(c) }()
	var err error
	select {
	case err = <-outcome:
	case <-ctx.Done():
		select {
		case late := <-outcome:
			s.hung = errors.Is(late, gpu.ErrHung)
		case <-time.After(min(s.CheckLimit, cleanUpLimit)):
			s.hung = true
			t.cleanUp()
		}
		err = fmt.Errorf("it did not end within %v", s.CheckLimit)
		if parent.Err() != nil {
			err = skipped("the run was stopped: " + context.Cause(parent).Error())
		}
	}
	s.hung = s.hung || errors.Is(err, gpu.ErrHung)
	result := t.conclude(err)
	result.Seconds = time.Since(began).Round(time.Millisecond).Seconds()
	return result
}
