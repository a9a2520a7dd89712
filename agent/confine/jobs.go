package confine

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/google/renameio/v2"
)

// job is what a file job-ID in the rules folder holds: a device rule a line, which
// step/confine.c reads too, a line with the job's user, and on cgroup v2 one with its cgroup.
type job struct {
	minors []int
	cgroup string
	uid    int
}

const (
	cgroupLinePrefix = "cgroup "
	userLinePrefix   = "user "
)

func (c *Confiner) jobPath(id uint32) string {
	return filepath.Join(c.config.RulesDir, fmt.Sprintf("job-%d", id))
}

func (c *Confiner) loadJobs() error {
	entries, err := os.ReadDir(c.config.RulesDir)
	if err != nil {
		return err
	}
	for _, entry := range entries {
		var id uint32
		if _, err := fmt.Sscanf(entry.Name(), "job-%d", &id); err != nil {
			continue
		}
		text, err := os.ReadFile(c.jobPath(id))
		if err != nil {
			return err
		}
		var saved job
		for line := range strings.Lines(string(text)) {
			var major, minor int
			if path, ok := strings.CutPrefix(line, cgroupLinePrefix); ok {
				saved.cgroup = strings.TrimSpace(path)
			} else if _, err := fmt.Sscanf(line, "c %d:%d", &major, &minor); err == nil {
				saved.minors = append(saved.minors, minor)
			} else if uid, ok := strings.CutPrefix(line, userLinePrefix); ok {
				saved.uid, _ = strconv.Atoi(strings.TrimSpace(uid))
			}
		}
		c.jobs[id] = saved
	}
	return nil
}

func (c *Confiner) saveJobs(wanted map[uint32]job) error {
	for id := range c.jobs {
		if _, kept := wanted[id]; kept {
			continue
		}
		if err := removeIfThere(c.jobPath(id)); err != nil {
			return err
		}
		delete(c.jobs, id)
	}
	for id, j := range wanted {
		if err := c.saveJob(id, j); err != nil {
			return err
		}
	}
	return nil
}

func (c *Confiner) saveJob(id uint32, j job) error {
	if saved := c.jobs[id]; saved.cgroup == j.cgroup && saved.uid == j.uid && slices.Equal(saved.minors, j.minors) {
		return nil
	}
	text := c.rules(j.minors) + userLinePrefix + strconv.Itoa(j.uid) + "\n"
	if j.cgroup != "" {
		text += cgroupLinePrefix + j.cgroup + "\n"
	}
	if err := c.writeRulesFile(c.jobPath(id), text); err != nil {
		return err
	}
	c.jobs[id] = j
	return nil
}

func (c *Confiner) rules(minors []int) string {
	var text strings.Builder
	for _, minor := range minors {
		text.WriteString(c.caps.rule(minor))
	}
	return text.String()
}

func (c *Confiner) writeRulesFile(path, text string) error {
	return renameio.WriteFile(path, []byte(text), 0o600, renameio.WithTempDir(c.config.RulesDir))
}
