package gpu_test

import (
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"testing"
	"time"

	"cotenant/agent/confine"
	"cotenant/agent/gpu"
	"cotenant/agent/mig"
	"cotenant/sandbox/emu"
	"cotenant/sandbox/emu/emutest"
)

func (r *migRig) waitFor(what string, condition func() bool) {
	r.t.Helper()
	for deadline := time.Now().Add(time.Minute); !condition(); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			r.t.Fatalf("gave up waiting for %s", what)
		}
	}
}

// startLoad runs a program that holds 1 GiB of an instance and keeps it busy until stop is called.
func (r *migRig) startLoad(instance mig.Instance) (load *exec.Cmd, stop func()) {
	dir := r.t.TempDir()
	confiner, err := confine.New(confine.Config{DriverRoot: r.machine.Dir(), RulesDir: dir, CgroupRoot: dir, GPUMinors: []int{r.device.Minor}})
	r.must(err)
	grant := confine.Grant{JobID: 1, GPUMinor: r.device.Minor, GPUInstance: instance.GPUInstance, ComputeInstance: instance.ComputeInstance}
	if err := confiner.Sync([]confine.Grant{grant}); !errors.Is(err, confine.ErrNotInForce) {
		r.must(err)
	}
	ready, done := filepath.Join(dir, "ready"), filepath.Join(dir, "done")
	load = emutest.Command(r.t, r.machine, emutest.Product(r.t, "gpuload"), "--burst=200ms", "alloc=1G", "touch="+ready, "busy-until="+done)
	load.Env, load.Stderr = append(load.Env, "CUDA_VISIBLE_DEVICES="+instance.UUID), os.Stderr
	r.must(load.Start())
	r.waitFor("the load to start", func() bool {
		_, err := os.Stat(ready)
		return err == nil
	})
	return load, func() {
		r.must(os.WriteFile(done, nil, 0o600))
		r.must(load.Wait())
	}
}

func TestMIGProcessHoldsItsInstance(t *testing.T) {
	r := newMIGRig(t, emu.Spec{})
	used, unused := r.acquire("used", 2), r.acquire("unused", 2)
	load, stop := r.startLoad(used)
	if got, err := r.device.InstanceProcesses(used.UUID); len(got) != 1 || got[load.Process.Pid] < 1<<30 {
		t.Errorf("the used instance has %v, %v", got, err)
	}
	if got, err := r.device.InstanceProcesses(unused.UUID); len(got) != 0 || err != nil {
		t.Errorf("the unused instance has %v, %v", got, err)
	}
	if got := r.device.Read().InstanceMemory; got[used.UUID][load.Process.Pid] < 1<<30 || got[unused.UUID] == nil || len(got[unused.UUID]) != 0 {
		t.Errorf("a reading of the GPU has %v", got)
	}
	if err := r.Release("used"); !errors.Is(err, mig.ErrStuck) {
		t.Errorf("released under a running process: %v", err)
	}
	stop()
	r.must(r.Reconcile(nil))
	r.wantCount(0)
	if _, err := r.device.InstanceProcesses(used.UUID); err == nil {
		t.Error("a removed instance reads as one with no process")
	}
}

func TestMIGActivityIsUnsupportedOnAmpere(t *testing.T) {
	r := newMIGRig(t, emu.Spec{})
	if _, err := r.device.NewInstanceSampler(r.acquire("a", 1).GPUInstance); !errors.Is(err, gpu.ErrNoInstanceMetrics) {
		t.Errorf("got %v", err)
	}
}

func TestMIGActivityIsPerInstanceOnHopper(t *testing.T) {
	r := newMIGRig(t, emu.Spec{Model: "h100-80gb"})
	used, unused := r.acquire("used", 2), r.acquire("unused", 2)
	waitForActivity := func(what string, instance mig.Instance, accept func(gpu.InstanceActivity) bool) {
		sampler, err := r.device.NewInstanceSampler(instance.GPUInstance)
		r.must(err)
		defer sampler.Close()
		r.waitFor(what, func() bool {
			activity, err := sampler.Sample()
			r.must(err)
			return activity != nil && accept(*activity)
		})
	}
	isIdle := func(a gpu.InstanceActivity) bool { return a == gpu.InstanceActivity{} }
	_, stop := r.startLoad(used)
	waitForActivity("a busy instance", used, func(a gpu.InstanceActivity) bool { return a.Busy > 0.5 && a.SMActive > 0 })
	waitForActivity("its idle neighbour", unused, isIdle)
	stop()
	waitForActivity("the instance to fall idle", used, isIdle)
}
