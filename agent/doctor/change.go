package doctor

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"cotenant/agent/config/site"
	"cotenant/agent/jobdir"
	"cotenant/agent/setup"
	"cotenant/agent/slurm"
)

// BeforeUpgrade checks the plugin against a release of Slurm that is not installed yet.
func BeforeUpgrade(facts Facts, release string) (Report, error) {
	if _, err := fmt.Sscanf(release, "%d.%d", &facts.Version[0], &facts.Version[1]); err != nil {
		return Report{}, fmt.Errorf("%.40q is not a release of Slurm: write it as in 24.11", release)
	}
	return examine(facts, []check{{"plugin-build", checkPluginBuild, nil}}), nil
}

// BeforeRemoval checks that nothing needs this installation's files. It asks no daemon.
func BeforeRemoval(facts Facts) Report {
	return examine(facts, []check{{"slurm-files", checkUnnamed, nil}, {"running-jobs", checkNoJobs, nil}})
}

func checkUnnamed(f Facts) Finding {
	const cure = "Undo init's patch (patch -R) on every host, and restart slurmctld and the slurmds."
	if errors.Is(f.ConfErr, slurm.ErrNoConf) {
		return ok("this host has no slurm.conf")
	}
	if f.ConfErr != nil {
		return fail("%v", f.ConfErr).cure("Correct the file, or name the right one with --slurm-conf.")
	}
	for _, plugin := range f.Plugins() {
		if sameFile(plugin.Library, filepath.Join(f.Home, setup.PluginName)) {
			return fail("%s loads the plugin: without it, sbatch and srun would fail", plugin.Place()).cure(cure)
		}
	}
	for _, hook := range setup.Hooks {
		if sameFile(f.OwnScript(hook), filepath.Join(f.Home, hook.Name())) {
			return fail("Slurm's %s runs %s: without it, the node would drain", hook, hook.Name()).cure(cure)
		}
	}
	for _, match := range filterPath.FindAllStringSubmatch(setup.ReadCode(f.SubmitScript()), -1) {
		if f.Conf.Lists("JobSubmitPlugins", "lua") && sameFile(filepath.Dir(match[1]), f.Home) {
			return fail("%s loads the filter: without it, slurmctld would not start", f.SubmitScript()).cure(cure)
		}
	}
	return ok("Slurm's files name nothing in %s", f.Home)
}

// checkNoJobs looks for steps that still run, since a job whose epilog was lost leaves its folder behind.
func checkNoJobs(f Facts) Finding {
	var running []string
	for _, runDir := range (site.Settings{RunDir: f.RunDir}).RunDirs() {
		for _, id := range jobdir.List(runDir) {
			dir := string(jobdir.For(runDir, id))
			steps, err := os.ReadDir(filepath.Join(dir, "steps"))
			if errors.Is(err, os.ErrPermission) {
				return fail("%v", err).cure("Run this as root.")
			}
			if _, err := os.Stat(filepath.Join(dir, "grant")); err == nil && anyRuns(steps) {
				running = append(running, fmt.Sprint(id))
			}
		}
	}
	if len(running) > 0 {
		return fail("jobs that hold a share still run, and their new processes load the interposer: %.200s", strings.Join(running, ", ")).
			cure("Drain the node, and wait for them to end.")
	}
	return ok("no job on this host holds a share")
}

// anyRuns takes files that are named after processes.
func anyRuns(steps []os.DirEntry) bool {
	for _, step := range steps {
		if _, err := os.Stat(filepath.Join("/proc", step.Name())); err == nil {
			return true
		}
	}
	return false
}
