package outbox

import (
	"context"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/sirupsen/logrus/hooks/test"

	"cotenant/agent/config"
	"cotenant/agent/share"
	"cotenant/agent/slurm"
	"cotenant/agent/summary"
	"cotenant/db"
)

// ledger stands in for slurmdbd, with a clock. sandbox/e2e holds the same cases against the real one.
type ledger struct {
	now           time.Time
	records       []slurm.CommentRecord
	other         map[string]string // the fields other than AdminComment, by display id
	down          error
	reads, writes int
	beforeWrite   func()

	slurmctld slurm.Controller
	away      error  // while slurmctld is down
	kept      uint32 // a job that it has, however old
	asked     int    // calls to it
}

func (l *ledger) Controller(context.Context) (slurm.Controller, error) {
	l.asked++
	return l.slurmctld, l.away
}

func (l *ledger) Remembers(_ context.Context, jobID uint32) (bool, error) {
	l.asked++
	return jobID == l.kept, l.away
}

func (l *ledger) Comments(_ context.Context, field slurm.CommentField, ids []string) ([]slurm.CommentRecord, error) {
	l.reads++
	var found []slurm.CommentRecord
	for _, record := range l.records {
		if field.Name != "AdminComment" {
			record.Comment = l.other[record.DisplayID]
		}
		if slices.Contains(ids, record.DisplayID) {
			found = append(found, record)
		}
	}
	return found, l.down
}

func (l *ledger) SetComment(_ context.Context, field slurm.CommentField, id, text string) error {
	if hook := l.beforeWrite; hook != nil {
		l.beforeWrite = nil
		hook()
	}
	l.writes++
	if field.Name == "AdminComment" {
		l.newest(id).Comment = text
	} else {
		l.other[id] = text
	}
	return nil
}

func (l *ledger) newest(id string) *slurm.CommentRecord {
	for i := range slices.Backward(l.records) {
		if l.records[i].DisplayID == id {
			return &l.records[i]
		}
	}
	return nil
}

// complete adds the record of a run that has ended.
func (l *ledger) complete(run share.Run) *slurm.CommentRecord {
	l.records = append(l.records, slurm.CommentRecord{
		JobID: run.JobID, DisplayID: run.DisplayID, UID: run.UID, Submit: run.Submit, End: *run.End, State: "COMPLETED",
	})
	return &l.records[len(l.records)-1]
}

func (l *ledger) parts(t *testing.T, id string) int {
	t.Helper()
	runs, err := summary.Decode(l.newest(id).Comment)
	must(t, err)
	return len(runs)
}

func newLedger(run share.Run) *ledger {
	return &ledger{now: *run.End, other: map[string]string{}, slurmctld: slurm.Controller{Started: run.Submit.Add(-time.Hour), MinJobAge: 5 * time.Minute}}
}

type node struct {
	Sender
	settings config.Accounting
	logged   *test.Hook
	next     time.Time
}

func (l *ledger) node(t *testing.T, runs ...share.Run) *node {
	store, err := db.Open(filepath.Join(t.TempDir(), "cotenant.db"))
	must(t, err)
	t.Cleanup(func() { store.Close() })
	for _, run := range runs {
		must(t, store.SaveRun(t.Context(), &run))
	}
	log, logged := test.NewNullLogger()
	return &node{
		Sender:   Sender{Store: store, Ledger: l, Log: log, Now: func() time.Time { return l.now }},
		settings: config.Defaults().Accounting, logged: logged,
	}
}

func (n *node) send(t *testing.T) {
	t.Helper()
	var err error
	n.next, err = n.Send(t.Context(), n.settings)
	must(t, err)
}

func (n *node) wantBacklog(t *testing.T, waiting, parked int) {
	t.Helper()
	backlog, err := n.Store.Backlog(t.Context())
	if err != nil || backlog.Waiting != waiting || backlog.Parked != parked {
		t.Fatalf("the backlog is %+v, %v; want %d waiting and %d parked", backlog, err, waiting, parked)
	}
}

// pass lets time go by, waking each node when it asked to be woken.
func (l *ledger) pass(t *testing.T, length time.Duration, nodes ...*node) {
	t.Helper()
	end := l.now.Add(length)
	for _, n := range nodes {
		n.send(t)
	}
	for {
		var first *node
		for _, n := range nodes {
			if !n.next.IsZero() && n.next.Before(end) && (first == nil || n.next.Before(first.next)) {
				first = n
			}
		}
		if first == nil {
			l.now = end
			return
		}
		if first.next.After(l.now) {
			l.now = first.next
		}
		first.send(t)
	}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
