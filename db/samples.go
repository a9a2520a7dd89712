package db

import (
	"context"
	"database/sql"
	"fmt"
	"time"

	"cotenant/agent/share"
)

// AddSamples stores a sample for each run, without fsync. Those of a run that was never saved are dropped.
func (d *DB) AddSamples(ctx context.Context, samples map[share.Key]share.Sample) error {
	if len(samples) == 0 {
		return nil
	}
	err := d.write(ctx, unsynced, func(tx *sql.Tx) error {
		insert, err := tx.Prepare(`INSERT OR REPLACE INTO samples SELECT ?, id, ?, ?, ?, ?, ?, ?, ? FROM runs WHERE ` + byKey)
		if err != nil {
			return err
		}
		defer insert.Close()
		for key, s := range samples {
			values := []any{s.Time.UnixMilli(), s.Seconds, s.GPUBusy, s.GPUUsed, s.GPUMemory, s.Watts, s.CPUCores, s.RSS}
			if _, err := insert.Exec(append(values, keyArgs(key)...)...); err != nil {
				return err
			}
		}
		return nil
	})
	if err != nil {
		return fmt.Errorf("save samples: %w", err)
	}
	return nil
}

// Samples returns what is kept of a run's samples, in order of time: first those that were rolled up.
func (d *DB) Samples(ctx context.Context, key share.Key) ([]share.Sample, error) {
	samples, err := collect(ctx, d, `
		SELECT time_ms, seconds, gpu_busy, gpu_used, gpu_memory, watts, cpu_cores, rss
		FROM (SELECT * FROM rollups UNION ALL SELECT * FROM samples)
		WHERE run = (SELECT id FROM runs WHERE `+byKey+`) ORDER BY time_ms`, keyArgs(key), func(rows *sql.Rows, s *share.Sample) error {
		var millis int64
		err := rows.Scan(&millis, &s.Seconds, &s.GPUBusy, &s.GPUUsed, &s.GPUMemory, &s.Watts, &s.CPUCores, &s.RSS)
		s.Time = time.UnixMilli(millis)
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("read the samples of job %d: %w", key.JobID, err)
	}
	return samples, nil
}
