package db

import (
	"bytes"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"cotenant/agent/share"
	"cotenant/db/dbtest"
)

const pageSize = 4096

// tables lists every row as text. It leaves out which of the two tables has a sample.
func tables(t testing.TB, d *DB) map[string]string {
	t.Helper()
	rows, err := collect(t.Context(), d, `
		SELECT 'runs ' || id, concat_ws(' ', cluster, job_id, restart, started, ended, display_id, parent_id, uid, user, account, hex(brief)) FROM runs
		UNION ALL SELECT 'details ' || run, hex(detail) FROM details
		UNION ALL SELECT 'outbox ' || run, concat_ws(' ', id, due_ms, attempts, seen, problem) FROM outbox
		UNION ALL SELECT 'samples ' || run || ' ' || time_ms, concat_ws(' ', seconds, gpu_busy, gpu_used, gpu_memory, watts, cpu_cores, rss)
			FROM (SELECT * FROM samples UNION ALL SELECT * FROM rollups)
		UNION ALL SELECT 'state ' || name, hex(value) FROM state`, nil,
		func(rows *sql.Rows, row *[2]string) error { return rows.Scan(&row[0], &row[1]) })
	must(t, err)
	all := map[string]string{}
	for _, row := range rows {
		all[row[0]] = row[1]
	}
	return all
}

// specimen is a database with every kind of page: interior, overflow and free ones too.
type specimen struct {
	file []byte
	rows map[string]string
}

func newSpecimen(t testing.TB) specimen {
	path, ctx, random := filepath.Join(t.TempDir(), "cotenant.db"), t.Context(), rand.New(rand.NewPCG(1, 1))
	d := openAt(t, path)
	var s specimen
	for id := range uint32(36) {
		run := dbtest.Run(id + 1)
		if id >= 33 {
			run.End = nil
		}
		if id == 30 { // details that do not compress, and need overflow pages
			run.Command = string(noise(2*pageSize, 1))
		}
		must(t, d.SaveRun(ctx, &run))
		for i := range time.Duration(8) {
			sample := dbtest.Sample(random, run.Start.Add(i*rollupStep), float64(1+299*(i%2)), 0.5)
			must(t, d.AddSamples(ctx, map[share.Key]share.Sample{run.Key: sample}))
		}
	}
	must(t, d.SaveState(ctx, "waiters", []byte("[]")))
	_, err := d.exec(ctx, unsynced, `INSERT INTO rollups SELECT * FROM samples WHERE seconds > 1;
		DELETE FROM samples WHERE seconds > 1 OR run <= 12; DELETE FROM rollups WHERE run <= 12; DELETE FROM runs WHERE id <= 12`)
	must(t, err)
	if _, free, err := d.usage(ctx); err != nil || free < 2*pageSize {
		t.Fatalf("%d bytes are free: %v", free, err)
	}
	s.rows = tables(t, d)
	must(t, d.Close())
	s.file, err = os.ReadFile(path)
	must(t, err)
	return s
}

func noise(size int, seed byte) []byte {
	bytes := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{seed}).Read(bytes)
	return bytes
}

func (s specimen) write(t testing.TB) string {
	path := filepath.Join(t.TempDir(), "cotenant.db")
	must(t, os.WriteFile(path, s.file, 0o600))
	return path
}

// overwrite goes through a file that stays open, since closing it would drop SQLite's locks.
func overwrite(t testing.TB, path string, page int, content []byte) {
	file, err := os.OpenFile(path, os.O_WRONLY, 0)
	must(t, err)
	t.Cleanup(func() { file.Close() })
	_, err = file.WriteAt(content, int64(page-1)*pageSize)
	must(t, err)
}

func openMending(t testing.TB, path string) (*DB, *[]Repair) {
	t.Helper()
	repairs := new([]Repair)
	d, err := OpenMending(path, func(repair Repair) { *repairs = append(*repairs, repair) })
	must(t, err)
	t.Cleanup(func() { d.Close() })
	return d, repairs
}

