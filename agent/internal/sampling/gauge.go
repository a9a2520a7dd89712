package sampling

import (
	"sync/atomic"
	"time"

	"cotenant/agent/internal/roster"
	"cotenant/agent/internal/watch"
	"cotenant/agent/meter"
)

const (
	// requestRest spaces the searches for processes that ask to be measured, however often jobs ring.
	requestRest = 5 * time.Millisecond
	// measureRest spaces one job's measurements, so that a job that asks in a loop leaves the driver to the others.
	measureRest = 20 * time.Millisecond
)

// gauge has one job charged for the memory that the driver takes by itself. Each job is measured in
// a goroutine of its own, so a call that hangs holds up no job on another card.
type gauge struct {
	job   *roster.Job
	page  *meter.Page
	limit uint64

	wanted    atomic.Bool
	measuring atomic.Bool

	last difference // Only Run's goroutine uses it.
}

// difference is how the driver's count stood to the interposer's at a sample.
type difference struct {
	bytes     int64
	overdrawn bool
}

func newGauge(j *roster.Job) *gauge {
	page, limit := j.Page(), j.Allocation().MemoryLimit
	if page == nil || limit == nil || !j.HoldsShare() {
		return nil
	}
	return &gauge{job: j, page: page, limit: *limit}
}

// isDue tells whether a measurement could change what the job is charged. A sample's own figure cannot
// serve as one, since the job may have freed memory after it was taken.
func (g *gauge) isDue(o *watch.Observation) bool {
	use, page := o.Uses[0], o.Meter
	if g.page.WantsMeasuring() { // The bell has failed.
		return true
	}
	if page == nil || page.Processes == 0 || use.Memory == nil {
		return false
	}
	byDriver, before := uint64(*use.Memory), g.last
	g.last = difference{bytes: int64(byDriver - (page.MemoryUsed - page.MemoryExcess)), overdrawn: page.MemoryUsed > g.limit}
	if len(use.Processes) <= page.Processes && byDriver > page.MemoryUsed+g.job.ContextReserve() {
		return true
	}
	// An excess may have shrunk, or one process's may hide behind another's small context.
	return g.last != before && (page.MemoryExcess > 0 || len(use.Processes) > 1)
}

// askDriver returns nil if the driver cannot say. The waiting processes then go on with the count that they have.
func (g *gauge) askDriver() map[int]uint64 {
	card := g.job.Card()
	if instance := g.job.InstanceOn(card); instance != "" {
		memory, _ := card.InstanceProcesses(instance)
		return memory
	}
	return card.ProcessMemory()
}

// measure never blocks. A call that comes during a measurement leads to one more.
func (s *Sampler) measure(g *gauge) {
	g.wanted.Store(true)
	if !g.measuring.CompareAndSwap(false, true) {
		return
	}
	s.node.Tasks.Go(func() {
		g.wanted.Store(false)
		_ = g.page.Measure(g.askDriver) // The job has ended, or the next sample mends its page.
		time.Sleep(measureRest)
		g.measuring.Store(false)
		if g.wanted.Load() {
			s.measure(g)
		}
	})
}

// hearRequests answers the processes that ask to be measured, until stop is called.
func (s *Sampler) hearRequests() (stop func()) {
	bell, err := meter.NewBell(requestRest, func() { s.eachGauge(s.answer) })
	if err != nil {
		s.node.Log.WithError(err).Warn("a new CUDA context is measured only at the next sample")
	}
	s.requests.Store(bell)
	s.eachGauge(s.listenTo)
	return func() { s.requests.Swap(nil).Close() }
}

// listenTo lasts until the job's page is removed. It also answers a request from before, as when the agent was down.
func (s *Sampler) listenTo(g *gauge) {
	if g == nil {
		return
	}
	if _, err := s.requests.Load().WatchRequests(g.page); err != nil {
		g.job.Log.Warn(err)
	}
	s.answer(g)
}

func (s *Sampler) answer(g *gauge) {
	if s.requests.Load() != nil && g.page.WantsMeasuring() {
		s.measure(g)
	}
}

func (s *Sampler) eachGauge(visit func(*gauge)) {
	for _, stored := range s.jobs.Range {
		if g := stored.(*jobMeter).gauge; g != nil {
			visit(g)
		}
	}
}
