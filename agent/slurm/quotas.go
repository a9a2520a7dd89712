package slurm

import (
	"cmp"
	"context"
	"strconv"
	"strings"
)

// Scope says over which jobs a quota counts.
type Scope string

// The scopes.
const (
	PerJob     Scope = "job"
	PerNode    Scope = "node"
	PerUser    Scope = "user"
	PerAccount Scope = "account"
	PerGroup   Scope = "group" // all the jobs of its QOS or association
	AtLeast    Scope = "least" // of one job; the quota's Most is then the least that it must ask for
)

// These stand where a TRES is named.
const (
	Jobs      = "jobs"      // that run
	Submitted = "submitted" // jobs that run or wait
	Minutes   = "minutes"   // of a job's time limit
)

// Quota is one limit of a QOS or an association, with what running jobs use of it.
type Quota struct {
	QOS        string // empty for an association's
	Account    string // the association's
	Own        bool   // it is the user's own association, and not the account's
	Partition  string // of such an association, if it has one
	Scope      Scope
	TRES       string
	Most, Used int // memory is in MiB
}

var quotaScopes = map[string]Scope{
	"MaxTRESPJ": PerJob, "MaxTRESPN": PerNode, "MaxTRESPU": PerUser, "MaxTRESPA": PerAccount, "GrpTRES": PerGroup, "MinTRESPJ": AtLeast,
	"MaxJobs": PerUser, "MaxJobsPU": PerUser, "MaxJobsPA": PerAccount, "GrpJobs": PerGroup, "MaxWallPJ": PerJob,
	"MaxSubmitJobs": PerUser, "MaxSubmitJobsPU": PerUser, "MaxSubmitJobsPA": PerAccount, "GrpSubmitJobs": PerGroup,
}

// Membership is a user's place in an account.
type Membership struct {
	Account, DefaultQOS string
	IsDefault           bool
	QOS                 []string // all that its jobs may have
}

// Memberships lists a user's accounts.
func (c Client) Memberships(ctx context.Context, user string) (memberships []Membership, err error) {
	text, err := c.run(ctx, "sacctmgr", "--noheader", "--parsable2", "show", "user", "withassoc",
		"where", "names="+user, "format=DefaultAccount,Account,DefaultQOS,QOS")
	for line := range strings.Lines(text) {
		if cells := strings.Split(strings.TrimSpace(line), "|"); len(cells) == 4 {
			m := Membership{Account: cells[1], IsDefault: cells[0] == cells[1], DefaultQOS: cells[2], QOS: strings.Split(cells[3], ",")}
			if len(m.QOS) == 1 {
				m.DefaultQOS = cmp.Or(m.DefaultQOS, m.QOS[0])
			}
			m.DefaultQOS = cmp.Or(m.DefaultQOS, "normal")
			memberships = append(memberships, m)
		}
	}
	return memberships, err
}

// Quotas lists the limits that could hold back a user's job in an account: those of every QOS, of the
// account, and of the user in it. Limits of the account's parents are not among them.
func (c Client) Quotas(ctx context.Context, user, account string) ([]Quota, error) {
	text, err := c.run(ctx, "scontrol", "show", "assoc_mgr", "flags=qos,assoc", "accounts="+account)
	if err != nil {
		return nil, err
	}
	// slurmctld shows a limit for each user only beside the users who have had jobs.
	unused, err := c.run(ctx, "sacctmgr", "--noheader", "--parsable2", "show", "qos", "format=Name,MaxTRESPerUser,MaxTRESPerAccount")
	return append(parseQuotas(text, user, account), parseUnusedQuotas(unused)...), err
}

func parseQuotas(text, user, account string) (quotas []Quota) {
	var owner Quota
	applies, heading := false, ""
	uid := user // Slurm 22.05 lists a QOS's users by number alone. Their associations, which come first, have both.
	for line := range strings.Lines(text) {
		line = strings.TrimSpace(line)
		name, _, _ := strings.Cut(line, "(")
		switch {
		case strings.HasPrefix(line, "ClusterName="):
			f := wordsOf(line)
			member, number, _ := strings.Cut(f["UserName"], "(")
			if member == user {
				uid = strings.TrimSuffix(number, ")")
			}
			owner = Quota{Account: f["Account"], Own: member != "", Partition: f["Partition"]}
			applies, heading = owner.Account == account && (member == "" || member == user), ""
		case strings.HasPrefix(line, "QOS="):
			owner, applies, heading = Quota{QOS: strings.TrimPrefix(name, "QOS=")}, true, ""
		case line == "Account Limits" || line == "User Limits":
			heading = line
		case heading != "" && !strings.Contains(line, "="):
			applies = heading == "User Limits" && (name == user || name == uid) || heading == "Account Limits" && name == account
		case applies:
			for word := range strings.FieldsSeq(line) {
				key, list, _ := strings.Cut(word, "=")
				if owner.Scope = quotaScopes[key]; owner.Scope != "" {
					if strings.Contains(key, "Submit") {
						list = Submitted + "=" + list
					} else if key == "MaxWallPJ" {
						list = Minutes + "=" + list
					}
					quotas = append(quotas, owner.each(list)...)
				}
			}
		}
	}
	return quotas
}

func parseUnusedQuotas(text string) (quotas []Quota) {
	for line := range strings.Lines(text) {
		if cells := strings.Split(strings.TrimSpace(line), "|"); len(cells) == 3 {
			quotas = append(quotas, Quota{QOS: cells[0], Scope: PerUser}.each(cells[1])...)
			quotas = append(quotas, Quota{QOS: cells[0], Scope: PerAccount}.each(cells[2])...)
		}
	}
	return quotas
}

// each makes a quota like q for each limit in "cpu=N(4),gres/shard=8(6)", or for the count of jobs in "2(1)".
func (q Quota) each(list string) (quotas []Quota) {
	for entry := range strings.SplitSeq(list, ",") {
		name, value, named := strings.Cut(entry, "=")
		if !named {
			name, value = Jobs, entry
		}
		limit, used, _ := strings.Cut(strings.TrimSuffix(value, ")"), "(")
		unit := 1.0
		if name == "mem" {
			unit = 1 << 20
		}
		if most, err := parseScaled(limit, unit); err == nil {
			q.TRES, q.Most = name, int(most/unit)
			q.Used, _ = strconv.Atoi(used)
			quotas = append(quotas, q)
		}
	}
	return quotas
}
