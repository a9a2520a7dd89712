package profile

import (
	"strings"
	"testing"
	"time"

	"cotenant/agent/internal/policy"
	"cotenant/agent/share"
)

// runsOf are light runs of one piece of work, with these memory peaks.
func runsOf(gibs ...uint64) (runs []share.Run) {
	for i, gib := range gibs {
		r := run(uint32(i+1), "a", 0.05, gib)
		r.Work = "abc"
		runs = append(runs, r)
	}
	return runs
}

func ranOut(r *share.Run) {
	r.Allocations[0].MemoryLimit, r.Outcome = new(card.Limit(1, 8)), share.Failed
	r.Usage.Kernels = &share.Kernels{Refusals: 1, LargestRefused: 30 * share.GiB}
}

func TestOneGPUIsShrunkOnlyOnFirmEvidence(t *testing.T) {
	asArray := func(runs []share.Run) {
		for i := range runs {
			runs[i].DisplayID = "1_" + string(rune('0'+i))
		}
	}
	for name, test := range map[string]struct {
		runs   []share.Run
		change func([]share.Run)
		shards int
		reason string
	}{
		"three agree":       {runsOf(10, 12, 11), nil, 2, "last 3 runs"},
		"two":               {runsOf(3, 3), nil, 8, "2 of the 3"},
		"they disagree":     {runsOf(3, 3, 12), nil, 8, "different amounts"},
		"an earlier peak":   {runsOf(25, 3, 3, 3), nil, 3, "25.0 GiB"},
		"one crashed":       {runsOf(3, 3, 3), func(r []share.Run) { r[1].Outcome = share.Failed }, 8, "2 of the 3"},
		"one is unmeasured": {runsOf(3, 3, 3), func(r []share.Run) { r[1].Usage.GPUBusy = nil }, 8, "2 of the 3"},
		"one outgrew":       {runsOf(3, 3, 3, 3), func(r []share.Run) { ranOut(&r[0]) }, 8, "outgrew"},
		"only a name":       {runsOf(3, 3, 3), func(r []share.Run) { r[0].Work, r[1].Work, r[2].Work = "", "", "" }, 8, "not been measured"},
		"two siblings":      {runsOf(3, 12), asArray, 2, "this array"},
		"one sibling":       {runsOf(3), asArray, 8, "fewer than 2"},
	} {
		if test.change != nil {
			test.change(test.runs)
		}
		size, shrunk := lookup(test.runs...).OneGPU(0, 0)
		if got := size.Shards(card, 8); got != test.shards || shrunk != (got < 8) || !strings.Contains(size.Reason, test.reason) {
			t.Errorf("%s: %d shards, since %s", name, got, size.Reason)
		}
	}
	if size, _ := lookup(runsOf(3, 3, 3)...).OneGPU(0, 2); size.Shards(card, 8) != 4 {
		t.Errorf("a job whose time limit can only double got %v of a GPU", size.Share)
	}
}

func TestNoNumberOfLightRunsHidesAPeak(t *testing.T) {
	gibs := make([]uint64, 200)
	for i := range gibs {
		gibs[i] = 2
	}
	gibs[1], gibs[50] = 40, 18
	var book Book
	runs := runsOf(gibs...)
	book.Add(runs...)
	for _, after := range []struct{ run, shards int }{{0, 5}, {2, 3}, {51, 1}} {
		book.Forget(runs[after.run].Start)
		if got := book.Lookup(IdentityOf(runs[0].Job)); shards(got, 0) != after.shards || got.Runs > keptRuns+2 {
			t.Errorf("from run %d: %d shards from %d runs", after.run, shards(got, 0), got.Runs)
		}
	}
}

