package meter

// holdings are the memory of a job's live processes, counted as the interposer counts it against the limit.
type holdings struct {
	processes     int
	total, excess uint64
}

func (p *Page) holdings(l *layout) holdings {
	var held holdings
	var contexts uint64
	p.eachProcess(l, func(_ int, s *slot, a *annex) {
		excess := a.excess.Load()
		held.processes++
		held.total += s.bytes.Load() + excess
		held.excess += excess
		contexts += min(s.hasContext.Load(), 1)
	})
	// The first context is outside the limit.
	held.total += (max(contexts, 1) - 1) * p.settings.ContextBytes
	return held
}

func (p *Page) eachProcess(l *layout, visit func(pid int, s *slot, a *annex)) {
	for i := range l.slotsInUse() {
		if l.slots[i].sampledAt.Load() == 0 {
			continue
		}
		if pid, live := p.owner(i); live {
			visit(pid, &l.slots[i], &l.annexes[i])
		}
	}
}

// WantsMeasuring tells whether a process waits for Measure. It makes no system call.
func (p *Page) WantsMeasuring() bool {
	var wanted bool
	// Read reports a damaged page.
	_ = p.access(func(l *layout) {
		for i := range l.slotsInUse() {
			wanted = wanted || l.annexes[i].unmeasured.Load() != 0
		}
	})
	return wanted
}

// Measure makes the limit cover what the driver takes by itself: contexts beyond their reserve, modules,
// stacks and graphs. It calls ask, which gives each process's bytes by the driver's count, and charges each
// process for its excess over the interposer's count. Calls must not overlap.
func (p *Page) Measure(ask func() map[int]uint64) error {
	var waiting []int
	changes := map[*annex]uint64{}
	err := p.access(func(l *layout) {
		for i := range l.slotsInUse() {
			// From here on the process raises this, so it covers whatever the driver's answer can include.
			if a := &l.annexes[i]; a.inUse.Load() != 0 {
				changes[a] = a.changes.Load()
				a.mostBytes.Store(0)
				a.mostBytes.CompareAndSwap(0, l.slots[i].bytes.Load())
				if a.unmeasured.Load() != 0 {
					waiting = append(waiting, i)
				}
			}
		}
	})
	if err != nil {
		return err
	}
	byDriver := ask()
	return p.access(func(l *layout) {
		p.eachProcess(l, func(pid int, s *slot, a *annex) {
			if bytes, known := byDriver[pid]; known && a.inUse.Load() != 0 {
				bytes = less(bytes, min(s.hasContext.Load(), 1)*p.settings.ContextBytes)
				seen := less(bytes, max(s.bytes.Load(), a.mostBytes.Load()))
				// While an allocation or a free is under way, the excess may be larger than it seems.
				if now := a.changes.Load(); now != changes[a] || uint32(now) != 0 {
					seen = max(seen, a.excess.Load())
				}
				a.excess.Store(seen)
			}
		})
		limit, overdraft := p.settings.MemoryLimit, p.settings.Overdraft
		l.overdrawn.Store(flag(limit > 0 && overdraft > 0 && p.holdings(l).total > limit+overdraft))
		for _, i := range waiting {
			l.annexes[i].unmeasured.Store(0)
			wakeAll(&l.annexes[i].unmeasured)
		}
	})
}

// less subtracts, and stops at 0.
func less(from, bytes uint64) uint64 { return from - min(from, bytes) }
