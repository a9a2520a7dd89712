package totals

import (
	"strings"
	"time"

	"cotenant/cmd/fleet"
)

// Period is a stretch of time.
type Period struct {
	Start time.Time `json:"start"`
	End   time.Time `json:"end"`
}

func (p Period) hours() float64 { return p.End.Sub(p.Start).Hours() }

func (p Period) String() string { return minute(p.Start) + " to " + minute(p.End) }

func minute(moment time.Time) string { return moment.Local().Format("2006-01-02 15:04") }

// Before is the totals of the period that ends where a summary's begins, and is as long.
type Before struct {
	Period
	Total *Totals `json:"total"`
	// FirstEnd is when the first job ended in it. Records may have been kept, or dumped, only from about then.
	FirstEnd time.Time `json:"first_job_ended"`
}

// Comparison sums up the period before another.
type Comparison struct {
	Period
	builder  *Builder
	firstEnd time.Time
}

// Comparison is for the period before the builder's, with its settings. It is nil if that has an open end.
func (b *Builder) Comparison() *Comparison {
	before := Period{b.since.Add(-b.until.Sub(b.since)), b.since}
	if b.since.IsZero() || b.until.IsZero() || before.hours() <= 0 || before.Start.Unix() <= 0 {
		return nil
	}
	builder := NewBuilder(before.Start, before.End, 0)
	builder.Prices, builder.GPUMemory, builder.ShardsPerGPU = b.Prices, b.GPUMemory, b.ShardsPerGPU
	return &Comparison{Period: before, builder: builder}
}

// Add takes in a run, if it ran in the period.
func (c *Comparison) Add(job fleet.Job) {
	if job.Start == nil || job.Elapsed == nil || !(fleet.Filter{Since: c.Start, Until: c.End}).Matches(job) {
		return
	}
	c.builder.Add(job)
	if end := job.Start.Add(time.Duration(*job.Elapsed * float64(time.Second))); end.Before(c.End) && (c.firstEnd.IsZero() || end.Before(c.firstEnd)) {
		c.firstEnd = end
	}
}

// Before ends the pass. It is nil if no job ended in the period: records that begin with the later
// one still have the jobs that ran into that.
func (c *Comparison) Before() *Before {
	if c.firstEnd.IsZero() {
		return nil
	}
	return &Before{Period: c.Period, Total: c.builder.Summary().Total, FirstEnd: c.firstEnd}
}

// SetInstalled counts these GPUs as installed all through the period, and the one before.
func (s *Summary) SetInstalled(installed fleet.Installed) {
	if installed.GPUs == 0 {
		return
	}
	s.InstalledGPUs = &installed.GPUs
	if s.Period == nil {
		return
	}
	set := func(totals *Totals, gpus int) {
		if gpus > 0 {
			totals.Installed = new(float64(gpus) * s.Period.hours())
		}
	}
	set(s.Total, installed.GPUs)
	if s.Before != nil {
		set(s.Before.Total, installed.GPUs)
	}
	for _, group := range s.ByPartition {
		set(group, installed.ByPartition[string(group.Name)])
	}
	for _, group := range s.ByGPUType {
		if group.Name == "" && value(group.Held) > 0 { // Its hours would be missing from some type's.
			return
		}
	}
	for _, group := range s.ByGPUType {
		set(group, installed.ByType[strings.ToLower(string(group.Name))])
	}
}
