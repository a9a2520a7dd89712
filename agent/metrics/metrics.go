// Package metrics serves a node's state to Prometheus. Anyone who reaches the port can read it, and
// every label value is a stored series, so unless the admin asks, no label names a job or a user,
// and the number of series depends on the hardware alone. An unknown value is left out.
package metrics

import (
	"context"
	"slices"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"cotenant/agent/share"
	"cotenant/db"
)

const storeTimeout = 5 * time.Second

// Store is the part of the database that is measured.
type Store interface {
	Backlog(context.Context) (db.Backlog, error)
	Size(context.Context) (int64, error)
}

// Collector reads its sources at each scrape.
type Collector struct {
	Status    func() share.Status
	Store     Store
	IdleAfter func() time.Duration
	NameJobs  func() bool // nil for never
}

func describe(name, help string, labels ...string) *prometheus.Desc {
	return prometheus.NewDesc("cotenant_"+name, help, append([]string{"node"}, labels...), nil)
}

var (
	nodeInfo     = describe("node_info", "Always 1. Names the NVIDIA driver.", "driver")
	databaseSize = describe("database_size_bytes", "Size of the node's database.")
	outboxRuns   = describe("outbox_runs", "Ended runs whose summary is not confirmed in Slurm's accounting.", "state")

	gpuInfo        = describe("gpu_info", "Always 1. Describes the GPU.", "uuid", "name", "type", "device")
	gpuMode        = describe("gpu_mode", "1 for the mode that the GPU is in.", "uuid", "mode")
	gpuMemory      = describe("gpu_memory_bytes", "The GPU's memory.", "uuid")
	gpuMemoryUsed  = describe("gpu_memory_used_bytes", "Memory in use on the GPU.", "uuid")
	gpuBusy        = describe("gpu_busy_ratio", "Fraction of the time that a kernel ran on the GPU.", "uuid")
	gpuPower       = describe("gpu_power_watts", "Power that the GPU draws.", "uuid")
	gpuEnergy      = describe("gpu_energy_joules_total", "Energy that the GPU used since the agent started.", "uuid")
	gpuIdleEnergy  = describe("gpu_idle_energy_joules_total", "Estimate of the part of that energy charged to no job.", "uuid")
	gpuJobs        = describe("gpu_jobs", "Jobs that hold the GPU or a share of it.", "uuid")
	gpuGuests      = describe("gpu_guests", "Guests on the GPU. They are in no other figure of its jobs.", "uuid")
	gpuAllocated   = describe("gpu_allocated_ratio", "Fraction of the GPU that jobs hold.", "uuid")
	gpuUsed        = describe("gpu_used_ratio", "Fraction of the GPU that its jobs use. Absent if one job's use is unknown.", "uuid")
	gpuIdleJobs    = describe("gpu_idle_jobs", "Jobs known to have been idle for metrics.idle_after.", "uuid")
	gpuIdleHeld    = describe("gpu_idle_allocated_ratio", "Fraction of the GPU that those idle jobs hold.", "uuid")
	gpuIdleMemory  = describe("gpu_idle_memory_bytes", "The GPU memory that those idle jobs hold.", "uuid")
	gpuUnmeasured  = describe("gpu_unmeasured_jobs", "Jobs whose GPU use is unknown. They never count as idle.", "uuid")
	gpuUnenforced  = describe("gpu_unenforced_jobs", "Share jobs that run without limits since the agent was down at their start.", "uuid")
	gpuShortfalls  = describe("gpu_shortfalls_total", "Jobs whose guarantee was not in force, since the agent started.", "uuid")
	gpuTimeShort   = describe("gpu_shortfall_seconds_total", "For how long those guarantees were not in force.", "uuid")
	gpuMIGInstance = describe("gpu_mig_instances", "MIG instances on the GPU.", "uuid", "profile", "state")
)

// Describe sends nothing, since which metrics exist depends on what the driver knows.
func (Collector) Describe(chan<- *prometheus.Desc) {}

