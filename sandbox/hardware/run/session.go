package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"time"

	"cotenant/agent/selftest"
)

const (
	cleanUpTime = 15 * time.Second // for a program to end after its limit, and as long again after SIGTERM
	startLimit  = 25 * time.Second // for the private Slurm to start and run its first job
	hangFactor  = 6                // a check that takes so many times its usual time has hung
)

// afterJobs runs the selftest in the sandbox, and then keeps what cotenant says of the cluster and of each job.
// The shell outlasts SIGTERM, since the sandbox would otherwise end before the selftest has written its report.
const afterJobs = `trap : TERM; TMPDIR=$COTENANT_SANDBOX "$@"; status=$?
cotenant doctor; sinfo --list-reasons; job=1
while cotenant report $job; do job=$((job + 1)); done
exit $status`

// session is one run.
type session struct {
	options
	bin, logs string
	deadline  time.Time
	report    *selftest.Report

	slurmTried   bool
	slurmFlags   []string
	slurmMissing string // why the private Slurm cannot be had
}

func newSession(o options, bin string) (*session, error) {
	const writable = 2
	err := os.MkdirAll(o.out, 0o755)
	if err == nil {
		err = syscall.Access(o.out, writable)
	}
	if err != nil {
		return nil, fmt.Errorf("the report cannot be written to %s (choose a folder with --out): %w", o.out, err)
	}
	o.gpu = cmp.Or(o.gpu, "0")
	logs, err := os.MkdirTemp("", "hardware")
	return &session{options: o, bin: bin, logs: logs, deadline: time.Now().Add(o.timeLimit - 2*cleanUpTime), report: selftest.NewReport(o.quick)}, err
}

func (s *session) close() { _ = os.RemoveAll(s.logs) }

func (s *session) run(ctx context.Context, groups []group) error {
	s.prepareMachine(ctx)
	if slices.ContainsFunc(groups, group.usesFrameworks) {
		defer s.warmFrameworks(ctx)()
	}
	if err := s.findGPU(ctx); err != nil {
		return errors.Join(err, s.archiveLogs())
	}
	complete := true
	for i, g := range groups {
		complete = s.runGroup(ctx, g, allowance(groups[i:], time.Until(s.deadline))) && complete
		// Whatever ends this run, the results so far are there.
		s.report.Finish(complete && i == len(groups)-1)
		if err := s.deliver(); err != nil {
			return err
		}
	}
	fmt.Printf("\n%s\nThe report, with raw replies, and the logs are in %s.\n", s.report.Summary(), s.out)
	if !s.report.OK() {
		return errFailed
	}
	return nil
}

// findGPU ends the run if the GPU is missing or in use, since every check would say the same.
func (s *session) findGPU(ctx context.Context) error {
	part, err := s.selftest(ctx, "first", time.Minute, nil, "--only=mig.profiles")
	if part == nil {
		return fmt.Errorf("the checks of GPU %s cannot begin: %w", s.gpu, err)
	}
	if opened := part.Checks[0]; opened.Status != selftest.Passed {
		return errors.New(opened.Reason)
	}
	s.report.Driver, s.report.GPUs = part.Driver, part.GPUs
	s.record(part.Checks[0])
	return nil
}

func (s *session) record(result selftest.Result) {
	s.report.Checks = append(s.report.Checks, result.Scrubbed(s.logs, s.bin))
	fmt.Println(result.Line())
}

// runGroup records a result for each of the group's checks, and tells whether all had their turn.
func (s *session) runGroup(ctx context.Context, g group, limit time.Duration) bool {
	end := time.Now().Add(limit)
	arguments := []string{"--only=" + strings.Join(g.names(), ","), fmt.Sprint("--check-limit=", hangFactor*max(g.checkCost(), 3*s.window))}
	var wrapper []string
	if g.jobs {
		if s.findSlurm(ctx); s.slurmMissing != "" {
			s.recordMissing(g, selftest.Skipped, s.slurmMissing)
			return false
		}
		flags := []string{fmt.Sprint("--stock=", g.name == "stock")}
		if g.name == "guests" {
			flags = append(flags, "--set=policies=[{partition: gpu, guests: true, guests_opt_out: true}]")
		}
		wrapper = append(s.sandbox(g.name, s.slurmFlags, flags...), "sh", "-c", afterJobs, "sh")
		arguments = append(arguments, "--jobs")
	}
	var part *selftest.Report
	var err error
	// The driver may list the last group's processes for a moment, and a GPU that is in use is refused.
	for try := 0; part == nil && try < 3 && ctx.Err() == nil && time.Until(end) > time.Second; try++ {
		time.Sleep(time.Duration(try) * time.Second)
		part, err = s.selftest(ctx, g.name, time.Until(end), wrapper, arguments...)
	}
	switch {
	case part != nil:
		for _, result := range part.Checks {
			if result.Name != s.report.Checks[0].Name || result.Status != selftest.Passed {
				s.record(result)
			}
		}
		s.recordMissing(g, selftest.Skipped, "NVML did not start")
		return part.Complete
	case err == nil || ctx.Err() != nil:
		s.recordMissing(g, selftest.Skipped, "the run was stopped, or --time-limit left no time")
	default:
		s.recordMissing(g, selftest.Failed, fmt.Sprintf("its group gave no report: %v", err))
	}
	return false
}

