package packed

import (
	"encoding/hex"
	"math"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"cotenant/agent/share"
	"cotenant/db/dbtest"
)

func convert[From, To any](t *testing.T, from From) (to To) {
	t.Helper()
	data, err := For[From]().Marshal(&from)
	if err == nil {
		err = For[To]().Unmarshal(data, &to)
	}
	if err != nil {
		t.Fatal(err)
	}
	return to
}

func TestRunsComeBack(t *testing.T) {
	zeros := share.Run{Notes: []share.Note{}, End: &time.Time{}, Usage: share.Usage{GPUBusy: &share.Stat{}, EnergyJoules: new(0.0)}}
	zeros.UID = -1
	page := share.Page{Runs: []share.Run{dbtest.Run(10), {}, zeros}, Next: math.MaxInt64}
	if diff := cmp.Diff(page, convert[share.Page, share.Page](t, page)); diff != "" {
		t.Error(diff)
	}
}

type before struct {
	Name    string    `json:"name"`
	Dropped []float64 `json:"dropped"`
	Gone    bool      `json:"gone"`
	Count   *int      `json:"count"`
	When    time.Time `json:"when"`
}

type after struct {
	Number *int              `json:"count"`
	Added  map[string]*int   `json:"added"`
	Name   string            `json:"name"`
	Env    map[string]string `json:"env"`
}

var old = before{Name: "a", Dropped: []float64{0.25, -3}, Gone: true, Count: new(0), When: time.Unix(1767225600, 5)}

func TestFieldsMayComeGoAndMove(t *testing.T) {
	if diff := cmp.Diff(after{Name: "a", Number: new(0)}, convert[before, after](t, old)); diff != "" {
		t.Error(diff)
	}
	newer := after{Name: "b", Added: map[string]*int{"x": nil, "y": new(2)}}
	if diff := cmp.Diff(newer, convert[after, after](t, newer)); diff != "" {
		t.Error(diff)
	}
	if diff := cmp.Diff(before{Name: "b"}, convert[after, before](t, newer)); diff != "" {
		t.Error(diff)
	}
}

// Databases hold these bytes, so they must never change.
func TestFormIsFrozen(t *testing.T) {
	data, err := For[before]().Marshal(&old)
	if got := hex.EncodeToString(data); err != nil || got != "1c0dfc016163130602bfa003c0118a9e01c48800391c0680f2d6ca0605" {
		t.Errorf("packed as %s, %v", got, err)
	}
}

func TestNaNIsRefusedByName(t *testing.T) {
	_, err := For[share.Usage]().Marshal(&share.Usage{GPUBusy: &share.Stat{Mean: math.NaN()}})
	if err == nil || !strings.Contains(err.Error(), "gpu_busy: mean") {
		t.Errorf("the error is %v", err)
	}
}

func TestCutRecordIsAnError(t *testing.T) {
	codec := For[share.Run]()
	data, _ := codec.Marshal(new(dbtest.Run(10)))
	for length := range data {
		if codec.Unmarshal(data[:length], new(share.Run)) == nil {
			t.Fatalf("%d of %d bytes were read without an error", length, len(data))
		}
		if runs, err := codec.UnmarshalAll(slices.Concat(data, data[:length]), nil); (err == nil) != (length == 0) || err == nil && len(runs) != 1 {
			t.Fatalf("a run and %d bytes were read as %d runs, %v", length, len(runs), err)
		}
	}
}

func FuzzUnmarshal(f *testing.F) {
	codec := For[share.Run]()
	seed, _ := codec.Marshal(new(dbtest.Run(10)))
	f.Add(seed)
	f.Fuzz(func(t *testing.T, data []byte) {
		var run, again share.Run
		if codec.Unmarshal(data, &run) != nil {
			return
		}
		if data, err := codec.Marshal(&run); err == nil {
			if err := codec.Unmarshal(data, &again); err != nil || !cmp.Equal(run, again) {
				t.Errorf("%v: %s", err, cmp.Diff(run, again))
			}
		}
	})
}
