package selftest

import (
	"errors"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"time"

	"cotenant/agent/meter"
	"cotenant/agent/share"
	"cotenant/agent/timeslice"
)

var interposerChecks = []check{
	{"interposer.cap", 0, capped("allocators"),
		"Plain, managed, pool and virtual allocations all stop at the job's cap, and the whole cap can be had."},
	{"interposer.job-cap", twoContexts, checkJobCap,
		"The cap covers a job's processes together, with a context reserve for each after the first."},
	{"interposer.rounding", soleUse, heldUnderCap("fill_odd"),
		"Buffers whose size the driver rounds up take no more of the card than the cap."},
	{"interposer.pools", soleUse, heldUnderCap("fill_pool"),
		"What one pool keeps does not let a second pool pass the cap."},
	{"interposer.total", 0, capped("total"),
		"cuDeviceTotalMem gives the cap as the GPU's size."},
	{"interposer.nvml", 0, capped("nvml_view"),
		"NVML gives a job the cap as the GPU's size, and its own use."},
	{"interposer.lazy-stub", 0, capped("lazy_stub"),
		"A library that loads the driver from stubs of its own, as TensorFlow does, finds the GPU and is capped."},
	{"interposer.deep-bind", 0, capped("deep_bind"),
		"A library that is loaded with RTLD_DEEPBIND is capped."},
	{"interposer.meter", 0, func(t *trial) error {
		return t.judgeMeter(t.bursts(5, time.Millisecond, 5*time.Millisecond), time.Millisecond)
	},
		"The meter counts every launch, and its busy time is within 15% of the kernels' time."},
	{"interposer.copies", 0, func(t *trial) error { return t.judgeMeter(t.copying(), copyingKernel) },
		"So it is when each step of 200 ms ends in a copy to pageable memory."},
	{"interposer.streams", 0, checkStreamOverlap,
		"Small kernels on eight streams overlap under the interposer as they do without it, within 10%."},
	{"interposer.cost", 0, func(t *trial) error { return t.launchCost(t.probe("launches"), t.repeats(5)) },
		"The interposer adds little to a launch. The aim is 50 ns."},
}

// capped runs one of the probe's commands that expect a cap.
func capped(command string) func(*trial) error {
	return func(t *trial) error {
		_, env, err := t.newJob(meter.Settings{MemoryLimit: capBytes})
		if err != nil {
			return err
		}
		return t.run(env, t.probe(command))
	}
}

// heldUnderCap has the probe allocate until it is refused, and asks NVML what that took.
func heldUnderCap(command string) func(*trial) error {
	const pageTables = 64 * share.MiB
	return func(t *trial) error {
		_, env, err := t.newJob(meter.Settings{MemoryLimit: capBytes})
		if err != nil {
			return err
		}
		p, _, err := t.startUntil("ready", env, t.probe(command))
		if err != nil {
			return err
		}
		before := t.gpu.Read().MemoryUsed
		_, _ = fmt.Fprintln(p.input) // await tells if it has died
		filled, err := p.await("fill")
		if err != nil {
			return err
		}
		after := t.gpu.Read().MemoryUsed
		if before == nil || after == nil {
			return errors.New("NVML does not give the GPU's memory in use")
		}
		held := uint64(max(*after-*before, 0))
		t.size("asked for", filled.Bytes)
		t.size("held", held)
		if held > capBytes+pageTables || held < capBytes*3/4 {
			return fmt.Errorf("the card holds %d MiB for a job that has filled a cap of %d", held/share.MiB, capBytes/share.MiB)
		}
		return nil
	}
}

// newJob gives a page, and the variables that put a process under it.
func (t *trial) newJob(settings meter.Settings) (*meter.Page, environment, error) {
	dir, err := t.tempDir()
	if err != nil {
		return nil, nil, err
	}
	page, err := meter.Create(filepath.Join(dir, "page"), os.Geteuid(), settings)
	if err != nil {
		return nil, nil, err
	}
	t.atEnd(func() { _ = page.Close() })
	return page, environment{"LD_PRELOAD": filepath.Join(t.Products, interposerFile), "COTENANT_METER": page.Path()}, nil
}

// attached guards against a pass or a figure that is owed to a library that never loaded.
func attached(page *meter.Page) error {
	reading, err := page.Read()
	if err == nil && !reading.Attached {
		return errors.New("the interposer did not attach to the process")
	}
	return err
}

func checkJobCap(t *trial) error {
	const left = 256 * share.MiB
	_, env, err := t.newJob(meter.Settings{MemoryLimit: busyBytes + t.reserve() + left, ContextBytes: t.reserve()})
	if err != nil {
		return err
	}
	if _, err := t.startBusy(env); err != nil {
		return err
	}
	// Not fill, which would take the whole GPU if the cap did not hold.
	second, _, err := t.startUntil("alloc", env, t.gpuload("alloc=256M", "info", "alloc=64M"))
	if err != nil {
		return err
	}
	if _, err := second.await("info"); err != nil {
		return fmt.Errorf("the second process was refused what the cap leaves: %w", err)
	}
	if second.wait() == nil {
		return errors.New("the second process allocated past the job's cap")
	}
	t.see("the second process got the 256 MiB that were left, and no more")
	return nil
}

func (t *trial) judgeMeter(argv []string, kernel time.Duration) error {
	page, env, err := t.newJob(meter.Settings{})
	if err != nil {
		return err
	}
	results, err := t.race(runner{env, argv})
	if err != nil {
		return err
	}
	reading, err := page.Read()
	if err != nil {
		return err
	}
	launched := results[0].Launched
	t.see("%d launches of %v; the meter has %d, and %v busy", launched, kernel, reading.Launches, reading.Busy)
	if reading.Launches != launched {
		return fmt.Errorf("the meter counted %d of %d launches", reading.Launches, launched)
	}
	return t.expect("metered over true busy time", reading.Busy.Seconds()/kernel.Seconds()/float64(launched), 0.85, 1.15)
}

func checkStreamOverlap(t *trial) error {
	argv := append(t.bursts(32, 5*time.Millisecond, 0), "streams")
	bare, err := t.speedAlone(runner{argv: argv})
	if err != nil {
		return err
	}
	page, env, err := t.scheduledJob(t.schedule(), 0.25, 1)
	if err != nil {
		return err
	}
	interposed, err := t.speedAlone(runner{env, argv})
	if err != nil {
		return err
	}
	t.figure("kernels at once without", bare, "")
	return errors.Join(attached(page), t.expect("speed with, over without", interposed/bare, 0.9, 1.1))
}

// launchCost takes the least of several runs on each side, since noise only adds time.
func (t *trial) launchCost(argv []string, runs int) error {
	page, env, err := t.scheduledJob(t.schedule(), 0.25, 1)
	if err != nil {
		return err
	}
	time.Sleep(timeslice.Tick) // for the scheduler's first order
	least := [2]float64{math.Inf(1), math.Inf(1)}
	for range runs {
		for side, env := range []environment{nil, env} {
			result, err := t.ask("launches", env, argv)
			if err != nil {
				return err
			}
			least[side] = min(least[side], result.Ns)
		}
	}
	t.figure("bare launch", least[0], "ns")
	t.figure("added", least[1]-least[0], "ns")
	t.observe("a difference between two processes' launches can be noise: compare it with the spread of the raw runs")
	return attached(page)
}
