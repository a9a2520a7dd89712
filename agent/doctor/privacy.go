package doctor

import (
	"cotenant/agent/config"
)

// checkPrivacy is about slurmdbd's transaction table, which keeps a copy of every change that sacctmgr
// makes, and which PrivateData does not cover.
func checkPrivacy(f Facts) Finding {
	switch {
	case !f.Conf.UsesSlurmdbd() || f.Config.Accounting.Delivery == config.DeliveryNone:
		return ok("no summaries go to slurmdbd")
	case f.Conf.Lists("PrivateData", "jobs") || f.AccountingHidesJobs:
		return warn("jobs are private here, but any user can read each job's summary with `sacctmgr list transactions`: "+
			"its id, node, times, share and use, though not its owner or name").
			cure("If that matters, set accounting.delivery: none in %s on the GPU nodes. Reports then work only there.", f.ConfigPath)
	default:
		return ok("summaries are as public as the jobs' records")
	}
}
