package db

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"strconv"
	"strings"

	"cotenant/agent/share"
)

// ErrUnstorable marks a run that no later try could store, such as one with a value that is not a number.
var ErrUnstorable = errors.New("the record cannot be stored")

const byKey = `job_id = ? AND restart = ? AND started = ? AND cluster = ?`

func keyArgs(key share.Key) []any {
	return []any{key.JobID, key.Restart, key.Start.Unix(), key.Cluster}
}

// parentID is 41 for 41, 41_3 and 41+1.
func parentID(displayID string) (uint32, bool) {
	if end := strings.IndexAny(displayID, "_+"); end >= 0 {
		displayID = displayID[:end]
	}
	id, err := strconv.ParseUint(displayID, 10, 32)
	return uint32(id), err == nil
}

// SaveRun durably inserts or replaces a run. An ended run joins the outbox in the same transaction.
func (d *DB) SaveRun(ctx context.Context, run *share.Run) error {
	if err := d.write(ctx, synced, func(tx *sql.Tx) error { return putRun(tx, run) }); err != nil {
		return fmt.Errorf("save job %d: %w", run.JobID, err)
	}
	return nil
}

func putRun(tx *sql.Tx, run *share.Run) error {
	brief, rest, err := encode(run)
	if err != nil {
		return fmt.Errorf("%w: %w", ErrUnstorable, err)
	}
	var ended *int64
	if run.End != nil {
		ended = new(run.End.Unix())
	}
	parent, found := parentID(run.DisplayID)
	if !found {
		parent = run.JobID
	}
	var id int64
	err = tx.QueryRow(`
		INSERT INTO runs (job_id, restart, started, cluster, ended, display_id, parent_id, uid, user, account, brief)
		VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)
		ON CONFLICT DO UPDATE SET ended = excluded.ended, display_id = excluded.display_id, parent_id = excluded.parent_id,
			uid = excluded.uid, user = excluded.user, account = excluded.account, brief = excluded.brief
		RETURNING id`,
		append(keyArgs(run.Key), ended, run.DisplayID, parent, run.UID, run.User, run.Account, brief)...).Scan(&id)
	if err != nil {
		return err
	}
	if _, err := tx.Exec(`INSERT OR REPLACE INTO details VALUES (?, ?)`, id, rest); err != nil {
		return err
	}
	if run.End == nil {
		_, err = tx.Exec(`DELETE FROM outbox WHERE run = ?`, id)
	} else {
		_, err = tx.Exec(`INSERT OR REPLACE INTO outbox (run) VALUES (?)`, id)
	}
	return err
}

// SaveUsage stores the Usage of runs that are open, without fsync. It changes nothing else, so a
// copy taken before a SaveRun cannot undo that. A run that gives ErrUnstorable keeps no other out.
func (d *DB) SaveUsage(ctx context.Context, runs []share.Run) error {
	var unstorable error
	err := d.write(ctx, unsynced, func(tx *sql.Tx) error {
		for i := range runs {
			switch err := putUsage(tx, runs[i].Key, runs[i].Usage); {
			case errors.Is(err, ErrUnstorable):
				unstorable = fmt.Errorf("job %d: %w", runs[i].JobID, err)
			case err != nil:
				return fmt.Errorf("job %d: %w", runs[i].JobID, err)
			}
		}
		return nil
	})
	if err = errors.Join(err, unstorable); err != nil {
		return fmt.Errorf("save usage: %w", err)
	}
	return nil
}

func putUsage(tx *sql.Tx, key share.Key, usage share.Usage) error {
	var brief, rest []byte
	err := tx.QueryRow(`SELECT brief, detail FROM runs JOIN details ON run = id WHERE +ended IS NULL AND `+byKey,
		keyArgs(key)...).Scan(&brief, &rest)
	if errors.Is(err, sql.ErrNoRows) {
		return nil
	}
	if err != nil {
		return err
	}
	var run share.Run
	if err := decode(brief, rest, int64(key.JobID), &run); err != nil {
		return fmt.Errorf("%w: %w", errDamagedRow, err)
	}
	run.Usage = usage
	return putRun(tx, &run)
}

// OpenRuns returns the runs that have not ended, oldest first. With an error come those that could be read.
func (d *DB) OpenRuns(ctx context.Context) ([]share.Run, error) {
	const query = `SELECT job_id, brief, detail FROM runs LEFT JOIN details ON run = id WHERE ended IS NULL ORDER BY id`
	runs, err := collect(ctx, d, query, nil, func(rows *sql.Rows, run *share.Run) error {
		var jobID int64
		var brief, rest sql.RawBytes
		if err := rows.Scan(&jobID, &brief, &rest); err != nil {
			return err
		}
		return decode(brief, rest, jobID, run)
	})
	if err != nil {
		return runs, fmt.Errorf("read the running jobs: %w", err)
	}
	return runs, nil
}
