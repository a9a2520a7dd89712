package confine

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
)

// On cgroup v1 a child cannot be allowed what its parent denies, and one device cannot be let out
// of a wildcard. So each job's cgroup is denied each device by number: by step/confine.c when a
// step starts, and from here for jobs that are already running.

// stepRulesFile holds the mount point of the devices controller, and then every guarded device.
const stepRulesFile = "guarded"

func (c *Confiner) devicesMount() string { return filepath.Join(c.config.CgroupRoot, "devices") }

func (c *Confiner) isV1() bool { return isV1(c.config.CgroupRoot) }

func isV1(cgroupRoot string) bool {
	_, err := os.Stat(filepath.Join(cgroupRoot, "devices/devices.list"))
	return err == nil
}

func (c *Confiner) publishStepRules() error {
	path := filepath.Join(c.config.RulesDir, stepRulesFile)
	if !c.isV1() {
		return removeIfThere(path)
	}
	return c.writeRulesFile(path, c.devicesMount()+"\n"+c.rules(c.guarded))
}

// enforceV1 denies these minors to every running job but their owner.
func (c *Confiner) enforceV1(minors []int) error {
	if len(minors) == 0 {
		return nil
	}
	var failures []error
	for _, dir := range c.slurmCgroups("devices/slurm_"+c.config.NodeName+"/uid_*/job_*", "devices/slurm/uid_*/job_*") {
		var id uint32
		if _, err := fmt.Sscanf(filepath.Base(dir), "job_%d", &id); err == nil {
			failures = append(failures, c.confineV1(id, dir, minors))
		}
	}
	return errors.Join(failures...)
}

func (c *Confiner) attachV1(jobID uint32, membership string) error {
	parts := cgroupPath(membership, "devices")
	depth := slices.Index(parts, fmt.Sprintf("job_%d", jobID))
	if depth < 0 {
		return fmt.Errorf("job %d has no devices cgroup: set ConstrainDevices=yes in cgroup.conf and add task/cgroup to TaskPlugin", jobID)
	}
	return c.confineV1(jobID, filepath.Join(c.devicesMount(), filepath.Join(parts[:depth+1]...)), nil)
}

func (c *Confiner) confineV1(jobID uint32, dir string, deny []int) error {
	own := c.jobs[jobID].minors
	deny = slices.DeleteFunc(slices.Clone(deny), func(minor int) bool { return slices.Contains(own, minor) })
	if err := c.writeDeviceRules(filepath.Join(dir, "devices.deny"), deny); err != nil || len(own) == 0 {
		return err
	}
	// A step that began before the grant denied the job its own devices too. A denial reaches
	// every child at once, but must be lifted from each, parents first.
	return filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
		if err != nil || !entry.IsDir() {
			return ignoreMissing(err)
		}
		return c.writeDeviceRules(filepath.Join(path, "devices.allow"), own)
	})
}

// writeDeviceRules writes one rule at a time, as the kernel wants. The step may have ended since.
func (c *Confiner) writeDeviceRules(path string, minors []int) error {
	file, err := os.OpenFile(path, os.O_WRONLY, 0)
	if err != nil {
		return ignoreMissing(err)
	}
	defer file.Close()
	for _, minor := range minors {
		if _, err := file.WriteString(c.caps.rule(minor)); err != nil {
			return ignoreMissing(err)
		}
	}
	return nil
}
