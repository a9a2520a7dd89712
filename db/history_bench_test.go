package db

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"math"
	"path/filepath"
	"strconv"
	"testing"
	"time"

	"cotenant/agent/api"
	"cotenant/agent/share"
	"cotenant/cmd/fleet/fleettest"
	"cotenant/db/dbtest"
)

// BenchmarkHistory runs the built commands on a node with no slurmdbd. This process serves the
// database on the agent's socket.
func BenchmarkHistory(b *testing.B) {
	for _, runs := range []int{100_000, 1_000_000} {
		b.Run(fmt.Sprint(runs), func(b *testing.B) {
			d := openAt(b, filepath.Join(b.TempDir(), "history.db"))
			fillWithCopies(b, d, runs)
			fleettest.NewHost(b).Serve("n1", func(ctx context.Context, _ api.Caller, request api.Request) (api.Reply, error) {
				if request.Op == api.Status {
					return api.Reply{Status: &share.Status{Node: "n1"}}, nil
				}
				page, err := d.Runs(ctx, request.Query, everyone)
				return api.Reply{Runs: &page}, err
			})
			b.Run("report", func(b *testing.B) {
				fleettest.Time(b, "../bin/cotenant", fmt.Sprint("Job ", runs/2), "report", fmt.Sprint(runs/2))
			})
			b.Run("summary", func(b *testing.B) {
				fleettest.Time(b, "../bin/cotenant", fmt.Sprintf(`"jobs": %d,`, runs), "summary", "-S", "2026-01-01", "--json")
			})
			b.Run("jobs", func(b *testing.B) {
				fleettest.Time(b, "../bin/cotenant", fmt.Sprintln(runs), "jobs", "-a", "-S", "2026-01-01", "-P", "-o", "JobID")
			})
			b.Run("upkeep", func(b *testing.B) { // what the agent does at its start, and each minute
				for b.Loop() {
					_, openErr := d.OpenRuns(b.Context())
					_, pruneErr := d.Prune(b.Context(), dbtest.Epoch, Limits{Bytes: math.MaxInt64})
					must(b, errors.Join(openErr, pruneErr))
				}
				size, err := d.Size(b.Context())
				must(b, err)
				b.ReportMetric(float64(size)/float64(share.MiB), "file-MiB")
			})
		})
	}
}

// fillWithCopies repeats a few runs under new ids and times, which is far quicker than making each one up.
func fillWithCopies(b *testing.B, d *DB, total int) {
	const distinct = 2000
	fill(b, d, 1, distinct)
	var originals []share.Run
	for id := range uint32(distinct) {
		brief, _ := split(new(dbtest.Run(id + 1)))
		originals = append(originals, brief)
	}
	for offset := distinct; offset < total; offset += distinct {
		later := time.Duration(offset) * dbtest.Spacing
		must(b, d.write(b.Context(), unsynced, func(tx *sql.Tx) error {
			insert, err := tx.Prepare(`INSERT INTO runs VALUES (?1, ?2, ?1, 0, ?3, ?4, ?5, ?1, ?6, ?7, ?8, ?9)`)
			must(b, err)
			defer insert.Close()
			for _, run := range originals {
				run.JobID += uint32(offset)
				run.DisplayID = strconv.Itoa(int(run.JobID))
				run.Submit, run.Start, run.End = run.Submit.Add(later), run.Start.Add(later), new(run.End.Add(later))
				brief, err := briefCodec.Marshal(&run)
				must(b, err)
				_, err = insert.Exec(run.JobID, run.Cluster, run.Start.Unix(), run.End.Unix(), run.DisplayID, run.UID, run.User, run.Account, brief)
				must(b, err)
			}
			_, err = tx.Exec(`INSERT INTO details SELECT run + ?, detail FROM details WHERE run <= ?`, offset, distinct)
			return err
		}))
	}
}
