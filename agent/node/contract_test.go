package node

import (
	"fmt"
	"os"
	"reflect"
	"slices"
	"testing"
	"time"

	"cotenant/agent/api"
	"cotenant/agent/share"
	"cotenant/agent/slurm"
	"cotenant/sandbox/emu"
)

// modeCases says how a job comes by each mode.
var modeCases = map[share.Mode]struct {
	options share.Options
	gpu     slurm.Holding
	holds   bool // The mode keeps something outside the job's folder.
}{
	share.Whole:     {gpu: whole(plainCard)},
	share.Timeslice: {options: share.Options{Mode: "timeslice", Limit: "30%", Grow: true}, gpu: shards(plainCard, 2)},
	share.MPS:       {options: share.Options{Mode: "mps", Limit: "30%", Interposer: "off"}, gpu: shards(plainCard, 2), holds: true},
	share.Guest:     {options: share.Options{Guest: "10G"}, gpu: asGuest},
	share.MIG:       {options: share.Options{Grow: true}, gpu: shards(migCard, 2), holds: true},
}

// eachMode runs a test with one running job, for every enforcer that is wired.
func eachMode(t *testing.T, test func(t *testing.T, r *rig, id uint32)) {
	for mode, c := range modeCases {
		t.Run(string(mode), func(t *testing.T) {
			r := newRig(t, emu.Spec{})
			r.cfg.Interposer.WholeGPUs = true // A whole-GPU job then has a grant too.
			r.Reload(r.cfg)
			for wired := range r.modes {
				if _, ok := modeCases[wired]; !ok {
					t.Fatalf("add %s to modeCases", wired)
				}
			}
			id := r.submit(c.options, c.gpu)
			if got := r.grant(id); got.Mode != mode || got.Refusal != "" || (len(r.footprint()) > 0) != c.holds {
				t.Fatalf("granted %+v, holding %v", got, r.footprint())
			}
			test(t, r, id)
		})
	}
}

// terms is all that must stay the same for as long as a job runs.
type terms struct {
	Grant      share.Grant
	Request    share.Request
	Allocation share.Allocation
	Footprint  []string
}

func (r *rig) termsOf(id uint32) terms {
	run := r.record(id)
	run.Allocations[0].Reason = ""
	return terms{r.grant(id), run.Request, run.Allocations[0], r.footprint()}
}

func (r *rig) wantTerms(id uint32, want terms) {
	r.t.Helper()
	if got := r.termsOf(id); !reflect.DeepEqual(got, want) {
		r.t.Errorf("the job had\n%+v\nand now has\n%+v", want, got)
	}
}

func TestAcquiringTwiceChangesNothing(t *testing.T) {
	eachMode(t, func(t *testing.T, r *rig, id uint32) {
		before := r.termsOf(id)
		again, err := r.enforce(t.Context(), r.roster.Job(id))
		if err != nil || !reflect.DeepEqual(again, before.Grant) {
			t.Errorf("%+v, %v", again, err)
		}
		r.wantTerms(id, before)
		r.end(id)
		r.wantNothingLeft()
	})
}

func TestReleasingTwiceDoesNoHarm(t *testing.T) {
	eachMode(t, func(t *testing.T, r *rig, id uint32) {
		j := r.roster.Job(id)
		for range 2 {
			must(t, r.modes.For(j).Release(t.Context(), j))
			if held := r.footprint(); len(held) > 0 {
				t.Error(held)
			}
		}
	})
}

func TestReleasingOneJobSparesItsNeighbour(t *testing.T) {
	eachMode(t, func(_ *testing.T, r *rig, id uint32) {
		before := r.termsOf(id)
		c := modeCases[before.Grant.Mode]
		neighbour := r.submit(c.options, c.gpu)
		r.end(neighbour)
		r.reconcileNow()
		r.wantTerms(id, before)
	})
}

