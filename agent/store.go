package agent

import (
	"errors"
	"path/filepath"

	"github.com/sirupsen/logrus"

	"cotenant/agent/config"
	"cotenant/db"
)

// openStore does not let a bad database keep jobs from running. A damaged one mends itself, and one
// that cannot be used for another reason is left as it is. Jobs with no record are found by their grants.
func openStore(cfg config.Config, log logrus.FieldLogger) (*db.DB, error) {
	report := func(repair db.Repair) {
		log := log.WithError(repair.Damage)
		if repair.Err != nil {
			log.Errorf("the database is damaged, and cannot be mended yet: %v", repair.Err)
			return
		}
		log.Errorf("the database was damaged: %d runs were saved from it, and the old file is kept as %s", repair.Runs, repair.KeptAs)
	}
	store, err := db.OpenMending(filepath.Join(cfg.StateDir, "cotenant.db"), report)
	if err == nil {
		return store, nil
	}
	standby := filepath.Join(cfg.RunDir, "standby", "cotenant.db")
	log.WithError(err).Errorf("jobs are recorded in %s, which a reboot empties, until this is mended and cotenantd is restarted", standby)
	store, standbyErr := db.OpenMending(standby, report)
	if standbyErr != nil {
		return nil, errors.Join(err, standbyErr)
	}
	return store, nil
}
