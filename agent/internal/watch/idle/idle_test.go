package idle

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	logtest "github.com/sirupsen/logrus/hooks/test"

	"cotenant/agent/config"
	"cotenant/agent/gpu"
	"cotenant/agent/internal/roster"
	"cotenant/agent/internal/watch"
	"cotenant/agent/monitor"
	"cotenant/agent/share"
	"cotenant/agent/slurm"
)

const tenAndThirty = "policies: [{partition: gpu, idle_warn: 10m, idle_cancel: 30m}]\n"

// world is one job on its nodes, and what Slurm is told of it.
type world struct {
	t      *testing.T
	job    slurm.Job
	nodes  []*node
	began  time.Time
	events []string // such as "10m warned"
	away   string   // the method that fails
}

type node struct {
	roster   *roster.Roster
	job      *roster.Job
	observer watch.Observer
	offer    share.Offer
	// does changes an observation of an idle job. It returns false if there is none.
	does func(*watch.Observation) bool
}

func newWorld(t *testing.T, settings string, names ...string) *world {
	cfg, err := config.Parse([]byte(settings))
	if err != nil {
		t.Fatal(err)
	}
	w := &world{t: t, began: time.Now(), job: slurm.Job{State: "RUNNING", Reservation: "course", Comment: "mine"}}
	w.job.UID = os.Getuid()
	w.job.JobID, w.job.DisplayID, w.job.Partition, w.job.QOS, w.job.User, w.job.Nodes = 7, "7", "gpu", "normal", "ann", names
	log, _ := logtest.NewNullLogger()
	for _, name := range names {
		n := &node{roster: roster.New(name, "", []*roster.Card{{Device: &gpu.Device{}}}, cfg, log)}
		if n.job, err = n.roster.NewJob(share.Run{Job: w.job.Job, Allocations: []share.Allocation{{GRES: "shard"}}}); err != nil {
			t.Fatal(err)
		}
		n.job.SetStage(roster.Running)
		n.observer = Watcher{Node: n.roster, Slurm: w, Changed: func() {
			if n.offer.Idle = nil; n.job.Idle.Load() != nil {
				n.offer.Idle = []share.IdleSpell{*n.job.Idle.Load()}
			}
		}}.Watch(n.job)
		w.nodes = append(w.nodes, n)
	}
	return w
}

func (w *world) pass(minutes int) {
	for range minutes * 60 {
		time.Sleep(time.Second)
		for _, n := range w.nodes {
			o := &watch.Observation{
				Job: n.job, Sample: share.Sample{Time: time.Now(), Seconds: 1, GPUMemory: new(4e9)},
				Uses: []monitor.Use{{Busy: new(0.0)}, {Busy: new(0.0)}}, Kernels: &share.Kernels{},
			}
			if n.does == nil || n.does(o) {
				n.observer(w.t.Context(), o)
				n.roster.Tasks.Wait()
			}
		}
	}
}

func (w *world) want(events ...string) {
	w.t.Helper()
	if !slices.Equal(w.events, events) {
		w.t.Errorf("%q happened instead of %q", w.events, events)
	}
}

func (w *world) fails(method string) error {
	if w.away == method {
		return errors.New("away")
	}
	return nil
}

func (w *world) happen(event string) {
	w.events = append(w.events, strings.TrimSuffix(time.Since(w.began).Truncate(time.Minute).String(), "0s")+" "+event)
}

func (w *world) Job(context.Context, uint32, string) (slurm.Job, error) { return w.job, w.fails("Job") }

func (w *world) Nodes(context.Context, ...string) (nodes []slurm.Node, _ error) {
	for _, n := range w.nodes[1:] {
		nodes = append(nodes, slurm.Node{Offer: &n.offer})
	}
	return nodes, w.fails("Nodes")
}

func (w *world) Update(_ context.Context, _ string, changes ...string) error {
	if w.away != "Update" {
		w.job.Comment = strings.TrimPrefix(changes[0], "Comment=")
	}
	return w.fails("Update")
}

func (w *world) Notify(_ context.Context, _ slurm.Job, message string) error {
	if w.away != "Notify" && strings.Contains(message, "has not used") {
		w.happen("warned")
	}
	return w.fails("Notify")
}

