package mig_test

import (
	"errors"
	"os"
	"slices"
	"testing"
	"time"

	"cotenant/agent/mig"
)

// While the agent is down, an admin clears the GPU and makes the very instance that the agent had or wanted.
func TestAnAdminsTwinIsLeftAloneAfterACrashAtAnyStep(t *testing.T) {
	for _, keepIdle := range []time.Duration{0, time.Minute} {
		for step, crashed := 1, true; crashed; step++ {
			r := newRig(t, mig.Options{CapabilityDir: t.TempDir(), KeepIdle: keepIdle})
			crashed = r.crashesAndStaysDown(step, func() { r.acquire("a", 8); must(t, r.Release("a")) })
			if len(r.gpu.partitions) > 0 {
				must(t, r.gpu.DestroyPartition(0))
			}
			twin := r.intrude(0, 0)
			r.now = r.now.Add(time.Hour)
			r.restart()
			must(t, r.Reconcile(nil))
			if !slices.Equal(r.gpu.partitions, []mig.Partition{twin}) {
				t.Fatalf("step %d: the admin's instance was removed", step)
			}
			r.wantStates(mig.Foreign)
		}
	}
}

func TestInstancesWithoutMarksStayOurs(t *testing.T) {
	for name, unmark := range map[string]func(r *rig, dir string){
		"the driver woke the GPU": func(r *rig, dir string) {
			r.acquire("a", 1)
			must(t, errors.Join(os.Chmod(dir, 0o755), os.Chmod(dir+"/gi0", 0o555)))
		},
		"an older agent made it": func(r *rig, dir string) {
			r.options.CapabilityDir = ""
			r.restart()
			r.acquire("a", 1)
			r.options.CapabilityDir = dir
		},
	} {
		t.Run(name, func(t *testing.T) {
			dir := t.TempDir()
			r := newRig(t, mig.Options{CapabilityDir: dir})
			unmark(r, dir)
			r.restart()
			r.restart()
			r.wantStates(mig.Active)
			must(t, r.Release("a"))
			r.wantStates()
		})
	}
}
