package guestmode

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/sirupsen/logrus"

	"cotenant/agent/config"
	"cotenant/agent/internal/guestrule"
	"cotenant/agent/internal/roster"
	"cotenant/agent/share"
	"cotenant/agent/slurm"
)

// queue has one pending job, and notes what is changed in it.
type queue struct {
	Controller
	job     slurm.Job
	changes []string
}

func (q *queue) Job(context.Context, uint32, string) (slurm.Job, error) { return q.job, nil }
func (q *queue) Settings(context.Context) (map[string]string, error)    { return nil, nil }

func (q *queue) RoutedGuests(context.Context) ([]slurm.Queued, error) {
	return []slurm.Queued{{JobID: q.job.JobID, Marks: q.job.Marks}}, nil
}

func (q *queue) Update(_ context.Context, _ string, changes ...string) error {
	q.changes = append(q.changes, changes...)
	return nil
}

func (q *queue) ExtendTime(ctx context.Context, job slurm.Job, by time.Duration) error {
	return q.Update(ctx, job.DisplayID, fmt.Sprint("TimeLimit=", job.Limit+by))
}

// requeued has a guest that has just come back, with a route to a second slot that held until then.
func requeued(until time.Time) (*Enforcer, *queue) {
	job := slurm.Job{State: "PENDING", Priority: 1, Request: "gres/guest:2", Excluded: "own", Limit: 3 * time.Minute}
	job.JobID, job.DisplayID, job.Restart, job.Submit = 7, "7", 2, time.Now()
	job.Eligible = job.Submit.Add(slurm.RequeueRulesOf(nil).Pause)
	job.AdminComment = fmt.Sprintf("kept [cotenant-steer: to=n1 until=%d sum=1 own=own; idle]", until.Unix())
	job.Marks = slurm.ParseMarks(job.AdminComment)
	q, card := &queue{job: job}, &roster.Card{}
	card.GRES.Guest.GRES = share.GuestGRES
	e := &Enforcer{node: roster.New("n1", "", []*roster.Card{card}, config.Config{}, logrus.New()), slurm: q}
	e.hosts, e.returns = map[*roster.Card]*host{card: nil}, &returns{Enforcer: e}
	return e, q
}

const unrouted = "ExcNodeList=own Gres=guest:1 AdminComment=kept"

func TestAGuestBackInTheQueueLeavesItsLastRunBehind(t *testing.T) {
	for name, c := range map[string]struct {
		guest returned
		held  bool
		want  string
	}{
		"requeued by another": {want: unrouted},
		"with a raised limit": {guest: returned{limit: time.Minute}, want: "TimeLimit=1m0s " + unrouted},
		"while suspended":     {guest: returned{why: share.MemoryTaken}, held: true, want: unrouted + " " + slurm.Job{}.Remark(heldRemark+"7")},
		"with long kernels":   {guest: returned{why: share.Overstayed}, want: "ExcNodeList=own Gres=guest:1 " + slurm.StartIn(guestrule.OverstayPause)},
	} {
		e, q := requeued(time.Now())
		if c.held {
			q.job.Priority = 0
		}
		c.guest.id, c.guest.restart, c.guest.gres = 7, 1, share.GuestGRES
		if done, got := e.returns.follow(t.Context(), &c.guest), strings.Join(q.changes, " "); !done || got != c.want {
			t.Errorf("%s: done is %t, with %q, want %q", name, done, got, c.want)
		}
	}
}

func TestAnyNodeUndoesARouteThatHasLapsed(t *testing.T) {
	for age, want := range map[time.Duration]string{0: "", time.Hour: unrouted} {
		e, q := requeued(time.Now().Add(-age))
		if err, got := e.sweep(t.Context()), strings.Join(q.changes, " "); err != nil || got != want {
			t.Errorf("after %v: %q, want %q (%v)", age, got, want, err)
		}
	}
}

func TestAGuestDoesNotShunACardWhoseOwnersHaveGone(t *testing.T) {
	e, _ := requeued(time.Now())
	card := e.node.Cards[0]
	if e.returns.shuns(&returned{why: share.MemoryTaken, from: card, left: time.Now()}, card) {
		t.Error("it would hold a second slot to get past a free GPU")
	}
}
