package node

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"cotenant/agent/api"
	"cotenant/agent/internal/policy"
	"cotenant/agent/internal/roster"
	"cotenant/agent/jobdir"
	"cotenant/agent/share"
	"cotenant/sandbox/emu"
	"cotenant/sandbox/emu/emutest"
)

var hopper = emu.Spec{Model: "h100-80gb"}

func TestADamagedJournalCostsOnlyItsCard(t *testing.T) {
	r := newRig(t, emu.Spec{})
	running, elsewhere := r.submit(noOptions, shards(migCard, 2)), r.submit(noOptions, shards(otherMIGCard, 2))
	before := []terms{r.termsOf(running), r.termsOf(elsewhere)}
	journal := filepath.Join(r.cfg.RunDir, r.roster.Cards[migCard].UUID+".mig")
	records, err := os.ReadFile(journal)
	must(t, err)
	r.restart(func() { must(t, os.WriteFile(journal, records[:len(records)/2], 0o600)) })
	r.reconcileNow()

	r.wantTerms(elsewhere, before[1])
	grant := r.grant(running)
	if grant.Device != before[0].Grant.Device || !strings.Contains(grant.Warning, "damaged") || len(grant.InstanceFiles) == 0 {
		t.Errorf("a step of the running job gets %+v", grant)
	}
	for _, file := range grant.InstanceFiles {
		if _, err := os.Stat(file); err != nil {
			t.Errorf("the running job has lost its instance: %v", err)
		}
	}
	if !r.hasNote(running, "did not watch") {
		t.Error("the running job is not told")
	}
	r.wantOnlyOneCardOut("damaged")

	must(t, os.WriteFile(journal, records, 0o600))
	r.reconcileNow()
	r.wantTerms(running, before[0])
}

func TestAFailingDriverCostsOnlyItsCard(t *testing.T) {
	r := newRig(t, emu.Spec{})
	r.restart(func() { r.onceOpen = func() { must(t, r.machine.LoseGPU(migCard)) } })
	r.wantOnlyOneCardOut("cannot be managed")
	r.restart(func() {})
	r.wantOnlyOneCardOut("would not open")
}

func TestAGPUThatCannotBeOpened(t *testing.T) {
	r := newRig(t, emu.Spec{})
	running := r.submit(noOptions, shards(plainCard, 2))
	before := r.grant(running)
	r.restart(func() { must(t, r.machine.LoseGPU(plainCard)) })
	r.reconcileNow()
	if grant := r.grant(running); grant.Device != before.Device || !strings.Contains(grant.Warning, "would not open") {
		t.Errorf("a step of the running job gets %+v", grant)
	}
	// The plugin could not check that the GPU is hidden, so device 0 might be that one.
	if grant := r.grant(r.submit(noOptions, shards(migCard, 2))); grant.Mode != share.MIG || grant.Numbered {
		t.Errorf("a job on another card gets %+v", grant)
	}
	r.submit(noOptions, whole(plainCard))
	if r.slurm.count("Drain") > 0 {
		t.Error("the node was drained before any job was refused")
	}
	r.submit(noOptions, shards(plainCard, 2))
	if r.slurm.count("Drain") != 1 {
		t.Error("the node goes on taking jobs that it must refuse")
	}
}

func TestAHungMPSDaemonHoldsUpNeitherTheStartNorOtherJobs(t *testing.T) {
	r := newRig(t, emu.Spec{})
	stuck, spared := r.submit(underMPS, shards(plainCard, 2)), r.submit(noOptions, shards(migCard, 2))
	before := r.termsOf(stuck)
	// Each command to the daemon waits until the file has gone.
	dir := t.TempDir()
	script := fmt.Sprintf("#!/bin/sh\nwhile [ -e %s/hang ]; do sleep 0.02; done\nexec %s \"$@\"\n", dir, r.cfg.MPS.Control)
	r.restart(func() {
		r.cfg.MPS.Control, restoreWait = dir+"/control", 10*time.Millisecond
		must(t, errors.Join(os.WriteFile(dir+"/hang", nil, 0o600), os.WriteFile(r.cfg.MPS.Control, []byte(script), 0o700)))
	})
	r.reconcileNow()
	r.await("the other job's limits", func() bool { return r.roster.Job(spared).Stage() == roster.Running })
	if r.roster.Job(stuck).Stage() != roster.Admitted || r.hasLogged("not restored") {
		t.Error("the agent waited for the daemon")
	}
	must(t, os.Remove(dir+"/hang"))
	r.wantTerms(stuck, before)
}

