package mig_test

import (
	"errors"
	"maps"
	"slices"
	"testing"
	"time"

	"pgregory.net/rapid"

	"cotenant/agent/mig"
)

// churn drives a Manager through random requests, crashes and faults.
type churn struct {
	*rig
	promised map[string]mig.Instance // acknowledged and not yet released
	foreign  []mig.Partition
}

var anyOwner = rapid.SampledFrom([]string{"a", "b", "c", "d", "e", "f", "g", "h"})

func (c *churn) perhapsCrashing(t *rapid.T, work func()) {
	c.crashes(rapid.IntRange(0, 12).Draw(t, "crash at step"), work)
}

func (c *churn) acquireOne(t *rapid.T) {
	owner := anyOwner.Draw(t, "owner")
	size := []int{1, 1, 1, 2, 2, 3, 4, 8}[owner[0]-'a']
	c.perhapsCrashing(t, func() {
		instance, err := c.Acquire(owner, size)
		if errors.Is(err, mig.ErrNoRoom) {
			return
		}
		must(t, err)
		earlier, repeated := c.promised[owner]
		if repeated && earlier != instance || !repeated && c.gpu.busy[instance.UUID] || instance.Slices < size {
			t.Fatalf("%s asked for %d and got %+v, having had %+v", owner, size, instance, earlier)
		}
		c.promised[owner] = instance
	})
}

func (c *churn) releaseOne(t *rapid.T) {
	owner := anyOwner.Draw(t, "owner")
	instance, held := c.promised[owner]
	delete(c.promised, owner)
	c.perhapsCrashing(t, func() {
		if held && rapid.IntRange(0, 3).Draw(t, "leaves a process") == 3 {
			c.gpu.busy[instance.UUID] = true
		}
		if err := c.Release(owner); !errors.Is(err, mig.ErrStuck) {
			must(t, err)
		}
	})
	// Slurm does not give an ended job an instance again, so settle a release that was cut short.
	must(t, c.Reconcile(slices.Collect(maps.Keys(c.promised))))
}

func (c *churn) reconcile(t *rapid.T) {
	c.now = c.now.Add(20 * time.Second)
	c.perhapsCrashing(t, func() { must(t, c.Reconcile(slices.Collect(maps.Keys(c.promised)))) })
}

func (c *churn) addForeign(t *rapid.T) {
	start := rapid.IntRange(0, 6).Draw(t, "start")
	taken := slices.ContainsFunc(c.gpu.partitions, func(p mig.Partition) bool { return p.Start <= start && start < p.Start+p.Slices })
	if !taken && len(c.foreign) < 2 {
		c.foreign = append(c.foreign, c.intrude(rapid.SampledFrom([]int{19, 20}).Draw(t, "profile"), start))
	}
}

func (c *churn) check(t *rapid.T) {
	var taken [mig.MaxSlices]bool
	for _, p := range c.gpu.partitions {
		for slice := p.Start; slice < p.Start+p.Slices; slice++ {
			if taken[slice] {
				t.Fatalf("slice %d is in two instances: %+v", slice, c.gpu.partitions)
			}
			taken[slice] = true
		}
	}
	needed := slices.Clone(c.foreign)
	for _, instance := range c.promised {
		needed = append(needed, instance.Partition)
	}
	for i, p := range needed {
		if !slices.Contains(c.gpu.partitions, p) || slices.Contains(needed[:i], p) {
			t.Fatalf("%+v is gone or was given twice; the GPU has %+v", p, c.gpu.partitions)
		}
	}
}

func TestInstancesNeverOverlapOrLeak(t *testing.T) {
	newDir := t.TempDir
	rapid.Check(t, func(t *rapid.T) {
		options := mig.Options{
			LastResort: rapid.Bool().Draw(t, "last resort"),
			KeepIdle:   rapid.SampledFrom([]time.Duration{0, time.Minute}).Draw(t, "keep idle"),
		}
		if rapid.Bool().Draw(t, "marks") {
			options.CapabilityDir = newDir()
		}
		c := &churn{rig: newRig(t, options), promised: map[string]mig.Instance{}}
		t.Repeat(map[string]func(*rapid.T){
			"":              c.check,
			"acquire":       c.acquireOne,
			"acquire again": c.acquireOne,
			"release":       c.releaseOne,
			"reconcile":     c.reconcile,
			"intrude":       c.addForeign,
			"refuse":        func(t *rapid.T) { c.gpu.refusals = rapid.IntRange(0, 12).Draw(t, "refusals") },
			"processes end": func(*rapid.T) { clear(c.gpu.busy) },
		})

		clear(c.gpu.busy)
		c.gpu.refusals = 0
		must(t, c.Reconcile(nil))
		c.now = c.now.Add(time.Hour)
		must(t, c.Reconcile(nil))
		if !slices.Equal(c.gpu.partitions, c.foreign) {
			t.Fatalf("left %+v, want only %+v", c.gpu.partitions, c.foreign)
		}
	})
}
