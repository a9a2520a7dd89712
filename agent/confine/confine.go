// Package confine lets a Slurm job open the capability devices of its own MIG instance and of no
// other. Jobs are denied every instance that the GPUs could ever have, so one that is made later is
// closed to them from its first moment. The rules only add to Slurm's, and live in the kernel, so
// they outlast the agent.
package confine

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"cotenant/agent/cgroup"
)

// ErrNotInForce means that jobs are not kept from each other's instances. The job and the admin
// should be told.
var ErrNotInForce = errors.New("MIG instances are not confined")

const defaultCgroupRoot = "/sys/fs/cgroup"

// Config says where things are.
type Config struct {
	DriverRoot string // holds dev and proc; / on a real node
	RulesDir   string // ours alone and emptied by a reboot; the same as is given to cotenant_confine
	NodeName   string // Slurm's; some builds put it in their cgroups' names
	GPUMinors  []int  // N of /dev/nvidiaN, for each GPU in MIG mode
	CgroupRoot string // /sys/fs/cgroup if empty

	// DenyMonitor hides other instances' processes and memory. Programs that ask NVML about the whole GPU then
	// fail, as PyTorch does while it words an out-of-memory error.
	DenyMonitor bool
}

// Grant gives a job one instance.
type Grant struct {
	JobID           uint32
	GPUMinor        int
	GPUInstance     int
	ComputeInstance int
	UID             int // the job's user, for when ByUser holds
}

// Confiner keeps one node's device nodes and rules. It takes one caller at a time.
type Confiner struct {
	config  Config
	caps    capabilities
	guarded []int
	jobs    map[uint32]job

	swept      bool   // whether the v1 jobs that ran before we started have their rules
	scope      string // Slurm's v2 scope, once a task has shown it
	byUser     bool   // see ByUser
	plainFiles bool   // whether mknod was refused
}

// New picks up the grants of an earlier agent, and publishes the rules that every job step applies
// to itself from now on. With no GPUs it only withdraws those rules. Call Sync next.
func New(config Config) (*Confiner, error) {
	config.CgroupRoot = cmp.Or(config.CgroupRoot, defaultCgroupRoot)
	c := &Confiner{config: config, jobs: map[uint32]job{}}
	if len(config.GPUMinors) == 0 {
		return c, removeIfThere(filepath.Join(config.RulesDir, stepRulesFile))
	}
	var err error
	if c.caps, err = readCapabilities(config.DriverRoot); err != nil {
		return nil, err
	}
	if c.guarded, err = c.caps.guarded(config.GPUMinors, config.DenyMonitor); err != nil {
		return nil, err
	}
	c.byUser, _ = Probe(config.CgroupRoot) // Sync reports a filter that cannot be loaded
	if err := os.MkdirAll(config.RulesDir, 0o700); err != nil {
		return nil, fmt.Errorf("create the folder for device rules: %w", err)
	}
	if err := errors.Join(c.loadJobs(), c.publishStepRules()); err != nil {
		return nil, fmt.Errorf("prepare device rules: %w", err)
	}
	return c, nil
}

// Sync makes these grants the only ones: it creates their device nodes, and removes the nodes and
// rights of any others that it made. Call it whenever an instance gains or loses its job. If the
// error wraps ErrNotInForce, the nodes are in place all the same.
func (c *Confiner) Sync(grants []Grant) error { return c.SyncKeeping(grants, nil) }

// SyncKeeping is like Sync, but the jobs in kept also retain what they hold now, unless it is granted to
// another. It is for the jobs of a GPU whose instances cannot be read.
func (c *Confiner) SyncKeeping(grants []Grant, kept []uint32) error {
	if len(c.guarded) == 0 && len(grants) == 0 {
		return nil
	}
	wanted, err := c.resolve(grants)
	if err != nil {
		return err
	}
	before, after := owners(c.jobs), owners(wanted)
	for minor, id := range before {
		if _, granted := after[minor]; !granted && slices.Contains(kept, id) {
			after[minor] = id
			wanted[id] = job{minors: slices.Sorted(slices.Values(append(wanted[id].minors, minor))), cgroup: c.jobs[id].cgroup, uid: c.jobs[id].uid}
		}
	}
	var changed []int
	for _, minor := range c.guarded {
		if !c.swept || before[minor] != after[minor] {
			changed = append(changed, minor)
		}
	}
	c.swept = false // after a failure below, what has changed is no longer known

	// A node exists only while a job's file names it, so a crash leaves none that we forget.
	for minor := range before {
		if _, stays := after[minor]; !stays {
			if err := removeIfThere(c.nodePath(minor)); err != nil {
				return fmt.Errorf("remove a device node: %w", err)
			}
		}
	}
	if err := c.saveJobs(wanted); err != nil {
		return fmt.Errorf("save device rules: %w", err)
	}
	enforceErr := c.enforce(changed)
	c.swept = enforceErr == nil
	for minor := range after {
		if err := c.makeNode(minor); err != nil {
			return err
		}
	}
	return c.notInForce(enforceErr)
}

