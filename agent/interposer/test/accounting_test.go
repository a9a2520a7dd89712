package test

import (
	"fmt"
	"os"
	"strconv"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"cotenant/agent/meter"
	"cotenant/sandbox/emu"
	"cotenant/sandbox/emu/emutest"
)

// onCard is what the driver itself holds for each process.
func (j *job) onCard() map[int]uint64 {
	text, err := emutest.Command(j.t, j.machine, build(j.t, "holders", "-L"+j.machine.LibDir(), "-l:libnvidia-ml.so.1")).Output()
	if err != nil {
		j.t.Error(err)
	}
	held := map[int]uint64{}
	for line := range strings.Lines(string(text)) {
		var pid int
		var bytes uint64
		if _, err := fmt.Sscan(line, &pid, &bytes); err != nil {
			j.t.Error(err)
		}
		held[pid] = bytes
	}
	return held
}

// answerRequests measures the job whenever it asks, as the agent does.
func (j *job) answerRequests() {
	j.t.Helper()
	j.onCard()                                                             // builds its program
	bell, err := meter.NewBell(0, func() { _ = j.page.Measure(j.onCard) }) // the page closes with the test
	if err == nil {
		j.t.Cleanup(bell.Close)
		_, err = bell.WatchRequests(j.page)
	}
	if err != nil {
		j.t.Fatal(err)
	}
}

// repeat runs a line until it is refused memory, and returns how often it succeeded.
func (c *client) repeat(line string) int {
	c.t.Helper()
	c.send("repeat " + line)
	var result, count int
	if _, err := fmt.Sscan(c.answer(), &result, &count); err != nil || result != outOfMemory {
		c.t.Fatalf("%s ended with %d after %d: %v", line, result, count, err)
	}
	return count
}

func TestTheCardHoldsNoMoreThanTheLimitAtAnySizeOfBuffer(t *testing.T) {
	const limit = 256 * mib
	for _, line := range []string{"cuMemAlloc_v2 &0 %d", "cuMemAllocManaged &0 %d 1", "cuMemAllocPitch_v2 &0 &1 %d 1 4", "cuMemAllocAsync &0 %d 0"} {
		for _, size := range []int{70_000, 700 << 10, mib + 1, 1200 << 10, 2*mib + 1, 33 * mib} {
			j := newJob(t, meter.Settings{MemoryLimit: limit})
			c := j.process()
			c.repeat(fmt.Sprintf(line, size))
			held := j.onCard()[c.command.Process.Pid] - j.machine.ContextBytes()
			if held > limit || held < limit*2/3 {
				t.Errorf(line+": the card holds %d MiB under a limit of %d", size, held/mib, limit/mib)
			}
			c.kill()
		}
	}
}

func TestOnePoolsCacheIsNoRoomForAnother(t *testing.T) {
	j := newJob(t, meter.Settings{MemoryLimit: gib})
	c := j.process()
	c.ok(deviceProperties, "set 8 -1")
	for range 100 { // each keeps a cache for as long as it may
		c.ok("cuMemPoolCreate &7 &10", "cuMemPoolSetAttribute $7 4 &8", "cuMemAllocFromPoolAsync &6 0x10000000 $7 0",
			"cuMemFreeAsync $6 0", "cuCtxSynchronize")
	}
	if got := c.repeat("cuMemAllocAsync &6 0x8000000 0"); got != 8 {
		t.Errorf("the default pool gave %d times 128 MiB", got)
	}
	if held := j.onCard()[c.command.Process.Pid] - j.machine.ContextBytes(); held != gib {
		t.Errorf("the card holds %d MiB", held/mib)
	}
}

func TestAPoolsOwnRoundingCannotPassTheLimit(t *testing.T) {
	j := newJob(t, meter.Settings{MemoryLimit: 40 * mib})
	c := j.process()
	c.want(outOfMemory, "cuMemAllocAsync &6 0x2100000 0") // 33 MiB, for which a pool takes 64
	j.wantUsed(0)
	c.ok("cuMemAllocAsync &6 0x2000000 0")
}

func TestEveryFurtherContextIsCharged(t *testing.T) {
	j := newJob(t, meter.Settings{MemoryLimit: gib, ContextBytes: 400 * mib})
	c := j.process()
	c.ok("cuDevicePrimaryCtxRetain &2 0")
	if got := c.repeat("cuCtxCreate_v2 &7 0 0"); got != 2 {
		t.Errorf("it made %d more contexts", got)
	}
	c.ok("cuCtxDestroy_v2 $7")
	j.wantUsed(400 * mib)
}

