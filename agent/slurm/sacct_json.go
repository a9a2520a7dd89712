package slurm

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strconv"
	"strings"
	"time"
)

// noValue is Slurm's NO_VAL, which some releases print as it is.
const noValue = 0xfffffffe

// jsonNumber is null or a number before Slurm 23.02, and later often {"set": true, "number": 3}.
type jsonNumber struct {
	Set    bool
	Number int64
}

func (n *jsonNumber) UnmarshalJSON(text []byte) error {
	type object jsonNumber
	if bytes.HasPrefix(text, []byte("{")) {
		return json.Unmarshal(text, (*object)(n))
	}
	n.Set = string(text) != "null"
	return json.Unmarshal(text, &n.Number)
}

func (n jsonNumber) known() bool { return n.Set && n.Number >= 0 && n.Number != noValue }

func (n jsonNumber) time() time.Time {
	if !n.known() || n.Number == 0 || n.Number > noValue {
		return time.Time{}
	}
	return time.Unix(n.Number, 0)
}

// jsonState is a word before Slurm 23.11, and later a list with the state ahead of its flags.
type jsonState []string

func (s *jsonState) UnmarshalJSON(text []byte) error {
	if !bytes.HasPrefix(text, []byte("[")) {
		text = fmt.Appendf(nil, "[%s]", text)
	}
	return json.Unmarshal(text, (*[]string)(s))
}

type jsonTRES []struct {
	Type, Name string
	Count      jsonNumber
}

// String gives the list as sacct -P would, for those resources that the reader uses.
func (list jsonTRES) String() string {
	var items []string
	for _, tres := range list {
		if name := strings.TrimSuffix(tres.Type+"/"+tres.Name, "/"); tres.Count.known() {
			items = append(items, fmt.Sprintf("%s=%d", name, tres.Count.Number))
		}
	}
	return strings.Join(items, ",")
}

// gpuUse leaves out the rest of a step's use, which has other units than an allocation.
func (list jsonTRES) gpuUse() (use TRES) {
	for _, tres := range list {
		switch count := float64(tres.Count.Number); {
		case tres.Type != "gres" || !tres.Count.known():
		case tres.Name == "gpuutil":
			use.GPUUtil = &count
		case tres.Name == "gpumem":
			use.GPUMemory = &count
		}
	}
	return use
}

type jsonTimes struct{ Submission, Eligible, Start, End, Elapsed, Suspended jsonNumber }

func (t jsonTimes) elapsed() *float64 {
	if !t.Elapsed.known() {
		return nil
	}
	return new(float64(t.Elapsed.Number))
}

// start allows for the releases that give the time at which a job became eligible as its start.
func (t jsonTimes) start() time.Time {
	if t.Start == t.Eligible && !t.End.time().IsZero() && t.Elapsed.Number > 0 {
		return jsonNumber{true, t.End.Number - t.Elapsed.Number - t.Suspended.Number}.time()
	}
	return t.Start.time()
}

type jsonJob struct {
	JobID                                               uint32 `json:"job_id"`
	Cluster, Name, User, Account, Partition, QOS, Nodes string

	Array struct {
		JobID  uint32     `json:"job_id"`
		TaskID jsonNumber `json:"task_id"`
	}
	Het struct {
		JobID  uint32     `json:"job_id"`
		Offset jsonNumber `json:"job_offset"`
	}
	Comment struct{ Administrator, Job, System string }
	Extra   string
	State   struct{ Current jsonState }
	Time    jsonTimes
	TRES    struct{ Allocated jsonTRES }
	Steps   []struct {
		Time  jsonTimes
		Tasks struct{ Count int }
		// Slurm calls TRESUsageIn "requested" here.
		TRES struct {
			Requested struct{ Total, Average, Max jsonTRES }
		}
	}
}

