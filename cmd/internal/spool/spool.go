// Package spool sorts more text than would fit in memory as it is. It keeps the text in sorted,
// compressed batches and merges them as they are read, so it needs no temporary file.
package spool

import (
	"bufio"
	"bytes"
	"compress/flate"
	"encoding/binary"
	"io"
	"iter"
	"slices"
	"strings"
)

// batchBytes is how much is sorted at once. Each batch needs about 50 KiB to be read.
const batchBytes = 4 << 20

type entry struct{ key, value string }

// Spool holds values with their keys. Its zero value is empty.
type Spool struct {
	open      []entry
	openBytes int
	packed    [][]byte
}

// Add keeps a value.
func (s *Spool) Add(key, value string) {
	s.open = append(s.open, entry{key, value})
	if s.openBytes += len(key) + len(value); s.openBytes >= batchBytes {
		s.pack()
	}
}

func (s *Spool) pack() {
	slices.SortStableFunc(s.open, func(a, b entry) int { return strings.Compare(a.key, b.key) })
	var packed bytes.Buffer
	writer, _ := flate.NewWriter(&packed, flate.BestSpeed) // Neither this level nor a write to memory can fail.
	var record []byte
	for _, e := range s.open {
		record = append(binary.AppendUvarint(record[:0], uint64(len(e.key))), e.key...)
		record = append(binary.AppendUvarint(record, uint64(len(e.value))), e.value...)
		_, _ = writer.Write(record)
	}
	_ = writer.Close()
	s.packed, s.open, s.openBytes = append(s.packed, bytes.Clone(packed.Bytes())), nil, 0
}

// Sorted gives the keys and values by key, and those of one key as they were added. It can be called again.
func (s *Spool) Sorted() iter.Seq2[string, string] {
	return func(yield func(string, string) bool) {
		if len(s.open) > 0 {
			s.pack()
		}
		var queue []*cursor // in the order of their entries
		advance := func(c *cursor) {
			if c.next() {
				at, _ := slices.BinarySearchFunc(queue, c, (*cursor).compare)
				queue = slices.Insert(queue, at, c)
			}
		}
		for i, packed := range s.packed {
			advance(&cursor{batch: i, reader: bufio.NewReader(flate.NewReader(bytes.NewReader(packed)))})
		}
		for len(queue) > 0 && yield(queue[0].key, queue[0].value) {
			first := queue[0]
			queue = slices.Delete(queue, 0, 1)
			advance(first)
		}
	}
}

// cursor is at one entry of a batch.
type cursor struct {
	entry
	batch  int
	reader *bufio.Reader
}

func (c *cursor) compare(other *cursor) int {
	if order := strings.Compare(c.key, other.key); order != 0 {
		return order
	}
	return c.batch - other.batch
}

// next is false at the batch's end, which is the only error that reading it can meet.
func (c *cursor) next() bool {
	for _, field := range []*string{&c.key, &c.value} {
		size, err := binary.ReadUvarint(c.reader)
		if err != nil {
			return false
		}
		text := make([]byte, size)
		_, _ = io.ReadFull(c.reader, text)
		*field = string(text)
	}
	return true
}
