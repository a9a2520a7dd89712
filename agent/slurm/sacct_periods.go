package slurm

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"
)

const (
	// narrowestWindow is where halving stops. No site allows less.
	narrowestWindow = time.Hour
	// clockChange is more than the hour that a change of the clocks can repeat.
	clockChange = 2 * time.Hour
	idsPerQuery = 2000
)

// isTooWide tells whether slurmdbd refused a query for its MaxQueryTimeRange, or for the size of the answer.
func isTooWide(err error) bool {
	return err != nil && (strings.Contains(err.Error(), "Too wide of a date range") || strings.Contains(err.Error(), "result exceeds size limit"))
}

// recordKey tells a run from the job's others, and from a job that has its id after a wrap-around.
type recordKey struct {
	cluster string
	id      uint32
	submit  int64
}

func keyOf(record Record) recordKey {
	return recordKey{strings.Clone(record.Cluster), record.JobID, record.Submit.Unix()}
}

// outlasts tells whether a job may have gone on after the period that is asked for.
func (q SacctQuery) outlasts(record Record) bool {
	return !q.Until.IsZero() && (record.End.IsZero() || record.End.After(q.Until.Add(-clockChange)))
}

// cutsSteps tells whether some of a job's steps may be missing, since slurmdbd gives only those in the period.
func (q SacctQuery) cutsSteps(record Record) bool {
	return q.Steps && record.Alloc.HasGPU() && (q.outlasts(record) || record.Start.Before(q.Since.Add(clockChange)))
}

// Sacct runs sacct as the calling user, and reads its output through the dump as it comes. A period that
// slurmdbd finds too long is asked for in parts, and each record is still visited once, with all its steps.
func (c Client) Sacct(ctx context.Context, query SacctQuery, dump Dump, visit func(Record) error) error {
	if query.Since.IsZero() || len(query.Jobs) > 0 {
		return c.sacctOnce(ctx, query, dump, visit)
	}
	end := cmp.Or(query.Until, time.Now())
	window := cmp.Or(query.Window, end.Sub(query.Since))
	// A record comes in every window in which its job was eligible or ran.
	straddling, cut := map[recordKey]bool{}, map[recordKey]bool{}
	for since := query.Since; ; {
		part, last := query, end.Sub(since) <= window
		if part.Since = since; !last {
			part.Until = since.Add(window)
		}
		err := c.sacctOnce(ctx, part, dump, func(record Record) error {
			key := keyOf(record)
			if straddling[key] {
				return nil
			}
			if !last && part.outlasts(record) {
				straddling[key] = true
			}
			if part.cutsSteps(record) {
				cut[key] = true
				return nil
			}
			return visit(record)
		})
		switch {
		case isTooWide(err) && window > narrowestWindow:
			window = min(window, end.Sub(since)) / 2
		case err != nil:
			return err
		case last:
			return c.sacctByID(ctx, cut, dump, visit)
		default:
			since = part.Until
		}
	}
}

// sacctByID reads runs whole. MaxQueryTimeRange does not apply to a query that names its jobs.
func (c Client) sacctByID(ctx context.Context, wanted map[recordKey]bool, dump Dump, visit func(Record) error) error {
	ids := map[string]bool{}
	for key := range wanted {
		ids[strconv.FormatUint(uint64(key.id), 10)] = true
	}
	for some := range slices.Chunk(slices.Sorted(maps.Keys(ids)), idsPerQuery) {
		err := c.sacctOnce(ctx, SacctQuery{Jobs: some}, dump, func(record Record) error {
			key := keyOf(record)
			if !wanted[key] { // An id also brings the job's other runs, and the rest of its array.
				return nil
			}
			delete(wanted, key)
			return visit(record)
		})
		if err != nil {
			return err
		}
	}
	return nil
}
