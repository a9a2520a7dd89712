package node

import (
	"context"
	"errors"
	"math"
	"strings"
	"sync"
	"testing"
	"time"

	"cotenant/agent/api"
	"cotenant/agent/internal/roster"
	"cotenant/agent/jobdir"
	"cotenant/agent/share"
	"cotenant/agent/slurm"
	"cotenant/sandbox/emu"
)

var (
	errSlurmAway = errors.New("scontrol: Unable to contact slurm controller")
	underMPS     = share.Options{Mode: "mps"}
	noOptions    share.Options
)

func TestWhoIsRefused(t *testing.T) {
	r := newRig(t, emu.Spec{})
	r.cfg.Memory.ContextReserve = 12 << 30
	r.Reload(r.cfg)
	refuse := func(options share.Options, want string, gpus ...slurm.Holding) {
		t.Helper()
		id := r.submit(options, gpus...)
		if got := r.grant(id).Refusal; !strings.Contains(got, want) {
			t.Errorf("want %q, got %q", want, got)
		}
		r.end(id)
	}
	refuse(noOptions, "at least --gres=shard:2", shards(plainCard, 1))
	refuse(share.Options{Limit: "lots"}, "--gpu-limit", shards(plainCard, 2))
	refuse(share.Options{Mode: "mig"}, "not in MIG mode", shards(plainCard, 2))
	refuse(noOptions, "several GPUs", shards(plainCard, 2), shards(migCard, 2))
	refuse(noOptions, "does not know", shards(7, 2))
	owner := r.submit(noOptions, whole(plainCard))
	refuse(noOptions, "both whole and as shares", shards(plainCard, 2))
	r.end(owner)
	r.wantNothingLeft()
}

func TestJobsThatArriveTogetherAgreeOnTheMode(t *testing.T) {
	r := newRig(t, emu.Spec{})
	r.run()
	var ids []uint32
	for range 8 {
		ids = append(ids, r.allocate(shards(plainCard, 1)))
	}
	var hooks sync.WaitGroup
	for i, id := range ids {
		request := api.Request{Op: api.Prolog, JobID: id}
		if i == len(ids)/2 {
			request.Options = underMPS
		}
		for range 2 { // Each prolog comes twice.
			hooks.Go(func() { _, _ = r.Handle(t.Context(), api.Caller{Trusted: true}, request) })
		}
	}
	hooks.Wait()
	card := r.Status().GPUs[plainCard]
	for _, job := range card.Jobs {
		if string(job.Mode) != card.Mode {
			t.Errorf("job %d has %s on a card under %s", job.JobID, job.Mode, card.Mode)
		}
	}
	if len(card.Jobs) != len(ids) {
		t.Errorf("%d jobs run", len(card.Jobs))
	}
	r.awaitSamples(ids[0], 2)
	for _, id := range ids {
		hooks.Go(func() { r.end(id) })
	}
	hooks.Wait()
	r.stopLoops()
	r.wantNothingLeft()
}

func TestAStepDoesWhatAMissedPrologWouldHave(t *testing.T) {
	r := newRig(t, emu.Spec{})
	id := r.allocate(shards(plainCard, 2))
	must(t, errors.Join(r.dir(id).Create(), r.dir(id).WriteOptions(underMPS)))
	r.reconcileNow()
	if r.roster.Job(id) != nil {
		t.Error("a job with no step was adopted")
	}
	if grant := r.grant(id); grant.Mode != share.MPS {
		t.Errorf("%+v", grant)
	}
}

func TestALateEpilogSparesTheNextRun(t *testing.T) {
	r := newRig(t, emu.Spec{})
	id := r.submit(noOptions, shards(migCard, 4))
	r.slurm.edit(func(jobs map[uint32]slurm.Job) {
		job := jobs[id]
		job.Restart, job.GPUs = 1, []slurm.Holding{shards(migCard, 1)}
		jobs[id] = job
	})
	r.ask(api.Request{Op: api.Prolog, JobID: id, Restart: 1})
	r.ask(api.Request{Op: api.Epilog, JobID: id, Restart: 0})
	if run := r.record(id); run.Restart != 1 || run.Allocations[0].Count != 1 || len(r.footprint()) != 1 || r.openRuns() != 1 {
		t.Errorf("%+v, holding %v", run, r.footprint())
	}
	r.ask(api.Request{Op: api.Epilog, JobID: id, Restart: 1})
	r.wantNothingLeft()
}

