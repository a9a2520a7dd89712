package slurm

import (
	"context"
	"errors"
	"fmt"
	"os"
	"regexp"
	"strconv"
	"strings"
	"syscall"
	"time"
)

// remarkStart begins what we add to a job's comment, after any text of the user's.
const remarkStart = "[cotenant: "

// RestartGap must pass between a requeue and the job's next start. slurmd tells the new run's
// credential from the revoked one by whole seconds, and fails a job that comes back sooner.
const RestartGap = 2 * time.Second

// Requeue sends a batch job back to the queue, where Slurm keeps it for about two minutes unless
// it is given a start time. It leaves a job that has ended as it is, and calls that a success.
// force overrides --no-requeue, which is harmless only before the job's script has begun.
func (c Client) Requeue(ctx context.Context, job Job, force bool) error {
	if force && !job.Requeue {
		if err := c.Update(ctx, job.WholeID(), "Requeue=1"); err != nil {
			return err
		}
		defer func() { _ = c.Update(ctx, job.WholeID(), "Requeue=0") }()
	}
	_, err := c.run(ctx, "scontrol", "requeue", "Incomplete", job.WholeID())
	return err
}

// ExtendTime changes a running job's time limit by whole minutes. The components of a heterogeneous
// job wait for each other, so each gets the time.
func (c Client) ExtendTime(ctx context.Context, job Job, by time.Duration) error {
	extend := func(part Job) error {
		if part.Limit == 0 {
			return nil
		}
		return c.Update(ctx, part.DisplayID, fmt.Sprintf("TimeLimit=%.0f", max(part.Limit+by, time.Minute).Minutes()))
	}
	if !job.IsHeterogeneous() {
		return extend(job)
	}
	text, err := c.run(ctx, "squeue", "--noheader", "--all", "--jobs="+job.WholeID(), "--format=%i %l")
	for line := range strings.Lines(text) {
		if id, limit, ok := strings.Cut(strings.TrimSpace(line), " "); ok {
			part := Job{Limit: parseJobLimit(limit)}
			part.DisplayID = id
			err = errors.Join(err, extend(part))
		}
	}
	return err
}

// Update changes a job's fields, each given as Name=Value.
func (c Client) Update(ctx context.Context, displayID string, changes ...string) error {
	_, err := c.run(ctx, "scontrol", append([]string{"update", "JobId=" + displayID}, changes...)...)
	return err
}

// StartIn is the change that lets a pending job start after a delay.
func StartIn(delay time.Duration) string {
	return fmt.Sprintf("StartTime=now+%d", int(delay.Seconds()))
}

// Remark is the change that shows text in the job's comment, or that removes ours if text is empty.
func (j Job) Remark(text string) string {
	own, _, _ := strings.Cut(j.Comment, remarkStart)
	if text != "" {
		own = strings.TrimSpace(own) + " " + remarkStart + text + "]"
	}
	return "Comment=" + strings.TrimSpace(own)
}

// Remarks tells whether our text in the job's comment starts in this way.
func (j Job) Remarks(start string) bool { return strings.Contains(j.Comment, remarkStart+start) }

var growthMark = regexp.MustCompile(` ?\[cotenant-grow: restart (\d{1,2})[^]]*]`)

// Growths is how often --gpu-grow has restarted the job. Slurm's own count includes preemptions.
func (j Job) Growths() (growths int) {
	if match := growthMark.FindStringSubmatch(j.Comment); match != nil {
		growths, _ = strconv.Atoi(match[1])
	}
	return growths
}

// Grown is the change that counts one more growth in the job's comment.
func (j Job) Grown(count int) string {
	mark := fmt.Sprintf(" [cotenant-grow: restart %d, with %s]", j.Growths()+1, j.resized(count))
	own, _, _ := strings.Cut(growthMark.ReplaceAllString(j.Comment, ""), remarkStart)
	return "Comment=" + strings.TrimSpace(strings.TrimSpace(own)+mark)
}

// ShareType is the Type that the job's request names, if any.
func (j Job) ShareType() string {
	for _, parts := range j.requestParts() {
		if isShare(parts) {
			return shareType(parts)
		}
	}
	return ""
}