func (s *session) recordMissing(g group, status selftest.Status, reason string) {
	for _, check := range g.checks {
		if !slices.ContainsFunc(s.report.Checks, func(r selftest.Result) bool { return r.Name == check.Name }) {
			check.Status, check.Reason = status, reason
			s.record(check)
		}
	}
}

// selftest gives the report of one process of it, or nil and the reason.
func (s *session) selftest(ctx context.Context, name string, limit time.Duration, wrapper []string, arguments ...string) (*selftest.Report, error) {
	dir := filepath.Join(s.logs, name)
	argv := slices.Concat(wrapper, []string{
		"env", "CUDA_VISIBLE_DEVICES=" + s.gpu, filepath.Join(s.bin, "cotenant-selftest"), "--out=" + dir, "--python=" + s.python,
		fmt.Sprint("--time-limit=", max(limit, time.Second)), fmt.Sprint("--window=", s.window),
		fmt.Sprint("--quick=", s.quick), fmt.Sprint("--faults=", s.faults),
	}, arguments)
	if wrapper == nil {
		argv = append(argv, "--config="+os.DevNull)
	}
	failure := s.execute(ctx, name, limit+cleanUpTime, argv...)
	var part selftest.Report
	encoded, err := os.ReadFile(filepath.Join(dir, "selftest-report.json"))
	if err == nil {
		err = json.Unmarshal(encoded, &part)
	}
	if err != nil {
		return nil, cmp.Or(failure, err)
	}
	return &part, nil
}

// sandbox is the start of a command that runs in a private Slurm.
func (s *session) sandbox(name string, flags []string, more ...string) []string {
	const leastCPUs = 16 // for four jobs at once
	argv := []string{
		"env", "CUDA_VISIBLE_DEVICES=" + s.gpu, filepath.Join(s.bin, "cotenant-sandbox"), "run", "--real-gpus",
		"--keep-logs=" + filepath.Join(s.logs, name), fmt.Sprint("--cpus=", max(runtime.NumCPU(), leastCPUs)),
		"--set=interposer.job_may_disable=true",
	}
	for _, setting := range s.set {
		argv = append(argv, "--set="+setting)
	}
	return slices.Concat(argv, flags, more, []string{"--"})
}

// findSlurm tries the private Slurm once. A kernel can offer cgroups and still lack what Slurm asks of them.
func (s *session) findSlurm(ctx context.Context) {
	if s.slurmTried || ctx.Err() != nil {
		return
	}
	s.slurmTried = true
	try := func(name string) error {
		argv := append(s.sandbox(name, s.slurmFlags), "srun", "--gres=gpu:1", "sh", "-c", "cat /proc/self/cgroup; gpuload info")
		return s.execute(ctx, name, startLimit, argv...)
	}
	began := time.Now()
	result := selftest.Result{Name: "slurm.start", Assumes: "The private Slurm starts over this GPU, and runs a job on it.", Status: selftest.Passed}
	if err := try("start"); err != nil {
		s.slurmFlags = []string{"--no-cgroups"}
		result.Status, result.Reason = selftest.Observed, fmt.Sprintf("jobs run without cgroups, since with them: %v", err)
		if err := try("start-without-cgroups"); err != nil {
			result.Status, result.Reason, s.slurmMissing = selftest.Failed, err.Error(), "the private Slurm did not start: see slurm.start"
		}
	}
	result.Seconds = time.Since(began).Round(time.Millisecond).Seconds()
	s.record(result)
}

// execute runs a program with its output in a log. An error holds the log's last lines.
func (s *session) execute(ctx context.Context, name string, limit time.Duration, argv ...string) error {
	log, err := os.OpenFile(filepath.Join(s.logs, name+".log"), os.O_CREATE|os.O_WRONLY|os.O_APPEND, 0o644)
	if err != nil {
		return err
	}
	defer log.Close()
	heading := fmt.Sprintf("%s: %q\n", time.Now().Format(time.RFC3339), argv)
	fmt.Fprint(log, heading)
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	command := exec.CommandContext(ctx, argv[0], argv[1:]...)
	command.Stdout, command.Stderr = log, log
	// It has a group of its own, so that the signal reaches the selftest inside a sandbox too.
	command.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGTERM}
	command.Cancel = func() error { return syscall.Kill(-command.Process.Pid, syscall.SIGTERM) }
	command.WaitDelay = cleanUpTime - time.Second
	if err := command.Run(); err != nil {
		text, _ := os.ReadFile(log.Name())
		runs := strings.Split(string(text), heading)
		lines := strings.Split(strings.TrimSpace(runs[len(runs)-1]), "\n")
		return fmt.Errorf("%s (%w)", strings.Join(lines[max(len(lines)-2, 0):], "; "), cmp.Or(ctx.Err(), err))
	}
	return nil
}
