package emu_test

import (
	"bufio"
	"bytes"
	"encoding/json"
	"math"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/NVIDIA/go-nvml/pkg/nvml"
	"github.com/google/go-cmp/cmp"

	"cotenant/sandbox/emu"
	"cotenant/sandbox/emu/emutest"
)

const (
	mib          = 1 << 20
	contextBytes = emu.DefaultContextBytes
)

// rig is a machine, and the environment of the programs that a test starts on it.
type rig struct {
	*emu.Machine
	t   *testing.T
	env []string
}

func newRig(t *testing.T, spec emu.Spec) rig {
	return rig{Machine: emutest.New(t, spec), t: t}
}

func (r rig) with(env ...string) rig {
	r.env = append(env, r.env...)
	return r
}

func (r rig) command(program string, arguments ...string) *exec.Cmd {
	command := emutest.Command(r.t, r.Machine, program, arguments...)
	command.Env = append(command.Env, r.env...)
	return command
}

// result is a line of gpuload's output.
type result struct {
	Devices, SMs, MPS int
	Processes         int
	UUID              string
	Bytes             uint64
	FreeBytes         uint64 `json:"free_bytes"`
}

type load struct {
	*exec.Cmd
	t      *testing.T
	lines  *bufio.Scanner
	stderr bytes.Buffer
}

func (r rig) gpuload(arguments ...string) *exec.Cmd {
	return r.command(emutest.Product(r.t, "gpuload"), append(arguments, "--json")...)
}

func (r rig) start(command *exec.Cmd) *load {
	l := &load{Cmd: command, t: r.t}
	l.Stderr = &l.stderr
	l.lines = bufio.NewScanner(must(l.StdoutPipe()))
	check(r.t, l.Start())
	r.t.Cleanup(l.kill)
	return l
}

func (l *load) next() (line result) {
	l.t.Helper()
	if !l.lines.Scan() {
		l.t.Fatalf("gpuload ended early: %s", l.end())
	}
	check(l.t, json.Unmarshal(l.lines.Bytes(), &line))
	return line
}

// end waits for the program and returns the last word of its complaint, which names CUDA's error.
func (l *load) end() string {
	if l.Wait() == nil {
		return "success"
	}
	complaint := strings.TrimSpace(l.stderr.String())
	return complaint[strings.LastIndex(complaint, " ")+1:]
}

func (l *load) kill() {
	_ = l.Process.Kill()
	_ = l.Wait()
}

func (r rig) first(arguments ...string) result {
	r.t.Helper()
	l := r.start(r.gpuload(arguments...))
	defer l.kill()
	return l.next()
}

func (r rig) outcome(arguments ...string) string { return r.start(r.gpuload(arguments...)).end() }

// holder keeps a context and the given memory until it is killed.
func (r rig) holder(size string) *load {
	r.t.Helper()
	l := r.start(r.gpuload("alloc="+size, "idle=1h"))
	l.next()
	return l
}

// hog runs one endless kernel, so its share does not depend on how busy the host is.
func (r rig) hog() *load {
	l := r.start(r.gpuload("--kernel=1h", "busy=1h"))
	eventually(r.t, "the kernel runs", func() bool { return usageOf(must(r.Usage()), l).Busy > 0 })
	return l
}

func usageOf(all []emu.Usage, l *load) emu.Usage {
	for _, usage := range all {
		if usage.PID == l.Process.Pid {
			return usage
		}
	}
	return emu.Usage{}
}

// wantShares compares each load's part of the whole GPU's work over a span of time.
func (r rig) wantShares(want map[*load]float64) {
	r.t.Helper()
	before := must(r.Usage())
	time.Sleep(500 * time.Millisecond)
	after := must(r.Usage())
	for l, share := range want {
		a, b := usageOf(before, l), usageOf(after, l)
		near(r.t, "share", float64(b.Work-a.Work)/float64(b.At-a.At), share, 0.004)
	}
}

// nvml opens the machine's NVML, and returns the GPU with that minor too.
func (r rig) nvml(minor int) (nvml.Interface, nvml.Device) {
	lib := nvml.New(nvml.WithLibraryPath(r.NVMLPath()))
	equal(r.t, lib.Init(), nvml.SUCCESS)
	r.t.Cleanup(func() { equal(r.t, lib.Shutdown(), nvml.SUCCESS) })
	return lib, ok(lib.DeviceGetHandleByUUID(r.GPUs()[minor].UUID))
}

func compile(t testing.TB, source string, flags ...string) string {
	t.Helper()
	program := filepath.Join(t.TempDir(), source)
	arguments := append([]string{"-O2", "-Wall", "-Wextra", "-Werror", "-o", program, "testdata/" + source + ".c"}, flags...)
	if output, err := exec.Command("cc", arguments...).CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, output)
	}
	return program
}

func eventually(t *testing.T, what string, condition func() bool) {
	t.Helper()
	for deadline := time.Now().Add(30 * time.Second); !condition(); time.Sleep(2 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("timed out waiting until %s", what)
		}
	}
}

func equal[T any](t *testing.T, got, want T) {
	t.Helper()
	if !cmp.Equal(got, want) {
		t.Fatalf("got %#v, want %#v", got, want)
	}
}

func near(t *testing.T, what string, got, want, tolerance float64) {
	t.Helper()
	if !(math.Abs(got-want) <= tolerance) {
		t.Errorf("%s is %.4f, want %.4f", what, got, want)
	}
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func ok[T any](value T, ret nvml.Return) T {
	if ret != nvml.SUCCESS {
		panic(ret)
	}
	return value
}

func status[T any](_ T, ret nvml.Return) nvml.Return { return ret }
