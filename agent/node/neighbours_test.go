package node

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"cotenant/agent/api"
	"cotenant/agent/share"
	"cotenant/sandbox/emu"
)

// saturate keeps the GPU busy whatever else the machine does, since the host is needed only twice a second.
const saturate = "--kernel=5ms --burst=500ms busy=1h"

func TestAJobHearsOfANeighbourThatWasNotHeld(t *testing.T) {
	timeslice, mps := share.Options{Mode: "timeslice"}, share.Options{Mode: "mps"}
	for name, c := range map[string]struct {
		victim, neighbour share.Options
		prefix            string
		processes         int
		cause             share.Cause
	}{
		"no interposer":      {timeslice, share.Options{Mode: "timeslice", Interposer: "off"}, "", 1, share.CauseNoInterposer},
		"an escaped process": {timeslice, timeslice, "LD_PRELOAD=", 1, share.CauseNoInterposer},
		"an MPS server":      {timeslice, mps, "", 1, share.CauseOtherMode},
		"outside the server": {mps, mps, "CUDA_MPS_PIPE_DIRECTORY=/nonexistent", 1, share.CauseOtherMode},
		"over its MPS cap":   {mps, share.Options{Mode: "mps", Interposer: "off"}, "", 4, share.CauseOverCap},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, emu.Spec{})
			r.cfg.SampleInterval = 250 * time.Millisecond // NVML has no use by process for much less.
			r.cfg.Interposer.JobMayDisable = true
			r.Reload(r.cfg)
			r.run()
			neighbour := r.submit(c.neighbour, shards(plainCard, 2))
			for range c.processes {
				r.task(neighbour, c.prefix, "info", saturate)
			}
			victim := r.submit(c.victim, shards(plainCard, 6))
			r.task(victim, "", "info", saturate)
			r.await("the job to be told", func() bool {
				return r.hasNote(victim, fmt.Sprintf("75%% of the GPU was not in force: a neighbour, job %d,", neighbour))
			})
			short := r.record(victim).Usage.Shortfall
			if short.Cause != c.cause || short.Got == nil || short.Got.Mean < 0.3 || short.Got.Mean > 0.71 {
				t.Errorf("%+v at %+v", short, short.Got)
			}
			if c.cause == share.CauseNoInterposer {
				r.await("the wait not to count as busy time", func() bool { return r.record(victim).Usage.GPUBusy.Mean < 0.6 })
			}
			if card := r.Status().GPUs[plainCard]; card.Shortfalls == 0 || card.ShortfallSeconds == 0 {
				t.Errorf("%+v", card)
			}
			if c.cause == share.CauseOverCap {
				r.await("the neighbour to hear of its cap", func() bool { return r.hasNote(neighbour, "applied to each of its processes") })
			}
			if lines := r.ask(api.Request{Op: api.StepEnd, JobID: victim, Batch: true}).Lines; !strings.Contains(fmt.Sprint(lines), "where it was promised") {
				t.Error(lines)
			}
		})
	}
}

func TestAJobWithNoMeterHearsOfANeighbourOverItsCap(t *testing.T) {
	r := newRig(t, emu.Spec{})
	r.cfg.Interposer.JobMayDisable = true
	r.Reload(r.cfg)
	r.run()
	bare := share.Options{Mode: "mps", Interposer: "off"}
	neighbour, victim := r.submit(bare, shards(plainCard, 2)), r.submit(bare, shards(plainCard, 6))
	r.task(victim, "", "info", "")
	r.task(neighbour, "", "info", "")
	r.task(neighbour, "", "info", "")
	r.await("the job to be told", func() bool { return r.hasNote(victim, fmt.Sprintf("job %d, was not held to its cap", neighbour)) })
}

func TestAJobThatUsesUpAServersClientsIsNamed(t *testing.T) {
	r := newRig(t, emu.Spec{Driver: "580", Settings: emu.Settings{ContextBytes: 64 * share.MiB}})
	r.cfg.Memory.ContextReserve = 64 << 20
	r.Reload(r.cfg)
	r.run()
	mps := share.Options{Mode: "mps"}
	crowd, victim := r.submit(mps, shards(plainCard, 2)), r.submit(mps, shards(plainCard, 6))
	grow := func(processes int) {
		for range processes {
			r.task(crowd, "", "info", "")
		}
		r.awaitSamples(crowd, 3)
	}
	r.task(victim, "", "info", "")
	if grow(20); len(r.record(crowd).Notes) > 0 {
		t.Errorf("with room to spare: %v", r.record(crowd).Notes)
	}
	grow(20)
	r.await("the job to be told", func() bool { return r.hasNote(crowd, "more than its part, which is 12") })
	if notes := r.record(victim).Notes; len(notes) > 0 {
		t.Errorf("before any can be refused: %v", notes)
	}
	grow(7)
	r.await("the neighbour to be told", func() bool {
		return r.hasNote(victim, fmt.Sprintf("job %d, had more than its part of the server's 48", crowd))
	})
}
