package doctor

import (
	"cmp"
	"debug/elf"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"cotenant/agent/config/site"
	"cotenant/agent/setup"
	"cotenant/agent/slurm"
)

const runInit = "`cotenant init` prints the lines to add."

var installedFiles = []string{
	"cotenantd", "cotenant-hook", "cotenant-prolog", "cotenant-epilog", setup.PluginName, setup.FilterName,
	"cotenant_auto.lua", "cotenant_request.lua", "cotenant_gpus.lua", "cotenant_policy.lua", "cotenant_host.lua", "cotenant_share.lua",
	"cotenant_guest.lua",
	"libcotenant_step.so", "libcotenant_interposer.so",
}

func checkFiles(f Facts) Finding {
	for _, name := range append([]string{"."}, installedFiles...) {
		path := filepath.Join(f.Home, name)
		switch info, err := os.Stat(path); {
		case err != nil:
			return fail("%v", err).cure("Install cotenant again: its files must stay together in one folder.")
		case info.Mode()&0o022 != 0:
			return fail("others can change %s, and Slurm runs cotenant as root", path).cure("chmod go-w %s", path)
		case info.Mode()&0o004 == 0:
			return fail("users cannot read %s", path).cure("chmod a+rX %s", path)
		}
	}
	for dir := f.Home; dir != filepath.Dir(dir); dir = filepath.Dir(dir) {
		if info, err := os.Stat(dir); err == nil && info.Mode()&0o001 == 0 {
			return fail("users cannot enter %s, so their jobs cannot load the plugin or the interposer", dir).
				cure("Install cotenant where all can read it: make install PREFIX=/usr/local")
		}
	}
	return ok("all in %s", f.Home)
}

func checkSettings(f Facts) Finding {
	if f.ConfigErr != nil {
		return fail("%v", f.ConfigErr).cure("Correct it: the agent does not start with it.")
	}
	return ok("mode %s, observe_only %t, on_agent_down %s", f.Config.Mode, f.Config.ObserveOnly, f.Config.OnAgentDown)
}

func checkConf(f Facts) Finding {
	if f.ConfErr != nil {
		return fail("%v", f.ConfErr).cure("Correct the file, or name the right one with --slurm-conf.")
	}
	return ok("%s", f.Conf.Path)
}

func checkPlugin(f Facts) Finding {
	plugins := f.Plugins()
	if len(plugins) == 0 {
		return fail("%s does not load the plugin, so no job gets limits", f.Conf.Plugstack.Path).cure("Add: %s", f.PluginLine())
	}
	plugin, runDir := plugins[0], site.Defaults().RunDir
	for _, argument := range plugin.Args {
		if value, found := strings.CutPrefix(argument, "run_dir="); found {
			runDir = value
		}
	}
	cure := fmt.Sprintf("Make %s read: %s", plugin.Place(), f.PluginLine())
	switch {
	case len(plugins) > 1:
		return fail("the plugin is loaded twice").cure("Remove %s.", plugins[1].Place())
	case !plugin.Required:
		return fail("the plugin is optional, so a job whose limits cannot be set runs without them").cure("%s", cure)
	case !sameFile(plugin.Library, filepath.Join(f.Home, setup.PluginName)):
		return fail("%s is missing, or from another installation", plugin.Library).cure("%s", cure)
	case filepath.Clean(runDir) != filepath.Clean(f.RunDir):
		return fail("the plugin looks for the agent in %s, but run_dir is %s", runDir, f.RunDir).cure("%s", cure)
	}
	return ok("%s", plugin.Place())
}

func sameFile(a, b string) bool {
	infoA, errA := os.Stat(a)
	infoB, errB := os.Stat(b)
	return errA == nil && errB == nil && os.SameFile(infoA, infoB)
}

