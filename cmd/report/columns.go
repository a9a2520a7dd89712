package report

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"cotenant/cmd/fleet"
	"cotenant/cmd/text"
)

// DefaultColumns are those of `cotenant jobs` with no -o.
const DefaultColumns = "JobID,JobName,User,State,Elapsed,GPUs,Mode,Busy,ShareUsed,MemPeak,MemHeld"

// Column is one field of a row, as people read it and as scripts do.
type Column struct {
	Name   string
	number bool
	pretty func(*text.Screen, Row) string
	plain  func(Row) string // "" if unknown

	footnotes []footnote
}

// footnote ends a table in which a cell of its column has the mark.
type footnote struct{ mark, text string }

var (
	partialNote  = footnote{"*", "measured for only a part of the job: see -o Coverage,Missing"}
	borrowedNote = footnote{"x", "marks a multiple: 2x is twice the share, since a job can use GPU time that its neighbours leave idle"}
	peakNote     = footnote{"<=", "at most: Slurm keeps only the busiest moment of each step"}
)

func words[S ~string](name string, width int, of func(Row) S) Column {
	return Column{
		Name: name, plain: func(r Row) string { return string(of(r)) },
		pretty: func(_ *text.Screen, r Row) string { return text.Cut(text.Word(of(r)), width) },
	}
}

func amount[T int | uint32 | float64](name string, format func(float64) string, of func(Row) *T) Column {
	return Column{
		Name: name, number: true,
		pretty: func(_ *text.Screen, r Row) string {
			return text.Or(of(r), func(v T) string { return format(float64(v)) })
		},
		plain: func(r Row) string {
			if value := of(r); value != nil {
				return exact(float64(*value))
			}
			return ""
		},
	}
}

func moment(name string, of func(Row) *time.Time) Column {
	return words(name, 19, func(r Row) string {
		if of(r) == nil {
			return ""
		}
		return text.Time(*of(r))
	})
}

func (c Column) shown(pretty func(*text.Screen, Row) string) Column {
	c.pretty = pretty
	return c
}

func (c Column) noted(footnotes ...footnote) Column {
	c.footnotes = footnotes
	return c
}

func exact(value float64) string {
	return strings.TrimSuffix(strings.TrimRight(strconv.FormatFloat(value, 'f', 4, 64), "0"), ".")
}

