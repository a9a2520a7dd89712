package selftest

import (
	"context"
	"errors"
	"sync"
	"time"

	"cotenant/agent/meter"
	"cotenant/agent/timeslice"
)

// slack is how far a share may be from its aim, as a fraction of the GPU.
const slack = 0.05

var timesliceChecks = []check{
	{"timeslice.even-turns", twoContexts, checkEvenTurns,
		"Left alone, the driver gives two busy contexts even turns, whatever the length of their kernels."},
	{"timeslice.switch", twoContexts, checkSwitch,
		"Busy contexts take turns of about 2 ms, and a switch costs about as much as timeslice.switch_cost says."},
	{"timeslice.shares", twoContexts, func(t *trial) error { return t.shares(t.bursts(2, 10*time.Millisecond, 0), t.saturating()) },
		"Two busy jobs with 25% and 75% run at that part of their speed alone, within 5 points."},
	{"timeslice.copies", twoContexts, func(t *trial) error {
		return t.shares(append(t.bursts(5, 10*time.Millisecond, 0), "copy"), t.saturating())
	},
		"So they do when the smaller one ends each step in a copy to pageable memory."},
	{"timeslice.limit", 0, checkLimit,
		"A lone job with a 25% share runs at full speed, or at half with a limit of 50%, within 5 points."},
}

func (t *trial) schedule() *timeslice.Scheduler {
	scheduler := timeslice.New(timeslice.Options{
		SwitchCost: t.Config.Timeslice.SwitchCost,
		Warn:       func(err error) { t.see("the scheduler warns: %v", err) },
	})
	ctx, cancel := context.WithCancel(t.ctx)
	var running sync.WaitGroup
	running.Go(func() { scheduler.Run(ctx) })
	t.atEnd(func() {
		cancel()
		running.Wait()
	})
	return scheduler
}

func (t *trial) scheduledJob(scheduler *timeslice.Scheduler, share, limit float64) (*meter.Page, environment, error) {
	page, env, err := t.newJob(meter.Settings{})
	if err != nil {
		return nil, nil, err
	}
	scheduler.Add(page.Path(), page, share, limit)
	t.atEnd(func() { scheduler.Remove(page.Path()) })
	return page, env, nil
}

func (t *trial) speedAlone(r runner) (float64, error) {
	results, err := t.race(r)
	if err != nil {
		return 0, err
	}
	return results[0].Speed, nil
}

func checkEvenTurns(t *trial) error {
	results, err := t.race(runner{argv: t.bursts(2, 20*time.Millisecond, 0)}, runner{argv: t.bursts(200, 200*time.Microsecond, 0)})
	if err != nil {
		return err
	}
	long, short := results[0].Speed, results[1].Speed
	t.figure("GPU time in their kernels", 100*(long+short), "%")
	return t.expect("part of it for 20 ms kernels beside 200 µs ones", long/(long+short), 0.5-slack, 0.5+slack)
}

func checkSwitch(t *trial) error {
	if _, err := t.startBusy(nil); err != nil {
		return err
	}
	turns, err := t.ask("turns", nil, t.probe("turns"))
	if err != nil {
		return err
	}
	t.figure("turn", turns.TurnNs/1000, "µs")
	t.figure("time away", turns.AwayNs/1000, "µs")
	cost := time.Duration((turns.AwayNs - turns.TurnNs) / 2).Round(time.Microsecond)
	t.figure("switch", float64(cost.Microseconds()), "µs")
	if (cost - t.Config.Timeslice.SwitchCost).Abs() > 50*time.Microsecond {
		t.see("for truer busy figures, set timeslice.switch_cost to %dus", max(cost, 0).Microseconds())
	}
	t.observe("the switch is derived: time away is taken for two switches and a neighbour's turn as long as ours")
	return nil
}

// shares gives the first program a quarter of the GPU, and the second the rest.
func (t *trial) shares(small, large []string) error {
	scheduler, shares := t.schedule(), []float64{0.25, 0.75}
	runners := []runner{{argv: small}, {argv: large}}
	var alone [2]float64
	for i := range runners {
		var err error
		if alone[i], err = t.speedAlone(runners[i]); err != nil {
			return err
		}
		if _, runners[i].env, err = t.scheduledJob(scheduler, shares[i], 1); err != nil {
			return err
		}
	}
	results, err := t.race(runners...)
	if err != nil {
		return err
	}
	return errors.Join(
		t.expect("speed with a quarter", results[0].Speed/alone[0], shares[0]-slack, shares[0]+slack),
		t.expect("speed with three quarters", results[1].Speed/alone[1], shares[1]-slack, shares[1]+slack))
}

func checkLimit(t *trial) error {
	bare, err := t.speedAlone(runner{argv: t.saturating()})
	if err != nil {
		return err
	}
	scheduler := t.schedule()
	measure := func(name string, limit float64) error {
		page, env, err := t.scheduledJob(scheduler, 0.25, limit)
		if err != nil {
			return err
		}
		defer scheduler.Remove(page.Path())
		speed, err := t.speedAlone(runner{env, t.saturating()})
		if err != nil {
			return err
		}
		return errors.Join(attached(page), t.expect(name, speed/bare, limit-slack, limit+slack))
	}
	return errors.Join(measure("speed with no limit", 1), measure("speed with a limit of half", 0.5))
}
