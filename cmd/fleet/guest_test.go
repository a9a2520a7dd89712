package fleet_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"cotenant/agent/summary"
	"cotenant/cmd/fleet"
	"cotenant/cmd/fleet/fleettest"
)

func TestAGuestHoldsNoGPUByEitherName(t *testing.T) {
	first, last := fleettest.Guest(fleettest.Spec{ID: 1, Length: time.Hour}), fleettest.Guest(fleettest.Spec{ID: 1, Offset: 2 * time.Hour, Length: time.Hour})
	last.Restart = 1
	dump := fmt.Sprintf("JobID|State|Start|ElapsedRaw|AllocTRES|AdminComment\n"+
		"1|REQUEUED|%d|3600|gres/nic=1|\n1|COMPLETED|%d|3600|gres/nic=2|%s\n"+
		"2|COMPLETED|%[1]d|60|gres/guest=1|\n3|REQUEUED|%[1]d|60|gres/nic=1|\n",
		first.Start.Unix(), last.Start.Unix(), summary.Merge(summary.Encode(first), last))
	var got []string
	err := (&fleet.Source{Dump: strings.NewReader(dump)}).Each(t.Context(), fleet.Filter{}, func(job fleet.Job) {
		got = append(got, fmt.Sprintln(job.DisplayID, job.State, job.GRES, *job.GPUs, len(job.Runs)))
	})
	slices.Sort(got)
	want := "1 COMPLETED guest 0 1\n1 REQUEUED guest 0 1\n2 COMPLETED guest 0 0\n"
	if err != nil || strings.Join(got, "") != want {
		t.Errorf("got %q, %v", got, err)
	}
}