func (j *jsonJob) displayID() string {
	switch {
	case j.Array.JobID != 0 && j.Array.TaskID.known():
		return fmt.Sprintf("%d_%d", j.Array.JobID, j.Array.TaskID.Number)
	case j.Het.JobID != 0 && j.Het.Offset.known():
		return fmt.Sprintf("%d+%d", j.Het.JobID, j.Het.Offset.Number)
	default:
		return strconv.FormatUint(uint64(j.JobID), 10)
	}
}

func (j *jsonJob) record(commentField string) (Record, error) {
	comments := map[string]string{"admincomment": j.Comment.Administrator, "comment": j.Comment.Job, "systemcomment": j.Comment.System, "extra": j.Extra}
	r := Record{
		Cluster: j.Cluster, JobID: j.JobID, DisplayID: j.displayID(), Name: j.Name, User: j.User, Account: j.Account,
		Partition: j.Partition, QOS: j.QOS, Submit: j.Time.Submission.time(), Start: j.Time.start(), End: j.Time.End.time(),
		ElapsedSeconds: j.Time.elapsed(), Comment: comments[columnKey(cmp.Or(commentField, "AdminComment"))],
		AdminComment: j.Comment.Administrator,
	}
	if !isBlank(j.Nodes) {
		r.NodeList = j.Nodes
	}
	var stateErr, tresErr error
	if len(j.State.Current) > 0 {
		r.State, stateErr = parseState(j.State.Current[0])
	}
	allocated := j.TRES.Allocated.String()
	r.Alloc, tresErr = ParseTRES(allocated)
	r.keepIfMixed(allocated)
	for _, step := range j.Steps {
		use := step.TRES.Requested
		r.addUsage(&row{Record: Record{ElapsedSeconds: step.Time.elapsed()}, tasks: step.Tasks.Count,
			total: use.Total.gpuUse(), average: use.Average.gpuUse(), largest: use.Max.gpuUse()})
	}
	if j.JobID == 0 {
		return r, errors.New("it has no job_id")
	}
	return r, cmp.Or(stateErr, tresErr)
}

// readJSON reads the output of sacct --json, or several in a row, with one job in memory at a time.
func (d Dump) readJSON(text io.Reader, visit func(Record) error) error {
	decoder, visit, jobs, listed := json.NewDecoder(text), withoutRepeats(visit), 0, false
	broken := func(err error) error {
		return fmt.Errorf("its JSON is cut short or damaged after %d jobs (%w): save it again with sacct --json", jobs, err)
	}
	for {
		token, err := decoder.Token()
		switch _, isKey := token.(string); {
		case errors.Is(err, io.EOF) && listed:
			return nil
		case errors.Is(err, io.EOF):
			return errors.New(`its JSON has no list of "jobs": save it with sacct --json`)
		case err != nil:
			return broken(err)
		case isKey && token != "jobs":
			if err := decoder.Decode(new(json.RawMessage)); err != nil {
				return broken(err)
			}
		case isKey:
			if open, err := decoder.Token(); open != json.Delim('[') {
				return broken(cmp.Or(err, errors.New(`"jobs" is no list`)))
			}
			for listed = true; decoder.More(); jobs++ {
				var raw json.RawMessage
				if err := decoder.Decode(&raw); err != nil {
					return broken(err)
				}
				if err := d.visitJSON(jobs+1, raw, visit); err != nil {
					return err
				}
			}
			if _, err := decoder.Token(); err != nil {
				return broken(err)
			}
		}
	}
}

func (d Dump) visitJSON(number int, raw json.RawMessage, visit func(Record) error) error {
	var job jsonJob
	var record Record
	err := json.Unmarshal(raw, &job)
	if err == nil {
		record, err = job.record(d.CommentField)
	}
	if err == nil {
		return visit(record)
	}
	if d.BadRow != nil {
		d.BadRow(number, fmt.Errorf(`this entry of "jobs" (job %d): %w`, job.JobID, err))
	}
	return nil
}
