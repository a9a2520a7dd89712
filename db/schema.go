package db

import (
	"context"
	"database/sql"
	"embed"
	"fmt"
	"io/fs"
	"sync"

	"github.com/pressly/goose/v3"
)

//go:embed migrations/*.sql
var migrations embed.FS

func migrate(ctx context.Context, writer *sql.DB) error {
	files, err := fs.Sub(migrations, "migrations")
	if err != nil {
		return err
	}
	provider, err := goose.NewProvider(goose.DialectSQLite3, writer, files)
	if err != nil {
		return err
	}
	current, known, err := provider.GetVersions(ctx)
	if err != nil {
		return asDamage(err)
	}
	if current > known {
		return fmt.Errorf("a newer cotenant wrote it (schema %d; this release knows up to %d): "+
			"install that release again, or move the file away to start with no history", current, known)
	}
	_, err = provider.Up(ctx)
	if current == 0 {
		return asDamage(err)
	}
	return err
}

// checkSchema finds the damage that SQLite takes for another schema, such as a changed letter in a
// column's name. Views and indexes that an admin has added are let be.
func checkSchema(ctx context.Context, writer *sql.DB) error {
	want, err := soundSchema()
	if err != nil {
		return err
	}
	got, err := readSchema(ctx, writer)
	if err != nil {
		return asDamage(err)
	}
	for name, definition := range want {
		if got[name] != definition {
			return fmt.Errorf("%w: the definition of %s has changed", errDamagedRow, name)
		}
	}
	return nil
}

// soundSchema is what the migrations make, without goose's own table, whose text is not ours to fix.
var soundSchema = sync.OnceValues(func() (map[string]string, error) {
	scratch, err := sql.Open("sqlite3", ":memory:")
	if err != nil {
		return nil, err
	}
	defer scratch.Close()
	scratch.SetMaxOpenConns(1) // Each connection would have a database of its own.
	if err := migrate(context.Background(), scratch); err != nil {
		return nil, err
	}
	schema, err := readSchema(context.Background(), scratch)
	delete(schema, goose.DefaultTablename)
	return schema, err
})

// readSchema gives the statement that defines each table and index.
func readSchema(ctx context.Context, db *sql.DB) (map[string]string, error) {
	rows, err := db.QueryContext(ctx, `SELECT name, sql FROM sqlite_schema WHERE sql IS NOT NULL`)
	if err != nil {
		return nil, err
	}
	defer rows.Close()
	schema := map[string]string{}
	for rows.Next() {
		var name, definition string
		if err := rows.Scan(&name, &definition); err != nil {
			return nil, err
		}
		schema[name] = definition
	}
	return schema, rows.Err()
}
