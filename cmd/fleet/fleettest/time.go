package fleettest

import (
	"bytes"
	"os/exec"
	"syscall"
	"testing"
	"time"
)

// Time runs a built program, so that its start and its peak memory count, and checks that it prints
// what is wanted. The CPU time includes that of the agents that this process plays.
func Time(b *testing.B, program, want string, args ...string) {
	var peakKiB int64
	before := cpuTime()
	for b.Loop() {
		cmd := exec.Command(program, args...)
		if out, err := cmd.CombinedOutput(); err != nil || !bytes.Contains(out, []byte(want)) {
			b.Fatalf("want %q; got %v (run make first):\n%.1000s", want, err, out)
		}
		peakKiB = max(peakKiB, cmd.ProcessState.SysUsage().(*syscall.Rusage).Maxrss)
	}
	b.ReportMetric(float64(peakKiB)/1024, "peak-MiB")
	b.ReportMetric((cpuTime()-before).Seconds()/float64(b.N), "cpu-s/op")
}

func cpuTime() (total time.Duration) {
	for _, who := range []int{syscall.RUSAGE_SELF, syscall.RUSAGE_CHILDREN} {
		var used syscall.Rusage
		_ = syscall.Getrusage(who, &used) // it fails only for an unknown who
		total += time.Duration(used.Utime.Nano() + used.Stime.Nano())
	}
	return total
}