func TestAJobKeepsItsTermsAcrossARestart(t *testing.T) {
	eachMode(t, func(_ *testing.T, r *rig, id uint32) {
		before := r.termsOf(id)
		r.restart(func() { r.cfg.Memory.ContextReserve = 64 << 20 })
		r.reconcileNow()
		r.wantTerms(id, before)
		r.end(id)
		r.wantNothingLeft()
	})
}

func TestAJobKeepsItsTermsWhenItsRecordIsLost(t *testing.T) {
	eachMode(t, func(_ *testing.T, r *rig, id uint32) {
		before := r.termsOf(id)
		// Either record is enough, with no word from Slurm and under other settings.
		r.slurm.fail("Job", errSlurmAway)
		reserve := r.cfg.Memory.ContextReserve
		r.cfg.Memory.ContextReserve = 64 << 20
		for _, lose := range []func(){r.loseDatabase, r.loseKeptTerms} {
			r.restart(lose)
			r.wantTerms(id, before)
		}
		r.slurm.fail("Job", nil)
		r.cfg.Memory.ContextReserve = reserve
		r.restart(r.loseRecords)
		r.reconcileNow()
		r.wantTerms(id, before)
		r.end(id)
		r.wantNothingLeft()
	})
}

// The database has missed the end of one run and the start of the next, as it does on a full disk.
func TestARequeuedJobIsNotGivenItsEarlierRunsTerms(t *testing.T) {
	eachMode(t, func(t *testing.T, r *rig, id uint32) {
		earlier := r.record(id)
		r.slurm.edit(func(jobs map[uint32]slurm.Job) {
			job := jobs[id]
			job.Restart, job.GPUs = 1, slices.Clone(job.GPUs)
			if job.HoldsShare() {
				job.GPUs[0].Count *= 2
			}
			jobs[id] = job
		})
		r.ask(api.Request{Op: api.Prolog, JobID: id, Restart: 1, Options: modeCases[earlier.Allocations[0].Mode].options})
		before := r.termsOf(id)
		r.restart(r.loseDatabase)
		must(t, r.Store.SaveRun(t.Context(), &earlier))
		r.restart(func() {})
		r.reconcileNow()
		r.wantTerms(id, before)
		if restart, open := r.record(id).Restart, r.openRuns(); restart != 1 || open != 1 {
			t.Errorf("it has the record of run %d, and %d records are open", restart, open)
		}
	})
}

func TestARunThatHasEndedIsNotPickedUpByItsFolder(t *testing.T) {
	eachMode(t, func(t *testing.T, r *rig, id uint32) {
		r.endRun(t.Context(), r.roster.Job(id), time.Now()) // The agent dies before it removes the folder.
		r.restart(func() {})
		if r.roster.Job(id) != nil || r.openRuns() > 0 {
			t.Error("the run was opened again")
		}
	})
}

func TestAJobIsPickedUpWhenItsFolderTakesNoNewFile(t *testing.T) {
	eachMode(t, func(t *testing.T, r *rig, id uint32) {
		before := r.termsOf(id)
		r.restart(func() {
			for _, draft := range []string{"grant", "run", "options"} {
				must(t, os.Mkdir(fmt.Sprintf("%s/%s.%d", r.dir(id), draft, os.Getpid()), 0o700))
			}
		})
		r.wantTerms(id, before)
	})
}

func TestNothingGoesWhileSlurmIsAwayAndAllOnceItSaysSo(t *testing.T) {
	for name, meanwhile := range map[string]func(*rig){"recorded": func(*rig) {}, "record lost": (*rig).loseRecords} {
		t.Run(name, func(t *testing.T) {
			eachMode(t, func(t *testing.T, r *rig, id uint32) {
				held := r.footprint()
				r.forgetInSlurm(id)
				r.slurm.fail("Active", errSlurmAway)
				r.restart(func() { meanwhile(r) })
				r.reconcileNow()
				if !slices.Equal(r.footprint(), held) || !r.dir(id).Exists() {
					t.Errorf("it held %v, and now %v", held, r.footprint())
				}
				r.slurm.fail("Active", nil)
				r.reconcileNow()
				r.wantNothingLeft()
			})
		})
	}
}
