package speed

import "math"

// Mix is one measurement of jobs together under MPS.
type Mix struct {
	Uses   []Use
	Caps   []float64
	Speeds []float64 // NaN for a job that was present but is not to be learnt from
}

// Slice is one measurement of a job on a MIG instance.
type Slice struct {
	Use             Use
	Compute, Memory float64
	Speed           float64
}

// Course is one measurement of a job whose neighbours under MPS came and went.
type Course struct {
	Legs  []Leg
	Speed float64 // its mean
}

// Leg is a part of a Course's time, spent as one job of a mix.
type Leg struct {
	Mix
	Job  int
	Part float64
}

func (m Model) errorOn(course Course) float64 {
	for _, leg := range course.Legs {
		course.Speed -= leg.Part * m.Predict(leg.Mix)[leg.Job]
	}
	return course.Speed
}

// MeanError is the mean absolute error in speed.
func (m Model) MeanError(courses []Course) (mean float64) {
	for _, course := range courses {
		mean += math.Abs(m.errorOn(course)) / float64(len(courses))
	}
	return mean
}

// Neutral is where a fit starts when nothing has been fitted: round values of the right size.
func Neutral() Model {
	return Model{
		IdlePower: 0.2, PowerRange: 0.8, BaseWidth: 0.3, BusyWidth: 0.5, Traffic: 0.5,
		HalfBusy: 0.1, CapRelief: 0.1, Contention: 1, Persistence: 0.1, Spill: 0.1, MIGMemory: 0.3,
	}
}

type parameter struct {
	name      string
	value     *float64
	low, high float64
}

func (m *Model) parameters() []parameter {
	return []parameter{
		{"idle_power", &m.IdlePower, 0, 0.5},
		{"power_range", &m.PowerRange, 0.2, 1},
		{"base_width", &m.BaseWidth, 0, 1},
		{"busy_width", &m.BusyWidth, 0, 1},
		{"traffic", &m.Traffic, 0, 1},
		{"half_busy", &m.HalfBusy, 0.05, 1},
		{"cap_relief", &m.CapRelief, 0, 0.5},
		{"contention", &m.Contention, 0.1, 3},
		{"persistence", &m.Persistence, 0, 0.8},
		{"spill", &m.Spill, 0, 2},
		{"mig_memory", &m.MIGMemory, 0, 1},
	}
}

// Predict gives the speeds of a mix's jobs under MPS.
func (m Model) Predict(mix Mix) []float64 {
	tenants := make([]Tenant, len(mix.Uses))
	for i, use := range mix.Uses {
		tenants[i] = Tenant{Load: m.Load(use), Cap: mix.Caps[i]}
	}
	return m.MPS(tenants)
}

func (m Model) residuals(mixes []Mix, slices []Slice, courses ...Course) []float64 {
	var residuals []float64
	for _, course := range courses {
		residuals = append(residuals, m.errorOn(course))
	}
	for _, mix := range mixes {
		for i, predicted := range m.Predict(mix) {
			if !math.IsNaN(mix.Speeds[i]) {
				residuals = append(residuals, mix.Speeds[i]-predicted)
			}
		}
	}
	for _, s := range slices {
		residuals = append(residuals, s.Speed-m.MIG(m.Load(s.Use), s.Compute, s.Memory))
	}
	return residuals
}

// Refine fits the model to measurements by least absolute error. It is held back towards the
// values that it starts from, so that a site's few measurements move it a little and many move it far.
func (m Model) Refine(mixes []Mix, slices []Slice, courses ...Course) Model {
	const (
		rounds    = 8
		nudge     = 1e-5
		smallness = 0.02 // errors below this are weighed as by least squares
		inertia   = 20.0
	)
	start := m
	origin, parameters := start.parameters(), m.parameters()
	for range rounds {
		residuals := m.residuals(mixes, slices, courses...)
		slopes := make([][]float64, len(parameters))
		for p, parameter := range parameters {
			*parameter.value += nudge
			slopes[p] = m.residuals(mixes, slices, courses...)
			*parameter.value -= nudge
			for i, residual := range residuals {
				slopes[p][i] = (residual - slopes[p][i]) / nudge
			}
		}
		// Each row is one equation of a Gauss-Newton step, with its right side last.
		system := make([][]float64, len(parameters))
		for p := range system {
			row := make([]float64, len(parameters)+1)
			for i, residual := range residuals {
				weighted := slopes[p][i] / max(math.Abs(residual), smallness)
				for q := range slopes {
					row[q] += weighted * slopes[q][i]
				}
				row[len(slopes)] += weighted * residual
			}
			row[p] += inertia
			row[len(slopes)] += inertia * (*origin[p].value - *parameters[p].value)
			system[p] = row
		}
		for p, step := range solve(system) {
			*parameters[p].value = min(max(*parameters[p].value+step, parameters[p].low), parameters[p].high)
		}
	}
	return m
}

// solve needs no pivoting, since the system is positive definite.
func solve(system [][]float64) []float64 {
	for p, pivot := range system {
		for q, row := range system {
			if q == p {
				continue
			}
			factor := row[p] / pivot[p]
			for i := range row {
				row[i] -= factor * pivot[i]
			}
		}
	}
	solution := make([]float64, len(system))
	for p, row := range system {
		solution[p] = row[len(system)] / row[p]
	}
	return solution
}
