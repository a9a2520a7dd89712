// Package summary is the text in which a run travels in a comment field of Slurm's accounting: one
// part for each node, as in
//
//	cotenant1(node=n1 mode=mps share=25% busy=43% peak=12.3gib run=41,0,...)
//
// A part holds only characters that sacctmgr and `sacct -P` leave alone, and text around the parts
// is never changed. Unknown stays nil.
package summary

import (
	"cmp"
	"errors"
	"fmt"
	"regexp"
	"strings"

	"cotenant/agent/share"
)

const (
	marker  = "cotenant"
	version = "1"

	// MaxBytes is the size of a comment field in slurmdbd's tables.
	MaxBytes = 65535
	// partsBudget leaves room for the site's own text.
	partsBudget = MaxBytes - 4096
)

// span is where a part stands in a comment.
type span struct {
	start, end    int
	version, body string
	closed        bool
}

func findParts(comment string) []span {
	var spans []span
	for at := 0; ; {
		offset := strings.Index(comment[at:], marker)
		if offset < 0 {
			return spans
		}
		part := span{start: at + offset}
		at = part.start + len(marker)
		rest := strings.TrimLeft(comment[at:], "0123456789")
		part.version = comment[at : len(comment)-len(rest)]
		if part.version == "" || !strings.HasPrefix(rest, "(") {
			continue
		}
		at += len(part.version) + 1
		untilNext, _, _ := strings.Cut(comment[at:], "(")
		part.body, _, part.closed = strings.Cut(untilNext, ")")
		if part.closed {
			at += len(part.body) + 1
		}
		part.end = at
		spans = append(spans, part)
	}
}

func (s span) decode(brief bool, run *share.Run) error {
	switch {
	case s.version != version:
		return fmt.Errorf("a summary has version %.10s, and this release reads %s: upgrade cotenant here", s.version, version)
	case !s.closed:
		return errors.New("a summary is cut short: use sacct -P, which prints whole fields")
	}
	if err := parsePart(s.body, brief, run); err != nil {
		return fmt.Errorf("a summary is damaged: %w", err)
	}
	return nil
}

func sameRun(a, b *share.Run) bool {
	return a.JobID == b.JobID && a.Restart == b.Restart && a.Start.Unix() == b.Start.Unix()
}

// Decode returns the runs in a comment: one for each node that has reported, and for each time that
// the job ran if it was requeued, since only its last record can be written. Other text is skipped.
// With an error come the parts that could be read.
//
// What sacct itself has (cluster, display id, user, account, partition, name and so on) is empty,
// and notes have their kind only, but for a refusal. Nodes lists every node that should report. Figures have three
// digits or more, and sizes are good to a MiB.
func Decode(comment string) ([]share.Run, error) { return decode(comment, false) }

// DecodeBrief is Decode without timelines, histograms and reasons, for reading many jobs.
func DecodeBrief(comment string) ([]share.Run, error) { return decode(comment, true) }

func decode(comment string, brief bool) ([]share.Run, error) {
	if len(comment) > MaxBytes {
		return nil, fmt.Errorf("a comment of %d bytes is longer than the %d that Slurm stores", len(comment), MaxBytes)
	}
	var runs []share.Run
	var firstErr error
	for _, part := range findParts(comment) {
		runs = append(runs, share.Run{})
		if err := part.decode(brief, &runs[len(runs)-1]); err != nil {
			runs, firstErr = runs[:len(runs)-1], cmp.Or(firstErr, err)
		}
	}
	// Only one part of a run lists its nodes, and none does if there is only one.
	for i := range runs {
		for other := 0; runs[i].Nodes == nil && other < len(runs); other++ {
			if sameRun(&runs[i], &runs[other]) {
				runs[i].Nodes = runs[other].Nodes
			}
		}
	}
	for i := range runs {
		if runs[i].Nodes == nil {
			runs[i].Nodes = []string{runs[i].Node}
		}
	}
	return runs, firstErr
}

// Encode returns a run's part.
func Encode(run share.Run) string { return encode(run, true, MaxBytes) }

// encode writes the richest part that leaves as much room for each of the job's other nodes.
func encode(run share.Run, listNodes bool, room int) string {
	nodes := run.Nodes
	budget := (partsBudget - len(formatWords(nodes))) / max(len(nodes), 1)
	run.Nodes = nil
	rich := withEverything
	for rich > totalsOnly && len(formatPart(run, rich)) >= min(budget, room) {
		rich--
	}
	if listNodes && len(nodes) > 1 {
		run.Nodes = nodes
	}
	return formatPart(run, rich)
}

// placeForPart is at the end, but before the marks that the submit filter and the co-scheduler leave:
// they would push the part out of sacct's column.
func placeForPart(comment string) (before, after string) {
	switch at := strings.Index(comment, "["+marker+"-"); {
	case at >= 0 && len(findParts(comment[at:])) == 0:
		return comment[:at], " " + comment[at:]
	case comment == "":
		return "", ""
	default:
		return comment + " ", ""
	}
}

// policyMark names the job's account, which slurmdbd's log of changes would show to every user.
var policyMark = regexp.MustCompile(`\[` + marker + `-policy: [^\]]*\] ?`)

// Merge returns the comment with the run's part added, or put in the place of an earlier one from
// the same node. The comment comes back unchanged if it has that part already. The job has ended, so
// its live marks and its policy's go. The result can be longer than MaxBytes.
func Merge(existing string, run share.Run) string {
	existing = policyMark.ReplaceAllString(withoutLive(existing), "")
	before, after := placeForPart(existing)
	listNodes := true
	for _, part := range findParts(existing) {
		var other share.Run
		switch err := part.decode(true, &other); {
		case err != nil || !sameRun(&run, &other):
		case other.Node == run.Node:
			before, after = existing[:part.start], existing[part.end:]
		case other.Nodes != nil:
			listNodes = false
		}
	}
	return before + encode(run, listNodes, MaxBytes-len(before)-len(after)) + after
}

// Foreign returns the text of a comment that is neither a summary nor a live mark.
func Foreign(comment string) string {
	comment = withoutLive(comment)
	var text strings.Builder
	at := 0
	for _, part := range findParts(comment) {
		if part.closed {
			text.WriteString(comment[at:part.start])
			at = part.end
		}
	}
	return strings.TrimSpace(text.String() + comment[at:])
}
