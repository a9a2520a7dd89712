package selftest

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"syscall"
	"time"

	"cotenant/agent/gpu"
	"cotenant/agent/mig"
	"cotenant/agent/share"
)

const errNoRoom = skipped("existing instances leave no room, and the test removes none that it did not make")

var migChecks = []check{
	{"mig.profiles", anyMode, checkProfiles,
		"The driver's MIG profiles and placements fit in 8 memory slices, and give at least one size to offer."},
	{"mig.instances", migMode | migAllowed | soleUse, checkInstances,
		"An instance of each size can be made where cotenant places it, used by its UUID, watched and removed."},
	{"mig.activity", migMode | migAllowed | soleUse, checkActivity,
		"From Hopper on, NVML measures a busy instance as busy, and those samples do not keep it from being removed."},
	{"mig.torch-memory", migMode | migAllowed | soleUse | pyTorch, checkTorchInInstance,
		"When an ordinary user's PyTorch fills an instance, it gets OutOfMemoryError and not an internal assert."},
}

func checkProfiles(t *trial) error {
	profiles, err := t.gpu.MIGProfiles()
	if !t.gpu.MIG && (err != nil || len(profiles) == 0) {
		return skipped("the GPU is not in MIG mode, and the driver lists no profiles for it")
	}
	if err != nil {
		return err
	}
	for _, profile := range profiles {
		t.raw("%+v", profile)
	}
	geometry, err := mig.NewGeometry(profiles, false)
	if err != nil {
		return err
	}
	for _, size := range geometry.Sizes() {
		t.see("shard:%d of %d gets %s", size.Slices, geometry.Slices(), size.Profile)
	}
	return nil
}

// journal is in memory, so the test never takes the agent's instances for its own.
type journal struct{ records []byte }

func (j *journal) Load() ([]byte, error) { return j.records, nil }

func (j *journal) Save(records []byte) error {
	j.records = records
	return nil
}

func checkInstances(t *trial) error {
	manager, err := mig.NewManager(t.gpu.Device, &journal{}, mig.Options{})
	if err != nil {
		return err
	}
	sizes := manager.Fits()
	if len(sizes) == 0 {
		return errNoRoom
	}
	for _, size := range sizes {
		if t.ctx.Err() != nil {
			return t.ctx.Err()
		}
		began := time.Now()
		instance, err := manager.Acquire("selftest", size.Slices)
		if err == nil {
			t.figure("creating "+instance.Profile, time.Since(began).Seconds()*1000, "ms")
			t.raw("%+v", instance)
			err = t.useInstance(instance)
		}
		t.cleanUp()
		began = time.Now()
		if err := errors.Join(err, manager.Release("selftest")); err != nil {
			return err
		}
		t.figure("removing it", time.Since(began).Seconds()*1000, "ms")
	}
	return nil
}

func (t *trial) useInstance(instance mig.Instance) error {
	p, info, err := t.startUntil("info", environment{"CUDA_VISIBLE_DEVICES": instance.UUID},
		t.gpuload("alloc=256M", "busy=1ms", "info", "wait="+untilStopped))
	if err != nil {
		return fmt.Errorf("CUDA cannot use the instance (does nvidia-modprobe make its files in /dev/nvidia-caps?): %w", err)
	}
	if info.SMs != instance.SMs || info.TotalBytes > instance.MemoryBytes+share.GiB/4 {
		return fmt.Errorf("CUDA shows %d SMs and %d MiB in a %s, which should have %d and %d",
			info.SMs, info.TotalBytes/share.MiB, instance.Profile, instance.SMs, instance.MemoryBytes/share.MiB)
	}
	processes, err := t.gpu.InstanceProcesses(instance.UUID)
	if err == nil && processes[p.pid()] < busyBytes {
		return errors.New("NVML does not list the instance's process with its memory")
	}
	return err
}

// inSmallestInstance makes an instance for a while.
func (t *trial) inSmallestInstance(use func(mig.Instance) error) error {
	manager, err := mig.NewManager(t.gpu.Device, &journal{}, mig.Options{})
	if err != nil {
		return err
	}
	sizes := manager.Fits()
	if len(sizes) == 0 {
		return errNoRoom
	}
	instance, err := manager.Acquire("selftest", slices.MinFunc(sizes, func(a, b mig.Size) int { return a.Slices - b.Slices }).Slices)
	if err == nil {
		err = use(instance)
	}
	t.cleanUp()
	if stuck := manager.Release("selftest"); stuck != nil {
		return stuck
	}
	return err
}

func checkActivity(t *trial) error {
	var sampler *gpu.InstanceSampler
	defer func() {
		if sampler != nil {
			sampler.Close() // only once the instance has gone, which is what the check is about
		}
	}()
	return t.inSmallestInstance(func(instance mig.Instance) (err error) {
		if sampler, err = t.gpu.NewInstanceSampler(instance.GPUInstance); errors.Is(err, gpu.ErrNoInstanceMetrics) {
			return skipped(err.Error())
		} else if err != nil {
			return err
		}
		if _, err := t.startBusy(environment{"CUDA_VISIBLE_DEVICES": instance.UUID}); err != nil {
			return err
		}
		var activity *gpu.InstanceActivity
		if !t.eventually(func() bool { activity, err = sampler.Sample(); return activity != nil && activity.Busy > 0.5 }) {
			return errors.Join(errors.New("NVML does not show a busy instance as busy"), err)
		}
		t.figure("busy", 100*activity.Busy, "%")
		return nil
	})
}

// checkTorchInInstance gives up root, who may list a GPU's processes whatever the driver's capabilities say.
func checkTorchInInstance(t *trial) error {
	return t.inSmallestInstance(func(instance mig.Instance) error {
		var user syscall.SysProcAttr
		if os.Geteuid() == 0 {
			user = asStranger
			t.atEnd(func() { _ = os.Chmod(t.dir, 0o700) })
			if err := os.Chmod(t.dir, 0o711); err != nil {
				return err
			}
		}
		p, err := t.startAs(user, environment{"CUDA_VISIBLE_DEVICES": instance.UUID}, t.python(trainTorch, "recover"))
		if err != nil {
			return skipped(fmt.Sprintf("another user cannot run this Python: %v", err))
		}
		result, err := p.await("recover")
		if err == nil {
			t.size("allocated", result.Bytes)
		}
		return err
	})
}