func TestOtherJobsNeverSizeAJob(t *testing.T) {
	var book Book
	book.Add(runsOf(2, 2, 2)...)
	book.Add(run(4, "wrap", 0.05, 2), run(5, "llama-7b", 0.05, 2), run(6, "0b9e2c1a-7c1d-4f0e-9a55-0123456789ab", 0.05, 2))
	quarter := policy.Amount{Fraction: 0.25}
	for _, id := range []Identity{{Name: "new"}, {Name: "wrap"}, {Name: "llama-70b"}, {Name: "a", Work: "other"}, {Name: "0b9e2c1a-7c1d-4f0e-9a55-0123456789ab"}} {
		id.UID = 7
		if p := book.Lookup(id); shards(p, 0) != 8 || p.FirstRun(0, quarter).Shards(card, 8) != 2 {
			t.Errorf("%+v got %d shards by %s", id, shards(p, 0), p.Level)
		}
	}
	if got := book.Lookup(Identity{UID: 7, Name: "other-name", Work: "abc"}).FirstRun(0, quarter); got.Shards(card, 8) != 1 {
		t.Errorf("the same work got %+v", got)
	}
}

func TestVariantsSpeakForANewOneOnlyIfThreeAgree(t *testing.T) {
	for works, test := range map[string]struct {
		gibs []uint64
		want int
	}{"a b c": {[]uint64{3, 3, 3}, 1}, "a a b": {[]uint64{3, 3, 3}, 8}, "a b c d": {[]uint64{12, 3, 3, 3}, 8}} {
		var book Book
		for i, r := range runsOf(test.gibs...) {
			r.Work = "train." + strings.Fields(works)[i]
			book.Add(r)
		}
		p := book.Lookup(Identity{UID: 7, Name: "a", Work: "train.new"})
		if size, _ := p.OneGPU(0, 0); size.Shards(card, 8) != test.want || shards(p, 0) != test.want {
			t.Errorf("%s: %+v", works, size)
		}
	}
}

func TestOnlyARefusalThatStoppedTheJobIsAShortage(t *testing.T) {
	runs := runsOf(9)
	ranOut(&runs[0])
	runs[0].Outcome = share.Completed
	if got := shards(lookup(runs...), 0); got != 1 {
		t.Errorf("a job that carried on got %d shards", got)
	}
	runs[0].Usage.Kernels.GaveUp = true
	if got := shards(lookup(runs...), 0); got != 4 {
		t.Errorf("a job whose script hid its failure got %d shards", got)
	}
	again := runsOf(22)[0]
	again.Restart, again.Start, again.End = 1, again.Start.Add(time.Hour), new(again.End.Add(time.Hour))
	if got := shards(lookup(runs[0], again), 0); got != 3 {
		t.Errorf("once its true peak was known, it got %d shards", got)
	}
}

func TestAfterAShortage(t *testing.T) {
	for shortage, want := range map[Shortage]int{
		{By: share.ByHistory, Count: 1}:                            8,
		{By: share.ByAuto, Count: 2, Needed: 20 * share.GiB}:       4,
		{By: share.ByAuto, Count: 1, Needed: 40 * share.GiB}:       6,
		{By: share.ByAuto, Count: 6}:                               8,
		{By: share.ByAuto, Count: 1, Needed: 1, LastRestart: true}: 8,
	} {
		if shortage.PerGPU = 8; shortage.Next(card) != want {
			t.Errorf("%+v: got %d, want %d", shortage, shortage.Next(card), want)
		}
	}
}

func TestLostTimeIsGivenBackUpToTheFactor(t *testing.T) {
	for _, test := range []struct {
		set        policy.Factor
		by         share.Sizer
		lost, want time.Duration
	}{{0, share.ByHistory, 30, 40}, {0, share.ByPolicy, 99, 80}, {0, share.ByPercent, 30, 10}, {2, share.ByPercent, 30, 20}, {1, share.ByPolicy, 30, 10}} {
		if got := test.set.For(test.by, 0.25).Extend(10*time.Minute, test.lost*time.Minute); got != test.want*time.Minute {
			t.Errorf("%+v: got %v", test, got)
		}
	}
}
