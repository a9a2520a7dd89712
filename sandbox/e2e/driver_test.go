package e2e

import (
	"path/filepath"
	"testing"
)

func TestAMIGJobMayAskAboutItsWholeGPU(t *testing.T) {
	for setting, answer := range map[string]string{"mig.deny_monitor=false": "Success", "mig.deny_monitor=true": "Insufficient Permissions"} {
		t.Run(setting, func(t *testing.T) {
			r := start(t, set("mode=mig", setting))
			r.needCgroups()
			source, err := filepath.Abs("testdata/parent.c")
			must(t, err)
			r.sh("cc -Wall -Wextra -Werror -o parent %s %s", source, r.machine().NVMLPath())
			r.want(r.as(alice).sh("srun --gres=shard:1 ./parent"), answer)
		})
	}
}

func TestTheWatchdogSeesIntoAPIDNamespace(t *testing.T) {
	r := start(t)
	r.needCgroups()
	job := r.submit("--gres=shard:1", "unshare --pid --fork env -u LD_PRELOAD gpuload alloc=70G idle=1h")
	r.want(r.finish(job, "FAILED"), "cotenant:", "killed")
}