func TestARunEndsWhenItsEpilogRanNotWhenTheAgentHeard(t *testing.T) {
	r := newRig(t, emu.Spec{})
	ended := time.Now().Add(-30 * time.Second).Truncate(time.Second)
	for name, hear := range map[string]func(id uint32){
		"by its request": func(id uint32) { r.ask(api.Request{Op: api.Epilog, JobID: id, Time: ended}) },
		"by its note, and a request that does not say": func(id uint32) {
			must(t, errors.Join(jobdir.Ending{JobID: id, Time: ended}.Leave(r.cfg.RunDir), r.dir(id).Remove()))
			r.ask(api.Request{Op: api.Epilog, JobID: id})
		},
	} {
		j := r.roster.Job(r.submit(noOptions, shards(plainCard, 2)))
		hear(j.JobID)
		if end := j.Record().End; end == nil || !end.Equal(ended) {
			t.Errorf("%s: %v, not %v", name, end, ended)
		}
	}
	r.wantNothingLeft()
}

func TestOnlyPrologsOnMIGCardsMustWait(t *testing.T) {
	r := newRig(t, emu.Spec{})
	r.reconcileNow()
	if jobdir.PrologMustWait(r.cfg.RunDir, "0") || !jobdir.PrologMustWait(r.cfg.RunDir, "0,1") {
		t.Error(r.awaitedGPUs())
	}
}

func TestAWholeGPUJobIsToldWhenItsSecondCardHasNoInstance(t *testing.T) {
	r := newRig(t, emu.Spec{})
	c := r.roster.Cards[migCard]
	profiles, err := c.MIGProfiles()
	must(t, err)
	for _, profile := range profiles {
		if profile.Slices == 8 {
			_, err = c.CreateGPUInstance(profile.ID, 0) // An admin's instance fills the card.
			must(t, err)
		}
	}
	id := r.submit(noOptions, whole(plainCard), whole(migCard))
	if grant, _ := r.dir(id).ReadGrant(); !strings.Contains(grant.Refusal, "has no instance") {
		t.Errorf("%+v", grant)
	}
}

func TestOneJobsTroubleIsNotTakenForSlurmsAbsence(t *testing.T) {
	r := newRig(t, emu.Spec{})
	stray, troubled := r.submit(underMPS, shards(plainCard, 2)), r.submit(noOptions, shards(migCard, 2))
	r.forgetInSlurm(stray)
	r.restart(r.loseRecords)
	r.slurm.fail("Job", errors.New("its name cannot be parsed"))
	var last reconciled
	for range 3 {
		r.reconcile(t.Context(), &last)
	}
	if audits := r.slurm.count("Active"); audits != 1 || r.hasLogged("Slurm cannot say") || !r.hasLogged("cannot be parsed") {
		t.Errorf("%d audits", audits)
	}
	if held := r.footprint(); len(held) != 1 || !r.dir(troubled).Exists() {
		t.Errorf("want the MIG instance and no MPS daemon, got %v", held)
	}
}

func TestABadStoredRowOrStateCostsOnlyItself(t *testing.T) {
	for name, spoil := range map[string]func(*share.Run){
		"no allocation":   func(run *share.Run) { run.Allocations = nil },
		"an unknown card": func(run *share.Run) { run.Allocations[0].GPUUUID = "GPU-gone" },
		"no memory limit": func(run *share.Run) { run.Allocations[0].MemoryLimit = nil },
		"no shards":       func(run *share.Run) { run.Allocations[0].CountPerGPU = 0 },
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, emu.Spec{})
			limited := share.Options{Mode: "mps", Limit: "30%"}
			spoilt, sound := r.submit(limited, shards(plainCard, 2)), r.submit(limited, shards(plainCard, 2))
			before := []terms{r.termsOf(spoilt), r.termsOf(sound)}
			run := r.record(spoilt)
			spoil(&run)
			r.roster.Tasks.Wait()
			must(t, errors.Join(r.Store.SaveRun(t.Context(), &run), r.Store.SaveState(t.Context(), "waiters", []byte(`[null, 7`))))
			r.restart(r.loseKeptTerms)
			r.reconcileNow()
			r.wantTerms(spoilt, before[0])
			r.wantTerms(sound, before[1])
			if r.openRuns() != 2 {
				t.Errorf("%d records are open", r.openRuns())
			}
		})
	}
}

