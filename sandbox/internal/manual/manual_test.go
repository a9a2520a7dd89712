// Package manual holds the README and the pages in docs to the code.
package manual

import (
	"io/fs"
	"os"
	"path"
	"regexp"
	"slices"
	"strings"
	"testing"
)

var top = os.DirFS("../../..")

func read(t *testing.T, name string) string {
	t.Helper()
	text, err := fs.ReadFile(top, name)
	if err != nil {
		t.Fatal(err)
	}
	return string(text)
}

func pages(t *testing.T) []string {
	names, err := fs.Glob(top, "docs/*.md")
	if err != nil || len(names) == 0 {
		t.Fatal("there are no pages:", err)
	}
	return append(names, "README.md")
}

// source joins the files whose names match.
func source(t *testing.T, wanted func(name string) bool) string {
	var all strings.Builder
	for _, folder := range []string{"agent", "cmd", "db", "etc", "sandbox", "spank"} {
		err := fs.WalkDir(top, folder, func(name string, entry fs.DirEntry, err error) error {
			if err == nil && entry.Type().IsRegular() && wanted(name) {
				all.WriteString(read(t, name))
			}
			return err
		})
		if err != nil {
			t.Fatal(err)
		}
	}
	return all.String()
}

func matches(pattern, text string) (found []string) {
	for _, match := range regexp.MustCompile(pattern).FindAllStringSubmatch(text, -1) {
		found = append(found, match[1])
	}
	return found
}

func anchors(page string) []string {
	punctuation := regexp.MustCompile(`[^\pL\d _-]`)
	headings := matches(`(?m)^#+ (.*)`, page)
	for i, heading := range headings {
		headings[i] = strings.ReplaceAll(punctuation.ReplaceAllString(strings.ToLower(heading), ""), " ", "-")
	}
	return headings
}

func TestEveryLinkLeadsSomewhere(t *testing.T) {
	for _, page := range pages(t) {
		for _, link := range matches(`\]\(([^):]+)\)`, read(t, page)) {
			file, anchor, _ := strings.Cut(link, "#")
			target := page
			if file != "" {
				target = path.Join(path.Dir(page), file)
			}
			if _, err := fs.Stat(top, target); err != nil || anchor != "" && !slices.Contains(anchors(read(t, target)), anchor) {
				t.Errorf("%s links to %s, which is not there", page, link)
			}
		}
	}
}

func TestTheREADMEListsEveryPage(t *testing.T) {
	readme := read(t, "README.md")
	for _, page := range pages(t) {
		if page != "README.md" && !strings.Contains(readme, "("+page) {
			t.Errorf("%s is missing", page)
		}
	}
}

func TestEveryMakeTargetAndTestThatAPageNamesExists(t *testing.T) {
	rules := read(t, "Makefile") + source(t, func(name string) bool { return path.Ext(name) == ".mk" })
	targets := strings.Fields(strings.Join(matches(`(?m)^([a-z][a-z -]*):`, rules), " "))
	tests := matches(`(?m)^func (Test\w+)`, source(t, func(name string) bool { return strings.HasSuffix(name, "_test.go") }))
	for _, page := range pages(t) {
		text := read(t, page)
		for _, name := range append(matches("(?m)(?:`|^)make (?:-s )?([a-z][a-z-]+)", text), matches(`\b(Test[A-Z]\w+)`, text)...) {
			if !slices.Contains(targets, name) && !slices.Contains(tests, name) {
				t.Errorf("%s names %s, which does not exist", page, name)
			}
		}
	}
}

// A row names its tests in a comment, which readers do not see.
func TestEveryPromiseNamesItsTests(t *testing.T) {
	for page, heading := range map[string]string{"docs/operating.md": "## When something fails\n", "docs/security.md": "## What a user cannot do\n"} {
		_, section, _ := strings.Cut(read(t, page), heading)
		section, _, _ = strings.Cut(section, "\n## ")
		rows := matches(`(?m)^(\| .*)`, section)
		if len(rows) < 2 {
			t.Fatalf("%s has no table under %q", page, heading)
		}
		for _, row := range rows[1:] {
			if !strings.Contains(row, "<!-- Test") {
				t.Errorf("%s: no test is named in %.60s", page, row)
			}
		}
	}
}

func TestTroubleshootingQuotesMessagesThatExist(t *testing.T) {
	programs := source(t, func(name string) bool {
		return slices.Contains([]string{".go", ".c", ".lua"}, path.Ext(name)) && !strings.Contains(name, "test")
	})
	quotes := matches("(?m)^\\|(?: |[^|]*(?:says|says that|fails with|after it) )`([^`]+ [^`]+ [^`]+)`", read(t, "docs/troubleshooting.md"))
	if len(quotes) == 0 {
		t.Fatal("the page quotes no message")
	}
	for _, quote := range quotes {
		if !strings.Contains(programs, quote) {
			t.Errorf("no program says %q", quote)
		}
	}
}
