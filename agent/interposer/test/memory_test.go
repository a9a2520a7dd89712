package test

import (
	"fmt"
	"strings"
	"testing"

	"cotenant/agent/meter"
)

func alloc(bytes uint64) string { return fmt.Sprintf("cuMemAlloc_v2 &0 %d", bytes) }

const (
	floats           = "0x100000020"      // one channel of 32-bit floats
	deviceProperties = "set 10 1 1 0 0 0" // pinned, on device 0
)

// Each kind takes 640 MiB, so one fits a limit of 1 GiB and two do not.
func TestEveryKindOfMemoryIsCappedAndGivenBack(t *testing.T) {
	for name, kind := range map[string]struct{ prepare, allocate, free string }{
		"plain":        {"", "cuMemAlloc_v2 &6 0x28000000", "cuMemFree_v2 $6"},
		"linked":       {"", "=cuMemAlloc_v2 &6 0x28000000", "=cuMemFree_v2 $6"},
		"CUDA 11.8":    {"", "cuMemAlloc%11080/0 &6 0x28000000", "cuMemFree%11080/0 $6"},
		"CUDA 13":      {"", "cuMemAlloc@13000/2 &6 0x28000000", "cuMemFree@13000/2 $6"},
		"pitched":      {"", "cuMemAllocPitch_v2 &6 &7 1000 0xa0000 4", "cuMemFree_v2 $6"},
		"managed":      {"", "cuMemAllocManaged &6 0x28000000 1", "cuMemFree_v2 $6"},
		"array":        {"set 10 16384 10240 " + floats, "cuArrayCreate_v2 &6 &10", "cuArrayDestroy $6"},
		"3D array":     {"set 10 1024 1024 160 " + floats, "cuArray3DCreate_v2 &6 &10", "cuArrayDestroy $6"},
		"mipmap":       {"set 10 16384 8192 0 " + floats, "cuMipmappedArrayCreate &6 &10 2", "cuMipmappedArrayDestroy $6"},
		"default pool": {"", "cuMemAllocAsync@12000/2 &6 0x28000000 0", "cuMemFreeAsync@12000/2 $6 0"},
		"own pool":     {deviceProperties + ";cuMemPoolCreate &7 &10", "cuMemAllocFromPoolAsync &6 0x28000000 $7 0", "cuMemFreeAsync $6 0"},
		"virtual":      {deviceProperties, "cuMemCreate &6 0x28000000 &10 0", "cuMemRelease $6"},
	} {
		t.Run(name, func(t *testing.T) {
			j := newJob(t, meter.Settings{MemoryLimit: gib})
			c := j.process()
			if kind.prepare != "" {
				c.ok(strings.Split(kind.prepare, ";")...)
			}
			c.ok(kind.allocate)
			j.wantUsed(640 * mib)
			c.want(outOfMemory, kind.allocate)
			c.ok(kind.free, "cuCtxSynchronize")
			j.wantUsed(0)
			c.ok(kind.allocate)
		})
	}
}

// MPS caps each process, so two workers would get twice the share.
func TestTheCapCoversAllProcessesOfTheJob(t *testing.T) {
	j := newJob(t, meter.Settings{MemoryLimit: 10 * gib, ContextBytes: 512 * mib, Hint: "Ask for\nmore."})
	first, second := j.process(), j.process()
	first.ok(alloc(8 * gib))
	second.want(outOfMemory, alloc(8*gib))
	second.want(outOfMemory, alloc(7*gib))
	const line = "cotenant: out of GPU memory: this job's limit is 10.0 GiB (10240 MiB) and it would need 16.5 GiB. Ask for more.\n"
	if second.said() != line || first.said() != "" {
		t.Errorf("the workers said %q and %q", first.said(), second.said())
	}
	if second.ok("cuMemGetInfo_v2 &0 &1"); second.cells != [2]uint64{1536 * mib, 10 * gib} {
		t.Errorf("free and total are %v", second.cells)
	}
	if second.ok("cuDeviceTotalMem_v2 &0 0"); second.cells[0] != 10*gib {
		t.Errorf("total memory is %d", second.cells[0])
	}
	if r := j.read(); r.Processes != 2 || r.Refusals != 2 || r.LargestRefused != 16*gib+512*mib {
		t.Errorf("reading %+v", r)
	}

	first.kill()
	second.ok(alloc(10 * gib))
	j.wantUsed(10 * gib)
	third := j.client()
	third.ok("cuInit 0")
	third.want(outOfMemory, "cuDevicePrimaryCtxRetain &2 0")
	second.kill()
	third.kill()
	if r := j.read(); r.Processes != 0 || r.MemoryUsed != 0 || r.MemoryPeak != 10*gib || !r.Attached {
		t.Errorf("reading after the end %+v", r)
	}
}

