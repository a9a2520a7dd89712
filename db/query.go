package db

import (
	"context"
	"database/sql"
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	"cotenant/agent/share"
	"cotenant/db/packed"
)

// The most runs on a page. Either kind is about 2 MB of JSON.
const (
	briefPage = 1000
	fullPage  = 250
)

// usualBriefBytes is above the size of most briefs.
const usualBriefBytes = 2048

// Visibility is whose runs a caller may see.
type Visibility struct {
	All      bool
	UID      int      // the caller's own
	Accounts []string // those that the caller coordinates
}

// Allows tells whether a job of this user and account is visible.
func (v Visibility) Allows(uid int, account string) bool {
	return v.All || uid == v.UID || slices.Contains(v.Accounts, account)
}

// Runs returns one page of the visible runs that match, in the order in which they were first saved.
func (d *DB) Runs(ctx context.Context, query share.Query, visible Visibility) (share.Page, error) {
	detail, size := `(SELECT detail FROM details WHERE run = runs.id)`, fullPage
	if query.Brief {
		detail, size = `NULL`, briefPage
	}
	where := selection(query, visible)
	statement := fmt.Sprintf(`SELECT id, job_id, brief, %s FROM runs WHERE %s ORDER BY id LIMIT %d`,
		detail, strings.Join(where.terms, " AND "), size)
	var reader pageReader
	err := d.use(func() error {
		reader = pageReader{page: share.Page{Runs: []share.Run{}}, size: size, packed: query.Brief && query.Packed}
		return d.each(ctx, statement, where.args, reader.add)
	})
	if err != nil {
		return share.Page{}, fmt.Errorf("read runs: %w", err)
	}
	page := reader.page
	if reader.count < size {
		page.Next = 0
	}
	page.PackedBytes = len(page.Packed)
	return page, nil
}

// pageReader fills one page of a query's result.
type pageReader struct {
	page        share.Page
	size, count int
	packed      bool

	jobID       int64
	brief, rest sql.RawBytes
}

func (r *pageReader) add(rows *sql.Rows) error {
	r.count++
	if err := rows.Scan(&r.page.Next, &r.jobID, &r.brief, &r.rest); err != nil {
		return err
	}
	if !r.packed {
		r.page.Runs = append(r.page.Runs, share.Run{})
		return decode(r.brief, r.rest, r.jobID, &r.page.Runs[len(r.page.Runs)-1])
	}
	if r.count == 1 { // runs are much of a size, and growing by steps would cost as much as reading them
		r.page.Packed = make([]byte, 0, r.size*min(len(r.brief), usualBriefBytes)*9/8)
	}
	r.page.Packed = append(r.page.Packed, r.brief...)
	// Decoding would undo what packing saves. A brief of the right length cannot spoil the others for the client.
	return packed.CheckLength(r.brief)
}

type conditions struct {
	terms []string
	args  []any
}

func (c *conditions) and(term string, args ...any) {
	c.terms, c.args = append(c.terms, "("+term+")"), append(c.args, args...)
}

// inList takes a whole list as one argument, so its length meets no limit of SQLite's.
const inList = ` IN (SELECT value FROM json_each(?))`

func list[T string | uint32 | int64](items []T) string {
	text, _ := json.Marshal(append([]T{}, items...)) // strings and integers always marshal
	return string(text)
}

// selection writes +column where an index on it would cost a sort of everything for each page.
func selection(query share.Query, visible Visibility) conditions {
	var where conditions
	where.and(`id > ?`, query.After)
	switch {
	case len(query.JobIDs)+len(query.DisplayIDs)+len(query.ParentIDs) > 0:
		var parents []uint32 // display ids have no index of their own
		for _, displayID := range query.DisplayIDs {
			if parent, found := parentID(displayID); found {
				parents = append(parents, parent)
			}
		}
		where.and(`id IN (SELECT id FROM runs WHERE job_id`+inList+
			` UNION ALL SELECT id FROM runs WHERE parent_id`+inList+
			` UNION ALL SELECT id FROM runs WHERE parent_id`+inList+` AND display_id`+inList+`)`,
			list(query.JobIDs), list(query.ParentIDs), list(parents), list(query.DisplayIDs))
	case !query.Since.IsZero() && !query.EndedBefore.IsZero():
		where.and(`id IN (SELECT id FROM runs INDEXED BY runs_by_end WHERE ended >= ? AND ended < ?
			UNION ALL SELECT id FROM runs INDEXED BY runs_by_end WHERE ended IS NULL)`, query.Since.Unix(), query.EndedBefore.Unix())
	case query.After == 0 && !query.Since.IsZero():
		// Start at the first match instead of reading the years before it.
		where = conditions{}
		where.and(`id >= (SELECT min(id) FROM (SELECT id FROM runs INDEXED BY runs_by_end WHERE ended >= ?
			UNION ALL SELECT id FROM runs INDEXED BY runs_by_end WHERE ended IS NULL))`, query.Since.Unix())
	}
	if !query.Since.IsZero() {
		where.and(`+ended IS NULL OR +ended >= ?`, query.Since.Unix())
	}
	if !query.Until.IsZero() {
		where.and(`started < ?`, float64(query.Until.UnixMilli())/1000)
	}
	if !query.EndedBefore.IsZero() {
		where.and(`+ended IS NULL OR +ended < ?`, query.EndedBefore.Unix())
	}
	if len(query.Users) > 0 {
		where.and(`user`+inList, list(query.Users))
	}
	if len(query.Accounts) > 0 {
		where.and(`account`+inList, list(query.Accounts))
	}
	if !visible.All {
		where.and(`uid = ? OR account`+inList, visible.UID, list(visible.Accounts))
	}
	return where
}
