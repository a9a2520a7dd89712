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
		out := finder{want: []byte(want)}
		cmd.Stdout, cmd.Stderr = &out, &out
		if err := cmd.Run(); err != nil || !out.found {
			b.Fatalf("want %q; got %v (run make first), and at the end:\n%s", want, err, out.tail)
		}
		peakKiB = max(peakKiB, cmd.ProcessState.SysUsage().(*syscall.Rusage).Maxrss)
	}
	b.ReportMetric(float64(peakKiB)/1024, "peak-MiB")
	b.ReportMetric((cpuTime()-before).Seconds()/float64(b.N), "cpu-s/op")
}

// finder looks for a text in output that it does not keep. Linux counts this process's peak of memory
// as that of each program that it starts.
type finder struct {
	want, tail []byte
	found      bool
}

func (f *finder) Write(text []byte) (int, error) {
	f.tail = append(f.tail, text...)
	f.found = f.found || bytes.Contains(f.tail, f.want)
	f.tail = f.tail[:copy(f.tail, f.tail[max(len(f.tail)-1000, 0):])]
	return len(text), nil
}

func cpuTime() (total time.Duration) {
	for _, who := range []int{syscall.RUSAGE_SELF, syscall.RUSAGE_CHILDREN} {
		var used syscall.Rusage
		_ = syscall.Getrusage(who, &used) // it fails only for an unknown who
		total += time.Duration(used.Utime.Nano() + used.Stime.Nano())
	}
	return total
}
