package slurm

import (
	"cmp"
	"encoding/csv"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
)

// DumpCommand saves all that the reader uses.
const DumpCommand = "sacct -P -a -D -S START -o JobID,JobIDRaw,JobName,User,Account,Partition,QOS,State,Submit,Start,End,Elapsed,NodeList,AllocTRES,AdminComment,TRESUsageInTot"

// maxAlignments bounds the search for the delimiters that belong to a user's text.
const maxAlignments = 2000

var (
	errTooFewFields = errors.New("too few fields")
	delimiterForm   = regexp.MustCompile(`[^\w "'%-]+`)
)

// layout is what a dump's header says about its rows.
type layout struct {
	delimiter string
	quoted    bool // cells are quoted, as a spreadsheet writes them
	names     []string
	columns   []column
	fields    []string // reused between rows
}

// readLayout returns nil if the line is not a header.
func readLayout(line, delimiter, commentField string) (*layout, error) {
	if !strings.Contains(columnKey(strings.ReplaceAll(line, "%", "")), "jobid") {
		return nil, nil
	}
	l := &layout{delimiter: cmp.Or(delimiter, delimiterForm.FindString(strings.TrimLeft(line, "# ")))}
	if l.delimiter == "" {
		if words := strings.Fields(line); len(words) > 1 && slices.Contains(words, "JobID") {
			return nil, errors.New("it is sacct's table for people, which cuts values short: save it again with sacct -P")
		}
		l.delimiter = "|"
	}
	if strings.Trim(l.delimiter, ",") == "" || strings.Trim(l.delimiter, ";") == "" || strings.Trim(l.delimiter, "\t") == "" {
		l.delimiter, l.quoted = l.delimiter[:1], true
	}
	l.quoted = l.quoted || len(l.delimiter) == 1 && strings.Contains(line, `"`)

	has := map[string]bool{}
	for _, name := range l.split(line) {
		key := columnKey(name)
		known := columns[key]
		switch key {
		case "alloctres":
			known = allocationColumn()
		case columnKey(cmp.Or(commentField, "AdminComment")):
			known = commentColumn
			if key == "admincomment" {
				known = bothCommentsColumn
			}
		}
		has[key] = true
		l.names, l.columns = append(l.names, strings.TrimSpace(name)), append(l.columns, known)
	}
	if !has["jobid"] && !has["jobidraw"] {
		return nil, nil
	}
	if !has["jobid"] {
		l.columns[slices.IndexFunc(l.names, func(name string) bool { return columnKey(name) == "jobidraw" })] = columns["jobid"]
	}
	if !has["alloctres"] && !has["allocgres"] {
		return nil, fmt.Errorf("it has no AllocTRES column, which says who held GPUs: save it with\n  %s", DumpCommand)
	}
	return l, nil
}

func (l *layout) split(text string) []string {
	if l.quoted && strings.Contains(text, `"`) {
		reader := csv.NewReader(strings.NewReader(text))
		reader.Comma, reader.TrimLeadingSpace = rune(l.delimiter[0]), l.delimiter != "\t"
		if fields, err := reader.Read(); err == nil && int(reader.InputOffset()) == len(text) {
			return fields
		} // otherwise the quotes are the user's own
	}
	l.fields = slices.AppendSeq(l.fields[:0], strings.SplitSeq(text, l.delimiter))
	return l.fields
}

// parse reads one record, which may hold line breaks.
func (l *layout) parse(text string, into *row) error {
	fields := l.split(text)
	if l.names[len(l.names)-1] == "" && len(fields) == len(l.names)-1 { // sacct -p ends lines with the delimiter; an editor may not
		fields = append(fields, "")
	}
	for len(fields) > len(l.names) && fields[len(fields)-1] == "" && l.quoted {
		fields = fields[:len(fields)-1]
	}
	*into = row{}
	switch surplus := len(fields) - len(l.names); {
	case surplus < 0:
		return fmt.Errorf("%w: %d, where the header has %d", errTooFewFields, len(fields), len(l.names))
	case surplus > 0:
		if budget := maxAlignments; !l.align(into, 0, fields, &budget) {
			return fmt.Errorf("%d fields, where the header has %d", len(fields), len(l.names))
		}
	default:
		for i, field := range fields {
			if err := l.set(into, i, field); err != nil {
				return fmt.Errorf("%.40s: %w", l.names[i], err)
			}
		}
	}
	into.complete()
	return nil
}

func (l *layout) set(into *row, index int, value string) error {
	known := l.columns[index]
	if !known.text && strings.IndexByte(value, '\n') >= 0 {
		return errors.New("the row ends early")
	}
	if known.set == nil {
		return nil
	}
	return known.set(into, strings.TrimSpace(value))
}

// align finds which columns the surplus delimiters belong to, since sacct does not escape them:
// the first way in which every other column still reads as what it is. The job's name and submit line are the likeliest.
func (l *layout) align(into *row, index int, fields []string, budget *int) bool {
	if index == len(l.columns) {
		return len(fields) == 0
	}
	known := l.columns[index]
	surplus := 0
	if known.text || known.list && l.delimiter == "," {
		surplus = len(fields) - (len(l.columns) - index)
	}
	greedy := known.list || slices.Contains([]string{"jobname", "submitline"}, columnKey(l.names[index]))
	before := *into
	for attempt := 0; attempt <= surplus && *budget > 0; attempt++ {
		taken := attempt + 1
		if greedy {
			taken = surplus - attempt + 1
		}
		*into = before
		*budget -= min(surplus, 1)
		if l.set(into, index, strings.Join(fields[:taken], l.delimiter)) == nil && l.align(into, index+1, fields[taken:], budget) {
			return true
		}
	}
	return false
}

// endsInScript tells whether a line with no delimiter is more likely the rest of the last column than damage.
func (l *layout) endsInScript() bool {
	last := l.columns[len(l.columns)-1]
	return last.text && last.set == nil
}
