package waitroom

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/sirupsen/logrus"

	"cotenant/agent/slurm"
)

const (
	returnsState = "waiters"
	// headStart is how long a job that was let go has the room to itself, before the next is moved.
	headStart = 3 * time.Second
)

// Store keeps the jobs that were sent back across a restart.
type Store interface {
	LoadState(ctx context.Context, name string) ([]byte, error)
	SaveState(ctx context.Context, name string, value []byte) error
}

// returned is a job that we have sent back to the queue, for as long as a change to it is to be made
// or taken back. Its JSON is stored.
type returned struct {
	JobID uint32    `json:"job_id"`
	Job   slurm.Job `json:"job"`   // as it was when it went back
	Slept time.Time `json:"slept"` // when that was
	Woken time.Time `json:"woken"` // when it was put back in its place; zero before that

	Shards   int    `json:"shards"`             // the count that it asked for
	Padded   int    `json:"padded"`             // the count that we ask of Slurm instead, or 0
	Excluded bool   `json:"excluded"`           // This node is in its ExcNodeList, or is to be.
	Stays    bool   `json:"stays"`              // No other node took it.
	Stranded bool   `json:"stranded,omitempty"` // It serves Slurm's pause, unless its card is mended first.
	GPU      string `json:"gpu"`                // that card
	Rival    uint32 `json:"rival,omitempty"`    // or unless this job, which has its card, ends first

	// Only the first release wrote these. Bounces marks its records.
	Type       string    `json:"type"`
	Since      time.Time `json:"since"`
	Bounces    int       `json:"bounces"`
	Unpaddable bool      `json:"unpaddable"`

	next   time.Time // when to look at it again, if nothing is due sooner
	failed bool      // The last look ended in an error.
}

// returns is the stored list of those jobs. A job's lock orders the changes to its record.
type returns struct {
	store Store
	log   logrus.FieldLogger

	saving sync.Mutex // is held while the list is written, and comes before mu
	saved  []byte

	mu      sync.Mutex
	records []returned
}

func loadReturns(ctx context.Context, store Store, log logrus.FieldLogger) *returns {
	s := &returns{store: store, log: log}
	if err := s.load(ctx); err != nil {
		log.WithError(err).Error("jobs that were sent back to the queue cannot be read, so Slurm restarts them after its pause")
	}
	return s
}

func (s *returns) load(ctx context.Context) error {
	text, err := s.store.LoadState(ctx, returnsState)
	if err != nil || text == nil {
		return err
	}
	var stored []json.RawMessage
	if err := json.Unmarshal(text, &stored); err != nil {
		return err
	}
	var problems []error
	for _, record := range stored {
		var r returned
		if err := json.Unmarshal(record, &r); err != nil || len(r.Job.GPUs) == 0 {
			problems = append(problems, fmt.Errorf("the record %.60q is damaged", record))
			continue
		}
		s.records = append(s.records, r)
	}
	return errors.Join(problems...)
}

func (s *returns) list() []returned {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Clone(s.records)
}

func (s *returns) get(id uint32) (returned, bool) {
	for _, r := range s.list() {
		if r.JobID == id {
			return r, true
		}
	}
	return returned{}, false
}

// oneIsMoving tells whether a job is on its way to room that another would otherwise be sent to as well.
func (s *returns) oneIsMoving() bool {
	return slices.ContainsFunc(s.list(), func(r returned) bool {
		return !r.Stranded && time.Since(r.Slept) < slurm.RestartGap+headStart
	})
}

func (s *returns) put(ctx context.Context, r returned) { s.replace(ctx, r.JobID, r) }

func (s *returns) drop(ctx context.Context, id uint32) { s.replace(ctx, id) }

func (s *returns) replace(ctx context.Context, id uint32, with ...returned) {
	s.saving.Lock()
	defer s.saving.Unlock()
	s.mu.Lock()
	s.records = append(slices.DeleteFunc(s.records, func(r returned) bool { return r.JobID == id }), with...)
	slices.SortFunc(s.records, func(a, b returned) int { return a.Slept.Compare(b.Slept) })
	text, err := json.Marshal(s.records)
	s.mu.Unlock()
	if err == nil && !bytes.Equal(text, s.saved) {
		err = s.store.SaveState(ctx, returnsState, text)
	}
	if err == nil {
		s.saved = text
	} else if ctx.Err() == nil {
		s.log.WithError(err).Error("the jobs that were sent back to the queue were not stored")
	}
}
