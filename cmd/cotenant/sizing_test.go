package main

import (
	"testing"
	"time"

	"cotenant/agent/share"
	"cotenant/cmd/fleet/fleettest"
)

func TestAJobThatRanOutOfMemoryIsNotReportedIdle(t *testing.T) {
	run := quarterRun(1, share.Timeslice, 0)
	run.Outcome, run.Usage.Kernels = share.Failed, &share.Kernels{Refusals: 1, LargestRefused: 30 * share.GiB}
	fleettest.NewHost(t).Node("n1", run)
	printed(t, "report 1 --json", `"idle": false`)
}

func TestSizingSeparatesADryRunFromWhatWasDone(t *testing.T) {
	onTrial := func(id uint32, gib float64) share.Run {
		run := fleettest.Run(fleettest.Spec{ID: id, Length: time.Hour, Busy: 0.1, MemoryGiB: gib})
		run.Sizing = share.Sizing{By: share.ByTrial, TrialShare: 0.25, TrialMemory: 19 * share.GiB}
		return run
	}
	shrunk := quarterRun(3, share.Timeslice, 0.1)
	shrunk.Sizing = share.Sizing{By: share.ByHistory, AskedSeconds: 1800, AddedSeconds: 2400}
	fleettest.NewHost(t).Node("n1", onTrial(1, 4), onTrial(2, 30), shrunk, quarterRun(4, share.Timeslice, 0.1))
	printed(t, "sizing -S 2000-01-01", "2 of 2 jobs would have got a share. For 1 it would have been too small", "would have freed 0.5",
		"1 of 1 job got a share. For 0 it was too small, 1 got a longer time limit")
	printed(t, "sizing -S 2000-01-01 --json", `"fitted": false`)
	printed(t, "report 3", "raised from 0:30:00 to 1:10:00")
}