func TestRacingThreadsGetExactlyTheLimit(t *testing.T) {
	j := newJob(t, meter.Settings{MemoryLimit: 10 * gib})
	j.process().want(10, "threads 32 "+alloc(gib))
	j.wantUsed(10 * gib)
}

func TestWithoutACapTheDriverDecides(t *testing.T) {
	j := newJob(t, meter.Settings{})
	c := j.process()
	c.ok(alloc(40 * gib))
	c.want(outOfMemory, alloc(70*gib))
	j.wantUsed(40 * gib)
	if r := j.read(); r.Refusals != 0 || r.MemoryPeak != 40*gib || c.said() != "" {
		t.Errorf("reading %+v, and it said %q", r, c.said())
	}
}

func TestAnAbsurdSizeDoesNotWrapAround(t *testing.T) {
	j := newJob(t, meter.Settings{MemoryLimit: gib})
	c := j.process()
	c.ok(alloc(mib))
	c.want(outOfMemory, alloc(1<<64-1))
	c.want(outOfMemory, "cuMemAllocPitch_v2 &0 &1 0x100000000 0x100000000 4")
	j.wantUsed(mib)
}

func TestReleasedVirtualMemoryCountsWhileItIsMapped(t *testing.T) {
	j := newJob(t, meter.Settings{MemoryLimit: gib})
	c := j.process()
	c.ok(deviceProperties, "cuMemAddressReserve &0 0x4000000 0 0 0")
	base := c.cells[0]
	for _, address := range []uint64{base, base + 32*mib} {
		c.ok("cuMemCreate &6 0x2000000 &10 0", fmt.Sprintf("cuMemMap %d 0x2000000 0 $6 0", address), "cuMemRelease $6")
	}
	j.wantUsed(64 * mib)
	c.ok("cuMemUnmap $0 0x4000000")
	j.wantUsed(0)
}

func TestAPoolsCacheCountsUntilItIsNeeded(t *testing.T) {
	j := newJob(t, meter.Settings{MemoryLimit: gib})
	c := j.process()
	c.ok("cuDeviceGetDefaultMemPool &7 0", "set 8 -1", "cuMemPoolSetAttribute $7 4 &8") // never release
	for range 2 {
		c.ok("cuMemAllocAsync &6 0x28000000 0", "cuMemFreeAsync $6 0", "cuCtxSynchronize")
		j.wantUsed(640 * mib)
	}
	c.ok(alloc(gib))
	j.wantUsed(gib)
}

func TestAFreeThatNoSyncHasFollowedMakesRoom(t *testing.T) {
	for _, larger := range []string{"cuMemAllocAsync &6 0x30000000 0", alloc(768 * mib)} {
		c := newJob(t, meter.Settings{MemoryLimit: gib}).process()
		c.ok("cuMemAllocAsync &6 0x28000000 0", launch("0"), "cuMemFreeAsync $6 0", larger)
	}
}

func TestTheEndOfAContextGivesItsMemoryBack(t *testing.T) {
	j := newJob(t, meter.Settings{MemoryLimit: gib})
	c := j.process()
	c.ok(alloc(mib), "cuCtxCreate_v2 &7 0 0", alloc(2*mib), "cuCtxDestroy_v2 $7")
	j.wantUsed(mib)
	c.ok("cuDevicePrimaryCtxRetain &2 0", "cuDevicePrimaryCtxRelease_v2 0")
	j.wantUsed(mib)
	c.ok("cuDevicePrimaryCtxRelease_v2 0")
	j.wantUsed(0)
}

func TestAForkedChildNeitherFreesNorKeepsItsParentsMemory(t *testing.T) {
	j := newJob(t, meter.Settings{MemoryLimit: gib})
	c := j.process()
	c.ok(alloc(mib), "fork", "exit")
	j.wantUsed(mib)
	c.ok("fork")
	if err := c.command.Process.Kill(); err != nil {
		t.Fatal(err)
	}
	eventually(t, "the parent's memory is free", func() bool { return j.read().MemoryUsed == 0 })
	c.ok("set 0 0") // the child lives on
}
