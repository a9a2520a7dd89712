package cpu

import (
	"time"

	"cotenant/agent/proc"
)

// QueueMeter measures how long a job's threads wait for a CPU. That tells a job that is short of
// cores from one whose only thread spins while it waits for the GPU.
type QueueMeter struct {
	waited map[int]uint64 // nanoseconds so far, by thread
}

// Read returns the wait since the last call. It is false for the first, and if the kernel keeps no count.
func (m *QueueMeter) Read(pids []int) (time.Duration, bool) {
	waited := map[int]uint64{}
	var total uint64
	for _, pid := range pids {
		for _, thread := range proc.Threads(pid) {
			if soFar, counted := proc.Waited(pid, thread); counted {
				waited[thread] = soFar
				total += soFar - min(m.waited[thread], soFar)
			}
		}
	}
	known := m.waited != nil && len(waited) > 0
	m.waited = waited
	return time.Duration(total), known
}

// Started tells whether there has been a first call.
func (m *QueueMeter) Started() bool { return m.waited != nil }
