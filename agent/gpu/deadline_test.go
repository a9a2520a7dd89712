package gpu

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"cotenant/agent/mig"
	"cotenant/sandbox/emu"
	"cotenant/sandbox/emu/emutest"
)

// brief is long enough for any call to the emulator that does not hang, on a machine that is not busy.
// On a busy one, a call may miss it, which these tests allow.
const brief = 50 * time.Millisecond

var briefDeadlines = deadlines{session: brief, read: brief, inspect: brief, change: brief}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func openByMinor(t *testing.T, machine *emu.Machine) []*Device {
	driver, err := Open(machine.NVMLPath())
	must(t, err)
	t.Cleanup(func() { must(t, driver.Close()) })
	return slices.SortedFunc(slices.Values(driver.Devices()), func(a, b *Device) int { return a.Minor - b.Minor })
}

// drain waits for every call that is still in the driver.
func (l lanes) drain() {
	for _, lane := range []*lane{l.read, l.query, l.mode, l.limit, l.samplers, l.inspect, l.change} {
		lane.slot <- struct{}{}
		<-lane.slot
	}
}

// useAll makes every call that the agent makes to a GPU, and tells whether any hung.
func useAll(d *Device) (hung bool) {
	d.RefreshMIGMode()
	d.Exclusive()
	d.ProcessMemory()
	d.ProcessLists()
	problems := []error{d.LimitCgroup("/no/such/cgroup", 1<<30)}
	hung = d.Read().Hung
	if d.MIG {
		problems = append(problems, useMIG(d))
	}
	return hung || errors.Is(errors.Join(problems...), ErrHung)
}

func useMIG(d *Device) error {
	profiles, err := d.MIGProfiles()
	if err != nil {
		return err
	}
	id, err := d.CreateGPUInstance(profiles[0].ID, profiles[0].Starts[0])
	if err != nil {
		return err
	}
	_, uuid, created := d.CreateComputeInstance(id)
	_, listed := d.Partitions()
	_, searched := d.InstanceProcesses(uuid)
	measured := d.MeasureInstance(uuid, id)
	if sampler, ok := d.measured.Load(uuid); ok {
		sampler.(*InstanceSampler).previousAt = time.Time{} // The next reading then asks for its metrics.
	}
	var read error
	if d.Read().Hung {
		read = ErrHung
	}
	d.ForgetInstance(uuid)
	return errors.Join(created, listed, searched, measured, read, d.DestroyPartition(id))
}

func removeInstances(t *testing.T, d *Device) {
	if !d.MIG {
		return
	}
	partitions, err := d.Partitions()
	must(t, err)
	for _, partition := range partitions {
		must(t, d.DestroyPartition(partition.GPUInstance))
	}
}

// A call with no deadline would keep this test from ending.
func TestEveryFunctionMayHang(t *testing.T) {
	machine := emutest.New(t, emu.Spec{Model: "h100-80gb", Driver: "615", GPUs: 4, MIGGPUs: 2})
	devices := openByMinor(t, machine)
	noticed := 0
	for _, function := range emutest.NVMLFunctions(t, machine) {
		for _, pair := range [][2]*Device{{devices[0], devices[1]}, {devices[2], devices[3]}} {
			stuck, spared := pair[0], pair[1]
			stuck.lanes = newLanes(briefDeadlines)
			must(t, machine.HangOn(stuck.Minor, function))
			if useAll(stuck) {
				noticed++
			}
			if useAll(spared) {
				t.Errorf("%s hangs on one GPU, and holds up another", function)
			}
			// Some functions name no GPU, and hang only when all do.
			must(t, machine.Hang(function))
			useAll(stuck)
			must(t, machine.Hang(""))
			stuck.lanes.drain()
			stuck.lanes = newLanes(usualDeadlines)
			removeInstances(t, stuck)
		}
	}
	if noticed < 20 {
		t.Errorf("only %d hangs were met", noticed)
	}
}

// The calls that this leaves in the driver cannot be waited for, so it runs in a process of its own.
func TestOpeningEndsWhicheverFunctionHangs(t *testing.T) {
	if library := os.Getenv("OPEN_NVML"); library != "" {
		driver, err := open(library, briefDeadlines)
		if err == nil {
			err = errors.Join(append(driver.Unreadable, driver.Close())...)
		}
		fmt.Println(err)
		return
	}
	machine, noticed := emutest.New(t, emu.Spec{GPUs: 2}), 0
	for _, function := range emutest.NVMLFunctions(t, machine) {
		must(t, machine.Hang(function))
		child := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^"+t.Name()+"$")
		child.Env = append(os.Environ(), "OPEN_NVML="+machine.NVMLPath(), "GORACE=atexit_sleep_ms=0")
		output, err := child.CombinedOutput()
		if err != nil {
			t.Errorf("%s: %v: %s", function, err, output)
		}
		if strings.Contains(string(output), ErrHung.Error()) {
			noticed++
		}
	}
	if noticed < 8 {
		t.Errorf("only %d hangs were met", noticed)
	}
}

func TestAnInstanceThatComesTooLateIsRemoved(t *testing.T) {
	machine := emutest.New(t, emu.Spec{MIGGPUs: 1})
	d := openByMinor(t, machine)[0]
	profiles, err := d.MIGProfiles()
	must(t, err)
	d.lanes.change = newLane(brief)
	must(t, machine.Hang("nvmlDeviceCreateGpuInstance"))
	var callers sync.WaitGroup
	for range 3 {
		callers.Go(func() {
			if _, err := d.CreateGPUInstance(profiles[0].ID, 0); !errors.Is(err, ErrHung) || errors.Is(err, mig.ErrNoRoom) {
				t.Error(err)
			}
		})
	}
	callers.Wait()
	must(t, machine.Hang(""))
	d.lanes.drain()
	if instances, err := machine.Instances(); len(instances) > 0 || err != nil {
		t.Error(instances, err)
	}
}

func TestAReadingFollowsTheMIGMode(t *testing.T) {
	machine := emutest.New(t, emu.Spec{})
	d := openByMinor(t, machine)[0]
	for _, on := range []bool{true, false} {
		must(t, machine.SetMIGMode(0, on))
		if reading := d.Read(); d.InMIGMode() != on || (reading.InstanceMemory != nil) != on || (reading.Busy == nil) != on {
			t.Errorf("with MIG mode %v: %+v", on, reading)
		}
	}
}

func TestAGraphicsProcessCountsOnce(t *testing.T) {
	machine := emutest.New(t, emu.Spec{})
	d, up := openByMinor(t, machine)[0], filepath.Join(t.TempDir(), "up")
	load := emutest.Command(t, machine, emutest.Product(t, "gpuload"), "alloc=2G", "touch="+up, "idle=60s")
	must(t, load.Start())
	t.Cleanup(func() { _ = load.Wait() })
	for _, err := os.Stat(up); err != nil; _, err = os.Stat(up) {
		time.Sleep(5 * time.Millisecond)
	}
	want := d.Read().Memory[load.Process.Pid]
	for _, onlyDraws := range []bool{false, true} {
		must(t, machine.MarkGraphics(load.Process.Pid, onlyDraws))
		if got := d.Read().Memory[load.Process.Pid]; got != want || got < 2<<30 {
			t.Errorf("%d bytes, not %d", got, want)
		}
	}
}