func TestAStoredLimitThatHasRottedIsNotEnforced(t *testing.T) {
	r := newRig(t, emu.Spec{})
	id := r.submit(noOptions, shards(plainCard, 2))
	before, run := r.termsOf(id), r.record(id)
	run.Allocations[0].MemoryLimit, run.Usage.Seconds = new(*run.Allocations[0].MemoryLimit^(1<<34)), 42
	run.AddNote(share.NoteMode, "a later note.")
	must(t, r.Store.SaveRun(t.Context(), &run))
	r.restart(func() {})
	r.wantTerms(id, before)
	if !r.hasNote(id, "a later note") || r.record(id).Usage.Seconds != 42 {
		t.Errorf("its history is lost: %+v", r.record(id))
	}
}

func TestAJobWhoseFolderWasRemovedIsTold(t *testing.T) {
	r := newRig(t, emu.Spec{})
	id := r.submit(noOptions, shards(plainCard, 2))
	r.restart(func() { must(t, r.dir(id).Remove()) })
	r.reconcileNow()
	if !r.hasNote(id, "did not watch") {
		t.Error(r.record(id).Notes)
	}
}

func TestARecordThatCannotBeStoredBlocksNoOther(t *testing.T) {
	r := newRig(t, emu.Spec{})
	bad := r.submit(noOptions, shards(plainCard, 2))
	r.roster.Job(bad).Update(func(run *share.Run) { run.Usage.Seconds = math.NaN() })
	r.end(bad)
	r.submit(noOptions, shards(plainCard, 2))
	if r.openRuns() != 2 || !r.hasLogged("record is lost") {
		t.Errorf("%d records are open", r.openRuns())
	}
}

func TestWhatGrowingTellsTheJob(t *testing.T) {
	for failing, want := range map[string]string{
		"":          "sent it back to the queue with --gres=shard:4",
		"MayChange": "does not let its owner change it",
		"MayResize": "did not restart the job",
		"Requeue":   "did not restart the job",
		"Resize":    "restarts at its old size",
		"Update":    "sent it back to the queue with --gres=shard:4",
	} {
		t.Run(failing, func(t *testing.T) {
			r := newRig(t, emu.Spec{})
			id := r.submit(share.Options{Grow: true}, shards(plainCard, 2))
			r.roster.Job(id).Update(func(run *share.Run) { run.Usage.Kernels = &share.Kernels{Refusals: 1, LargestRefused: 35 << 30} })
			r.slurm.fail(failing, errors.New("denied"))
			ctx, cancel := context.WithCancel(t.Context())
			defer cancel()
			lines := r.stepEnd(ctx, api.Caller{}, api.Request{JobID: id, Batch: true, Failed: true}).Lines
			if len(lines) != 1 || !strings.Contains(lines[0], want) {
				t.Error(lines)
			}
		})
	}
}

func TestAPrivateShmMeansTimeSlices(t *testing.T) {
	r := newRig(t, emu.Spec{})
	r.slurm.privateShm = "job_container.conf"
	id := r.submit(underMPS, shards(plainCard, 2))
	grant, a := r.grant(id), r.record(id).Allocations[0]
	if grant.Mode != share.Timeslice || !strings.Contains(grant.Warning, "/dev/shm") || grant.Preload == "" || len(r.footprint()) > 0 {
		t.Errorf("%+v", grant)
	}
	if a.Cap != share.Elastic || a.ComputeLimit != 1 || a.ThreadPercent != nil {
		t.Errorf("%+v", a)
	}
}

func TestAMachineWhoseCoresAreUnknown(t *testing.T) {
	r := newRig(t, emu.Spec{})
	r.restart(func() { r.topology = nil })
	r.run()
	id := r.submit(noOptions, shards(plainCard, 2))
	r.awaitSamples(id, 2)
	r.awaitSamples(r.submit(noOptions, whole(migCard)), 2)
	if grant := r.grant(id); grant.Mode != share.Timeslice || len(grant.CPUs) > 0 || r.roster.Job(id).Stage() != roster.Running {
		t.Errorf("%+v", grant)
	}
}

func TestTheDefaultContextReserveSuitsTheCard(t *testing.T) {
	for model, want := range map[string]uint64{"a100-80gb": 512 * share.MiB, "h100-80gb": 768 * share.MiB} {
		t.Run(model, func(t *testing.T) {
			r := newRig(t, emu.Spec{Model: model})
			j := r.roster.Job(r.submit(noOptions, shards(plainCard, 2)))
			if got := *j.Allocation().MemoryLimit; got != j.Card().Memory(want).Limit(2, 8) {
				t.Errorf("the limit is %s", share.FormatSize(got))
			}
		})
	}
}