var columns = []Column{
	words("JobID", 64, func(r Row) string { return r.DisplayID }),
	amount("JobIDRaw", exact, func(r Row) *uint32 { return r.JobID }),
	words("JobName", 24, func(r Row) fleet.Text { return r.Name }),
	words("Cluster", 32, func(r Row) fleet.Text { return r.Cluster }),
	words("User", 32, func(r Row) fleet.Text { return r.User }),
	words("Account", 32, func(r Row) fleet.Text { return r.Account }),
	words("Partition", 32, func(r Row) fleet.Text { return r.Partition }),
	words("QOS", 32, func(r Row) fleet.Text { return r.QOS }),
	words("State", 32, func(r Row) fleet.Text { return r.State }).shown(func(s *text.Screen, r Row) string { return paintState(s, r.State) }),
	words("NodeList", 32, func(r Row) fleet.Text { return r.NodeList }),
	words("Missing", 32, func(r Row) string { return strings.Join(r.MissingNodes, ",") }),
	moment("Submit", func(r Row) *time.Time { return r.Submit }),
	moment("Start", func(r Row) *time.Time { return r.Start }),
	moment("End", func(r Row) *time.Time { return r.End }),
	amount("Elapsed", text.Clock, func(r Row) *float64 { return r.Elapsed }),
	amount("Wait", text.Clock, func(r Row) *float64 { return r.QueueWait }),
	amount("GPUs", exact, func(r Row) *float64 { return r.GPUs }).shown(func(_ *text.Screen, r Row) string {
		if r.GPUs == nil && r.Shards != nil {
			return holding(r.Job)
		}
		return text.Or(r.GPUs, exact)
	}),
	amount("Shards", exact, func(r Row) *int { return r.Shards }),
	words("GPUType", 48, func(r Row) fleet.Text { return r.GPUType }),
	words("Mode", 32, func(r Row) fleet.Text { return r.Mode }),
	amount("Busy", text.Percent, func(r Row) *float64 { return r.Busy }).shown(func(_ *text.Screen, r Row) string {
		return atMost(r) + text.Or(r.Busy, text.Percent) + partial(r)
	}).noted(partialNote, peakNote),
	amount("ShareUsed", text.Percent, func(r Row) *float64 { return r.ShareUsed }).shown(func(s *text.Screen, r Row) string {
		return s.Paint(useStyle(r.ShareUsed), atMost(r)+text.Or(r.ShareUsed, text.Ratio))
	}).noted(borrowedNote, peakNote),
	amount("Coverage", text.Percent, func(r Row) *float64 { return r.Coverage }),
	amount("MemPeak", text.Size, func(r Row) *float64 { return r.MemoryPeak }),
	amount("MemHeld", text.Size, func(r Row) *float64 { return r.MemoryLimit }),
	amount("CPUs", exact, func(r Row) *int { return r.CPUs }),
	amount("CPUsUsed", text.Number, func(r Row) *float64 { return r.CPUCores }),
	amount("EstEnergy", text.Energy, func(r Row) *float64 { return r.EnergyJoules }),
	amount("IdleWithMem", text.Clock, func(r Row) *float64 { return r.IdleWithMemory }),
	words("IdleAction", 32, func(r Row) fleet.Text { return r.IdleAction }),
}

// Other names for columns: sacct's, and those of the JSON.
var aliases = map[string]string{"name": "jobname", "alloccpus": "cpus", "ncpus": "cpus", "energy": "estenergy", "elapsedraw": "elapsed", "gpubusy": "busy"}

// partial marks a figure that rests on a part of the job.
func partial(r Row) string {
	if r.Busy == nil || r.Coverage == nil || *r.Coverage >= 0.8 || len(r.MissingNodes) == 0 && *r.Elapsed*(1-*r.Coverage) <= 2 {
		return ""
	}
	return partialNote.mark
}

func atMost(r Row) string {
	if r.BusyIsPeak {
		return peakNote.mark
	}
	return ""
}

func holding(job fleet.Job) string {
	if job.Shards != nil {
		return fmt.Sprintf("%s:%d", job.GRES, *job.Shards)
	}
	return "gpu:" + text.Or(job.GPUs, exact)
}

// ColumnNames lists what -o takes.
func ColumnNames() []string { return namesOf(columns) }

func namesOf(columns []Column) []string {
	names := make([]string, len(columns))
	for i, column := range columns {
		names[i] = column.Name
	}
	return names
}

// ParseColumns reads a list as sacct's -o does, in any case. A width, as in JobName%40, applies to text.
func ParseColumns(list string) ([]Column, error) {
	if strings.EqualFold(list, "all") {
		return columns, nil
	}
	var chosen []Column
	for _, item := range strings.Split(strings.TrimRight(list, ", "), ",") {
		name, width, _ := strings.Cut(strings.ToLower(strings.NewReplacer("_", "", " ", "").Replace(item)), "%")
		index := slices.IndexFunc(columns, func(c Column) bool {
			return strings.EqualFold(c.Name, name) || strings.EqualFold(c.Name, aliases[name])
		})
		if index < 0 {
			return nil, fmt.Errorf("%.40q is not a column: use all, or some of %s", item, strings.Join(ColumnNames(), ","))
		}
		column := columns[index]
		if cells, err := strconv.Atoi(strings.TrimPrefix(width, "-")); err == nil && cells > 0 && !column.number {
			column = words(column.Name, cells, column.plain)
		}
		chosen = append(chosen, column)
	}
	return chosen, nil
}
