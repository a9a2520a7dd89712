package db

import (
	"errors"
	"math"
	"slices"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"cotenant/agent/share"
	"cotenant/db/dbtest"
)

func jobIDs(t *testing.T, d *DB, query share.Query, visible Visibility) []uint32 {
	t.Helper()
	var ids []uint32
	for {
		page, err := d.Runs(t.Context(), query, visible)
		must(t, err)
		page.Runs, err = briefCodec.UnmarshalAll(page.Packed, page.Runs)
		must(t, err)
		if len(page.Runs) > briefPage {
			t.Fatalf("a page of %d runs", len(page.Runs))
		}
		for _, run := range page.Runs {
			ids = append(ids, run.JobID)
		}
		if query.After = page.Next; page.Next == 0 {
			return ids
		}
	}
}

func TestRunComesBack(t *testing.T) {
	d := openNew(t)
	run := dbtest.Run(10)
	run.Name, run.Usage.RSS, run.Usage.EnergyJoules = "'; DROP TABLE runs; --\n\"é", nil, new(0.0)
	run.Usage.Timeline.Points = []share.Point{{GPUBusy: &share.Stat{Mean: 0.25, Peak: 1, Seconds: 2}}, {}}
	saved := run.Clone()
	must(t, d.SaveRun(t.Context(), &run))
	if diff := cmp.Diff(saved, run); diff != "" || run.Usage.Kernels.Bursts == (share.Histogram{}) {
		t.Fatalf("SaveRun changed its argument: %s", diff)
	}

	page, err := d.Runs(t.Context(), share.Query{}, everyone)
	must(t, err)
	if diff := cmp.Diff([]share.Run{run}, page.Runs); diff != "" {
		t.Error(diff)
	}

	page, err = d.Runs(t.Context(), share.Query{Brief: true}, everyone)
	must(t, err)
	run.Command, run.Notes[0].Text, run.Allocations[0].Reason, run.Usage.Timeline = "", "", "", share.Timeline{}
	run.Usage.Kernels.Bursts, run.Usage.Kernels.Gaps = share.Histogram{}, share.Histogram{}
	if diff := cmp.Diff([]share.Run{run}, page.Runs); diff != "" {
		t.Error(diff)
	}
}

func TestOpenRunsHaveKeysThatWorkInMaps(t *testing.T) {
	d := openNew(t)
	run := saveOpen(t, d, 1)
	open, err := d.OpenRuns(t.Context())
	must(t, err)
	if len(open) != 1 || open[0].Key != run.Key {
		t.Errorf("%d open runs, want one whose key equals %#v", len(open), run.Key)
	}
}

func TestEveryPartOfTheKeyNamesAnotherRun(t *testing.T) {
	d := openNew(t)
	for _, change := range []func(*share.Key){
		func(*share.Key) {},
		func(key *share.Key) { key.Start = key.Start.In(time.FixedZone("east", 3600)) }, // the same run
		func(key *share.Key) { key.Cluster = "other" },
		func(key *share.Key) { key.Restart++ },
		func(key *share.Key) { key.Start = key.Start.Add(time.Second) },
	} {
		run := dbtest.Run(7)
		change(&run.Key)
		must(t, d.SaveRun(t.Context(), &run))
	}
	if ids := jobIDs(t, d, share.Query{JobIDs: []uint32{7}}, everyone); len(ids) != 4 {
		t.Errorf("%d runs, want 4", len(ids))
	}
}

func TestSaveUsageUndoesNothing(t *testing.T) {
	d := openNew(t)
	stale := []share.Run{saveOpen(t, d, 1), saveOpen(t, d, 2), dbtest.Run(3)}
	noted, ended := stale[0].Clone(), dbtest.Run(2)
	noted.AddNote(share.NoteWatchdog, "over its share")
	must(t, d.SaveRun(t.Context(), &noted))
	must(t, d.SaveRun(t.Context(), &ended))
	for i := range stale {
		stale[i].Usage.Seconds = 12345
	}
	must(t, d.SaveUsage(t.Context(), stale))

	page, err := d.Runs(t.Context(), share.Query{}, everyone)
	must(t, err)
	if len(page.Runs) != 2 {
		t.Fatalf("%d runs, want 2", len(page.Runs))
	}
	if run := page.Runs[0]; run.Usage.Seconds != 12345 || !run.HasNote(share.NoteWatchdog) || run.End != nil {
		t.Errorf("the open run is %+v", run)
	}
	if run := page.Runs[1]; run.Usage.Seconds == 12345 || run.End == nil {
		t.Errorf("the ended run is %+v", run)
	}
}

