package timeslice

import "math"

// A light job is one that uses well under its share, in short bursts: a notebook, or a server between
// requests. Beside one busy job the GPU's round robin gives it every other slice. Beside several it would
// wait for each of them, so they keep their queues short and are held during its bursts.
const (
	useMemory    = 1.0
	lightUse     = 0.75  // of its share
	lightBurst   = 0.05  // a longer burst is no request, and goes first no further
	lightWanting = 0.5   // it rests for at least the rest of the time
	lightRecent  = 5.0   // after this long without a burst, the others may queue as usual again
	shortQuota   = 0.008 // theirs meanwhile
	busyAbove    = 0.2   // of the time
)

// habits are a job's recent use, as fractions of the time.
type habits struct {
	use, speed, wanted float64
	burstAge           float64 // how long it has wanted the GPU without a break

	holdsOthers bool    // now, for its burst
	firstFor    float64 // the part of the time for which it did
}

func (h *habits) follow(dt, own, progress float64, job Job) {
	wanted := job.Pending.Seconds()
	if h.burstAge += dt; !job.Wanting {
		h.burstAge = 0
	} else if h.burstAge > dt {
		wanted = dt
	}
	weight := 1 - math.Exp(-dt/useMemory)
	h.use += (own/dt - h.use) * weight
	h.speed += (progress/dt - h.speed) * weight
	h.wanted += (wanted/dt - h.wanted) * weight

	// The others lose all the time for which they are held, also the light job's gaps, so that is what it pays for.
	cost := 0.0
	if h.holdsOthers {
		cost = 1
	}
	h.firstFor += (cost - h.firstFor) * weight
	h.holdsOthers = false
}

func (t *tenant) mayHoldOthers() bool {
	return t.Wanting && !t.Hold && t.burstAge < lightBurst && t.firstFor < lightUse*t.Share
}

func (t *tenant) isLight() bool {
	return t.launched && t.idleFor < lightRecent && t.use < lightUse*t.Share && t.wanted < lightWanting && !t.Collective
}

// putLightJobsFirst follows the other rules, and never frees a job that they hold.
func putLightJobsFirst(tenants []*tenant) {
	busy, light, bursting := 0, 0, false
	for _, t := range tenants {
		switch {
		case t.isLight():
			light++
			bursting = bursting || t.mayHoldOthers()
		case t.wanted > busyAbove:
			busy++
		}
	}
	if light == 0 || busy < 2 {
		return
	}
	for _, t := range tenants {
		if t.isLight() {
			t.First, t.Favoured, t.holdsOthers = true, t.Favoured || bursting, t.mayHoldOthers()
		} else if !t.Collective {
			t.Quota, t.Hold = min(t.Quota, seconds(shortQuota)), t.Hold || bursting
		}
	}
}
