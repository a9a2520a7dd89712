// Package setup works out what a site must add to its Slurm configuration. It changes no file:
// it gives a patch, which is empty once it has been applied.
package setup

import (
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"cotenant/agent/config/site"
	"cotenant/agent/filter"
	"cotenant/agent/slurm"
)

// The installed files that Slurm's configuration names.
const (
	PluginName = "spank_cotenant.so"
	FilterName = "cotenant_filter.lua"
)

// Site is an installation of cotenant and the Slurm that it joins.
type Site struct {
	Conf       *slurm.Conf
	Home       string // the folder of cotenant's programs
	ConfigPath string // of cotenant.yaml
	RunDir     string
	PackDir    string // empty if it is the default
	LacksLua   bool   // slurmctld would not start with JobSubmitPlugins=lua

	SharesOneGPU bool    // a policy turns one GPU into a share
	Guests       *Guests // is nil if the settings are unknown
}

// LuaCure is for a Slurm that lacks Lua.
const LuaCure = "Install Lua's headers, and build Slurm again. Until then jobs must ask with --gres=shard:N, and for their own cores."

// Home is the folder in which the running program really is.
func Home() (string, error) {
	self, err := os.Executable()
	return filepath.Dir(self), err
}

// TablePath is where the submit filter's table belongs.
func (s Site) TablePath() string { return filepath.Join(filepath.Dir(s.ConfigPath), "gpus.lua") }

var tableArgument = regexp.MustCompile(`around\(\s*\w+\s*,\s*["']([^"']+)["']`)

// TableInUse is where the filter that job_submit.lua loads looks for its table.
func (s Site) TableInUse() string {
	if s.Conf != nil {
		if match := tableArgument.FindStringSubmatch(ReadCode(s.SubmitScript())); match != nil {
			return match[1]
		}
	}
	return filter.DefaultPath
}

// PluginLine is ours in plugstack.conf.
func (s Site) PluginLine() string {
	line := "required " + filepath.Join(s.Home, PluginName)
	if s.RunDir != site.Defaults().RunDir {
		line += " run_dir=" + s.RunDir
	}
	if s.SharesOneGPU {
		line += " " + PoliciesArgument
	}
	return line
}

// Plugins are the lines of plugstack.conf that load our plugin.
func (s Site) Plugins() []slurm.ConfPlugin {
	return slices.DeleteFunc(slices.Clone(s.Conf.Plugins), func(p slurm.ConfPlugin) bool { return filepath.Base(p.Library) != PluginName })
}

// Hook is "Prolog" or "Epilog".
type Hook string

// Hooks are both of them.
var Hooks = []Hook{"Prolog", "Epilog"}

// Name is that of our script for the hook.
func (h Hook) Name() string { return "cotenant-" + strings.ToLower(string(h)) }

// Script is a program that a hook runs.
type Script struct {
	Path string
	Code string // without comment lines; empty for a binary
}

var (
	commentLine  = regexp.MustCompile(`(?m)^\s*(#|--).*$`)
	absolutePath = regexp.MustCompile(`/[\w./+@-]+`)
)

// ReadCode reads a shell or Lua script without its comment lines. It is empty if there is none to read.
func ReadCode(path string) string {
	text, _ := slurm.ReadConfText(path)
	return commentLine.ReplaceAllString(text, "")
}

// Scripts lists what a hook runs: the programs that slurm.conf names, then the programs and
// run-parts folders that those name in turn.
func (s Site) Scripts(hook Hook) []Script {
	const most = 500
	var paths []string
	for _, pattern := range s.Conf.All(string(hook)) {
		matches, _ := filepath.Glob(pattern)
		paths = append(paths, matches...)
	}
	var scripts []Script
	for i := 0; i < min(len(paths), most); i++ {
		script := Script{Path: paths[i], Code: ReadCode(paths[i])}
		scripts = append(scripts, script)
		for _, named := range absolutePath.FindAllString(script.Code, -1) {
			candidates := []string{named}
			if strings.HasSuffix(filepath.Clean(named), ".d") {
				candidates, _ = filepath.Glob(filepath.Join(named, "*"))
			}
			for _, path := range candidates {
				if IsProgram(path) && !slices.Contains(paths, path) {
					paths = append(paths, path)
				}
			}
		}
	}
	return scripts
}

// IsProgram tells whether a path is a file that can be run.
func IsProgram(path string) bool {
	info, err := os.Stat(path)
	return err == nil && info.Mode().IsRegular() && info.Mode()&0o111 != 0
}

// OwnScript is the path by which a hook reaches our script, or "".
func (s Site) OwnScript(hook Hook) string {
	for _, script := range s.Scripts(hook) {
		if target, _ := filepath.EvalSymlinks(script.Path); filepath.Base(target) == hook.Name() {
			return script.Path
		}
	}
	return ""
}

// SubmitScript is the path of the site's job_submit.lua.
func (s Site) SubmitScript() string { return s.Conf.Beside("job_submit.lua") }

// HasFilter tells whether job_submit.lua loads our filter.
func (s Site) HasFilter() bool { return strings.Contains(ReadCode(s.SubmitScript()), FilterName) }
