package mps

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"cotenant/agent/share"
	"cotenant/sandbox/emu"
	"cotenant/sandbox/emu/emutest"
)

// eachDaemon runs a test against the stand-in and against NVIDIA's own control daemon.
func eachDaemon(t *testing.T, test func(*testing.T, *Daemon)) {
	for _, name := range []string{"stand-in", "NVIDIA's"} {
		t.Run(name, func(t *testing.T) {
			machine, dir := emutest.New(t, emu.Spec{GPUs: 1, Driver: "535"}), emutest.TempDir(t)
			daemon := &Daemon{
				Control: filepath.Join(machine.BinDir(), "nvidia-cuda-mps-control"),
				Dir:     filepath.Join(dir, "mps"), GPU: machine.GPUs()[0].UUID, UID: os.Geteuid(), GID: os.Getegid(),
			}
			if daemon.UID == 0 {
				daemon.UID, daemon.GID = 65534, 65534
			}
			if name == "NVIDIA's" { // copied, since the cache may be closed to that user
				program, err := os.ReadFile(filepath.Join(emutest.NVIDIA(t, "driver"), "usr/bin/nvidia-cuda-mps-control"))
				daemon.Control = filepath.Join(dir, "nvidia-cuda-mps-control")
				if err = errors.Join(err, os.WriteFile(daemon.Control, program, 0o755)); err != nil {
					t.Fatal(err)
				}
			}
			defer daemon.kill()
			test(t, daemon)
		})
	}
}

func TestADaemonsLife(t *testing.T) {
	eachDaemon(t, func(t *testing.T, daemon *Daemon) {
		ctx := t.Context()
		if err := daemon.Start(ctx); err != nil || !daemon.Alive() {
			t.Fatal("it did not start:", err)
		}
		if info, err := os.Stat(daemon.pipeDir()); err != nil || info.Mode().Perm() != 0o700 {
			t.Errorf("other users can reach the pipes: %v, %v", info, err)
		}
		for _, limits := range []Limits{{25, 20224 * share.MiB}, {100.0 / 3, 1536 * share.MiB}, {0.1, 700 * share.MiB}, {100, 2 * share.GiB}} {
			if err := daemon.SetLimits(ctx, limits); err != nil {
				t.Errorf("%+v: %v", limits, err)
			}
		}
		// The daemon keeps its old value, and exits 0.
		if err := daemon.SetLimits(ctx, Limits{150, share.GiB}); err == nil || !strings.Contains(err.Error(), "did not take") {
			t.Errorf("a refused limit went unnoticed: %v", err)
		}
		if err := errors.Join(daemon.Terminate(ctx, []int{1}), daemon.ReplaceFaulted(ctx, true)); err != nil {
			t.Error("with no server:", err)
		}

		adopter := *daemon
		adopter.process = identity{}
		if err := adopter.Start(ctx); err != nil || adopter.process != daemon.process {
			t.Errorf("a running daemon was not adopted: %v", err)
		}
		if err := syscall.Kill(daemon.process.pid, syscall.SIGKILL); err != nil {
			t.Fatal(err)
		}
		for daemon.Alive() {
			time.Sleep(time.Millisecond)
		}
		if err := daemon.Start(ctx); err != nil || daemon.process == adopter.process {
			t.Errorf("a dead daemon's sockets kept a new one from starting: %v", err)
		}
		if err := daemon.Stop(ctx); err != nil || daemon.Alive() {
			t.Error("it did not stop:", err)
		}
	})
}

func TestNoMultiUserServerOnDriver535(t *testing.T) {
	eachDaemon(t, func(t *testing.T, daemon *Daemon) {
		daemon.MultiUser = true
		if err := daemon.Start(t.Context()); err == nil {
			t.Error("it started")
		}
	})
}

func TestReadBackOfMemory(t *testing.T) {
	for reply, want := range map[string]bool{"1G": true, "1536M": true, "2G": false, "1024M": false, "0": false, "": false, "Unknown command": false} {
		if readsAs(reply, 1536*share.MiB) != want {
			t.Errorf("%q should give %t", reply, want)
		}
	}
}

func TestTheLogIsReadOnceAndNeverThroughALink(t *testing.T) {
	daemon := &Daemon{Dir: t.TempDir()}
	log := []byte("[2026-01-01 Server 7] Client process 41 encountered a fatal GPU error.\n")
	elsewhere := filepath.Join(daemon.Dir, "elsewhere")
	if err := errors.Join(os.Mkdir(daemon.logDir(), 0o700), os.WriteFile(elsewhere, log, 0o600), os.Symlink(elsewhere, daemon.serverLog())); err != nil {
		t.Fatal(err)
	}
	if _, found := daemon.NewFault(); found {
		t.Error("a link was followed")
	}
	if err := os.Rename(elsewhere, daemon.serverLog()); err != nil {
		t.Fatal(err)
	}
	fault, found := daemon.NewFault()
	if _, again := daemon.NewFault(); !found || again || !slices.Equal(fault.Clients, []int{41}) {
		t.Errorf("%+v, found %t, then %t", fault, found, again)
	}
}

func TestEveryDriversLogNamesTheCulprit(t *testing.T) {
	for _, driver := range []string{"535", "550", "580", "595"} {
		machine := emutest.New(t, emu.Spec{Driver: driver})
		daemon := &Daemon{
			Control: filepath.Join(machine.BinDir(), "nvidia-cuda-mps-control"),
			Dir:     filepath.Join(emutest.TempDir(t), "mps"), GPU: machine.GPUs()[0].UUID, UID: os.Geteuid(), GID: os.Getegid(),
		}
		t.Cleanup(daemon.kill)
		if err := daemon.Start(t.Context()); err != nil {
			t.Fatal(err)
		}
		culprit := emutest.Command(t, machine, emutest.Product(t, "gpuload"), "fault")
		culprit.Env = append(culprit.Env, daemon.marker())
		_ = culprit.Run()
		// The stand-in has written its log by the time that it answers.
		if err := daemon.ReplaceFaulted(t.Context(), true); err != nil {
			t.Fatal(err)
		}
		if fault, _ := daemon.NewFault(); !slices.Equal(fault.Clients, []int{culprit.Process.Pid}) {
			t.Errorf("driver %s: got %+v, want process %d", driver, fault, culprit.Process.Pid)
		}
	}
}

func FuzzReplies(f *testing.F) {
	f.Add("1G")
	f.Add("Client process 99999999999999999999 encountered a fatal GPU error")
	f.Fuzz(func(t *testing.T, reply string) {
		if fault, found := parseFault(reply); !found && len(fault.Clients) > 0 || readsAs(reply, 0) {
			t.Errorf("%+v", fault)
		}
	})
}