func checkPluginBuild(f Facts) Finding {
	if f.VersionErr != nil {
		return fail("%v", f.VersionErr).cure("Put Slurm's commands on PATH, or set slurm_bin_dir in %s.", f.ConfigPath)
	}
	built, err := builtFor(filepath.Join(f.Home, setup.PluginName))
	if err != nil {
		return fail("%v", err).cure("Install cotenant again.")
	}
	if release(built) != release(f.Version) {
		return fail("the plugin was built for Slurm %s. Under Slurm %s jobs run and shares are limited, but no policy can turn a GPU into a share",
			release(built), release(f.Version)).
			cure("With Slurm %s's headers in DIR/slurm, run: make packages SLURM_CFLAGS=-IDIR (or make install). "+
				"Install the result together with that Slurm.", release(f.Version))
	}
	return ok("built for Slurm %s", release(built))
}

func release(v slurm.Version) string { return fmt.Sprintf("%d.%02d", v[0], v[1]) }

// builtFor reads the symbol by which Slurm decides whether to load a plugin.
func builtFor(path string) (slurm.Version, error) {
	file, err := elf.Open(path)
	if err != nil {
		return slurm.Version{}, fmt.Errorf("read the plugin: %w", err)
	}
	defer file.Close()
	symbols, _ := file.DynamicSymbols()
	at := slices.IndexFunc(symbols, func(s elf.Symbol) bool { return s.Name == "plugin_version" && int(s.Section) < len(file.Sections) })
	if at < 0 {
		return slurm.Version{}, fmt.Errorf("%s is no Slurm plugin", path)
	}
	var word [4]byte
	section := file.Sections[symbols[at].Section]
	if _, err := section.ReadAt(word[:], int64(symbols[at].Value-section.Addr)); err != nil {
		return slurm.Version{}, fmt.Errorf("read the plugin: %w", err)
	}
	number := int(file.ByteOrder.Uint32(word[:]))
	return slurm.Version{number >> 16, number >> 8 & 0xff, number & 0xff}, nil
}

func checkHooks(f Facts) Finding {
	if f.Node == "" {
		return skip("for nodes")
	}
	for _, hook := range setup.Hooks {
		switch path := f.OwnScript(hook); {
		case path == "":
			return fail("Slurm's %s (%s) does not run %s", hook, cmp.Or(f.Conf.Get(string(hook)), "not set"), hook.Name()).cure(runInit)
		case !setup.IsProgram(path):
			return fail("%s cannot be run, which drains the node", path).cure("chmod a+x %s", path)
		}
	}
	return ok("Prolog and Epilog run cotenant's")
}

// Ways in which a site's scripts reach a job's neighbours, or undo its limits.
var (
	stopsMPS     = regexp.MustCompile(`(?i)\b(quit|p?kill(all)?|systemctl\s+(stop|restart))\b.*(\b|_)mps|\bmps.*\b(quit|kill)\b|(pgrep|pidof).*\bmps(?s:.*)\bkill\b`)
	killsGPUUser = regexp.MustCompile(`(query-compute-apps|nvidia-smi\s+pmon|(lsof|fuser).*/dev/nvidia)(?s:.*)\bkill\b|fuser.*\s-\w*k.*/dev/nvidia`)
	setsPreload  = regexp.MustCompile(`export\s+LD_PRELOAD=|unset\s+LD_PRELOAD`)
	readsPreload = regexp.MustCompile(`\$\{?LD_PRELOAD`)
	resetsGPU    = regexp.MustCompile(`nvidia-smi.*(--gpu-reset|\s-r\b|\s-d[gc]i\b)`)
)

