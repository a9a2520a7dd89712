package test

import (
	"strings"
	"testing"
	"time"

	"cotenant/agent/meter"
	"cotenant/sandbox/emu"
	"cotenant/sandbox/emu/emutest"
)

const invalidDevice = 101

func TestAGuestReachesOnlyItsOwnGPU(t *testing.T) {
	machine := emutest.New(t, emu.Spec{GPUs: 2})
	uuids := []string{machine.GPUs()[0].UUID, machine.GPUs()[1].UUID}
	for i, own := range uuids {
		settings := meter.Settings{Guest: true, MemoryLimit: gib, GPUUUID: own, Cards: [meter.Cards]string{own}}
		j := newJobOf(t, machine, settings)
		for _, chosen := range []string{"0", "1", "0,1", "1,0", uuids[1-i]} {
			c := j.process("CUDA_VISIBLE_DEVICES=" + chosen)
			c.want(invalidDevice, "cuDevicePrimaryCtxRetain &2 1")
			c.kill()
		}
		hidden := j.client("CUDA_VISIBLE_DEVICES=")
		hidden.want(100, "cuInit 0") // CUDA_ERROR_NO_DEVICE

		settings.GPUUUID = uuids[1-i] // so that the driver starts with the wrong one
		stray := newJobOf(t, machine, settings).client()
		stray.ok("cuInit 0")
		stray.want(invalidDevice, "cuDevicePrimaryCtxRetain &2 0")
		stray.want(invalidDevice, "cuCtxCreate_v2 &2 0 0")
	}
}

func newOwner(t *testing.T) *job {
	t.Helper()
	machine := emutest.New(t, emu.Spec{})
	return newJobOf(t, machine, meter.Settings{Cards: [meter.Cards]string{machine.GPUs()[0].UUID}})
}

func TestAnOwnerSaysWhenItStartsAProgramWithoutTheInterposer(t *testing.T) {
	for _, way := range strings.Fields("execv execve execvp execvpe execl execle execlp fexecve posix_spawn posix_spawnp system popen") {
		j := newOwner(t)
		command := j.command(build(t, "starter"), "SLURM_JOB_ID=", "CUDA_VISIBLE_DEVICES=")
		command.Args = append(command.Args, way, "", "/bin/true")
		if output(t, command); !j.page.HasLeft() {
			t.Errorf("%s gave no sign", way)
		}
	}
	j := newOwner(t)
	for list, program := range map[string]string{"": "/bin/uname", emutest.Product(t, library): "/bin/true"} {
		command := j.command(build(t, "starter"))
		command.Args = append(command.Args, "execv", list, program)
		if output(t, command); j.page.HasLeft() {
			t.Errorf("%s would cost a guest its place", program)
		}
	}
}

func TestAnOwnerDoesNotCountAGuestsFreedMemoryTwice(t *testing.T) {
	j := newOwner(t)
	c := j.process()
	c.ok(alloc(40*gib), "cuMemGetInfo_v2 &0 &1")
	alone := c.cells[0]

	tell := func(company meter.Company) {
		if _, err := j.page.Meet(0, company); err != nil {
			t.Error(err)
		}
	}
	bell, err := meter.NewBell(0, func() { tell(meter.Company{Lasts: time.Minute}) })
	if err != nil {
		t.Fatal(err)
	}
	defer bell.Close()
	if _, err := bell.Watch(j.page); err != nil {
		t.Fatal(err)
	}
	tell(meter.Company{Lasts: time.Minute, GuestBytes: 10 * gib}) // The agent's last word, from before the guest freed it.
	if c.ok("cuMemGetInfo_v2 &0 &1"); c.cells[0] != alone {
		t.Errorf("%d MiB are said to be free, of %d", c.cells[0]/mib, alone/mib)
	}
}
