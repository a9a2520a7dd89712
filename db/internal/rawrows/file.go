// Package rawrows reads the rows of a damaged SQLite file page by page, as
// https://www.sqlite.org/fileformat.html lays them out. SQLite finds a row only through every page
// above it, so one bad page can hide a whole table, and its own recovery is not in the library that
// we link. Nothing in the file is trusted: what does not parse is passed over.
package rawrows

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io/fs"
	"os"
)

const (
	defaultPageSize = 4096
	logHeaderSize   = 32
	frameHeaderSize = 24
)

var magic = []byte("SQLite format 3\x00")

func u16(data []byte) int { return int(binary.BigEndian.Uint16(data)) }
func u32(data []byte) int { return int(binary.BigEndian.Uint32(data)) }

// file is a database as of the last commit in its write-ahead log.
type file struct {
	main, log *os.File // log may be nil
	pageSize  int
	pages     int
	inLog     map[int]int64 // the offset of a page's last committed copy
}

func open(path string) (*file, error) {
	main, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	f := &file{main: main, pageSize: defaultPageSize, inLog: map[int]int64{}}
	info, err := main.Stat()
	if err != nil {
		return nil, errors.Join(err, f.close())
	}
	if header := f.page(1); bytes.HasPrefix(header, magic) {
		if size := u16(header[16:]); size >= 512 && size&(size-1) == 0 {
			f.pageSize = size
		}
	}
	f.pages = int(info.Size()) / f.pageSize
	if f.log, err = os.Open(path + "-wal"); err == nil {
		f.readLog()
	} else if !errors.Is(err, fs.ErrNotExist) {
		return nil, errors.Join(err, f.close())
	}
	return f, nil
}

func (f *file) close() error {
	if f.log == nil {
		return f.main.Close()
	}
	return errors.Join(f.main.Close(), f.log.Close())
}

// readLog takes the frames that carry the header's salt, since others are from before the log began again.
func (f *file) readLog() {
	header, frame := make([]byte, logHeaderSize), make([]byte, frameHeaderSize)
	if _, err := f.log.ReadAt(header, 0); err != nil {
		return
	}
	uncommitted, mostPages := map[int]int64{}, f.pages
	for at := int64(logHeaderSize); ; at += int64(frameHeaderSize + f.pageSize) {
		if _, err := f.log.ReadAt(frame, at); err != nil || !bytes.Equal(frame[8:16], header[16:24]) {
			return
		}
		uncommitted[u32(frame)] = at + frameHeaderSize
		mostPages++
		if pagesAfterCommit := u32(frame[4:]); pagesAfterCommit > 0 {
			for number, offset := range uncommitted {
				f.inLog[number] = offset
			}
			clear(uncommitted)
			f.pages = min(pagesAfterCommit, mostPages)
		}
	}
}

// page returns zeros for a page that cannot be read. The first page is 1.
func (f *file) page(number int) []byte {
	page := make([]byte, f.pageSize)
	if offset, logged := f.inLog[number]; logged {
		_, _ = f.log.ReadAt(page, offset)
	} else if number > 0 {
		_, _ = f.main.ReadAt(page, int64(number-1)*int64(f.pageSize))
	}
	return page
}

// unusedPages lists the pages that hold no live rows. A free page still has the rows that were
// deleted or moved from it. Both the free list and the pointer map name it, so either may be lost.
func (f *file) unusedPages() map[int]bool {
	const entrySize = 5
	freeEntry := []byte{2, 0, 0, 0, 0}
	unused := map[int]bool{}
	header := f.page(1)
	hasHeader := bytes.HasPrefix(header, magic)
	if !hasHeader || u32(header[52:]) != 0 { // only a file with auto_vacuum has a pointer map, as ours does
		for first, entries := 2, f.pageSize/entrySize; first <= f.pages; first += entries + 1 {
			pointers := f.page(first)
			for i := range entries {
				unused[first+1+i] = bytes.HasPrefix(pointers[i*entrySize:], freeEntry)
			}
		}
	}
	seen := map[int]bool{}
	for trunk := u32(header[32:]); hasHeader && trunk > 0 && trunk <= f.pages && !seen[trunk]; {
		list := f.page(trunk)
		seen[trunk], unused[trunk] = true, true
		count := u32(list[4:])
		if 8+4*count > f.pageSize {
			break
		}
		for i := range count {
			unused[u32(list[8+4*i:])] = true
		}
		trunk = u32(list)
	}
	return unused
}