func TestQueries(t *testing.T) {
	d := openNew(t)
	hour := func(n int) time.Time { return dbtest.Epoch.Add(time.Duration(n) * time.Hour) }
	for i, job := range []struct {
		displayID, user, account string
		uid, start, end          int
	}{
		{"1", "ann", "bio", 1, 0, 0}, // still runs
		{"2_1", "bob", "bio", 2, 1, 2},
		{"2_2", "bob", "chem", 2, 2, 5},
		{"4+0", "cy", "chem", 3, 3, 4},
		{"4+1", "cy", "' OR 1=1 --", 3, 6, 7},
	} {
		run := dbtest.Run(uint32(i + 1))
		run.DisplayID, run.User, run.Account, run.UID = job.displayID, job.user, job.account, job.uid
		if run.Start, run.End = hour(job.start), nil; job.end > 0 {
			run.End = new(hour(job.end))
		}
		must(t, d.SaveRun(t.Context(), &run))
	}
	for name, c := range map[string]struct {
		query   share.Query
		visible Visibility
		want    []uint32
	}{
		"raw id of an array": {share.Query{JobIDs: []uint32{2}}, everyone, []uint32{2}},
		"whole array":        {share.Query{ParentIDs: []uint32{2}}, everyone, []uint32{2, 3}},
		"any id form":        {share.Query{JobIDs: []uint32{1, 5}, DisplayIDs: []string{"2_2", "4+1"}}, everyone, []uint32{1, 3, 5}},
		"no such id":         {share.Query{DisplayIDs: []string{"x"}}, everyone, nil},
		"user and account":   {share.Query{Users: []string{"bob", "ann"}, Accounts: []string{"bio"}}, everyone, []uint32{1, 2}},
		"text stays text":    {share.Query{Accounts: []string{"' OR 1=1 --"}}, everyone, []uint32{5}},
		"since":              {share.Query{Since: hour(5)}, everyone, []uint32{1, 3, 5}},
		"window":             {share.Query{Since: hour(3), Until: hour(3)}, everyone, []uint32{1, 3}},
		"ended in a window":  {share.Query{Since: hour(3), EndedBefore: hour(5)}, everyone, []uint32{1, 4}},
		"own jobs":           {share.Query{}, Visibility{UID: 2}, []uint32{2, 3}},
		"another's by id":    {share.Query{JobIDs: []uint32{1}}, Visibility{UID: 2}, nil},
		"coordinator":        {share.Query{}, Visibility{UID: 1, Accounts: []string{"chem"}}, []uint32{1, 3, 4}},
	} {
		if got := jobIDs(t, d, c.query, c.visible); !slices.Equal(got, c.want) {
			t.Errorf("%s: jobs %v, want %v", name, got, c.want)
		}
	}
}

func TestPagesCoverEveryRunOnce(t *testing.T) {
	d := openNew(t)
	const total = briefPage + fullPage
	fill(t, d, 1, total)
	for _, query := range []share.Query{{}, {Brief: true}, {Brief: true, Packed: true}, {Since: dbtest.Epoch}} {
		ids := jobIDs(t, d, query, everyone)
		if len(ids) != total || !slices.IsSorted(ids) || len(slices.Compact(ids)) != total {
			t.Errorf("%+v gave %d runs, want %d in order", query, len(ids), total)
		}
	}
}

func TestSavingAgainOutlivesTheOldEntrysDelivery(t *testing.T) {
	d := openNew(t)
	saveOpen(t, d, 1)
	if backlog, err := d.Backlog(t.Context()); err != nil || backlog != (Backlog{}) {
		t.Fatalf("an open run made the backlog %+v, %v", backlog, err)
	}
	run := dbtest.Run(1)
	must(t, d.SaveRun(t.Context(), &run))
	old, err := d.DueEntries(t.Context(), dbtest.Epoch, 10)
	if err != nil || len(old) != 1 {
		t.Fatalf("entries %v, %v", old, err)
	}
	must(t, d.SaveRun(t.Context(), &run))
	_, err = d.RemoveEntry(t.Context(), old[0].ID, run.JobID)
	must(t, err)
	if backlog, err := d.Backlog(t.Context()); err != nil || backlog.Waiting != 1 {
		t.Errorf("the backlog is %+v, %v; want one entry", backlog, err)
	}
}

func TestUsageThatCannotBeStoredKeepsNoOtherOut(t *testing.T) {
	d := openNew(t)
	bad, good := saveOpen(t, d, 1), saveOpen(t, d, 2)
	bad.Usage.Seconds, good.Usage.Seconds = math.NaN(), 42
	err := d.SaveUsage(t.Context(), []share.Run{bad, good})
	open, openErr := d.OpenRuns(t.Context())
	if !errors.Is(err, ErrUnstorable) || openErr != nil || open[1].Usage.Seconds != 42 {
		t.Error(err, openErr)
	}
}
