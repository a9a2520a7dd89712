package proc

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/prometheus/procfs"
)

// stopped starts a process whose figures stand still, under a name that imitates the fields after it.
func stopped(t *testing.T) *exec.Cmd {
	shell := filepath.Join(t.TempDir(), "a) Z 1 (b")
	if err := os.Symlink("/bin/sh", shell); err != nil {
		t.Fatal(err)
	}
	child := exec.Command(shell, "-c", "count() { i=0; while [ $i -lt 50000 ]; do i=$((i+1)); done; }; (count); count; kill -STOP $$")
	if err := child.Start(); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = child.Process.Kill(); _ = child.Wait() })
	if _, err := syscall.Wait4(child.Process.Pid, nil, syscall.WUNTRACED, nil); err != nil {
		t.Fatal(err)
	}
	return child
}

func TestStatAgreesWithProcfs(t *testing.T) {
	pid := stopped(t).Process.Pid
	process, _ := procfs.NewProc(pid)
	theirs, err := process.Stat()
	if err != nil || theirs.CUTime+theirs.CSTime == 0 {
		t.Fatal(theirs, err)
	}
	want := Stat{
		Parent: os.Getpid(), Seconds: theirs.CPUTime(), ReapedSeconds: float64(theirs.CUTime+theirs.CSTime) / 100,
		Started: theirs.Starttime, RSS: uint64(theirs.ResidentMemory()),
	}
	if got, _ := ReadStat(pid); got != want {
		t.Errorf("got %+v, want %+v", got, want)
	}
	if threads := Threads(pid); !slices.Equal(threads, []int{pid}) {
		t.Errorf("threads %v", threads)
	}
	schedstat, err := process.Schedstat()
	if waited, known := Waited(pid, pid); known != (err == nil) || waited < schedstat.WaitingNanoseconds || waited > schedstat.WaitingNanoseconds+1e9 {
		t.Errorf("waited %d ns (%v), want %d (%v)", waited, known, schedstat.WaitingNanoseconds, err)
	}
}

func TestReaderKeepsOnlyWhatIsRead(t *testing.T) {
	child := stopped(t)
	openFiles := func() int { entries, _ := os.ReadDir("/proc/self/fd"); return len(entries) }
	before := openFiles()
	var reader Reader
	for range 3 {
		for _, pid := range []int{child.Process.Pid, os.Getpid(), os.Getpid()} {
			if _, alive := reader.Stat(pid); !alive {
				t.Fatalf("process %d is not seen", pid)
			}
		}
		reader.EndRound()
	}
	if kept := openFiles() - before; kept != 2 {
		t.Errorf("%d files are kept for two processes", kept)
	}
	_ = child.Process.Kill()
	_, _ = syscall.Wait4(child.Process.Pid, nil, 0, nil)
	if stat, alive := reader.Stat(child.Process.Pid); alive {
		t.Errorf("a process that has gone reads as %+v", stat)
	}
	reader.EndRound()
	if kept := openFiles() - before; kept != 0 {
		t.Errorf("%d files are kept for no process", kept)
	}
}

func TestNumbersOfSeveralPages(t *testing.T) {
	var text strings.Builder
	var want []int
	for pid := range 5000 {
		want = append(want, pid)
		fmt.Fprintln(&text, pid)
	}
	path := filepath.Join(t.TempDir(), "cgroup.procs")
	if err := os.WriteFile(path, []byte(text.String()), 0o600); err != nil {
		t.Fatal(err)
	}
	if got := Numbers(path); !slices.Equal(got, want) {
		t.Errorf("read %d of %d numbers", len(got), len(want))
	}
}

func FuzzStat(f *testing.F) {
	f.Add("7 (sh) S 1 7 7 0 -1 4194304 80 0 0 0 3 4 5 6 20 0 1 0 900 2654208 220 18446744073709551615")
	f.Fuzz(func(t *testing.T, line string) {
		if stat, ok := parseStat([]byte(line)); !ok && stat != (Stat{}) || stat.Parent < 0 || stat.Seconds < 0 {
			t.Errorf("%+v, %v", stat, ok)
		}
	})
}
