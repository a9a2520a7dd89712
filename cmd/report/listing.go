package report

import (
	"bufio"
	"cmp"
	"encoding/binary"
	"io"
	"slices"
	"strings"

	"cotenant/agent/slurm"
	"cotenant/cmd/fleet"
	"cotenant/cmd/internal/spool"
	"cotenant/cmd/text"
)

// Listing takes jobs in any order, and prints them in sacct's. It keeps only their text, compressed.
type Listing struct {
	Form Form
	// AllRuns lists every run of a requeued job, and not only the last.
	AllRuns bool

	rows spool.Spool
	err  error
}

// Add takes in one run of a job.
func (l *Listing) Add(job fleet.Job) {
	row, err := l.Form.render(NewRow(job))
	l.err = cmp.Or(l.err, err)
	identity := job.Identity()
	l.rows.Add(sortKey(job), text.Clean(strings.Join(identity[:], "|"))+cellBreak+row)
}

// startBytes is the length of the start time with which a key ends.
const startBytes = 8

// sortKey orders jobs as fleet.Compare does.
func sortKey(job fleet.Job) string {
	ref, _ := slurm.ParseJobRef(job.DisplayID)
	key := binary.BigEndian.AppendUint32(make([]byte, 0, 32), ref.Number)
	key = append(binary.BigEndian.AppendUint32(key, uint32(len(job.DisplayID))), job.DisplayID...)
	var start int64
	if job.Start != nil {
		start = max(job.Start.UnixMilli(), 0)
	}
	return string(binary.BigEndian.AppendUint64(key, uint64(start)))
}

// Write prints the jobs.
func (l *Listing) Write(out io.Writer) error {
	if l.err != nil {
		return l.err
	}
	buffered := bufio.NewWriterSize(out, 64<<10)
	l.Form.write(buffered, l.inOrder)
	return buffered.Flush()
}

// inOrder holds back the rows of one id, among which are all the runs of a job.
func (l *Listing) inOrder(yield func(string) bool) {
	type run struct{ identity, row string }
	var id string
	var held []run
	release := func() bool {
		for _, r := range held {
			if !yield(r.row) {
				return false
			}
		}
		held = held[:0]
		return true
	}
	for key, value := range l.rows.Sorted() {
		if next := key[:len(key)-startBytes]; next != id || l.AllRuns {
			if id = next; !release() {
				return
			}
		}
		identity, row, _ := strings.Cut(value, cellBreak)
		held = append(slices.DeleteFunc(held, func(r run) bool { return r.identity == identity }), run{identity, row})
	}
	release()
}
