package roster

import (
	"maps"
	"sync"

	"cotenant/agent/share"
)

// Tally keeps a card's share.Harm. Its lock is held across nothing else.
type Tally struct {
	mu   sync.Mutex
	harm share.Harm
}

// Update changes the counts.
func (t *Tally) Update(change func(*share.Harm)) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.harm.Noted == nil {
		t.harm.Noted = map[share.NoteKind]int64{}
	}
	change(&t.harm)
}

// Read returns a copy of the counts.
func (t *Tally) Read() (counts *share.Harm) {
	t.Update(func(harm *share.Harm) {
		counts = new(*harm)
		counts.Noted = maps.Clone(harm.Noted)
	})
	return counts
}

// CountHarm changes the counts of the job's first card.
func (j *Job) CountHarm(change func(*share.Harm)) { j.Card().Harm.Update(change) }
