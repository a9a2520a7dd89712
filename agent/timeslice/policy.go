package timeslice

import (
	"cmp"
	"slices"
	"time"
)

// Job is a job's terms and what it did since the last step.
type Job struct {
	ID           string
	Share, Limit float64 // above 0, at most 1
	Collective   bool

	Pending  time.Duration // with unfinished launches
	Contexts time.Duration // the same, summed over its processes
	Launches uint64
	Bursts   uint64        // that ended
	RanDry   bool          // a burst ended
	Merged   time.Duration // its latest merged burst
	Wanting  bool          // now
}

// Verdict is what a job may do until the next step, and how its time since the last one went.
type Verdict struct {
	Hold     bool
	Quota    time.Duration // 0 lets it queue any amount of work
	Favoured bool          // another is held for it, so step as soon as it falls idle
	First    bool          // it goes first, so step as soon as it begins a burst
	Rest     time.Duration // its pause for each launch, which stands in for holds

	Behind, Held time.Duration
	Lost         time.Duration // the step, less the job's progress
}

// Policy decides for one GPU. It reads no clock and does no I/O, so that the simulator can run it.
// The verdicts are in the order of the jobs.
type Policy interface {
	Step(elapsed time.Duration, jobs []Job) []Verdict
}

// loneQuota is never felt by most programs. It keeps a newcomer from finding minutes of work queued.
const loneQuota = time.Second

// Times inside the policy are in seconds.
const (
	limitBurst  = 0.1 // a limit is a mean: unused time is kept for this long
	claimSlack  = 0.2 // a job that is ahead may fall back by this much before it has a claim
	maxDebt     = 300 // overuse beyond this is forgiven
	maxPatience = 0.1
)

// Fair is cotenant's policy. It leaves jobs to the GPU's own time slicing, which fills their gaps,
// and holds one back for five reasons only:
//   - it is at its limit;
//   - a waiting neighbour has progressed less than its share, or less per share than this job has used;
//   - it is dense, or side by side does not pay, and another such job has the token;
//   - a neighbour needs a moment alone to be measured;
//   - a light job has a burst.
type Fair struct {
	minQuota, maxQuota float64
	switchCost         float64
	tenants            map[string]*tenant
	crowding           crowding
	holder             *tenant
	turn               float64 // how long the holder has had the token
}

type tenant struct {
	Job
	Verdict
	profile
	burstPredictor
	habits
	cost     launchCost
	crowded  bool // it takes turns for now, although it has gaps
	launched bool // ever

	own, progress float64 // in the last step
	idleFor       float64
	sinceLaunch   float64 // time pending since it last launched
	allowance     float64 // left under its limit
	virtual       float64 // its progress per share while dense
	claims        map[*tenant]*claim
}

// NewFair makes a policy for one GPU.
func NewFair(options Options) *Fair {
	options = options.withDefaults()
	return &Fair{
		minQuota: options.MinQuota.Seconds(), maxQuota: options.MaxQuota.Seconds(), switchCost: options.SwitchCost.Seconds(),
		tenants: map[string]*tenant{},
	}
}

// Step charges the time that has passed, and decides who waits.
func (f *Fair) Step(elapsed time.Duration, jobs []Job) []Verdict {
	tenants := f.admit(jobs)
	if dt := elapsed.Seconds(); dt > 0 {
		attribute(dt, f.switchCost, tenants)
		for _, t := range tenants {
			t.predict(dt, t.Job, f.minQuota, f.maxQuota)
			t.keepTime(dt)
			t.follow(dt, t.own, t.progress, t.Job)
			t.cost.add(t.own, t.Launches)
		}
		f.crowding.judge(dt, tenants)
		for _, t := range tenants {
			t.updateClaims(dt, tenants)
		}
		f.advanceVirtualTime(dt, tenants)
	}
	f.decide(tenants)

	verdicts := make([]Verdict, len(tenants))
	for i, t := range tenants {
		verdicts[i] = t.Verdict
	}
	return verdicts
}