func checkSiteScripts(f Facts) Finding {
	if f.Node == "" {
		return skip("for nodes")
	}
	const cure = "Take that part out, or run it only when no other job has the node. cotenant starts and stops MPS servers and MIG instances itself."
	finding := ok("no prolog or epilog seems to stop MPS or kill GPU processes")
	for _, script := range append(f.Scripts("Prolog"), f.Scripts("Epilog")...) {
		switch {
		case stopsMPS.MatchString(script.Code):
			return warn("%s seems to stop MPS servers, which ends the GPU work of other jobs", script.Path).cure(cure)
		case killsGPUUser.MatchString(script.Code) || resetsGPU.MatchString(script.Code):
			finding = warn("%s seems to kill a GPU's processes or reset it, though other jobs may share it", script.Path).cure(cure)
		}
	}
	// Slurm applies a TaskProlog's output after the plugin has set the task's variables.
	for _, script := range f.Scripts("TaskProlog") {
		if setsPreload.MatchString(script.Code) && !readsPreload.MatchString(script.Code) {
			return warn("%s seems to replace LD_PRELOAD, which takes the interposer out of every share", script.Path).
				cure(`Add to the list instead, as in: echo "export LD_PRELOAD=yours.so:$LD_PRELOAD"`)
		}
	}
	return finding
}

func checkFilter(f Facts) Finding {
	switch {
	case f.LacksLua && f.Conf.Lists("JobSubmitPlugins", "lua") && f.Conf.IsController(f.Host):
		return fail("this Slurm has no job_submit_lua.so, so slurmctld does not start").cure("Take lua out of JobSubmitPlugins. " + setup.LuaCure)
	case f.LacksLua && !f.Conf.Lists("JobSubmitPlugins", "lua"):
		return warn("this Slurm has no job_submit_lua.so, so --gpu-share is refused").cure(setup.LuaCure)
	case !f.Conf.Lists("JobSubmitPlugins", "lua"):
		return warn("JobSubmitPlugins has no lua, so --gpu-share is refused and a share gets no cores in proportion").cure(runInit)
	case !f.Conf.IsController(f.Host):
		return skip("for slurmctld's host")
	case !f.HasFilter():
		return warn("%s does not load the filter, so --gpu-share is refused", f.SubmitScript()).cure("Add, before any last `return`: %s", f.FilterLine())
	}
	for _, match := range filterPath.FindAllStringSubmatch(setup.ReadCode(f.SubmitScript()), -1) {
		if _, err := os.Stat(match[1]); err != nil {
			return fail("slurmctld cannot load the filter: %v", err).cure("Make the line in %s read: %s", f.SubmitScript(), f.FilterLine())
		}
	}
	return ok("%s", f.SubmitScript())
}

var filterPath = regexp.MustCompile(`["'](/[^"']*/cotenant_\w+\.lua)["']`)

func checkTable(f Facts) Finding {
	if !f.HasFilter() || !f.Conf.Lists("JobSubmitPlugins", "lua") || f.ControllerErr != nil {
		return skip("needs the submit filter and slurmctld")
	}
	path := f.TableInUse()
	cure := "cotenant filter-table --output " + path
	text, err := slurm.ReadConfText(path)
	current := f.Rules.Build(f.Nodes, f.Settings, f.Version)
	switch {
	case errors.Is(err, os.ErrPermission):
		return warn("%v", err).cure("Run doctor as root.")
	case err != nil:
		return fail("--gpu-share is refused: %v", err).cure("%s", cure)
	case f.ConfigErr == nil && policiesIn(text) != policiesIn(current.Text):
		return fail("%s has other policies than %s, so those are not in force", path, f.ConfigPath).cure("%s", cure)
	case f.RulesErr != nil:
		return warn("%s cannot be checked: %v", path, f.RulesErr).cure("Run doctor again when slurmdbd answers.")
	case strings.Contains(current.Text, "milligpu = true") && !strings.Contains(text, "milligpu = true"):
		return fail("a limit counts milligpu, but by %s no job gets that licence", path).cure("%s", cure)
	case len(current.Missing) > 0:
		return warn("no agent has published the GPUs of %.200s", slurm.JoinHosts(current.Missing)).cure("Start cotenantd there, and run: %s", cure)
	case text != current.Text:
		return warn("%s is out of date, so shares may be sized wrongly", path).cure("%s", cure)
	}
	return ok("%s", path)
}