func TestContextsCountAtTheirRealSize(t *testing.T) {
	const limit, reserve, context = 4 * gib, 512 * mib, 1200 * mib
	j := newJobOn(t, emu.Settings{ContextBytes: context}, meter.Settings{MemoryLimit: limit, ContextBytes: reserve, MeasuresOnRequest: true})
	j.answerRequests()
	clients := []*client{j.process(), j.process(), j.process()}
	eventually(t, "they are measured", func() bool { return j.read().MemoryUsed == 3*context-reserve })
	clients[0].repeat(alloc(2 * mib))
	var held uint64
	for _, bytes := range j.onCard() {
		held += bytes
	}
	if held != limit+reserve {
		t.Errorf("the card holds %d MiB, want %d", held/mib, (limit+reserve)/mib)
	}
	clients[1].kill()
	clients[2].ok(alloc(context))
}

func TestAContextThatProvesTooLargeIsUndone(t *testing.T) {
	const limit, reserve, context = 4 * gib, 512 * mib, 2 * gib
	for _, line := range []string{"cuDevicePrimaryCtxRetain &7 0", "cuCtxCreate_v2 &7 0 0", "cuCtxCreate_v3 &7 0 0 0 0", "cuCtxCreate_v4 &7 0 0 0"} {
		j := newJobOn(t, emu.Settings{ContextBytes: context}, meter.Settings{MemoryLimit: limit, ContextBytes: reserve, Overdraft: 256 * mib, MeasuresOnRequest: true})
		j.answerRequests()
		first, second := j.process(), j.client()
		first.ok(alloc(2 * gib)) // This leaves room for a reserve, but not for a context.
		second.ok("cuInit 0")
		second.want(outOfMemory, line)
		first.want(outOfMemory, "cuCtxCreate_v2 &7 0 0")
		held := j.onCard()
		if held[first.command.Process.Pid] != context+2*gib || held[second.command.Process.Pid] != 0 || !strings.Contains(second.said(), "limit is 4.0 GiB") {
			t.Errorf("%s: the card holds %v, and it said %q", line, held, second.said())
		}
		j.wantUsed(limit - reserve)
		first.setKernel(1)
		first.ok(launch("0"), "cuCtxSynchronize", "cuMemFree_v2 $0")
		second.ok(line)
	}
}

func TestWhatTheDriverGivesBackIsFreeAtOnce(t *testing.T) {
	const reserve, context = 512 * mib, gib
	j := newJobOn(t, emu.Settings{ContextBytes: context}, meter.Settings{MemoryLimit: 8 * gib, ContextBytes: reserve, MeasuresOnRequest: true})
	j.answerRequests()
	c := j.process()
	for take, giveBack := range map[string]string{"cuCtxSetLimit 0 8192": "cuCtxSetLimit 0 1024", "cuCtxCreate_v2 &7 0 0": "cuCtxDestroy_v2 $7"} {
		c.ok(take)
		eventually(t, take+" is charged", func() bool { return j.read().MemoryUsed > context })
		c.ok(giveBack)
		eventually(t, giveBack+" is seen with no sample", func() bool { return j.read().MemoryUsed == context-reserve })
	}
}

func TestAJobThatTheDriverTookFarPastItsLimitCannotLaunch(t *testing.T) {
	j := newJob(t, meter.Settings{MemoryLimit: gib, Overdraft: gib})
	c := j.process()
	c.setKernel(1)
	c.ok(alloc(gib))
	measure := func(bytes uint64) {
		if err := j.page.Measure(func() map[int]uint64 { return map[int]uint64{c.command.Process.Pid: bytes} }); err != nil {
			t.Fatal(err)
		}
	}
	measure(2 * gib)
	c.ok(launch("0"), "cuCtxSynchronize")
	measure(2*gib + mib)
	c.want(outOfMemory, launch("0"))
	c.ok("cuMemFree_v2 $0", launch("0"))
}

func TestAPoolsIdleCacheGivesWayToWhatTheDriverTook(t *testing.T) {
	j := newJob(t, meter.Settings{MemoryLimit: gib, Overdraft: 64 * mib})
	c := j.process()
	c.setKernel(1)
	c.ok("cuDeviceGetDefaultMemPool &7 0", "set 8 -1", "cuMemPoolSetAttribute $7 4 &8") // never release
	c.ok("cuMemAllocAsync &6 0x40000000 0", "cuMemFreeAsync $6 0", "cuCtxSynchronize")
	if err := j.page.Measure(func() map[int]uint64 { return map[int]uint64{c.command.Process.Pid: gib + 200*mib} }); err != nil {
		t.Fatal(err)
	}
	c.ok(launch("0"))
	j.wantUsed(200 * mib)
}

func TestMemoryThatComesAndGoesIsNoExcess(t *testing.T) {
	j := newJob(t, meter.Settings{MemoryLimit: 4 * gib, ContextBytes: gib})
	c := j.process()
	err := j.page.Measure(func() map[int]uint64 {
		c.ok(alloc(3 * gib))
		defer c.ok("cuMemFree_v2 $0")
		return j.onCard()
	})
	if err != nil {
		t.Fatal(err)
	}
	j.wantUsed(0)
}

