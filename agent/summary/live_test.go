package summary

import (
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"cotenant/agent/share"
)

func liveOn(node string, restart int) Live {
	run := share.Run{Job: share.Job{Key: share.Key{JobID: 7, Restart: restart, Start: time.Unix(1000, 0)}}, Node: node}
	run.Usage.Neighbours = &share.Neighbours{Seconds: 9, Most: 2, Spans: []share.Span{{From: 0, To: 4}, {From: 6, To: 11}}, Beside: share.Pace{Seconds: 8, Launches: 90}}
	return Live{Run: run, Recent: share.Sample{Time: time.Unix(1060, 0), Seconds: 30, GPUBusy: new(0.0)}, MIGStart: new(uint64(0))}
}

func TestEachNodeKeepsOneLiveMarkUntilTheSummaryComes(t *testing.T) {
	for _, theirs := range []string{"", "site text", "[cotenant-size: why]"} {
		comment := theirs
		for _, live := range []Live{liveOn("c", 0), liveOn("a", 1), liveOn("b", 1), liveOn("a", 1)} {
			comment = WithLive(comment, live)
		}
		marks, err := DecodeLive(comment, true)
		if diff := cmp.Diff([]Live{liveOn("b", 1), liveOn("a", 1)}, marks); err != nil || diff != "" {
			t.Errorf("%s: %v\n%s", comment, err, diff)
		}
		if runs, err := Decode(comment); len(runs) > 0 || err != nil || Foreign(comment) != theirs {
			t.Errorf("%s is read as a summary, or as another's text: %v, %v", comment, runs, err)
		}
		if run := liveOn("a", 1).Run; Merge(comment, run) != Merge(theirs, run) {
			t.Errorf("the marks leave a trace: %s", Merge(comment, run))
		}
	}
}

func FuzzLive(f *testing.F) {
	f.Add(WithLive("text", liveOn("a", 0)))
	f.Add("[cotenant-live: x][cotenant-live: 1,2 near=1,1,,,,,1:/]")
	f.Fuzz(func(t *testing.T, comment string) {
		marks, _ := DecodeLive(comment, true)
		if len(marks) > strings.Count(comment, liveStart) || len(withoutLive(comment)) > len(comment) {
			t.Errorf("%q gave %v", comment, marks)
		}
	})
}