func TestAJobThatEndsWhileItsLimitsAreRestoredIsNotCalledUnwatched(t *testing.T) {
	r := newRig(t, emu.Spec{})
	id := r.submit(underMPS, shards(plainCard, 2))
	dir := t.TempDir()
	script := fmt.Sprintf("#!/bin/sh\ntouch %s/asked\nwhile [ -e %[1]s/hang ]; do sleep 0.02; done\nexec %s \"$@\"\n", dir, r.cfg.MPS.Control)
	r.restart(func() {
		r.cfg.MPS.Control, restoreWait = dir+"/control", 10*time.Millisecond
		must(t, errors.Join(os.WriteFile(dir+"/hang", nil, 0o600), os.WriteFile(r.cfg.MPS.Control, []byte(script), 0o700)))
	})
	r.await("the question to the daemon", func() bool { _, err := os.Stat(dir + "/asked"); return err == nil })
	must(t, errors.Join(jobdir.Ending{JobID: id, Time: time.Now()}.Leave(r.cfg.RunDir), r.dir(id).Remove(), os.Remove(dir+"/hang")))
	r.end(id)
	if r.hasLogged("not restored") {
		t.Error("the job was told that it had run with no limits")
	}
	r.wantNothingLeft()
}

func TestAPolicysLimitHoldsWhereMPSGivesWayToTimeSlices(t *testing.T) {
	r := newRig(t, emu.Spec{})
	r.restart(func() {
		r.cfg.MPS.Control, r.cfg.Policies = "/no/such/daemon", policy.List{{Terms: policy.Terms{Limit: 0.25}}}
	})
	if a := r.record(r.submit(underMPS, shards(plainCard, 4))).Allocations[0]; a.Mode != share.Timeslice || a.ComputeLimit != 0.25 {
		t.Errorf("%+v", a)
	}
}

// wantOnlyOneCardOut checks that new jobs run on every card but migCard, and hear the cause there.
func (r *rig) wantOnlyOneCardOut(cause string) {
	r.t.Helper()
	for _, card := range []int{plainCard, migCard, otherMIGCard} {
		id := r.submit(noOptions, shards(card, 1))
		var heard string
		r.await("an answer", func() bool {
			reply := r.ask(api.Request{Op: api.StepStart, JobID: id})
			heard = reply.Waiting + cmp.Or(reply.Grant, &share.Grant{}).Refusal
			return heard != "" || reply.Grant != nil
		})
		if strings.Contains(heard, cause) != (card == migCard) || card != migCard && heard != "" {
			r.t.Errorf("on card %d: %q", card, heard)
		}
		r.end(id)
	}
}

func TestABatchJobOnAnUnusableCardGoesBackToTheQueue(t *testing.T) {
	r := newRig(t, emu.Spec{})
	journal := filepath.Join(r.cfg.RunDir, r.roster.Cards[migCard].UUID+".mig")
	r.restart(func() { must(t, os.WriteFile(journal, []byte("{"), 0o600)) })
	id := r.submit(noOptions, shards(migCard, 1))
	r.run()
	r.await("the requeue", func() bool {
		r.ask(api.Request{Op: api.StepStart, JobID: id, Batch: true})
		return r.slurm.count("Requeue") == 1
	})
}

func TestAHungCallOnOneCardStopsNoOthersSamples(t *testing.T) {
	r := newRig(t, hopper)
	r.run()
	r.submit(noOptions, shards(migCard, 2))
	spared := []uint32{r.submit(noOptions, shards(plainCard, 2)), r.submit(noOptions, shards(otherMIGCard, 2))}
	for _, function := range emutest.NVMLFunctions(t, r.machine) {
		must(t, r.machine.HangOn(migCard, function))
		for _, id := range spared {
			r.awaitSamples(id, 1)
		}
		if watts := r.Status().GPUs[plainCard].Watts; watts == nil {
			t.Errorf("%s hangs on one card, and another's power is unknown", function)
		}
	}
}