// Collect sends the node's metrics.
func (c Collector) Collect(out chan<- prometheus.Metric) {
	status := c.Status()
	node := series{out, []string{status.Node}}
	node.gauge(nodeInfo, 1, status.Driver)
	memory, nameJobs := memorySharesOf(status.GPUs), c.NameJobs != nil && c.NameJobs()
	for _, gpu := range status.GPUs {
		device := series{out, []string{status.Node, gpu.UUID}}
		device.collectDevice(gpu)
		device.collectHarm(gpu.Harm)
		device.collectGuests(gpu.Guests)
		device.collectJobs(gpu.Jobs, c.IdleAfter(), memory)
		for _, job := range gpu.Jobs {
			if nameJobs {
				device.collectJob(job, memory.of(job))
			}
		}
	}

	ctx, cancel := context.WithTimeout(context.Background(), storeTimeout)
	defer cancel()
	if size, err := c.Store.Size(ctx); err == nil {
		node.gauge(databaseSize, float64(size))
	}
	if backlog, err := c.Store.Backlog(ctx); err == nil {
		node.gauge(outboxRuns, float64(backlog.Waiting), "waiting")
		node.gauge(outboxRuns, float64(backlog.Parked), "blocked")
	}
}

// series sends metrics that begin with the same labels.
type series struct {
	out    chan<- prometheus.Metric
	labels []string
}

func (s series) gauge(desc *prometheus.Desc, value float64, labels ...string) {
	s.ifKnown(desc, prometheus.GaugeValue, &value, labels...)
}

func (s series) counter(desc *prometheus.Desc, value float64, labels ...string) {
	s.ifKnown(desc, prometheus.CounterValue, &value, labels...)
}

func (s series) ifKnown(desc *prometheus.Desc, kind prometheus.ValueType, value *float64, labels ...string) {
	if value == nil {
		return
	}
	metric, err := prometheus.NewConstMetric(desc, kind, *value, slices.Concat(s.labels, labels)...)
	if err != nil {
		metric = prometheus.NewInvalidMetric(desc, err)
	}
	s.out <- metric
}

func (s series) collectDevice(gpu share.GPUStatus) {
	s.gauge(gpuInfo, 1, gpu.Name, gpu.Type, gpu.Device)
	s.gauge(gpuMode, 1, gpu.Mode)
	if gpu.MemoryBytes > 0 {
		s.gauge(gpuMemory, float64(gpu.MemoryBytes))
	}
	s.ifKnown(gpuMemoryUsed, prometheus.GaugeValue, gpu.MemoryUsed)
	s.ifKnown(gpuBusy, prometheus.GaugeValue, gpu.Busy)
	s.ifKnown(gpuPower, prometheus.GaugeValue, gpu.Watts)
	s.ifKnown(gpuEnergy, prometheus.CounterValue, gpu.EnergyJoules)
	s.ifKnown(gpuIdleEnergy, prometheus.CounterValue, gpu.IdleEnergyJoules)
	s.counter(gpuShortfalls, float64(gpu.Shortfalls))
	s.counter(gpuTimeShort, gpu.ShortfallSeconds)

	instances := map[[2]string]float64{}
	for _, instance := range gpu.MIGInstances {
		instances[[2]string{instance.Profile, instance.State}]++
	}
	for labels, count := range instances {
		s.gauge(gpuMIGInstance, count, labels[:]...)
	}
}

func (s series) collectJobs(jobs []share.JobStatus, idleAfter time.Duration, memory memoryShares) {
	var guests, allocated, used, idle, idleHeld, unmeasured, unenforced float64
	idleMemory := new(0.0)
	for _, job := range jobs {
		if job.GRES == share.GuestGRES {
			guests++
			continue
		}
		allocated += job.Share
		if job.Mode == share.Unenforced {
			unenforced++
		}
		if job.Now == nil || job.Now.GPUUsed == nil {
			unmeasured++
			continue
		}
		used += *job.Now.GPUUsed
		if job.IdleSeconds >= idleAfter.Seconds() {
			idle++
			idleHeld += job.Share
			if bytes := memory.of(job); bytes != nil && idleMemory != nil {
				*idleMemory += *bytes
			} else {
				idleMemory = nil
			}
		}
	}
	s.gauge(gpuJobs, float64(len(jobs))-guests)
	s.gauge(gpuGuests, guests)
	s.ifKnown(gpuIdleMemory, prometheus.GaugeValue, idleMemory)
	s.gauge(gpuAllocated, allocated)
	s.gauge(gpuIdleJobs, idle)
	s.gauge(gpuIdleHeld, idleHeld)
	s.gauge(gpuUnmeasured, unmeasured)
	s.gauge(gpuUnenforced, unenforced)
	if unmeasured == 0 {
		s.gauge(gpuUsed, used)
	}
}
