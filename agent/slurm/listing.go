package slurm

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"cotenant/agent/share"
)

// Listed is one row of squeue: a job, or all of an array's tasks that have not been split off.
type Listed struct {
	Queued
	User, Account, QOS, Cluster string
	Submit                      time.Time
	Limit                       time.Duration // 0 if it has none
	Required                    string        // its --nodelist
	Features, Reservation       string
	Dependency, Comment         string
	PlannedNodes                string // where backfill means to start it, at Start
}

var listedColumns = slices.Concat(queuedColumns,
	[]string{"UserName", "Account", "QOS", "Cluster", "SubmitTime", "TimeLimit", "Dependency", "SchedNodes", "Comment"})

// HoldsGPU tells whether the job has, or asks for, a GPU or a share.
func (l *Listed) HoldsGPU() bool { return l.Shards+l.MPS+l.GPUs > 0 }

// IsGuest tells whether the job asks for others' idle GPU time.
func (l *Listed) IsGuest() bool { return l.GuestMemory() > 0 }

// GuestMemory is its --gpu-guest, or 0.
func (l *Listed) GuestMemory() uint64 {
	if l.Marks.Options == nil || l.Marks.Options.Guest == "" {
		return 0
	}
	bytes, _ := share.ParseSize(l.Marks.Options.Guest) // The filter wrote it.
	return bytes
}

// Tasks is how many jobs the row stands for.
func (l *Listed) Tasks() int { return max(len(firstTasks(l.DisplayID, maxListItems)), 1) }

// Is tells whether the row is the job, or holds it among an array's pending tasks.
func (l *Listed) Is(ref JobRef) bool {
	if ref.Plain() {
		return l.JobID == ref.Number
	}
	return l.DisplayID == ref.Display ||
		strings.HasPrefix(l.DisplayID, fmt.Sprint(ref.Number, "_[")) && slices.Contains(firstTasks(l.DisplayID, maxListItems), ref.Display)
}

// OurRemark is what a node has written in the job's comment, if anything.
func (l *Listed) OurRemark() string {
	_, remark, _ := strings.Cut(l.Comment, remarkStart)
	return strings.TrimSuffix(remark, "]")
}

// List gives the waiting and running jobs that the caller may see, in one call. With ids it gives only those.
func (c Client) List(ctx context.Context, ids ...string) ([]Listed, error) {
	var args []string
	if len(ids) > 0 {
		args = []string{"--jobs=" + strings.Join(ids, ",")}
	}
	return c.list(ctx, args...)
}

// Find is List for one job, also once it has ended, for as long as slurmctld keeps it. Others of its array or its parts may come too.
func (c Client) Find(ctx context.Context, job JobRef) ([]Listed, error) {
	id := fmt.Sprint(job.Number)
	if IsExactJobID(job.Display) && strings.Contains(job.Display, "_") {
		id = job.Display
	}
	return c.list(ctx, "--states=all", "--jobs="+id)
}

// ExclusionOf gives a pending job's --exclude, which older releases of squeue do not show beside the other columns.
func (c Client) ExclusionOf(ctx context.Context, id uint32) (string, error) {
	text, err := c.run(ctx, "squeue", "--local", "--noheader", "--all", "--states=PENDING", fmt.Sprint("--jobs=", id), "--format=%A %x")
	for line := range strings.Lines(text) {
		if list, found := strings.CutPrefix(line, fmt.Sprint(id, " ")); found {
			return strings.TrimSpace(list), nil
		}
	}
	if isNoJob(err) {
		return "", nil
	}
	return "", err
}

func (c Client) list(ctx context.Context, args ...string) ([]Listed, error) {
	var jobs []Listed
	err := c.eachRow(ctx, listedColumns, args, func(row fields) error {
		queued, err := row.queued()
		job := Listed{
			Queued: queued, User: row["UserName"], Account: row["Account"], QOS: row["QOS"], Cluster: row["Cluster"],
			Submit: row.time("SubmitTime"), Limit: parseLimit(row["TimeLimit"]),
			Required: row["ReqNodes"], Features: row["Feature"], Reservation: row["Reservation"],
			Dependency: row["Dependency"], Comment: row["Comment"], PlannedNodes: row["SchedNodes"],
		}
		if !job.HoldsGPU() { // It asked with --gpus-per-task, say.
			held, _ := ParseTRES(row["tres-alloc"])
			job.GPUs = (held.GPUs + job.NodeCount - 1) / max(job.NodeCount, 1)
		}
		if len(jobs) == cap(jobs) { // Rows are large, and append would copy them far more often.
			jobs = slices.Grow(jobs, len(jobs))
		}
		jobs = append(jobs, job)
		return err
	})
	return jobs, err
}

