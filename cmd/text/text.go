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

// Cell makes text safe in a CSV file: a spreadsheet runs a cell that starts like a formula.
func Cell(text string) string {
	text = Clean(text)
	if start := strings.TrimLeft(text, " "); start != "" && strings.ContainsAny(start[:1], "=+-@") {
		return "'" + text
	}
	return text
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

// Span prints seconds in the unit that suits them.
func Span(seconds float64) string {
	for _, unit := range []struct {
		name       string
		from, size float64
	}{{"days", 2 * 86400, 86400}, {"h", 5400, 3600}, {"min", 90, 60}, {"s", 1, 1}, {"ms", 1e-3, 1e-3}, {"µs", 1e-9, 1e-6}} {
		if seconds >= unit.from {
			return Number(seconds/unit.size) + " " + unit.name
		}
	}
	return "0 s"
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
func Number(value float64) string {
	if value < 0 {
		if digits := Number(-value); digits != "0" {
			return "-" + digits
		}
		return "0"
	}
	if value < 9.95 {
		decimals := int(min(1-math.Floor(math.Log10(value)), 6))
		return strings.TrimSuffix(strings.TrimRight(fmt.Sprintf("%.*f", decimals, value), "0"), ".")
	}
	digits := fmt.Sprintf("%.0f", value)
	for at := len(digits) - 3; at > 0; at -= 3 {
		digits = digits[:at] + "," + digits[at:]
	}
	return digits
}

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
