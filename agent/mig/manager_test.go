package mig_test

import (
	"errors"
	"strconv"
	"strings"
	"testing"
	"time"

	"cotenant/agent/mig"
	"cotenant/agent/mig/migtest"
)

func TestAcquireAndReleaseAreIdempotent(t *testing.T) {
	r := newRig(t, mig.Options{})
	first := r.acquire("a", 3)
	r.restart()
	if again := r.acquire("a", 3); again != first || first.Slices != 4 {
		t.Errorf("got %+v and then %+v", first, again)
	}
	if _, err := r.Acquire("a", 8); err == nil {
		t.Error("a request for the whole GPU was answered with half")
	}
	must(t, r.Release("a"))
	must(t, r.Release("a"))
	r.wantStates()
}

func TestEighthShardHasNoRoom(t *testing.T) {
	r := newRig(t, mig.Options{})
	for i := range 7 {
		r.acquire(strconv.Itoa(i), 1)
	}
	if _, err := r.Acquire("eighth", 1); !errors.Is(err, mig.ErrNoRoom) || len(r.Fits()) > 0 {
		t.Fatalf("got %v, and %v fits", err, r.Fits())
	}
	must(t, r.Release("3"))
	r.acquire("eighth", 1)
}

func TestLastResort(t *testing.T) {
	for _, allowed := range []bool{false, true} {
		r := newRig(t, mig.Options{LastResort: allowed})
		for _, owner := range []string{"a", "b", "c"} {
			if got := r.acquire(owner, 2); got.LastResort || got.Profile != "2g.20gb" {
				t.Errorf("with room to spare: %+v", got)
			}
		}
		got, err := r.Acquire("d", 2)
		if allowed && (!got.LastResort || got.Profile != "1g.20gb") {
			t.Errorf("got %+v, %v", got, err)
		}
		var noRoom *mig.NoRoomError
		if !allowed && (!errors.As(err, &noRoom) || !strings.Contains(err.Error(), "2g.20gb (shard:2): only 1g.10gb (shard:1) fits")) {
			t.Errorf("got %+v, %v", got, err)
		}
	}
}

func TestWholeGPUJobGetsTheLargestThatFits(t *testing.T) {
	r := newRig(t, mig.Options{})
	if got, err := r.AcquireLargest("a"); got.Profile != "7g.80gb" {
		t.Errorf("on an empty GPU: %+v, %v", got, err)
	}
	must(t, r.Release("a"))
	r.intrude(20, 6)
	if got, err := r.AcquireLargest("b"); got.Profile != "4g.40gb" {
		t.Errorf("beside a foreign instance: %+v, %v", got, err)
	}
}

func TestIdleInstancesAreReusedMergedSplitAndExpired(t *testing.T) {
	r := newRig(t, mig.Options{KeepIdle: time.Minute})
	first := r.acquire("a", 2)
	r.acquire("b", 4)
	must(t, r.Reconcile(nil))
	r.wantStates(mig.Idle, mig.Idle)
	if got := r.acquire("c", 2); got.UUID != first.UUID || got.Owner != "c" {
		t.Errorf("got %+v, want %s again", got, first.UUID)
	}
	must(t, r.Release("c"))
	r.acquire("merged", 8)
	r.wantStates(mig.Active)
	must(t, r.Release("merged"))
	r.acquire("split", 1)
	must(t, r.Release("split"))
	must(t, r.Reconcile(nil))
	r.wantStates(mig.Idle)
	r.now = r.now.Add(time.Minute)
	must(t, r.Reconcile(nil))
	r.wantStates()
}

func TestInstanceWithAProcessIsNeverPassedOn(t *testing.T) {
	r := newRig(t, mig.Options{KeepIdle: time.Minute})
	left, joined := r.acquire("a", 1), r.acquire("b", 1)
	r.gpu.busy[left.UUID] = true
	if err := r.Release("a"); !errors.Is(err, mig.ErrStuck) {
		t.Errorf("got %v", err)
	}
	must(t, r.Release("b"))
	r.gpu.busy[joined.UUID] = true
	if got := r.acquire("c", 1); r.gpu.busy[got.UUID] {
		t.Errorf("got %+v, which has a process", got)
	}
}

func TestThreeRefusalsAreWaitedOut(t *testing.T) {
	r := newRig(t, mig.Options{})
	r.acquire("a", 1)
	r.gpu.refusals = 3
	must(t, r.Release("a"))
	r.wantStates()
}