func TestAnAllocationThatTheDriverHasYetToShowHidesNoExcess(t *testing.T) {
	j := newJobOn(t, emu.Settings{ContextBytes: 700 * mib}, meter.Settings{MemoryLimit: 4 * gib, ContextBytes: 500 * mib})
	c := j.process()
	for _, meanwhile := range [][]string{nil, {alloc(gib)}} {
		err := j.page.Measure(func() map[int]uint64 {
			defer c.ok(meanwhile...)
			return j.onCard()
		})
		if err != nil {
			t.Fatal(err)
		}
	}
	j.wantUsed(gib + 200*mib)
}

func (j *job) crowd(count, mibEach int) (succeeded int) {
	j.t.Helper()
	command := j.command(build(j.t, "crowd", "-L"+emutest.Product(j.t, "emu"), "-lcuda"))
	command.Args = append(command.Args, strconv.Itoa(count), strconv.Itoa(mibEach))
	succeeded, _ = strconv.Atoi(start(j.t, command).answer())
	return succeeded
}

func TestACrowdOfProcessesStaysCapped(t *testing.T) {
	j := newJobOn(t, emu.Settings{ContextBytes: 2 * mib}, meter.Settings{MemoryLimit: 598 * mib, ContextBytes: 2 * mib})
	if idle := j.crowd(100, 0); idle != 100 || j.read().Processes != 0 {
		t.Errorf("%d workers started, and %d took a slot", idle, j.read().Processes)
	}
	if busy := j.crowd(160, 2); busy != 150 {
		t.Errorf("%d processes got their 4 MiB", busy)
	}
	j.wantUsed(598 * mib)
}

func TestTheLastSlotIsMeteredAndOneMoreProcessIsRefused(t *testing.T) {
	j := newJob(t, meter.Settings{MemoryLimit: gib})
	file, err := os.OpenFile(j.page.Path(), os.O_RDWR, 0)
	if err != nil {
		t.Fatal(err)
	}
	defer file.Close()
	if err := unix.FcntlFlock(file.Fd(), unix.F_OFD_SETLK, &unix.Flock_t{Type: unix.F_WRLCK, Len: meter.Slots - 1}); err != nil {
		t.Fatal(err)
	}
	last, refused := j.process(), j.client()
	last.setKernel(1 << 40)
	last.ok(alloc(mib), launch("0"))
	j.wantUsed(mib)
	eventually(t, "its kernel is metered", func() bool { return j.activity().Wanting && j.activity().Pending > 0 })
	refused.ok("cuInit 0")
	refused.want(outOfMemory, "cuDevicePrimaryCtxRetain &2 0")
	if !strings.Contains(refused.said(), "already has 4096 processes") {
		t.Errorf("it said %q", refused.said())
	}
	last.kill()
	refused.openContext()
}

func TestAPageOfTheFirstReleaseStillCaps(t *testing.T) {
	const firstReleaseSize = 2872
	j := newJob(t, meter.Settings{MemoryLimit: gib})
	if err := os.Truncate(j.page.Path(), firstReleaseSize); err != nil {
		t.Fatal(err)
	}
	j.process().ok(alloc(gib))
	j.process().want(outOfMemory, alloc(mib))
}

func TestARefusalOfManagedMemorySaysWhatToDo(t *testing.T) {
	c := newJob(t, meter.Settings{MemoryLimit: gib}).process()
	c.want(outOfMemory, "cuMemAllocManaged &0 0x100000000 1")
	if !strings.Contains(c.said(), "--gres=gpu:1") || !strings.Contains(c.said(), "TF_FORCE_UNIFIED_MEMORY") {
		t.Errorf("it said %q", c.said())
	}
}

func TestNVMLShowsTheShareOfTheJobsOwnGPU(t *testing.T) {
	machine := emutest.New(t, emu.Spec{GPUs: 2})
	own := machine.GPUs()[0].UUID
	j := newJobOf(t, machine, meter.Settings{MemoryLimit: 10 * gib, GPUUUID: own})
	j.process("CUDA_VISIBLE_DEVICES=" + own).ok(alloc(3 * gib))
	neighbour := j.process("CUDA_VISIBLE_DEVICES="+own, "LD_PRELOAD=")
	neighbour.ok(alloc(20 * gib))

	command := j.command(find(t, "python", "bin/python"))
	command.Args = append(command.Args, "testdata/nvml.py", own, machine.GPUs()[1].UUID)
	lines := strings.Split(output(t, command), "\n")
	if lines[0] != "10240 7168 3072" || lines[1] != lines[0] || !strings.HasPrefix(lines[2], "81920 ") {
		t.Errorf("total, free and used MiB of its own GPU and of another: %q", lines)
	}
	if processes := j.read().Processes; processes != 1 {
		t.Errorf("%d processes have a slot", processes)
	}
}
