package fleet

import (
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"time"

	"cotenant/agent/slurm"
)

// maxIDs keeps a query within what the agent and a command line accept.
const maxIDs = 2000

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
