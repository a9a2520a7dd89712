package totals

import (
	"fmt"
	"slices"
	"strings"

	"cotenant/agent/share"
	"cotenant/cmd/text"
)

const unknown = "unknown"

// figure is one of the summary's main figures, in the words of both the terminal and the page.
type figure struct{ ID, Name, Amount, Unit, Remark string }

func gpuHours(id, name string, hours *float64, remark string) figure {
	if hours == nil {
		return figure{ID: id, Name: name, Amount: unknown}
	}
	f := figure{ID: id, Name: name, Amount: hoursText(*hours), Unit: "GPU-hours", Remark: remark}
	if f.Amount == "1" {
		f.Unit = "GPU-hour"
	}
	return f
}

// hoursText spares the reader the digits of a few seconds.
func hoursText(hours float64) string {
	if hours > 0 && hours < 0.01 {
		return "<0.01"
	}
	return text.Number(hours)
}

// headline leaves out what the site does not have, or did not ask for.
func (s Summary) headline() []figure {
	t := s.Total
	var figures []figure
	if t.Installed != nil {
		figures = append(figures, gpuHours("installed", "Installed", t.Installed, text.Count(*s.InstalledGPUs, "GPU")+" for "+text.Span(s.Period.hours()*hour)))
	}
	figures = append(figures, gpuHours("held", "Held by jobs", t.Held, percentOf(t.OfInstalled(), "those installed")), gpuHours("used", "Used by jobs", t.Used, s.useRemark()))
	if idle := t.Idle; idle != nil && idle.KnownHours > 0 {
		figures = append(figures, gpuHours("idle", "Idle, holding memory", &idle.Hours, idle.remark()))
	}
	figures = append(figures, gpuHours("saved", "Saved by sharing", t.Saved, s.savingRemark()))
	if g := t.Guests; g != nil {
		figures = append(figures, gpuHours("gained", "Gained by guests", &g.Gained,
			fmt.Sprintf("on GPUs that other jobs held; those jobs lost at most %s in all (estimate)", text.Span(g.OwnersLost*hour))))
	}
	if p := s.Prospect; p.Runs > 0 {
		figures = append(figures, gpuHours("freeable", "Sharing could free", t.Freeable, p.remark()))
	}
	if t.Cost != nil {
		figures = append(figures, figure{ID: "cost", Name: "Cost", Amount: s.money(t.Cost.Held), Remark: s.costRemark()})
	}
	power := figure{ID: "energy", Name: "Energy", Amount: unknownOr(energy)(t.Energy)}
	if t.Energy != nil {
		power.Remark = "what jobs added to the GPUs' idle power (estimate)"
	}
	return append(figures, power, figure{ID: "wait", Name: "Mean wait to start", Amount: unknownOr(text.Span)(t.MeanWait)})
}

func percentOf(fraction *float64, whole string) string {
	if fraction == nil {
		return ""
	}
	return text.Percent(*fraction) + " of " + whole
}

// joined makes one remark of those that are not empty.
func joined(remarks ...string) string {
	return strings.Join(slices.DeleteFunc(remarks, func(remark string) bool { return remark == "" }), "; ")
}

func (s Summary) useRemark() string {
	t := s.Total
	whole, ofInstalled := "those held", percentOf(over(t.Used, t.Installed), "those installed")
	partly := value(t.Coverage()) < wellCovered
	if partly {
		whole += " and measured"
	}
	if s.UseIsUpperBound() {
		return "at most " + strings.TrimPrefix(percentOf(t.ShareUsed(), whole), "<")
	}
	if partly && strings.HasPrefix(ofInstalled, "<") { // It is a lower bound, and this one says nothing.
		ofInstalled = ""
	} else if partly && ofInstalled != "" {
		ofInstalled = "at least " + ofInstalled
	}
	if value(t.ShareUsed()) > 1 {
		return joined("more than "+whole+", since jobs borrowed idle time", ofInstalled)
	}
	return joined(percentOf(t.ShareUsed(), whole), ofInstalled)
}

// UseIsUpperBound tells whether so much of the use is known only by its peaks that the true figure may be far lower.
func (s Summary) UseIsUpperBound() bool { return mostlyPeaks(s.PeakHours, s.Total.Measured) }

func (i *Idle) remark() string {
	remark := percentOf(over(&i.Hours, &i.KnownHours), "those held and measured")
	if i.Hours == 0 {
		return remark
	}
	return joined(remark, hoursText(i.LongHours)+" GPU-hours came after "+text.Span(share.LongIdle.Seconds())+" of idleness")
}

func (s Summary) savingRemark() string {
	if s.Sharing.Runs == 0 {
		return "no job ran in a share"
	}
	return fmt.Sprintf("with a GPU each, the jobs in shares would have needed %s; their GPUs were taken for %s (estimate)",
		hoursText(s.Sharing.Alone()), hoursText(s.Sharing.Occupied))
}

func (p Prospect) remark() string {
	return fmt.Sprintf("if packed well: of %s measured on one whole GPU, %s would have fitted in a share (estimate)",
		text.Count(p.JudgedRuns, "run"), whole(p.FittingRuns))
}

func (s Summary) costRemark() string {
	var parts []string
	cost, unused := s.Total.Cost, "%s of that went unused"
	if s.UseIsUpperBound() {
		unused = "at least " + unused
	}
	for _, part := range []struct {
		words  string
		amount *float64
	}{{unused, cost.Unused}, {"sharing saved about %s", cost.Saved}, {"guests gained %s", cost.Gained}, {"sharing could free about %s", cost.Freeable}} {
		if value(part.amount) != 0 {
			parts = append(parts, fmt.Sprintf(part.words, s.money(*part.amount)))
		}
	}
	return strings.Join(parts, "; ")
}

func energy(kWh float64) string { return text.Energy(kWh * joulesInKWh) }

func unknownOr(format func(float64) string) func(*float64) string {
	return func(amount *float64) string {
		if amount == nil {
			return unknown
		}
		return format(*amount)
	}
}

func (s Summary) period() string {
	if s.Period == nil {
		return "no known period"
	}
	return s.Period.String()
}
