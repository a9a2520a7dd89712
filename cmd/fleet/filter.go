package fleet

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"cotenant/agent/share"
	"cotenant/agent/slurm"
)

// maxIDs keeps a query within what the agent and a command line accept.
const maxIDs = 2000

// Filter selects jobs. An empty field selects all; a list selects any of its items.
type Filter struct {
	IDs                         []ID
	Users, Accounts, Partitions []string
	Since, Until                time.Time
	// Detail asks for timelines and notes, and prefers an agent's record to the summary in sacct.
	Detail bool
}

// ID selects one job, or with All every task of an array or part of a heterogeneous job.
type ID struct {
	slurm.JobRef
	All bool
}

var (
	idListItem = regexp.MustCompile(`(?:[^,\s\[]|\[[^\]]*\]?)+`)
	outputFile = regexp.MustCompile(`^(?:.*/)?slurm-([\d_]+)\.out$`)
	relative   = regexp.MustCompile(`^now(?:-(\d{1,9})([a-z]*))?$`)
)

// ParseIDs reads a list of 41, 41_3, 41+1, 41_[1-3], 41_* and slurm-41.out. A step stands for its job.
func ParseIDs(list string) ([]ID, error) {
	var ids []ID
	for _, item := range idListItem.FindAllString(outputFile.ReplaceAllString(list, "$1"), -1) {
		parent, all := strings.CutSuffix(strings.Replace(item, "+*", "_*", 1), "_*")
		names, err := slurm.ExpandHosts(parent)
		if err != nil || len(ids)+len(names) > maxIDs {
			return nil, fmt.Errorf("%.40q is not a list of at most %d job ids: write 41_* for a whole array", item, maxIDs)
		}
		for _, name := range names {
			ref, err := slurm.ParseJobRef(name)
			if err != nil {
				return nil, err
			}
			ids = append(ids, ID{JobRef: ref, All: all})
		}
	}
	if len(ids) == 0 {
		return nil, errors.New("no job id was given: write one as in 41, 41_3 or 41+1")
	}
	return ids, nil
}

// ParseMoment reads the times that sacct's -S and -E take, apart from those that start with the month.
func ParseMoment(text string, now time.Time) (time.Time, error) {
	word := strings.ToLower(strings.TrimSpace(text))
	midnight := time.Date(now.Year(), now.Month(), now.Day(), 0, 0, 0, 0, time.Local)
	if days, found := map[string]int{"yesterday": -1, "today": 0, "midnight": 0, "tomorrow": 1}[word]; found {
		return midnight.AddDate(0, 0, days), nil
	}
	if match := relative.FindStringSubmatch(word); match != nil {
		count, _ := strconv.ParseInt(match[1], 10, 64)
		for i, unit := range []string{"seconds", "minutes", "hours", "days", "weeks"} {
			if strings.HasPrefix(unit, match[2]) {
				return time.Unix(max(now.Unix()-count*[]int64{1, 60, 3600, 86400, 7 * 86400}[i], 86400), 0), nil
			}
		}
	}
	for _, candidate := range []string{strings.TrimSpace(text), midnight.Format("2006-01-02T") + word} {
		if moment, err := slurm.ParseTime(candidate); err == nil && !moment.IsZero() {
			return moment, nil
		}
	}
	return time.Time{}, fmt.Errorf("%.40q is not a time: write it as in 2025-09-12, 2025-09-12T14:00, 14:00, today or now-7days", text)
}

func (id ID) matches(job Job) bool {
	if id.All || id.Plain() && job.JobID == nil { // a dump without raw ids knows a task only by its array
		ref, _ := slurm.ParseJobRef(job.DisplayID)
		return ref.Number == id.Number
	}
	if id.Plain() {
		return *job.JobID == id.Number
	}
	return job.DisplayID == id.Display
}

func (f Filter) matches(job Job) bool {
	among := func(names []string, name Text) bool {
		return len(names) == 0 || slices.ContainsFunc(names, func(wanted string) bool { return strings.EqualFold(wanted, string(name)) })
	}
	end := job.End
	if end == nil && job.Start != nil && job.Elapsed != nil && job.State != Running && job.State != "SUSPENDED" { // a dump without End
		end = new(job.Start.Add(time.Duration(*job.Elapsed * float64(time.Second))))
	}
	return among(f.Users, job.User) && among(f.Accounts, job.Account) && among(f.Partitions, job.Partition) &&
		(len(f.IDs) == 0 || slices.ContainsFunc(f.IDs, func(id ID) bool { return id.matches(job) })) &&
		(f.Since.IsZero() || end == nil || !end.Before(f.Since)) &&
		(f.Until.IsZero() || job.Start == nil || job.Start.Before(f.Until))
}

func (f Filter) agentQuery() share.Query {
	query := share.Query{Users: f.Users, Accounts: f.Accounts, Since: f.Since, Until: f.Until, Brief: !f.Detail, Packed: true}
	for _, id := range f.IDs {
		if id.Plain() {
			query.JobIDs = append(query.JobIDs, id.Number)
		} else {
			query.DisplayIDs = append(query.DisplayIDs, id.Display)
		}
		if id.All {
			query.ParentIDs = append(query.ParentIDs, id.Number)
		}
	}
	return query
}

func (f Filter) sacctQuery() slurm.SacctQuery {
	query := slurm.SacctQuery{Users: f.Users, Accounts: f.Accounts, Since: f.Since, Until: f.Until}
	for _, id := range f.IDs {
		query.Jobs = append(query.Jobs, id.Display)
	}
	return query
}
