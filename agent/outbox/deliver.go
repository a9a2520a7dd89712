// Package outbox carries the summaries of ended runs into a comment field of Slurm's accounting. An
// entry leaves the outbox only once its part has been read back from slurmdbd and slurmctld can no longer
// erase it, when there is no slurmdbd, or when it is too old. Others' text is never altered.
package outbox

import (
	"context"
	"fmt"
	"slices"
	"strconv"
	"time"

	"cotenant/agent/share"
	"cotenant/agent/slurm"
	"cotenant/agent/summary"
)

// batchSize is the most jobs that one call to sacct asks about.
const batchSize = 100

// clockSlack is how long before a run's start its record may seem to end: Slurm moves a job's start
// time when its nodes are slow to get ready.
const clockSlack = time.Hour

// Ledger is Slurm's accounting. slurm.Client is one.
type Ledger interface {
	Comments(ctx context.Context, field slurm.CommentField, displayIDs []string) ([]slurm.CommentRecord, error)
	SetComment(ctx context.Context, field slurm.CommentField, displayID, text string) error
}

type verdict int

const (
	present verdict = iota // the part is in the record
	absent                 // it can be added now
	written                // it was added, and is yet to be read back
	early                  // the record is not final
	failed                 // Slurm gave an error
	blocked                // only the admin can help
)

// outcome is where one run's delivery stands.
type outcome struct {
	verdict verdict
	problem string // the cause, if the verdict is early, failed or blocked
	// contended says that other nodes or runs write to the same record. Slurm has no
	// compare-and-set, so one of them can overwrite this part with a text that it read earlier.
	contended bool

	displayID, text string // what to write, if absent
}

// judge decides what to do for a run, given slurmdbd's records.
func judge(run share.Run, field string, records []slurm.CommentRecord) outcome {
	records = slices.DeleteFunc(slices.Clone(records), func(record slurm.CommentRecord) bool {
		ofOlderJob := !record.End.IsZero() && record.End.Before(run.Start.Add(-clockSlack))
		return record.JobID != run.JobID || ofOlderJob
	})
	if len(records) == 0 {
		return outcome{verdict: early, problem: "slurmdbd has no record of the job yet"}
	}
	newest := records[len(records)-1]
	result := outcome{
		verdict: absent, displayID: newest.DisplayID, text: summary.Merge(newest.Comment, run),
		contended: len(run.Nodes) > 1 || len(records) > 1 || run.Restart > 0,
	}
	differs := func(record slurm.CommentRecord) bool {
		return record.State == "RESIZING" && summary.Foreign(record.Comment) != "" &&
			summary.Foreign(record.Comment) != summary.Foreign(newest.Comment)
	}
	keepsPart := func(record slurm.CommentRecord) bool {
		return record.State != "RESIZING" && record.Comment != "" && summary.Merge(record.Comment, run) == record.Comment
	}
	switch {
	case slices.ContainsFunc(records[:len(records)-1], keepsPart):
		result.verdict = present // The job was requeued after the part was delivered.
	case newest.UID != run.UID:
		// Either the id was used again, or slurmdbd heard of a short job's end before its start and knows no owner yet.
		result.verdict, result.problem = early, "slurmdbd's newest record with this job id is another user's"
	case newest.End.IsZero() || newest.State == "REQUEUED" || newest.State == "RESIZING":
		// The completion record would overwrite the field, and a later record would hide this one.
		result.verdict, result.problem = early, "slurmdbd has not recorded the end of the job's last run yet"
	case result.text == newest.Comment:
		result.verdict = present
	case !slurm.SurvivesSacctmgr(result.text) || slices.ContainsFunc(records, differs):
		result.verdict = blocked
		result.problem = field + " holds other text, which sacctmgr would alter: set accounting.field to a field that is free"
	case len(result.text) > summary.MaxBytes:
		result.verdict = blocked
		result.problem = fmt.Sprintf("%s has no room: Slurm stores at most %d bytes there", field, summary.MaxBytes)
	}
	return result
}

// courier takes runs one step towards a field of the ledger.
type courier struct {
	ledger Ledger
	field  string
}

// advance reads the records of up to batchSize runs and writes the parts that are absent.
func (c courier) advance(ctx context.Context, runs []share.Run) ([]outcome, error) {
	records := map[string][]slurm.CommentRecord{} // by cluster
	outcomes := make([]outcome, len(runs))
	for i, run := range runs {
		if _, known := records[run.Cluster]; !known {
			found, err := c.read(ctx, run.Cluster, runs)
			if err != nil {
				return nil, err
			}
			records[run.Cluster] = found
		}
		outcomes[i] = judge(run, c.field, records[run.Cluster])
		if outcomes[i].verdict == absent {
			outcomes[i] = c.write(ctx, run, outcomes[i], i > 0 && outcomes[i].contended)
		}
	}
	return outcomes, nil
}

// write adds a run's part. If the text that it was judged on is stale, it reads the record again first.
func (c courier) write(ctx context.Context, run share.Run, step outcome, stale bool) outcome {
	if stale {
		records, err := c.read(ctx, run.Cluster, []share.Run{run})
		if err != nil {
			return outcome{verdict: failed, problem: err.Error()}
		}
		step = judge(run, c.field, records)
		if step.verdict != absent {
			return step
		}
	}
	if err := c.ledger.SetComment(ctx, slurm.CommentField{Cluster: run.Cluster, Name: c.field}, step.displayID, step.text); err != nil {
		return outcome{verdict: failed, problem: err.Error()}
	}
	step.verdict = written
	return step
}

func (c courier) read(ctx context.Context, cluster string, runs []share.Run) ([]slurm.CommentRecord, error) {
	var ids []string
	for _, run := range runs {
		if run.Cluster == cluster {
			ids = append(ids, displayID(run))
		}
	}
	slices.Sort(ids)
	return c.ledger.Comments(ctx, slurm.CommentField{Cluster: cluster, Name: c.field}, slices.Compact(ids))
}

func displayID(run share.Run) string {
	if slurm.IsExactJobID(run.DisplayID) {
		return run.DisplayID
	}
	return strconv.FormatUint(uint64(run.JobID), 10)
}
