// Package released holds what each release stored, sent and printed, and the tests that today's code
// still agrees with it. The script pin wrote the folders of testdata, and nothing else may change them.
package released

import (
	"encoding/json"
	"fmt"
	"maps"
	"reflect"
	"slices"
)

// LostValues lists the places at which the JSON now lacks a value of the JSON then, or has another.
// A field that was added is no loss.
func LostValues(then, now []byte) ([]string, error) { return compare(then, now, lostValues) }

// LostFields lists the fields of the JSON then that the JSON now lacks, or gives another type.
// The items of a list count as one. Either side may have null, since any figure can be unknown.
func LostFields(then, now []byte) ([]string, error) { return compare(then, now, lostFields) }

func compare(then, now []byte, lost func(path string, then, now any) []string) ([]string, error) {
	var thenValue, nowValue any
	if err := json.Unmarshal(then, &thenValue); err != nil {
		return nil, fmt.Errorf("the released JSON: %w", err)
	}
	if err := json.Unmarshal(now, &nowValue); err != nil {
		return nil, fmt.Errorf("today's JSON: %w", err)
	}
	return lost("", thenValue, nowValue), nil
}

func lostValues(path string, then, now any) (lost []string) {
	thenObject, _ := then.(map[string]any)
	nowObject, _ := now.(map[string]any)
	thenList, _ := then.([]any)
	nowList, _ := now.([]any)
	switch {
	case thenObject != nil && nowObject != nil:
		for _, key := range slices.Sorted(maps.Keys(thenObject)) {
			if value, found := nowObject[key]; found {
				lost = append(lost, lostValues(path+"."+key, thenObject[key], value)...)
			} else {
				lost = append(lost, path+"."+key+" is gone")
			}
		}
	case len(thenList) > 0 && len(thenList) == len(nowList):
		for i := range thenList {
			lost = append(lost, lostValues(fmt.Sprintf("%s[%d]", path, i), thenList[i], nowList[i])...)
		}
	case !reflect.DeepEqual(then, now):
		lost = append(lost, fmt.Sprintf("%s was %v, and is %v", path, then, now))
	}
	return lost
}

func lostFields(path string, then, now any) []string { return lostAmong(path, []any{then}, []any{now}) }

// lostAmong compares all the values that stand at one path.
func lostAmong(path string, then, now []any) (lost []string) {
	thenShape, nowShape := shapeOf(then), shapeOf(now)
	if len(now) > 0 && len(nowShape.types) == 0 {
		return nil
	}
	for name := range thenShape.types {
		if !nowShape.types[name] {
			return []string{fmt.Sprintf("%s has no %s any more", path, name)}
		}
	}
	for _, key := range slices.Sorted(maps.Keys(thenShape.children)) {
		if values, found := nowShape.children[key]; found {
			lost = append(lost, lostAmong(path+key, thenShape.children[key], values)...)
		} else {
			lost = append(lost, path+key+" is gone")
		}
	}
	return lost
}

// shape is the types of some values, apart from null, and what they hold by ".key" or "[]".
type shape struct {
	types    map[string]bool
	children map[string][]any
}

func shapeOf(values []any) shape {
	s := shape{types: map[string]bool{}, children: map[string][]any{}}
	for _, value := range values {
		if value != nil {
			s.types[reflect.TypeOf(value).Kind().String()] = true
		}
		object, _ := value.(map[string]any)
		for key, child := range object {
			s.children["."+key] = append(s.children["."+key], child)
		}
		if list, _ := value.([]any); len(list) > 0 {
			s.children["[]"] = append(s.children["[]"], list...)
		}
	}
	return s
}
