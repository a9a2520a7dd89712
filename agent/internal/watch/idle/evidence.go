package idle

import (
	"fmt"
	"os"
	"slices"
	"syscall"
	"time"

	"cotenant/agent/internal/watch"
)

const (
	// busyAbove is what the driver reads as more than nothing. The interposer counts single launches.
	busyAbove = 0.005
	// stallAfter is how late a sample may be. The driver's figure says nothing of a longer gap.
	stallAfter = 3 * time.Second
)

// isIdle tells whether a job is known to have done nothing with any of its cards here between two observations.
func isIdle(last, o *watch.Observation, interval time.Duration) bool {
	if last == nil || o.Sample.Time.Sub(last.Sample.Time) > interval+stallAfter {
		return false
	}
	for _, use := range o.Uses {
		if use.Worked || use.Busy == nil && !hasNoProcess(o) || use.Busy != nil && *use.Busy >= busyAbove {
			return false
		}
	}
	if o.Job.HoldsShare() && ownerWorksOutside(o) {
		return false
	}
	if before, now := last.Sample.GPUMemory, o.Sample.GPUMemory; before != nil && now != nil && *now > *before {
		return false // It is loading.
	}
	if before, now := last.Kernels, o.Kernels; now != nil { // A job that waits for its turn has work too.
		return before != nil && now.Launches == before.Launches && now.KnownWait() == before.KnownWait()
	}
	return true
}

// hasNoProcess is true of a share with no step on this node. A whole GPU has the driver's own figure.
func hasNoProcess(o *watch.Observation) bool {
	return o.Job.HoldsShare() && o.Device.Memory != nil && len(o.Job.Dir.Steps()) == 0
}

// ownerWorksOutside tells whether the card has a process that is in no job and may be this one's owner's,
// as after an ssh login that Slurm did not adopt.
func ownerWorksOutside(o *watch.Observation) bool {
	for pid := range o.Device.Memory {
		if slices.ContainsFunc(o.Round, func(other *watch.Observation) bool { return slices.Contains(other.Claim.PIDs, pid) }) {
			continue
		}
		process, err := os.Stat(fmt.Sprint("/proc/", pid))
		if err != nil || int(process.Sys().(*syscall.Stat_t).Uid) == o.Job.UID && !watch.IsMPSServer(pid) {
			return true
		}
	}
	return false
}