// resized is the job's GRES request with another count. The Type stays: Slurm 22.05 adds a second
// type to the first, and its slurmctld crashes if the request is emptied in between.
func (j Job) resized(count int) string {
	var entries []string
	for _, parts := range j.requestParts() {
		if isShare(parts) {
			parts = strings.Fields(fmt.Sprintln(parts[0], shareType(parts), count))
		}
		entries = append(entries, strings.Join(parts, ":"))
	}
	return strings.Join(entries, ",")
}

// requestParts splits "gres:shard:a:2" and "gres/shard:a=2" alike.
func (j Job) requestParts() [][]string {
	var all [][]string
	for _, entry := range splitOutside(j.Request, '(', ')') {
		entry = strings.TrimPrefix(strings.TrimPrefix(entry, "gres:"), "gres/")
		all = append(all, strings.Split(strings.ReplaceAll(entry, "=", ":"), ":"))
	}
	return all
}

func isShare(parts []string) bool { return parts[0] == "shard" || parts[0] == "mps" }

func shareType(parts []string) string {
	if len(parts) == 3 || len(parts) == 2 && strings.Trim(parts[1], "0123456789") != "" {
		return parts[1]
	}
	return ""
}

// MayResize asks whether the job's owner could submit it with another count.
func (c Client) MayResize(ctx context.Context, job Job, count int) error {
	if err := c.checkLimits(ctx, job, count); err != nil {
		return err
	}
	args := []string{"--test-only", "--wrap=true", "--output=/dev/null", "--partition=" + job.Partition,
		"--gres=" + job.resized(count), fmt.Sprint("--nodes=", max(len(job.Nodes), 1))}
	if !job.Deadline.IsZero() { // some sites refuse a job with no time limit
		args = append(args, fmt.Sprint("--time=", max(int(job.Deadline.Sub(job.Start).Minutes()), 1)))
	}
	if job.Account != "" {
		args = append(args, "--account="+job.Account)
	}
	if job.QOS != "" {
		args = append(args, "--qos="+job.QOS)
	}
	return c.runAsOwner(ctx, job, "sbatch", args...)
}

// MayChange asks whether the site's slurm_job_modify lets the job's owner change it, by a change that changes nothing.
func (c Client) MayChange(ctx context.Context, job Job) error {
	same := map[bool]string{false: "Requeue=0", true: "Requeue=1"}[job.Requeue]
	return c.runAsOwner(ctx, job, "scontrol", "update", "JobId="+job.DisplayID, same)
}

// Resized is the change that gives a pending job another count. Prefer Resize.
func (j Job) Resized(count int) string { return "Gres=" + j.resized(count) }

// Resize changes the count of a pending job. It acts as the job's owner, since Slurm exempts an
// admin's change from the job's limits.
func (c Client) Resize(ctx context.Context, job Job, count int) error {
	return c.runAsOwner(ctx, job, "scontrol", "update", "JobId="+job.DisplayID, job.Resized(count))
}

func (c Client) runAsOwner(ctx context.Context, job Job, name string, args ...string) error {
	ctx, cancel := context.WithTimeout(ctx, commandTimeout)
	defer cancel()
	cmd := c.command(ctx, name, args...)
	cmd.Dir = "/"
	if job.UID != os.Geteuid() {
		cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: uint32(job.UID), Gid: uint32(job.GID)}}
	}
	_, err := output(cmd)
	return err
}

// Entry is a job's place in the queue.
type Entry struct {
	State, Reason string
	Nodes         []string
}

// Queue describes those of the jobs that slurmctld still has in its queue.
func (c Client) Queue(ctx context.Context, ids []uint32) (map[uint32]Entry, error) {
	list := strings.Trim(strings.ReplaceAll(fmt.Sprint(ids), " ", ","), "[]")
	text, err := c.run(ctx, "squeue", "--noheader", "--all", "--jobs="+list, "--Format=JobID:|,State:|,NodeList:|,Reason:")
	if err != nil && !strings.Contains(err.Error(), "Invalid job id") {
		return nil, err
	}
	queue := map[uint32]Entry{}
	for line := range strings.Lines(text) {
		columns := strings.SplitN(strings.TrimSpace(line), "|", 4)
		if id, err := strconv.ParseUint(columns[0], 10, 32); err == nil && len(columns) == 4 {
			nodes, _ := ExpandHosts(columns[2])
			queue[uint32(id)] = Entry{State: columns[1], Nodes: nodes, Reason: columns[3]}
		}
	}
	return queue, nil
}
