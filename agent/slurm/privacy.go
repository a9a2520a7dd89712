package slurm

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
)

// Privacy is what slurm.conf says about who sees whose jobs.
type Privacy struct {
	PrivateJobs bool
	Accounting  bool // there is a slurmdbd, which has a PrivateData of its own
	SlurmUID    int
}

// Privacy asks slurmctld.
func (c Client) Privacy(ctx context.Context) (Privacy, error) {
	text, err := c.run(ctx, "scontrol", "show", "config")
	if err != nil {
		return Privacy{}, err
	}
	return parsePrivacy(text)
}

func parsePrivacy(config string) (Privacy, error) {
	private, err := hidesJobs(config)
	if err != nil {
		return Privacy{}, err
	}
	_, slurmUID, _ := strings.Cut(firstSetting(config, "SlurmUser"), "(") // slurm(64030)
	uid, err := strconv.Atoi(strings.TrimSuffix(slurmUID, ")"))
	if err != nil {
		return Privacy{}, fmt.Errorf("read SlurmUser from Slurm's configuration: %w", err)
	}
	accounting := strings.Contains(firstSetting(config, "AccountingStorageType"), "slurmdbd")
	return Privacy{PrivateJobs: private, Accounting: accounting, SlurmUID: uid}, nil
}

// AccountingHidesJobs tells whether slurmdbd.conf's PrivateData hides other users' records.
func (c Client) AccountingHidesJobs(ctx context.Context) (bool, error) {
	// From 26.05, sacctmgr shows slurm.conf's value as slurmdbd's, so the worst is assumed.
	if version, err := c.Version(ctx); err != nil || !version.Before(Version{26, 5}) {
		return true, err
	}
	text, err := c.run(ctx, "sacctmgr", "show", "configuration")
	if err != nil {
		return false, err
	}
	_, own, _ := strings.Cut(text, "SlurmDBD configuration") // slurm.conf's settings come first
	return hidesJobs(own)
}

func hidesJobs(config string) (bool, error) {
	value := firstSetting(config, "PrivateData")
	if value == "" {
		return false, errors.New("no PrivateData in the configuration that Slurm printed")
	}
	return slices.Contains(strings.Split(value, ","), "jobs"), nil
}

func firstSetting(config, name string) string {
	for line := range strings.Lines(config) {
		if key, value, _ := strings.Cut(line, "="); strings.TrimSpace(key) == name {
			return strings.TrimSpace(value)
		}
	}
	return ""
}

// Rights are what lets a user see others' jobs in spite of PrivateData.
type Rights struct {
	Operator    bool // true for an administrator too
	Coordinates []string
}

// Rights asks slurmdbd about one user.
func (c Client) Rights(ctx context.Context, user string) (Rights, error) {
	text, err := c.run(ctx, "sacctmgr", "--noheader", "--parsable2", "show", "user", "withcoord",
		"where", "names="+user, "format=User,AdminLevel,Coordinators")
	if err != nil {
		return Rights{}, err
	}
	return parseRights(text, user), nil
}

func parseRights(text, user string) Rights {
	for line := range strings.Lines(text) {
		if cells := strings.Split(strings.TrimSpace(line), "|"); len(cells) == 3 && cells[0] == user {
			return Rights{
				Operator:    cells[1] == "Operator" || cells[1] == "Administrator",
				Coordinates: strings.FieldsFunc(cells[2], func(r rune) bool { return r == ',' }),
			}
		}
	}
	return Rights{}
}
