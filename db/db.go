// Package db keeps one node's runs, samples and outbox in SQLite on local disk. What SaveRun and
// SaveState acknowledge survives a power failure; samples and usage survive a crash of the agent.
package db

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"io/fs"
	"net/url"
	"os"
	"path/filepath"
	"sync"

	_ "github.com/mattn/go-sqlite3" // the driver
)

const maxReaders = 4

// DB is an open database. It is safe for concurrent use, and readers never hold up the writer.
type DB struct {
	path   string
	mender *mender // nil unless the database mends itself

	// mu is held for reading during each call, and for writing while the file is replaced.
	mu      sync.RWMutex
	writer  *sql.DB // one connection, so that writers queue here instead of polling SQLite's lock
	readers *sql.DB
	closed  bool
	broken  error // the damage that keeps the file from being opened again
	repairs int
}

// Open opens the database, creating it and its folder if need be, and brings its schema up to date.
func Open(path string) (*DB, error) {
	d := &DB{path: path}
	if err := d.connect(context.Background()); err != nil {
		return nil, fmt.Errorf("open the database %s: %w", path, explainDamage(err))
	}
	return d, nil
}

func (d *DB) connect(ctx context.Context) error {
	path, err := filepath.Abs(d.path)
	if err != nil {
		return err
	}
	if err := createPrivately(path); err != nil {
		return err
	}
	const writerOptions = "&_auto_vacuum=incremental&_journal_mode=WAL&_txlock=immediate&_stmt_cache_size=32"
	source := (&url.URL{Scheme: "file", Path: path}).String() + "?_busy_timeout=10000&_foreign_keys=on"
	if d.writer, err = sql.Open("sqlite3", source+writerOptions); err != nil {
		return err
	}
	if d.readers, err = sql.Open("sqlite3", source+"&_query_only=on"); err != nil {
		return errors.Join(err, d.writer.Close())
	}
	d.writer.SetMaxOpenConns(1)
	d.readers.SetMaxOpenConns(maxReaders)
	if err = migrate(ctx, d.writer); err == nil {
		err = checkSchema(ctx, d.writer)
	}
	if err != nil {
		return errors.Join(err, d.disconnect())
	}
	return nil
}

func (d *DB) disconnect() error { return errors.Join(d.readers.Close(), d.writer.Close()) }

// createPrivately makes the file before SQLite does, which gives its WAL the same mode.
func createPrivately(path string) error {
	dir := filepath.Dir(path)
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return err
	}
	if err := CheckLocal(dir); err != nil {
		return err
	}
	// Never open a file that exists: closing it would drop this process's SQLite locks on it.
	file, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE|os.O_EXCL, 0o600)
	if errors.Is(err, fs.ErrExist) {
		if info, err := os.Stat(path); err == nil && info.IsDir() {
			return errors.New("it is a folder: move it away")
		}
		return os.Chmod(path, 0o600)
	}
	if err != nil {
		return err
	}
	return file.Close()
}

// Close closes the database.
func (d *DB) Close() error {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.closed = true
	return d.disconnect()
}

// A durability is SQLite's synchronous setting for one transaction.
type durability string

const (
	synced   durability = "FULL"
	unsynced durability = "NORMAL" // in WAL mode, a commit without fsync
)

// write makes a change in one transaction. It calls change again if the database had to be mended.
func (d *DB) write(ctx context.Context, level durability, change func(*sql.Tx) error) error {
	return d.use(func() error { return d.transact(ctx, level, change) })
}

func (d *DB) transact(ctx context.Context, level durability, change func(*sql.Tx) error) error {
	conn, err := d.writer.Conn(ctx)
	if err != nil {
		return err
	}
	defer conn.Close()
	if _, err := conn.ExecContext(ctx, "PRAGMA synchronous = "+string(level)); err != nil {
		return err
	}
	tx, err := conn.BeginTx(ctx, nil)
	if err != nil {
		return err
	}
	if err := change(tx); err != nil {
		_ = tx.Rollback() // SQLite may have rolled back already
		return err
	}
	return tx.Commit()
}

// exec writes with one statement and returns how many rows it changed.
func (d *DB) exec(ctx context.Context, level durability, statement string, args ...any) (changed int64, err error) {
	err = d.write(ctx, level, func(tx *sql.Tx) error {
		result, err := tx.Exec(statement, args...)
		if err == nil {
			changed, err = result.RowsAffected()
		}
		return err
	})
	return changed, err
}

// queryRow reads one row into the given values.
func (d *DB) queryRow(ctx context.Context, query string, args []any, into ...any) error {
	return d.use(func() error { return d.readers.QueryRowContext(ctx, query, args...).Scan(into...) })
}

// collect reads every row of a query. With an error it returns those that it could read.
func collect[T any](ctx context.Context, d *DB, query string, args []any, read func(*sql.Rows, *T) error) ([]T, error) {
	var all []T
	err := d.use(func() error {
		all = nil
		return d.each(ctx, query, args, func(rows *sql.Rows) error {
			var item T
			err := read(rows, &item)
			if err == nil {
				all = append(all, item)
			}
			return err
		})
	})
	return all, err
}

// each calls visit for every row of a query. A row that visit cannot read is damaged: the others are
// still visited. The caller is within use.
func (d *DB) each(ctx context.Context, query string, args []any, visit func(*sql.Rows) error) error {
	// With a context that can end, the driver starts a goroutine for every row.
	rows, err := d.readers.QueryContext(context.WithoutCancel(ctx), query, args...)
	if err != nil {
		return err
	}
	defer rows.Close()
	var damage error
	for ctx.Err() == nil && rows.Next() {
		if err := visit(rows); err != nil {
			damage = fmt.Errorf("%w: %w", errDamagedRow, err)
		}
	}
	return errors.Join(damage, rows.Err(), ctx.Err())
}

// LoadState returns what SaveState stored under this name, or nil.
func (d *DB) LoadState(ctx context.Context, name string) ([]byte, error) {
	var value []byte
	err := d.queryRow(ctx, `SELECT value FROM state WHERE name = ?`, []any{name}, &value)
	if err != nil && !errors.Is(err, sql.ErrNoRows) {
		return nil, fmt.Errorf("load the state of %s: %w", name, err)
	}
	return value, nil
}

// SaveState stores a value durably.
func (d *DB) SaveState(ctx context.Context, name string, value []byte) error {
	if _, err := d.exec(ctx, synced, `INSERT OR REPLACE INTO state VALUES (?, coalesce(?, x''))`, name, value); err != nil {
		return fmt.Errorf("save the state of %s: %w", name, err)
	}
	return nil
}