// ByUser tells whether the kernel cannot tell jobs apart, so that an instance is open to all jobs of its user.
// A job must then be given its instance by UUID.
func (c *Confiner) ByUser() bool { return c.byUser }

// Nodes lists the device files of a job's instances.
func (c *Confiner) Nodes(jobID uint32) []string {
	var paths []string
	for _, minor := range c.jobs[jobID].minors {
		paths = append(paths, c.nodePath(minor))
	}
	return paths
}

// Attach opens a job's instances to it. cgroupFile is /proc/PID/cgroup of a process in one of its steps,
// which must not have run the user's code yet. Call it for every step of a job that has a grant.
func (c *Confiner) Attach(jobID uint32, cgroupFile string) error {
	if _, ok := c.jobs[jobID]; !ok {
		return fmt.Errorf("job %d has no MIG instance", jobID)
	}
	membership, err := os.ReadFile(cgroupFile)
	if err != nil {
		return fmt.Errorf("find the cgroup of job %d: %w", jobID, err)
	}
	if c.isV1() {
		return c.notInForce(c.attachV1(jobID, string(membership)))
	}
	return c.notInForce(c.attachV2(jobID, string(membership)))
}

func (c *Confiner) enforce(changed []int) error {
	if c.isV1() {
		return c.enforceV1(changed)
	}
	return c.enforceV2()
}

func (c *Confiner) notInForce(cause error) error {
	if c.plainFiles {
		cause = errors.New("the agent may not create device nodes: run it as root")
	}
	if cause == nil {
		return nil
	}
	return fmt.Errorf("%w: %w", ErrNotInForce, cause)
}

func (c *Confiner) resolve(grants []Grant) (map[uint32]job, error) {
	wanted, taken := map[uint32]job{}, map[int]bool{}
	for _, grant := range grants {
		instance := fmt.Sprintf("gpu%d/gi%d", grant.GPUMinor, grant.GPUInstance)
		for _, name := range []string{instance + "/access", fmt.Sprintf("%s/ci%d/access", instance, grant.ComputeInstance)} {
			minor, known := c.caps.minors[name]
			switch {
			case grant.JobID == 0:
				return nil, fmt.Errorf("%s is granted to no job", instance)
			case !known || !slices.Contains(c.guarded, minor):
				return nil, fmt.Errorf("job %d: the MIG GPUs have no capability %s", grant.JobID, name)
			case taken[minor]:
				return nil, fmt.Errorf("job %d: %s is granted twice", grant.JobID, instance)
			}
			taken[minor] = true
			minors := append(wanted[grant.JobID].minors, minor)
			slices.Sort(minors)
			wanted[grant.JobID] = job{minors: minors, cgroup: c.jobs[grant.JobID].cgroup, uid: grant.UID}
		}
	}
	return wanted, nil
}

// owners gives the job of each granted minor.
func owners(jobs map[uint32]job) map[int]uint32 {
	owners := map[int]uint32{}
	for _, id := range slices.Sorted(maps.Keys(jobs)) {
		for _, minor := range jobs[id].minors {
			owners[minor] = id
		}
	}
	return owners
}

// slurmCgroups finds what exists of this node's Slurm cgroups. Those with no node name in theirs
// belong to the host's own Slurm, so an agent with a driver root of its own leaves them alone.
func (c *Confiner) slurmCgroups(named, unnamed string) []string {
	found, _ := filepath.Glob(filepath.Join(c.config.CgroupRoot, named))
	if len(found) == 0 && filepath.Clean(c.config.DriverRoot) == "/" {
		found, _ = filepath.Glob(filepath.Join(c.config.CgroupRoot, unnamed))
	}
	return found
}

// cgroupPath is a task's path in one controller's hierarchy, in parts.
func cgroupPath(membership, controller string) []string {
	return strings.Split(filepath.Clean("/"+cgroup.Find(membership, controller).Path), "/")
}
