package table

import (
	"fmt"
	"math"
	"regexp"
	"strconv"
	"strings"
)

// Row is one line of a table. A bad cell is kept for the table's Err.
type Row struct {
	Cells []string
	table *Table
	line  int
}

// Text is a cell without the spaces round it, or "" if there is no such column.
func (r Row) Text(column string) string {
	at := r.table.columns[column]
	if len(at) == 0 {
		return ""
	}
	if len(at) > 1 && r.table.err == nil {
		r.table.err = fmt.Errorf("%s has %d columns named %q: keep one", r.table.Name, len(at), column)
	}
	return strings.TrimSpace(r.Cells[at[0]])
}

// Optional is a number from low to high, or nil if the cell is empty or says that it is unknown.
func (r Row) Optional(column string, low, high float64) *float64 {
	text := r.Text(column)
	if isUnknown(text) {
		return nil
	}
	if strings.HasSuffix(column, "_pct") {
		text = strings.TrimSpace(strings.TrimSuffix(text, "%"))
	}
	value, ok := r.table.number(text)
	if !ok || value < low || value > high {
		r.Refuse(column, fmt.Sprintf("a plain number from %.10g to %.10g", low, high))
		return nil
	}
	r.checkMarks(column, text)
	return &value
}

var groupedByPoint = regexp.MustCompile(`^[1-9][0-9]{0,2}\.[0-9]{3}$`)

// checkMarks refuses a point that may group thousands, in a file that has decimal commas.
func (r Row) checkMarks(column, text string) {
	t := r.table
	t.decimalComma = t.decimalComma || strings.Contains(text, ",")
	if t.maybeGrouped == nil && groupedByPoint.MatchString(text) {
		t.maybeGrouped = fmt.Errorf("%s, line %d: %s is %q, but other numbers have a decimal comma: use one decimal mark, and none for thousands", t.Name, r.line, column, text)
	}
	if t.decimalComma && t.err == nil {
		t.err = t.maybeGrouped
	}
}

// Number is a cell that must hold a number from low to high.
func (r Row) Number(column string, low, high float64) float64 {
	if value := r.Optional(column, low, high); value != nil {
		return *value
	}
	r.Refuse(column, fmt.Sprintf("a plain number from %.10g to %.10g", low, high))
	return low
}

// Int is a cell that must hold a whole number from low to high.
func (r Row) Int(column string, low, high int) int {
	value := r.Number(column, float64(low), float64(high))
	if value != math.Trunc(value) {
		r.Refuse(column, "a whole number")
	}
	return int(value)
}

// Refuse records that a cell is not what is wanted.
func (r Row) Refuse(column, want string) {
	if r.table.err == nil {
		r.table.err = fmt.Errorf("%s, line %d: %s is %.40q: write %s", r.table.Name, r.line, column, r.Text(column), want)
	}
}

func isUnknown(text string) bool {
	switch strings.ToLower(text) {
	case "", "na", "n/a", "[n/a]", "#n/a", "nan", "null", "none", "-":
		return true
	}
	return false
}

// number takes a comma for the decimal mark, except where commas separate cells and three digits
// follow it: "1,234" could then mean two things.
func (t *Table) number(text string) (float64, bool) {
	if whole, fraction, ok := strings.Cut(text, ","); ok && (t.separator != ',' || len(fraction) != 3 || whole == "0") {
		text = whole + "." + fraction
	}
	value, err := strconv.ParseFloat(text, 64)
	return value, err == nil && !math.IsNaN(value) && !math.IsInf(value, 0)
}
