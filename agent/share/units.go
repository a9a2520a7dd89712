package share

import (
	"fmt"
	"math"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/docker/go-units"
)

// Sizes are binary, as in Slurm.
const (
	MiB uint64 = 1 << 20
	GiB uint64 = 1 << 30

	maxSize     = 1 << 50
	maxDuration = 100 * 365 * 24 * time.Hour
)

const decimal = `(\d{1,15}(?:\.\d*)?|\.\d+)`

// These are compiled when first used, since a hook seldom needs them and starts twice a job.
var (
	percentForm = form(`^` + decimal + ` ?%$`)
	sizeForm    = form(`^(?i)0$|^` + decimal + ` ?[kmgt](i?b)?$`)
	daysForm    = form(`^` + decimal + `(d?)$`)
)

func form(pattern string) func() *regexp.Regexp {
	return sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(pattern) })
}

// ParsePercent reads "60%" as 0.6. It must be above 0 and at most 100%.
func ParsePercent(text string) (float64, error) {
	if match := percentForm().FindStringSubmatch(strings.TrimSpace(text)); match != nil {
		if percent, err := strconv.ParseFloat(match[1], 64); err == nil && percent > 0 && percent <= 100 {
			return percent / 100, nil
		}
	}
	return 0, fmt.Errorf("%.40q is not a percentage above 0 and up to 100: write it as in 60%%", text)
}

// ParseSize reads "512M" or "1.5GiB". The unit is required, since Slurm's users read a bare number as MiB.
func ParseSize(text string) (uint64, error) {
	if trimmed := strings.TrimSpace(text); sizeForm().MatchString(trimmed) {
		if bytes, err := units.RAMInBytes(trimmed); err == nil && bytes >= 0 && bytes <= maxSize {
			return uint64(bytes), nil
		}
	}
	return 0, fmt.Errorf("%.40q is not a size: write it with a unit, as in 512M or 2G", text)
}

// ParseDuration reads "500ms", "1h30m", "30d" or a bare number of seconds.
func ParseDuration(text string) (time.Duration, error) {
	plain := strings.ToLower(strings.ReplaceAll(text, " ", ""))
	duration, err := time.ParseDuration(plain)
	if match := daysForm().FindStringSubmatch(plain); match != nil {
		var seconds float64
		seconds, err = strconv.ParseFloat(match[1], 64)
		if match[2] == "d" {
			seconds *= 24 * 60 * 60
		}
		duration = time.Duration(min(seconds, maxDuration.Seconds()+1) * float64(time.Second))
	}
	if err != nil || duration < 0 || duration > maxDuration {
		return 0, fmt.Errorf("%.40q is not a length of time: write it as in 500ms, 15s, 2h or 30d", text)
	}
	return duration, nil
}

// ParseSwitch reads the usual words for on and off.
func ParseSwitch(text string) (bool, error) {
	switch strings.ToLower(strings.TrimSpace(text)) {
	case "true", "yes", "on", "1":
		return true, nil
	case "false", "no", "off", "0":
		return false, nil
	default:
		return false, fmt.Errorf("%.40q is neither on nor off: use true or false", text)
	}
}

// FormatSize prints bytes for people, as in "19.3 GiB".
func FormatSize(bytes uint64) string {
	if bytes < GiB {
		return fmt.Sprintf("%.0f MiB", float64(bytes)/float64(MiB))
	}
	return fmt.Sprintf("%.1f GiB", float64(bytes)/float64(GiB))
}

// FormatPercent prints a fraction, and never rounds a little to nothing.
func FormatPercent(fraction float64) string {
	percent := fraction * 100
	switch {
	case percent > 0 && percent < 0.5:
		return "<1%"
	case percent < 100 && math.Mod(percent, 25) == 12.5: // eighths are the usual shares
		return fmt.Sprintf("%.1f%%", percent)
	default:
		return fmt.Sprintf("%.0f%%", percent)
	}
}

// FormatSpan prints seconds in the unit that suits them, as in "45 s" or "8.3 h".
func FormatSpan(seconds float64) string {
	for _, unit := range []struct {
		name       string
		from, size float64
	}{{"days", 2 * 86400, 86400}, {"h", 5400, 3600}, {"min", 90, 60}, {"s", 1, 1}, {"ms", 1e-3, 1e-3}, {"µs", 1e-9, 1e-6}} {
		if seconds >= unit.from {
			return FormatNumber(seconds/unit.size) + " " + unit.name
		}
	}
	return "0 s"
}

// FormatNumber prints at least two significant digits, with commas between thousands.
func FormatNumber(value float64) string {
	if value < 0 {
		if digits := FormatNumber(-value); digits != "0" {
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
