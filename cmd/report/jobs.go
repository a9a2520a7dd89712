package report

import (
	"bufio"
	"encoding/csv"
	"encoding/json"
	"fmt"
	"io"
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
}

// NewRow sums up a job.
func NewRow(job fleet.Job) Row {
	return Row{Job: job, Mode: job.Mode(), QueueWait: job.Waited(), Figures: job.Figures()}
}

// DrawJobs lays rows out as a table.
func DrawJobs(s *text.Screen, rows []Row, chosen []Column, header bool) {
	headings := make([]string, len(chosen))
	for i, column := range chosen {
		if column.number {
			headings[i] = ">"
		}
		if header {
			headings[i] += column.Name
		}
	}
	cells := make([][]string, len(rows))
	for i, row := range rows {
		for _, column := range chosen {
			cells[i] = append(cells[i], column.pretty(s, row))
		}
	}
	s.Table(headings, cells)
	if header && slices.Contains(headings, ">Busy") && slices.ContainsFunc(rows, func(r Row) bool { return partial(r) != "" }) {
		s.Line("* measured for only a part of the job: see -o Coverage,Missing")
	}
}

// WriteDelimited writes rows for scripts: CSV if the delimiter is a comma, and otherwise as sacct -P does,
// but with "?" for a delimiter inside a value.
func WriteDelimited(out io.Writer, rows []Row, chosen []Column, delimiter string, header bool) error {
	buffered := bufio.NewWriter(out)
	asCSV := csv.NewWriter(buffered)
	cells := make([]string, len(chosen))
	write := func(value func(Column) string) { // the writers keep the first error
		for i, column := range chosen {
			if delimiter == "," {
				cells[i] = text.Cell(value(column))
			} else {
				cells[i] = strings.ReplaceAll(text.Clean(value(column)), delimiter, "?")
			}
		}
		if delimiter == "," {
			_ = asCSV.Write(cells)
		} else {
			fmt.Fprintln(buffered, strings.Join(cells, delimiter))
		}
	}
	if header {
		write(func(c Column) string { return c.Name })
	}
	for _, row := range rows {
		write(func(c Column) string { return c.plain(row) })
	}
	asCSV.Flush()
	return buffered.Flush()
}

// WriteJSON writes rows as an array, one to a line.
func WriteJSON(out io.Writer, rows []Row) error {
	buffered := bufio.NewWriter(out)
	fmt.Fprint(buffered, "[")
	for i, row := range rows {
		encoded, err := json.Marshal(row)
		if err != nil {
			return fmt.Errorf("job %s: %w", row.DisplayID, err)
		}
		if i > 0 {
			fmt.Fprint(buffered, ",")
		}
		fmt.Fprintf(buffered, "\n%s", encoded)
	}
	fmt.Fprintln(buffered, "\n]")
	return buffered.Flush()
}
