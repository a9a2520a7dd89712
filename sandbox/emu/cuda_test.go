package emu_test

import (
	"debug/elf"
	"encoding/json"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/NVIDIA/go-nvml/pkg/nvml"

	"cotenant/sandbox/emu"
	"cotenant/sandbox/emu/emutest"
)

func compileContract(t testing.TB) string {
	headers := must(filepath.Glob(filepath.Join(emutest.NVIDIA(t, "toolkit"), "targets/*/include")))
	return compile(t, "contract", "-isystem", headers[0], "-L", emutest.Product(t, "emu"), "-lcuda", "-pthread", "-ldl")
}

func TestDriverAPIAsNVIDIAsHeaderDeclaresIt(t *testing.T) {
	contract := compileContract(t)
	for _, name := range strings.Fields("events streams queue graphs capture copies memory pools vmm spans stacks overlap stagger forks lookups") {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, emu.Spec{}).with("CONTEXT_MIB=" + strconv.Itoa(contextBytes/mib))
			if name == "lookups" {
				r = r.with("LD_PRELOAD=" + compile(t, "interposer", "-shared", "-fPIC"))
			}
			if output, err := r.command(contract, name).CombinedOutput(); err != nil {
				t.Fatalf("%v: %s", err, output)
			}
		})
	}
}

func BenchmarkEmptyLaunch(b *testing.B) {
	command := emutest.Command(b, emutest.New(b, emu.Spec{}), compileContract(b), "cost")
	b.ReportMetric(must(strconv.ParseFloat(strings.TrimSpace(string(must(command.Output()))), 64)), "ns/op")
}

func exports(t *testing.T, library string) map[string]bool {
	file := must(elf.Open(library))
	defer func() { check(t, file.Close()) }()
	names := map[string]bool{}
	for _, symbol := range must(file.DynamicSymbols()) {
		if symbol.Section != elf.SHN_UNDEF && elf.ST_TYPE(symbol.Info) == elf.STT_FUNC {
			names[symbol.Name] = true
		}
	}
	return names
}

func TestExportsOnlyNamesThatNVIDIAHas(t *testing.T) {
	nvidia := exports(t, filepath.Join(emutest.NVIDIA(t, "toolkit"), "lib/stubs/libcuda.so"))
	for name := range exports(t, emutest.Product(t, "emu/libcuda.so.1")) {
		if !nvidia[name] {
			t.Errorf("NVIDIA's library has no %s", name)
		}
	}
}

func TestNVIDIAsPythonClients(t *testing.T) {
	python := filepath.Join(emutest.NVIDIA(t, "python"), "bin/python")
	r := newRig(t, emu.Spec{Model: "h100-80gb"})
	output, err := r.command(python, "-W", "ignore", "testdata/clients.py").CombinedOutput()
	type seen struct {
		Name, UUID, BusID, Refusal string
		UsedMiB, ProcessMiB        int
	}
	var got seen
	if err != nil || json.Unmarshal(output, &got) != nil {
		t.Fatalf("%v: %s", err, output)
	}
	equal(t, got, seen{"NVIDIA H100 80GB HBM3", r.GPUs()[0].UUID, "00000000:07:00.0", "CUDA_ERROR_OUT_OF_MEMORY", 1024 + 748, 1024 + 748})
	equal(t, must(r.Usage())[0].Work, 3*time.Millisecond)
}

func TestContextsTakeTurnsAndPayForEachSwitch(t *testing.T) {
	for _, us := range []time.Duration{25, 220} {
		r := newRig(t, emu.Spec{Settings: emu.Settings{SwitchCost: us * time.Microsecond}})
		a := r.hog()
		r.holder("1G")
		r.wantShares(map[*load]float64{a: 1})
		b, c := r.hog(), r.hog()
		third := 2000 / (2000 + float64(us)) / 3
		r.wantShares(map[*load]float64{a: third, b: third, c: third})
	}
}

func TestAShortKernelPreemptsALongOne(t *testing.T) {
	r := newRig(t, emu.Spec{})
	r.hog()
	equal(t, r.outcome("busy=0"), "success")
}

