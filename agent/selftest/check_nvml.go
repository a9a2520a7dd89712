package selftest

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"syscall"

	"cotenant/agent/gpu"
	"cotenant/agent/share"
)

// busyBytes is what startBusy's process allocates.
const busyBytes = 256 * share.MiB

var nvmlChecks = []check{
	{"nvml.identity", 0, checkIdentity,
		"A GPU's UUID from NVML, put in CUDA_VISIBLE_DEVICES, gives a process that GPU and no other."},
	{"nvml.readings", 0, checkReadings,
		"NVML shows a loaded GPU as busy and gives its memory in use. Power and energy may be unknown."},
	{"nvml.processes", 0, checkProcesses,
		"NVML lists a process by its pid, with its memory, until it ends. The watchdog depends on that."},
	{"nvml.two-processes", twoContexts, checkTwoProcesses,
		"NVML lists a second process rightly too, which early 535 drivers do not."},
	{"nvml.pid-namespace", 0, checkPIDNamespace,
		"NVML lists a process in a PID namespace of its own by the pid that it has outside."},
	{"memory.context", 0, checkContext,
		"A CUDA context fits in memory.context_reserve."},
	{"memory.capacity", soleUse, checkCapacity,
		"A job with all of a GPU's shards can allocate the whole limit that it is given."},
	{"memory.granules", 0, func(t *trial) error { return t.run(nil, t.probe("granules")) },
		"No buffer of up to 1 MiB lies across two granules of 2 MiB. The cap counts the room that this wastes."},
	{"memory.rounding", soleUse, measured("rounding", "the cap counts sizes as the driver rounds them, and the agent measures the rest"),
		"Nothing. The driver rounds sizes up, and takes memory of its own for threads' stacks."},
}

func checkIdentity(t *trial) error {
	info, err := t.ask("info", nil, t.gpuload("info"))
	if err != nil {
		return err
	}
	if info.Devices != 1 || info.UUID != t.gpu.UUID {
		return fmt.Errorf("CUDA shows %d devices; the first has NVML's UUID: %t", info.Devices, info.UUID == t.gpu.UUID)
	}
	t.see("CUDA shows that one GPU, with %d SMs", info.SMs)
	return nil
}

func checkReadings(t *trial) error {
	before := t.gpu.Read()
	p, err := t.startBusy(nil)
	if err != nil {
		return err
	}
	var reading gpu.Reading
	busy := t.eventually(func() bool {
		reading = t.gpu.Read()
		return reading.Busy != nil && *reading.Busy > 0
	})
	switch {
	case !busy:
		return errors.New("NVML gives no busy time for a GPU that runs kernels")
	case reading.MemoryUsed == nil || *reading.MemoryUsed < float64(busyBytes):
		return errors.New("NVML does not show the 256 MiB that a process holds")
	}
	t.see("power is known: %t; energy is known: %t", reading.Watts != nil, reading.Joules != nil)
	if before.Joules != nil && reading.Joules != nil && *reading.Joules < *before.Joules {
		return fmt.Errorf("the energy counter fell from %.1f to %.1f J", *before.Joules, *reading.Joules)
	}
	return p.stop()
}

func checkProcesses(t *trial) error {
	p, err := t.startBusy(nil)
	if err != nil {
		return err
	}
	if !t.eventually(func() bool { return t.gpu.ProcessMemory()[p.pid()] >= busyBytes }) {
		return fmt.Errorf("NVML lists %d processes, but not pid %d with its 256 MiB (in a container it may give the host's pids)",
			len(t.gpu.ProcessMemory()), p.pid())
	}
	t.see("its busy time is given by pid too: %t", t.eventually(func() bool { return t.gpu.Read().ProcessBusy[p.pid()] > 0 }))
	if err := p.stop(); err != nil {
		return err
	}
	if !t.eventually(func() bool { return t.gpu.ProcessMemory()[p.pid()] == 0 }) {
		return errors.New("NVML still lists a process that has ended")
	}
	return nil
}

func checkTwoProcesses(t *trial) error {
	const apart = 2 * share.GiB
	small, _, err := t.startUntil("alloc", nil, t.gpuload(fmt.Sprint("alloc=", busyBytes), "wait="+untilStopped))
	if err != nil {
		return err
	}
	large, _, err := t.startUntil("alloc", nil, t.gpuload(fmt.Sprint("alloc=", busyBytes+apart), "wait="+untilStopped))
	if err != nil {
		return err
	}
	memory := t.gpu.ProcessMemory()
	first, second := memory[small.pid()], memory[large.pid()]
	if first < busyBytes || second < first+apart-busyBytes || second > first+apart+busyBytes {
		return fmt.Errorf("NVML gives %d and %d MiB for two processes that are 2048 apart", first/share.MiB, second/share.MiB)
	}
	return nil
}

func checkPIDNamespace(t *trial) error {
	p, err := t.startAs(syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWPID}, nil, t.gpuload("alloc=256M", "wait="+untilStopped))
	if err != nil {
		return skipped(fmt.Sprintf("no PID namespace can be made, which needs root: %v", err))
	}
	if _, err := p.await("alloc"); err != nil {
		return err
	}
	if memory := t.gpu.ProcessMemory(); memory[p.pid()] < busyBytes {
		return fmt.Errorf("NVML lists %v, but not pid %d: the watchdog is blind to such containers", slices.Sorted(maps.Keys(memory)), p.pid())
	}
	return nil
}

func checkContext(t *trial) error {
	return t.judgeContext("busy", t.gpuload("busy=1ms", "wait="+untilStopped))
}

// judgeContext takes what a program holds at a phase, beyond the bytes that it says it allocated.
func (t *trial) judgeContext(phase string, argv []string) error {
	before := t.gpu.Read().MemoryUsed
	p, result, err := t.startUntil(phase, nil, argv)
	if err != nil {
		return err
	}
	reading := t.gpu.Read()
	held := reading.Memory[p.pid()]
	if held == 0 && before != nil && reading.MemoryUsed != nil && !t.gpu.shared {
		t.see("NVML does not list the process, so the rise in the GPU's memory stands for it")
		held = uint64(max(*reading.MemoryUsed-*before, 0))
	}
	if held <= result.Bytes {
		return errors.New("NVML shows no memory for the process's context")
	}
	context := held - result.Bytes
	t.size("context", context)
	t.size("reserve", t.reserve())
	if context > t.reserve() {
		const step = 64 * share.MiB
		return fmt.Errorf("the context takes %d MiB: raise memory.context_reserve from %dM to %dM or more for this GPU",
			context/share.MiB, t.reserve()/share.MiB, (context+step-1)/step*step/share.MiB)
	}
	return nil
}

func checkCapacity(t *trial) error {
	filled, err := t.ask("fill", nil, t.gpuload("fill=16M"))
	if err != nil {
		return err
	}
	limit := share.Memory{Free: t.gpu.MemoryBytes - t.gpu.ReservedBytes, ContextReserve: t.reserve()}.Limit(1, 1)
	t.size("allocated", filled.Bytes)
	t.size("limit", limit)
	if filled.Bytes+16*share.MiB < limit {
		return fmt.Errorf("a process gets %d MiB less than its limit: raise memory.context_reserve", (limit-filled.Bytes)/share.MiB)
	}
	return nil
}
