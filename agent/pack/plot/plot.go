// Package plot writes a simulation's results as one HTML page that needs no other file and runs no
// script. All text is escaped.
package plot

import (
	_ "embed" // for the template
	"fmt"
	"html/template"
	"io"
	"math"
	"slices"
	"strings"
)

// Page is a table and its plots.
type Page struct {
	Title, Lead string
	Headings    []string
	Rows        [][]string
	More        []Table
	Bars        []Bars
	Lines       []Lines
	Assumptions []string
}

// Table is one that follows a page's own.
type Table struct {
	Title    string
	Headings []string
	Rows     [][]string
}

// Tables lists the page's own table, if it has one, and then the others.
func (p Page) Tables() []Table {
	if len(p.Rows) == 0 {
		return p.More
	}
	return append([]Table{{Headings: p.Headings, Rows: p.Rows}}, p.More...)
}

// Bars compares one figure. Marked is the label to pick out.
type Bars struct {
	Title, Marked string
	Labels        []string
	Values        []float64
	Texts         []string // the values in words; optional
}

// Text is what stands beside a bar.
func (b Bars) Text(i int) string {
	if i < len(b.Texts) {
		return b.Texts[i]
	}
	return fmt.Sprintf("%.0f", b.Values[i])
}

// Lines plots series whose x is their index.
type Lines struct {
	Title, X string
	Names    []string
	Series   [][]float64
}

// The size of a line plot inside its axes.
const width, height = 600.0, 240.0

// Tick is a labelled place on an axis.
type Tick struct {
	At    float64
	Label string
}

// Width is a bar's length in percent of the longest.
func (b Bars) Width(i int) float64 { return 100 * b.Values[i] / highest(b.Values) }

// Points is one series as an SVG polyline.
func (l Lines) Points(i int) string {
	var points strings.Builder
	top := l.top()
	for x, y := range l.Series[i] {
		fmt.Fprintf(&points, "%.1f,%.1f ", width*float64(x)/l.right(), height*(1-y/top))
	}
	return points.String()
}

// XTicks run from left to right.
func (l Lines) XTicks() []Tick { return ticks(l.right(), 0, width) }

// YTicks run from bottom to top.
func (l Lines) YTicks() []Tick { return ticks(l.top(), height, 0) }

func (l Lines) right() float64 { return max(float64(len(l.Series[0])-1), 1) }

func (l Lines) top() float64 {
	most := highest(slices.Concat(l.Series...))
	return math.Ceil(most/step(most)) * step(most)
}

func highest(values []float64) float64 { return max(slices.Max(values), 1e-9) }

// step is a round number that cuts a range into at most eight parts.
func step(span float64) float64 {
	unit := math.Pow(10, math.Floor(math.Log10(span/8)))
	for _, factor := range []float64{1, 2, 5} {
		if span <= 8*factor*unit {
			return factor * unit
		}
	}
	return 10 * unit
}

func ticks(span, from, to float64) []Tick {
	var all []Tick
	for value := 0.0; value <= span*1.0001; value += step(span) {
		all = append(all, Tick{At: math.Round(from + (to-from)*value/span), Label: fmt.Sprintf("%.6g", value)})
	}
	return all
}

//go:embed page.html
var source string

// Write writes the page.
func (p Page) Write(out io.Writer) error {
	page, err := template.New("page").Parse(source)
	if err != nil {
		return err
	}
	return page.Execute(out, p)
}
