package timeslice

import "math"

const (
	gpuSlice      = 0.002 // how long the GPU stays with a context while others wait
	mostSwitching = 0.5

	aloneBelow = 0.1 // a job ran alone if its neighbours were pending for less than this part of a step

	// A job is dense while it is idle for little of the time that it may run. Behind a neighbour any job
	// looks dense, so that time counts for less. It still leads to a turn alone, which shows the truth.
	denseBelow, gappyAbove   = 0.1, 0.2
	aloneMemory, crowdMemory = 0.1, 1.0

	soloMemory    = 0.5   // seconds alone over which the cost of a launch is learnt
	soloEvidence  = 0.008 // and how many are needed before it is used
	drainMemory   = 0.05  // a job keeps running dry if it did so within this time
	shortBurst    = 0.004 // longer bursts use up their turns on the GPU
	maxUnfinished = 0.1
	halfASample   = 0.0005

	// A job that runs dry is due a probe, some time alone, after this much time in a crowd without any.
	probeAfter   = 0.5
	probeLength  = 0.02
	probeTimeout = 0.15 // the neighbours' queues have to drain first
)

// profile is what has been learnt of a job, mostly while it had the GPU to itself.
type profile struct {
	idleShare float64
	dense     bool

	sinceDry                 float64
	soloTime, soloBusy       float64
	soloLaunches, soloBursts float64
	unfinished               float64 // estimated work launched and not yet attributed
	unverified, probeLeft    float64
}

func newProfile() profile {
	return profile{idleShare: (denseBelow + gappyAbove) / 2, unverified: probeAfter * 0.9}
}

// runsDry says that the job leaves its turns on the GPU early, so that it gets less than an even part.
func (p *profile) runsDry() bool {
	return p.sinceDry < drainMemory && p.soloTime > soloEvidence && p.busyAlone() < shortBurst*p.soloBursts && p.soloLaunches > 0
}

// busyAlone allows for a job so light that no sample has caught it yet.
func (p *profile) busyAlone() float64 { return max(p.soloBusy, halfASample) }

// portion is one job's part of a step, in seconds.
type portion struct {
	pending, alone float64
	shared         float64 // its own part of the time in which several were pending
	weight         float64
}

// attribute divides a step among the jobs. Time in which one job was pending is its own. Time in
// which several were goes evenly to their contexts, as the GPU's round robin gives it. But a job
// that keeps running dry gets no more than its launches cost when it is alone.
func attribute(dt, switchCost float64, tenants []*tenant) {
	portions, crowded := overlap(dt, tenants)
	var weights, totalPending float64
	for _, p := range portions {
		weights += p.weight
		totalPending += p.pending
	}

	var forgone, fullWeights float64
	for i, t := range tenants {
		p := &portions[i]
		if p.weight > 0 {
			p.shared = min(crowded*p.weight/weights, p.pending-p.alone)
		}
		given := t.boundByLaunches(dt, *p)
		if given < p.shared {
			forgone += p.shared - given
			p.shared, p.weight = given, 0
		}
		fullWeights += p.weight
	}

	for i := range portions {
		if p := &portions[i]; p.weight > 0 {
			p.shared = min(p.shared+forgone*p.weight/fullWeights, p.pending-p.alone)
		}
	}
	switching := switchingPart(switchCost, portions, tenants)

	for i, t := range tenants {
		p := portions[i]
		if p.weight > 0 {
			p.shared *= 1 - switching
		}
		t.settle(dt, p.pending, min(p.alone+p.shared, p.pending))
		switch alone := totalPending-p.pending < aloneBelow*dt; {
		case p.pending == 0 && t.Launches == 0 && !t.Wanting:
			t.learn(dt, 0, true) // a rest is real, whoever else runs
		case !t.isRestrained():
			t.learn(dt, p.pending, alone)
			t.planProbe(dt, p, alone)
		case !t.Hold:
			t.planProbe(dt, p, false)
		}
	}
}