func TestPermanentRefusalWithholdsTheSlice(t *testing.T) {
	r := newRig(t, mig.Options{})
	r.acquire("neighbour", 4)
	r.acquire("a", 4)
	r.gpu.refusals = 1000
	began := r.now
	if err := r.Release("a"); !errors.Is(err, mig.ErrStuck) || r.gpu.destroys > 5 || r.now.Sub(began) > time.Second/2 {
		t.Fatalf("%v after %d tries and %v", err, r.gpu.destroys, r.now.Sub(began))
	}
	r.restart()
	must(t, r.Reconcile([]string{"neighbour"}))
	r.wantStates(mig.Active, mig.Stuck)
	if _, err := r.Acquire("b", 1); !errors.Is(err, mig.ErrNoRoom) {
		t.Errorf("the stuck slices were not withheld: %v", err)
	}
	r.gpu.refusals = 0
	r.acquire("b", 4)
	r.wantStates(mig.Active, mig.Active)
}

func TestCrashAtEveryStep(t *testing.T) {
	for _, live := range [][]string{nil, {"a"}} {
		step := 1
		for ; ; step++ {
			r := newRig(t, mig.Options{CapabilityDir: t.TempDir()})
			foreign := r.intrude(19, 0)
			if !r.crashes(step, func() { r.acquire("a", 2); must(t, r.Release("a")) }) {
				break
			}
			must(t, r.Reconcile(live))
			if live != nil {
				r.acquire("a", 2)
				must(t, r.Reconcile(live))
				r.wantStates(mig.Foreign, mig.Active)
				must(t, r.Release("a"))
			}
			r.wantStates(mig.Foreign)
			if r.gpu.partitions[0] != foreign {
				t.Errorf("step %d: the foreign instance became %+v", step, r.gpu.partitions[0])
			}
		}
		if step < 12 {
			t.Errorf("only %d steps were tried", step)
		}
	}
}

func TestLookAlikesAreNotAdopted(t *testing.T) {
	t.Run("after a reboot", func(t *testing.T) {
		r := newRig(t, mig.Options{BootID: "first"})
		r.acquire("a", 1)
		r.options.BootID = "second"
		r.restart()
		must(t, r.Reconcile(nil))
		r.wantStates(mig.Foreign)
	})
	t.Run("with the same id, place and UUID", func(t *testing.T) {
		r := newRig(t, mig.Options{CapabilityDir: t.TempDir()})
		ours := r.acquire("a", 1)
		must(t, r.gpu.DestroyPartition(ours.GPUInstance))
		r.intrude(ours.ProfileID, ours.Start)
		must(t, r.Reconcile([]string{"a"}))
		r.wantStates(mig.Foreign, mig.Lost)
		must(t, r.Release("a"))
		r.wantStates(mig.Foreign)
	})
	t.Run("in use where we only meant to create one", func(t *testing.T) {
		r := newRig(t, mig.Options{})
		r.crashes(2, func() { r.acquire("a", 8) })
		r.gpu.busy[r.intrude(0, 0).UUID] = true
		must(t, r.Reconcile([]string{"a"}))
		r.wantStates(mig.Foreign)
	})
}

func TestLostInstanceIsMadeAgain(t *testing.T) {
	r := newRig(t, mig.Options{})
	must(t, r.gpu.DestroyPartition(r.acquire("a", 1).GPUInstance))
	r.acquire("b", 1)
	r.wantStates(mig.Active, mig.Lost)
	r.acquire("a", 1)
	r.wantStates(mig.Active, mig.Active)
}

func TestPlacementThatTheDriverRefusesIsSkipped(t *testing.T) {
	r := newRig(t, mig.Options{})
	r.gpu.refuseStart = map[int]bool{4: true}
	if got := r.acquire("a", 4); got.Start != 0 {
		t.Errorf("got %+v", got)
	}
	if _, err := r.Acquire("b", 4); !errors.Is(err, mig.ErrNoRoom) {
		t.Errorf("got %v", err)
	}
	r.wantStates(mig.Active)
}

func TestFailuresLeaveNothingBehind(t *testing.T) {
	r := newRig(t, mig.Options{})
	r.gpu.diskFull = true
	if _, err := r.Acquire("a", 1); !errors.Is(err, errDiskFull) {
		t.Errorf("got %v", err)
	}
	r.wantStates()
	r.gpu.diskFull, r.gpu.noCompute = false, true
	if _, err := r.Acquire("a", 1); err == nil || errors.Is(err, mig.ErrNoRoom) {
		t.Errorf("got %v", err)
	}
	r.wantStates()
}

func TestUnreadableJournalIsRefused(t *testing.T) {
	for saved, want := range map[string]string{`{"version":1,"rec`: "damaged", `{"version":2}`: "version 2"} {
		gpu := &machine{saved: []byte(saved)}
		if _, err := mig.NewManager(gpu, gpu, mig.Options{}); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v", saved, err)
		}
	}
}

func TestSizesComeFromTheProfiles(t *testing.T) {
	sizes := geometry(t, migtest.A30(), true).Sizes()
	if len(sizes) != 3 || sizes[2] != (mig.Size{Slices: 4, Profile: "4g.24gb", MemoryBytes: 24000 << 20}) {
		t.Errorf("got %+v", sizes)
	}
}
