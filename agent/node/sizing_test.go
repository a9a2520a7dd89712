package node

import (
	"cmp"
	"context"
	"errors"
	"strings"
	"testing"
	"time"

	"cotenant/agent/api"
	"cotenant/agent/internal/policy"
	"cotenant/agent/internal/watch"
	"cotenant/agent/internal/watch/extend"
	"cotenant/agent/internal/watch/grow"
	"cotenant/agent/share"
	"cotenant/agent/slurm"
	"cotenant/sandbox/emu"
)

// submitSized starts a job of two shards and a minute's age, which may be requeued.
func (r *rig) submitSized(by share.Sizer, options share.Options, change func(*slurm.Job)) uint32 {
	id := r.allocate(shards(plainCard, 2))
	r.slurm.edit(func(jobs map[uint32]slurm.Job) {
		job := jobs[id]
		job.Requeue, job.Limit, job.Deadline = true, 2*time.Minute, job.Start.Add(2*time.Minute)
		job.Marks.Work = slurm.MarkedWork{By: by, Restartable: by == share.ByHistory || by == share.ByAuto, PerGPU: 8}
		if change != nil {
			change(&job)
		}
		jobs[id] = job
	})
	r.ask(api.Request{Op: api.Prolog, JobID: id, Options: options})
	return id
}

func (r *rig) setTerms(terms policy.Terms) {
	r.cfg.Policies = policy.List{{Terms: terms}}
	r.Reload(r.cfg)
}

func TestAShareThatProvesTooSmall(t *testing.T) {
	refused := share.Kernels{Refusals: 1, LargestRefused: 35 * share.GiB}
	gaveUp := refused
	gaveUp.GaveUp = true
	for name, c := range map[string]struct {
		by       share.Sizer
		grow     bool
		kernels  share.Kernels
		succeeds bool
		maxShare float64
		change   func(*slurm.Job)
		failing  string
		restarts bool
		says     string
	}{
		"the site chose it":           {by: share.ByHistory, kernels: refused, restarts: true, says: "starts again with 100%"},
		"whatever max_share says":     {by: share.ByHistory, kernels: refused, maxShare: 0.25, restarts: true, says: "starts again with 100%"},
		"auto chose it":               {by: share.ByAuto, kernels: refused, restarts: true, says: "starts again with 62"},
		"auto within its QOS":         {by: share.ByAuto, kernels: refused, change: func(j *slurm.Job) { j.Marks.Work.Most = 4 }, restarts: true, says: "with 50%"},
		"auto past max_share":         {by: share.ByAuto, kernels: refused, maxShare: 0.25, says: "the largest share in its partition, QOS or account is 25%"},
		"--gpu-grow within max_share": {by: share.ByPercent, grow: true, kernels: refused, maxShare: 0.5, restarts: true, says: "--gres=shard:4"},
		"--gpu-grow past max_share":   {by: share.ByPercent, grow: true, kernels: refused, maxShare: 0.25, says: "the largest share in its partition, QOS or account is 25%"},
		"its owner chose it":          {by: share.ByPercent, kernels: refused},
		"it carried on":               {by: share.ByHistory, kernels: refused, succeeds: true},
		"its script hid the failure":  {by: share.ByHistory, kernels: gaveUp, succeeds: true, restarts: true, says: "starts again"},
		"it failed, cause unknown":    {by: share.ByHistory, restarts: true, says: "perhaps for that reason"},
		"auto's, cause unknown":       {by: share.ByAuto},
		"no longer to be requeued":    {by: share.ByHistory, kernels: refused, change: func(j *slurm.Job) { j.Requeue = false }, says: "may not be requeued"},
		"the site refuses changes":    {by: share.ByHistory, kernels: refused, failing: "Update", says: "not started again"},
		"only root may change it":     {by: share.ByHistory, kernels: refused, failing: "UpdateAs", restarts: true, says: "starts again with 100%"},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, emu.Spec{})
			r.setTerms(policy.Terms{MaxShare: policy.Amount{Fraction: c.maxShare}})
			id := r.submitSized(c.by, share.Options{Grow: c.grow}, c.change)
			r.roster.Job(id).Update(func(run *share.Run) { run.Usage.Kernels = &c.kernels })
			r.slurm.fail(c.failing, errors.New("denied"))
			ctx, cancel := context.WithCancel(t.Context())
			defer cancel()
			said := strings.Join(r.stepEnd(ctx, api.Caller{}, api.Request{JobID: id, Batch: true, Failed: !c.succeeds}).Lines, "\n")
			if restarted := r.slurm.count("Requeue") > 0; restarted != c.restarts || !strings.Contains(said, c.says) {
				t.Errorf("restarted: %v, and told %q", restarted, said)
			}
		})
	}
}

