package history

import (
	"context"
	"errors"
	"os"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/sirupsen/logrus/hooks/test"

	"cotenant/agent/api"
	"cotenant/agent/slurm"
	"cotenant/db"
)

type site struct {
	rules                   slurm.Privacy
	recordsPrivate          bool
	rights                  slurm.Rights
	controllerErr, dbdError error
	calls                   atomic.Int32
}

func (s *site) Privacy(context.Context) (slurm.Privacy, error) {
	s.calls.Add(1)
	return s.rules, s.controllerErr
}
func (s *site) AccountingHidesJobs(context.Context) (bool, error) {
	return s.recordsPrivate, s.dbdError
}
func (s *site) Rights(context.Context, string) (slurm.Rights, error) {
	return s.rights, s.dbdError
}

func TestVisibility(t *testing.T) {
	caller, down := api.Caller{UID: os.Getuid()}, errors.New("down")
	all, own := db.Visibility{All: true}, db.Visibility{UID: caller.UID}
	operator, coordinator := db.Visibility{All: true, UID: caller.UID}, db.Visibility{UID: caller.UID, Accounts: []string{"bio"}}
	public := slurm.Privacy{Accounting: true, SlurmUID: -1}
	private := slurm.Privacy{Accounting: true, SlurmUID: -1, PrivateJobs: true}
	for name, c := range map[string]struct {
		site            *site
		running, stored db.Visibility
	}{
		"public":                 {&site{rules: public}, all, all},
		"public, no slurmdbd":    {&site{rules: slurm.Privacy{SlurmUID: -1}, dbdError: down}, all, all},
		"private":                {&site{rules: private}, own, own},
		"private in slurmdbd":    {&site{rules: public, recordsPrivate: true}, all, own},
		"slurmctld down":         {&site{rules: public, controllerErr: down}, own, own},
		"slurmdbd down":          {&site{rules: public, dbdError: down}, all, own},
		"operator":               {&site{rules: private, rights: slurm.Rights{Operator: true}}, operator, operator},
		"operator, not verified": {&site{rules: private, rights: slurm.Rights{Operator: true}, dbdError: down}, own, own},
		"coordinator":            {&site{rules: private, rights: slurm.Rights{Coordinates: []string{"bio"}}}, coordinator, coordinator},
		"SlurmUser":              {&site{rules: slurm.Privacy{PrivateJobs: true, SlurmUID: caller.UID}}, all, all},
	} {
		log, _ := test.NewNullLogger()
		p := newPrivacy(c.site, log)
		got := []db.Visibility{p.visibility(t.Context(), caller, runningJobs), p.visibility(t.Context(), caller, storedJobs)}
		if diff := cmp.Diff([]db.Visibility{c.running, c.stored}, got); diff != "" {
			t.Errorf("%s: %s", name, diff)
		}
	}
}

func TestSlurmIsAskedOnceAMinute(t *testing.T) {
	slurmSite := &site{rules: slurm.Privacy{SlurmUID: -1}}
	log, _ := test.NewNullLogger()
	p, now := newPrivacy(slurmSite, log), time.Now()
	p.now = func() time.Time { return now }
	var callers sync.WaitGroup
	for uid := range 20 {
		callers.Go(func() { p.visibility(t.Context(), api.Caller{UID: uid}, runningJobs) })
	}
	callers.Wait()
	if calls := slurmSite.calls.Load(); calls != 1 {
		t.Errorf("%d calls to Slurm", calls)
	}

	slurmSite.rules.PrivateJobs, now = true, now.Add(answerLife+time.Second)
	if p.visibility(t.Context(), api.Caller{UID: 1}, runningJobs).All {
		t.Error("the change to PrivateData was not noticed")
	}
}
