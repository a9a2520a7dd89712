// Package monitor finds a job's processes and works out its part of what a GPU reports. A job is
// never credited with a neighbour's use, and what cannot be told apart stays unknown.
package monitor

import (
	"cmp"
	"path/filepath"
	"slices"
	"strings"

	"cotenant/agent/cgroup"
)

// Cgroup is the place of a step in the cgroup tree, relative to the tree's mount.
type Cgroup struct {
	Step string
	V2   bool
}

// Job is the folder of the step's job. Its name is not relied on: Slurm 26.05 leaves the id out.
func (c Cgroup) Job() string { return filepath.Dir(c.Step) }

// FindCgroup reads the text of a task's /proc/PID/cgroup. It is false if Slurm keeps no cgroup for
// the step, or in a layout that we do not know.
func FindCgroup(text string) (Cgroup, bool) {
	// On v1 the freezer comes first, since it is the one that Slurm tracks processes by.
	for _, controller := range []string{"freezer", "cpuset", "memory", "devices", ""} {
		if step := stepFolder(text, controller); step != "" {
			return Cgroup{Step: step, V2: controller == ""}, true
		}
	}
	return Cgroup{}, false
}

// stepFolder is the step's folder under one controller, or "" if Slurm keeps none there.
func stepFolder(text, controller string) string {
	place := cgroup.Find(text, controller)
	folders := strings.Split(place.Path, "/")
	for i, folder := range slices.Backward(folders) {
		if strings.HasPrefix(folder, "step_") {
			return filepath.Join(place.Hierarchy, filepath.Join(folders[:i+1]...))
		}
	}
	return ""
}

// memoryCgroup is the folder in which the kernel may count the step's memory, or "".
func memoryCgroup(text string) string {
	if step := cmp.Or(stepFolder(text, "memory"), stepFolder(text, "")); step != "" {
		return filepath.Join(CgroupRoot, step)
	}
	return ""
}