// switchingPart is how much of the shared time that went to jobs with full slices was lost to switches.
// In each round of the GPU, every pending context costs one switch.
func switchingPart(switchCost float64, portions []portion, tenants []*tenant) float64 {
	var contexts, full, shared, bursts float64
	for i, p := range portions {
		if p.pending == p.alone {
			continue
		}
		contexts++
		if p.weight > 0 {
			full, shared = full+1, shared+p.shared
		} else {
			bursts = max(bursts, float64(tenants[i].Bursts)*(1-p.alone/p.pending))
		}
	}
	if shared == 0 {
		return 0
	}
	// A short burst arrives in the middle of a slice, and so makes a shorter round.
	rounds := shared / (full*gpuSlice + contexts*switchCost)
	rounds = clamp(bursts, rounds, 2*rounds)
	return min(rounds*contexts*switchCost/shared, mostSwitching)
}

// overlap takes jobs to be pending independently within a step, and returns the time in which several were.
func overlap(dt float64, tenants []*tenant) (portions []portion, crowded float64) {
	portions = make([]portion, len(tenants))
	allIdle := 1.0
	for i, t := range tenants {
		portions[i].pending = clamp(t.Pending.Seconds(), 0, dt)
		allIdle *= 1 - portions[i].pending/dt
	}
	crowded = dt * (1 - allIdle)
	for i, t := range tenants {
		p := &portions[i]
		if p.pending == 0 {
			continue
		}
		p.alone = p.pending
		for k, other := range portions {
			if k != i {
				p.alone *= 1 - other.pending/dt
			}
		}
		p.weight = (p.pending - p.alone) * max(float64(t.Contexts)/float64(t.Pending), 1)
		crowded -= p.alone
	}
	return portions, max(crowded, 0)
}

func (t *tenant) boundByLaunches(dt float64, p portion) float64 {
	t.sinceDry += dt
	if t.RanDry && !t.Hold {
		t.sinceDry = 0
	}
	if !t.runsDry() {
		t.unfinished = 0
		return p.shared
	}
	t.unfinished += float64(t.Launches)*t.busyAlone()/t.soloLaunches - p.alone
	given := clamp(t.unfinished, 0, p.shared)
	t.unfinished = clamp(t.unfinished-given, -dt, maxUnfinished)
	return given
}

// isRestrained says that the job's idle time may be our doing.
func (t *tenant) isRestrained() bool { return t.Hold || t.Rest > 0 }

// settle works out the job's progress: the time that it would have needed alone for what it did.
func (t *tenant) settle(dt, pending, own float64) {
	t.own, t.Behind = own, seconds(pending-own)
	idle := dt - pending
	if t.isRestrained() && t.Wanting {
		t.Held, idle = seconds(idle), 0
	}
	t.progress = own + idle
	// A job whose host runs ahead of the GPU loses nothing while its kernels wait.
	if t.runsDry() && !t.isRestrained() {
		t.progress = clamp(own*t.soloTime/t.busyAlone(), t.progress, dt)
	}
	t.Lost = seconds(dt - t.progress)
}

func (t *tenant) planProbe(dt float64, p portion, alone bool) {
	switch {
	case alone && (p.pending > 0 || t.probeLeft > 0):
		t.unverified = max(t.unverified-dt*probeAfter/probeLength, 0)
	case t.sinceDry < drainMemory:
		t.unverified += p.pending - p.alone
	}
	if t.probeLeft > 0 {
		if t.probeLeft -= dt; t.probeLeft <= 0 || t.unverified == 0 {
			t.probeLeft, t.unverified = 0, 0
		}
	} else if t.unverified > probeAfter {
		t.probeLeft, t.unverified = probeTimeout, probeAfter
	}
}

func (t *tenant) learn(dt, pending float64, alone bool) {
	memory := crowdMemory
	if alone {
		memory = aloneMemory
	}
	t.idleShare += (1 - pending/dt - t.idleShare) * (1 - math.Exp(-dt/memory))
	t.dense = t.idleShare < denseBelow || t.dense && t.idleShare < gappyAbove

	if alone && t.sinceDry < drainMemory && (pending > 0 || t.Launches > 0) {
		keep := math.Exp(-dt / soloMemory)
		t.soloTime = t.soloTime*keep + dt
		t.soloBusy = t.soloBusy*keep + pending
		t.soloBursts = t.soloBursts*keep + float64(t.Bursts)
		if t.RanDry && t.Bursts == 0 {
			t.soloBursts++
		}
		t.soloLaunches = t.soloLaunches*keep + float64(t.Launches)
	}
}
