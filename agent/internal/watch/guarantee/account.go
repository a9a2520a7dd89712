package guarantee

import "cotenant/agent/share"

const (
	// window is the seconds of a job's work over which it is judged. A shorter one could be all one long kernel.
	window = 10.0
	// tolerance is how far under its promise a job may be, as a part of the GPU.
	tolerance = 0.04
	// leastBlindTime is the seconds for which a job may be exposed, with no estimate, before it is told.
	leastBlindTime = 4.0
	// mostAdvance is the seconds of overrun that the scheduler has a job give back.
	mostAdvance = 300.0
)

// suspect is who or what is to blame if the job falls short.
type suspect struct {
	cause share.Cause
	job   uint32 // 0 if it is not known, or no job
}

// step is the time between two samples.
type step struct {
	seconds float64
	speed   *float64 // as a part of the job's speed alone; nil if it may be too low, and cannot be estimated
	overrun float64  // the part of that speed which the job must give back
	suspect
}

// stretch is some steps in a row.
type stretch struct {
	seconds float64
	speed   *share.Stat
	blame   map[suspect]float64 // the seconds for which each was the suspect of a slow step
}

func (s *stretch) add(other stretch) {
	s.seconds, s.speed = s.seconds+other.seconds, s.speed.Merge(other.speed)
	if s.blame == nil {
		s.blame = map[suspect]float64{}
	}
	for who, seconds := range other.blame {
		s.blame[who] += seconds
	}
}

// isBlind tells whether most of the stretch has no estimate. NVML leaves some samples without one.
func (s *stretch) isBlind() bool { return s.speed == nil || s.speed.Seconds < s.seconds/2 }

func (s *stretch) culprit() (culprit suspect) {
	var most float64
	for who, seconds := range s.blame {
		if seconds > most || seconds == most && who.job < culprit.job {
			culprit, most = who, seconds
		}
	}
	return culprit
}

// account keeps one job's debts. The scheduler repays a job that has waited behind a long kernel, so a
// bad window counts only if the next does not make up for it. What an outsider takes is never repaid,
// and counts as soon as it is more than a window may lose.
type account struct {
	promised float64
	advance  float64 // the seconds of overrun that it has not given back

	open      stretch
	owed      stretch // the window before, if it was bad and has not been counted
	exposedTo suspect // the outsider for whom the job's latest steps were counted
}

// add returns a shortfall that has become certain, or nil.
func (a *account) add(s step) *share.Shortfall {
	latest := stretch{seconds: s.seconds}
	if s.speed != nil {
		s.speed = new(a.spreadOverrun(s))
		latest.speed = &share.Stat{Mean: *s.speed, Peak: *s.speed, Seconds: s.seconds}
	}
	if s.speed == nil || *s.speed < a.promised {
		latest.blame = map[suspect]float64{s.suspect: s.seconds}
	}
	a.open.add(latest)

	culprit := a.open.culprit()
	// While it goes on, each step counts at once, so that the last ones of a job are not lost.
	goesOn := culprit == a.exposedTo && !a.open.isBlind() && a.open.speed.Mean < a.promised-tolerance
	if culprit.cause != "" && culprit.cause != share.CauseNotHeld && (goesOn || a.isShort(a.open)) {
		a.exposedTo = culprit
		return a.count(a.open)
	}
	if a.open.seconds < window {
		return nil
	}
	closed, both := a.open, a.owed
	a.open, a.owed, a.exposedTo = stretch{}, stretch{}, suspect{}
	if both.seconds > 0 {
		if both.add(closed); a.isShort(both) {
			return a.count(both)
		}
	}
	if a.isShort(closed) {
		a.owed = closed
	}
	return nil
}

// spreadOverrun returns a step's speed with overruns moved to the time in which the job gives them back.
func (a *account) spreadOverrun(s step) float64 {
	var returned float64
	if s.cause == share.CauseNotHeld || s.cause == "" {
		returned = min(max(a.promised-*s.speed, 0), a.advance/s.seconds)
	}
	overrun := min(s.overrun, max(*s.speed-a.promised, 0))
	a.advance = min(a.advance+(overrun-returned)*s.seconds, mostAdvance)
	return *s.speed - overrun + returned
}

func (a *account) isShort(s stretch) bool {
	if s.isBlind() {
		return s.seconds >= leastBlindTime
	}
	return (a.promised-s.speed.Mean)*s.seconds > tolerance*max(s.seconds, window)
}

// unsettled is the shortfall that would stand if the job ended now, when nothing can repay it. It may be nil.
func (a *account) unsettled() *share.Shortfall {
	var both stretch
	both.add(a.owed)
	if both.add(a.open); both.seconds < window/2 || both.isBlind() || !a.isShort(both) {
		return nil
	}
	return a.describe(both)
}

func (a *account) count(s stretch) *share.Shortfall {
	a.open = stretch{}
	return a.describe(s)
}

func (a *account) describe(s stretch) *share.Shortfall {
	culprit := s.culprit()
	shortfall := &share.Shortfall{Seconds: s.seconds, Promised: a.promised, Cause: culprit.cause}
	if !s.isBlind() {
		shortfall.Got = s.speed
	}
	if culprit.job != 0 {
		shortfall.Neighbour = &culprit.job
	}
	return shortfall
}
