package emu_test

import (
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"cotenant/sandbox/emu"
	"cotenant/sandbox/emu/emutest"
)

func TestSettingsAreReadOrRefusedWithTheCure(t *testing.T) {
	got := must(emu.ParseSettings([]string{"switch=1ms", "Switch = 220us", "context=1G", "copy_lock=off", "host-pids=true"}))
	equal(t, got, emu.Settings{SwitchCost: 220 * time.Microsecond, ContextBytes: 1024 * mib, CopyLock: emu.Off, HostPIDs: emu.On})
	for assignment, cure := range map[string]string{
		"slice=2ms": "copy-lock", "switch=220": "220us", "switch=0s": "above zero", "switch=1h": "up to 10ms",
		"context=600": "1M to 4G", "context=1e30G": "600M", "context": "600M", "copy-lock=maybe": "on or off",
	} {
		if _, err := emu.ParseSettings([]string{assignment}); err == nil || !strings.Contains(err.Error(), cure) {
			t.Errorf("%s: got %v, want a mention of %q", assignment, err, cure)
		}
	}
}

func TestAContextTakesTheSizeThatIsSet(t *testing.T) {
	r := newRig(t, emu.Spec{Settings: emu.Settings{ContextBytes: 750 * mib}})
	r.holder("1G")
	_, gpu := r.nvml(0)
	equal(t, ok(gpu.GetMemoryInfo_v2()).Used, (1024+750)*mib)
	equal(t, r.ContextBytes(), 750*mib)
}

func TestAModuleTakesTheSizeThatIsSet(t *testing.T) {
	r := newRig(t, emu.Spec{Settings: must(emu.ParseSettings([]string{"module=300M"}))})
	equal(t, string(must(r.command(compileContract(t), "modules").Output())), "300")
}

func TestAPageableCopyHoldsUpOtherThreads(t *testing.T) {
	contract := compileContract(t)
	for name, c := range map[string]struct {
		lock      emu.Toggle
		env, want string
	}{
		"blocking":         {emu.On, "", "stream event launch "},
		"asynchronous":     {emu.On, "ASYNC=1", "stream event launch "},
		"without the lock": {emu.Off, "", ""},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := newRig(t, emu.Spec{Settings: emu.Settings{CopyLock: c.lock}}).with(strings.Fields(c.env)...)
			var got string
			for range 5 { // A stall of the host makes any call look held up.
				if got = string(must(r.command(contract, "blocking").Output())); got == c.want {
					break
				}
			}
			equal(t, got, c.want)
		})
	}
}

func TestAProcessInItsOwnNamespaceHasTheHostsID(t *testing.T) {
	for name, toggle := range map[string]emu.Toggle{"by default": 0, "unless that is off": emu.Off} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, emu.Spec{Settings: emu.Settings{HostPIDs: toggle}})
			contained := &syscall.SysProcAttr{
				Cloneflags:  syscall.CLONE_NEWUSER | syscall.CLONE_NEWPID,
				UidMappings: []syscall.SysProcIDMap{{HostID: os.Geteuid(), Size: 1}},
			}
			probe, command := r.command("true"), r.gpuload("alloc=1G", "idle=1h")
			probe.SysProcAttr, command.SysProcAttr = contained, contained
			if err := probe.Run(); err != nil {
				t.Skipf("cannot make a PID namespace: %v", err)
			}
			job := r.start(command)
			job.next()
			want := job.Process.Pid
			if toggle == emu.Off {
				want = 1
			}
			_, gpu := r.nvml(0)
			equal(t, pids(ok(gpu.GetComputeRunningProcesses())), []int{want})
			equal(t, must(r.Usage())[0].PID, want)
		})
	}
}

func TestAMachineHoldsACrowdOfProcesses(t *testing.T) {
	r := newRig(t, emu.Spec{Settings: emu.Settings{ContextBytes: 2 * mib}})
	command := r.command(compile(t, "crowd", "-L", emutest.Product(t, "emu"), "-lcuda"), "1500")
	input := must(command.StdinPipe())
	equal(t, r.start(command).next().Processes, 1500)
	r.wantShares(map[*load]float64{r.hog(): 1})
	_, gpu := r.nvml(0)
	equal(t, len(ok(gpu.GetComputeRunningProcesses())), 1501)
	check(t, input.Close())
	eventually(t, "their memory is back", func() bool { return ok(gpu.GetMemoryInfo_v2()).Used == 2*mib })
}
