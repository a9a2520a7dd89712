package slurm

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"cotenant/agent/share"
)

// Job is what slurmctld says of a job, as it concerns one node.
type Job struct {
	share.Job
	State    string
	Deadline time.Time // when its time limit ends; zero if it has none

	CPUs      []int // allocated here, in Slurm's own numbering
	AskedCPUs int   // the most that its request can need here
	GPUs      []Holding
	// GuestSlots may also be real network cards: only a node's Devices tell.
	GuestSlots []GuestSlot `json:",omitzero"`

	// AsksForNoGPU is true of a job that has its GPUs only because it takes whole nodes.
	AsksForNoGPU bool `json:",omitzero"`

	Requeue  bool   // it allows itself to be requeued
	Request  string // TresPerNode
	Excluded string // ExcNodeList
	Required string // ReqNodeList
	Comment  string
	Marks    Marks

	AdminComment string `json:"-"`

	Priority int           `json:",omitzero"` // 0 while it is held
	Nice     int           `json:",omitzero"`
	Limit    time.Duration `json:",omitzero"` // 0 if it has none
	Resumed  time.Time     `json:",omitzero"` // when it was last suspended or resumed
	Eligible time.Time     `json:",omitzero"` // the earliest that it may start
	Accrued  time.Time     `json:",omitzero"` // since when its age counts

	Components int `json:",omitzero"` // of a heterogeneous job; only the first of them counts the others

	// These say where else it could run.
	FinishBy    time.Time `json:",omitzero"` // its --deadline
	Features    string    `json:",omitzero"`
	Reservation string    `json:",omitzero"`
	MemoryMiB   int       `json:",omitzero"` // allocated here
}

// HoldsNodes tells whether the job has its allocation, and is not giving it back.
func (j Job) HoldsNodes() bool {
	return slices.Contains([]string{"RUNNING", "CONFIGURING", "SUSPENDED", "STOPPED", "SIGNALING", "RESIZING"}, j.State)
}

// IsHeterogeneous tells whether the job is a component of a heterogeneous job.
func (j Job) IsHeterogeneous() bool { return strings.Contains(j.DisplayID, "+") }

// WholeID names the job with all its components, and without the other tasks of its array.
func (j Job) WholeID() string {
	id, _, _ := strings.Cut(j.DisplayID, "+")
	return id
}

// Holding is what a job was given of one GPU.
type Holding struct {
	GRES  string // "gpu", "shard" or "mps"
	Index int    // position in the node's GRES list: neither NVML's index nor the device's number
	Count int
}

// HoldsShare tells whether the job has a part of a GPU here.
func (j Job) HoldsShare() bool {
	return slices.ContainsFunc(j.GPUs, func(h Holding) bool { return h.GRES != "gpu" })
}

// ErrNoJob means that slurmctld answered, and does not know the job.
var ErrNoJob = errors.New("no such job")

var (
	headerLine = regexp.MustCompile(`(?m)^JobId=(\d+) (?:ArrayJobId=(\d+) ArrayTaskId=(\S+) (?:ArrayTaskThrottle=\d+ )?|HetJobId=(\d+) HetJobOffset=(\d+) )?JobName=`)
	detailLine = regexp.MustCompile(`(?m)^ +Nodes=(\S+) CPU_IDs=(\S+) Mem=(\d+) GRES=(\S*)`)
	ownerLine  = regexp.MustCompile(`\n   UserId=(.*?)\((\d+)\) GroupId=.*?\((\d+)\)`)
)

// Job asks slurmctld about one job: one call, or two for the task that carries its array's id.
func (c Client) Job(ctx context.Context, id uint32, node string) (Job, error) {
	text, err := c.showJob(ctx, fmt.Sprint(id))
	if err != nil {
		return Job{}, err
	}
	// The id of an array or heterogeneous job shows all its parts, and a job's name can imitate the
	// start of another part. Only the answer to a question about one part can be trusted.
	headers := headerLine.FindAllStringSubmatch(text, -1)
	if len(headers) > 1 {
		own := slices.IndexFunc(headers, func(header []string) bool { return header[1] == fmt.Sprint(id) })
		if text, err = c.showJob(ctx, displayID(headers[max(own, 0)])); err != nil {
			return Job{}, err
		}
	}
	job, err := parseJob(text, node)
	if err == nil && job.JobID != id {
		err = fmt.Errorf("scontrol showed job %d instead", job.JobID)
	}
	if err != nil {
		return Job{}, fmt.Errorf("read job %d: %w", id, err)
	}
	if job.IsHeterogeneous() {
		job.Components = len(headers)
	}
	return job, nil
}