func (f *Fair) admit(jobs []Job) []*tenant {
	tenants := make([]*tenant, len(jobs))
	for i, job := range jobs {
		t := f.tenants[job.ID]
		if t == nil {
			t = &tenant{profile: newProfile(), claims: map[*tenant]*claim{}}
			t.quota = f.minQuota
			f.tenants[job.ID] = t
		}
		t.Job, t.Behind, t.Held, t.Lost = job, 0, 0, 0
		tenants[i] = t
	}
	for id, t := range f.tenants {
		if !slices.Contains(tenants, t) {
			delete(f.tenants, id)
			for _, other := range tenants {
				delete(other.claims, t)
			}
		}
	}
	return tenants
}

func (t *tenant) keepTime(dt float64) {
	t.allowance = clamp(t.allowance+t.Limit*dt-t.own, -maxDebt, t.Limit*limitBurst)
	if t.idleFor += dt; t.Wanting || t.Launches > 0 {
		t.idleFor = 0
	}
	if t.sinceLaunch += t.Pending.Seconds(); t.Launches > 0 {
		t.sinceLaunch, t.launched = 0, true
	}
}

func (t *tenant) overLimit() bool { return t.Limit < 1 && t.allowance < 0 }

func (t *tenant) takesTurns() bool { return (t.dense || t.crowded) && !t.Collective }

// advanceVirtualTime charges dense jobs, for overuse too. Idling is progress, so it saves nothing up.
// Any other job is kept where its claims put it, so that debts survive its becoming dense.
func (f *Fair) advanceVirtualTime(dt float64, tenants []*tenant) {
	f.turn += dt
	var last *tenant
	for _, t := range tenants {
		if !t.takesTurns() {
			continue
		}
		t.virtual += t.progress / t.Share
		if last == nil || last.overLimit() || !t.overLimit() && t.virtual < last.virtual {
			last = t
		}
	}
	for _, t := range tenants {
		switch last = cmp.Or(last, t); {
		case t == last:
		case t.takesTurns():
			t.virtual = clamp(t.virtual, last.virtual-f.maxQuota/t.Share, last.virtual+maxDebt/t.Share)
		default:
			t.virtual = last.virtual + max(last.claims[t].amount, 0) - max(t.claims[last].amount, 0)
		}
	}
}

func (f *Fair) decide(tenants []*tenant) {
	for _, t := range tenants {
		t.Hold, t.Favoured, t.First, t.Quota = t.overLimit() && !t.Collective, false, false, seconds(t.quota)
		if len(tenants) == 1 && t.Limit == 1 {
			t.Quota = loneQuota
		}
		if t.Rest = 0; t.Collective && t.probeLeft == 0 {
			t.Rest = seconds(t.rest(tenants))
		}
	}
	if !grantProbe(tenants) {
		enforceClaims(tenants)
		f.passToken(tenants)
	}
	putLightJobsFirst(tenants)
}

// grantProbe gives the GPU, briefly, to a job whose use cannot be told from its waiting.
func grantProbe(tenants []*tenant) bool {
	i := slices.IndexFunc(tenants, func(t *tenant) bool { return t.probeLeft > 0 && t.idleFor < drainMemory && !t.Hold })
	if i < 0 {
		return false
	}
	for _, t := range tenants {
		if t != tenants[i] && !t.Collective {
			t.Hold, tenants[i].Favoured = true, true
		}
	}
	return true
}

// passToken lets one dense job run. Such jobs have no gaps to fill, and a job that runs alone is measured exactly.
func (f *Fair) passToken(tenants []*tenant) {
	var next *tenant
	for _, t := range tenants {
		if !t.takesTurns() || !t.Wanting || t.Hold {
			continue
		}
		if t == f.holder && f.turn < t.quota {
			next = t
			break
		}
		if next == nil || t.virtual < next.virtual {
			next = t
		}
	}
	if next != f.holder {
		f.holder, f.turn = next, 0
	}
	for _, t := range tenants {
		if next != nil && t != next && t.takesTurns() {
			t.Hold, next.Favoured = true, true
		}
	}
}

func clamp(value, low, high float64) float64 { return min(max(value, low), high) }

func seconds(s float64) time.Duration { return time.Duration(s * float64(time.Second)) }
