package timeslice_test

import (
	"fmt"
	"path/filepath"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"cotenant/agent/timeslice"
	"cotenant/agent/timeslice/sim"
	"cotenant/sandbox/bench/rig"
	"cotenant/sandbox/emu/emutest"
)

func newRig(t *testing.T, policy timeslice.Policy) *rig.Rig {
	t.Helper()
	r, err := rig.New(filepath.Dir(emutest.Product(t, "libcotenant_interposer.so")), policy)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		if err := r.Close(); err != nil {
			t.Error(err)
		}
	})
	r.Schedule()
	return r
}

func start(t *testing.T, r *rig.Rig, terms sim.Job) *rig.Job {
	t.Helper()
	job, err := r.Start(terms)
	if err != nil {
		t.Fatal(err)
	}
	return job
}

// await watches second after second until one is as it should be, since a loaded machine can spoil any one.
func await(t *testing.T, r *rig.Rig, what string, good func([]rig.Use) bool) {
	t.Helper()
	var seen string
	for range 30 {
		uses, err := r.Watch(time.Second)
		if err != nil {
			t.Fatal(err)
		}
		if good(uses) {
			return
		}
		seen = fmt.Sprintf("%+.2f", uses)
	}
	t.Fatalf("never saw %s; last saw %s", what, seen)
}

func near(got, want float64) bool { return got > want-0.08 && got < want+0.08 }

// A fixed cap wastes a GPU that has room to spare.
func TestAShareIsElasticAndOutlastsItsNeighbour(t *testing.T) {
	for _, signal := range []syscall.Signal{syscall.SIGSTOP, syscall.SIGKILL} {
		t.Run(signal.String(), func(t *testing.T) {
			t.Parallel()
			r := newRig(t, nil)
			start(t, r, queueing(0.25, 5*ms))
			alone := func(uses []rig.Use) bool { return near(uses[0].Busy, 1) && near(uses[0].Metered, 1) }
			await(t, r, "the whole GPU for a lone job", alone)
			neighbour := start(t, r, queueing(0.75, ms))
			await(t, r, "25/75", func(uses []rig.Use) bool {
				return near(uses[0].Busy, 0.25) && near(uses[0].Metered, 0.25) && near(uses[0].Waited, 0.75) && near(uses[1].Busy, 0.75)
			})
			if err := neighbour.Process.Signal(signal); err != nil {
				t.Fatal(err)
			}
			await(t, r, "the whole GPU again", alone)
		})
	}
}

// Exporters that read the device credit every tenant with all of its use.
func TestAnIdleTenantIsNotCreditedWithItsNeighboursWork(t *testing.T) {
	t.Parallel()
	r := newRig(t, nil)
	start(t, r, syncing(0.5, 40*ms, 10*ms))
	start(t, r, syncing(0.5, ms, time.Hour))
	await(t, r, "80% and nothing", func(uses []rig.Use) bool { return near(uses[0].Metered, 0.8) && uses[1].Metered == 0 })
}

func TestALimitHoldsForAnyJobUntilItIsRemoved(t *testing.T) {
	t.Parallel()
	r := newRig(t, nil)
	start(t, r, limited(queueing(0.25, 2*ms), 0.4))
	gets := func(part float64) func([]rig.Use) bool {
		return func(uses []rig.Use) bool { return near(uses[0].Busy, part) }
	}
	await(t, r, "the limit", gets(0.4))
	r.Scheduler.Remove("0")
	await(t, r, "a free job", gets(1))

	r = newRig(t, nil)
	collective := limited(queueing(0.25, 2*ms), 0.4)
	collective.Collective = true
	start(t, r, collective)
	await(t, r, "the limit of a job that spans nodes", gets(0.4))
}

func TestNeighboursThatOnceEscapedAreHeld(t *testing.T) {
	t.Parallel()
	plain := sim.Neighbour{Share: 0.25, Nodes: 1, Processes: 1, Threads: 1, Streams: 1, Kernel: 5 * ms}
	for name, change := range map[string]func(*sim.Neighbour){
		"threads":           func(n *sim.Neighbour) { n.Threads, n.Kernel, n.SyncEvery = 16, 20*ms, 1 },
		"destroyed streams": func(n *sim.Neighbour) { n.TempStreams = true },
		"blocking copies":   func(n *sim.Neighbour) { n.SyncEvery, n.BlockingCopy = 20, true },
		"nodes and streams": func(n *sim.Neighbour) { n.Nodes, n.Streams, n.Kernel = 2, 2, 200*us },
	} {
		t.Run(name, func(t *testing.T) {
			r, neighbour := newRig(t, nil), plain
			change(&neighbour)
			if _, err := r.StartNeighbour(neighbour, 0, rig.Collective{}); err != nil {
				t.Fatal(err)
			}
			start(t, r, queueing(0.75, 2*ms))
			await(t, r, "the shares", func(uses []rig.Use) bool { return near(uses[0].Busy, 0.25) && near(uses[1].Busy, 0.72) })
		})
	}
}

// favouring asks a lone job to ring. With no quota, it is otherwise looked at only once a second.
type favouring struct{ steps atomic.Int64 }

func (f *favouring) Step(_ time.Duration, jobs []timeslice.Job) []timeslice.Verdict {
	f.steps.Add(1)
	verdicts := make([]timeslice.Verdict, len(jobs))
	for i := range verdicts {
		verdicts[i].Favoured = true
	}
	return verdicts
}

func TestAFavouredJobThatFallsIdleBringsOnAStep(t *testing.T) {
	t.Parallel()
	policy := &favouring{}
	r := newRig(t, policy)
	start(t, r, syncing(0.5, 5*ms, 20*ms))
	await(t, r, "steps between the ticks", func([]rig.Use) bool { return policy.steps.Swap(0) > 15 })
}