func (c Client) showJob(ctx context.Context, id string) (string, error) {
	text, err := c.console.showJob(ctx, id)
	if errors.Is(err, errNoConsole) {
		text, err = c.run(ctx, "scontrol", "--local", "--details", "show", "job", id)
	}
	if isNoJob(err) {
		return "", fmt.Errorf("job %s: %w", id, ErrNoJob)
	}
	return text, err
}

func isNoJob(err error) bool { return err != nil && strings.Contains(err.Error(), "Invalid job id") }

func displayID(header []string) string {
	switch {
	case header[2] != "":
		return header[2] + "_" + header[3]
	case header[4] != "":
		return header[4] + "+" + header[5]
	default:
		return header[1]
	}
}

// ErrAmbiguous means that a job's own text imitates Slurm's.
var ErrAmbiguous = errors.New("its name, comment or a path has a line that looks like Slurm's own: remove the line breaks")

// parseJob reads one job of `scontrol --details show job`. Slurm prints users' text unescaped, so
// every fact comes from a line that must occur exactly once.
func parseJob(text, node string) (Job, error) {
	header := headerLine.FindStringSubmatch(text)
	if header == nil || !strings.HasPrefix(text, header[0]) {
		return Job{}, fmt.Errorf("unexpected output %.60q", text)
	}
	fields, err := trustedFields(text)
	if err != nil {
		return Job{}, err
	}
	id, err := strconv.ParseUint(header[1], 10, 32)
	if err != nil {
		return Job{}, err
	}
	job := Job{
		State: fields["JobState"], Deadline: fields.time("EndTime"), Requeue: fields["Requeue"] == "1",
		Request: freeText(text, "TresPerNode"), Comment: userComment(text),
		Excluded: fields["ExcNodeList"], Required: fields["ReqNodeList"],
		Priority: fields.number("Priority"), Nice: fields.number("Nice"), Limit: parseJobLimit(fields["TimeLimit"]),
		Eligible: fields.time("EligibleTime"), Accrued: fields.time("AccrueTime"), Resumed: fields.time("SuspendTime"),
		FinishBy: fields.time("Deadline"), Features: fields["Features"], Reservation: fields["Reservation"],
	}
	job.Key = share.Key{JobID: uint32(id), Restart: fields.number("Restarts"), Start: fields.time("StartTime")}
	job.DisplayID = displayID(header)
	job.Submit = fields.time("SubmitTime")
	job.Batch = fields.number("BatchFlag") > 0
	job.Account, job.Partition, job.QOS = fields["Account"], fields["Partition"], fields["QOS"]
	job.Name, _, _ = strings.Cut(text[len(header[0]):], "\n")
	job.Command = freeText(text, "Command")
	job.AsksForNoGPU = !gpuRequest.MatchString(text)
	job.readMarks(text)

	owner := ownerLine.FindStringSubmatch(text)
	if owner == nil {
		return Job{}, fmt.Errorf("unexpected UserId=%.40q", fields["UserId"])
	}
	job.User = owner[1]
	job.UID, _ = strconv.Atoi(owner[2])
	job.GID, _ = strconv.Atoi(owner[3])

	if err := job.readDetails(text, node); err != nil {
		return Job{}, err
	}
	job.AskedCPUs = max(fields.number("MinCPUsNode"), fields.number("NumTasks")*fields.number("CPUs/Task"), 1)
	return job, nil
}

type fields map[string]string

func trustedFields(text string) (fields, error) {
	found := fields{}
	needed := []string{
		"UserId", "Priority", "JobState", "Requeue", "SubmitTime", "StartTime", "Partition", "ReqNodeList", "NumNodes", "MinCPUsNode",
	}
	for _, first := range append(needed, "RunTime", "AccrueTime", "SuspendTime", "Features", "Reservation") {
		parts := strings.Split(text, "\n   "+first+"=")
		if len(parts) > 2 {
			return nil, ErrAmbiguous
		}
		if len(parts) < 2 && slices.Contains(needed, first) {
			return nil, fmt.Errorf("scontrol showed no %s", first)
		}
		if len(parts) < 2 {
			continue
		}
		line, _, _ := strings.Cut(parts[1], "\n")
		for _, word := range strings.Fields(first + "=" + line) {
			key, value, _ := strings.Cut(word, "=")
			if _, seen := found[key]; !seen && value != "(null)" {
				found[key] = value
			}
		}
	}
	return found, nil
}

