package test

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"cotenant/agent/meter"
	"cotenant/sandbox/emu/emutest"
)

const (
	rtldLazy, rtldNow, rtldDeepBind, rtldGlobal = 1, 2, 8, 0x100

	heldToTheLimit = "got 1024 MiB\n"
)

// fillWays are the ways in which a build of fill.c reaches the driver.
func fillWays(t *testing.T) map[string][]string {
	linked := []string{"-L" + emutest.Product(t, "emu"), "-lcuda"}
	return map[string][]string{
		"linked":    linked,
		"bound-now": append([]string{"-fno-plt", "-Wl,-z,now,-z,relro"}, linked...),
		"table":     append([]string{"-DTABLE"}, linked...),
		"next":      append([]string{"-DLOOKUP", "-DNEXT", "-Wl,--no-as-needed"}, linked...),
		"lookup":    {"-DLOOKUP"},
		"stub":      {"-DSTUB"},
	}
}

func (j *job) wantHeldToTheLimit(command *exec.Cmd, arguments ...string) {
	j.t.Helper()
	command.Args = append(command.Args, arguments...)
	if got := output(j.t, command); !strings.HasSuffix(got, heldToTheLimit) {
		j.t.Errorf("%v printed %q", command.Args, got)
	}
}

func TestALibraryFindsTheGPUAndTheLimitHoweverItIsOpened(t *testing.T) {
	j := newJob(t, meter.Settings{MemoryLimit: gib})
	// The host's own search path must still count, although dlopen is wrapped.
	host := build(t, "host", "-Wl,-rpath,"+scratch)
	for way, flags := range fillWays(t) {
		plugin := buildAs(t, "lib"+way+".so", "fill", append(flags, "-shared", "-fPIC")...)
		outer := buildAs(t, "libouter-"+way+".so", "chain", "-DcuInit=other", "-shared", "-fPIC", "-Wl,--no-as-needed", plugin)
		for _, file := range []string{plugin, filepath.Base(plugin), "$ORIGIN/" + filepath.Base(plugin), outer} {
			for _, mode := range []int{rtldLazy, rtldNow | rtldGlobal, rtldLazy | rtldDeepBind, rtldNow | rtldDeepBind} {
				j.wantHeldToTheLimit(j.command(host), file, strconv.Itoa(mode))
			}
		}
	}
}

func TestAStubMayLoadTheDriverFromAPlaceOfItsOwn(t *testing.T) {
	j := newJob(t, meter.Settings{MemoryLimit: gib})
	stub := buildAs(t, "libstub.so", "fill", "-DSTUB", "-shared", "-fPIC")
	command := j.command(build(t, "host", "-Wl,-rpath,"+scratch), "LD_LIBRARY_PATH=", "DRIVER="+j.machine.LibDir()+"/libcuda.so.1")
	j.wantHeldToTheLimit(command, stub, strconv.Itoa(rtldLazy))
}

func TestALibraryMayNameItsVariablesAfterTheDriversFunctions(t *testing.T) {
	j := newJob(t, meter.Settings{MemoryLimit: gib})
	library := buildAs(t, "libvariables.so", "variables", "-O2", "-shared", "-fPIC", "-Wl,-z,relro,-z,now")
	for _, mode := range []int{rtldLazy, rtldNow | rtldGlobal, rtldNow | rtldDeepBind} {
		j.wantHeldToTheLimit(j.command(build(t, "host", "-Wl,-rpath,"+scratch)), library, strconv.Itoa(mode))
	}
}

func TestSanitizedProgramsRunUnderTheLimit(t *testing.T) {
	j := newJob(t, meter.Settings{MemoryLimit: gib})
	for _, sanitizer := range []string{"address", "leak", "undefined", "thread"} {
		program := buildAs(t, "fill-"+sanitizer, "fill", "-DMAIN", "-DLOOKUP", "-fsanitize="+sanitizer)
		// The emulator shows that a process lives by a lock that it keeps, which looks like a wrong order of locks.
		options := []string{"ASAN_OPTIONS=detect_leaks=0", "LSAN_OPTIONS=detect_leaks=0", "TSAN_OPTIONS=detect_deadlocks=0"}
		if text, err := j.command(program, append(options, "LD_PRELOAD=")...).CombinedOutput(); err != nil {
			t.Logf("the %s sanitizer does not run on this machine: %s", sanitizer, text)
			continue
		}
		j.wantHeldToTheLimit(j.command(program, options...))
	}
}

func TestProgramsOfOtherCLibrariesStart(t *testing.T) {
	for name, c := range map[string]struct {
		libc  string
		flags []string
	}{
		"musl":   {"/lib/x86_64-linux-musl/libc.so", []string{"-Wl,--dynamic-linker=/lib/ld-musl-x86_64.so.1"}},
		"32-bit": {"/lib32/libc.so.6", []string{"-m32"}},
	} {
		t.Run(name, func(t *testing.T) {
			if _, err := os.Stat(c.libc); err != nil {
				t.Skipf("%v: run .ci/deps --test", err)
			}
			program := filepath.Join(t.TempDir(), name)
			output(t, exec.Command("cc", append(c.flags, "-Wall", "-Wextra", "-Werror", "-nostdlib", "-fno-stack-protector",
				"-o", program, "testdata/foreign.c", c.libc)...))
			if err := exec.Command(program).Run(); err != nil {
				t.Skipf("this kernel does not run it: %v", err)
			}
			if got, err := newJob(t, meter.Settings{}).command(program).Output(); err != nil || string(got) != "ran\n" {
				t.Errorf("it printed %q: %v", got, err)
			}
		})
	}
}

func TestAProgramThatClearsItsEnvironmentStaysCapped(t *testing.T) {
	c := newJob(t, meter.Settings{MemoryLimit: gib}).client()
	c.ok("=clearenv")
	c.openContext()
	c.want(outOfMemory, alloc(2*gib))
}

func TestAScriptsOwnPreloadDoesNotHideTheInterposer(t *testing.T) {
	j := newJob(t, meter.Settings{MemoryLimit: gib})
	ours := emutest.Product(t, library)
	program := buildAs(t, "fill-linked", "fill", append(fillWays(t)["linked"], "-DMAIN")...)
	for _, way := range strings.Fields("execv execve execvp execvpe execl execle execlp fexecve posix_spawn posix_spawnp system popen") {
		j.wantHeldToTheLimit(j.command(build(t, "starter"), "COTENANT_PRELOAD="+ours), way, "libm.so.6", program)
	}
	for list, want := range map[string]string{
		"libm.so.6":                      "libm.so.6:" + ours,
		ours + " libm.so.6":              "libm.so.6:" + ours,
		"libm.so.6:libcuda.so.1:" + ours: "libm.so.6:" + ours + ":libcuda.so.1",
		":libc.so.6::":                   ours + ":libc.so.6",
		"":                               "",
	} {
		command := j.command("/bin/bash", "COTENANT_PRELOAD="+ours)
		command.Args = append(command.Args, "-c", fmt.Sprintf("export LD_PRELOAD=%q; printenv LD_PRELOAD; %s", list, program))
		got := output(t, command)
		if !strings.HasPrefix(got, want+"\n") || strings.HasSuffix(got, heldToTheLimit) != (list != "") {
			t.Errorf("with LD_PRELOAD=%q it printed %q", list, got)
		}
	}
}
