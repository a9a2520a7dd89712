package migmode

import (
	"fmt"
	"path/filepath"
	"slices"
	"sync"

	"cotenant/agent/confine"
	"cotenant/agent/internal/roster"
	"cotenant/agent/jobdir"
	"cotenant/agent/mig"
)

// confinement keeps jobs to their own instances. Its lock is never held together with a divider's.
type confinement struct {
	node *roster.Roster

	mu       sync.Mutex
	confiner *confine.Confiner // is nil while it cannot be set up
	minors   []int             // of the cards that the confiner guards
	lapsed   bool              // The last sync failed.
}

// prepare publishes the rules that keep every new step from instances that are not its own.
func (c *confinement) prepare() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.prepareLocked()
}

func (c *confinement) prepareLocked() error {
	var minors []int
	for _, card := range c.node.Cards {
		// A card stays guarded if observe_only is set later, since it may still have jobs.
		if card.InMIGMode() && (slices.Contains(c.minors, card.Minor) || !c.node.SettingsFor(card).ObserveOnly) {
			minors = append(minors, card.Minor)
		}
	}
	if c.confiner != nil && slices.Equal(minors, c.minors) {
		return nil
	}
	confiner, err := confine.New(confine.Config{
		DriverRoot: c.node.Settings().DriverRoot, RulesDir: filepath.Join(c.node.RunDir, "confine"),
		CgroupRoot: c.node.CgroupRoot, NodeName: c.node.Name, GPUMinors: minors, DenyMonitor: c.node.Settings().MIG.DenyMonitor,
	})
	if err != nil {
		return err
	}
	if len(minors) > 0 && confiner.ByUser() {
		c.node.Log.Warn("this kernel cannot tell jobs apart, so a MIG instance is open to all jobs of its user")
	}
	c.confiner, c.minors = confiner, minors
	return nil
}

// sync opens each instance to its job alone.
func (c *confinement) sync() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	err := c.prepareLocked()
	if err == nil {
		err = c.confiner.SyncKeeping(c.grants())
	}
	c.lapsed = err != nil
	return err
}

// grants lists the instances of the jobs on the roster, and the jobs that keep what an earlier agent gave them.
func (c *confinement) grants() (grants []confine.Grant, kept []uint32) {
	for _, card := range c.node.Cards {
		layout := card.Layout.Load()
		if layout == nil {
			continue
		}
		if unusable := layout.Slices == 0; unusable {
			kept = append(kept, c.jobsPerhapsOn(card)...)
		}
		for _, instance := range layout.Instances {
			id := roster.JobOf(instance)
			if id == nil || instance.State != mig.Active {
				continue
			}
			j := c.node.Job(*id)
			if j == nil {
				kept = append(kept, *id) // It has not been picked up yet, so its user is unknown.
				continue
			}
			grants = append(grants, confine.Grant{
				JobID: *id, UID: j.UID,
				GPUMinor: card.Minor, GPUInstance: instance.GPUInstance, ComputeInstance: instance.ComputeInstance,
			})
		}
	}
	return grants, kept
}

// jobsPerhapsOn lists the jobs that are on a card, or of which only a folder is known.
func (c *confinement) jobsPerhapsOn(card *roster.Card) []uint32 {
	return slices.DeleteFunc(jobdir.List(c.node.RunDir), func(id uint32) bool {
		j := c.node.Job(id)
		return j != nil && !slices.Contains(j.Cards, card)
	})
}

// hidesOthers tells whether a job sees no instance but its own. It may be called once sync has succeeded.
func (c *confinement) hidesOthers() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return !c.lapsed && !c.confiner.ByUser()
}

// instanceFiles may be called once sync has succeeded.
func (c *confinement) instanceFiles(jobID uint32) []string {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.confiner.Nodes(jobID)
}

// letIn opens a job's instances to the cgroup that one of its processes is in.
func (c *confinement) letIn(jobID uint32, pid int) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := c.prepareLocked(); err != nil {
		return err
	}
	return c.confiner.Attach(jobID, fmt.Sprintf("/proc/%d/cgroup", pid))
}
