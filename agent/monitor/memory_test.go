package monitor

import (
	"bufio"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"testing"
	"time"

	"cotenant/agent/jobdir"
	"cotenant/agent/share"
)

// startWorkers starts a shell that holds 40 MB and forks four workers, each of which then runs a command.
func startWorkers(t *testing.T, command string) {
	const workers = 4
	shell := exec.Command("sh", "-c", fmt.Sprintf(`fill() { head -c 40000000 /dev/zero | tr '\0' x; }
		exec 3<&0; data=$(fill); for _ in $(seq %d); do { %s; echo; read -r _ <&3; } & done; wait`, workers, command))
	input, _ := shell.StdinPipe()
	output, _ := shell.StdoutPipe()
	if err := shell.Start(); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		input.Close()
		_ = shell.Wait()
	})
	ready := bufio.NewScanner(output)
	for range workers {
		ready.Scan()
	}
}

// measured samples this process's children until their PSS is known, and returns the peak and the
// largest of their resident sets.
func measured(t *testing.T) (peak, largest uint64) {
	var meter HostMeter
	for known := false; !known; time.Sleep(time.Millisecond) {
		known = len(meter.steps) > 0 && meter.steps[0].pss.last.Load() != nil
		host := meter.Read(new(Census), []jobdir.Step{{Daemon: os.Getpid()}}, time.Now())
		peak = max(peak, host.RSS)
		for _, pid := range host.PIDs {
			stat, _ := new(Census).Stats.Stat(pid)
			largest = max(largest, stat.RSS)
		}
		if meter.steps[0].pss == nil {
			t.Fatalf("%d MiB was summed without a look at what is shared", host.RSS/share.MiB)
		}
	}
	return peak, largest
}

func TestPagesThatWorkersShareCountOnce(t *testing.T) {
	startWorkers(t, "true")
	if peak, one := measured(t); peak < 40e6 || peak > one+one/4 {
		t.Errorf("%d MiB for processes that share %d", peak/share.MiB, one/share.MiB)
	}
}

func TestWorkersOwnPagesAllCount(t *testing.T) {
	startWorkers(t, "own=$(fill)")
	if peak, _ := measured(t); peak < 5*40e6 {
		t.Errorf("%d MiB for five times 40 MB", peak/share.MiB)
	}
}

func TestAMemoryCgroupSparesTheWalkOfPages(t *testing.T) {
	resident := residentSets{largest: 100 * share.MiB, sum: 800 * share.MiB}
	for name, text := range map[string]string{
		"v1": "cache 9999999999\nrss 0\nmapped_file 0\ntotal_cache 9999999999\ntotal_rss 209715200\ntotal_rss_huge 0\ntotal_mapped_file 10485760\n",
		"v2": "anon 209715200\nfile 9999999999\nfile_mapped 10485760\nanon_thp 0\n",
	} {
		step := meteredStep{located: located{memory: t.TempDir()}}
		if err := os.WriteFile(filepath.Join(step.memory, "memory.stat"), []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
		if got := step.memoryOf(nil, resident, time.Now()); got != 210*share.MiB || step.pss != nil {
			t.Errorf("%s: %d MiB", name, got/share.MiB)
		}
	}
	for text, want := range map[string]string{
		"6:freezer:/slurm/uid_7/job_41/step_0\n4:memory:/slurm/uid_7/job_41/step_0/task_0": CgroupRoot + "/memory/slurm/uid_7/job_41/step_0",
		"6:freezer:/slurm/uid_7/job_41/step_0\n4:memory:/system.slice\n0::/":               "",
		"0::/slurmstepd.scope/job_41/step_0/user/task_0":                                   CgroupRoot + "/slurmstepd.scope/job_41/step_0",
	} {
		if got := memoryCgroup(text); got != want {
			t.Errorf("%q: %q", text, got)
		}
	}
}
