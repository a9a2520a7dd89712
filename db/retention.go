package db

import (
	"context"
	"database/sql"
	"fmt"
	"math"
	"time"
)

const (
	rollupStep = 5 * time.Minute

	// Rows go in small transactions, so that a prolog never waits long for the writer.
	runsAtOnce    = 200
	rollupsAtOnce = 5000
	pagesAtOnce   = 1000
)

// Limits say what Prune keeps.
type Limits struct {
	Samples, Rollups, Runs time.Duration
	Bytes                  int64
}

// Prune rolls up old samples and drops old rollups and runs. If the database is still too large it
// gives up samples, rollups and then the oldest ended runs early, and returns how many runs that cost.
func (d *DB) Prune(ctx context.Context, now time.Time, limits Limits) (droppedEarly int64, err error) {
	droppedEarly, err = d.prune(ctx, now, limits)
	if err != nil {
		return droppedEarly, fmt.Errorf("prune the database: %w", err)
	}
	return droppedEarly, nil
}

// A trim removes a few rows and counts them.
type trim func(context.Context) (int64, error)

func (d *DB) prune(ctx context.Context, now time.Time, limits Limits) (dropped int64, err error) {
	const anySize, anyAge = -1, math.MaxInt64
	for _, step := range []struct {
		trim        trim
		whileLarger int64
	}{
		{d.rollUp(now.Add(-limits.Samples)), anySize},
		{d.dropRollups(now.Add(-limits.Rollups).UnixMilli()), anySize},
		{d.dropRuns(`ended < ? AND id NOT IN (SELECT run FROM outbox)`, now.Add(-limits.Runs).Unix()), anySize},
		{d.rollUp(now), limits.Bytes},
		{d.dropRollups(anyAge), limits.Bytes},
		{d.dropRuns(`ended < ?`, anyAge), limits.Bytes},
	} {
		if dropped, err = d.repeat(ctx, step.trim, step.whileLarger); err != nil {
			return 0, err
		}
	}
	return dropped, d.shrink(ctx) // the count is the last step's
}

func (d *DB) repeat(ctx context.Context, remove trim, whileLarger int64) (total int64, err error) {
	for {
		used, _, err := d.usage(ctx)
		if err != nil || used <= whileLarger {
			return total, err
		}
		removed, err := remove(ctx)
		total += removed
		if err != nil || removed == 0 {
			return total, err
		}
	}
}

// rollUp replaces the oldest step of samples, if it is wholly before a time. Means are weighted by
// how long each value was known.
func (d *DB) rollUp(before time.Time) trim {
	mean := func(column string) string {
		return fmt.Sprintf(`sum(%[1]s * seconds) / sum(iif(%[1]s IS NULL, NULL, seconds))`, column)
	}
	summarise := `INSERT OR REPLACE INTO rollups SELECT max(time_ms), run, sum(seconds), ` +
		mean("gpu_busy") + `, ` + mean("gpu_used") + `, max(gpu_memory), ` + mean("watts") + `, ` + mean("cpu_cores") +
		`, max(rss) FROM samples WHERE time_ms < ? GROUP BY run`
	return func(ctx context.Context) (removed int64, err error) {
		err = d.write(ctx, unsynced, func(tx *sql.Tx) error {
			var oldest sql.NullInt64
			if err := tx.QueryRow(`SELECT min(time_ms) FROM samples`).Scan(&oldest); err != nil || !oldest.Valid {
				return err
			}
			end := time.UnixMilli(oldest.Int64).Truncate(rollupStep).Add(rollupStep)
			if end.After(before) {
				return nil
			}
			if _, err := tx.Exec(summarise, end.UnixMilli()); err != nil {
				return err
			}
			result, err := tx.Exec(`DELETE FROM samples WHERE time_ms < ?`, end.UnixMilli())
			if err == nil {
				removed, err = result.RowsAffected()
			}
			return err
		})
		return removed, err
	}
}

func (d *DB) dropRollups(beforeMillis int64) trim {
	return func(ctx context.Context) (int64, error) {
		return d.exec(ctx, unsynced, `DELETE FROM rollups WHERE (time_ms, run) IN
			(SELECT time_ms, run FROM rollups WHERE time_ms < ? ORDER BY time_ms LIMIT ?)`, beforeMillis, rollupsAtOnce)
	}
}

func (d *DB) dropRuns(where string, endedBefore int64) trim {
	return func(ctx context.Context) (int64, error) {
		return d.exec(ctx, unsynced,
			`DELETE FROM runs WHERE id IN (SELECT id FROM runs WHERE `+where+` ORDER BY ended LIMIT ?)`, endedBefore, runsAtOnce)
	}
}

// shrink returns free pages to the filesystem, except a few that new rows will soon fill.
func (d *DB) shrink(ctx context.Context) error {
	for previous := int64(math.MaxInt64); ; {
		used, free, err := d.usage(ctx)
		if err != nil || free <= used/16 || free >= previous {
			return err
		}
		previous = free
		err = d.write(ctx, unsynced, func(tx *sql.Tx) error {
			rows, err := tx.Query(fmt.Sprintf(`PRAGMA incremental_vacuum(%d)`, pagesAtOnce))
			if err != nil {
				return err
			}
			defer rows.Close()
			for rows.Next() { //nolint:revive // each step frees one page
			}
			return rows.Err()
		})
		if err != nil {
			return err
		}
	}
}

func (d *DB) usage(ctx context.Context) (used, free int64, err error) {
	err = d.queryRow(ctx, `SELECT (page_count - freelist_count) * page_size, freelist_count * page_size
		FROM pragma_page_count, pragma_freelist_count, pragma_page_size`, nil, &used, &free)
	return used, free, err
}

// Size returns the database's size in bytes, without its write-ahead log.
func (d *DB) Size(ctx context.Context) (int64, error) {
	used, free, err := d.usage(ctx)
	if err != nil {
		return 0, fmt.Errorf("measure the database: %w", err)
	}
	return used + free, nil
}
