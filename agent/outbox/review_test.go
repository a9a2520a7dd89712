package outbox

import (
	"bytes"
	"errors"
	"strings"
	"testing"
	"time"

	"cotenant/agent/share"
	"cotenant/agent/summary"
	"cotenant/db/dbtest"
)

// restart is what slurmctld's start does to a job that it still has.
func (l *ledger) restart(run share.Run) {
	l.slurmctld.Started, l.away, l.newest(run.DisplayID).Comment = l.now, nil, "ticket=7"
}

func (n *node) wantDelivered(t *testing.T, count int) {
	t.Helper()
	if backlog, err := n.Store.Backlog(t.Context()); err != nil || backlog.Delivered != count {
		t.Fatalf("the backlog is %+v, %v; want %d delivered", backlog, err, count)
	}
}

func TestASummaryThatARestartErasesComesBack(t *testing.T) {
	for name, c := range map[string]struct {
		displayID string
		prepare   func(*ledger)
		after     time.Duration
	}{
		"soon after the end":       {"1", func(*ledger) {}, time.Minute},
		"after a long outage":      {"1", func(l *ledger) { l.away = errors.New("no answer") }, 5 * time.Hour},
		"with a long MinJobAge":    {"1", func(l *ledger) { l.slurmctld.MinJobAge = 24 * time.Hour }, 5 * time.Hour},
		"with no purge":            {"1", func(l *ledger) { l.slurmctld.MinJobAge = 0 }, 5 * time.Hour},
		"an array that still runs": {"1_9", func(l *ledger) { l.kept = 1 }, 5 * time.Hour},
		"a heterogeneous job":      {"1+0", func(l *ledger) { l.kept = 1 }, 5 * time.Hour},
	} {
		t.Run(name, func(t *testing.T) {
			run := dbtest.Run(1)
			run.DisplayID = c.displayID
			l := newLedger(run)
			l.complete(run).Comment = "ticket=7"
			c.prepare(l)
			n := l.node(t, run)
			l.pass(t, c.after, n)
			n.wantBacklog(t, 0, 0)
			l.restart(run)
			l.pass(t, reviewInterval+time.Minute, n)
			if got := l.newest(run.DisplayID).Comment; got != "ticket=7 "+summary.Encode(run) {
				t.Fatalf("the record holds %q", got)
			}

			l.kept, l.slurmctld.MinJobAge = 0, 5*time.Minute
			l.pass(t, 2*reviewInterval, n)
			n.wantDelivered(t, 0)
		})
	}
}

func TestOneReviewServesAllOfANodesJobs(t *testing.T) {
	var runs []share.Run
	l := newLedger(dbtest.Run(1))
	for id := range uint32(50) {
		run := dbtest.Run(id + 1)
		run.End = new(l.now)
		l.complete(run)
		runs = append(runs, run)
	}
	n := l.node(t, runs...)
	l.pass(t, time.Minute, n)
	l.reads = 0
	l.pass(t, time.Hour, n)
	if n.wantDelivered(t, 0); l.reads != 1 || l.asked != 1 {
		t.Errorf("%d reads and %d calls to slurmctld", l.reads, l.asked)
	}
}

func TestAJobRequeuedAfterDeliveryGetsNoSecondCopy(t *testing.T) {
	run := dbtest.Run(1)
	l := newLedger(run)
	l.complete(run)
	n := l.node(t, run)
	l.pass(t, time.Minute, n)
	l.complete(run)
	l.pass(t, time.Hour, n)
	if n.wantDelivered(t, 0); l.writes != 1 {
		t.Errorf("%d writes", l.writes)
	}
}

func TestPullReviewsToo(t *testing.T) {
	run := dbtest.Run(1)
	run.End = new(time.Now().Add(-time.Hour))
	run.Start = run.End.Add(-time.Minute)
	l := newLedger(run)
	l.complete(run)
	n := l.node(t, run)
	pull := func() {
		var exported, receipts bytes.Buffer
		must(t, Export(t.Context(), n.Store, &exported))
		must(t, Deliver(t.Context(), l, "AdminComment", &exported, &receipts, func(line string) { t.Error(line) }))
		_, err := Acknowledge(t.Context(), n.Store, &receipts)
		must(t, err)
	}
	makeDue := func() {
		entries, err := n.Store.EntriesAfter(t.Context(), 0, 1)
		must(t, err)
		must(t, keepForReview(t.Context(), n.Store, entries[0], time.Now().Add(-reviewInterval)))
	}
	pull()
	pull()
	if n.wantDelivered(t, 1); l.reads != 2 || l.asked != 0 {
		t.Fatalf("%d reads and %d calls to slurmctld before a review was due", l.reads, l.asked)
	}
	l.restart(run)
	makeDue()
	pull()
	if n.wantDelivered(t, 1); !strings.HasPrefix(l.newest("1").Comment, "ticket=7 cotenant1(") {
		t.Fatalf("the record holds %q", l.newest("1").Comment)
	}
	makeDue()
	pull()
	n.wantDelivered(t, 0)
}
