package text

import (
	"fmt"
	"io"
	"math"
	"os"
	"strings"
	"time"

	pretty "github.com/jedib0t/go-pretty/v6/text"
	"golang.org/x/term"
)

// Style is a look for text, as an ANSI code.
type Style string

// The styles in use.
const (
	Bold   Style = "1"
	Dim    Style = "2"
	Red    Style = "31"
	Green  Style = "32"
	Yellow Style = "33"
	Cyan   Style = "36"
)

// Screen collects lines for people to read.
type Screen struct {
	strings.Builder
	Colour bool
}

// IsTerminal tells whether a person is watching this output.
func IsTerminal(out io.Writer) bool {
	file, ok := out.(*os.File)
	return ok && term.IsTerminal(int(file.Fd())) && os.Getenv("TERM") != "dumb"
}

// Line adds a line.
func (s *Screen) Line(format string, args ...any) {
	s.WriteString(strings.TrimRight(fmt.Sprintf(format, args...), " ") + "\n")
}

// Paragraph adds text in lines of at most 100 columns; the first starts with lead, and the rest line up.
func (s *Screen) Paragraph(lead, text string) {
	indent := pretty.StringWidthWithoutEscSequences(lead)
	for line := range strings.SplitSeq(pretty.WrapSoft(text, 100-indent), "\n") {
		s.Line("%s%s", lead, line)
		lead = strings.Repeat(" ", indent)
	}
}

// Paint styles text, if colour is on.
func (s *Screen) Paint(style Style, text string) string {
	if !s.Colour || text == "" {
		return text
	}
	return "\x1b[" + string(style) + "m" + text + "\x1b[0m"
}

// Gauge draws a fraction. An unknown one looks different from zero.
func (s *Screen) Gauge(fraction *float64, width int, style Style) string {
	if fraction == nil || math.IsNaN(*fraction) {
		return s.Paint(Dim, strings.Repeat("?", width))
	}
	filled := int(math.Round(min(max(*fraction, 0), 1) * float64(width)))
	return s.Paint(style, strings.Repeat("█", filled)) + s.Paint(Dim, strings.Repeat("░", width-filled))
}

// Spark draws a fraction as one character: "?" if it is unknown, and "_" for nothing.
func Spark(fraction *float64) string {
	switch {
	case fraction == nil || math.IsNaN(*fraction):
		return "?"
	case *fraction < 0.005:
		return "_"
	default:
		return string([]rune("▁▂▃▄▅▆▇█")[int(min(*fraction*8, 7))])
	}
}

// Cut shortens text to a width.
func Cut(text string, width int) string { return pretty.Snip(text, width, "…") }

// Progress counts jobs on a terminal, once the work has lasted long enough for someone to wonder.
type Progress struct {
	out   io.Writer // nil if nobody is watching
	count int
	next  time.Time
	shown bool
}

// NewProgress shows nothing unless out is a terminal.
func NewProgress(out io.Writer) *Progress {
	if !IsTerminal(out) {
		return &Progress{}
	}
	return &Progress{out: out, next: time.Now().Add(500 * time.Millisecond)}
}

// Step counts one job.
func (p *Progress) Step() {
	if p.count++; p.out != nil && p.count%64 == 0 && time.Now().After(p.next) {
		fmt.Fprintf(p.out, "\r\x1b[Kcotenant: read %s", Count(p.count, "job"))
		p.next, p.shown = time.Now().Add(200*time.Millisecond), true
	}
}

// Clear removes the count.
func (p *Progress) Clear() {
	if p.shown {
		fmt.Fprint(p.out, "\r\x1b[K")
		p.shown = false
	}
}
