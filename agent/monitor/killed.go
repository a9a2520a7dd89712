package monitor

import (
	"os"
	"path/filepath"
	"regexp"

	"cotenant/agent/cgroup"
	"cotenant/agent/jobdir"
)

var someKills = regexp.MustCompile(`(?m)^oom_kill [1-9]`)

// WasKilledForMemory tells whether the kernel has killed a process of the steps' job at its limit of host memory.
func WasKilledForMemory(steps []jobdir.Step) bool {
	for _, step := range steps {
		own := memoryCgroup(step.Cgroups)
		if own == "" {
			continue
		}
		for _, dir := range cgroup.Tree(filepath.Dir(own)) {
			for _, file := range []string{"memory.events", "memory.oom_control"} { // v2's, then v1's
				if text, _ := os.ReadFile(filepath.Join(dir, file)); someKills.Match(text) {
					return true
				}
			}
		}
	}
	return false
}
