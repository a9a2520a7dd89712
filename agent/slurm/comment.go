package slurm

import (
	"cmp"
	"context"
	"crypto/rand"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"
)

var exactJobID = regexp.MustCompile(`^\d{1,10}([_+]\d{1,10})?$`)

// IsExactJobID tells whether a display id has a form that names one job: 41, 41_3 or 41+1.
func IsExactJobID(displayID string) bool { return exactJobID.MatchString(displayID) }

// CommentField is one comment field of one cluster's jobs.
type CommentField struct {
	Cluster string // empty for the local one
	Name    string // AdminComment, SystemComment or Comment
}

// CommentRecord is one of slurmdbd's records of a job. Requeueing or resizing a job starts a new one.
type CommentRecord struct {
	JobID     uint32
	DisplayID string
	UID       int
	Submit    time.Time
	End       time.Time // zero until slurmdbd has heard of the end
	State     string
	Comment   string
}

// Comments returns every record of the jobs with these display ids, oldest first, in one call to sacct.
func (c Client) Comments(ctx context.Context, field CommentField, displayIDs []string) ([]CommentRecord, error) {
	// A comment may hold any text, newlines too, but not a delimiter that nobody can guess.
	delimiter := rand.Text()
	args := []string{
		"--allocations", "--duplicates", "--allusers", "--noheader", "--parsable", "--delimiter=" + delimiter,
		"--format=JobIDRaw,JobID,UID,Submit,End,State," + field.Name, "--jobs=" + strings.Join(displayIDs, ","),
		"--endtime=now+1days", // Without this, a slow clock here hides the newest record.
	}
	if field.Cluster != "" {
		args = append(args, "--clusters="+field.Cluster)
	}
	text, err := c.run(ctx, "sacct", args...)
	if err != nil && strings.Contains(err.Error(), "accounting storage is disabled") {
		return nil, ErrNoAccounting
	}
	if err != nil {
		return nil, err
	}
	return parseComments(text, delimiter)
}

func parseComments(text, delimiter string) ([]CommentRecord, error) {
	const columns = 7
	cells := strings.Split(text, delimiter)
	if len(cells)%columns != 1 || strings.TrimSpace(cells[len(cells)-1]) != "" {
		return nil, fmt.Errorf("sacct: its output is not rows of %d columns: %.100q", columns, text)
	}
	var records []CommentRecord
	for row := range slices.Chunk(cells[:len(cells)-1], columns) {
		jobID, jobErr := strconv.ParseUint(strings.TrimSpace(row[0]), 10, 32)
		uid, uidErr := strconv.Atoi(row[2])
		submit, submitErr := strconv.ParseInt(row[3], 10, 64)
		if err := cmp.Or(jobErr, uidErr, submitErr); err != nil {
			return nil, fmt.Errorf("sacct: cannot read the record of job %.40q: %w", row[1], err)
		}
		record := CommentRecord{
			JobID: uint32(jobID), DisplayID: row[1], UID: uid, Submit: time.Unix(submit, 0), State: row[5], Comment: row[6],
		}
		if end, err := strconv.ParseInt(row[4], 10, 64); err == nil && end > 0 { // else "Unknown" or "None"
			record.End = time.Unix(end, 0)
		}
		records = append(records, record)
	}
	slices.SortStableFunc(records, func(a, b CommentRecord) int { return a.Submit.Compare(b.Submit) })
	return records, nil
}

// SurvivesSacctmgr tells whether SetComment would store text as it is. sacctmgr turns quotes into
// backticks and, on 22.05, lowers the case; slurmdbd hands backslashes to SQL unescaped.
func SurvivesSacctmgr(text string) bool {
	return !strings.ContainsFunc(text, func(r rune) bool {
		return r < ' ' || r > '~' || 'A' <= r && r <= 'Z' || r == '"' || r == '\'' || r == '\\'
	})
}

// SetComment replaces the comment of a job's newest record, and of its RESIZING ones: sacctmgr can
// reach no others. It takes a display id, since a raw id that is also an array's names every task.
func (c Client) SetComment(ctx context.Context, field CommentField, displayID, text string) error {
	if !IsExactJobID(displayID) {
		return fmt.Errorf("%.40q does not name exactly one job", displayID)
	}
	if !SurvivesSacctmgr(text) {
		return fmt.Errorf("sacctmgr would alter the %s of job %s", field.Name, displayID)
	}
	args := []string{"--immediate", "modify", "job", "where", "jobid=" + displayID}
	if field.Cluster != "" {
		args = append(args, "cluster="+field.Cluster)
	}
	_, err := c.run(ctx, "sacctmgr", append(args, "set", field.Name+"="+text)...)
	return err
}
