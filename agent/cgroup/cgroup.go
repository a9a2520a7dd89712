// Package cgroup reads what the kernel says about cgroups, v1 or v2. It changes nothing, and a
// cgroup that has gone reads as empty, since Slurm removes them at any moment.
package cgroup

import (
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"cotenant/agent/proc"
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
func List(dir, file string) []int { return proc.Numbers(dir + "/" + file) }

// Resident returns the memory that a cgroup's processes have in use, each page once: what they have
// allocated, and the files and shared memory that they have mapped. It leaves out the cache of files
// that they have only read or written. It is false if the cgroup has no memory controller.
func Resident(dir string) (uint64, bool) {
	text, _ := os.ReadFile(dir + "/memory.stat")
	var allocated, mapped uint64
	found := false
	for line := range strings.Lines(string(text)) {
		name, value, _ := strings.Cut(strings.TrimSpace(line), " ")
		bytes, _ := strconv.ParseUint(value, 10, 64)
		switch name { // v2's name comes first, then v1's
		case "anon", "total_rss":
			allocated, found = bytes, true
		case "file_mapped", "total_mapped_file":
			mapped = bytes
		}
	}
	return allocated + mapped, found
}

// Tree lists a cgroup and those below it, parents first.
func Tree(dir string) []string {
	var info syscall.Stat_t
	if syscall.Stat(dir, &info) != nil {
		return nil
	}
	dirs := []string{dir}
	if info.Nlink == 2 { // no folder links back to it, which is far cheaper to learn than its files
		return dirs
	}
	entries, _ := os.ReadDir(dir)
	for _, entry := range entries {
		if entry.IsDir() {
			dirs = append(dirs, Tree(filepath.Join(dir, entry.Name()))...)
		}
	}
	return dirs
}
