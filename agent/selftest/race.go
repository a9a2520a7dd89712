package selftest

import (
	"fmt"
	"time"
)

// runner is a program that takes part in a race.
type runner struct {
	env  environment
	argv []string
}

func (t *trial) startAll(runners []runner) ([]*process, error) {
	var processes []*process
	for _, r := range runners {
		p, err := t.start(r.env, r.argv)
		if err != nil {
			return nil, err
		}
		processes = append(processes, p)
	}
	return processes, nil
}

// startReady starts programs together, and returns when all wait to be measured.
func (t *trial) startReady(runners ...runner) ([]*process, error) {
	processes, err := t.startAll(runners)
	for _, p := range processes {
		if _, err := p.await("ready"); err != nil {
			return nil, err
		}
	}
	return processes, err
}

// measure gives the processes one order, which begins with a time in nanoseconds, and collects their speeds.
func measure(order any, processes ...*process) ([]line, error) {
	for _, p := range processes {
		_, _ = fmt.Fprintln(p.input, order) // await tells of one that has died
	}
	var results []line
	for _, p := range processes {
		result, err := p.await("load")
		if err != nil {
			return nil, err
		}
		results = append(results, result)
	}
	return results, nil
}

// race starts programs, measures them side by side, and ends them.
func (t *trial) race(runners ...runner) ([]line, error) {
	processes, err := t.startReady(runners...)
	if err != nil {
		return nil, err
	}
	results, err := measure(t.window().Nanoseconds(), processes...)
	if err != nil {
		return nil, err
	}
	for _, p := range processes {
		if err := p.stop(); err != nil {
			return nil, err
		}
	}
	return results, nil
}

// bursts is a program for race: it launches count kernels, syncs, and rests for the gap.
func (t *trial) bursts(count int, kernel, gap time.Duration) []string {
	return t.probe("load", fmt.Sprint(kernel.Nanoseconds()), fmt.Sprint(count), fmt.Sprint(gap.Nanoseconds()))
}

func (t *trial) saturating() []string { return t.bursts(20, time.Millisecond, 0) }

const copyingKernel = 20 * time.Millisecond

// copying is a program for race whose steps are long, and end in a copy to pageable memory.
func (t *trial) copying() []string { return append(t.bursts(10, copyingKernel, 0), "copy") }
