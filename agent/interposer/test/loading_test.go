package test

import (
	"debug/elf"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"cotenant/agent/meter"
	"cotenant/sandbox/emu/emutest"
)

func openELF(t *testing.T, path string) *elf.File {
	t.Helper()
	file, err := elf.Open(path)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { file.Close() })
	return file
}

func exports(t *testing.T, path string) (names []string) {
	t.Helper()
	symbols, err := openELF(t, path).DynamicSymbols()
	if err != nil {
		t.Fatal(err)
	}
	for _, symbol := range symbols {
		if symbol.Section != elf.SHN_UNDEF && symbol.Section != elf.SHN_ABS {
			names = append(names, symbol.Name)
		}
	}
	return names
}

func TestItNeedsNothingNewerThanGlibc228(t *testing.T) {
	file := openELF(t, emutest.Product(t, library))
	needs, err := file.DynamicVersionNeeds()
	if err != nil || len(needs) == 0 {
		t.Fatalf("no version needs: %v", err)
	}
	for _, need := range needs {
		for _, version := range need.Needs {
			var minor int
			if _, err := fmt.Sscanf(version.Dep, "GLIBC_2.%d", &minor); err != nil || minor > 28 {
				t.Errorf("needs %s of %s: see compat.h", version.Dep, need.Name)
			}
		}
	}
	libraries, _ := file.ImportedLibraries()
	if !slices.Contains(libraries, "libdl.so.2") || !slices.Contains(libraries, "libpthread.so.0") {
		t.Errorf("old glibc keeps functions in libdl and libpthread, but it names only %v", libraries)
	}
}

// wrappers lists the functions of libcuda that the interposer exports.
func wrappers(t *testing.T) []string {
	t.Helper()
	return slices.DeleteFunc(exports(t, emutest.Product(t, library)), func(name string) bool { return !strings.HasPrefix(name, "cu") })
}

func TestItExportsOnlyWrappers(t *testing.T) {
	allowed := regexp.MustCompile(`^(cu|nvmlDeviceGetMemoryInfo|dlsym$|dlopen$|f?exec[lv]|system$|popen$|posix_spawnp?$|__asan_default_options$)`)
	for _, name := range exports(t, emutest.Product(t, library)) {
		if !allowed.MatchString(name) {
			t.Errorf("exports %s", name)
		}
	}
}

func TestItIsInertWithoutCUDA(t *testing.T) {
	j := newJob(t, meter.Settings{TerminateOnSignal: true})
	c := j.client("LD_LIBRARY_PATH=")
	if file, _ := c.where("=cuInit"); file == library {
		t.Error("a program that probes for the driver finds the interposer")
	}
	threads, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*", c.command.Process.Pid))
	if r := j.read(); r.Attached || len(threads) != 1 || c.said() != "" {
		t.Errorf("attached %v, %d threads, said %q", r.Attached, len(threads), c.said())
	}
}

func TestWithoutAUsablePageItForwardsAndSaysSoOnce(t *testing.T) {
	dir := t.TempDir()
	for name, size := range map[string]int{"short": 10, "blank": 1 << 16} {
		if err := os.WriteFile(filepath.Join(dir, name), make([]byte, size), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	j := newJob(t, meter.Settings{MemoryLimit: mib})
	for path, warnings := range map[string]int{"": 0, dir + "/absent": 1, dir + "/short": 1, dir + "/blank": 1} {
		c := j.process("COTENANT_METER=" + path)
		c.setKernel(1000)
		c.ok(alloc(gib), launch("0"), "cuCtxSynchronize", "cuMemFree_v2 $0")
		said := c.said()
		if strings.Count(said, "\n") != warnings || strings.Count(said, "cotenant: GPU limits are not in force") != warnings {
			t.Errorf("with the page %q it said %q", path, said)
		}
	}
}

func TestTheUsersOwnPreloadKeepsWorking(t *testing.T) {
	j := newJob(t, meter.Settings{})
	chain, interposer := build(t, "chain", "-shared", "-fPIC"), emutest.Product(t, library)
	c := j.client("LD_PRELOAD=" + chain + ":" + interposer)
	c.ok("=cuInit 0")
	if c.said() != "chained\n" || !j.read().Attached {
		t.Errorf("it said %q, and attached is %v", c.said(), j.read().Attached)
	}
	j.client("LD_PRELOAD=" + interposer + ":" + chain).ok("=next_is_self")
}
