package selftest

import (
	"os"
	"os/user"
	"path"
	"regexp"
	"strings"
	"unicode"
)

var (
	// MPS prints UUIDs cut short.
	uuidPattern = regexp.MustCompile(`(GPU|MIG)-[0-9a-fA-F]{8}[0-9a-fA-F-]*`)
	pathPattern = regexp.MustCompile(`(^|[\s"'=:(\[])(/[^\s"':,)\]\\]+)`)
)

// scrubber takes out of a program's words whatever would tell whose machine it ran on.
type scrubber struct {
	folders []string
	names   []*regexp.Regexp
}

func newScrubber(folders ...string) scrubber {
	host, _ := os.Hostname()
	short, _, _ := strings.Cut(host, ".")
	names := []string{host, short}
	if account, err := user.Current(); err == nil && account.Uid != "0" {
		names = append(names, account.Username)
	}
	return scrubberOf(folders, names)
}

func scrubberOf(folders, names []string) scrubber {
	s := scrubber{folders: folders}
	for _, name := range names {
		if name != "" {
			s.names = append(s.names, regexp.MustCompile(`\b`+regexp.QuoteMeta(name)+`\b`))
		}
	}
	return s
}

func (s scrubber) text(text string) string {
	for _, folder := range s.folders {
		if len(folder) > 1 {
			text = strings.ReplaceAll(text, folder, "/…")
		}
	}
	text = pathPattern.ReplaceAllStringFunc(text, func(match string) string {
		lead, rest, _ := strings.Cut(match, "/")
		if strings.HasPrefix(rest, "dev/nvidia") {
			return match
		}
		return lead + "…/" + path.Base(rest)
	})
	text = uuidPattern.ReplaceAllString(text, "$1-…")
	for _, name := range s.names {
		text = name.ReplaceAllString(text, "NAME")
	}
	text = strings.Join(strings.FieldsFunc(text, unicode.IsControl), " ")
	return strings.ToValidUTF8(text[:min(len(text), maxRawLine)], "")
}

func (s scrubber) texts(texts []string) []string {
	clean := []string{}
	for _, text := range texts {
		clean = append(clean, s.text(text))
	}
	return clean
}

func (s scrubber) result(r Result) Result {
	r.Reason, r.Seen, r.Raw = s.text(r.Reason), s.texts(r.Seen), s.texts(r.Raw)
	r.Figures = append([]Figure{}, r.Figures...)
	return r
}

// Scrubbed is the result without the names of this host, its user, its GPUs and its folders.
func (r Result) Scrubbed(folders ...string) Result { return newScrubber(folders...).result(r) }
