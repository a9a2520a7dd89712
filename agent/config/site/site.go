// Package site finds cotenant.yaml and reads the few settings that the hooks and the plugin need
// while the agent is down. It is apart from package config so that they do not link viper.
package site

import (
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"time"

	"go.yaml.in/yaml/v3"

	"cotenant/agent/share"
)

// The values of on_agent_down.
const (
	Fail = "fail"
	Run  = "run"
)

// DefaultPath is the last place in which the config is looked for.
const DefaultPath = "/etc/cotenant/cotenant.yaml"

const maxFileBytes = 1 << 20

// Settings are read by every part.
type Settings struct {
	RunDir      string        `mapstructure:"run_dir"`
	SlurmBinDir string        `mapstructure:"slurm_bin_dir"`
	ObserveOnly bool          `mapstructure:"observe_only"`
	OnAgentDown string        `mapstructure:"on_agent_down"`
	AgentWait   time.Duration `mapstructure:"agent_wait"`
}

// Defaults are the settings with no file.
func Defaults() Settings {
	return Settings{RunDir: "/run/cotenant", OnAgentDown: Fail, AgentWait: 15 * time.Second}
}

// Path is $COTENANT_CONFIG, else cotenant.yaml beside $SLURM_CONF if it is there, else DefaultPath.
func Path() string {
	if path := os.Getenv("COTENANT_CONFIG"); path != "" {
		return path
	}
	if slurmConf := os.Getenv("SLURM_CONF"); slurmConf != "" {
		path := filepath.Join(filepath.Dir(slurmConf), "cotenant.yaml")
		if _, err := os.Stat(path); err == nil {
			return path
		}
	}
	return DefaultPath
}

// ForNode replaces %n in a path with the node's name, as Slurm does.
func ForNode(path, node string) string { return strings.ReplaceAll(path, "%n", node) }

// RunDirs are the run directories that exist on this host. There are several where run_dir holds %n.
func (s Settings) RunDirs() []string {
	literal := strings.NewReplacer(`\`, `\\`, "*", `\*`, "?", `\?`, "[", `\[`).Replace(s.RunDir)
	dirs, _ := filepath.Glob(ForNode(literal, "*"))
	return dirs
}

// ReadFile reads a config file of a sane size.
func ReadFile(path string) ([]byte, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	text, err := io.ReadAll(io.LimitReader(file, maxFileBytes+1))
	if len(text) > maxFileBytes {
		return nil, fmt.Errorf("%s is larger than 1 MiB: is it the right file?", path)
	}
	return text, err
}

// Load never fails: a hook must carry on, and the agent reports what is wrong with the file.
// What cannot be read keeps its default.
func Load(path string) Settings {
	settings := Defaults()
	text, _ := ReadFile(path)
	var file map[string]any
	_ = yaml.Unmarshal(text, &file)
	for key, value := range file {
		if value != nil {
			settings.set(strings.ToLower(key), strings.TrimSpace(fmt.Sprint(value)))
		}
	}
	return settings
}

func (s *Settings) set(key, value string) {
	switch key {
	case "run_dir":
		s.RunDir = value
	case "slurm_bin_dir":
		s.SlurmBinDir = value
	case "observe_only":
		s.ObserveOnly, _ = share.ParseSwitch(value)
	case "on_agent_down":
		if strings.EqualFold(value, Run) {
			s.OnAgentDown = Run
		}
	case "agent_wait":
		if wait, err := share.ParseDuration(value); err == nil {
			s.AgentWait = wait
		}
	}
}
