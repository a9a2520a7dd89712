// Package forecast predicts the next value of a series from its earlier values alone. It weighs a
// few simple forecasters by their recent error, so it needs no tuning to the series, and a change
// of unit changes nothing.
package forecast

import "math"

// simple is one forecaster: a moving average, pulled some way towards the last value.
type simple struct {
	gain float64 // the weight of the newest value in the moving average; 0 for the plain mean
	pull float64
	// limit, unless 0, is the largest surprise that it believes at once, in typical errors.
	limit float64
}

var simples = [...]simple{
	{gain: 0}, {gain: 0.003}, {gain: 0.01}, {gain: 0.02}, {gain: 0.05}, {gain: 0.1}, {gain: 0.2},
	{gain: 0.3}, {gain: 0.45}, {gain: 0.6}, {gain: 0.8}, {gain: 1},
	{gain: 0.05, pull: 0.3}, {gain: 0.05, pull: 0.6}, {gain: 0.05, pull: 0.85}, // for demand that returns to its level
	{gain: 0.4, limit: 3}, {gain: 0.8, limit: 3}, // for a level with outliers
}

// memories are the parts of an error that judges carry to the next step. A short memory follows a
// change of habit; a long one is not fooled by a quiet spell between spikes.
var memories = [...]float64{0.98, 0.998, 1}

const (
	// A weight is the best loss over the forecaster's own, to the power of 64: with 1% more loss
	// than the best, it has half the say.
	squarings  = 6
	negligible = 0.75
	// A first jump may be a spike or a plateau. Demand more often lasts, so weights lean to high gains.
	leastLeaning = 0.02
	errorWindow  = 100
)

// Forecaster follows one series. The zero value is ready.
type Forecaster struct {
	count             int
	levels, forecasts [len(simples)]float64
	judges            [len(memories)]judge
	blends            [len(memories)]float64
	chief             judge // weighs the judges
	next              float64
	square            float64 // recent mean of the squared error
}

// judge holds the squared errors that it remembers of each forecaster.
type judge [len(simples)]float64

func (j *judge) score(forecasts []float64, value, memory float64) {
	for i, forecast := range forecasts {
		j[i] = memory*j[i] + (forecast-value)*(forecast-value)
	}
}

func (j *judge) blend(forecasts, leanings []float64) float64 {
	best := j[0]
	for _, loss := range j[1:len(forecasts)] { // slices.Min, which minds NaNs, takes a quarter of a forecast's time
		if loss < best {
			best = loss
		}
	}
	var sum, weights float64
	for i, forecast := range forecasts {
		weight := leanings[i] + leastLeaning
		if j[i] > best {
			if best < negligible*j[i] {
				continue
			}
			ratio := best / j[i]
			for range squarings {
				ratio *= ratio
			}
			weight *= ratio
		}
		sum, weights = sum+weight*(forecast-forecasts[0]), weights+weight
	}
	return forecasts[0] + sum/weights
}

// Add takes in the next value.
func (f *Forecaster) Add(value float64) {
	typical := f.Margin()
	if f.count > 0 {
		for i := range f.judges {
			f.judges[i].score(f.forecasts[:], value, memories[i])
		}
		f.chief.score(f.blends[:], value, 1)
		f.square += ((value-f.next)*(value-f.next) - f.square) / float64(min(f.count, errorWindow))
	}
	f.count++
	var leanings [len(simples)]float64
	for i, s := range simples {
		surprise := value - f.levels[i]
		if s.limit > 0 && typical > 0 {
			surprise = min(max(surprise, -s.limit*typical), s.limit*typical)
		}
		f.levels[i] += max(s.gain, 1/float64(f.count)) * surprise
		f.forecasts[i] = f.levels[i] + s.pull*(value-f.levels[i])
		leanings[i] = max(s.gain, s.pull)
	}
	for i := range f.judges {
		f.blends[i] = f.judges[i].blend(f.forecasts[:], leanings[:])
	}
	f.next = f.chief.blend(f.blends[:], memories[:])
}

// Next is the forecast, which is unknown until there has been a value.
func (f *Forecaster) Next() (value float64, known bool) { return f.next, f.count > 0 }

// Margin is the root of the recent mean squared error.
func (f *Forecaster) Margin() float64 { return math.Sqrt(f.square) }

// GPUsToKeep advises how many of a type's GPUs to keep in MIG mode, from the series of the demand
// for instances, in GPUs. Switching needs a drained GPU, so feed it one peak for each period
// between switches. It allows for one typical error.
func (f *Forecaster) GPUsToKeep(total int) int {
	const slack = 0.05 // The tail of an average, this part of a GPU, is no reason to keep one.
	return int(min(max(math.Ceil(f.next+f.Margin()-slack), 0), float64(total)))
}