func TestLostTimeIsAddedToTheLimit(t *testing.T) {
	reservedIn := func(wait time.Duration) []slurm.Reservation {
		return []slurm.Reservation{{Name: "repairs", Start: time.Now().Add(wait), End: time.Now().Add(time.Hour), Nodes: "test"}}
	}
	for name, c := range map[string]struct {
		by           share.Sizer
		factor       policy.Factor
		reservations []slurm.Reservation
		forged       bool
		minutes      float64
		says         string
	}{
		"a policy's share":     {minutes: 3},
		"up to the factor":     {factor: 1.5, minutes: 1, says: "multiplied by 1.5 at most"},
		"up to a reservation":  {reservations: reservedIn(150 * time.Second), minutes: 1, says: "a reservation of its node"},
		"a user's, if asked":   {by: share.ByPercent, factor: 4, minutes: 3},
		"not on a forged mark": {forged: true},
		"not a user's share":   {by: share.ByPercent},
		"not where it is off":  {factor: 1},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, emu.Spec{})
			r.setTerms(policy.Terms{ExtendTime: c.factor})
			r.slurm.reservations, r.slurm.marksAreForged = c.reservations, c.forged
			id := r.submitSized(cmp.Or(c.by, share.ByPolicy), noOptions, nil)
			j := r.roster.Job(id)
			j.Update(func(run *share.Run) { run.Usage.Kernels = &share.Kernels{WaitedSeconds: new(150.0)} })
			for range 2 { // The second is an agent that was restarted, which must not give the time again.
				if observe := (extend.Watcher{Node: r.roster, Slurm: r.slurm}).Watch(j); observe != nil {
					observe(t.Context(), nil)
				}
				r.roster.Tasks.Wait()
			}
			added, limit := r.record(id).Sizing.AddedSeconds, r.slurm.snapshot()[id].Limit
			if added != 60*c.minutes || limit.Minutes() != 2+c.minutes || c.says != "" && !r.hasNote(id, c.says) {
				t.Errorf("%v s were added, the limit is %v, and the notes %v", added, limit, r.record(id).Notes)
			}
		})
	}
}

func TestAddedTimeIsKnownToTheNextAgent(t *testing.T) {
	r := newRig(t, emu.Spec{})
	id := r.submitSized(share.ByPolicy, noOptions, nil)
	j := r.roster.Job(id)
	j.Update(func(run *share.Run) { run.Usage.Kernels = &share.Kernels{WaitedSeconds: new(150.0)} })
	(extend.Watcher{Node: r.roster, Slurm: r.slurm}).Watch(j)(t.Context(), nil)
	r.roster.Tasks.Wait()
	r.restart(r.loseDatabase)
	if added := r.record(id).Sizing.AddedSeconds; added != 180 {
		t.Errorf("it knows of %v s", added)
	}
}

func TestAnIdleShrunkJobStartsAgainOnlyAtItsTrueTimeLimit(t *testing.T) {
	for name, c := range map[string]struct {
		left     time.Duration // by Slurm, when the limit that the job began with is over
		restarts bool
	}{"as it began": {0, true}, "raised, or suspended for a time": {time.Hour, false}} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, emu.Spec{})
			id := r.submitSized(share.ByHistory, noOptions, func(job *slurm.Job) { job.Limit, job.Deadline = time.Minute, time.Now().Add(c.left) })
			observe := grow.Watcher{Node: r.roster, Slurm: r.slurm, Queue: r.waiting.(grow.Queue)}.Watch(r.roster.Job(id))
			asked := r.slurm.count("Job")
			for range 3 {
				observe(t.Context(), &watch.Observation{Sample: share.Sample{Time: time.Now()}})
				r.roster.Tasks.Wait()
			}
			if restarted := r.slurm.count("Requeue") > 0; restarted != c.restarts || !restarted && r.slurm.count("Job") != asked+1 {
				t.Errorf("restarted: %v, after %d questions", restarted, r.slurm.count("Job")-asked)
			}
		})
	}
}

func TestAShrunkJobThatFailsWaitsForSlurmctld(t *testing.T) {
	r := newRig(t, emu.Spec{})
	shrunk, other := r.submitSized(share.ByHistory, noOptions, nil), r.submitSized(share.ByPercent, noOptions, nil)
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	end := func(id uint32) api.Reply {
		return r.stepEnd(ctx, api.Caller{}, api.Request{JobID: id, Batch: true, Failed: true})
	}
	r.slurm.fail("Job", errors.New("Unable to contact slurm controller"))
	if end(shrunk).Waiting == "" || end(other).Waiting != "" {
		t.Error("only a job that may start again should wait")
	}
	r.slurm.fail("Job", nil)
	if reply := end(shrunk); reply.Waiting != "" || r.slurm.count("Requeue") != 1 {
		t.Errorf("once slurmctld is back: %+v", reply)
	}
}

func TestARunThatHasStartedAgainElsewhereIsLeftAlone(t *testing.T) {
	r := newRig(t, emu.Spec{})
	id := r.submitSized(share.ByHistory, noOptions, nil)
	r.slurm.edit(func(jobs map[uint32]slurm.Job) {
		job := jobs[id]
		job.Restart, job.GPUs = job.Restart+1, nil
		jobs[id] = job
	})
	if r.stepEnd(t.Context(), api.Caller{}, api.Request{JobID: id, Batch: true, Failed: true}); r.slurm.count("Requeue") > 0 {
		t.Error("the failure of an earlier run sent it back")
	}
}
