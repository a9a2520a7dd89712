package guarantee

import (
	"io"
	"math"
	"testing"
	"time"

	"github.com/sirupsen/logrus"

	"cotenant/agent/config"
	"cotenant/agent/gpu"
	"cotenant/agent/internal/roster"
	"cotenant/agent/internal/watch"
	"cotenant/agent/meter"
	"cotenant/agent/monitor"
	"cotenant/agent/share"
)

// scene is a second in which job 1, with 75% and process 1, is always busy beside job 2, with 25% and process 2.
type scene struct{ victim, neighbour *watch.Observation }

func newScene(t *testing.T, victim, neighbour share.Mode) scene {
	log := logrus.New()
	log.SetOutput(io.Discard)
	node := roster.New("n", "", []*roster.Card{{Device: &gpu.Device{}}}, config.Defaults(), log)
	observe := func(id int, mode share.Mode, part float64) *watch.Observation {
		run := share.Run{Allocations: []share.Allocation{{Mode: mode, Share: part, ComputeLimit: part}}}
		run.JobID = uint32(id)
		j, err := node.NewJob(run)
		if err != nil {
			t.Fatal(err)
		}
		j.SwapPage(&meter.Page{})
		if mode == share.MPS {
			j.MPS.Store(&roster.MPSPlace{})
		}
		return &watch.Observation{
			Job: j, Sample: share.Sample{Time: time.Unix(1, 0)}, Meter: &meter.Reading{Busy: time.Second},
			Claim:  monitor.Claim{Host: monitor.Host{Known: true, PIDs: []int{id}}, MPS: mode == share.MPS, Metered: new(1.0), MeteredProcesses: 1},
			Uses:   []monitor.Use{{Busy: new(1.0), Processes: map[int]uint64{id: 1}}},
			Device: monitor.Device{Memory: map[int]uint64{1: 1, 2: 1}, ProcessBusy: map[int]float64{1: 0.5, 2: 0.5}},
		}
	}
	s := scene{observe(1, victim, 0.75), observe(2, neighbour, 0.25)}
	s.victim.Round = []*watch.Observation{s.victim, s.neighbour}
	return s
}

func (s scene) escape()  { s.neighbour.Claim.MeteredProcesses = 0 }
func (s scene) noUsage() { s.victim.Device.ProcessBusy = nil }

