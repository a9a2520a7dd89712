package setup

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/aymanbagabas/go-udiff"

	"cotenant/agent/slurm"
)

// Change is what one file needs.
type Change struct {
	File    string   `json:"file"`
	Reasons []string `json:"reasons"`
	Diff    string   `json:"diff"`
}

// draft is a file being edited. Its lines keep their numbers, so edits can come in any order.
type draft struct {
	path, before string
	lines        []string // each with its ending; an edit may put several in one, or none
	added        string
	ending       string
	isNew        bool
	reasons      []string
}

// drafts remembers the first file that could not be read, so that edits need no error handling.
type drafts struct {
	files []*draft
	err   error
}

func (d *drafts) open(path, reason string) *draft {
	// patch does not write through links.
	if target, err := filepath.EvalSymlinks(path); err == nil {
		path = target
	} else if dir, err := filepath.EvalSymlinks(filepath.Dir(path)); err == nil {
		path = filepath.Join(dir, filepath.Base(path))
	}
	at := slices.IndexFunc(d.files, func(file *draft) bool { return file.path == path })
	if at < 0 {
		text, err := slurm.ReadConfText(path)
		file := &draft{path: path, before: text, lines: slices.Collect(strings.Lines(text)), ending: "\n", isNew: errors.Is(err, os.ErrNotExist)}
		if strings.Contains(text, "\r\n") {
			file.ending = "\r\n"
		}
		if !file.isNew {
			d.err = errors.Join(d.err, err)
		}
		at, d.files = len(d.files), append(d.files, file)
	}
	if file := d.files[at]; !slices.Contains(file.reasons, reason) {
		file.reasons = append(file.reasons, reason)
	}
	return d.files[at]
}

func (f *draft) join(lines []string) string {
	var text strings.Builder
	for _, line := range lines {
		text.WriteString(line + f.ending)
	}
	return text.String()
}

func (f *draft) add(lines ...string) { f.added += f.join(lines) }

// addFor adds a key's line, or rewrites the one that was added for it.
func (f *draft) addFor(key, line string) {
	for added := range strings.Lines(f.added) {
		if strings.HasPrefix(added, key+"=") {
			f.added = strings.Replace(f.added, added, line+f.ending, 1)
			return
		}
	}
	f.add(line)
}

// insert puts lines before the one with this index.
func (f *draft) insert(at int, lines ...string) {
	if at >= len(f.lines) {
		f.add(lines...)
		return
	}
	f.lines[at] = f.join(lines) + f.lines[at]
}

// replace puts lines in the place of a statement.
func (d *drafts) replace(old slurm.ConfLine, reason string, lines ...string) {
	file := d.open(old.File, reason)
	if old.Last > len(file.lines) {
		d.err = errors.Join(d.err, fmt.Errorf("%s changed while it was being read: try again", old.File))
		return
	}
	clear(file.lines[old.First-1 : old.Last])
	file.lines[old.First-1] = file.join(lines)
}

func (d *drafts) changes() ([]Change, error) {
	changes := []Change{}
	for _, file := range d.files {
		after := strings.Join(file.lines, "")
		if file.added != "" && after != "" && !strings.HasSuffix(after, "\n") {
			after += file.ending
		}
		after += file.added
		// The header is git's, since only that can make a new script executable.
		header, from := fmt.Sprintf("diff --git a%s b%[1]s\n", file.path), "a"+file.path
		switch {
		case file.isNew && strings.HasPrefix(after, "#!"):
			header, from = header+"new file mode 100755\n", os.DevNull
		case file.isNew:
			header, from = header+"new file mode 100644\n", os.DevNull
		}
		if diff := udiff.Unified(from, "b"+file.path, file.before, after); diff != "" {
			changes = append(changes, Change{File: file.path, Reasons: file.reasons, Diff: header + diff})
		}
	}
	return changes, d.err
}