// wantWorking makes every kind of call that the agent makes. None adds, changes or drops a row of the specimen.
func wantWorking(t *testing.T, d *DB) {
	t.Helper()
	ctx, run := t.Context(), dbtest.Run(1000)
	run.End = nil
	const forever = 100 * 365 * 24 * time.Hour
	_, openErr := d.OpenRuns(ctx)
	_, stateErr := d.LoadState(ctx, "waiters")
	_, packedErr := d.Runs(ctx, share.Query{Brief: true, Packed: true}, everyone)
	_, runsErr := d.Runs(ctx, share.Query{}, everyone)
	_, parentErr := d.Runs(ctx, share.Query{ParentIDs: []uint32{20}}, everyone)
	_, dueErr := d.DueEntries(ctx, time.Now(), 100)
	_, backlogErr := d.Backlog(ctx)
	_, pruneErr := d.Prune(ctx, dbtest.Epoch, Limits{Samples: forever, Rollups: forever, Runs: forever, Bytes: 1 << 30})
	must(t, errors.Join(openErr, stateErr, packedErr, runsErr, parentErr, dueErr, backlogErr, pruneErr,
		d.SaveRun(ctx, &run), d.SaveUsage(ctx, []share.Run{run}), d.SaveState(ctx, "new", nil),
		d.AddSamples(ctx, map[share.Key]share.Sample{run.Key: {Time: run.Start}})))
	if page, err := d.Runs(ctx, share.Query{JobIDs: []uint32{1000}}, everyone); err != nil || len(page.Runs) != 1 {
		t.Fatalf("a new run is not stored: %v", err)
	}
}

// losses lists the specimen's rows that are gone or changed, without those that went with their run.
func (s specimen) losses(t *testing.T, d *DB) (lost []string) {
	t.Helper()
	now := tables(t, d)
	for key, was := range s.rows {
		words := strings.Fields(key)
		run := "runs " + words[1]
		if wentWithRun := key != run && s.rows[run] != "" && now[run] != s.rows[run]; now[key] != was && !wentWithRun {
			lost = append(lost, key)
		}
	}
	for id := 1; id <= 12; id++ {
		if _, back := now[fmt.Sprint("runs ", id)]; back {
			t.Errorf("the deleted run %d is back", id)
		}
	}
	return lost
}

// rowsOn is the most rows that a page can be blamed for: its cells if they are rows, or one for an overflow page.
func (s specimen) rowsOn(page int) int {
	const pointerMap, entrySize, firstOverflow, laterOverflow, free = 2, 5, 3, 4, 2
	if page <= pointerMap {
		return 0
	}
	content := s.file[(page-1)*pageSize:]
	switch s.file[(pointerMap-1)*pageSize+(page-pointerMap-1)*entrySize] {
	case firstOverflow, laterOverflow:
		return 1
	case free:
		return 0
	}
	if tableInterior := content[0] == 5; tableInterior {
		return 0
	}
	return int(content[3])<<8 | int(content[4])
}

func TestDamageToAnyPageCostsOnlyItsRows(t *testing.T) {
	s := newSpecimen(t)
	for name, damage := range map[string][]byte{"zeros": make([]byte, pageSize), "noise": noise(pageSize, 2)} {
		for _, running := range []bool{false, true} {
			t.Run(fmt.Sprintf("%s, running=%v", name, running), func(t *testing.T) {
				t.Parallel()
				blamed := map[string]int{}
				for page := 1; page <= len(s.file)/pageSize; page++ {
					path := s.write(t)
					if !running {
						overwrite(t, path, page, damage)
					}
					d, repairs := openMending(t, path)
					if running {
						overwrite(t, path, page, damage)
					}
					wantWorking(t, d)
					lost := s.losses(t, d)
					if len(lost) > s.rowsOn(page) || len(*repairs) > 1 {
						t.Errorf("page %d has %d rows, and cost %d repairs and %q", page, s.rowsOn(page), len(*repairs), lost)
					}
					for _, row := range lost {
						blamed[row]++
					}
					must(t, d.Close())
				}
				// Each row lies on one page. Only the long details also lie on overflow pages.
				for row := range s.rows {
					if blamed[row] != 1 && row != "details 31" {
						t.Errorf("%s was lost with %d pages", row, blamed[row])
					}
				}
			})
		}
	}
}

