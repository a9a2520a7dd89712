package fleet

import (
	"cmp"
	"regexp"
	"strconv"
	"time"

	"cotenant/agent/share"
	"cotenant/agent/slurm"
)

var sizeInType = regexp.MustCompile(`(?i)(?:^|\D)(\d{2,3})gb`)

// HoldsOneGPU tells whether the job has just one whole GPU, which a share could replace. A MIG slice
// that Slurm lists as a GPU is none.
func (j Job) HoldsOneGPU() bool {
	return j.GRES == "gpu" && orZero(j.GPUs) == 1 && slurm.TRES{GPUType: string(j.GPUType)}.MIGProfile() == ""
}

// BusyIsPeak tells whether the job's use is known only from Slurm, which keeps each step's highest sample.
func (j Job) BusyIsPeak() bool { return j.SacctBusy != nil && j.Usage().BusySource == "sacct" }

// StandIn makes a run out of what Slurm or jobstats measured of a job with one GPU, so that it can be
// judged as cotenant's own records are. It is nil if they measured too little.
//
// The GPU's size is jobstats', or else gpuMemory, or else the one in its type's name. It is 0 if none is known.
func (j Job) StandIn(gpuMemory float64) *share.Run {
	if !j.HoldsOneGPU() || j.SacctBusy == nil || j.otherPeak == nil || j.Elapsed == nil {
		return nil
	}
	size := cmp.Or(orZero(j.otherHeld), gpuMemory)
	if size == 0 {
		if match := sizeInType.FindStringSubmatch(string(j.GPUType)); match != nil {
			gibs, _ := strconv.ParseFloat(match[1], 64)
			size = gibs * float64(share.GiB)
		}
	}
	run := &share.Run{
		End: new(time.Time{}.Add(time.Duration(*j.Elapsed * float64(time.Second)))), Usage: j.Usage(),
		Allocations: []share.Allocation{{Mode: share.Whole, GRES: "gpu", Count: 1, CountPerGPU: 1, Share: 1, GPUMemory: uint64(size)}},
	}
	run.Usage.GPUMemory = &share.Stat{Mean: *j.otherPeak, Peak: *j.otherPeak, Seconds: *j.Elapsed}
	return run
}
