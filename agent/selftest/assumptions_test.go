package selftest_test

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"cotenant/agent/selftest"
	"cotenant/sandbox/emu"
	"cotenant/sandbox/emu/emutest"
)

func TestACopyThatBlocksIsToldFromOneThatDoesNot(t *testing.T) {
	t.Parallel()
	for _, lock := range []emu.Toggle{emu.On, emu.Off} {
		o := run(t, emutest.New(t, emu.Spec{Settings: emu.Settings{CopyLock: lock}}), "--only", "cuda.blocking")
		figures := o.Checks[len(o.Checks)-1].Figures
		if len(figures) != 6 {
			t.Fatal(o.text)
		}
		// A loaded machine can make any one call late or slow, so the three calls of a kind vote.
		blocked := map[bool]int{}
		for _, figure := range figures {
			if *figure.Value > 50 {
				blocked[strings.Contains(figure.Name, "copy")]++
			}
		}
		if (blocked[true] >= 2) != (lock == emu.On) || blocked[false] >= 2 {
			t.Errorf("with the lock on: %t: %v", lock == emu.On, figures)
		}
	}
}

func TestWrongProcessListsFail(t *testing.T) {
	t.Parallel()
	o := run(t, emutest.New(t, emu.Spec{Driver: "535.54"}), "--only", "nvml.two-processes")
	if o.exit == 0 {
		t.Errorf("an early 535 driver passed:\n%s", o.text)
	}
	if os.Geteuid() == 0 && exec.Command("unshare", "--pid", "--fork", "true").Run() == nil {
		inner := emutest.New(t, emu.Spec{Settings: emu.Settings{HostPIDs: emu.Off}})
		run(t, inner, "--only", "nvml.pid-namespace").want(t, "nvml.pid-namespace", selftest.Failed, "NVML lists [1]")
	}
}

func TestInstanceActivity(t *testing.T) {
	t.Parallel()
	for model, status := range map[string]selftest.Status{"h100-80gb": selftest.Passed, "a30": selftest.Skipped} {
		machine := migMachine(t, model)
		run(t, machine, "--create-mig", "--only", "mig.activity").want(t, "mig.activity", status, "")
		if instances, err := machine.Instances(); err != nil || len(instances) > 0 {
			t.Errorf("instances left: %v, %v", instances, err)
		}
	}
}

// The emulator has no checkpoint interface. The stand-in frees no memory, which the check must notice.
func TestParkingOverAStandIn(t *testing.T) {
	t.Parallel()
	machine, products := emutest.New(t, emu.Spec{}), t.TempDir()
	run(t, machine, "--faults", "--only", "faults.park").want(t, "faults.park", selftest.Skipped, "driver 570")

	standIn := filepath.Join(products, "checkpoint.so")
	check(t, exec.Command("cc", "-shared", "-fPIC", "-o", standIn, "testdata/checkpoint.c").Run())
	write(t, filepath.Join(products, "cotenant-probe"),
		"#!/bin/sh\n[ \"$1\" != park ] || export LD_PRELOAD="+standIn+"\nexec "+emutest.Product(t, "cotenant-probe")+` "$@"`)
	for _, name := range []string{"gpuload", "libcotenant_interposer.so"} {
		check(t, os.Symlink(emutest.Product(t, name), filepath.Join(products, name)))
	}
	o := run(t, machine, "--quick", "--faults", "--products", products, "--only", "faults.park,faults.park-no-room,faults.park-exit")
	for _, words := range []string{"bare: NVML still shows", "wait while it is parked: true", "bare: its data is whole", "interposed: its data is whole"} {
		o.want(t, "faults.park", selftest.Failed, words)
	}
	o.want(t, "faults.park-no-room", selftest.Observed, "survived: true")
	o.want(t, "faults.park-exit", selftest.Observed, "by itself: false")
}
