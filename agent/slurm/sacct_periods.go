package slurm

import (
	"cmp"
	"context"
	"strings"
	"time"
)

// narrowestWindow is where halving stops. No site allows less.
const narrowestWindow = time.Hour

// isTooWide tells whether slurmdbd refused a query for its MaxQueryTimeRange, or for the size of the answer.
func isTooWide(err error) bool {
	return err != nil && (strings.Contains(err.Error(), "Too wide of a date range") || strings.Contains(err.Error(), "result exceeds size limit"))
}

// Sacct runs sacct as the calling user, and reads its output through the dump as it comes. A period that
// slurmdbd finds too long is asked for in parts, and each record is still visited once.
func (c Client) Sacct(ctx context.Context, query SacctQuery, dump Dump, visit func(Record) error) error {
	if query.Since.IsZero() || len(query.Jobs) > 0 {
		return c.sacctOnce(ctx, query, dump, visit)
	}
	end := cmp.Or(query.Until, time.Now())
	window := cmp.Or(query.Window, end.Sub(query.Since))
	type key struct {
		cluster string
		id      uint32
		submit  int64
	}
	// A record comes in every window in which its job was eligible or ran.
	straddling := map[key]bool{}
	for since := query.Since; ; {
		part, last := query, end.Sub(since) <= window
		if part.Since = since; !last {
			part.Until = since.Add(window)
		}
		err := c.sacctOnce(ctx, part, dump, func(record Record) error {
			k := key{strings.Clone(record.Cluster), record.JobID, record.Submit.Unix()}
			if straddling[k] {
				return nil
			}
			if !last && (record.End.IsZero() || record.End.After(part.Until.Add(-2*time.Hour))) { // A change of the clocks can repeat an hour.
				straddling[k] = true
			}
			return visit(record)
		})
		switch {
		case isTooWide(err) && window > narrowestWindow:
			window = min(window, end.Sub(since)) / 2
		case err != nil || last:
			return err
		default:
			since = part.Until
		}
	}
}
