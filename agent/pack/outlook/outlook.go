// Package outlook forecasts the company that a new job can expect, and advises its mode from that.
// The co-scheduler and the simulator feed it the same counts, at even intervals.
package outlook

import (
	"math"
	"slices"

	"cotenant/agent/pack/forecast"
	"cotenant/agent/pack/mode"
	"cotenant/agent/pack/profile"
	"cotenant/agent/pack/speed"
	"cotenant/agent/share"
)

// Census counts the GPUs, and the jobs that run or could run.
type Census struct {
	GPUs, PlainGPUs float64 // all, and those not in MIG mode
	Wanted          float64 // GPUs, before any share was cut
	Sharing, Busy   float64 // the share jobs, and the sum of their busy shares
}

// Outlook is what sizes and modes depend on besides a job's own history. It is rounded, so that
// the submit filter's files are seldom written again.
type Outlook struct {
	Pressure    float64 // the forecast demand over the number of GPUs
	JobsPerGPU  int     // forecast, among those not in MIG mode
	TypicalBusy float64 // the mean busy share of the present share jobs
}

// Forecast follows one cluster. The zero value is ready.
type Forecast struct{ wanted, jobs forecast.Forecaster }

// Add takes in the next census, which must have some GPUs.
func (f *Forecast) Add(c Census) Outlook {
	const mostPressure, mostJobs = 2, 8 // a long queue is no reason for slivers
	f.wanted.Add(c.Wanted / c.GPUs)
	f.jobs.Add(c.Sharing / max(c.PlainGPUs, 1))
	pressure, _ := f.wanted.Next()
	crowd, _ := f.jobs.Next()
	o := Outlook{Pressure: min(max(math.Floor(pressure*10)/10, 0), mostPressure), JobsPerGPU: min(int(crowd), mostJobs)}
	if o.JobsPerGPU > 0 && c.Sharing > 0 {
		o.TypicalBusy = math.Round(c.Busy/c.Sharing*10) / 10
	}
	return o
}

func (o Outlook) site(model speed.Model, allowed []share.Mode) mode.Site {
	site := mode.Site{Allowed: allowed, Neighbours: o.JobsPerGPU}
	if o.TypicalBusy > 0 {
		site.Typical = new(model.Load(speed.Use{Busy: o.TypicalBusy}))
	}
	return site
}

// Advise chooses among the modes allowed on a GPU that is not in MIG mode. The job's share does not
// matter there, since its neighbours' are taken to be the same.
func (o Outlook) Advise(model speed.Model, job profile.Profile, allowed ...share.Mode) mode.Choice {
	return mode.Choose(model, o.site(model, allowed), job, 0.5)
}

// OnSlice tells whether a job should have this part of a GPU in MIG mode instead.
func (o Outlook) OnSlice(model speed.Model, job profile.Profile, part float64, plain ...share.Mode) (choice mode.Choice, better bool) {
	if o.JobsPerGPU == 0 { // it can have a GPU to itself, which no slice beats
		return choice, false
	}
	choice = mode.Choose(model, o.site(model, append(slices.Clip(plain), share.MIG)), job, part)
	return choice, choice.Mode == share.MIG
}
