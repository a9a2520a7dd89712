package recorder

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	logtest "github.com/sirupsen/logrus/hooks/test"

	"cotenant/agent/config"
	"cotenant/agent/internal/roster"
	"cotenant/agent/share"
)

const busyTimeout = 10 * time.Second

// lockedStore fails each write as SQLite does while another program holds its lock.
type lockedStore struct {
	Store
	unlocked atomic.Bool
	saved    []uint32
}

func (s *lockedStore) SaveRun(_ context.Context, run *share.Run) error {
	if !s.unlocked.Load() {
		time.Sleep(busyTimeout)
		return errors.New("database is locked")
	}
	s.saved = append(s.saved, run.JobID)
	return nil
}

func TestTriesAtALockedDatabaseDoNotPileUp(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const jobs = 100
		log, _ := logtest.NewNullLogger()
		node, store := roster.New("test", "", nil, config.Defaults(), log), new(lockedStore)
		r := New(node, store, func() {})
		for id := range uint32(jobs) {
			r.Queue(share.Run{Job: share.Job{Key: share.Key{JobID: id}}})
			began := time.Now()
			if r.Flush(t.Context()); time.Since(began) > saveWait {
				t.Fatalf("job %d waited %v", id, time.Since(began))
			}
		}
		began := time.Now()
		if node.Tasks.Wait(); time.Since(began) > 2*busyTimeout {
			t.Errorf("the agent takes %v to stop", time.Since(began))
		}

		store.unlocked.Store(true)
		r.Flush(t.Context())
		if len(store.saved) != jobs || store.saved[jobs-1] != jobs-1 {
			t.Error(store.saved)
		}
	})
}
