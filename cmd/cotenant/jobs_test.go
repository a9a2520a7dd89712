package main

import (
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"
	"time"

	"cotenant/agent/share"
	"cotenant/cmd/fleet/fleettest"
)

// The names are long, so that a job's runs lie in different batches of the listing.
func TestALongListIsInOrderAndHasEachJobsLastRun(t *testing.T) {
	name := strings.Repeat("n", 1000)
	var rows []string
	var every, last strings.Builder
	for i := range 3000 {
		id := fmt.Sprintf("%d_%d", 1+i/12, i%12)
		for run, user := range []string{"ada", "ben", "ada"} { // ben's job has the same id, since ids wrap
			row := fmt.Sprintf("%s|%s|%s|%d", id, name, user, run+1)
			rows = append(rows, fmt.Sprintf("%s|%d|gres/gpu=1\n", row, 1_800_000_000+run))
			every.WriteString(row + "\n")
			if run > 0 {
				last.WriteString(row + "\n")
			}
		}
	}
	rand.New(rand.NewPCG(1, 1)).Shuffle(len(rows), func(i, j int) { rows[i], rows[j] = rows[j], rows[i] })
	dump := fleettest.NewHost(t).Write("dump", "JobID|JobName|User|ElapsedRaw|Start|AllocTRES\n"+strings.Join(rows, ""))
	for flags, want := range map[string]string{"-nP": last.String(), "-nPD": every.String()} {
		if got, _, err := invoke(t, "jobs", "--from", dump, flags, "-o", "jobid,name,user,elapsed"); err != nil || got != want {
			t.Errorf("%s: %v; got %d bytes, want %d:\n%.300s", flags, err, len(got), len(want), strings.ReplaceAll(got, name, "n"))
		}
	}
}

func TestJobsExplainsAJobThatBorrows(t *testing.T) {
	fleettest.NewHost(t).Node("n1", quarterRun(1, share.Timeslice, 0.1), quarterRun(2, share.Timeslice, 0.9))
	printed(t, "jobs -j 1,2", "10% 40%", "90% 3.6x", "2x is twice the share")
	printed(t, "jobs -j 2 -nP -o ShareUsed", "3.6")
	if out := printed(t, "jobs -j 1"); strings.Count(out, "\n") != 2 {
		t.Errorf("a footnote with no mark:\n%s", out)
	}
}

func TestJobsCallsSlurmsOwnFigureAPeak(t *testing.T) {
	dump := fleettest.NewHost(t).Write("dump", "JobID|ElapsedRaw|AllocTRES|TRESUsageInTot\n1|60|gres/gpu=1|gres/gpumem=1G,gres/gpuutil=40\n")
	if out := printed(t, "jobs --from "+dump, "<=40% <=40%"); strings.Count(out, "busiest moment") != 1 {
		t.Error(out)
	}
	printed(t, "jobs --json --from "+dump, `"gpu_busy":0.4,`, `"gpu_busy_is_peak":true`, `"idle_with_memory_seconds":null`)
}

func TestJobsNamesTheJobsThatADryRunWouldCancel(t *testing.T) {
	idle := fleettest.Run(fleettest.Spec{ID: 1, Length: time.Hour, MemoryGiB: 8})
	idle.Usage.IdleAction = share.IdleWouldCancel
	dump := fleettest.NewHost(t).Write("dump", strings.Join([]string{fleettest.Header, fleettest.Row(idle), wholeGPU(2, 0, 1)}, "\n"))
	printed(t, "jobs -nP -o JobID,IdleWithMem,IdleAction --from "+dump, "1|3600|would_cancel 2|0|")
}