func (w *world) Cancel(context.Context, slurm.Job) error {
	if w.away != "Cancel" {
		w.happen("cancelled")
	}
	return w.fails("Cancel")
}

func inBubble(t *testing.T, name string, test func(*testing.T)) {
	t.Run(name, func(t *testing.T) { synctest.Test(t, test) })
}

func TestWhatTheSettingsDoToAnIdleJob(t *testing.T) {
	for settings, c := range map[string]struct {
		events []string
		action share.IdleAction
	}{
		tenAndThirty: {[]string{"10m warned", "30m cancelled"}, share.IdleCancelled},
		"policies: [{partition: gpu, idle_warn: 10m}]":                                                {[]string{"10m warned"}, share.IdleWarned},
		"policies: [{partition: gpu, idle_cancel: 30m}]":                                              {[]string{"15m warned", "30m cancelled"}, share.IdleCancelled},
		"policies: [{partition: gpu, idle_warn: 1h}, {qos: normal, idle_cancel: 30m}]":                {[]string{"15m warned", "30m cancelled"}, share.IdleCancelled},
		"policies: [{partition: gpu, idle_cancel: 30m}, {qos: normal, idle_warn: never}]":             {},
		"policies: [{partition: gpu, idle_warn: 1m, idle_cancel: 6m}, {qos: normal, idle_warn: 20m}]": {[]string{"20m warned", "25m cancelled"}, share.IdleCancelled},
		"policies: [{partition: other, idle_cancel: 30m}]":                                            {},
		tenAndThirty + "idle: {exempt_users: [ann]}":                                                  {},
		tenAndThirty + "idle: {exempt_reservations: [course]}":                                        {},
		tenAndThirty + "idle: {dry_run: true}":                                                        {nil, share.IdleWouldCancel},
		tenAndThirty + "observe_only: true":                                                           {nil, share.IdleWouldCancel},
	} {
		inBubble(t, settings, func(t *testing.T) {
			w := newWorld(t, settings, "n1")
			w.pass(45)
			w.want(c.events...)
			run := w.nodes[0].job.Record()
			if run.Usage.IdleAction != c.action || run.HasNote(share.NoteIdleCancel) != (c.action == share.IdleCancelled) {
				t.Errorf("recorded %q and %v", run.Usage.IdleAction, run.Notes)
			}
			if strings.Contains(w.job.Comment, "idle") != (c.events != nil) || !strings.HasPrefix(w.job.Comment, "mine") {
				t.Errorf("its comment is %q", w.job.Comment)
			}
		})
	}
}

func TestAMomentOfUseOrDoubtStartsTheTimeAgain(t *testing.T) {
	for name, change := range map[string]func(*watch.Observation) bool{
		"one of its GPUs works": func(o *watch.Observation) bool { o.Uses[1].Busy = new(0.01); return true },
		"it worked between two of the driver's figures": func(o *watch.Observation) bool {
			o.Uses[1] = monitor.Attribute(monitor.Device{Busy: new(0.0), ProcessBusy: map[int]float64{9: 0.01}}, monitor.Claim{Alone: true})
			return true
		},
		"one cannot be read":    func(o *watch.Observation) bool { o.Uses[1].Busy = nil; return true },
		"its owner logs in":     func(o *watch.Observation) bool { o.Device.Memory = map[int]uint64{os.Getpid(): 1}; return true },
		"it launches":           func(o *watch.Observation) bool { o.Kernels.Launches++; return true },
		"it waits for its turn": func(o *watch.Observation) bool { o.Kernels.WaitedSeconds = new(1.0); return true },
		"it loads data":         func(o *watch.Observation) bool { *o.Sample.GPUMemory *= 2; return true },
		"there is no sample":    func(*watch.Observation) bool { return false },
	} {
		for where := range 2 {
			inBubble(t, name, func(t *testing.T) {
				w := newWorld(t, tenAndThirty, []string{"n1", "n2"}[:where+1]...)
				w.pass(28)
				until := time.Now().Add(5 * time.Second)
				w.nodes[where].does = func(o *watch.Observation) bool { return time.Now().After(until) || change(o) }
				w.pass(9)
				if w.want(w.events[0]); w.job.Comment != "mine" {
					t.Errorf("on %d nodes its comment is still %q", where+1, w.job.Comment)
				}
				w.pass(30)
				if len(w.events) != 3 || w.events[1] < "38m" || !strings.HasSuffix(w.events[2], "cancelled") {
					t.Errorf("on %d nodes: %q", where+1, w.events)
				}
			})
		}
	}
}