func TestDamageToAnyRowCostsOnlyThatRow(t *testing.T) {
	s := newSpecimen(t)
	for row := range s.rows {
		table, id, _ := strings.Cut(row, " ")
		change := map[string]string{"runs": "runs SET brief = %s WHERE id = ", "details": "details SET detail = %s WHERE run = "}[table]
		if change == "" { // the other tables have nothing to decode
			continue
		}
		column := strings.Fields(change)[2]
		damages := []string{`x'ff00ff'`, `unhex(substr(hex(` + column + `), 1, 200))`, `zeroblob(1)`}
		damage := damages[int(id[len(id)-1])%len(damages)]
		d, _ := openMending(t, s.write(t))
		_, err := d.exec(t.Context(), unsynced, "UPDATE "+fmt.Sprintf(change, damage)+id)
		must(t, err)
		wantWorking(t, d)
		if lost := s.losses(t, d); !slices.Equal(lost, []string{row}) {
			t.Errorf("%s as %s cost %q", row, damage, lost)
		}
		must(t, d.Close())
	}
}

func TestALostSchemaVersionCostsNothing(t *testing.T) {
	s := newSpecimen(t)
	for _, damage := range []string{"DELETE FROM goose_db_version", "DELETE FROM goose_db_version WHERE version_id = 1"} {
		path := s.write(t)
		d := openAt(t, path)
		_, err := d.exec(t.Context(), unsynced, damage)
		must(t, errors.Join(err, d.Close()))
		d, _ = openMending(t, path)
		wantWorking(t, d)
		if lost := s.losses(t, d); len(lost) > 0 {
			t.Errorf("%s cost %q", damage, lost)
		}
	}
}

// SQLite has no checksums, and takes most of these for a sound file with another header or schema.
func TestOneWrongBitInTheHeaderOrSchemaCostsNothing(t *testing.T) {
	s := newSpecimen(t)
	const writeVersion, readVersion, reservedBytes, schemaFormat, encoding = 18, 19, 20, 47, 59
	places := []int{writeVersion, readVersion, reservedBytes, schemaFormat, encoding}
	for _, word := range []string{"parent_id  INTEGER", "detail BLOB", "gpu_busy", "due_ms", "value BLOB", "job_id, restart", "version_id"} {
		places = append(places, bytes.Index(s.file, []byte(word)))
	}
	for _, at := range places {
		t.Run(fmt.Sprint(at), func(t *testing.T) {
			damaged := specimen{file: slices.Clone(s.file)}
			damaged.file[at] ^= 4
			d, _ := openMending(t, damaged.write(t))
			wantWorking(t, d)
			if lost := s.losses(t, d); len(lost) > 0 {
				t.Errorf("it cost %q", lost)
			}
		})
	}
}

func TestAnAdminsOwnViewIsNoDamage(t *testing.T) {
	path := filepath.Join(t.TempDir(), "cotenant.db")
	d := openAt(t, path)
	_, err := d.exec(t.Context(), unsynced, `CREATE VIEW mine AS SELECT user FROM runs; CREATE INDEX by_user ON runs (user)`)
	must(t, errors.Join(err, d.Close()))
	if _, repairs := openMending(t, path); len(*repairs) > 0 {
		t.Errorf("%+v", *repairs)
	}
}