func (f fields) number(key string) int {
	number, _ := strconv.Atoi(f[key])
	return number
}

func (f fields) time(key string) time.Time {
	if seconds := f.number(key); seconds > 0 {
		return time.Unix(int64(seconds), 0)
	}
	return time.Time{}
}

// freeText returns the rest of the last line that starts with key. Nothing is granted from it.
func freeText(text, key string) string {
	at := strings.LastIndex(text, "\n   "+key+"=")
	if at < 0 {
		return ""
	}
	line, _, _ := strings.Cut(text[at+len("\n   =")+len(key):], "\n")
	return strings.TrimPrefix(strings.TrimSpace(line), "(null)")
}

var gpuRequest = regexp.MustCompile(`\n   TresPer\w+=.*\b(gpu|shard|mps)\b|NtasksPerTRES[:=][1-9]`)

// Slurm ends a comment with a space, and then starts the line of another field.
var (
	commentEnd = regexp.MustCompile(` \n   [A-Z][A-Za-z_]*=`)
	nextField  = regexp.MustCompile(`\n   [A-Z][A-Za-z_]*=`)
)

// userComment returns the job's comment with all of its lines, since we write it back with a remark.
func userComment(text string) string {
	// What comes before the job's own state is its name, which can imitate a comment.
	_, text, _ = strings.Cut(text, "\n   MinCPUsNode=")
	_, comment, _ := strings.Cut(text, "\n   Comment=")
	for _, end := range []*regexp.Regexp{commentEnd, nextField} {
		if at := end.FindStringIndex(comment); at != nil {
			comment = comment[:at[0]]
			break
		}
	}
	comment = strings.TrimSpace(comment)
	if comment == "(null)" {
		return ""
	}
	return comment
}

func (j *Job) readDetails(text, node string) error {
	seen := false
	for _, detail := range detailLine.FindAllStringSubmatch(text, -1) {
		nodes, err := ExpandHosts(detail[1])
		if err != nil {
			return err
		}
		holdings, err := parseHoldings(detail[4])
		if err != nil {
			return err
		}
		if len(holdings) > 0 {
			j.Nodes = append(j.Nodes, nodes...)
		}
		if !slices.Contains(nodes, node) {
			continue
		}
		if seen {
			return ErrAmbiguous
		}
		seen, j.GPUs, j.GuestSlots = true, holdings, parseGuestSlots(detail[4])
		j.MemoryMiB, _ = strconv.Atoi(detail[3])
		if j.CPUs, err = parseNumbers(detail[2]); err != nil {
			return fmt.Errorf("CPU_IDs: %w", err)
		}
	}
	return nil
}

var holdingForm = regexp.MustCompile(`^(gpu|shard|mps)(?::[^(]*|:\(null\))?:(\d+)\((.*)\)$`)

// parseHoldings reads "gpu:a:2(IDX:0,3)", "shard:3(IDX:0)" and, from Slurm 23.11.2, "shard:3(3/8,0/8)".
func parseHoldings(list string) ([]Holding, error) {
	var holdings []Holding
	for _, entry := range splitOutside(list, '(', ')') {
		match := holdingForm.FindStringSubmatch(entry)
		if match == nil {
			continue // another kind of GRES, or one with no device files
		}
		gres, where := match[1], match[3]
		count, err := strconv.Atoi(match[2])
		if err != nil {
			return nil, fmt.Errorf("GRES %.60q: %w", entry, err)
		}
		if ranges, indexed := strings.CutPrefix(where, "IDX:"); indexed {
			indices, err := parseNumbers(ranges)
			if err != nil {
				return nil, fmt.Errorf("GRES %.60q: %w", entry, err)
			}
			for _, index := range indices {
				holdings = append(holdings, Holding{GRES: gres, Index: index, Count: count / len(indices)})
			}
			continue
		}
		for index, pair := range strings.Split(where, ",") {
			taken, _, _ := strings.Cut(pair, "/")
			if count, _ := strconv.Atoi(taken); count > 0 {
				holdings = append(holdings, Holding{GRES: gres, Index: index, Count: count})
			}
		}
	}
	return holdings, nil
}
