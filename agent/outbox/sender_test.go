package outbox

import (
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"cotenant/agent/config"
	"cotenant/agent/share"
	"cotenant/agent/slurm"
	"cotenant/agent/summary"
	"cotenant/db/dbtest"
)

func onNodes(count int) []share.Run {
	var names []string
	for i := range count {
		names = append(names, fmt.Sprint("n", i+1))
	}
	var runs []share.Run
	for _, name := range names {
		run := dbtest.Run(1)
		run.Node, run.Nodes = name, names
		runs = append(runs, run)
	}
	return runs
}

func TestOneJobTakesThreeCallsAndOneReview(t *testing.T) {
	run := dbtest.Run(1)
	l := newLedger(run)
	l.complete(run).Comment = "ticket=7"
	n := l.node(t, run)
	l.pass(t, time.Hour, n)
	n.wantBacklog(t, 0, 0)
	if got := l.newest("1").Comment; got != "ticket=7 "+summary.Encode(run) || l.reads != 3 || l.writes != 1 || l.asked != 1 {
		t.Errorf("%d reads, %d writes and %d calls to slurmctld left %q", l.reads, l.writes, l.asked, got)
	}
}

// What sacctmgr writes is public in slurmdbd's log of changes.
func TestTheMarkThatNamesAnAccountIsNotWritten(t *testing.T) {
	run := dbtest.Run(1)
	l := newLedger(run)
	l.complete(run).Comment = "[cotenant-policy: mode=mps limit=0 in=gpu/normal/física] [cotenant-work: id=1f]"
	l.pass(t, time.Hour, l.node(t, run))
	if got := l.newest("1").Comment; got != summary.Encode(run)+" [cotenant-work: id=1f]" {
		t.Errorf("the record holds %q", got)
	}
}

func TestOutageLosesNothingAndCostsLittle(t *testing.T) {
	var runs []share.Run
	l := newLedger(dbtest.Run(1))
	for id := range uint32(batchSize + 20) {
		runs = append(runs, dbtest.Run(id+1))
		l.complete(runs[id])
	}
	n := l.node(t, runs...)
	l.down = errors.New("connection refused")
	l.pass(t, time.Hour, n)
	n.wantBacklog(t, len(runs), 0)
	if l.reads > 35 || len(n.logged.AllEntries()) != 1 {
		t.Errorf("an hour's outage took %d reads and %d lines of log", l.reads, len(n.logged.AllEntries()))
	}

	l.down = nil
	l.pass(t, longestRetry+time.Minute, n)
	n.wantBacklog(t, 0, 0)
	for _, run := range runs {
		if l.parts(t, run.DisplayID) != 1 {
			t.Errorf("job %d has no summary", run.JobID)
		}
	}
}

func TestNothingIsWrittenBeforeTheLastRecordIsFinal(t *testing.T) {
	first, second := dbtest.Run(1), dbtest.Run(1)
	second.Restart, second.Start = 1, first.End.Add(time.Second)
	l := newLedger(first)
	n := l.node(t, first, second)
	for stage, change := range []func(){
		func() {},
		func() { l.complete(first).End = first.Start.Add(-24 * time.Hour) }, // an older job with this id
		func() { l.complete(first).End = time.Time{} },
		func() { l.newest("1").End, l.newest("1").State = *first.End, "REQUEUED" },
		func() { l.complete(second).End = time.Time{} },
		func() { l.newest("1").End, l.newest("1").UID = l.now, 0 }, // its end is known, but not yet its start
	} {
		change()
		if l.pass(t, 10*time.Minute, n); l.writes > 0 {
			t.Fatalf("wrote at stage %d", stage)
		}
	}
	l.newest("1").UID = second.UID
	l.pass(t, 10*time.Minute, n)
	n.wantBacklog(t, 0, 0)
	if l.parts(t, "1") != 2 {
		t.Errorf("the last record holds %q", l.newest("1").Comment)
	}
}