func TestSpeedBesideEachKindOfNeighbour(t *testing.T) {
	const slices, mps = share.Timeslice, share.MPS
	for name, c := range map[string]struct {
		victim, neighbour share.Mode
		change            func(scene)
		speed             float64
		who               suspect
	}{
		"scheduled": {slices, slices, func(s scene) { s.victim.Meter.Lost = 400 * time.Millisecond }, 0.6, suspect{share.CauseNotHeld, 2}},
		"escaped":   {slices, slices, scene.escape, 0.5, suspect{share.CauseNoInterposer, 2}},
		"escaped, with dear switches": {slices, slices, func(s scene) {
			s.escape()
			s.victim.Device.ProcessBusy, s.neighbour.Uses[0].Busy = map[int]float64{1: 0.45, 2: 0.45}, new(0.45)
		}, 0.45, suspect{share.CauseNoInterposer, 2}},
		"escaped, and idle": {slices, slices, func(s scene) {
			s.escape()
			s.neighbour.Uses[0].Busy, s.neighbour.Claim.Metered = new(0.0), nil
		}, 1, suspect{cause: share.CauseNotHeld}},
		"no word from NVML": {slices, slices, func(s scene) { s.escape(); s.noUsage() }, unknown, suspect{share.CauseNoInterposer, 2}},
		"too light to be harmed": {slices, slices, func(s scene) {
			s.escape()
			s.noUsage()
			s.victim.Meter.Busy = 200 * time.Millisecond
		}, 0.8, suspect{share.CauseNoInterposer, 2}},
		"a process of no job":   {slices, slices, func(s scene) { s.victim.Round = s.victim.Round[:1] }, 0.5, suspect{cause: share.CauseStranger}},
		"an MPS server":         {slices, mps, func(scene) {}, 0.5, suspect{share.CauseOtherMode, 2}},
		"MPS beside slices":     {mps, slices, func(scene) {}, 0.375, suspect{share.CauseOtherMode, 2}},
		"MPS within their caps": {mps, mps, func(s scene) { s.neighbour.Claim.MeteredProcesses = 4 }, 0.75, suspect{}},
		"MPS with a raised cap": {mps, mps, func(s scene) {
			s.neighbour.Job.Update(func(run *share.Run) { run.Allocations[0].ComputeLimit = 1 })
		}, 0.75 / 1.75, suspect{share.CauseOverCap, 2}},
		"another user's server":          {mps, mps, func(s scene) { s.neighbour.Job.MPS.Store(&roster.MPSPlace{Server: 1000}) }, 0.375, suspect{share.CauseOtherMode, 2}},
		"a client that left":             {mps, mps, func(s scene) { s.neighbour.Job.MPS.Store(&roster.MPSPlace{Outside: []int{2, 9}}) }, 0.375, suspect{share.CauseOtherMode, 2}},
		"MPS beside a process of no job": {mps, mps, func(s scene) { s.victim.Round = s.victim.Round[:1] }, 0.375, suspect{cause: share.CauseStranger}},
		"alone, and held by its own limit": {slices, slices, func(s scene) {
			s.victim.Round, s.victim.Device.ProcessBusy = s.victim.Round[:1], map[int]float64{1: 0.1}
			s.victim.Meter.Lost = 900 * time.Millisecond
		}, 0.75, suspect{}},
		"four coupled clients": {mps, mps, func(s scene) {
			s.neighbour.Claim.MeteredProcesses, s.neighbour.Meter.Coupled = 4, true
		}, 0.75 / 1.75, suspect{share.CauseOverCap, 2}},
	} {
		s := newScene(t, c.victim, c.neighbour)
		c.change(s)
		before := &watch.Observation{Sample: share.Sample{Time: time.Unix(0, 0)}, Meter: &meter.Reading{}}
		got, worked := measure(before, s.victim, 0.75)
		speed := float64(unknown)
		if got.speed != nil {
			speed = *got.speed
		}
		if !worked || math.Abs(speed-c.speed) > 1e-9 || got.suspect != c.who {
			t.Errorf("%s: speed %v, blaming %v", name, speed, got.suspect)
		}
	}
}

func TestOnlyTimeThatMustBeGivenBackIsAnOverrun(t *testing.T) {
	for _, c := range []struct{ limit, neighbourLost, want float64 }{{1, 0, 0}, {1, 0.5, 0}, {1, 0.9, 0.25}, {0.8, 0, 0.2}} {
		s := newScene(t, share.Timeslice, share.Timeslice)
		s.victim.Job.Update(func(run *share.Run) { run.Allocations[0].ComputeLimit = c.limit })
		s.neighbour.Meter.Lost = time.Duration(c.neighbourLost * float64(time.Second))
		before := &watch.Observation{Job: s.neighbour.Job, Sample: share.Sample{Time: time.Unix(0, 0)}, Meter: &meter.Reading{}}
		before.Round = []*watch.Observation{before}
		if got, _ := measure(before, s.victim, 0.75); math.Abs(got.overrun-c.want) > 1e-9 {
			t.Errorf("%+v: %v", c, got.overrun)
		}
	}
}

func TestOnlyALongOutageWithRivalsCounts(t *testing.T) {
	for _, c := range []struct {
		seconds, own, other float64
		counts              bool
	}{{60, 60, 60, true}, {3, 3, 3, false}, {60, 60, 0, false}, {60, 5, 60, false}} {
		s := newScene(t, share.Timeslice, share.Timeslice)
		s.victim.Outage, s.neighbour.Outage = watch.Outage{Seconds: c.seconds, Busy: c.own}, watch.Outage{Seconds: c.seconds, Busy: c.other}
		if got := duringOutage(s.victim, 0.75); (got != nil) != c.counts || got != nil && got.Got != nil {
			t.Errorf("%+v: %+v", c, got)
		}
	}
}
