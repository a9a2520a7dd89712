// Package table reads CSV files as people save them: with a byte-order mark, any line ending, a
// comma, semicolon or tab between cells, and columns in any order and case. A cell that cannot be
// read is an error that names its file, line and column; it is never taken for 0.
package table

import (
	"bytes"
	"cmp"
	"encoding/csv"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"unicode/utf8"

	"golang.org/x/text/encoding/charmap"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// MaxBytes is the size of the largest file that is read.
const MaxBytes = 64 << 20

// Table is a whole file. Its cells are text until a Row is asked for a number.
type Table struct {
	Name   string
	Header []string
	Rows   []Row

	columns   map[string][]int
	separator rune
	err       error

	decimalComma bool  // some number has a decimal comma
	maybeGrouped error // names the first number, such as 6.340, that a decimal comma puts in doubt
}

// Open reads a file that must have the required columns.
func Open(path string, required ...string) (*Table, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	return Read(path, file, required...)
}

// Read is Open for a stream. The name is for messages.
func Read(name string, in io.Reader, required ...string) (*Table, error) {
	text, err := decode(in)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", name, err)
	}
	t := &Table{Name: name, columns: map[string][]int{}}
	text, t.separator = findSeparator(dropTitle(text, required))
	reader := csv.NewReader(strings.NewReader(text))
	reader.Comma, reader.FieldsPerRecord = t.separator, -1
	reader.TrimLeadingSpace = t.separator != '\t'
	for {
		cells, err := reader.Read()
		if errors.Is(err, io.EOF) {
			return t, cmp.Or(t.require(required), t.refuseTotals())
		}
		if err != nil {
			return nil, fmt.Errorf("%s: %w: check the quotes there", name, err)
		}
		line, _ := reader.FieldPos(0)
		if err := t.add(line, cells, required); err != nil {
			return nil, err
		}
	}
}

func decode(in io.Reader) (string, error) {
	raw, err := io.ReadAll(io.LimitReader(in, MaxBytes+1))
	if err != nil {
		return "", err
	}
	if len(raw) > MaxBytes {
		return "", fmt.Errorf("it is larger than %d MiB: split it", MaxBytes>>20)
	}
	unmarked := unicode.UTF8
	if !utf8.Valid(raw) {
		unmarked = charmap.Windows1252
	}
	raw, _, err = transform.Bytes(unicode.BOMOverride(unmarked.NewDecoder()), raw)
	if err != nil || bytes.IndexByte(raw, 0) >= 0 {
		return "", errors.New("it is not text: save it as CSV in UTF-8")
	}
	return strings.NewReplacer("\r\n", "\n", "\r", "\n").Replace(string(raw)), nil
}

// dropTitle empties the lines above the first that names the required columns, so that the others keep their numbers.
func dropTitle(text string, required []string) string {
	const mostLines = 20
	rest := text
	for above := 0; above < mostLines && !strings.HasPrefix(text, "sep="); above++ {
		line, next, _ := strings.Cut(rest, "\n")
		names := strings.FieldsFunc(line, func(r rune) bool { return strings.ContainsRune(",;\t|\"", r) })
		if !slices.ContainsFunc(required, func(want string) bool {
			return !slices.ContainsFunc(names, func(name string) bool { return canonical(name) == want })
		}) {
			return strings.Repeat("\n", above) + rest
		}
		rest = next
	}
	return text
}

// refuseTotals catches a spreadsheet's last row, which would be read as one more job or node.
func (t *Table) refuseTotals() error {
	at := slices.IndexFunc(t.Rows, func(row Row) bool {
		return slices.Contains([]string{"total", "totals", "sum", "grand_total"}, canonical(row.Cells[0]))
	})
	if at > 0 && at == len(t.Rows)-1 {
		return fmt.Errorf("%s, line %d looks like a row of totals: delete it, or give it another name", t.Name, t.Rows[at].line)
	}
	return nil
}

// findSeparator takes the commonest separator of the header, or the one that Excel's "sep=" line names.
func findSeparator(text string) (string, rune) {
	header, rest, _ := strings.Cut(strings.TrimLeft(text, "\n "), "\n")
	if named, ok := strings.CutPrefix(header, "sep="); ok && len(named) == 1 {
		return "\n" + rest, rune(named[0])
	}
	return text, slices.MaxFunc([]rune{',', ';', '\t', '|'}, func(a, b rune) int {
		return strings.Count(header, string(a)) - strings.Count(header, string(b))
	})
}

func (t *Table) add(line int, cells, required []string) error {
	filled := len(cells)
	for filled > 0 && strings.TrimSpace(cells[filled-1]) == "" {
		filled--
	}
	switch {
	case filled == 0 || filled == 1 && cells[0] == "```":
	case t.Header == nil:
		t.Header = cells[:filled]
		for i, name := range t.Header {
			t.columns[canonical(name)] = append(t.columns[canonical(name)], i)
		}
		return t.require(required)
	case filled > len(t.Header):
		return fmt.Errorf("%s, line %d: %d cells under %d column names: put quotes round a cell that holds %q",
			t.Name, line, filled, len(t.Header), t.separator)
	default:
		row := Row{Cells: make([]string, len(t.Header)), table: t, line: line}
		copy(row.Cells, cells)
		t.Rows = append(t.Rows, row)
	}
	return nil
}

func canonical(name string) string {
	return strings.ToLower(strings.Join(strings.Fields(strings.ReplaceAll(name, "-", " ")), "_"))
}

func (t *Table) require(names []string) error {
	for _, name := range names {
		if !t.Has(name) {
			return fmt.Errorf("%s has no column %q: its first line must name %s", t.Name, name, strings.Join(names, ", "))
		}
	}
	return nil
}

// Has tells whether there is such a column. Names are given in lower case.
func (t *Table) Has(column string) bool { return len(t.columns[column]) > 0 }

// Err is the first cell that could not be read. Check it after reading the rows.
func (t *Table) Err() error { return t.err }
