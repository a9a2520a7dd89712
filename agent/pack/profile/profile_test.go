package profile

import (
	"slices"
	"strings"
	"testing"
	"time"

	"cotenant/agent/pack/speed"
	"cotenant/agent/share"
)

var card = share.Memory{Free: 80 * share.GiB, ContextReserve: 512 * share.MiB}

func run(id uint32, name string, busy float64, gib uint64) share.Run {
	steady := func(value float64) *share.Stat { return &share.Stat{Mean: value, Peak: value, Seconds: 100} }
	r := share.Run{
		End:         new(time.Unix(int64(id)*1000+100, 0)),
		Allocations: []share.Allocation{{Mode: share.Whole, Share: 1, GPUMemory: card.Free}},
		Usage:       share.Usage{Seconds: 100, GPUBusy: steady(busy), GPUMemory: steady(float64(gib * share.GiB)), CPUCores: steady(2)},
	}
	r.Usage.GPUUsed, r.Outcome = r.Usage.GPUBusy, share.Completed
	r.JobID, r.Start, r.UID, r.Name, r.Command = id, time.Unix(int64(id)*1000, 0), 7, name, "/home/u/go.sh --fast"
	return r
}

func lookup(runs ...share.Run) Profile {
	var book Book
	book.Add(runs...)
	return book.Lookup(IdentityOf(runs[0].Job))
}

func shards(p Profile, pressure float64) int { return p.Size(speed.Fitted(), pressure).Shards(card, 8) }

func TestKeys(t *testing.T) {
	got := Identity{UID: 7, Name: "é 12/x3", Command: " /a/run.sh b/c", Array: "41"}.Keys()
	want := []Key{"array/7/41", "command/7/___12_x3/run.sh", "name/7/___12_x3", "pattern/7/___#_x#", "user/7"}
	if !slices.Equal(got, want) {
		t.Errorf("got %q", got)
	}
	if got := (Identity{Name: strings.Repeat("x", 1000), Command: "(null)"}).Keys(); len(got) != 3 || len(got[0]) != len("name/0/")+maxPart {
		t.Errorf("got %q", got)
	}
}

func TestFallsBack(t *testing.T) {
	var book Book
	task := run(1, "sweep-1", 0.1, 4)
	task.DisplayID = "1_0"
	book.Add(task, task, run(2, "big", 0.9, 30))
	if got := book.Lookup(Identity{UID: 7, Name: "new"}); got.Level != None || shards(got, 5) != 8 {
		t.Errorf("two runs, one of them given twice, made %+v", got)
	}
	book.Add(run(3, "small", 0.1, 1))
	for want, id := range map[Level]Identity{
		ByArray: {UID: 7, Array: "1"}, ByCommand: {UID: 7, Name: "sweep-1", Command: "go.sh"}, ByName: {UID: 7, Name: "sweep-1"},
		ByPattern: {UID: 7, Name: "sweep-22"}, ByUser: {UID: 7, Name: "new"}, None: {UID: 8, Name: "sweep-1"},
	} {
		if got := book.Lookup(id); got.Level != want {
			t.Errorf("%+v: got %s", id, got.Level)
		}
	}
	if got := book.All()["user/7"]; got.Use.Busy != 0.9 || *got.Memory != float64(30*share.GiB) {
		t.Errorf("the user's profile is lighter than their heaviest job: %+v", got)
	}
	if book.Forget(time.Unix(3000, 0)); book.Lookup(Identity{UID: 7, Name: "big"}).Level != None {
		t.Error("an old profile was kept")
	}
}

func TestUnknownIsNeverLight(t *testing.T) {
	for name, spoil := range map[string]func(*share.Run){
		"no busy share": func(r *share.Run) { r.Usage.GPUBusy = nil },
		"few samples":   func(r *share.Run) { r.Usage.GPUBusy.Seconds = 10 },
		"no memory":     func(r *share.Run) { r.Usage.GPUMemory = nil },
		"still running": func(r *share.Run) { r.End = nil },
		"never started": func(r *share.Run) { r.AddNote(share.NoteRefused, "") },
	} {
		r := run(1, "a", 0.05, 1)
		spoil(&r)
		if got := lookup(r); shards(got, 3) != 8 || !strings.Contains(got.Size(speed.Fitted(), 3).Reason, "whole GPU") {
			t.Errorf("%s: %d shards", name, shards(got, 3))
		}
	}
}

func TestSize(t *testing.T) {
	light, heavy := lookup(run(1, "a", 0.1, 18)), lookup(run(1, "a", 0.95, 12))
	if size := light.Size(speed.Fitted(), 0); shards(light, 0) != 3 || size.CPUs != 3 || !strings.Contains(size.Reason, "18.0 GiB") {
		t.Errorf("got %+v", size)
	}
	if idle, crowded := shards(heavy, 0), shards(heavy, 100); idle < 6 || crowded != 2 {
		t.Errorf("a heavy job got %d shards on an idle cluster and %d on a crowded one", idle, crowded)
	}
}

func TestTooSmallAGuessIsCorrected(t *testing.T) {
	for refused, want := range map[uint64]int{0: 2, 11 * share.GiB: 2, 40 * share.GiB: 6, 500 * share.GiB: 8} {
		failed := run(2, "a", 0.1, 3)
		failed.Allocations[0].MemoryLimit, failed.Outcome = new(card.Limit(1, 8)), share.Failed
		failed.Usage.Kernels = &share.Kernels{Refusals: 1, LargestRefused: refused}
		p := lookup(run(1, "a", 0.1, 3), failed)
		if got := shards(p, 0); got != want || !strings.Contains(p.Size(speed.Fitted(), 0).Reason, "ran out") {
			t.Errorf("refused %d: %d shards, want %d", refused, got, want)
		}
	}
}

func TestSharingDoesNotDistortTheProfile(t *testing.T) {
	stretched, waiting := run(2, "a", 0.9, 1), run(3, "a", 0.2, 1)
	stretched.Allocations[0] = share.Allocation{Mode: share.MPS, Share: 0.25}
	if got := lookup(run(1, "a", 0.3, 1), stretched).Use.Busy; got != 0.3 {
		t.Errorf("a capped run made it %v busy", got)
	}
	waiting.Allocations[0] = share.Allocation{Mode: share.Timeslice, Share: 0.25}
	waiting.Usage.Kernels = &share.Kernels{WaitedSeconds: new(50.0)}
	waiting.Usage.Kernels.Bursts[15], waiting.Usage.Kernels.Gaps[16] = 10, 10
	if got := lookup(waiting); got.Use.Busy != 0.4 || !got.Bursty || *got.Seconds != 50 {
		t.Errorf("a run that waited half of its time gave %+v, %v s", got.Use, *got.Seconds)
	}
}
