package gpu

import (
	"errors"
	"fmt"
	"math"
	"sync"
	"time"

	"github.com/NVIDIA/go-nvml/pkg/nvml"
)

// ErrNoInstanceMetrics means that the GPU or its driver cannot measure a MIG instance's activity.
var ErrNoInstanceMetrics = errors.New("a MIG instance's activity can be measured only on Hopper and newer GPUs")

// minActivityInterval is the least time that NVML wants between two samples.
const minActivityInterval = 100 * time.Millisecond

// InstanceActivity is a MIG instance's use over an interval, in fractions of that instance.
type InstanceActivity struct {
	Busy     float64 // time with any kernel running
	SMActive float64 // mean share of SMs at work
}

// InstanceSampler measures one GPU instance through NVML's performance monitoring (GPM).
// Close it before the instance is removed.
type InstanceSampler struct {
	device      *Device
	gpuInstance int

	mu             sync.Mutex // is held across calls to the driver, so it is taken only within a lane
	previous, next nvml.GpmSample
	previousAt     time.Time
}

// NewInstanceSampler starts measuring. Where that is unsupported it returns ErrNoInstanceMetrics.
func (d *Device) NewInstanceSampler(gpuInstance int) (*InstanceSampler, error) {
	create := func() (*InstanceSampler, error) { return d.newInstanceSampler(gpuInstance) }
	return start(d.lanes.samplers, create, (*InstanceSampler).free).result("start measuring an instance")
}

// MeasureInstance adds an instance's activity to the GPU's readings, until ForgetInstance. Its
// errors are those of NewInstanceSampler.
func (d *Device) MeasureInstance(uuid string, gpuInstance int) error {
	if _, measured := d.measured.Load(uuid); measured {
		return nil
	}
	sampler, err := d.NewInstanceSampler(gpuInstance)
	if err == nil {
		d.measured.Store(uuid, sampler)
	}
	return err
}

// ForgetInstance must come before the instance's removal, which our own handle could prevent.
func (d *Device) ForgetInstance(uuid string) {
	if sampler, measured := d.measured.LoadAndDelete(uuid); measured {
		sampler.(*InstanceSampler).Close()
	}
}

func (d *Device) instanceBusy() map[string]float64 {
	var busy map[string]float64
	for uuid, sampler := range d.measured.Range {
		if activity, err := sampler.(*InstanceSampler).sample(); err == nil && activity != nil {
			if busy == nil {
				busy = map[string]float64{}
			}
			busy[uuid.(string)] = activity.Busy
		}
	}
	return busy
}

func (d *Device) newInstanceSampler(gpuInstance int) (*InstanceSampler, error) {
	if !d.has("nvmlGpmQueryDeviceSupport") || !d.has("nvmlGpmMigSampleGet") {
		return nil, ErrNoInstanceMetrics
	}
	support, ret := d.handle.GpmQueryDeviceSupport()
	if ret == nvml.ERROR_NOT_SUPPORTED || ret == nvml.SUCCESS && support.IsSupportedDevice == 0 {
		return nil, ErrNoInstanceMetrics
	}
	if err := check("ask for GPM support", ret); err != nil {
		return nil, err
	}
	s := &InstanceSampler{device: d, gpuInstance: gpuInstance}
	for _, slot := range []*nvml.GpmSample{&s.previous, &s.next} {
		sample, ret := d.lib.GpmSampleAlloc()
		if err := check("allocate a GPM sample", ret); err != nil {
			s.free()
			return nil, err
		}
		*slot = sample
	}
	if err := s.advance(); err != nil {
		s.free()
		return nil, err
	}
	return s, nil
}

// Sample gives the activity since the last sample, or nil if that is too recent to tell.
func (s *InstanceSampler) Sample() (*InstanceActivity, error) {
	return ask(s.device.lanes.samplers, "measure an instance", s.sample)
}

func (s *InstanceSampler) sample() (*InstanceActivity, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if closed := s.next == nil; closed || time.Since(s.previousAt) <= minActivityInterval {
		return nil, nil
	}
	if err := s.advance(); err != nil {
		return nil, err
	}
	query := nvml.GpmMetricsGetType{NumMetrics: 2, Sample1: s.next, Sample2: s.previous}
	query.Metrics[0].MetricId = uint32(nvml.GPM_METRIC_GRAPHICS_UTIL)
	query.Metrics[1].MetricId = uint32(nvml.GPM_METRIC_SM_UTIL)
	if err := check("compute GPM metrics", s.device.lib.GpmMetricsGet(&query)); err != nil {
		return nil, err
	}
	var fractions [2]float64
	for i := range fractions {
		metric := query.Metrics[i]
		if err := check(fmt.Sprintf("compute GPM metric %d", metric.MetricId), nvml.Return(metric.NvmlReturn)); err != nil {
			return nil, err
		}
		if math.IsNaN(metric.Value) {
			return nil, nil
		}
		fractions[i] = min(max(metric.Value/100, 0), 1)
	}
	return &InstanceActivity{Busy: fractions[0], SMActive: fractions[1]}, nil
}

// advance takes a sample, which becomes previous. The one before it stays in next.
func (s *InstanceSampler) advance() error {
	ret := s.device.handle.GpmMigSampleGet(s.gpuInstance, s.next)
	if err := check(fmt.Sprintf("sample GPU instance %d", s.gpuInstance), ret); err != nil {
		return err
	}
	s.previous, s.next, s.previousAt = s.next, s.previous, time.Now()
	return nil
}

// Close frees the driver's buffers. The sampler cannot be used afterwards.
func (s *InstanceSampler) Close() {
	// Behind a call that hangs, the two small buffers are given up.
	_ = do(s.device.lanes.samplers, "stop measuring an instance", func() error {
		s.free()
		return nil
	})
}

func (s *InstanceSampler) free() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, sample := range []nvml.GpmSample{s.previous, s.next} {
		if sample != nil {
			_ = sample.Free()
		}
	}
	s.previous, s.next = nil, nil
}
