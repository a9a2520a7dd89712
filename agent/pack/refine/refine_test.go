package refine

import (
	"math"
	"testing"
	"time"

	"cotenant/agent/pack/refine/refinetest"
	"cotenant/agent/pack/speed"
	"cotenant/agent/share"
)

var epoch = time.Unix(1800000000, 0)

func ledgerOf(runs []share.Run, change func(i int, run *share.Run)) *Ledger {
	l := &Ledger{}
	for i, run := range runs {
		if change != nil {
			change(i, &run)
		}
		l.Add(run)
		l.Add(run)
	}
	return l
}

func TestRunsMoveTheModelOnlyWhereItIsWrong(t *testing.T) {
	got := ledgerOf(refinetest.Runs(refinetest.Harsh(), epoch, 50), nil).Refine(speed.Fitted(), Site{})
	trio := speed.Mix{Uses: []speed.Use{{Busy: 0.3}, {Busy: 0.5}, {Busy: 0.7}}, Caps: []float64{1, 1, 1}}
	if miss := math.Abs(got.Model.Predict(trio)[0] - refinetest.Harsh().Predict(trio)[0]); !got.Refined || got.Runs != 100 || got.After > got.Before/3 || miss > 0.03 {
		t.Errorf("%v; off by %.3f for three jobs", got, miss)
	}
	for pairs, truth := range map[int]speed.Model{50: speed.Fitted(), 9: refinetest.Harsh(), 0: {}} {
		if got := ledgerOf(refinetest.Runs(truth, epoch, pairs), nil).Refine(speed.Fitted(), Site{}); got.Refined || got.Model != speed.Fitted() {
			t.Errorf("%d pairs: %v", pairs, got)
		}
	}
}

func TestNothingIsLearntFromADoubtfulRun(t *testing.T) {
	const solos, pairs = 8, 10
	second := func(change func(*share.Run)) func(int, *share.Run) {
		return func(i int, run *share.Run) {
			if i >= solos && i%2 == 1 {
				change(run)
			}
		}
	}
	var unfinished Site
	unfinished.AddRunning([]string{"n1"}, epoch)
	for name, c := range map[string]struct {
		site   Site
		change func(int, *share.Run)
		want   int
	}{
		"all is known":           {want: 2 * pairs},
		"a neighbour still runs": {site: unfinished},
		"an unknown neighbour":   {change: second(func(run *share.Run) { run.Name = "new" })},
		"a neighbour in turns":   {change: second(func(run *share.Run) { run.Allocations[0].Mode = share.Timeslice })},
		"half ran out of memory": {change: second(func(run *share.Run) { run.AddNote(share.NoteOutOfMemory, "") }), want: pairs},
		"one name, two programs": {change: func(i int, run *share.Run) {
			if i < solos/2 {
				run.Usage.Kernels.Launches *= 2
			}
		}},
	} {
		if got := ledgerOf(refinetest.Runs(speed.Fitted(), epoch, pairs), c.change).Refine(speed.Fitted(), c.site); got.Runs != c.want {
			t.Errorf("%s: learnt from %d runs", name, got.Runs)
		}
	}
	users := ledgerOf(refinetest.Runs(speed.Fitted(), epoch, pairs), func(_ int, run *share.Run) { run.UID = int(run.Name[3]) })
	if apart, together := users.Refine(speed.Fitted(), Site{}), users.Refine(speed.Fitted(), Site{OneServer: true}); apart.Runs >= pairs || together.Runs != 2*pairs {
		t.Errorf("several users: %d runs with a server each, %d with one", apart.Runs, together.Runs)
	}
}

func TestALedgerIsBounded(t *testing.T) {
	l := ledgerOf(refinetest.Runs(speed.Fitted(), epoch, keptRuns+10), nil)
	if len(l.runs) > 2*keptRuns || len(l.courses(Site{})) > mostRuns {
		t.Errorf("%d runs", len(l.runs))
	}
	if l.Forget(epoch.AddDate(1, 0, 0)); len(l.runs) > 0 {
		t.Errorf("%d runs were not forgotten", len(l.runs))
	}
}
