package jobdir

import (
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"
)

func TestStepListFollowsChangesThatTheFoldersTimeHides(t *testing.T) {
	dir := For(t.TempDir(), 1)
	var list StepList
	must := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	// Every change is given the time of a tick, as a coarse clock would.
	note := func(name, text string, tick int64) {
		must(os.WriteFile(filepath.Join(dir.steps(), name), []byte(text), 0o600))
		must(os.Chtimes(dir.steps(), time.Time{}, time.Unix(tick, 0)))
	}
	want := func(steps ...Step) {
		t.Helper()
		if got := list.Read(dir); !slices.Equal(got, steps) {
			t.Errorf("got %v, want %v", got, steps)
		}
	}
	want()
	want()
	must(dir.Create())
	note("7", "a", 1)
	want(Step{7, "a"})
	note("8", "", 1)
	want(Step{7, "a"}, Step{8, ""})
	want(Step{7, "a"}, Step{8, ""})
	note("8", "b", 1)
	want(Step{7, "a"}, Step{8, "b"})
	note("7", "unread", 1)
	want(Step{7, "a"}, Step{8, "b"})
	must(dir.Remove())
	want()
}
