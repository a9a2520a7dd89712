package test

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"

	"cotenant/agent/meter"
	"cotenant/sandbox/emu/emutest"
)

var (
	// Whatever could start GPU work, wait for it, or take GPU memory.
	relevant = regexp.MustCompile(`Launch|Synchronize|(Stream|Event)Query|Memcpy|Memset|Alloc|MemFree|Array(3D)?(Create|Destroy)|` +
		`Mem(Create|Release|Map|Unmap|Import|GetInfo|Pool(Create|Destroy|Trim|Import))|TotalMem|(Begin|End)Capture|GetProcAddress|` +
		`Prefetch|Decompress|GraphUpload|GraphMemTrim|Ctx(Create|Destroy)`)

	// docs/interposer.md has the same list.
	notWrapped = map[string]string{
		`^cuMemcpy.*Async|^cuMemset|Prefetch|Decompress|^cuGraphUpload`: "moves data, mostly on the copy engines",
		`^cuLaunchHostFunc|^cuMem(Alloc|Free)Host|^cuMemHostAlloc`:      "is on the host",
		`^cuGraph.*Node|^cuDeviceGraphMemTrim`:                          "edits a graph, whose own memory is left to the watchdog",
		`Import|^cuMemMapArrayAsync`:                                    "uses memory that was counted where it was made",
		`^cuMemGetAllocation`:                                           "only asks",
		`^cu(Green|GL|VDPAU)CtxCreate`:                                  "shares the primary context, or is for graphics",
		`^cu(Memcpy(.to.|[23]D(Unaligned)?)|Mem(Alloc(Pitch)?|Free|GetInfo)|Array(3D)?Create|DeviceTotalMem|CtxCreate)$`: "is the 32-bit form from before CUDA 3.2",
	}
	suffix = regexp.MustCompile(`_.*`)
)

func find(t *testing.T, dir, pattern string) string {
	t.Helper()
	paths, _ := filepath.Glob(filepath.Join(emutest.NVIDIA(t, dir), pattern))
	if len(paths) == 0 {
		t.Fatalf("no %s in %s: remove the folder and run .ci/fetch-nvidia", pattern, dir)
	}
	return paths[0]
}

func TestEveryEntryPointOfTheToolkitIsWrappedOrExcused(t *testing.T) {
	wrapped, all := wrappers(t), exports(t, find(t, "toolkit", "lib/stubs/libcuda.so"))
	for _, name := range wrapped {
		if !slices.Contains(all, name) {
			t.Errorf("%s is not a function of NVIDIA's", name)
		}
	}
	rest := slices.DeleteFunc(all, func(name string) bool { return !relevant.MatchString(name) || slices.Contains(wrapped, name) })
	for pattern, reason := range notWrapped {
		before := len(rest)
		if rest = slices.DeleteFunc(rest, regexp.MustCompile(pattern).MatchString); len(rest) == before {
			t.Errorf("nothing needs the excuse that it %s", reason)
		}
	}
	if len(rest) > 0 {
		t.Errorf("neither wrapped nor excused: %v", rest)
	}
}

// realDriver prepares a program that has NVIDIA's libcuda, as a user who cannot make device files.
func realDriver(t *testing.T, program string, preload ...string) *exec.Cmd {
	t.Helper()
	dir := emutest.TempDir(t)
	output(t, exec.Command("cp", "-L", find(t, "driver", "usr/lib/*/nvidia/current/libcuda.so.1"), emutest.Product(t, library), dir))
	command := exec.Command(program)
	command.Dir = dir
	command.Env = []string{"LD_LIBRARY_PATH=" + dir, "LD_PRELOAD=" + strings.Join(preload, ":")}
	if os.Getuid() == 0 {
		command.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: 65534, Gid: 65534}}
	}
	return command
}

// compareLookups asks for every wrapped function in every way, with and without the interposer.
func compareLookups(t *testing.T, bare, interposed *client, versions ...int) {
	t.Helper()
	wrapped := wrappers(t)
	var questions []string
	for _, name := range wrapped {
		questions = append(questions, name, "="+name)
		for _, version := range versions {
			base := suffix.ReplaceAllString(name, "")
			questions = append(questions, fmt.Sprintf("%s@%d/0", base, version), fmt.Sprintf("%s@%d/2", base, version),
				fmt.Sprintf("%s%%%d/1", base, version), fmt.Sprintf("%s%%%d/2", base, version))
		}
	}
	slices.Sort(questions)
	var found int
	for _, question := range slices.Compact(questions) {
		wantFile, want := bare.where(question)
		if wantFile != "nowhere" {
			wantFile = library
			found++
		}
		if file, symbol := interposed.where(question); file != wantFile || symbol != want {
			t.Errorf("%s gives %s of %s, want %s of %s", question, symbol, file, want, wantFile)
		}
	}
	if found < len(wrapped) {
		t.Errorf("the driver answered only %d lookups", found)
	}
}

func TestTheRealDriverLoadsAndItsLookupsGiveTheMatchingWrappers(t *testing.T) {
	program := build(t, "client")
	bare, interposed := start(t, realDriver(t, program)), start(t, realDriver(t, program, library))
	compareLookups(t, bare, interposed, 11030, 11080, 12000, 12020)
	bare.send("cuInit 0")
	interposed.send("cuInit 0")
	if want, got := bare.answer(), interposed.answer(); got != want {
		t.Errorf("cuInit answers %s, want %s", got, want)
	}
}

func TestTheEmulatedDriversLookupsGiveTheMatchingWrappers(t *testing.T) {
	j := newJob(t, meter.Settings{})
	compareLookups(t, j.client("LD_PRELOAD="), j.client(), 11080, 12000, 12080, 13000, 13020)
}

func TestTheRealRuntimeGetsOurWrappers(t *testing.T) {
	preload := []string{build(t, "spy", "-shared", "-fPIC"), emutest.Product(t, library), find(t, "toolkit", "lib/libcudart.so.13")}
	command := newJob(t, meter.Settings{}).command(build(t, "client"), "LD_PRELOAD="+strings.Join(preload, ":"))
	command.Stdin = strings.NewReader("=cudaGetDeviceCount &0\n")
	wrapped := map[string]bool{}
	for _, name := range wrappers(t) {
		wrapped[suffix.ReplaceAllString(name, "")] = true
	}
	seen := map[string]bool{}
	for line := range strings.Lines(output(t, command)) {
		name, file, _ := strings.Cut(strings.TrimSpace(line), " ")
		if seen[name] = true; wrapped[name] != (file == library) {
			t.Errorf("the runtime got %s from %s", name, file)
		}
	}
	for _, name := range []string{"cuLaunchKernel", "cuGraphLaunch", "cuCtxSynchronize", "cuMemAlloc", "cuMemAllocAsync"} {
		if !seen[name] {
			t.Errorf("the runtime did not get %s", name)
		}
	}
}

func TestNVIDIAsPythonBindingsHitTheCap(t *testing.T) {
	command := newJob(t, meter.Settings{MemoryLimit: gib}).command(find(t, "python", "bin/python"))
	command.Args = append(command.Args, "testdata/bindings.py")
	got := output(t, command)
	if !strings.Contains(got, fmt.Sprintln(4, "CUDA_ERROR_OUT_OF_MEMORY", 0, gib)) || !strings.Contains(got, "limit is 1.0 GiB") {
		t.Errorf("it printed %q", got)
	}
}