func TestAZombieGivesBackItsMemoryAndWork(t *testing.T) {
	r := newRig(t, emu.Spec{})
	free := r.first("info").FreeBytes
	holder, victim, survivor := r.holder("10G"), r.hog(), r.hog()
	equal(t, free-r.first("info").FreeBytes, 10240*mib+3*contextBytes)
	check(t, holder.Process.Kill())
	check(t, victim.Process.Kill())
	eventually(t, "the memory is back", func() bool { return free-r.first("info").FreeBytes == contextBytes })
	r.wantShares(map[*load]float64{survivor: 1, victim: 0})
}

func TestAFrozenProcessHoldsUpNobody(t *testing.T) {
	r := newRig(t, emu.Spec{})
	launcher := r.start(r.gpuload("--kernel=100ns", "info", "busy=1h"))
	launcher.next()
	for range 10 {
		check(t, r.Freeze(launcher.Process.Pid))
		equal(t, r.outcome("busy=0"), "success")
		check(t, launcher.Process.Signal(syscall.SIGCONT))
	}
}

// These launchers hold the machine's lock much of the time, so some die with it.
func TestTheMachineSurvivesKilledLaunchers(t *testing.T) {
	r := newRig(t, emu.Spec{})
	survivor := r.hog()
	for range 30 {
		launcher := r.start(r.gpuload("--kernel=1ns", "alloc=1G", "busy=1h"))
		launcher.next()
		launcher.kill()
	}
	r.wantShares(map[*load]float64{survivor: 1})
	_, gpu := r.nvml(0)
	equal(t, ok(gpu.GetMemoryInfo_v2()).Used, contextBytes)
}

func TestAFaultOutsideMPSStaysInItsProcess(t *testing.T) {
	r := newRig(t, emu.Spec{})
	neighbour := r.hog()
	equal(t, r.outcome("fault"), "CUDA_ERROR_ILLEGAL_ADDRESS")
	r.wantShares(map[*load]float64{neighbour: 1})
}

func TestTheWholeGPUFillsUnderAnAddressSpaceLimit(t *testing.T) {
	r := newRig(t, emu.Spec{})
	l := r.start(r.command("sh", "-c", `ulimit -v 100000 && exec "$0" --json fill=1G`, emutest.Product(t, "gpuload")))
	equal(t, l.next().Bytes, 78*1024*mib)
}

func TestVisibleDevices(t *testing.T) {
	r := newRig(t, emu.Spec{GPUs: 3})
	gpus := r.GPUs()
	denied := r.with("LD_PRELOAD="+compile(t, "deny", "-shared", "-fPIC"), "DENIED="+gpus[2].DeviceFile)
	for _, c := range []struct {
		rig          rig
		visible      string
		count, first int
	}{
		{r, "0,1,2", 3, 2},
		{r, "2", 1, 0},
		{r, gpus[1].UUID + ",0", 2, 1},
		{r, gpus[0].UUID[:12], 1, 0},
		{r, "1,7,0", 1, 1},
		{denied, "0,1,2", 2, 1},
	} {
		got := c.rig.with("CUDA_VISIBLE_DEVICES=" + c.visible).first("info")
		if got.Devices != c.count || got.UUID != gpus[c.first].UUID {
			t.Errorf("%s: got %+v, want %d devices, minor %d first", c.visible, got, c.count, c.first)
		}
	}
	equal(t, r.with("CUDA_VISIBLE_DEVICES=").outcome("info"), "CUDA_ERROR_NO_DEVICE")
	equal(t, denied.with("CUDA_VISIBLE_DEVICES="+gpus[2].UUID).outcome("info"), "CUDA_ERROR_NO_DEVICE")
}

func TestExclusiveModeAdmitsOneContext(t *testing.T) {
	r := newRig(t, emu.Spec{})
	_, gpu := r.nvml(0)
	equal(t, gpu.SetComputeMode(nvml.COMPUTEMODE_EXCLUSIVE_PROCESS), nvml.SUCCESS)
	r.holder("1M")
	equal(t, r.outcome("info"), "CUDA_ERROR_DEVICE_UNAVAILABLE")
}
