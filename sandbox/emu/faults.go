package emu

import "time"

// Forever makes RefuseDestroy permanent.
const Forever = -1

// Moment says whether a call takes effect before its caller is killed.
type Moment bool

// The moments for KillAtMIGCall.
const (
	Before Moment = false
	After  Moment = true
)

// SetUnsafeKill chooses whether an MPS client that is killed with work in flight, and without
// terminate_client, faults its server. On hardware that happens only sometimes.
func (m *Machine) SetUnsafeKill(unsafe bool) error { return m.inject("unsafe-kill", unsafe) }

// RefuseDestroy makes the next calls that destroy a GPU or compute instance answer IN_USE. 0 ends that.
func (m *Machine) RefuseDestroy(times int) error { return m.inject("destroy-in-use", times) }

// SetMIGDelay sets how long creating and destroying a GPU instance take.
func (m *Machine) SetMIGDelay(create, destroy time.Duration) error {
	return m.inject("mig-delay", max(create, 0).Nanoseconds(), max(destroy, 0).Nanoseconds())
}

// KillAtMIGCall sends SIGKILL, once, to the process that makes the nth call from now (from 1) to
// create or destroy a GPU or compute instance. 0 calls that off.
func (m *Machine) KillAtMIGCall(n int, moment Moment) error { return m.inject("kill-at", n, moment) }

// LoseGPU makes a GPU fall off the bus for good.
func (m *Machine) LoseGPU(minor int) error { return m.inject("lose", minor) }

// Hang blocks the NVML functions whose names start with prefix, until Hang("").
func (m *Machine) Hang(prefix string) error { return m.inject("hang", prefix) }

// HangOn is like Hang, for only the calls on one GPU and its MIG instances. Hang("") ends it.
func (m *Machine) HangOn(minor int, prefix string) error { return m.inject("hang", prefix, minor) }

// SetMIGMode switches an unused GPU as an admin or a reboot would. Its instances go, in either direction.
func (m *Machine) SetMIGMode(minor int, on bool) error {
	if err := m.inject("mig-mode", minor, on); err != nil {
		return err
	}
	m.gpus[minor].MIG = on
	return nil
}

// MarkGraphics makes NVML list a CUDA process among the graphics processes. With only, it stands for an
// EGL or Vulkan program, and leaves the other lists. Without, it uses both, and each list has all its memory.
func (m *Machine) MarkGraphics(pid int, only bool) error { return m.inject("graphics", pid, only) }

// Freeze sends SIGSTOP at a moment when the process does not hold the machine's lock. A bare
// SIGSTOP has a small chance of stopping the whole machine with it. SIGCONT needs no such care.
func (m *Machine) Freeze(pid int) error { return m.inject("freeze", pid) }

func (m *Machine) inject(arguments ...any) error {
	_, err := m.control(nil, arguments...)
	return err
}
