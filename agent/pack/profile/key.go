package profile

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
)

// Level is how closely the runs of a profile match a job.
type Level string

// The levels, closest first.
const (
	ByArray    Level = "array"    // other tasks of the same array
	ByVariants Level = "variants" // work that differs only in its numbers, once those are seen not to matter
	ByWork     Level = "work"     // the same script, arguments and folder
	ByCommand  Level = "command"  // the same user, name and command
	ByName     Level = "name"
	ByPattern  Level = "pattern" // names that differ only in their digits
	ByUser     Level = "user"
	None       Level = "none"
)

// IsSameJob tells whether the runs are the job's own. Only those may size it; the others help to place it.
func (l Level) IsSameJob() bool {
	return slices.Contains([]Level{ByArray, ByVariants, ByWork, ByCommand, ByName}, l)
}

// Identity is what is known of a job before it runs.
type Identity struct {
	UID     int
	Name    string
	Command string // the script's path or the command line; "" if unknown
	Array   string // the array's job id; "" if there is none, or none yet
	Work    string // the submit filter's digest of what it runs; "" if the filter left the job alone
}

// Key names a profile. It holds only letters, digits and the characters . _ - # /
type Key string

const maxPart = 64

var (
	digits = regexp.MustCompile(`[0-9]+`)
	// anonymous matches the names that Slurm and workflow tools give to unrelated jobs.
	anonymous = regexp.MustCompile(`^(|wrap|sbatch|allocation|interactive|submitit|(ba|z)?sh|python[0-9.]*)$|[[:xdigit:]]{8}(-[[:xdigit:]]{4}){3}-`)
)

// Keys lists the profiles to try, closest first. keys_of in etc/cotenant_auto.lua must make the same keys.
func (id Identity) Keys() []Key {
	key := func(level Level, parts ...string) Key {
		return Key(strings.Join(append([]string{string(level), fmt.Sprint(id.UID)}, parts...), "/"))
	}
	var keys []Key
	name := clean(id.Name)
	if id.Array != "" {
		keys = append(keys, key(ByArray, clean(id.Array)))
	}
	if variants, _, found := strings.Cut(id.Work, "."); found {
		keys = append(keys, key(ByVariants, clean(variants)))
	}
	if id.Work != "" {
		keys = append(keys, key(ByWork, clean(id.Work)))
	}
	if anonymous.MatchString(name) {
		return append(keys, key(ByUser))
	}
	if program := program(id.Command); program != "" {
		keys = append(keys, key(ByCommand, name, program))
	}
	return append(keys, key(ByName, name), key(ByPattern, digits.ReplaceAllString(name, "#")), key(ByUser))
}

// FiledUnder lists the profiles that a run adds to. A name stands for a job only where nothing better is known.
func (id Identity) FiledUnder() []Key {
	return slices.DeleteFunc(id.Keys(), func(key Key) bool { return id.Work != "" && (key.Level() == ByCommand || key.Level() == ByName) })
}

// Level is the first part of a key.
func (k Key) Level() Level {
	level, _, _ := strings.Cut(string(k), "/")
	return Level(level)
}

func program(command string) string {
	words := strings.FieldsFunc(command, func(r rune) bool { return strings.ContainsRune(" \t\n\v\f\r", r) })
	if len(words) == 0 || words[0] == "(null)" { // what Slurm shows for sbatch --wrap
		return ""
	}
	return clean(words[0][strings.LastIndexByte(words[0], '/')+1:])
}

// clean works on bytes, as Lua does.
func clean(text string) string {
	bytes := []byte(text[:min(len(text), maxPart)])
	for i, b := range bytes {
		letter := b >= 'a' && b <= 'z' || b >= 'A' && b <= 'Z'
		if !letter && (b < '0' || b > '9') && b != '.' && b != '-' {
			bytes[i] = '_'
		}
	}
	return string(bytes)
}
