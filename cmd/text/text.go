// Package text prints values for people and for scripts. Whatever a user typed stays text: it
// cannot move a terminal's cursor or become a spreadsheet's formula.
package text

import (
	"encoding/json"
	"fmt"
	"io"
	"math"
	"strings"
	"time"
	"unicode"

	"cotenant/agent/share"
)

// Unknown stands in a table for a value that is not known.
const Unknown = "-"

// Clean replaces control characters, and those that reverse the direction of text, with "?".
func Clean[S ~string](text S) string {
	return strings.Map(func(r rune) rune {
		if unicode.IsControl(r) || unicode.In(r, unicode.Bidi_Control, unicode.Zl, unicode.Zp) {
			return '?'
		}
		return r
	}, string(text))
}

// Word is Clean, and Unknown for no text.
func Word[S ~string](text S) string {
	if text == "" {
		return Unknown
	}
	return Clean(text)
}

// Cell makes text safe in a CSV file: a spreadsheet runs a cell that starts like a formula. In much of
// the world it also starts a cell at each semicolon.
func Cell(text string) string {
	parts := strings.Split(Clean(text), ";")
	for i, part := range parts {
		if strings.IndexAny(strings.TrimLeft(part, ` "`), "=+-@") == 0 {
			parts[i] = "'" + part
		}
	}
	return strings.Join(parts, ";")
}

// Export is the shell's command that sets a variable to any text.
func Export(name, value string) string {
	return "export " + name + "='" + strings.ReplaceAll(value, "'", `'\''`) + "'"
}

// Or formats a value that may be unknown.
func Or[T any](value *T, format func(T) string) string {
	if value == nil {
		return Unknown
	}
	return format(*value)
}

// Percent prints a fraction.
func Percent(fraction float64) string { return share.FormatPercent(fraction) }

// Size prints bytes.
func Size(bytes float64) string { return share.FormatSize(uint64(max(bytes, 0))) }

// Time prints a moment as sacct does.
func Time(moment time.Time) string { return moment.Local().Format("2006-01-02T15:04:05") }

// Clock prints seconds as sacct does: [DAYS-]HH:MM:SS.
func Clock(seconds float64) string {
	whole := int64(math.Round(seconds))
	clock := fmt.Sprintf("%02d:%02d:%02d", whole/3600%24, whole/60%60, whole%60)
	if whole >= 86400 {
		return fmt.Sprintf("%d-%s", whole/86400, clock)
	}
	return clock
}

// Span prints a length of time for a sentence, in the unit that suits it.
func Span(seconds float64) string { return share.FormatSpan(seconds) }

// GPUs prints an amount of GPUs for a sentence: "38% of a GPU", "1 GPU" or "2.5 GPUs".
func GPUs(amount float64) string {
	switch digits := Number(amount); {
	case digits == "1":
		return "1 GPU"
	case amount > 0 && amount < 1:
		return Percent(amount) + " of a GPU"
	default:
		return digits + " GPUs"
	}
}

// Ratio prints a part of what was held. Past the whole it is a multiple, as in "6.3x": a job can
// borrow, but "627%" looks like a fault.
func Ratio(fraction float64) string {
	if fraction < 1.05 {
		return Percent(min(fraction, 1))
	}
	return Number(fraction) + "x"
}

// Energy prints joules as watt-hours.
func Energy(joules float64) string {
	switch wattHours := joules / 3600; {
	case wattHours >= 1e6:
		return Number(wattHours/1e6) + " MWh"
	case wattHours >= 1e3:
		return Number(wattHours/1e3) + " kWh"
	default:
		return Number(wattHours) + " Wh"
	}
}

// Number prints at least two significant digits, with commas between thousands.
func Number(value float64) string { return share.FormatNumber(value) }

// Count prints "1 job" or "2 jobs".
func Count(count int, noun string) string {
	if count != 1 {
		noun += "s"
	}
	return Number(float64(count)) + " " + noun
}

// JSON writes a value, indented.
func JSON(out io.Writer, value any) error {
	encoder := json.NewEncoder(out)
	encoder.SetIndent("", "  ")
	encoder.SetEscapeHTML(false)
	return encoder.Encode(value)
}
