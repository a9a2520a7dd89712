// Package packed is a binary form of Go structs that reads many times faster than JSON. Like JSON it
// needs no schema: a field is known by a hash of its JSON name, so a reader skips fields that it does
// not know and leaves those that are missing zero. Unlike gob, it keeps a pointer to 0 apart from nil.
//
// A value is a varint, or a length and that many bytes. A struct's bytes are its fields that are not
// zero, each after a two-byte tag whose lowest bit says which of the two it is.
package packed

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"reflect"
	"slices"
	"strings"
)

var errDamaged = errors.New("the record is damaged")

// Codec packs values of one type. It is safe for concurrent use.
type Codec[T any] struct{ root coder }

// For makes the codec of a type that does not contain itself. Call it when the program starts: it
// panics if two fields of a struct have the same tag.
func For[T any]() Codec[T] { return Codec[T]{coderOf(reflect.TypeFor[T]())} }

// Marshal refuses what JSON refuses, such as NaN.
func (c Codec[T]) Marshal(value *T) ([]byte, error) {
	return c.root.put(make([]byte, 0, 1024), reflect.ValueOf(value).Elem())
}

// Unmarshal reads into a zero value. Times come back in the local zone.
func (c Codec[T]) Unmarshal(data []byte, value *T) error {
	// One copy, which every string in the value then shares.
	rest, err := c.root.get(string(data), reflect.ValueOf(value).Elem())
	if err == nil && rest != "" {
		return errDamaged
	}
	return err
}

// UnmarshalAll appends the structs that lie end to end in data. Each has its own copy of its bytes.
// With an error come those that could be read.
func (c Codec[T]) UnmarshalAll(data []byte, values []T) ([]T, error) {
	var records [][]byte
	var damage error
	for len(data) > 0 {
		size, head := binary.Uvarint(data)
		if head <= 0 || size > uint64(len(data)-head) {
			damage = errDamaged
			break
		}
		records, data = append(records, data[:head+int(size)]), data[head+int(size):]
	}
	values = slices.Grow(values, len(records))
	for _, record := range records {
		var zero T
		values = append(values, zero)
		if err := c.Unmarshal(record, &values[len(values)-1]); err != nil {
			values, damage = values[:len(values)-1], err
		}
	}
	return values, damage
}

// CheckLength makes sure that data is as long as the struct in it says, without reading its fields.
func CheckLength(data []byte) error {
	if size, head := binary.Uvarint(data); head <= 0 || size != uint64(len(data)-head) {
		return errDamaged
	}
	return nil
}

// coder writes and reads one type. get returns the input that is left.
type coder struct {
	sized bool // a length and bytes, not a varint
	put   func(out []byte, value reflect.Value) ([]byte, error)
	get   func(in string, into reflect.Value) (string, error)
}

// readVarint is binary.Uvarint for a string, which that would have to copy.
func readVarint(in string) (number uint64, rest string, err error) {
	for i := range min(len(in), binary.MaxVarintLen64) {
		number |= uint64(in[i]&0x7f) << (7 * i)
		if in[i] < 0x80 {
			return number, in[i+1:], nil
		}
	}
	return 0, "", errDamaged
}

func readSized(in string) (body, rest string, err error) {
	size, in, err := readVarint(in)
	if err != nil || size > uint64(len(in)) {
		return "", "", errDamaged
	}
	return in[:size], in[size:], nil
}

func sized(put func([]byte, reflect.Value) ([]byte, error), get func(string, reflect.Value) error) coder {
	return coder{
		sized: true,
		put: func(out []byte, value reflect.Value) ([]byte, error) {
			start := len(out)
			out, err := put(out, value)
			if err != nil {
				return nil, err
			}
			var length [binary.MaxVarintLen64]byte
			return slices.Insert(out, start, binary.AppendUvarint(length[:0], uint64(len(out)-start))...), nil
		},
		get: func(in string, into reflect.Value) (string, error) {
			body, rest, err := readSized(in)
			if err != nil {
				return "", err
			}
			return rest, get(body, into)
		},
	}
}

type field struct {
	coder
	name  string
	index int
	tag   uint16
}

type fields []field

func fieldsOf(t reflect.Type) fields {
	var all fields
	for i := range t.NumField() {
		jsonName, _, _ := strings.Cut(t.Field(i).Tag.Get("json"), ",")
		if !t.Field(i).IsExported() || jsonName == "-" {
			continue
		}
		f := field{coder: coderOf(t.Field(i).Type), name: cmp.Or(jsonName, t.Field(i).Name), index: i}
		f.tag = uint16(crc32.ChecksumIEEE([]byte(f.name)) << 1)
		if f.sized {
			f.tag |= 1
		}
		if other := all.find(f.tag, 0); other >= 0 {
			panic(fmt.Sprintf("packed: %s and %s of %v have the same tag: rename the new one", all[other].name, f.name, t))
		}
		all = append(all, f)
	}
	return all
}

// find looks from where the field is likely to be.
func (all fields) find(tag uint16, likely int) int {
	for i := likely; i < len(all); i++ {
		if all[i].tag == tag {
			return i
		}
	}
	if likely > 0 {
		return all[:likely].find(tag, 0)
	}
	return -1
}

func (all fields) put(out []byte, value reflect.Value) (_ []byte, err error) {
	for i := range all {
		f := &all[i]
		if member := value.Field(f.index); !member.IsZero() {
			if out, err = f.put(binary.LittleEndian.AppendUint16(out, f.tag), member); err != nil {
				return nil, fmt.Errorf("%s: %w", f.name, err)
			}
		}
	}
	return out, nil
}

func (all fields) get(in string, into reflect.Value) (err error) {
	for next := 0; in != "" && err == nil; {
		if len(in) < 2 {
			return errDamaged
		}
		tag := uint16(in[0]) | uint16(in[1])<<8
		switch i := all.find(tag, next); {
		case i >= 0:
			in, err = all[i].get(in[2:], into.Field(all[i].index))
			next = i + 1
		case tag&1 == 1:
			_, in, err = readSized(in[2:])
		default:
			_, in, err = readVarint(in[2:])
		}
	}
	return err
}
