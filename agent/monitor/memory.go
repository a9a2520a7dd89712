package monitor

import (
	"errors"
	"io/fs"
	"sync/atomic"
	"time"

	"github.com/shirou/gopsutil/v3/process"

	"cotenant/agent/cgroup"
	"cotenant/agent/proc"
	"cotenant/agent/share"
)

// residentSets bounds the memory of some processes, whatever pages they share.
type residentSets struct{ largest, sum uint64 }

func (r *residentSets) add(bytes uint64) {
	r.largest = max(r.largest, bytes)
	r.sum += bytes
}

// tight tells whether the sum is near enough, as it is for one program and the shell that started it.
func (r residentSets) tight() bool { return r.sum-r.largest <= max(r.largest/20, 16*share.MiB) }

func (r residentSets) clamp(bytes uint64) uint64 { return min(max(bytes, r.largest), r.sum) }

// memoryOf counts once the pages that a step's processes share, by the cheapest means that it has.
func (s *meteredStep) memoryOf(members []int, resident residentSets, now time.Time) uint64 {
	if resident.tight() {
		return resident.sum
	}
	if s.memory != "" {
		if bytes, counted := cgroup.Resident(s.memory); counted {
			return resident.clamp(bytes)
		}
	}
	if s.pss == nil {
		s.pss = new(pssMeter)
	}
	return resident.clamp(s.pss.latest(members, now))
}

const (
	// After a reading of PSS, the next waits this many times as long as it took.
	pssRest        = 500
	longestPSSRest = 5 * time.Minute
)

// pssMeter sums processes' proportional set sizes, in which a shared page is divided among its users.
// The kernel walks every page for that and waits for the process's locks, so it is done seldom, and
// never on the sampler's goroutine.
type pssMeter struct {
	reading atomic.Bool
	last    atomic.Pointer[pssReading]
}

type pssReading struct {
	bytes uint64
	due   time.Time // when the next one may begin
}

// latest returns the last reading, or 0 before the first, and starts another if one is due.
func (m *pssMeter) latest(pids []int, now time.Time) uint64 {
	last := m.last.Load()
	if last == nil {
		last = new(pssReading)
	}
	if !now.Before(last.due) && m.reading.CompareAndSwap(false, true) {
		go func() {
			defer m.reading.Store(false)
			began := time.Now()
			bytes := sumPSS(pids)
			m.last.Store(&pssReading{bytes: bytes, due: now.Add(min(pssRest*time.Since(began), longestPSSRest))})
		}()
	}
	return last.bytes
}

func sumPSS(pids []int) (bytes uint64) {
	const kib, grouped = 1024, true
	for _, pid := range pids {
		maps, err := (&process.Process{Pid: int32(pid)}).MemoryMaps(grouped)
		if errors.Is(err, fs.ErrPermission) { // too much is safer than too little, for advice on --mem
			stat, _ := proc.ReadStat(pid)
			bytes += stat.RSS
		}
		if err == nil && len(*maps) > 0 {
			bytes += (*maps)[0].Pss * kib
		}
	}
	return bytes
}
