package doctor

import (
	"os"
	"path/filepath"
	"slices"
	"strings"

	"cotenant/agent/internal/policy"
)

// checkSizing finds what keeps one_gpu: auto and first_run from ever shrinking a job. None of it harms one.
func checkSizing(f Facts) Finding {
	fromHistory := slices.ContainsFunc(f.Config.Policies, func(p policy.Policy) bool { return p.OneGPU.Auto || p.FirstRun.IsShare() })
	switch {
	case f.ConfigErr != nil:
		return skip("needs the settings")
	case !fromHistory:
		return ok("no policy sizes jobs from their history")
	case f.ControllerErr != nil:
		return skip("needs slurmctld")
	}
	if f.Conf.IsController(f.Host) {
		if _, err := os.Stat(filepath.Join(f.Config.Pack.Dir, "version")); os.IsNotExist(err) {
			return fail("the co-scheduler has never run, so no job has a history").cure("systemctl enable --now cotenant-coschedule")
		}
		if _, err := os.Stat(filepath.Join(f.Config.Pack.Dir, "refused")); err == nil {
			return fail("no job is shrunk, since Slurm refuses to change one, and a share could not be made larger").
				cure("Let root and SlurmUser pass your slurm_job_modify.")
		}
	}
	switch {
	case slices.Contains([]string{"0", "no"}, strings.ToLower(f.Settings["JobRequeue"])):
		return warn("with JobRequeue=0, only jobs that say --requeue are shrunk").cure("Set JobRequeue=1, or tell your users.")
	case !strings.Contains(f.Settings["AccountingStorageType"], "slurmdbd"):
		return warn("with no slurmdbd, only runs on the co-scheduler's own host are learnt from").cure("Set up accounting, if you have other nodes.")
	}
	return ok("jobs can be learnt from, and started again")
}
