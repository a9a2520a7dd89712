package slurm

import (
	"fmt"
	"strconv"
	"strings"
	"time"
)

// JobRef is a job id as people and sacct write it: 41, 41_3, 41+1, 41_[4-9] or 41.batch.
type JobRef struct {
	Number  uint32 // before any _ or +
	Display string // without the step
	Step    string
	part    bool
}

// Plain tells whether the id is a bare number, which is a raw id.
func (r JobRef) Plain() bool { return !r.part }

// ParseJobRef reads a job id.
func ParseJobRef(text string) (JobRef, error) {
	display, step, _ := strings.Cut(text, ".")
	digits, part := display, "0"
	at := max(strings.IndexByte(display, '_'), strings.IndexByte(display, '+'))
	if at >= 0 {
		digits, part = display[:at], display[at+1:]
	}
	number, err := strconv.ParseUint(digits, 10, 32)
	if _, partErr := strconv.ParseUint(part, 10, 32); err != nil || number == 0 || partErr != nil && !strings.HasPrefix(part, "[") {
		return JobRef{}, fmt.Errorf("%.40q is not a job id: write it as in 41, 41_3 or 41+1", text)
	}
	return JobRef{Number: uint32(number), Display: strings.TrimLeft(display, "0"), Step: step, part: at >= 0}, nil
}

// blanks are the words with which sacct and spreadsheets say that there is no value.
var blanks = []string{"", "unknown", "none", "none assigned", "invalid", "unlimited", "partition_limit", "n/a", "#n/a", "na", "nan", "null", "(null)", "-"}

func isBlank(text string) bool {
	for _, blank := range blanks {
		if len(text) == len(blank) && strings.EqualFold(text, blank) {
			return true
		}
	}
	return false
}

// 01/02/2024 is not among them, since it could be in either month.
var timeLayouts = []string{
	"2006-01-02T15:04:05", "2006-01-02 15:04:05", time.RFC3339, "2006-01-02T15:04:05Z0700", "2006-01-02 15:04:05Z07:00",
	"2006-01-02 15:04:05 Z0700", "2006-01-02T15:04", "2006-01-02 15:04", "2006-01-02", "2006/01/02 15:04:05", "2006/01/02 15:04",
	"2.1.2006 15:04:05", "2.1.2006 15:04", "2 Jan 2006 15:04:05", "2-Jan-2006 15:04:05", "Jan 2, 2006 15:04:05", time.ANSIC,
}

// ParseTime reads a time as sacct prints it, or in seconds since 1970. One without a zone is local.
// Unknown and None give the zero time.
func ParseTime(text string) (time.Time, error) {
	if isBlank(text) || text == "0" {
		return time.Time{}, nil
	}
	if len(text) == 9 || len(text) == 10 {
		if seconds, err := strconv.ParseUint(text, 10, 32); err == nil {
			return time.Unix(int64(seconds), 0), nil
		}
	}
	for _, layout := range timeLayouts {
		if moment, err := time.ParseInLocation(layout, text, time.Local); err == nil && moment.Year() >= 1970 && moment.Year() < 2200 {
			return moment, nil
		}
	}
	return time.Time{}, fmt.Errorf("%.40q is not a time: write the year first, as in 2025-09-12T14:06:12", text)
}

// parseElapsed reads [DAYS-][HH:]MM:SS[.mmm], or bare seconds.
func parseElapsed(text string) (float64, error) {
	const maxSeconds = 100 * 365 * 86400
	days, clock, hasDays := strings.Cut(text, "-")
	if !hasDays {
		days, clock = "0", text
	}
	whole, err := strconv.ParseUint(days, 10, 16)
	colons := strings.Count(clock, ":")
	valid := err == nil && colons <= 2 && (!hasDays || colons == 2)
	var seconds float64
	for part := range strings.SplitSeq(clock, ":") {
		value, err := parseDecimal(part)
		valid = valid && err == nil && value >= 0
		seconds = seconds*60 + value
	}
	seconds += float64(whole) * 86400
	if !valid || seconds > maxSeconds {
		return 0, fmt.Errorf("%.40q is not a length of time such as 1-02:30:00", text)
	}
	return seconds, nil
}

// parseState drops the canceller from "CANCELLED by 1001".
func parseState(text string) (string, error) {
	state, _, _ := strings.Cut(strings.ToUpper(text), " BY ")
	if strings.ContainsFunc(state, func(r rune) bool { return (r < 'A' || r > 'Z') && r != '_' && r != '+' && r != ' ' }) {
		return "", fmt.Errorf("%.40q is not a job state", text)
	}
	return strings.TrimRight(state, "+"), nil
}

// parseNodeList checks only the form, since a list can stand for thousands of names.
func parseNodeList(text string) (string, error) {
	if strings.Contains(text, "=") || strings.Count(text, "[") != strings.Count(text, "]") {
		return "", fmt.Errorf("%.40q is not a list of nodes", text)
	}
	return text, nil
}
