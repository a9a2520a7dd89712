package cluster

import (
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"

	"cotenant/agent/cgroup"
)

const (
	cgroupRoot  = "/sys/fs/cgroup"
	systemSlice = cgroupRoot + "/system.slice"
)

// usableCgroups is the version that Slurm can use here. A container may have none even for root.
func usableCgroups() string {
	writable := func(parts ...string) bool {
		return unix.Access(filepath.Join(cgroupRoot, filepath.Join(parts...)), unix.W_OK) == nil
	}
	switch {
	case os.Geteuid() != 0:
		return ""
	case writable("freezer", "tasks") && writable("cpuset", "tasks") && writable("devices", "tasks"):
		return "v1"
	case writable("cgroup.subtree_control") && exists(cgroupRoot+"/cgroup.controllers") && !exists(cgroupRoot+"/cgroup.type"):
		return "v2" // and the true root: a container's own has a cgroup.type
	default:
		return ""
	}
}

// cgroupTrees are those that this sandbox's slurmd and agents made: they carry its nodes' names.
func (c *Cluster) cgroupTrees() []string {
	var trees []string
	for _, node := range c.allNodes() {
		for _, pattern := range []string{"*/slurm_" + node, "*/slurm_" + node + ".cotenant*", "system.slice/" + node + "_slurmstepd.scope"} {
			found, _ := filepath.Glob(filepath.Join(cgroupRoot, pattern))
			trees = append(trees, found...)
		}
	}
	return trees
}

// cgroups lists every folder of those trees, children first.
func (c *Cluster) cgroups() []string {
	var dirs []string
	for _, tree := range c.cgroupTrees() {
		dirs = append(dirs, cgroup.Tree(tree)...)
	}
	slices.Reverse(dirs)
	return dirs
}

func (c *Cluster) cgroupMembers() []int {
	var pids []int
	for _, dir := range c.cgroups() {
		if state := filepath.Join(dir, "freezer.state"); exists(state) {
			_ = os.WriteFile(state, []byte("THAWED"), 0) // a suspended job cannot be killed
		}
		pids = append(pids, cgroup.List(dir, cgroup.Procs)...)
	}
	return pids
}

func (c *Cluster) removeCgroups() bool {
	for _, dir := range c.cgroups() {
		_ = unix.Rmdir(dir)
	}
	return len(c.cgroupTrees()) == 0
}