// A killed agent leaves its last commits in the log alone.
func TestTheLogIsSalvagedToo(t *testing.T) {
	s := newSpecimen(t)
	first := s.write(t)
	late := saveOpen(t, openAt(t, first), 500)
	path := s.write(t)
	log, err := os.ReadFile(first + "-wal")
	must(t, errors.Join(err, os.WriteFile(path+"-wal", log, 0o600)))
	overwrite(t, path, 1, noise(pageSize, 3))

	runs, err := rebuild(path, path+".damaged")
	open, openErr := openAt(t, path).OpenRuns(t.Context())
	if runs != 25 || errors.Join(err, openErr) != nil || open[len(open)-1].JobID != late.JobID {
		t.Errorf("%d runs, %d open: %v", runs, len(open), errors.Join(err, openErr))
	}
}

func TestCallersThatMeetDamageTogetherMendItOnce(t *testing.T) {
	path := newSpecimen(t).write(t)
	d, repairs := openMending(t, path)
	_, err := d.exec(t.Context(), unsynced, `UPDATE details SET detail = x'00' WHERE run = 36`)
	must(t, err)
	var callers sync.WaitGroup
	for range 8 {
		callers.Go(func() {
			if open, err := d.OpenRuns(t.Context()); err != nil || len(open) != 3 || open[2].Allocations[0].ComputeLimit == 0 {
				t.Errorf("%d open runs: %v", len(open), err)
			}
		})
	}
	callers.Wait()
	if len(*repairs) != 1 || (*repairs)[0].Runs != 24 {
		t.Fatalf("%+v", *repairs)
	}
	if kept, err := os.ReadFile((*repairs)[0].KeptAs); err != nil || !bytes.HasPrefix(kept, []byte("SQLite")) {
		t.Errorf("the damaged file is not kept: %v", err)
	}
}

func TestWhileItCannotBeMendedTheRestIsServed(t *testing.T) {
	path := newSpecimen(t).write(t)
	must(t, os.MkdirAll(path+".mending/in-the-way", 0o700))
	d, repairs := openMending(t, path)
	_, err := d.exec(t.Context(), unsynced, `UPDATE runs SET brief = x'00' WHERE id = 34`)
	must(t, err)
	for range 2 {
		if open, err := d.OpenRuns(t.Context()); !IsDamaged(err) || len(open) != 2 {
			t.Errorf("%d open runs: %v", len(open), err)
		}
	}
	saveOpen(t, d, 500)
	if len(*repairs) != 1 || (*repairs)[0].Err == nil {
		t.Errorf("%+v", *repairs)
	}
}

func FuzzSalvage(f *testing.F) {
	s := newSpecimen(f)
	for page := range 8 {
		f.Add(uint32(page*5*pageSize+3), noise(40, byte(page)))
	}
	f.Fuzz(func(t *testing.T, at uint32, damage []byte) {
		damaged := specimen{file: slices.Clone(s.file)}
		copy(damaged.file[int(at)%len(s.file):], damage)
		d := openNew(t)
		_, err := d.salvage(context.Background(), damaged.write(t))
		must(t, err)
		_, err = d.Runs(t.Context(), share.Query{}, everyone)
		must(t, err)
	})
}

func BenchmarkMend(b *testing.B) {
	const runs, samples = 20_000, 200_000
	path := filepath.Join(b.TempDir(), "cotenant.db")
	d := openAt(b, path)
	must(b, d.write(b.Context(), unsynced, func(tx *sql.Tx) (err error) {
		for id := uint32(1); id <= runs && err == nil; id++ {
			err = putRun(tx, new(dbtest.Run(id)))
		}
		return err
	}))
	_, err := d.exec(b.Context(), unsynced, `WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < ?)
		INSERT INTO samples SELECT i * 1000, 1, 1, 0.51, 0.13, 1e9, 80.5, 1.1, 1e9 FROM n`, samples)
	size, sizeErr := d.Size(b.Context())
	must(b, errors.Join(err, sizeErr, d.Close()))
	b.SetBytes(size)
	for b.Loop() {
		_, err := rebuild(path, path+".damaged")
		must(b, err)
	}
}
