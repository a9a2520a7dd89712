package selftest

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"time"

	"cotenant/agent/config"
	"cotenant/agent/share"
)

const (
	cleanUpLimit = 20 * time.Second
	settleLimit  = 10 * time.Second // for NVML or a daemon to show what has happened
	maxRawLines  = 250
	maxRawLine   = 400
)

// skipped is the error of a check that could not be tried.
type skipped string

func (s skipped) Error() string { return string(s) }

// trial is one check on one GPU. A check passes by returning nil, unless it has called observe.
type trial struct {
	*suite
	ctx   context.Context
	gpu   *target
	needs needs

	mu       sync.Mutex
	result   Result
	observed string
	cleanUps []func()
}

func (t *trial) perform(c check) error {
	defer t.cleanUp()
	if err := t.admit(c.needs); err != nil {
		return err
	}
	return c.run(t)
}

func (t *trial) admit(n needs) error {
	switch {
	case n&faultsAllowed != 0 && !t.Faults:
		return skipped("it faults or kills CUDA processes: allow that with --faults")
	case n&migAllowed != 0 && !t.CreateMIG:
		return skipped("it creates and destroys MIG instances: allow that with --create-mig")
	case t.gpu == nil:
		return nil
	case n&twoContexts != 0 && t.gpu.Exclusive():
		return skipped("the GPU's compute mode admits one context at a time")
	}
	// A job may have come since the GPU was chosen.
	if (!t.gpu.named || n&soleUse != 0) && !t.fallsIdle() {
		return skipped("the GPU has other processes")
	}
	if n&mpsControl != 0 {
		if _, err := exec.LookPath(t.settings().MPS.Control); err != nil {
			return skipped(t.settings().MPS.Control + " is not installed, or not on PATH")
		}
	}
	for _, f := range frameworks {
		if n&f.need != 0 {
			if err := t.find(f); err != nil {
				return err
			}
		}
	}
	if n&(ourSlurm|stockSlurm) != 0 {
		return t.joinSlurm(n)
	}
	return nil
}

// fallsIdle allows the driver time to forget the last check's processes.
func (t *trial) fallsIdle() bool {
	if t.gpu.occupied {
		t.gpu.occupied = InUse(t.gpu.Device)
	} else {
		t.gpu.occupied = !t.eventually(func() bool { return !InUse(t.gpu.Device) })
	}
	return !t.gpu.occupied
}

func (t *trial) settings() config.Config {
	return t.Config.ForCapability(t.gpu.ComputeMajor).ForGPU(t.gpu.UUID, fmt.Sprint("/dev/nvidia", t.gpu.Minor), "")
}

func (t *trial) reserve() uint64 { return uint64(t.settings().Memory.ContextReserve) }

// window is how long a speed is measured for.
func (t *trial) window() time.Duration {
	if t.Quick {
		return 160 * time.Millisecond
	}
	return cmp.Or(t.Window, DefaultWindow)
}

func (t *trial) repeats(full int) int {
	if t.Quick {
		return 1
	}
	return full
}

func (t *trial) tempDir() (string, error) { return os.MkdirTemp(t.dir, "") }

func (t *trial) eventually(condition func() bool) bool {
	for deadline := time.Now().Add(settleLimit); !condition(); time.Sleep(20 * time.Millisecond) {
		if t.ctx.Err() != nil || time.Now().After(deadline) {
			return false
		}
	}
	return true
}

// atEnd adds to what cleanUp does, last first.
func (t *trial) atEnd(undo func()) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.cleanUps = append(t.cleanUps, undo)
}

func (t *trial) cleanUp() {
	t.mu.Lock()
	pending := t.cleanUps
	t.cleanUps = nil
	t.mu.Unlock()
	for _, undo := range slices.Backward(pending) {
		undo()
	}
}

func (t *trial) see(format string, args ...any) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.result.Seen = append(t.result.Seen, fmt.Sprintf(format, args...))
}

// raw keeps what was asked and answered, word for word.
func (t *trial) raw(format string, args ...any) {
	t.mu.Lock()
	defer t.mu.Unlock()
	switch line := fmt.Sprintf(format, args...); {
	case len(t.result.Raw) < maxRawLines:
		t.result.Raw = append(t.result.Raw, line)
	case len(t.result.Raw) == maxRawLines:
		t.result.Raw = append(t.result.Raw, "(more is left out)")
	}
}

func (t *trial) figure(name string, value float64, unit string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	figure := Figure{Name: name, Unit: unit}
	if !math.IsNaN(value) && !math.IsInf(value, 0) {
		figure.Value = new(math.Round(value*10) / 10)
	}
	t.result.Figures = append(t.result.Figures, figure)
}

func (t *trial) size(name string, bytes uint64) {
	t.figure(name, float64(bytes)/float64(share.MiB), "MiB")
}

// observe says why the check ends with no verdict.
func (t *trial) observe(reason string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.observed = reason
}

// expect records a fraction that depends on speed, and judges it if the run was fit for that.
func (t *trial) expect(name string, got, least, most float64) error {
	t.figure(name, 100*got, "%")
	switch {
	case t.Quick:
		t.observe("--quick does not judge speeds")
	case t.gpu.shared:
		t.observe("speeds are not judged beside other processes")
	case !(got >= least && got <= most):
		return fmt.Errorf("%s is %.1f%%, not %.0f to %.0f%%", name, 100*got, 100*least, 100*most)
	}
	return nil
}

func (t *trial) conclude(err error) Result {
	t.mu.Lock()
	defer t.mu.Unlock()
	result := t.result
	var skip skipped
	switch {
	case errors.As(err, &skip):
		result.Status, result.Reason = Skipped, string(skip)
	case err != nil:
		result.Status, result.Reason = Failed, strings.ReplaceAll(err.Error(), "\n", "; ")
	case t.observed != "":
		result.Status, result.Reason = Observed, t.observed
	default:
		result.Status = Passed
	}
	return result
}
