package db

import (
	"database/sql"
	"math/rand/v2"
	"os"
	"path/filepath"
	"testing"
	"time"

	"cotenant/agent/config"
	"cotenant/agent/share"
	"cotenant/db/dbtest"
)

const busyJobs = 56

// BenchmarkYear fills a database with a year of a busy node under the default retention.
func BenchmarkYear(b *testing.B) {
	for b.Loop() {
		path := filepath.Join(b.TempDir(), "year.db")
		d := openAt(b, path)
		const runs = 100_000
		fill(b, d, 1, runs)
		keep := config.Defaults().Retention
		limits := Limits{Samples: keep.Samples, Rollups: keep.Rollups, Runs: keep.Runs, Bytes: int64(keep.MaxSize)}
		now := dbtest.Epoch.Add(runs * dbtest.Spacing)
		random := rand.New(rand.NewPCG(1, 1))
		keys := lastKeys(runs)
		// One sample for each older step makes the same rollups as 300 would.
		for at := now.Add(-keep.Rollups - time.Hour); at.Before(now); {
			step := time.Second
			if now.Sub(at) > keep.Samples+2*rollupStep {
				step = rollupStep
			}
			at = at.Add(step)
			must(b, d.AddSamples(b.Context(), samplesAt(random, keys, at)))
			if at.Unix()%60 == 0 || step == rollupStep {
				_, err := d.Prune(b.Context(), at, limits)
				must(b, err)
			}
		}
		var bytes int64
		for _, suffix := range []string{"", "-wal", "-shm"} {
			info, err := os.Stat(path + suffix)
			must(b, err)
			bytes += info.Size()
		}
		b.ReportMetric(float64(bytes)/float64(share.MiB), "MiB")
	}
}

// BenchmarkWrites measures the agent's regular writes for a full node.
func BenchmarkWrites(b *testing.B) {
	d := openAt(b, filepath.Join(b.TempDir(), "writes.db"))
	var runs []share.Run
	for id := range uint32(busyJobs) {
		runs = append(runs, saveOpen(b, d, id+1))
	}
	b.Run("AddSamples", func(b *testing.B) {
		random, keys, at := rand.New(rand.NewPCG(1, 1)), lastKeys(busyJobs), dbtest.Epoch
		for b.Loop() {
			at = at.Add(time.Second)
			must(b, d.AddSamples(b.Context(), samplesAt(random, keys, at)))
		}
	})
	b.Run("SaveUsage", func(b *testing.B) {
		for b.Loop() {
			must(b, d.SaveUsage(b.Context(), runs))
		}
	})
	b.Run("SaveRun", func(b *testing.B) {
		for b.Loop() {
			must(b, d.SaveRun(b.Context(), &runs[0]))
		}
	})
}

// fill stores delivered runs, many to a transaction.
func fill(t testing.TB, d *DB, first, last uint32) {
	const batch = 500
	for from := first; from <= last; from += batch {
		must(t, d.write(t.Context(), unsynced, func(tx *sql.Tx) error {
			for id := from; id < from+batch && id <= last; id++ {
				if err := putRun(tx, new(dbtest.Run(id))); err != nil {
					return err
				}
			}
			_, err := tx.Exec(`DELETE FROM outbox`)
			return err
		}))
	}
}

func lastKeys(last uint32) []share.Key {
	var keys []share.Key
	for id := last - busyJobs + 1; id <= last; id++ {
		keys = append(keys, dbtest.Run(id).Key)
	}
	return keys
}

func samplesAt(random *rand.Rand, keys []share.Key, at time.Time) map[share.Key]share.Sample {
	samples := map[share.Key]share.Sample{}
	for _, key := range keys {
		samples[key] = dbtest.Sample(random, at, 1, 0.125)
	}
	return samples
}