func TestASuspendedJobIsNotIdle(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := newWorld(t, tenAndThirty, "n1")
		w.job.State = "SUSPENDED"
		w.pass(40)
		w.job.State, w.job.Resumed = "RUNNING", time.Now()
		w.pass(15)
		w.job.Resumed = time.Now() // It was suspended again, between two looks.
		w.pass(20)
		w.want("50m warned", "1h10m warned")
	})
}

func TestAStoppedJobIsNotIdle(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := newWorld(t, tenAndThirty, "n1")
		w.job.State = "STOPPED"
		w.pass(40)
		w.job.State = "RUNNING"
		w.pass(8)
		w.want()
	})
}

func TestAJobThatGaveUpANodeIsJudgedByTheRest(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := newWorld(t, tenAndThirty, "n1", "n2")
		w.job.Nodes, w.nodes = w.job.Nodes[:1], w.nodes[:1]
		w.pass(11)
		w.want("10m warned")
	})
}

func TestNewTermsBringANewWarningAndItsWholeTime(t *testing.T) {
	for before, events := range map[string][]string{
		tenAndThirty + "idle: {dry_run: true}":                          nil,
		"policies: [{partition: gpu, idle_warn: 10m}]":                  {"10m warned"},
		"policies: [{partition: gpu, idle_warn: 10m, idle_cancel: 5h}]": {"10m warned"},
	} {
		for reloadAt, after := range map[int][]string{25: {"25m warned", "45m cancelled"}, 35: {"35m warned", "55m cancelled"}} {
			inBubble(t, before, func(t *testing.T) {
				w := newWorld(t, before, "n1")
				w.pass(reloadAt)
				w.nodes[0].roster.Reload(*newWorld(t, tenAndThirty, "n1").nodes[0].roster.Settings())
				w.pass(30)
				w.want(append(slices.Clone(events), after...)...)
			})
		}
	}
}

func TestANodeThatFallsSilentSavesTheJob(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := newWorld(t, tenAndThirty, "n1", "n2", "n3")
		w.pass(29)
		w.nodes[2].does = func(*watch.Observation) bool { return false }
		w.pass(30)
		if len(w.events) != 1 {
			t.Error(w.events)
		}
	})
}

func TestSlurmFailsAtEachCall(t *testing.T) {
	for method, events := range map[string][]string{
		"Job": {"40m warned", "1h0m cancelled"}, "Notify": {"40m warned", "1h0m cancelled"},
		"Update": {"10m warned", "30m cancelled"}, "Cancel": {"10m warned", "40m cancelled"},
	} {
		inBubble(t, method, func(t *testing.T) {
			w := newWorld(t, tenAndThirty, "n1")
			w.away = method
			w.pass(40)
			w.away = ""
			w.pass(25)
			w.want(events...)
		})
	}
}

func TestTheSitesCommandGetsUsersTextAsText(t *testing.T) {
	script := filepath.Join(t.TempDir(), "mail")
	if err := os.WriteFile(script, []byte("#!/bin/sh\necho \"$COTENANT_ACTION $COTENANT_USER $COTENANT_JOB_NAME $(cat)\" >>$0.log\n"), 0o755); err != nil {
		t.Fatal(err)
	}
	synctest.Test(t, func(t *testing.T) {
		w := newWorld(t, tenAndThirty+"idle: {command: "+script+"}", "n1")
		w.job.Name = "$(false);`x`"
		w.pass(31)
	})
	log, _ := os.ReadFile(script + ".log")
	for _, want := range []string{"warn ann $(false);`x` job 7 has not used its GPU for 10 min. Unless it does within 20 min", "cancel ann"} {
		if !strings.Contains(string(log), want) {
			t.Errorf("%q is not in:\n%s", want, log)
		}
	}
}
