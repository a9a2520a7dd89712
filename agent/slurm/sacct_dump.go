package slurm

import (
	"bufio"
	"bytes"
	"compress/gzip"
	"errors"
	"fmt"
	"hash/maphash"
	"io"
	"regexp"
	"strings"
	"unicode/utf8"

	"golang.org/x/text/encoding/charmap"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// Limits of a dump. Its length has none.
const (
	maxLineBytes   = 4 << 20
	maxRecordLines = 200
	maxTitleLines  = 100
	maxEarlySteps  = 1000
)

var jsonStart = regexp.MustCompile(`(?m)^\x{feff}?[ \t]*(\{)\s*"\w+"\s*:`)

// Dump reads saved output of sacct -P with its header, in any column order and with any delimiter,
// or of sacct --json.
type Dump struct {
	// CommentField is the column for Record.Comment; AdminComment if empty.
	CommentField string
	// BadRow, if set, is told of each row that cannot be read. Reading goes on. In JSON, line counts jobs.
	BadRow func(line int, err error)

	delimiter string // empty unless it is known beforehand
}

// Read calls visit for each run of each job, with or without GPUs, in the file's order. Steps are
// folded into the job that they stand next to, and a row that repeats a run is dropped.
func (d Dump) Read(input io.Reader, visit func(Record) error) error {
	text, err := decode(input)
	if err != nil {
		return err
	}
	buffered := bufio.NewReader(text)
	start, _ := buffered.Peek(buffered.Size()) // an error comes again with the first read
	// A title may come first. After a header, JSON is some job's comment.
	if at := jsonStart.FindSubmatchIndex(start); at != nil && !strings.Contains(columnKey(strings.ReplaceAll(string(start[:at[2]]), "%", "")), "jobid") {
		_, _ = buffered.Discard(at[2])
		return d.readJSON(buffered, visit)
	}
	reader := &dumpReader{Dump: d, scanner: bufio.NewScanner(buffered)}
	reader.scanner.Buffer(make([]byte, 64<<10), maxLineBytes)
	reader.scanner.Split(scanLines)
	if err = reader.findHeader(); err == nil {
		err = reader.readJobs(visit)
	}
	if scanErr := reader.scanner.Err(); errors.Is(scanErr, bufio.ErrTooLong) {
		return fmt.Errorf("line %d is longer than 4 MiB: is this sacct's output?", reader.count+1)
	} else if scanErr != nil {
		return scanErr
	}
	return err
}

// decode undoes gzip, UTF-16 and a byte order mark.
func decode(input io.Reader) (io.Reader, error) {
	buffered := bufio.NewReader(input)
	start, _ := buffered.Peek(2) // an error comes again with the first read
	switch string(start) {
	case "\x1f\x8b":
		return gzip.NewReader(buffered)
	case "\xff\xfe", "\xfe\xff":
		return transform.NewReader(buffered, unicode.BOMOverride(transform.Nop)), nil
	default:
		return buffered, nil
	}
}

// scanLines ends a line at LF or CRLF, and at CR in a file that has no LF.
func scanLines(data []byte, atEOF bool) (int, []byte, error) {
	if end := bytes.IndexByte(data, '\n'); end >= 0 {
		return end + 1, bytes.TrimRight(data[:end], "\r"), nil
	}
	if end := bytes.IndexByte(data, '\r'); end >= 0 && (atEOF || end < len(data)-1 && bytes.Count(data, []byte{'\r'}) > 8) {
		return end + 1, data[:end], nil
	}
	return bufio.ScanLines(data, atEOF)
}

type dumpReader struct {
	Dump
	scanner *bufio.Scanner
	layout  *layout
	ahead   []string // lines scanned and not yet taken
	count   int      // lines taken
}

// peek returns a line that has not been taken, counting from 0.
func (r *dumpReader) peek(index int) (string, bool) {
	for len(r.ahead) <= index {
		if !r.scanner.Scan() {
			return "", false
		}
		line := strings.TrimPrefix(r.scanner.Text(), "\ufeff")
		if !utf8.ValidString(line) {
			line, _ = charmap.Windows1252.NewDecoder().String(line) // it maps every byte
		}
		r.ahead = append(r.ahead, line)
	}
	return r.ahead[index], true
}

func (r *dumpReader) take(lines int) {
	r.ahead = r.ahead[:copy(r.ahead, r.ahead[lines:])]
	r.count += lines
}

func (r *dumpReader) findHeader() error {
	var complaint error // a title may quote the command, so a line that looks wrong is not the last word
	for r.count < maxTitleLines {
		line, ok := r.peek(0)
		if !ok {
			break
		}
		r.take(1)
		found, err := readLayout(line, r.delimiter, r.CommentField)
		r.layout = found
		if found != nil && !strings.Contains(line, "sacct ") {
			return nil
		}
		if complaint == nil {
			complaint = err
		}
	}
	if complaint != nil {
		return complaint
	}
	return fmt.Errorf("it has no header with a JobID column: save it with\n  %s", DumpCommand)
}

// withoutRepeats drops a record of a run that has been seen, as in dumps that overlap, and one of no job.
func withoutRepeats(visit func(Record) error) func(Record) error {
	seen, seed := map[uint64]struct{}{}, maphash.MakeSeed()
	return func(job Record) error {
		run := maphash.Comparable(seed, struct {
			cluster, id, state string
			submit, start      int64
		}{job.Cluster, job.DisplayID, job.State, job.Submit.Unix(), job.Start.Unix()})
		if _, repeated := seen[run]; repeated || job.DisplayID == "" {
			return nil
		}
		if !job.Start.IsZero() { // without a start, two runs look alike
			seen[run] = struct{}{}
		}
		return visit(job)
	}
}

func (r *dumpReader) readJobs(visit func(Record) error) error {
	var job, next row
	var early []row // steps that came before their job
	visit = withoutRepeats(visit)
	for r.next(&next) {
		switch {
		case next.step && next.DisplayID == job.DisplayID:
			job.addUsage(&next)
		case next.step:
			if len(early) == maxEarlySteps || len(early) > 0 && early[0].DisplayID != next.DisplayID {
				early = early[:0]
			}
			early = append(early, next)
		default:
			if err := visit(job.Record); err != nil {
				return err
			}
			job = next
			job.addUsage(&next)
			for i := range early {
				if early[i].DisplayID == job.DisplayID {
					job.addUsage(&early[i])
				}
			}
			early = early[:0]
		}
	}
	return visit(job.Record)
}

// next reads the next row that can be read.
func (r *dumpReader) next(into *row) bool {
	for {
		line, ok := r.peek(0)
		if !ok {
			return false
		}
		err := r.layout.parse(line, into)
		if err == nil {
			r.take(1)
			return true
		}
		if lines := r.join(into); lines > 0 {
			r.take(lines)
			return true
		}
		r.take(1)
		if !r.passOver(line) && r.BadRow != nil {
			r.BadRow(r.count, err)
		}
	}
}

// join reads a record whose text has line breaks, and returns its number of lines, or 0.
// It stops at a line that is a record by itself, so that a cut row does not swallow a good one.
func (r *dumpReader) join(into *row) int {
	text := r.ahead[0]
	if !strings.Contains(text, r.layout.delimiter) && !r.layout.columns[0].text {
		return 0
	}
	for lines := 2; lines <= maxRecordLines && len(text) < maxLineBytes; lines++ {
		line, ok := r.peek(lines - 1)
		if !ok || r.layout.parse(line, into) == nil {
			break
		}
		text += "\n" + line
		err := r.layout.parse(text, into)
		if err == nil {
			return lines
		}
		if !errors.Is(err, errTooFewFields) && len(r.layout.split(text)) > 2*len(r.layout.names) {
			break
		}
	}
	return 0
}

// passOver tells whether a line is no row at all: empty, a remark, or the header of another dump.
func (r *dumpReader) passOver(line string) bool {
	if strings.Trim(line, r.layout.delimiter+" \t\"\x1a") == "" || strings.HasPrefix(line, "#") {
		return true
	}
	if found, _ := readLayout(line, r.delimiter, r.CommentField); found != nil {
		r.layout = found
		return true
	}
	return r.layout.endsInScript() && !strings.Contains(line, r.layout.delimiter)
}
