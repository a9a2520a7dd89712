package selftest_test

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"cotenant/agent/selftest"
	"cotenant/sandbox/emu"
	"cotenant/sandbox/emu/emutest"
)

var contextFigure = fmt.Sprintf("context %d MiB", emu.DefaultContextBytes>>20)

// outcome is a run of the built program, since a process can have only one machine's NVML open.
type outcome struct {
	selftest.Report
	exit         int
	output, text string
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func run(t *testing.T, machine *emu.Machine, arguments ...string) outcome {
	t.Helper()
	dir := t.TempDir()
	command := emutest.Command(t, machine, emutest.Product(t, "cotenant"), "selftest", "--out", dir, "--config", os.DevNull)
	work := emutest.TempDir(t)
	command.Args, command.Env = append(command.Args, arguments...), append(command.Env, "TMPDIR="+work)
	output, err := command.CombinedOutput()
	if exit := new(exec.ExitError); !errors.As(err, &exit) {
		check(t, err)
	}
	o := outcome{exit: command.ProcessState.ExitCode(), output: string(output)}
	if encoded, err := os.ReadFile(filepath.Join(dir, "selftest-report.json")); err == nil {
		check(t, json.Unmarshal(encoded, &o.Report))
		text, err := os.ReadFile(filepath.Join(dir, "selftest-report.txt"))
		check(t, err)
		o.text = string(text) + string(encoded)
	}
	if left, _ := os.ReadDir(work); len(left) > 0 {
		t.Errorf("%s was left behind", left[0].Name())
	}
	return o
}

// want finds a check's last result, whose status must be as given, and whose words must hold these.
func (o outcome) want(t *testing.T, name string, status selftest.Status, words string) {
	t.Helper()
	for _, result := range slices.Backward(o.Checks) {
		if result.Name == name {
			if all := fmt.Sprint(result.Reason, result.Seen, result.Figures, result.Raw); result.Status != status || !strings.Contains(all, words) {
				t.Errorf("%s: want %s with %q, got %s: %s", name, status, words, result.Status, all)
			}
			if status == selftest.Failed && o.exit != 1 {
				t.Errorf("exit status %d after a failure", o.exit)
			}
			return
		}
	}
	t.Errorf("no result for %s:\n%s", name, o.output)
}

func write(t *testing.T, path, content string) string {
	t.Helper()
	// Another process writes it: one forked from this meanwhile would make it "text file busy".
	command := exec.Command("sh", "-c", `cat >"$0" && chmod 755 "$0"`, path)
	command.Stdin = strings.NewReader(content)
	check(t, command.Run())
	return path
}

func configFile(t *testing.T, content string) string {
	return write(t, filepath.Join(t.TempDir(), "cotenant.yaml"), content)
}

// migMachine has the capability files that nvidia-modprobe would make.
func migMachine(t *testing.T, model string) *emu.Machine {
	machine := emutest.New(t, emu.Spec{Model: model, MIGGPUs: 1})
	caps := filepath.Join(machine.Dir(), "dev/nvidia-caps")
	check(t, os.MkdirAll(caps, 0o755))
	for minor := range 140 {
		check(t, os.WriteFile(filepath.Join(caps, fmt.Sprint("nvidia-cap", minor)), nil, 0o444))
	}
	return machine
}

func TestQuickRunPassesAndDisturbsNothing(t *testing.T) {
	t.Parallel()
	machine := emutest.New(t, emu.Spec{Model: "h100-80gb", GPUs: 3, MIGGPUs: 1})
	check(t, machine.KillAtMIGCall(1, emu.Before))
	o := run(t, machine, "--quick")
	if o.exit != 0 || !o.OK() || o.Driver.Figures != selftest.Emulated {
		t.Fatalf("exit status %d, figures %s:\n%s", o.exit, o.Driver.Figures, o.text)
	}
	maySkip := []string{"faults.", "torch.", "jax.", "tensorflow.", "mig.", "mps.partitions", "mps.namespaces"}
	if os.Geteuid() != 0 {
		maySkip = append(maySkip, "mps.multi-user", "mps.private-shm", "nvml.pid-namespace")
	}
	for _, listed := range selftest.List() {
		ran := slices.ContainsFunc(o.Checks, func(r selftest.Result) bool { return r.Name == listed.Name && r.Status != selftest.Skipped })
		if !ran && !slices.ContainsFunc(maySkip, func(prefix string) bool { return strings.HasPrefix(listed.Name, prefix) }) {
			t.Errorf("%s did not run:\n%s", listed.Name, o.output)
		}
	}
	o.want(t, "memory.context", selftest.Passed, fmt.Sprintf("context %d MiB", emu.HopperContextBytes>>20))
	o.want(t, "mps.replies", selftest.Passed, `bogus -> "Unknown command`)
	o.want(t, "timeslice.shares", selftest.Observed, "--quick")
	o.want(t, "faults.mps-kill", selftest.Skipped, "--faults")
	o.want(t, "mig.instances", selftest.Skipped, "--create-mig")

	host, _ := os.Hostname()
	for _, secret := range []string{machine.Dir(), os.TempDir() + "/", machine.GPUs()[1].UUID[:12], " " + host + " ", "measured"} {
		if strings.Contains(o.text, secret) {
			t.Errorf("the report holds %q", secret)
		}
	}
	contexts, err := machine.Usage()
	check(t, err)
	for _, context := range contexts {
		if context.Live || context.GPU != machine.GPUs()[1].UUID {
			t.Fatalf("a context was left, or was on another GPU: %+v", context)
		}
	}
}

func TestFaultsWhenAllowed(t *testing.T) {
	t.Parallel()
	for unsafe, harmed := range map[bool]string{false: "harmed 0 of 1", true: "harmed 1 of 1"} {
		machine := emutest.New(t, emu.Spec{})
		check(t, machine.SetUnsafeKill(unsafe))
		o := run(t, machine, "--quick", "--faults", "--only", "faults")
		o.want(t, "faults.timeslice", selftest.Passed, "")
		o.want(t, "faults.mps-terminate", selftest.Passed, "")
		o.want(t, "faults.mps-fault", selftest.Passed, "the neighbour was harmed: true")
		o.want(t, "faults.mps-kill", selftest.Observed, harmed)
	}
}

func TestMIGInstancesWhenAllowed(t *testing.T) {
	t.Parallel()
	machine := migMachine(t, "a30")
	o := run(t, machine, "--quick", "--create-mig", "--only", "mig,nvml.identity")
	o.want(t, "mig.profiles", selftest.Passed, "shard:2 of 4 gets 2g.12gb")
	o.want(t, "mig.instances", selftest.Passed, "creating 4g.24gb")
	o.want(t, "nvml.identity", selftest.Skipped, "MIG mode")
	if instances, err := machine.Instances(); err != nil || len(instances) > 0 {
		t.Errorf("instances left: %v, %v", instances, err)
	}
	check(t, machine.RefuseDestroy(emu.Forever))
	run(t, machine, "--create-mig", "--only", "mig").want(t, "mig.instances", selftest.Failed, "stuck")
}

func TestGPUInUseIsLeftAloneUnlessNamed(t *testing.T) {
	t.Parallel()
	machine := emutest.New(t, emu.Spec{})
	job := emutest.Command(t, machine, emutest.Product(t, "gpuload"), "info", "idle=1h")
	output, err := job.StdoutPipe()
	check(t, errors.Join(err, job.Start()))
	t.Cleanup(func() { _ = job.Wait() })
	_, err = output.Read(make([]byte, 1))
	check(t, err)

	if o := run(t, machine, "--quick"); o.exit != 2 || !strings.Contains(o.output, "--gpu") {
		t.Errorf("exit status %d: %s", o.exit, o.output)
	}
	if contexts, err := machine.Usage(); err != nil || len(contexts) != 1 {
		t.Errorf("contexts: %v, %v", contexts, err)
	}
	o := run(t, machine, "--quick", "--faults", "--gpu", "0", "--only", "memory,faults.timeslice")
	o.want(t, "memory.context", selftest.Passed, contextFigure)
	o.want(t, "memory.capacity", selftest.Skipped, "other processes")
	o.want(t, "faults.timeslice", selftest.Skipped, "other processes")
}

func TestSmallReserveFails(t *testing.T) {
	t.Parallel()
	o := run(t, emutest.New(t, emu.Spec{}), "--only", "memory,mps.limits", "--config", configFile(t, "memory: {context_reserve: 128M}"))
	o.want(t, "memory.context", selftest.Failed, fmt.Sprintf("from 128M to %dM", (emu.DefaultContextBytes>>20+63)/64*64))
	o.want(t, "memory.capacity", selftest.Failed, "less than its limit")
	o.want(t, "mps.limits", selftest.Failed, "raise memory.context_reserve")
}

func TestBrokenNVMLFailsWithAReport(t *testing.T) {
	t.Parallel()
	lost := emutest.New(t, emu.Spec{})
	check(t, lost.LoseGPU(0))
	run(t, lost).want(t, "nvml.open", selftest.Failed, "no GPU")

	hung := migMachine(t, "a30")
	check(t, hung.Hang("nvmlDeviceGetGpuInstancePossiblePlacements"))
	o := run(t, hung, "--only", "mig", "--create-mig", "--check-limit", "4s")
	o.want(t, "mig.profiles", selftest.Failed, "did not end")
	o.want(t, "mig.instances", selftest.Skipped, "still waiting")
}

func TestMisbehavingMPSFails(t *testing.T) {
	t.Parallel()
	machine := emutest.New(t, emu.Spec{})
	for _, c := range []struct{ script, check, words string }{
		{`sed 's/^set_default_device.*/ps/' | nvidia-cuda-mps-control "$@"`, "mps.limits", "did not take a memory limit"},
		{`[ $# = 0 ] || exec nvidia-cuda-mps-control "$@"; reply=$(nvidia-cuda-mps-control) || exit; echo "$reply" | sed 's/^[0-9]*$/pid &/'`, "mps.replies", "not one pid"},
	} {
		control := write(t, filepath.Join(t.TempDir(), "control"), "#!/bin/sh\n"+c.script+"\n")
		run(t, machine, "--only", c.check, "--config", configFile(t, "mps: {control: "+control+"}")).want(t, c.check, selftest.Failed, c.words)
	}
	if os.Geteuid() == 0 {
		run(t, emutest.New(t, emu.Spec{Driver: "550"}), "--only", "mps.multi-user").want(t, "mps.multi-user", selftest.Observed, "no multi-user server")
	}
}

func TestNamespacesOverAStandIn(t *testing.T) {
	t.Parallel()
	standIn, err := filepath.Abs("testdata/control-v3")
	check(t, err)
	machine := emutest.New(t, emu.Spec{})
	for _, c := range []struct {
		command string
		status  selftest.Status
		words   string
	}{
		{standIn, selftest.Observed, "for each client"},
		{"env LIMIT_IN_FORCE=9G " + standIn, selftest.Failed, "in a namespace of 4096"},
		{"nvidia-cuda-mps-control", selftest.Skipped, "driver 615"},
	} {
		control := write(t, filepath.Join(t.TempDir(), "control"), "#!/bin/sh\nexec "+c.command+` "$@"`)
		run(t, machine, "--only", "mps.namespaces", "--config", configFile(t, "mps: {control: "+control+"}")).want(t, "mps.namespaces", c.status, c.words)
	}
}

func TestInterposerThatDoesNothingFails(t *testing.T) {
	t.Parallel()
	products := t.TempDir()
	for _, name := range []string{"gpuload", "cotenant-probe"} {
		check(t, os.Symlink(emutest.Product(t, name), filepath.Join(products, name)))
	}
	write(t, filepath.Join(products, "libcotenant_interposer.so"), "the loader ignores this")
	o := run(t, emutest.New(t, emu.Spec{}), "--quick", "--products", products, "--only", "interposer,cuda.pools,timeslice.limit")
	o.want(t, "interposer.cap", selftest.Failed, "MiB shown as free")
	o.want(t, "interposer.job-cap", selftest.Failed, "past the job's cap")
	o.want(t, "interposer.meter", selftest.Failed, "counted 0 of")
	for _, name := range []string{"total", "nvml", "rounding", "pools", "lazy-stub", "deep-bind", "copies"} {
		o.want(t, "interposer."+name, selftest.Failed, "")
	}
	for _, name := range []string{"interposer.cost", "cuda.pools", "timeslice.limit"} {
		o.want(t, name, selftest.Failed, "did not attach")
	}
}

func TestTimeLimitStillGivesAReport(t *testing.T) {
	t.Parallel()
	o := run(t, emutest.New(t, emu.Spec{}), "--only", "timeslice.limit", "--time-limit", "1s")
	if o.exit != 1 || o.Complete || !strings.Contains(o.text, "INCOMPLETE") || !strings.Contains(o.text, "--time-limit") {
		t.Errorf("exit status %d:\n%s", o.exit, o.text)
	}
}

func TestMistakesAreNamed(t *testing.T) {
	t.Parallel()
	machine := emutest.New(t, emu.Spec{})
	for argument, words := range map[string]string{
		"--only=mp": "--list", "--gpu=7": "from 0 to 0", "--out=" + os.DevNull: "--out", "--products=" + t.TempDir(): "gpuload", "--time-limit=0": "above 0",
	} {
		if o := run(t, machine, argument); o.exit != 2 || !strings.Contains(o.output, words) {
			t.Errorf("%s: exit status %d: %s", argument, o.exit, o.output)
		}
	}
}

// PyTorch cannot run on the emulator, so this checks only the script's flow, and what is made of its answers.
func TestPyTorchChecksOverAStandIn(t *testing.T) {
	t.Parallel()
	if _, err := exec.LookPath("python3"); err != nil {
		t.Skip("no python3")
	}
	standIn, err := filepath.Abs("testdata/stand-in")
	check(t, err)
	python := write(t, filepath.Join(t.TempDir(), "python"), "#!/bin/sh\nPYTHONPATH='"+standIn+"' exec python3 -B \"$@\"\n")
	machine := emutest.New(t, emu.Spec{})
	o := run(t, machine, "--quick", "--only", "torch", "--python", python)
	o.want(t, "torch.context", selftest.Passed, contextFigure)
	o.want(t, "torch.cap", selftest.Passed, "backend:native 2048 MiB")
	o.want(t, "torch.graphs", selftest.Passed, "")
	o.want(t, "torch.cost", selftest.Observed, "added")
	o.want(t, "torch.shares", selftest.Observed, "speed with a quarter")
	run(t, machine, "--only", "torch.cap", "--python", "false").want(t, "torch.cap", selftest.Skipped, "no PyTorch")
}

// Graphs need a GPU. The rest of the script can meet a real PyTorch, as can the interposer's dlsym.
func TestWorkloadOnARealPyTorch(t *testing.T) {
	t.Parallel()
	if exec.Command("python3", "-c", "import torch").Run() != nil {
		t.Skip("the python3 on PATH has no PyTorch")
	}
	for _, phase := range []string{"version", "hold", "fill", "launches", "load"} {
		command := exec.Command("python3", "-B", "testdata/without_a_gpu.py", "scripts/workload.py", phase)
		command.Env = append(os.Environ(), "LD_PRELOAD="+emutest.Product(t, "libcotenant_interposer.so"))
		command.Stdin = strings.NewReader("1000000\n")
		if output, err := command.CombinedOutput(); err != nil || !strings.Contains(string(output), `{"phase": "`+phase) {
			t.Errorf("%s: %v\n%s", phase, err, output)
		}
	}
}
