package node

import (
	"fmt"
	"sync"
	"sync/atomic"

	"cotenant/agent/api"
	"cotenant/agent/confine"
	"cotenant/agent/mig"
	"cotenant/agent/share"
)

// confinement keeps jobs to their own instances.
type confinement struct {
	mu       sync.Mutex
	confiner *confine.Confiner
	lapsed   atomic.Bool
}

func (c *confinement) inForce() bool { return !c.lapsed.Load() }

func (c *confinement) instanceFiles(jobID uint32) []string {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.confiner.Nodes(jobID)
}

// letIn opens a job's instances to the cgroup that one of its processes is in.
func (c *confinement) letIn(jobID uint32, pid int) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.confiner.Attach(jobID, fmt.Sprintf("/proc/%d/cgroup", pid))
}

// syncConfinement opens each instance to its job alone.
func (n *Node) syncConfinement() error {
	n.confinement.mu.Lock()
	defer n.confinement.mu.Unlock()
	var grants []confine.Grant
	n.mu.Lock()
	for _, c := range n.migCards() {
		for _, instance := range c.mig.instances {
			if id := jobOf(instance); id != nil && instance.State == mig.Active {
				grants = append(grants, confine.Grant{JobID: *id, GPUMinor: c.Minor, GPUInstance: instance.GPUInstance, ComputeInstance: instance.ComputeInstance})
			}
		}
	}
	n.mu.Unlock()
	err := n.confinement.confiner.Sync(grants)
	n.confinement.lapsed.Store(err != nil)
	return err
}

func (n *Node) taskStart(request api.Request) {
	t := n.tenant(request.JobID)
	if t == nil {
		return
	}
	if err := n.confinement.letIn(t.id, request.PID); err != nil {
		n.note(t, share.NoteNotEnforced, "%v.", err)
	}
}
