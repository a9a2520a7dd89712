package slurm

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"strings"
	"time"
)

// ErrNoAccounting marks a cluster that has no slurmdbd, and a host that has no sacct.
var ErrNoAccounting = errors.New("no accounting")

// The name and the comment stand inside the row, so that a line break in them cannot end it.
const sacctFields = "JobID,JobIDRaw,JobName,%s,Cluster,User,Account,Partition,QOS,State,Submit,Start,End,ElapsedRaw,NodeList,AllocTRES"

// SacctQuery selects records. An empty field selects all that the caller may see.
type SacctQuery struct {
	Jobs            []string
	Users, Accounts []string
	Nodes           []string
	Name            string // The caller must check it, since one that sacct would misread is not passed on.
	Since, Until    time.Time
	Window          time.Duration // the longest period to ask for at once; 0 for as long as slurmdbd allows
	Steps           bool          // Read steps too, as is done for named jobs.
}

func (q SacctQuery) arguments(commentField string) []string {
	const layout = "2006-01-02T15:04:05"
	fields := fmt.Sprintf(sacctFields, cmp.Or(commentField, "AdminComment"))
	if columnKey(cmp.Or(commentField, "AdminComment")) != "admincomment" {
		fields = strings.Replace(fields, ",Cluster,", ",AdminComment,Cluster,", 1)
	}
	args := []string{"--parsable2", "--duplicates", "--noconvert"}
	if len(q.Jobs) > 0 {
		args = append(args, "--jobs="+strings.Join(q.Jobs, ","))
	}
	if len(q.Jobs) > 0 || q.Steps {
		args = append(args, "--format="+fields+",TRESUsageInTot")
	} else { // steps would be most of slurmdbd's work
		args = append(args, "--allocations", "--format="+fields)
	}
	if len(q.Users) > 0 {
		args = append(args, "--user="+strings.Join(q.Users, ","))
	} else {
		args = append(args, "--allusers")
	}
	if len(q.Accounts) > 0 {
		args = append(args, "--accounts="+strings.Join(q.Accounts, ","))
	}
	if len(q.Nodes) > 0 {
		args = append(args, "--nodelist="+strings.Join(q.Nodes, ","))
	}
	if q.Name != "" && !strings.ContainsAny(q.Name, ",\"'\\\x00") {
		args = append(args, "--name="+q.Name)
	}
	if !q.Since.IsZero() {
		args = append(args, "--starttime="+q.Since.Local().Format(layout))
	} else if len(q.Jobs) == 0 {
		args = append(args, "--starttime=1971-01-01")
	}
	if !q.Until.IsZero() {
		args = append(args, "--endtime="+q.Until.Local().Format(layout))
	}
	return args
}

func (c Client) sacctOnce(ctx context.Context, query SacctQuery, dump Dump, visit func(Record) error) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	// No job's name can hold a delimiter that is chosen now.
	dump.delimiter = "\x1f" + rand.Text()[:8]
	cmd := c.command(ctx, "sacct", append(query.arguments(dump.CommentField), "--delimiter="+dump.delimiter)...)
	var stderr bytes.Buffer
	cmd.Stderr = &stderr
	stdout, err := cmd.StdoutPipe()
	if err != nil {
		return fmt.Errorf("sacct: %w", err)
	}
	if err := cmd.Start(); err != nil {
		return fmt.Errorf("%w: %w", ErrNoAccounting, err)
	}
	var visitErr error
	readErr := dump.Read(stdout, func(record Record) error {
		visitErr = visit(record)
		return visitErr
	})
	if visitErr != nil {
		cancel()
	}
	_, _ = io.Copy(io.Discard, stdout) // This lets sacct finish, and say what went wrong.
	err = cmd.Wait()
	complaint, _, _ := strings.Cut(strings.TrimSpace(stderr.String()), "\n")
	switch {
	case visitErr != nil:
		return visitErr
	case strings.Contains(stderr.String(), "accounting storage is disabled"):
		return fmt.Errorf("%w: this cluster has no slurmdbd", ErrNoAccounting)
	case isTooWide(errors.New(stderr.String())): // sacct may exit 0, and say this on any line
		return fmt.Errorf("sacct: %.300s", strings.TrimSpace(stderr.String()))
	case err != nil:
		return fmt.Errorf("%.300s (%w)", cmp.Or(complaint, "sacct"), err)
	case readErr != nil:
		return fmt.Errorf("sacct's output: %w", readErr)
	default:
		return nil
	}
}
