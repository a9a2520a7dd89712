package metrics

import (
	"slices"
	"strconv"
	"strings"

	"github.com/prometheus/client_golang/prometheus"

	"cotenant/agent/share"
)

// maxLabelBytes keeps a user's text from filling Prometheus.
const maxLabelBytes = 128

// Prometheus keeps the label "job" for itself.
var (
	jobInfo = describe("job_info", "Always 1. Describes a job on the GPU.", "uuid", "job_id",
		"display_id", "job_name", "user", "account", "partition", "mode")
	jobAllocated   = describe("job_allocated_ratio", "Fraction of the GPU that the job holds.", "uuid", "job_id")
	jobBusy        = describe("job_busy_ratio", "Fraction of the time that the job's kernels run; the mean over its GPUs on the node.", "uuid", "job_id")
	jobUsed        = describe("job_used_ratio", "Fraction of the GPU that the job uses; the mean over its GPUs on the node.", "uuid", "job_id")
	jobMemoryLimit = describe("job_memory_limit_bytes", "The GPU memory that the job may allocate.", "uuid", "job_id")
	jobMemoryUsed  = describe("job_memory_used_bytes", "The GPU memory that the job holds; the mean over its GPUs on the node.", "uuid", "job_id")
	jobIdle        = describe("job_idle_seconds", "For how long the job has been known to be idle.", "uuid", "job_id")
	jobWaited      = describe("job_waited_seconds_total", "Time for which the job waited for its turn.", "uuid", "job_id")
	jobRefusals    = describe("job_refused_allocations_total", "The job's allocations that were refused at its limit.", "uuid", "job_id")
)

// memoryShares divides the memory of each job, which is sampled as a sum, among its GPUs.
type memoryShares map[uint32]float64

func memorySharesOf(gpus []share.GPUStatus) memoryShares {
	cards := memoryShares{}
	for _, gpu := range gpus {
		for _, job := range gpu.Jobs {
			cards[job.JobID]++
		}
	}
	return cards
}

func (m memoryShares) of(job share.JobStatus) *float64 {
	if job.Now == nil || job.Now.GPUMemory == nil {
		return nil
	}
	return new(*job.Now.GPUMemory / m[job.JobID])
}

func (s series) collectJob(job share.JobStatus, memory *float64) {
	s.labels = slices.Concat(s.labels, []string{strconv.FormatUint(uint64(job.JobID), 10)})
	s.gauge(jobInfo, 1, label(job.DisplayID), label(job.Name), label(job.User), label(job.Account), label(job.Partition), string(job.Mode))
	s.gauge(jobAllocated, job.Share)
	if job.MemoryLimit != nil {
		s.gauge(jobMemoryLimit, float64(*job.MemoryLimit))
	}
	s.ifKnown(jobMemoryUsed, prometheus.GaugeValue, memory)
	if job.Now != nil && job.Now.GPUBusy != nil {
		s.gauge(jobBusy, *job.Now.GPUBusy)
		s.ifKnown(jobUsed, prometheus.GaugeValue, job.Now.GPUUsed)
		s.gauge(jobIdle, job.IdleSeconds)
	}
	if job.Kernels != nil {
		s.ifKnown(jobWaited, prometheus.CounterValue, job.Kernels.WaitedSeconds)
		s.counter(jobRefusals, float64(job.Kernels.Refusals))
	}
}

// label makes any bytes a label's value. One that is not UTF-8 would fail the whole scrape.
func label(text string) string { return strings.ToValidUTF8(text[:min(len(text), maxLabelBytes)], "?") }
