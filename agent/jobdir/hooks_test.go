package jobdir

import (
	"testing"
	"time"
)

func TestAnEndingKeepsItsTime(t *testing.T) {
	runDir, ended := t.TempDir(), time.Now().Add(-time.Hour).Truncate(time.Second)
	for _, ending := range []Ending{{JobID: 1, Time: ended}, {JobID: 2}} {
		if err := ending.Leave(runDir); err != nil {
			t.Fatal(err)
		}
	}
	if got := Endings(runDir); len(got) != 2 || !got[0].Time.Equal(ended) || time.Since(got[1].Time) > time.Minute {
		t.Errorf("%+v", got)
	}
}

func TestWhichPrologsWait(t *testing.T) {
	runDir := t.TempDir()
	if !PrologMustWait(runDir, "0") {
		t.Error("a prolog does not wait for an agent that has named no GPUs yet")
	}
	for _, c := range []struct {
		awaited []int
		jobGPUs string
		want    bool
	}{
		{nil, "0,1", false}, {nil, "", false}, {[]int{1}, "0", false}, {[]int{1}, "10", false},
		{[]int{1}, "0,1", true}, {[]int{1}, "", true}, {[]int{1}, "GPU-1234", true},
	} {
		if err := SetAwaited(runDir, c.awaited); err != nil || PrologMustWait(runDir, c.jobGPUs) != c.want {
			t.Errorf("%+v: %v", c, err)
		}
	}
}
