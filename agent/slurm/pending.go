package slurm

import (
	"context"
	"fmt"
	"strconv"
	"strings"
	"time"
)

// Queued is a job that waits or runs. Each task of an array is one.
type Queued struct {
	JobID      uint32 // the array's own for a task that has not been split off
	DisplayID  string
	UID        int
	State      string
	Reason     string
	Priority   int
	Partitions string // joined by commas
	Eligible   time.Time
	Start      time.Time
	NodeList   string
	Restart    int
	Request    string // TresPerNode

	NodeCount int
	CPUs      int    // the total on all nodes
	Memory    uint64 // bytes on all nodes
	Shards    int    // Shards, MPS and GPUs are counts on each node
	MPS       int
	GPUs      int
	GPUType   string
	// Particular says that it needs something of its nodes that only Slurm can judge.
	Particular bool

	Name, Command string // the user's own text
	AdminComment  string
	Marks         Marks
}

// Pending tells whether the job waits in the queue.
func (q Queued) Pending() bool { return q.State == "PENDING" }

// WaitsForRoom tells whether the job would start if there were room for it.
func (q Queued) WaitsForRoom() bool {
	return q.Pending() && (q.Reason == "None" || q.Reason == "Resources" || q.Reason == "Priority")
}

var queuedColumns = []string{
	"JobID", "JobArrayID", "UserID", "State", "Reason", "PriorityLong", "Partition", "EligibleTime", "StartTime", "NodeList",
	"NumNodes", "tres-alloc", "tres-per-node", "tres-per-job", "ReqNodes", "Feature", "Reservation", "HetJobID", "RestartCnt",
	"Name", "Command", "admin_comment",
}

// Queued lists the jobs with a GPU or a share that wait or hold nodes, or the named jobs in any state.
// Of a long array's pending tasks it lists the first thousand, or fewer in a very long queue.
func (c Client) Queued(ctx context.Context, displayIDs ...string) ([]Queued, error) {
	if len(displayIDs) > 0 {
		return c.listQueue(ctx, "--array", "--states=all", "--jobs="+strings.Join(displayIDs, ","))
	}
	rows, err := c.listQueue(ctx)
	if err != nil {
		return nil, err
	}
	return c.expandArrays(ctx, rows)
}

func (c Client) listQueue(ctx context.Context, args ...string) (jobs []Queued, err error) {
	err = c.eachRow(ctx, queuedColumns, args, gpuJobsInto(&jobs))
	return jobs, err
}

func gpuJobsInto(jobs *[]Queued) func(fields) error {
	return func(row fields) error {
		job, err := row.queued()
		if job.Shards+job.MPS+job.GPUs > 0 {
			*jobs = append(*jobs, job)
		}
		return err
	}
}

func (f fields) queued() (Queued, error) {
	id, err := strconv.ParseUint(strings.TrimSpace(f["JobID"]), 10, 32)
	if err != nil {
		return Queued{}, fmt.Errorf("squeue: %.40q is not a job id", f["JobID"])
	}
	job := Queued{
		JobID: uint32(id), DisplayID: f["JobArrayID"], UID: f.number("UserID"), State: f["State"], Reason: f["Reason"],
		Priority: f.number("PriorityLong"), Partitions: f["Partition"], Eligible: f.time("EligibleTime"), Start: f.time("StartTime"),
		Restart: f.number("RestartCnt"), Request: f["tres-per-node"], NodeList: f["NodeList"], NodeCount: max(f.number("NumNodes"), 1),
		Particular: f["ReqNodes"]+f["Feature"]+f["Reservation"]+f["HetJobID"] != "",
		Name:       f["Name"], Command: f["Command"], AdminComment: f["admin_comment"], Marks: ParseMarks(f["admin_comment"]),
	}
	for item := range strings.SplitSeq(f["tres-alloc"], ",") {
		switch name, value, _ := strings.Cut(item, "="); name {
		case "cpu":
			job.CPUs, _ = strconv.Atoi(value)
		case "mem":
			bytes, _ := parseScaled(value, 1<<20)
			job.Memory = uint64(bytes)
		}
	}
	job.readGRES(f["tres-per-job"], job.NodeCount)
	job.readGRES(f["tres-per-node"], 1)
	return job, nil
}

func (q *Queued) readGRES(request string, nodes int) {
	for _, parts := range (Job{Request: request}).requestParts() {
		count, err := strconv.Atoi(parts[len(parts)-1])
		if err != nil {
			count = 1
		}
		count = (max(count, 0) + nodes - 1) / nodes
		switch parts[0] {
		case "shard":
			q.Shards, q.GPUType = count, shareType(parts)
		case "mps":
			q.MPS, q.GPUType = count, shareType(parts)
		case "gpu":
			q.GPUs, q.GPUType = count, shareType(parts)
		default:
			q.Particular = true
		}
	}
}