// eachRow runs squeue. The row that visit gets is used again for the next.
func (c Client) eachRow(ctx context.Context, columns, args []string, visit func(fields) error) error {
	// No user's text can hold a delimiter that is chosen now. A digit first would be read as a width.
	delimiter := "~" + rand.Text()[:12]
	format := "--Format=" + strings.Join(columns, ":"+delimiter+",") + ":" + delimiter
	ctx, cancel := context.WithTimeout(ctx, commandTimeout)
	defer cancel()
	var stderr bytes.Buffer
	rows := &rowReader{delimiter: delimiter, columns: columns, visit: visit}
	cmd := c.command(ctx, "squeue", append(args, "--local", "--noheader", "--all", format)...)
	cmd.Stdout, cmd.Stderr = rows, &stderr
	if err := cmd.Run(); err != nil && rows.err == nil {
		if err = failure(cmd, err, stderr.String(), string(rows.rest)); isNoJob(err) {
			return nil
		}
		return err
	}
	if rows.err != nil {
		return rows.err
	}
	return splitRows(string(rows.rest), delimiter, columns, visit)
}

// rowReader visits rows while squeue still prints, since a long queue comes to tens of megabytes.
type rowReader struct {
	delimiter string
	columns   []string
	visit     func(fields) error

	rest []byte // what has come since the last whole row
	err  error
}

func (r *rowReader) Write(more []byte) (int, error) {
	r.rest = append(r.rest, more...)
	delimiter, end := []byte(r.delimiter), len(r.rest)
	count := bytes.Count(r.rest, delimiter)
	if count < len(r.columns) {
		return len(more), nil
	}
	for range count%len(r.columns) + 1 {
		end = bytes.LastIndex(r.rest[:end], delimiter)
	}
	end += len(delimiter)
	r.err = splitRows(string(r.rest[:end]), r.delimiter, r.columns, r.visit)
	r.rest = append(r.rest[:0], r.rest[end:]...)
	return len(more), r.err
}

func splitRows(text, delimiter string, columns []string, visit func(fields) error) error {
	row := make(fields, len(columns))
	for strings.TrimLeft(text, " \r\n") != "" {
		for _, column := range columns {
			value, rest, found := strings.Cut(text, delimiter)
			if !found {
				return fmt.Errorf("squeue: its output is not rows of %d columns: %.100q", len(columns), text)
			}
			if column != "Name" && (value == "(null)" || value == "N/A") {
				value = ""
			}
			row[column], text = value, rest
		}
		if err := visit(row); err != nil {
			return err
		}
	}
	return nil
}

// EditAdminComment changes that field of a job that is still in this run, with one call to read and one to write.
// It reads through squeue, since in scontrol's output a user's own text can pose as the field.
func (c Client) EditAdminComment(ctx context.Context, job share.Job, edit func(string) string) error {
	if !IsExactJobID(job.DisplayID) {
		return errors.New("the job has no id that names it alone")
	}
	var old *string
	columns := []string{"JobID", "State", "RestartCnt", "admin_comment"}
	err := c.eachRow(ctx, columns, []string{fmt.Sprint("--jobs=", job.JobID)}, func(row fields) error {
		if strings.TrimSpace(row["JobID"]) == fmt.Sprint(job.JobID) && row["State"] != "PENDING" && row.number("RestartCnt") == job.Restart {
			old = new(row["admin_comment"])
		}
		return nil
	})
	if err != nil || old == nil {
		return err
	}
	if text := edit(*old); text != *old {
		err = c.Update(ctx, job.DisplayID, "AdminComment="+text)
	}
	if err != nil && strings.Contains(err.Error(), "already finished") {
		return nil
	}
	return err
}
