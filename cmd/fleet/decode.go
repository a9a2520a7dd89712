package fleet

import (
	"context"
	"fmt"

	"cotenant/agent/share"
	"cotenant/agent/slurm"
	"cotenant/agent/summary"
)

const (
	batchSize = 128
	// maxNamed is how many rows, and how many summaries, are named when they cannot be read.
	maxNamed = 20
)

type (
	recordReader func(slurm.Dump, func(slurm.Record) error) error
	recordUser   func(*slurm.Record, []share.Run)
)

// batch is some records on their way from the reader, through a decoder, to the caller.
type batch struct {
	records      []slurm.Record
	runs         [batchSize][]share.Run
	badRows      []string
	badSummaries []string
}

// decode calls use for each record that read finds, with the runs of which there is a summary.
// Summaries are most of the work of a long report, so they are decoded on all cores.
func (s *Source) decode(ctx context.Context, name string, detail bool, use recordUser, read recordReader) error {
	produce := func(send func(func() (*batch, error))) error {
		next := &batch{}
		flush := func() {
			full := next
			send(func() (*batch, error) { return full.decode(detail), nil })
			next = &batch{records: make([]slurm.Record, 0, batchSize)}
		}
		defer flush()
		dump := slurm.Dump{CommentField: s.CommentField, BadRow: func(line int, err error) {
			next.badRows = append(next.badRows, fmt.Sprintf("%s, line %d: %v", name, line, err))
			if len(next.badRows) == batchSize {
				flush()
			}
		}}
		return read(dump, func(record slurm.Record) error {
			next.records = append(next.records, record)
			if len(next.records) < batchSize {
				return nil
			}
			flush()
			return ctx.Err()
		})
	}
	badSummaries, pairer := 0, newPairer(use, s.Dump != nil)
	err := inParallel(produce, func(b *batch) {
		s.name(b.badRows, &s.BadRows)
		s.name(b.badSummaries, &badSummaries)
		for i := range b.records {
			pairer.add(&b.records[i], b.runs[i])
		}
	})
	pairer.flush()
	if badSummaries > maxNamed {
		s.warn(fmt.Sprintf("%d summaries could not be read in all", badSummaries))
	}
	return err
}

func (s *Source) name(complaints []string, count *int) {
	for _, complaint := range complaints {
		if *count++; *count <= maxNamed {
			s.warn(complaint)
		}
	}
}

func (b *batch) decode(detail bool) *batch {
	read := summary.DecodeBrief
	if detail {
		read = summary.Decode
	}
	for i := range b.records {
		record := &b.records[i]
		runs, err := read(record.Comment)
		if err == nil && len(runs) == 0 {
			err = addJobstats(record)
		}
		if err != nil {
			b.badSummaries = append(b.badSummaries, fmt.Sprintf("job %s: %v", record.DisplayID, err))
		}
		b.runs[i] = runs
	}
	return b
}
