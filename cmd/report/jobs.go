package report

import (
	"bufio"
	"cmp"
	"encoding/csv"
	"encoding/json"
	"fmt"
	"io"
	"iter"
	"slices"
	"strings"

	"cotenant/cmd/fleet"
	"cotenant/cmd/text"
)

// Row is one run of a job in brief.
type Row struct {
	fleet.Job
	Mode      fleet.Text `json:"mode"`
	QueueWait *float64   `json:"queue_wait_seconds"`
	fleet.Figures
	// BusyIsPeak says that Busy and ShareUsed are Slurm's figures of each step's busiest moment, and no means.
	BusyIsPeak bool `json:"gpu_busy_is_peak"`
	// IdleWithMemory is the seconds for which it ran nothing and kept its GPU memory, as a mean over its nodes.
	IdleWithMemory *float64   `json:"idle_with_memory_seconds"`
	IdleAction     fleet.Text `json:"idle_action"`
}

// NewRow sums up a job.
func NewRow(job fleet.Job) Row {
	row := Row{
		Job: job, Mode: job.Mode(), QueueWait: job.Waited(), Figures: job.Figures(),
		BusyIsPeak: job.BusyIsPeak(), IdleWithMemory: idleWithMemory(job),
	}
	for i := range job.Runs {
		row.IdleAction = cmp.Or(row.IdleAction, fleet.Text(job.Runs[i].Usage.IdleAction))
	}
	return row
}

func idleWithMemory(job fleet.Job) *float64 {
	if !job.Complete() {
		return nil
	}
	var seconds float64
	for i := range job.Runs {
		idle := job.Runs[i].Usage.IdleWithMemory
		if idle == nil {
			return nil
		}
		seconds += idle.Seconds
	}
	return new(seconds / float64(len(job.Runs)))
}

// Form is a way to print rows. It makes each into text as it comes, so that only the text has to be kept.
type Form interface {
	render(Row) (string, error)
	// write may go through the rows twice. Its writer keeps the first error.
	write(out *bufio.Writer, rendered iter.Seq[string])
}

// cellBreak parts the cells of a rendered row. Clean text has none.
const cellBreak = "\x00"

type tableForm struct {
	screen  *text.Screen
	columns []Column
	header  bool
}

// AsTable is for people. The screen says whether there is colour.
func AsTable(screen *text.Screen, columns []Column, header bool) Form {
	return tableForm{screen, columns, header}
}

func (f tableForm) render(row Row) (string, error) {
	cells := make([]string, len(f.columns))
	for i, column := range f.columns {
		cells[i] = column.pretty(f.screen, row)
	}
	return strings.Join(cells, cellBreak), nil
}

func (f tableForm) write(out *bufio.Writer, rendered iter.Seq[string]) {
	headings := make([]string, len(f.columns))
	for i, column := range f.columns {
		if column.number {
			headings[i] = ">"
		}
		if f.header {
			headings[i] += column.Name
		}
	}
	layout := f.screen.NewLayout(headings)
	var needed []footnote
	for row := range rendered {
		cells := strings.Split(row, cellBreak)
		layout.Fit(cells)
		for i, column := range f.columns {
			for _, note := range column.footnotes {
				if strings.Contains(cells[i], note.mark) && !slices.Contains(needed, note) {
					needed = append(needed, note)
				}
			}
		}
	}
	if f.header {
		fmt.Fprintln(out, layout.Format(layout.Header))
	}
	for row := range rendered {
		fmt.Fprintln(out, layout.Format(strings.Split(row, cellBreak)))
	}
	if f.header {
		for _, note := range needed {
			fmt.Fprintln(out, note.mark, note.text)
		}
	}
}

type delimitedForm struct {
	columns   []Column
	delimiter string
	header    bool
}

// AsDelimited is for scripts: CSV if the delimiter is a comma, and otherwise as sacct -P does, but with "?"
// for a delimiter inside a value.
func AsDelimited(columns []Column, delimiter string, header bool) Form {
	return delimitedForm{columns, delimiter, header}
}

func (f delimitedForm) render(row Row) (string, error) {
	cells := make([]string, len(f.columns))
	for i, column := range f.columns {
		if f.delimiter == "," {
			cells[i] = text.Cell(column.plain(row))
		} else {
			cells[i] = strings.ReplaceAll(text.Clean(column.plain(row)), f.delimiter, "?")
		}
	}
	return strings.Join(cells, cellBreak), nil
}

func (f delimitedForm) write(out *bufio.Writer, rendered iter.Seq[string]) {
	asCSV := csv.NewWriter(out)
	defer asCSV.Flush()
	write := func(cells []string) {
		if f.delimiter == "," {
			_ = asCSV.Write(cells)
		} else {
			fmt.Fprintln(out, strings.Join(cells, f.delimiter))
		}
	}
	if f.header {
		write(namesOf(f.columns))
	}
	for row := range rendered {
		write(strings.Split(row, cellBreak))
	}
}

type jsonForm struct{}

// AsJSON is an array, with a row to a line.
func AsJSON() Form { return jsonForm{} }

func (jsonForm) render(row Row) (string, error) {
	encoded, err := json.Marshal(row)
	if err != nil {
		return "", fmt.Errorf("job %s: %w", row.DisplayID, err)
	}
	return string(encoded), nil
}

func (jsonForm) write(out *bufio.Writer, rendered iter.Seq[string]) {
	fmt.Fprint(out, "[")
	separator := "\n"
	for row := range rendered {
		fmt.Fprint(out, separator, row)
		separator = ",\n"
	}
	fmt.Fprint(out, "\n]\n")
}

func writeRows(out io.Writer, form Form, rows []Row) (err error) {
	rendered := make([]string, len(rows))
	for i, row := range rows {
		if rendered[i], err = form.render(row); err != nil {
			return err
		}
	}
	buffered := bufio.NewWriter(out)
	form.write(buffered, slices.Values(rendered))
	return buffered.Flush()
}

// DrawJobs lays a few rows out as a table, in the order given. A Listing is for many.
func DrawJobs(s *text.Screen, rows []Row, chosen []Column, header bool) {
	_ = writeRows(s, AsTable(s, chosen, header), rows) // neither a table nor a screen can fail
}

// WriteDelimited writes rows for scripts, in the order given.
//
// Deprecated: use a Listing with AsDelimited.
func WriteDelimited(out io.Writer, rows []Row, chosen []Column, delimiter string, header bool) error {
	return writeRows(out, AsDelimited(chosen, delimiter, header), rows)
}

// WriteJSON writes rows as an array, in the order given.
//
// Deprecated: use a Listing with AsJSON.
func WriteJSON(out io.Writer, rows []Row) error { return writeRows(out, AsJSON(), rows) }
