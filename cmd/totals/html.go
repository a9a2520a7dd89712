package totals

import (
	_ "embed" // the page
	"fmt"
	"html/template"
	"io"
	"math"
	"strings"
	"time"

	"cotenant/cmd/fleet"
	"cotenant/cmd/text"
)

//go:embed page.html
var pageSource string

// The plotting area of the timeline, in its own units.
const plotWidth, plotHeight = 900.0, 220.0

type tick struct {
	At    float64
	Label string
}

// plot is the timeline as SVG shapes.
type plot struct {
	Held, Measured, Used string
	Levels, Times        []tick
	Installed            *tick
}

type useBar struct {
	Label, Part string
	Height      float64
}

type page struct {
	Summary
	When     string
	Headline []figure
	Findings []table
	Waste    table
	Sections []groupSection
	Plot     *plot
	UseBars  []useBar
}

type groupSection struct {
	Section
	Table table
}

// WriteHTML writes one page that needs no other file, no script and no network.
func (s Summary) WriteHTML(out io.Writer, top int) error {
	layout, err := template.New("page").Funcs(template.FuncMap{
		"number": unknownOr(text.Number), "percent": unknownOr(text.Percent), "count": text.Count, "widthOf": widthOf,
		"known":   func(amount float64) *float64 { return &amount },
		"value":   value,
		"word":    func(word fleet.Text) string { return text.Cut(text.Word(word), 32) },
		"heading": func(heading string) string { return strings.TrimLeft(heading, "> ") },
		"side": func(heading string) string {
			if strings.HasPrefix(heading, ">") {
				return "right"
			}
			return "left"
		},
	}).Parse(pageSource)
	if err != nil {
		return fmt.Errorf("the page's template: %w", err)
	}
	p := page{Summary: s, When: s.period(), Headline: s.headline(), Findings: s.findings(), Waste: s.wasteTable(), Plot: s.plot(), UseBars: s.useBars()}
	for _, section := range s.sections(top) {
		p.Sections = append(p.Sections, groupSection{section, s.groupTable(section)})
	}
	return layout.Execute(out, p)
}

// widthOf is a bar's length, as a percentage of the longest.
func widthOf(amount, longest *float64) string {
	if value(longest) <= 0 {
		return "0"
	}
	return fmt.Sprintf("%.1f", min(max(value(amount) / *longest, 0), 1)*100)
}

func (s Summary) plot() *plot {
	var highest float64
	for _, interval := range s.Timeline {
		highest = max(highest, interval.Held, value(interval.Used))
	}
	if highest <= 0 {
		return nil
	}
	if s.InstalledGPUs != nil {
		highest = max(highest, float64(*s.InstalledGPUs))
	}
	step := roundUp(highest / 5)
	top := math.Ceil(highest/step) * step
	x := func(moment time.Time) float64 {
		return math.Round(moment.Sub(*s.Since).Seconds()/s.Until.Sub(*s.Since).Seconds()*plotWidth*10) / 10
	}
	y := func(gpus float64) float64 { return math.Round(plotHeight*(1-gpus/top)*10) / 10 }
	area := func(of func(Interval) float64) string {
		var path strings.Builder
		fmt.Fprintf(&path, "M0 %g", plotHeight)
		for _, interval := range s.Timeline {
			fmt.Fprintf(&path, "V%gH%g", y(of(interval)), x(interval.Start.Add(time.Duration(interval.Seconds)*time.Second)))
		}
		return fmt.Sprintf("%sV%gZ", path.String(), plotHeight)
	}
	p := &plot{
		Held:     area(func(i Interval) float64 { return i.Held }),
		Measured: area(func(i Interval) float64 { return i.Measured }),
		Used:     area(func(i Interval) float64 { return value(i.Used) }),
	}
	for level := 0.0; level < top+step/2; level += step {
		p.Levels = append(p.Levels, tick{At: y(level), Label: text.Number(level)})
	}
	if gpus := s.InstalledGPUs; gpus != nil {
		p.Installed = &tick{At: y(float64(*gpus)), Label: text.Count(*gpus, "GPU") + " installed"}
	}
	moments, layout := roundTimes(s.Since.Local(), s.Until.Local())
	for _, moment := range moments {
		p.Times = append(p.Times, tick{At: x(moment), Label: moment.Format(layout)})
	}
	return p
}

// roundUp gives 1, 2 or 5 times a power of ten.
func roundUp(amount float64) float64 {
	power := math.Pow(10, math.Floor(math.Log10(amount)))
	for _, factor := range []float64{1, 2, 5} {
		if amount <= factor*power {
			return factor * power
		}
	}
	return 10 * power
}

// roundTimes picks a few round moments for an axis, and the layout in which to print them.
func roundTimes(from, to time.Time) (moments []time.Time, layout string) {
	const most, day = 8, 86400
	length := to.Sub(from).Seconds()
	at := time.Date(from.Year(), from.Month(), from.Day(), 0, 0, 0, 0, time.Local)
	var next func(time.Time) time.Time
	switch {
	case length > 100*day:
		at, layout = at.AddDate(0, 0, 1-at.Day()), "Jan 2006"
		next = func(t time.Time) time.Time { return t.AddDate(0, int(math.Ceil(length/(30.5*day)/most)), 0) }
	case length > 3*day:
		layout = "2 Jan"
		next = func(t time.Time) time.Time { return t.AddDate(0, 0, int(math.Ceil(length/day/most))) }
	default:
		step := time.Second
		for _, seconds := range []time.Duration{5, 15, 60, 300, 900, 3600, 3 * 3600, 6 * 3600, 12 * 3600} {
			if length/step.Seconds() > most {
				step = seconds * time.Second
			}
		}
		if layout = "Mon 15:04"; step < time.Minute {
			layout = time.TimeOnly
		}
		next = func(t time.Time) time.Time { return t.Add(step) }
	}
	for ; !at.After(to); at = next(at) {
		if !at.Before(from) {
			moments = append(moments, at)
		}
	}
	return moments, layout
}

func (s Summary) useBars() []useBar {
	var highest float64
	for _, hours := range s.HoursByUse {
		highest = max(highest, hours)
	}
	if highest <= 0 {
		return nil
	}
	bars := make([]useBar, len(s.HoursByUse))
	for i, hours := range s.HoursByUse {
		bars[i] = useBar{Label: fmt.Sprintf("%d–%d", 10*i, 10*i+10), Part: text.Percent(hours / s.Total.Measured), Height: math.Round(hours / highest * 130)}
	}
	bars[len(bars)-1].Label = "90+"
	return bars
}