func TestPartOverwrittenByASlowNodeIsWrittenAgain(t *testing.T) {
	runs := onNodes(2)
	l := newLedger(runs[0])
	l.complete(runs[0])
	slow, quick := l.node(t, runs[0]), l.node(t, runs[1])
	// Between the slow node's read and its write, the quick one writes and reads its part back.
	l.beforeWrite = func() { l.pass(t, 50*time.Second, quick) }
	l.pass(t, time.Second, slow)
	if l.writes != 2 || l.parts(t, "1") != 1 {
		t.Fatalf("no part was lost: %d writes left %q", l.writes, l.newest("1").Comment)
	}
	l.pass(t, 10*time.Minute, slow, quick)
	slow.wantBacklog(t, 0, 0)
	quick.wantBacklog(t, 0, 0)
	if l.parts(t, "1") != 2 {
		t.Errorf("the record holds %q", l.newest("1").Comment)
	}
}

func TestEachOfSeveralNodesTakesFiveCallsAndOneReview(t *testing.T) {
	runs := onNodes(8)
	l := newLedger(runs[0])
	l.complete(runs[0])
	var nodes []*node
	for _, run := range runs {
		nodes = append(nodes, l.node(t, run))
	}
	l.pass(t, time.Hour, nodes...)
	if l.parts(t, "1") != 8 || l.reads != 5*8 || l.writes != 8 {
		t.Errorf("%d reads and %d writes left %d parts", l.reads, l.writes, l.parts(t, "1"))
	}
}

func TestOthersTextIsLeftUntilAnotherFieldIsChosen(t *testing.T) {
	for _, foreign := range []string{"JS1:H4sIAAAA", `{"a":1}`, "it's", `a\b`, "two\nlines", strings.Repeat("x", summary.MaxBytes-50)} {
		run := dbtest.Run(1)
		l := newLedger(run)
		l.complete(run).Comment = foreign
		n := l.node(t, run)
		l.pass(t, time.Hour, n)
		n.wantBacklog(t, 0, 1)
		if l.reads != 1 || l.writes != 0 || !strings.Contains(n.logged.LastEntry().Message, "AdminComment") {
			t.Errorf("%.20q: %d reads, %d writes, log %q", foreign, l.reads, l.writes, n.logged.LastEntry().Message)
		}

		n.settings.Field = "SystemComment"
		must(t, n.Retry(t.Context()))
		l.pass(t, time.Minute, n)
		n.wantBacklog(t, 0, 0)
		if l.newest("1").Comment != foreign || l.other["1"] != summary.Encode(run) {
			t.Errorf("%.20q: SystemComment is %q", foreign, l.other["1"])
		}
	}
}

func TestRecordsThatMustNotBeWritten(t *testing.T) {
	run := dbtest.Run(1)
	for name, prepare := range map[string]func(*ledger){
		"another user's job": func(l *ledger) { l.complete(run).UID++ },
		"text on a resized record": func(l *ledger) {
			resized := l.complete(run)
			resized.State, resized.Comment = "RESIZING", "ticket=7"
			l.complete(run)
		},
	} {
		l := newLedger(run)
		prepare(l)
		if l.pass(t, time.Hour, l.node(t, run)); l.writes != 0 {
			t.Errorf("%s was overwritten", name)
		}
	}
}

func TestOutboxIsBounded(t *testing.T) {
	run := dbtest.Run(1)
	for name, c := range map[string]struct {
		delivery string
		down     error
		after    time.Duration
		reads    int
		warnings int
	}{
		"no slurmdbd":  {config.DeliveryDirect, slurm.ErrNoAccounting, 0, 1, 0},
		"turned off":   {config.DeliveryNone, nil, 0, 0, 0},
		"never pulled": {config.DeliveryPull, nil, 31 * 24 * time.Hour, 0, 1},
	} {
		t.Run(name, func(t *testing.T) {
			l := newLedger(run)
			n := l.node(t, run)
			n.settings.Delivery, l.down = c.delivery, c.down
			l.pass(t, c.after, n)
			n.send(t)
			n.wantBacklog(t, 0, 0)
			if l.reads != c.reads || len(n.logged.AllEntries()) != c.warnings {
				t.Errorf("%d reads and %d warnings", l.reads, len(n.logged.AllEntries()))
			}
		})
	}
}
