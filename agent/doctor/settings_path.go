package doctor

import (
	"bytes"
	"os"
	"regexp"

	"cotenant/agent/config/site"
)

var namesSettings = regexp.MustCompile(`(?m)^\s*(SLURM_CONF|COTENANT_CONFIG)=`)

// checkSettingsPath finds a cotenant.yaml that the hooks and the plugin read and the agent does not.
// They get SLURM_CONF from slurmd, and so look beside slurm.conf first.
func checkSettingsPath(f Facts) Finding {
	beside := f.Conf.Beside("cotenant.yaml")
	theirs, err := os.ReadFile(beside)
	if err != nil || f.AgentSettings == "" {
		return ok("the agent and the hooks read the same settings")
	}
	if own, _ := site.ReadFile(f.AgentSettings); !bytes.Equal(own, theirs) {
		return fail("the hooks and the plugin read %s, but the agent reads %s, which differs", beside, f.AgentSettings).
			cure("Keep the settings in %s, and remove the other file or make it a link.", f.AgentSettings)
	}
	return ok("%s is the same as %s", beside, f.AgentSettings)
}

// agentSettings is the file that an agent reads which systemd started. It is empty on a host without the unit,
// or where the admin has given the unit an environment that may name another.
func agentSettings() string {
	if own, _ := os.ReadFile("/etc/default/cotenant"); namesSettings.Match(own) {
		return ""
	}
	for _, dir := range []string{"/etc/systemd/system", "/usr/lib/systemd/system", "/usr/local/lib/systemd/system"} {
		if _, err := os.Stat(dir + "/cotenantd.service"); err == nil && os.Getenv("COTENANT_SANDBOX") == "" {
			return site.DefaultPath
		}
	}
	return ""
}
