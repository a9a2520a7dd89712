// Package cgroup reads what the kernel says about cgroups, v1 or v2. It changes nothing, and a
// cgroup that has gone reads as empty, since Slurm removes them at any moment.
package cgroup

import (
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
)

// The files that list a cgroup's members.
const (
	Procs   = "cgroup.procs"
	Threads = "tasks" // v1 only
)

// Place is where a process is in one hierarchy.
type Place struct {
	Hierarchy string // its folder under the cgroup root, such as "cpu,cpuacct"; "" on v2
	Path      string
}

// Find reads one controller's line from the text of /proc/PID/cgroup. The controller of v2 is "".
// With no such line, the Place is zero.
func Find(membership, controller string) Place {
	for line := range strings.Lines(membership) {
		fields := strings.SplitN(strings.TrimSpace(line), ":", 3)
		if len(fields) == 3 && slices.Contains(strings.Split(fields[1], ","), controller) {
			return Place{Hierarchy: fields[1], Path: fields[2]}
		}
	}
	return Place{}
}

// List reads a cgroup's Procs or Threads.
func List(dir, file string) []int {
	text, _ := os.ReadFile(filepath.Join(dir, file))
	var ids []int
	for word := range strings.FieldsSeq(string(text)) {
		if id, err := strconv.Atoi(word); err == nil {
			ids = append(ids, id)
		}
	}
	return ids
}

// Tree lists a cgroup and those below it, parents first.
func Tree(dir string) []string {
	var dirs []string
	_ = filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.IsDir() {
			dirs = append(dirs, path)
		}
		return nil
	})
	return dirs
}

// Members lists the processes in a cgroup and below it.
func Members(dir string) []int {
	var pids []int
	for _, each := range Tree(dir) {
		pids = append(pids, List(each, Procs)...)
	}
	return pids
}
