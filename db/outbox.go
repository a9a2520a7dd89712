package db

import (
	"context"
	"database/sql"
	"fmt"
	"time"

	"cotenant/agent/share"
)

// Parked is the Due of an entry that only a change of settings can help.
var Parked = time.Date(9999, time.January, 1, 0, 0, 0, 0, time.UTC)

// deliveredSeen is what the column seen has for an entry that is Delivered.
const deliveredSeen = 1000

// Entry is an ended run that waits in the outbox.
type Entry struct {
	ID  int64     `json:"id"`
	Run share.Run `json:"run"`

	Due      time.Time `json:"-"`
	Attempts int       `json:"-"`
	Seen     int       `json:"-"`                 // how many times running its summary was read back
	Problem  string    `json:"problem,omitempty"` // why the last attempt did not deliver it
	// Delivered says that its summary has arrived, and that it stays in case that is lost again.
	Delivered bool `json:"in_accounting,omitempty"`
}

// DueEntries returns the undelivered entries that have been due for longest.
func (d *DB) DueEntries(ctx context.Context, now time.Time, limit int) ([]Entry, error) {
	return d.entries(ctx, `due_ms <= ? AND seen < ? ORDER BY due_ms, outbox.id LIMIT ?`, now.UnixMilli(), deliveredSeen, limit)
}

// DeliveredEntries pages by ID through the delivered entries of runs that ended before a time.
func (d *DB) DeliveredEntries(ctx context.Context, after int64, endedBefore time.Time, limit int) ([]Entry, error) {
	return d.entries(ctx, `outbox.id > ? AND seen = ? AND ended < ? ORDER BY outbox.id LIMIT ?`, after, deliveredSeen, endedBefore.Unix(), limit)
}

// EntriesAfter pages through the whole outbox by ID.
func (d *DB) EntriesAfter(ctx context.Context, id int64, limit int) ([]Entry, error) {
	return d.entries(ctx, `outbox.id > ? ORDER BY outbox.id LIMIT ?`, id, limit)
}

func (d *DB) entries(ctx context.Context, where string, args ...any) ([]Entry, error) {
	entries, err := collect(ctx, d, `
		SELECT outbox.id, due_ms, attempts, seen, problem, job_id, brief, detail
		FROM outbox CROSS JOIN runs ON runs.id = outbox.run LEFT JOIN details ON details.run = runs.id
		WHERE `+where, args, func(rows *sql.Rows, entry *Entry) error {
		var due, jobID int64
		var brief, rest sql.RawBytes
		if err := rows.Scan(&entry.ID, &due, &entry.Attempts, &entry.Seen, &entry.Problem, &jobID, &brief, &rest); err != nil {
			return err
		}
		entry.Due, entry.Delivered = time.UnixMilli(due), entry.Seen == deliveredSeen
		return decode(brief, rest, jobID, &entry.Run)
	})
	if err != nil {
		return nil, fmt.Errorf("read the outbox: %w", err)
	}
	return entries, nil
}

// UpdateEntry records an attempt. Like RemoveEntry it does not sync: losing it costs one more attempt.
func (d *DB) UpdateEntry(ctx context.Context, entry Entry) error {
	if entry.Delivered {
		entry.Seen = deliveredSeen
	}
	_, err := d.changeOutbox(ctx, `UPDATE outbox SET due_ms = ?, attempts = ?, seen = ?, problem = ? WHERE id = ?`,
		entry.Due.UnixMilli(), entry.Attempts, entry.Seen, entry.Problem, entry.ID)
	return err
}

// RemoveEntry takes a job's entry out of the outbox, and tells whether it was there.
func (d *DB) RemoveEntry(ctx context.Context, id int64, jobID uint32) (bool, error) {
	removed, err := d.changeOutbox(ctx,
		`DELETE FROM outbox WHERE id = ? AND (SELECT job_id FROM runs WHERE runs.id = run) = ?`, id, jobID)
	return removed > 0, err
}

// RetryEntries makes every entry that has a problem due at once.
func (d *DB) RetryEntries(ctx context.Context) error {
	_, err := d.changeOutbox(ctx, `UPDATE outbox SET due_ms = 0, attempts = 0 WHERE problem != ''`)
	return err
}

// DropEntries takes out the entries of runs that ended before a time, and counts those not delivered. The runs stay.
func (d *DB) DropEntries(ctx context.Context, endedBefore time.Time) (int64, error) {
	const drop = `DELETE FROM outbox WHERE (SELECT ended FROM runs WHERE runs.id = run) < ?`
	if _, err := d.changeOutbox(ctx, drop+` AND seen = ?`, endedBefore.Unix(), deliveredSeen); err != nil {
		return 0, err
	}
	return d.changeOutbox(ctx, drop, endedBefore.Unix())
}

func (d *DB) changeOutbox(ctx context.Context, statement string, args ...any) (int64, error) {
	changed, err := d.exec(ctx, unsynced, statement, args...)
	if err != nil {
		return 0, fmt.Errorf("update the outbox: %w", err)
	}
	return changed, nil
}

// Backlog sums up the outbox.
type Backlog struct {
	Waiting int       // entries that will be tried again
	Parked  int       // entries that will not
	NextDue time.Time // zero if none is waiting
	// Delivered entries are neither waiting nor parked.
	Delivered int
}

// Backlog counts the outbox's entries.
func (d *DB) Backlog(ctx context.Context) (Backlog, error) {
	var backlog Backlog
	var next int64
	err := d.queryRow(ctx, `
		SELECT count(*) FILTER (WHERE due_ms < ?1), count(*) FILTER (WHERE due_ms >= ?1), coalesce(min(due_ms), 0),
			(SELECT count(*) FROM outbox WHERE seen = ?2)
		FROM outbox WHERE seen < ?2`,
		[]any{Parked.UnixMilli(), deliveredSeen}, &backlog.Waiting, &backlog.Parked, &next, &backlog.Delivered)
	if err != nil {
		return Backlog{}, fmt.Errorf("read the outbox: %w", err)
	}
	if backlog.Waiting > 0 {
		backlog.NextDue = time.UnixMilli(next)
	}
	return backlog, nil
}
