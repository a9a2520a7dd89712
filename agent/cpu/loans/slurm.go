package loans

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"k8s.io/utils/cpuset"

	"cotenant/agent/cgroup"
)

// Check says why this machine cannot lend cores, or returns nil. root is where cgroups are mounted.
func Check(root string) error {
	if exists(filepath.Join(root, "cgroup.controllers")) {
		return errors.New("the node uses cgroup v2, where a job's threads cannot leave Slurm's cpuset without leaving its memory and device limits too")
	}
	for _, controller := range []string{"cpuset", "cpu"} {
		tasks, err := os.OpenFile(filepath.Join(root, controller, cgroup.Threads), os.O_WRONLY, 0)
		if err != nil {
			return fmt.Errorf("it needs root, and the %s controller of cgroup v1: %w", controller, err)
		}
		_ = tasks.Close()
	}
	return nil
}

// Locate returns the cpuset that Slurm made for a job, given the text of /proc/PID/cgroup of one of
// its tasks. It refuses a layout in which moving the task would hide it from Slurm.
func Locate(root, cgroups string) (string, error) {
	const step = "/step_"
	cpus, weights := cgroup.Find(cgroups, "cpuset"), cgroup.Find(cgroups, "cpu")
	job, _, confined := strings.Cut(cpus.Path, step)
	withAccounting := weights.Hierarchy == "cpu,cpuacct" || weights.Hierarchy == "cpuacct,cpu"
	switch {
	case !confined || cpus.Hierarchy != "cpuset":
		return "", errors.New("it needs TaskPlugin=task/cgroup and ConstrainCores=yes, with the cpuset controller mounted by itself")
	case !strings.Contains(cgroup.Find(cgroups, "freezer").Path, step):
		return "", errors.New("it needs ProctrackType=proctrack/cgroup, to find a job's processes")
	case withAccounting && strings.Contains(weights.Path, step):
		return "", errors.New("the cpu controller is mounted with cpuacct, by which Slurm counts CPU time: set JobAcctGatherType=jobacct_gather/linux")
	case !withAccounting && weights.Hierarchy != "cpu":
		return "", errors.New("it needs the cpu controller mounted by itself, or with cpuacct alone")
	}
	return filepath.Join(root, "cpuset", job), nil
}

// Holding is a cpuset that Slurm keeps for a job, or for its own daemons.
type Holding struct {
	CPUs  cpuset.CPUSet
	Steps []string
}

// Survey lists, by folder, all holdings on the node of the job whose cpuset is given. Slurm makes a
// job's cpuset before its first task starts, so this also shows jobs of which the agent is not told.
func Survey(job string) map[string]Holding {
	tree := filepath.Dir(filepath.Dir(job))
	holdings := map[string]Holding{}
	dirs, _ := filepath.Glob(filepath.Join(tree, "uid_*", "job_*"))
	for _, dir := range append(dirs, filepath.Join(tree, "system")) {
		if cpus, err := readCPUs(dir); err == nil {
			steps, _ := filepath.Glob(filepath.Join(dir, "step_*"))
			holdings[dir] = Holding{CPUs: cpus, Steps: steps}
		}
	}
	return holdings
}

// Equal tells whether nothing has changed.
func (h Holding) Equal(other Holding) bool {
	return h.CPUs.Equals(other.CPUs) && slices.Equal(h.Steps, other.Steps)
}
