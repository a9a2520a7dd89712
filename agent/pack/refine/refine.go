package refine

import (
	"fmt"
	"slices"
	"time"

	"cotenant/agent/pack/profile"
	"cotenant/agent/pack/speed"
	"cotenant/agent/share"
)

const (
	// fewest is how many runs of known speed it takes to try a fit.
	fewest = 20
	// mostRuns and mostPhases bound the time of a fit.
	mostRuns, mostPhases = 2000, 32
	// agreement is how far the rates of a job's runs alone may differ. Beyond it, one name is several programs.
	agreement = 1.15
	// worthwhile is the part of the error that a fit may leave, on runs that it has not seen.
	worthwhile = 0.9
)

// Site is what the records of ended runs do not say.
type Site struct {
	// OneServer says that different users' jobs overlap under MPS. Otherwise they take turns.
	OneServer bool
	running   map[string]time.Time // the oldest start, by node
}

// AddRunning takes in a share job that has no record yet, since it has not ended.
func (s *Site) AddRunning(nodes []string, start time.Time) {
	if s.running == nil {
		s.running = map[string]time.Time{}
	}
	for _, node := range nodes {
		if since, ok := s.running[node]; !ok || start.Before(since) {
			s.running[node] = start
		}
	}
}

// Result is a fit and its evidence.
type Result struct {
	Model   speed.Model // the one given, unless Refined
	Refined bool
	Runs    int // how many runs had a known speed
	// Before and After are the mean errors in speed on the latest quarter of them, of the model given
	// and of one fitted to the rest. They mean nothing under fewest runs.
	Before, After float64
}

// String says what came of the fit.
func (r Result) String() string {
	switch {
	case r.Runs < fewest:
		return fmt.Sprintf("not refined: it takes %d runs under MPS of known speed, and there are %d", fewest, r.Runs)
	case r.Refined:
		return fmt.Sprintf("refined from %d runs: the mean error on those left out fell from %.3f to %.3f", r.Runs, r.Before, r.After)
	default:
		return fmt.Sprintf("not refined by %d runs: the mean error on those left out is %.3f, and would be %.3f", r.Runs, r.Before, r.After)
	}
}

// Refine moves a model towards the runs' speeds under MPS, if that makes it better at runs that it has not seen.
func (l *Ledger) Refine(model speed.Model, site Site) Result {
	courses := l.courses(site)
	result := Result{Model: model, Runs: len(courses)}
	if len(courses) < fewest {
		return result
	}
	earlier, latest := courses[:len(courses)*3/4], courses[len(courses)*3/4:]
	result.Before, result.After = model.MeanError(latest), model.Refine(nil, nil, earlier...).MeanError(latest)
	result.Refined = result.After < worthwhile*result.Before
	if result.Refined {
		result.Model = model.Refine(nil, nil, courses...)
	}
	return result
}

// alone is a job's mean over its runs with a GPU to itself.
type alone struct{ rate, busy float64 }

func (l *Ledger) courses(site Site) (courses []speed.Course) {
	runs := l.byEnd()
	phases := phasesOf(runs)
	// A run that began before the first record's end may have had neighbours of which none is left.
	complete := func(e entry) bool {
		since, open := site.running[e.node]
		return e.rate > 0 && (e.part >= 1 || !e.start.Before(runs[0].end) && (!open || !e.end.After(since)))
	}
	lone := func(i int) bool {
		return runs[i].mode != share.MIG && runs[i].cap >= 1 && len(phases[i]) == 1 && len(phases[i][0].runs) == 1
	}
	solos := map[profile.Key][]entry{}
	for i, e := range runs {
		if complete(e) && lone(i) {
			solos[e.name] = append(solos[e.name], e)
		}
	}
	known := map[profile.Key]alone{}
	for name, own := range solos {
		if mean, steady := meanOf(own); steady {
			known[name] = mean
		}
	}
	for i, e := range runs {
		if solo, ok := known[e.name]; ok && complete(e) && !lone(i) && e.rate < agreement*solo.rate && len(phases[i]) <= mostPhases {
			if course, ok := courseOf(runs, i, phases[i], known, site); ok {
				course.Speed = min(e.rate/solo.rate, 1)
				courses = append(courses, course)
			}
		}
	}
	return courses[max(len(courses)-mostRuns, 0):]
}

// meanOf goes by the latest runs, and needs two that agree.
func meanOf(runs []entry) (mean alone, steady bool) {
	const latest = 5
	runs = runs[max(len(runs)-latest, 0):]
	var rates []float64
	for _, e := range runs {
		rates = append(rates, e.rate)
		mean.rate, mean.busy = mean.rate+e.rate/float64(len(runs)), mean.busy+e.busy/float64(len(runs))
	}
	return mean, len(runs) > 1 && slices.Max(rates) <= agreement*slices.Min(rates)
}

// courseOf fails unless the run and all its neighbours were known jobs, and clients of one MPS server.
func courseOf(runs []entry, run int, phases []phase, known map[profile.Key]alone, site Site) (course speed.Course, ok bool) {
	for _, p := range phases {
		leg := speed.Leg{Part: p.seconds / runs[run].end.Sub(runs[run].start).Seconds(), Job: slices.Index(p.runs, run)}
		for _, i := range p.runs {
			solo, ok := known[runs[i].name]
			if !ok || runs[i].mode != share.MPS || !site.OneServer && runs[i].uid != runs[run].uid {
				return course, false
			}
			leg.Uses, leg.Caps = append(leg.Uses, speed.Use{Busy: solo.busy}), append(leg.Caps, runs[i].cap)
		}
		course.Legs = append(course.Legs, leg)
	}
	return course, true
}
