package slurm

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
)

const (
	maxConfBytes = 16 << 20
	maxConfFiles = 1000 // reached through one file's includes
)

// ConfPair is one Key=Value, spelled as the site spelled it.
type ConfPair struct{ Key, Value string }

// ConfLine is one statement of a configuration file, with its continuation lines joined.
type ConfLine struct {
	File        string
	First, Last int // line numbers, from 1
	Pairs       []ConfPair
	Comment     string

	text string
}

// Place is "file:line".
func (l ConfLine) Place() string { return fmt.Sprintf("%s:%d", l.File, l.First) }

// Is tells whether the line starts with this key, as in Is("NodeName").
func (l ConfLine) Is(key string) bool {
	return len(l.Pairs) > 0 && strings.EqualFold(l.Pairs[0].Key, key)
}

// Get is the last value of any of the keys, or "".
func (l ConfLine) Get(keys ...string) string {
	for _, pair := range slices.Backward(l.Pairs) {
		if HasFold(keys, pair.Key) {
			return pair.Value
		}
	}
	return ""
}

// With is a copy in which key has this value. An empty value removes the key.
func (l ConfLine) With(key, value string) ConfLine {
	isKey := func(pair ConfPair) bool { return strings.EqualFold(pair.Key, key) }
	at := slices.IndexFunc(l.Pairs, isKey)
	if at < 0 {
		at = len(l.Pairs)
	} else {
		key = l.Pairs[at].Key
	}
	l.Pairs = slices.DeleteFunc(slices.Clone(l.Pairs), isKey)
	if value != "" {
		l.Pairs = slices.Insert(l.Pairs, at, ConfPair{key, value})
	}
	return l
}

// String writes the line so that Slurm reads the same pairs.
func (l ConfLine) String() string {
	var words []string
	for _, pair := range l.Pairs {
		value := strings.NewReplacer(`\`, `\\`, "#", `\#`).Replace(pair.Value)
		if value == "" || strings.ContainsAny(value, confSpaces) {
			value = `"` + value + `"`
		}
		words = append(words, pair.Key+"="+value)
	}
	return strings.TrimSuffix(strings.Join(append(words, l.Comment), " "), " ")
}

// HasFold tells whether a list holds a word, in any case.
func HasFold(list []string, word string) bool {
	return slices.ContainsFunc(list, func(item string) bool { return strings.EqualFold(item, word) })
}

// ReadConfText reads a text file of a sane size.
func ReadConfText(path string) (string, error) {
	if info, err := os.Stat(path); err == nil && !info.Mode().IsRegular() {
		return "", fmt.Errorf("%s is not a regular file", path)
	}
	file, err := os.Open(path)
	if err != nil {
		return "", err
	}
	defer file.Close()
	text, err := io.ReadAll(io.LimitReader(file, maxConfBytes+1))
	switch {
	case len(text) > maxConfBytes:
		return "", fmt.Errorf("%s is larger than 16 MiB: is it the right file?", path)
	case slices.Contains(text, 0):
		return "", fmt.Errorf("%s is binary or UTF-16, which Slurm cannot read: save it as UTF-8", path)
	case slices.Contains(text, '\r') && !slices.Contains(text, '\n'):
		return "", fmt.Errorf("%s has carriage returns for line endings, which Slurm cannot read: save it with Unix ones", path)
	}
	return string(text), err
}

// splitStatements takes comments off, joins continued lines and leaves out blank ones.
func splitStatements(path, text string) []ConfLine {
	var lines []ConfLine
	var joined, comments []string
	physical := strings.Split(strings.TrimSuffix(strings.TrimPrefix(text, "\uFEFF"), "\n"), "\n")
	for i, raw := range physical {
		code, comment, continued := cutComment(raw)
		joined = append(joined, code)
		if comment != "" {
			comments = append(comments, comment)
		}
		if continued && i+1 < len(physical) {
			continue
		}
		if statement := strings.Trim(strings.Join(joined, ""), confSpaces); statement != "" {
			lines = append(lines, ConfLine{File: path, First: i + 2 - len(joined), Last: i + 1, Comment: strings.Join(comments, " "), text: statement})
		}
		joined, comments = nil, nil
	}
	return lines
}

// cutComment also undoes escapes: a backslash makes the next character plain, or continues the line.
func cutComment(raw string) (code, comment string, continued bool) {
	var plain []byte
	for i := 0; i < len(raw); i++ {
		switch raw[i] {
		case '#':
			return string(plain), strings.TrimSpace(raw[i:]), false
		case '\\':
			if rest := strings.TrimLeft(raw[i+1:], confSpaces); rest == "" || rest[0] == '#' && raw[i+1] != '#' {
				return string(plain), strings.TrimSpace(rest), true
			}
			i++
		}
		plain = append(plain, raw[i])
	}
	return string(plain), "", false
}

const confSpaces = " \t\r\f"

var (
	confPair    = regexp.MustCompile(`^\s*([\w.]+)\s*=\s*(?:"([^"]*)"|([^\s"]\S*)|$)(?:\s|$)`)
	confInclude = regexp.MustCompile(`(?i)^include\s+"?([^"=]+?)"?$`)
)

func (l *ConfLine) parsePairs() error {
	for rest := l.text; strings.TrimLeft(rest, confSpaces) != ""; {
		match := confPair.FindStringSubmatch(rest)
		if match == nil {
			return fmt.Errorf("%s: %.60q is not Key=Value: put a value with spaces in double quotes, and # before a comment",
				l.Place(), strings.TrimSpace(rest))
		}
		l.Pairs = append(l.Pairs, ConfPair{match[1], match[2] + match[3]})
		rest = rest[len(match[0]):]
	}
	return nil
}

// confReader follows includes.
type confReader struct {
	cluster string // what %c stands for
	words   bool   // plugstack.conf: lines are words, and an include may match nothing
	dir     string // the folder in which relative includes start
	opened  int
	lines   []ConfLine
}

func (r *confReader) read(path string) error {
	if r.opened++; r.opened > maxConfFiles {
		return fmt.Errorf("more than %d files are included: does %s include itself?", maxConfFiles, path)
	}
	text, err := ReadConfText(path)
	if err != nil {
		return err
	}
	for _, line := range splitStatements(path, text) {
		if match := confInclude.FindStringSubmatch(line.text); match != nil {
			err = r.include(line, match[1])
		} else {
			err = r.add(line)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (r *confReader) add(line ConfLine) error {
	if !r.words {
		if err := line.parsePairs(); err != nil {
			return err
		}
	}
	if name := line.Get("ClusterName"); name != "" {
		r.cluster = strings.ToLower(name)
	}
	r.lines = append(r.lines, line)
	return nil
}

func (r *confReader) include(line ConfLine, pattern string) error {
	pattern = strings.ReplaceAll(pattern, "%c", r.cluster)
	if !filepath.IsAbs(pattern) {
		pattern = filepath.Join(r.dir, pattern)
	}
	paths, _ := filepath.Glob(pattern)
	if len(paths) == 0 && !r.words && !strings.Contains(pattern, "*") {
		return fmt.Errorf("%s includes %.200q, which is not on this host", line.Place(), pattern)
	}
	for _, path := range paths {
		if err := r.read(path); err != nil {
			return err
		}
	}
	return nil
}

// readOptional reads a file that Slurm does without.
func readOptional(path string, reader confReader) (ConfFile, error) {
	if _, err := os.Stat(path); errors.Is(err, os.ErrNotExist) {
		return ConfFile{Path: path}, nil
	}
	reader.dir = filepath.Dir(path)
	err := reader.read(path)
	return ConfFile{Path: path, Lines: reader.lines}, err
}
