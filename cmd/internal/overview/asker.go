package overview

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"cotenant/agent/slurm"
)

// accountingTimeout keeps a slurmdbd that hangs from holding up answers that can do without it.
const accountingTimeout = 3 * time.Second

// ErrNoLimits marks an error after which an answer can still be given.
var ErrNoLimits = errors.New("the limits of your QOS and account may be left out")

// Asker is who would submit a job, and the limits that they have.
type Asker struct {
	User, Account, QOS string
	Quotas             []slurm.Quota

	options string // those that name its account and QOS, each with a space after it
}

// Identify fills in the asker's default account and QOS in one call, and refuses those that Slurm would refuse.
func (o *Overview) Identify(ctx context.Context, asker *Asker) error {
	if asker.Account != "" {
		asker.options = "--account=" + asker.Account + " "
	}
	if asker.QOS != "" {
		asker.options += "--qos=" + asker.QOS + " "
	}
	if !o.setting("AccountingStorageType", "slurmdbd") {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, accountingTimeout)
	defer cancel()
	memberships, err := slurm.Client{BinDir: o.Site.SlurmBinDir}.Memberships(ctx, asker.User)
	if err != nil {
		return fmt.Errorf("%w: %w", ErrNoLimits, err)
	}
	var accounts, allowed []string
	named := asker.Account
	for _, m := range memberships { // An account comes once for each partition in which the user has terms of their own.
		if accounts = append(accounts, m.Account); m.Account == named || named == "" && m.IsDefault {
			asker.Account, asker.QOS, allowed = m.Account, cmp.Or(asker.QOS, m.DefaultQOS), append(allowed, m.QOS...)
		}
	}
	list := func(names []string) string {
		return strings.Join(slices.Compact(slices.Sorted(slices.Values(names))), ", ")
	}
	switch {
	case len(accounts) == 0 && asker.User != "" && o.setting("AccountingStorageEnforce", "associations"):
		return fmt.Errorf("user %.40q is in no Slurm account, so Slurm refuses all their jobs: ask your admin for one", asker.User)
	case named != "" && len(accounts) > 0 && allowed == nil && o.setting("AccountingStorageEnforce", "associations"):
		return fmt.Errorf("you are not in account %.40q: choose from %s", named, list(accounts))
	case allowed != nil && !slices.Contains(allowed, asker.QOS) && o.setting("AccountingStorageEnforce", "qos"):
		return fmt.Errorf("you may not use QOS %.40q in account %s: choose from %s with -q", asker.QOS, asker.Account, list(allowed))
	default:
		return nil
	}
}

// ReadLimits fills in the asker's limits, in two calls.
func (o *Overview) ReadLimits(ctx context.Context, asker *Asker) (err error) {
	if asker.Account == "" || !o.setting("AccountingStorageEnforce", "limits") {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, accountingTimeout)
	defer cancel()
	if asker.Quotas, err = (slurm.Client{BinDir: o.Site.SlurmBinDir}).Quotas(ctx, asker.User, asker.Account); err != nil {
		return fmt.Errorf("%w: %w", ErrNoLimits, err)
	}
	return nil
}
