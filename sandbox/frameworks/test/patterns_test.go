package test

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"cotenant/agent/meter"
	"cotenant/sandbox/emu"
	"cotenant/sandbox/emu/emutest"
)

const limit = 2 << 30 // CAP in patterns.c

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func output(t *testing.T, command *exec.Cmd) string {
	t.Helper()
	text, err := command.CombinedOutput()
	if err != nil {
		t.Fatalf("%v: %v\n%s", command.Args, err, text)
	}
	return string(text)
}

func compile(t *testing.T, product string, arguments ...string) {
	t.Helper()
	output(t, exec.Command("cc", append([]string{"-std=gnu11", "-D_GNU_SOURCE", "-Wall", "-Wextra", "-Werror", "-o", product}, arguments...)...))
}

func TestPatternsUnderTheInterposer(t *testing.T) {
	program := filepath.Join(t.TempDir(), "patterns")
	compile(t, program, "testdata/patterns.c", "-ldl")
	for pattern, want := range map[string]struct {
		launches, refusals uint64
		work               time.Duration
	}{
		"caching":    {refusals: 1},
		"expandable": {refusals: 1},
		"pooled":     {refusals: 2},
		"graph":      {launches: 20, work: 30 * time.Millisecond},
		"forked":     {launches: 1, work: time.Millisecond},
		"shared":     {},
		"xla":        {launches: 3, refusals: 1, work: 3 * time.Millisecond},
		"libraries":  {launches: 2, work: 2 * time.Millisecond},
		"contents":   {launches: 1, work: time.Millisecond},
	} {
		t.Run(pattern, func(t *testing.T) {
			machine := emutest.New(t, emu.Spec{})
			page, err := meter.Create(filepath.Join(t.TempDir(), "page"), os.Getuid(), meter.Settings{MemoryLimit: limit})
			must(t, err)
			defer page.Close()
			command := emutest.Command(t, machine, program, pattern)
			command.Env = append(command.Env, "COTENANT_METER="+page.Path(), "COTENANT_EMU_TIME_BY_GRID=1",
				"LD_PRELOAD="+emutest.Product(t, "libcotenant_interposer.so")+":"+emutest.Product(t, "emu/libstandins.so"))
			output(t, command)

			reading, err := page.Read()
			must(t, err)
			if reading.Launches != want.launches || reading.Refusals != want.refusals {
				t.Errorf("the meter saw %d launches and %d refusals, want %+v", reading.Launches, reading.Refusals, want)
			}
			usage, err := machine.Usage()
			must(t, err)
			if work := usage[0].Work.Truncate(time.Millisecond / 10); work != want.work {
				t.Errorf("the GPU worked for %v, want %v", work, want.work)
			}
		})
	}
}

// The environment is made up: its libraries have one call that has a stand-in and one that has none, and its
// Python is a program that is linked to the first of them by RPATH, as PyTorch is.
func TestWrappedProgramGetsStandInsAndKeepsItsPreload(t *testing.T) {
	environment := t.TempDir()
	lib, python, wrapped := environment+"/lib", environment+"/bin/python", environment+"/wrapped"
	must(t, os.Mkdir(lib, 0o755))
	must(t, os.Mkdir(filepath.Dir(python), 0o755))
	for _, name := range []string{"cudart", "cublas", "cublasLt", "cudnn", "cufft", "nccl"} {
		compile(t, lib+"/lib"+name+".so.11.8.89", "-shared", "-fPIC", "-Wl,--default-symver,-soname,lib"+name+".so.11", "testdata/library.c")
	}
	must(t, os.Symlink("libcudart.so.11.8.89", lib+"/libcudart.so.11"))
	compile(t, python, "testdata/python.c", lib+"/libcudart.so.11", "-Wl,--disable-new-dtags,-rpath,"+lib)
	output(t, exec.Command("../wrap", environment, emutest.Product(t, "emu/libstandins.so"), wrapped))

	command := exec.Command(wrapped, "two words")
	command.Env = append(os.Environ(), "LD_PRELOAD=libm.so.6")
	got := output(t, command)
	for _, want := range []string{"argument two words", "version 11080", "status 801", "preload libm.so.6:/", "has no stand-in for cudaUnheardOf"} {
		if !strings.Contains(got, want) {
			t.Errorf("%q is missing from:\n%s", want, got)
		}
	}
}
