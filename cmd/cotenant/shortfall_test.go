package main

import (
	"strings"
	"testing"

	"cotenant/agent/share"
	"cotenant/cmd/fleet/fleettest"
)

func TestAShortfallReachesALoginNode(t *testing.T) {
	known, unknown := quarterRun(1, share.Timeslice, 0.5), quarterRun(2, share.Timeslice, 0.5)
	known.Usage.Shortfall = &share.Shortfall{
		Seconds: 40, Promised: 0.25, Got: &share.Stat{Mean: 0.1, Peak: 0.2, Seconds: 30}, Cause: share.CauseNoInterposer, Neighbour: new(uint32(67108863)),
	}
	unknown.Usage.Shortfall = &share.Shortfall{Seconds: 40, Promised: 0.25, Cause: share.CauseAgentDown}
	known.AddNote(share.NoteShortfall, "text that accounting has no room for")
	unknown.AddNote(share.NoteShortfall, "")
	fleettest.NewHost(t).Sacct(fleettest.Row(known), fleettest.Row(unknown), fleettest.Row(quarterRun(3, share.Timeslice, 0.5)))

	out := printed(t, "report 1", "not in force: a neighbour, job 67108863, used", "For 40 s it ran at 10% of its speed alone, where it was promised 25%")
	if strings.Contains(out, "is guaranteed 25%") {
		t.Error(out)
	}
	printed(t, "report 1 --json", `"estimated_speed": { "mean": 0.1, "peak": 0.2, "seconds": 30 }`, `"neighbour_job_id": 67108863`)
	printed(t, "report 2", "the agent on the node was down", "by an unknown amount")
	printed(t, "report 2 --json", `"estimated_speed": null`, `"neighbour_job_id": null`)
	printed(t, "report 3", "it is guaranteed 25%")
	printed(t, "report 3 --json", `"shortfall": null`)
}
