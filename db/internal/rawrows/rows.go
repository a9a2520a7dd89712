package rawrows

import (
	"encoding/binary"
	"errors"
	"math"
)

// The kinds of page that hold rows. A table WITHOUT ROWID is stored as an index is.
const (
	indexInterior = 0x02
	indexLeaf     = 0x0a
	tableLeaf     = 0x0d
)

// Row is a row of some table, or an entry of some index: the file does not say of which.
type Row struct {
	// HasID is false in an index, and in a table WITHOUT ROWID.
	HasID bool
	ID    int64
	// Values are nil, int64, float64, string or []byte. An INTEGER PRIMARY KEY is nil, since it is the ID.
	Values []any
}

// Each visits every row that can be read in the file and its log, until visit fails.
// No connection of this process may have the file open, since closing it here would drop their locks.
func Each(path string, visit func(Row) error) error {
	f, err := open(path)
	if err != nil {
		return err
	}
	return errors.Join(f.each(visit), f.close())
}

func (f *file) each(visit func(Row) error) error {
	unused := f.unusedPages()
	for number := 2; number <= f.pages; number++ { // the first page has only the schema
		if unused[number] {
			continue
		}
		for _, row := range f.rowsOn(f.page(number)) {
			if err := visit(row); err != nil {
				return err
			}
		}
	}
	return nil
}

func (f *file) rowsOn(page []byte) (rows []Row) {
	kind, headerSize, childSize := page[0], 8, 0
	switch kind {
	case indexInterior:
		headerSize, childSize = 12, 4
	case indexLeaf, tableLeaf:
	default:
		return nil
	}
	cells := min(u16(page[3:]), (len(page)-headerSize)/2)
	for i := range cells {
		if at := u16(page[headerSize+2*i:]) + childSize; at >= headerSize+2*cells && at < len(page) {
			if row, ok := f.readCell(page[at:], kind == tableLeaf); ok {
				rows = append(rows, row)
			}
		}
	}
	return rows
}

func (f *file) readCell(cell []byte, hasID bool) (row Row, ok bool) {
	size, cell := varint(cell)
	row.HasID = hasID
	if hasID {
		row.ID, cell = varint(cell)
	}
	if size <= 0 || size > int64(f.pages)*int64(f.pageSize) {
		return row, false
	}
	local := f.localSize(int(size), hasID)
	if local > len(cell) || local < int(size) && local+4 > len(cell) {
		return row, false
	}
	record, link := cell[:local:local], cell[local:]
	for len(record) < int(size) {
		next := u32(link)
		if next < 2 || next > f.pages {
			return row, false
		}
		link = f.page(next)
		record = append(record, link[4:min(len(link), 4+int(size)-len(record))]...)
	}
	row.Values, ok = parseRecord(record)
	return row, ok
}

// localSize is how much of a record is in its cell. The rest is on a chain of overflow pages.
func (f *file) localSize(size int, inTable bool) int {
	most, least := (f.pageSize-12)*64/255-23, (f.pageSize-12)*32/255-23
	if inTable {
		most = f.pageSize - 35
	}
	if size <= most {
		return size
	}
	if local := least + (size-least)%(f.pageSize-4); local <= most {
		return local
	}
	return least
}

// varint reads SQLite's kind, which is big-endian and takes all of a ninth byte. It gives -1 at the data's end.
func varint(data []byte) (value int64, rest []byte) {
	for i, b := range data {
		if i == 8 {
			return value<<8 | int64(b), data[i+1:]
		}
		value = value<<7 | int64(b&0x7f)
		if b < 0x80 {
			return value, data[i+1:]
		}
	}
	return -1, nil
}

// parseRecord is false unless the types in the record's header account for all of its bytes.
func parseRecord(record []byte) (values []any, ok bool) {
	headerSize, types := varint(record)
	sizeBytes := len(record) - len(types)
	if headerSize < int64(sizeBytes) || headerSize > int64(len(record)) {
		return nil, false
	}
	types, body := record[sizeBytes:headerSize], record[headerSize:]
	for len(types) > 0 {
		var serialType int64
		serialType, types = varint(types)
		size := sizeOf(serialType)
		if size < 0 || size > int64(len(body)) {
			return nil, false
		}
		values, body = append(values, valueOf(serialType, body[:size])), body[size:]
	}
	return values, len(body) == 0
}

// These serial types are not whole numbers of 1 to 8 bytes.
const (
	typeNull  = 0
	typeFloat = 7
	typeZero  = 8
	typeOne   = 9
	firstBlob = 12 // from here on, even types are blobs and odd ones are text
)

func sizeOf(serialType int64) int64 {
	switch {
	case serialType >= firstBlob:
		return (serialType - firstBlob) / 2
	case serialType >= typeNull && serialType <= typeOne:
		return [...]int64{0, 1, 2, 3, 4, 6, 8, 8, 0, 0}[serialType]
	default:
		return -1
	}
}

func valueOf(serialType int64, data []byte) any {
	switch {
	case serialType == typeNull:
		return nil
	case serialType == typeFloat:
		return math.Float64frombits(binary.BigEndian.Uint64(data))
	case serialType == typeZero || serialType == typeOne:
		return serialType - typeZero
	case serialType >= firstBlob && serialType%2 == 0:
		return data
	case serialType >= firstBlob:
		return string(data)
	}
	number := int64(int8(data[0]))
	for _, b := range data[1:] {
		number = number<<8 | int64(b)
	}
	return number
}