func TestTheWatchdogWorksAndJobsComeAndGoWhileGPMHangs(t *testing.T) {
	r := newRig(t, hopper)
	r.run()
	measured := r.submit(noOptions, shards(migCard, 2))
	r.awaitSamples(measured, 2)
	must(t, r.machine.Hang("nvmlGpm"))
	r.await("the hang to be logged", func() bool { return r.hasLogged("NVML hangs") })

	greedy := r.submit(noOptions, shards(plainCard, 1))
	exited := r.launch(greedy, false, "alloc=40G")
	r.await("the kill", func() bool { return isClosed(exited) })
	if !r.hasNote(greedy, "was killed") {
		t.Error(r.record(greedy).Notes)
	}
	r.end(measured)
	if held := r.footprint(); len(held) > 0 {
		t.Error(held)
	}
	must(t, r.machine.Hang(""))
	r.await("readings again", func() bool { return r.roster.Cards[migCard].Read().Watts != nil })
}

func TestALowerContextReserveKillsNoRunningJob(t *testing.T) {
	r := newRig(t, emu.Spec{})
	r.cfg.Memory.ContextReserve = 4 << 30
	r.Reload(r.cfg)
	id := r.submit(noOptions, shards(plainCard, 2))
	// The limit is under 16G, so the rest stands for a large context.
	exited := r.launch(id, false, "alloc=18G")
	r.cfg.Memory.ContextReserve = 64 << 20
	for _, lower := range []func(){func() { r.Reload(r.cfg) }, func() { r.restart(func() {}) }} {
		lower()
		r.run()
		r.awaitSamples(id, 10)
		r.stopLoops()
		if run := r.record(id); isClosed(exited) || run.HasNote(share.NoteWatchdog) || run.Usage.GPUMemory.Peak < 18<<30 {
			t.Fatalf("%+v", run)
		}
	}
}

func TestBusySourceNamesWhatMeasuredMostOfTheRun(t *testing.T) {
	r := newRig(t, hopper)
	r.cfg.SampleInterval *= 8 // GPM wants 100 ms between samples.
	r.Reload(r.cfg)
	j := r.roster.Job(r.submit(noOptions, shards(migCard, 2)))
	r.launch(j.JobID, true, "busy=10ms")
	r.run()
	r.awaitSamples(j.JobID, 5)
	r.end(j.JobID)
	if usage := j.Record().Usage; usage.BusySource != "gpm" || usage.Kernels == nil {
		t.Errorf("%+v", usage)
	}
}

func TestACardsModeIsFollowed(t *testing.T) {
	r := newRig(t, emu.Spec{})
	for _, want := range []share.Mode{share.MIG, share.Timeslice, share.MIG} {
		must(t, r.machine.SetMIGMode(plainCard, want == share.MIG))
		id := r.submit(noOptions, shards(plainCard, 2))
		if grant := r.grant(id); grant.Mode != want {
			t.Errorf("want %s, got %+v", want, grant)
		}
		r.end(id)
		r.reconcileNow()
		if fits := r.Status().GPUs[plainCard].MIGFits; (len(fits) > 0) != (want == share.MIG) {
			t.Errorf("under %s there is room for %v", want, fits)
		}
	}
	r.wantNothingLeft()
}

func TestADriverThatGarblesItsProcessLists(t *testing.T) {
	r := newRig(t, emu.Spec{Driver: "535.54"})
	r.run()
	id := r.submit(noOptions, shards(plainCard, 2))
	r.launch(id, true, "alloc=1G")
	r.await("the job to be told", func() bool { return r.hasNote(id, "watchdog was not in force") })
	r.awaitSamples(id, 2)
	if memory := r.record(id).Usage.GPUMemory; memory != nil || !r.hasLogged("535.104") {
		t.Errorf("%+v", memory)
	}
}
