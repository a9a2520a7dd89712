package summary

import (
	"bytes"
	"cmp"
	"fmt"
	"strconv"
	"strings"
	"time"

	"cotenant/agent/share"
)

// A tuple is values with a separator between them. It either reads them into fields or writes them
// from fields, so that one list of fields serves both directions. An empty value is a zero, or nil
// where the field can be unknown. A reader ignores values that a later release adds at the end.
type tuple struct {
	reading   bool
	brief     bool // skip what share.Query.Brief leaves out
	separator byte
	in        string
	out       []byte
	err       error
}

func (t *tuple) take() (value string) {
	end := strings.IndexByte(t.in, t.separator)
	if end < 0 {
		value, t.in = t.in, ""
		return value
	}
	value, t.in = t.in[:end], t.in[end+1:]
	return value
}

func (t *tuple) put(value string) { t.out = append(append(t.out, value...), t.separator) }

func (t *tuple) text() string { return string(bytes.TrimRight(t.out, string(t.separator))) }

func (t *tuple) fail(format string, args ...any) { t.err = cmp.Or(t.err, fmt.Errorf(format, args...)) }

// enter starts a tuple within the next value, and leave ends it.
func (t *tuple) enter(separator byte) tuple {
	return tuple{reading: t.reading, separator: separator, in: t.take()}
}

func (t *tuple) leave(inner *tuple) {
	t.err = cmp.Or(t.err, inner.err)
	if !t.reading {
		t.put(inner.text())
	}
}

// known tells whether there is a value for the caller to deal with. If not, it passes over the gap.
func known[T any](t *tuple, field **T) bool {
	switch {
	case t.reading && (t.in == "" || t.in[0] == t.separator):
		t.take()
	case t.reading:
		*field = new(T)
	case *field == nil:
		t.put("")
	}
	return *field != nil
}

// A unit is what a number is written in, as a ratio so that reading 7% gives exactly 0.07.
type unit struct{ times, per float64 }

var (
	one     = unit{1, 1}
	percent = unit{1, 100}
	mib     = unit{float64(share.MiB), 1}
)

// maxNumber keeps what is read within 64 bits.
const maxNumber = 1 << 62

// format keeps whole units and at least three digits, so that a little never reads as nothing.
func (u unit) format(number float64) string {
	switch scaled := number * u.per / u.times; {
	case !(number >= 0 && number < maxNumber):
		return ""
	case scaled >= 100:
		return strconv.FormatFloat(scaled, 'f', 0, 64)
	default:
		return strconv.FormatFloat(scaled, 'g', 3, 64)
	}
}

func (t *tuple) takeNumber(u unit) float64 {
	const exactDigits = 15
	text := t.take()
	number := 0.0
	for i := range len(text) { // most are whole numbers, which this reads several times faster than ParseFloat
		if digit := text[i] - '0'; digit <= 9 && i < exactDigits {
			number = number*10 + float64(digit)
			continue
		}
		var err error
		if number, err = strconv.ParseFloat(text, 64); err != nil {
			number = -1
		}
		break
	}
	number = number * u.times / u.per
	if !(number >= 0 && number <= maxNumber) {
		t.fail("%.20q is not a number from 0 up", text)
		return 0
	}
	return number
}

func number[T int | int64 | uint32 | uint64 | float64](t *tuple, field *T, u unit) {
	if t.reading {
		*field = T(t.takeNumber(u))
	} else {
		t.put(u.format(float64(*field)))
	}
}

func optionalNumber[T uint64 | float64](t *tuple, field **T, u unit) {
	if known(t, field) {
		number(t, *field, u)
	}
}

func instant(t *tuple, field *time.Time) {
	const latest = 1 << 36 // within the years that JSON can print
	seconds := field.Unix()
	number(t, &seconds, one)
	if t.reading && seconds > latest {
		t.fail("%d is not a time", seconds)
	} else if t.reading && seconds > 0 {
		*field = time.Unix(seconds, 0)
	}
}

func flag(t *tuple, field *bool) {
	switch {
	case t.reading:
		*field = t.take() == "1"
	case *field:
		t.put("1")
	default:
		t.put("")
	}
}

func word[T ~string](t *tuple, field *T) {
	if !t.reading {
		t.put(escape(string(*field)))
		return
	}
	plain, err := unescape(t.take())
	*field, t.err = T(plain), cmp.Or(t.err, err)
}

// items returns the list that makes up the rest of a tuple, for the caller to go through.
func items[T any](t *tuple, field *[]T) []T {
	if t.reading && t.in != "" {
		*field = make([]T, strings.Count(t.in, string(t.separator))+1)
	}
	return *field
}

func words(t *tuple, field *[]string) {
	for i := range items(t, field) {
		word(t, &(*field)[i])
	}
}

// escape writes any text in what sacctmgr leaves alone and no separator uses: ^ switches between
// lower and upper case, + is a space, and ~ starts a byte in hex.
func escape(text string) string {
	var out []byte
	upper := false
	for _, c := range []byte(text) {
		isUpper, isLower := 'A' <= c && c <= 'Z', 'a' <= c && c <= 'z'
		if isUpper && !upper || isLower && upper {
			out, upper = append(out, '^'), isUpper
		}
		switch {
		case isUpper:
			out = append(out, c-'A'+'a')
		case isLower || '0' <= c && c <= '9' || c == '-' || c == '_' || c == '.':
			out = append(out, c)
		case c == ' ':
			out = append(out, '+')
		default:
			out = fmt.Appendf(out, "~%02x", c)
		}
	}
	return string(out)
}

func unescape(text string) (string, error) {
	out := make([]byte, 0, 64)
	upper := false
	for i := 0; i < len(text); i++ {
		switch c := text[i]; {
		case c == '^':
			upper = !upper
		case c == '+':
			out = append(out, ' ')
		case c == '~':
			code, err := strconv.ParseUint(text[i+1:min(i+3, len(text))], 16, 8)
			if err != nil {
				return "", fmt.Errorf("%.20q has a bad escape", text)
			}
			out, i = append(out, byte(code)), i+2
		case upper && 'a' <= c && c <= 'z':
			out = append(out, c-'a'+'A')
		default:
			out = append(out, c)
		}
	}
	if string(out) == text {
		return text, nil // This spares a copy.
	}
	return string(out), nil
}
