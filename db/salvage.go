package db

import (
	"context"
	"database/sql"
	"errors"
	"strings"

	"github.com/mattn/go-sqlite3"

	"cotenant/agent/share"
	"cotenant/db/internal/rawrows"
)

// salvage fills a new database with the sound rows of a damaged file, and counts the runs among them.
func (d *DB) salvage(ctx context.Context, damaged string) (runs int, err error) {
	noDetail, err := encodeDetail(&detail{})
	if err != nil {
		return 0, err
	}
	err = d.write(ctx, synced, func(tx *sql.Tx) error {
		// Rows come in the order of their pages, so a run's details may come before the run.
		if _, err := tx.Exec(`PRAGMA defer_foreign_keys = ON`); err != nil {
			return err
		}
		if err := rawrows.Each(damaged, func(row rawrows.Row) error { return insertRaw(tx, row) }); err != nil {
			return err
		}
		for _, table := range []string{"details", "outbox", "samples", "rollups"} {
			if _, err := tx.Exec(`DELETE FROM ` + table + ` WHERE run NOT IN (SELECT id FROM runs)`); err != nil {
				return err
			}
		}
		if _, err := tx.Exec(`INSERT OR IGNORE INTO details SELECT id, ? FROM runs`, noDetail); err != nil {
			return err
		}
		return tx.QueryRow(`SELECT count(*) FROM runs`).Scan(&runs)
	})
	return runs, err
}

// insertRaw passes over a row that belongs to no table, or that its table refuses.
func insertRaw(tx *sql.Tx, row rawrows.Row) error {
	table := tableOf(row)
	if table == "" {
		return nil
	}
	if row.HasID && row.Values[0] == nil {
		row.Values[0] = row.ID
	}
	_, err := tx.Exec(`INSERT INTO `+table+` VALUES (?`+strings.Repeat(", ?", len(row.Values)-1)+`)`, row.Values...)
	if cause, ok := errors.AsType[sqlite3.Error](err); ok && cause.Code == sqlite3.ErrConstraint {
		return nil
	}
	return err
}

// tableOf knows a row by its columns, since the schema and the tables' roots may be lost too.
// A migration that changes a table's columns must be followed here.
func tableOf(row rawrows.Row) string {
	const runColumns, outboxColumns, sampleColumns = 12, 6, 9
	columns := len(row.Values)
	if columns < 2 {
		return ""
	}
	_, hasName := row.Values[0].(string)
	keyedByID := row.HasID && row.Values[0] == nil
	blob, endsInBlob := row.Values[columns-1].([]byte)
	switch {
	case keyedByID && columns == runColumns && endsInBlob:
		if jobID, _ := row.Values[2].(int64); decodeBrief(blob, jobID, new(share.Run)) == nil {
			return "runs"
		}
	case keyedByID && columns == 2 && endsInBlob:
		if decodeDetail(blob, new(share.Run)) == nil {
			return "details"
		}
	case keyedByID && columns == outboxColumns:
		return "outbox"
	case row.HasID && columns == 2 && hasName && endsInBlob:
		return "state"
	case !row.HasID && columns == sampleColumns:
		return tableOfSample(row.Values[2])
	}
	return ""
}

// tableOfSample tells a rollup by its length in seconds. A short one that is taken for a sample is
// only rolled up again.
func tableOfSample(seconds any) string {
	whole, _ := seconds.(int64) // SQLite stores a whole REAL as an integer
	fractional, _ := seconds.(float64)
	if float64(whole)+fractional > rollupStep.Seconds()/2 {
		return "rollups"
	}
	return "samples"
}
