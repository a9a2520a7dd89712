package text

import (
	"strings"

	pretty "github.com/jedib0t/go-pretty/v6/text"
)

// Layout lines up rows of clean text without holding them: Fit each row, then Format each.
type Layout struct {
	// Header is nil if no column has a heading.
	Header []string

	right  []bool
	widths []int
}

// NewLayout starts a table. A heading that starts with ">" is set to the right, as for numbers.
func (s *Screen) NewLayout(headings []string) *Layout {
	l := &Layout{}
	for _, heading := range headings {
		heading, right := strings.CutPrefix(heading, ">")
		l.Header, l.right = append(l.Header, s.Paint(Bold, heading)), append(l.right, right)
	}
	if strings.Join(l.Header, "") == "" {
		l.Header = nil
	}
	l.Fit(l.Header)
	return l
}

// Fit widens the columns to hold a row.
func (l *Layout) Fit(cells []string) {
	for i, cell := range cells {
		if i == len(l.widths) {
			l.widths = append(l.widths, 0)
		}
		l.widths[i] = max(l.widths[i], width(cell))
	}
}

// Format gives the line of a row that was fitted.
func (l *Layout) Format(cells []string) string {
	var line strings.Builder
	for i, cell := range cells {
		padding := strings.Repeat(" ", l.widths[i]-width(cell))
		if i < len(l.right) && l.right[i] {
			cell, padding = padding, cell
		}
		line.WriteString(cell)
		line.WriteString(padding)
		line.WriteString("  ")
	}
	return strings.TrimRight(line.String(), " ")
}

// width is quick for plain ASCII, which nearly every cell of a long table is.
func width(cell string) int {
	if strings.ContainsFunc(cell, func(r rune) bool { return r < ' ' || r > '~' }) {
		return pretty.StringWidthWithoutEscSequences(cell)
	}
	return len(cell)
}

// Table adds columns of clean text, with headings as NewLayout takes them.
func (s *Screen) Table(headings []string, rows [][]string) {
	layout := s.NewLayout(headings)
	for _, row := range rows {
		layout.Fit(row)
	}
	if layout.Header != nil {
		s.Line("%s", layout.Format(layout.Header))
	}
	for _, row := range rows {
		s.Line("%s", layout.Format(row))
	}
}
