package main

import (
	"encoding/json"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"cotenant/agent/selftest"
	"cotenant/sandbox/emu"
	"cotenant/sandbox/emu/emutest"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// withSMI gives the machine a stand-in for nvidia-smi, which itself needs tables that NVML does not document.
func withSMI(t *testing.T, machine *emu.Machine) *emu.Machine {
	must(t, exec.Command("cc", "-o", filepath.Join(machine.BinDir(), "nvidia-smi"), "testdata/smi.c", machine.NVMLPath()).Run())
	return machine
}

// runOn runs the chosen checks with the built programs, but for those that scripts stand in for.
func runOn(t *testing.T, machine *emu.Machine, scripts map[string]string, only ...string) (string, error) {
	bin, work := emutest.TempDir(t), emutest.TempDir(t)
	built := filepath.Dir(emutest.Product(t, "cotenant"))
	must(t, exec.Command("cp", "-rs", built+"/.", bin).Run())
	for name, script := range scripts {
		must(t, os.Remove(filepath.Join(bin, name)))
		must(t, os.WriteFile(filepath.Join(bin, name), []byte("#!/bin/sh\n"+script+"\nexec "+filepath.Join(built, name)+` "$@"`), 0o755))
	}
	o := options{out: t.TempDir(), python: "no-python", quick: true, window: time.Second, timeLimit: 8 * time.Minute, set: []string{"driver_root=" + machine.Dir()}}
	t.Setenv("LD_LIBRARY_PATH", machine.LibDir())
	t.Setenv("PATH", machine.BinDir()+":"+os.Getenv("PATH"))
	t.Setenv("TMPDIR", work)
	groups, err := plan(only)
	must(t, err)
	s, err := newSession(o, bin)
	must(t, err)
	err = s.run(t.Context(), groups)
	s.close()
	if left, _ := os.ReadDir(work); len(left) > 0 {
		t.Errorf("%s was left behind", left[0].Name())
	}
	return o.out, err
}

// readReport gives the results by name.
func readReport(t *testing.T, dir string) (selftest.Report, map[string]selftest.Result) {
	t.Helper()
	if files, _ := filepath.Glob(filepath.Join(dir, "*")); len(files) != 3 {
		t.Errorf("the files are %v", files)
	}
	var report selftest.Report
	encoded, err := os.ReadFile(filepath.Join(dir, "report.json"))
	must(t, errors.Join(err, json.Unmarshal(encoded, &report)))
	results := map[string]selftest.Result{}
	for _, result := range report.Checks {
		results[result.Name] = result
	}
	return report, results
}

func wantStatus(t *testing.T, results map[string]selftest.Result, status selftest.Status, names ...string) {
	t.Helper()
	for _, name := range names {
		if result := results[name]; result.Status != status {
			t.Errorf("%s: want %s, got %s\n%s", name, status, result.Line(), strings.Join(result.Raw, "\n"))
		}
	}
}

func TestJobsRunThroughBothSlurms(t *testing.T) {
	out, err := runOn(t, withSMI(t, emutest.New(t, emu.Spec{Model: "h100-80gb", GPUs: 2})), nil, "jobs", "stock")
	report, results := readReport(t, out)
	if err != nil || report.Driver.Figures != selftest.Emulated {
		t.Errorf("%v, with figures that are %s", err, report.Driver.Figures)
	}
	wantStatus(t, results, selftest.Passed, "slurm.start", "jobs.whole-gpu", "jobs.cap", "jobs.full-card", "jobs.watchdog", "jobs.nvidia-smi", "jobs.mps-cap")
	wantStatus(t, results, selftest.Observed, "jobs.shares", "jobs.limit", "jobs.report", "jobs.mps-overlap", "stock.cap", "stock.shares")
	wantStatus(t, results, selftest.Skipped, "stock.training")
	logs, err := exec.Command("tar", "-tzf", filepath.Join(out, "logs.tar.gz")).Output()
	for _, name := range []string{"logs/machine.log", "logs/jobs.log", "logs/jobs/cotenantd-", "logs/stock/slurmctld.log"} {
		if !strings.Contains(string(logs), name) {
			t.Errorf("no %s in the logs (%v):\n%s", name, err, logs)
		}
	}
}

func TestGuestsAreChecked(t *testing.T) {
	if os.Getenv("COTENANT_THOROUGH") == "" {
		t.Skip("this is for make test-thorough")
	}
	out, err := runOn(t, emutest.New(t, emu.Spec{}), nil, "guests")
	must(t, err)
	_, results := readReport(t, out)
	wantStatus(t, results, selftest.Passed, "guests.memory")
	wantStatus(t, results, selftest.Observed, "guests.idle-time", "guests.short-rests")
}

func TestACrashOrAHangDoesNotStopTheRest(t *testing.T) {
	out, err := runOn(t, emutest.New(t, emu.Spec{}), map[string]string{
		"cotenant-selftest": `case $* in *memory.context*) kill -SEGV $$ ;; *cuda.pools*) set -- "$@" --check-limit=1ns ;; esac`,
		"cotenant-sandbox":  `case $* in *--no-cgroups*) ;; *) echo no such controller; exit 1 ;; esac`,
	}, "memory.context", "cuda.pools", "interposer.cap", "jobs.cap")
	report, results := readReport(t, out)
	if !errors.Is(err, errFailed) || report.Complete || !strings.Contains(results["slurm.start"].Reason, "no such controller") {
		t.Errorf("%v, complete: %t, %s", err, report.Complete, results["slurm.start"].Line())
	}
	wantStatus(t, results, selftest.Failed, "memory.context")
	wantStatus(t, results, selftest.Skipped, "cuda.pools")
	wantStatus(t, results, selftest.Passed, "interposer.cap", "jobs.cap")
}

func TestJobChecksFailWhereNothingIsEnforced(t *testing.T) {
	out, _ := runOn(t, withSMI(t, emutest.New(t, emu.Spec{})), map[string]string{"cotenant-sandbox": `shift; set -- run --set=observe_only=true "$@"`},
		"jobs.cap", "jobs.full-card", "jobs.nvidia-smi", "jobs.report", "jobs.mps-cap")
	_, results := readReport(t, out)
	wantStatus(t, results, selftest.Failed, "jobs.cap", "jobs.full-card", "jobs.nvidia-smi", "jobs.report", "jobs.mps-cap")
}

func TestAGPUInUseEndsTheRun(t *testing.T) {
	machine := emutest.New(t, emu.Spec{})
	job := emutest.Command(t, machine, emutest.Product(t, "gpuload"), "info", "idle=1h")
	output, err := job.StdoutPipe()
	must(t, errors.Join(err, job.Start()))
	t.Cleanup(func() { _ = job.Wait() })
	_, err = output.Read(make([]byte, 1))
	must(t, err)
	if _, err := runOn(t, machine, nil); err == nil || !strings.Contains(err.Error(), "other processes") {
		t.Errorf("it ended with %v", err)
	}
}

func TestEachGroupKeepsItsPartOfTheTime(t *testing.T) {
	groups, err := plan(nil)
	must(t, err)
	left := 450 * time.Second
	for i, g := range groups {
		limit := allowance(groups[i:], left)
		if limit > left || limit < time.Duration(len(g.checks))*g.checkCost()/2 {
			t.Errorf("after groups that all hung, %s gets %v of %v", g.name, limit, left)
		}
		left -= limit
	}
	if _, err := plan([]string{"job"}); err == nil || groups[len(groups)-1].name != "faults" {
		t.Errorf("a wrong name gave %v, and the last group is %s", err, groups[len(groups)-1].name)
	}
}

// inBareRoot runs the archive, with some of this machine's folders in its root.
func inBareRoot(t *testing.T, folders []string, flags ...string) (selftest.Report, map[string]selftest.Result) {
	if os.Getenv("COTENANT_BARE_ROOT") == "" {
		t.Skip("make test-hardware-bundle runs this")
	}
	// With the default switch, which costs a tenth of the GPU, a quarter's speed is at the edge of what the checks allow.
	spec := emu.Spec{Model: "h100-80gb", Driver: "580", Settings: emu.Settings{SwitchCost: 25 * time.Microsecond}}
	machine, out := withSMI(t, emutest.New(t, spec)), t.TempDir()
	command := exec.Command("../bare-root", append([]string{machine.Dir(), out}, flags...)...)
	command.Stdout, command.Stderr = os.Stdout, os.Stderr
	command.Env = append(os.Environ(), "BARE_ROOT_FOLDERS="+strings.Join(folders, " "))
	must(t, command.Run())
	return readReport(t, out)
}

func TestBundleInABareRoot(t *testing.T) {
	report, results := inBareRoot(t, nil, "--faults")
	if !report.OK() || report.Seconds > 480 || report.Driver.Figures != selftest.Emulated {
		t.Error(report.Summary())
	}
	maySkip := []string{"mig", "mps.partitions", "mps.namespaces", "faults.park", "torch", "jax", "tensorflow", "training", "stock.training"}
	for _, check := range append(selftest.List(), selftest.ListJobs()...) {
		if results[check.Name].Status == selftest.Skipped && !slices.ContainsFunc(maySkip, func(prefix string) bool { return strings.HasPrefix(check.Name, prefix) }) {
			t.Errorf("%s did not run", check.Name)
		}
	}
}

// Speeds are not judged here, since the host's cores do an emulated framework's work.
func TestFrameworksInABareRoot(t *testing.T) {
	repo := filepath.Dir(filepath.Dir(emutest.Product(t, "cotenant")))
	for name, checks := range map[string]string{
		"torch": "torch,training.allocators,training.torch,training.shares,stock.training", "jax": "jax,training.jax", "tensorflow": "tensorflow",
	} {
		t.Run(name, func(t *testing.T) {
			python := filepath.Join(repo, "build/frameworks", name)
			if _, err := os.Stat(python); err != nil {
				t.Skip("make frameworks has not installed it")
			}
			folders := []string{repo, filepath.Join(os.Getenv("COTENANT_CACHE"), "frameworks")}
			if report, _ := inBareRoot(t, folders, "--quick", "--python="+python, "--only="+checks); report.Totals[selftest.Skipped] > 0 {
				t.Error(report.Summary())
			}
		})
	}
}
