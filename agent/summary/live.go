package summary

import (
	"fmt"
	"strings"

	"cotenant/agent/share"
)

const liveStart = "[" + marker + "-live: "

// Live is what a node last said of a job that still runs. It travels as a mark in the job's
// AdminComment, where slurmctld shows it only to those who may see the job.
type Live struct {
	Run share.Run
	// Recent has the time of these figures, the means since the node's last mark, and the latest sizes.
	Recent share.Sample
	// MIGStart is the first memory slice of the job's instance, if it has one.
	MIGStart *uint64
}

func (l *Live) fields(t *tuple) {
	instant(t, &l.Recent.Time)
	number(t, &l.Recent.Seconds, one)
	optionalNumber(t, &l.Recent.GPUBusy, percent)
	optionalNumber(t, &l.Recent.GPUUsed, percent)
	optionalNumber(t, &l.Recent.GPUMemory, mib)
	optionalNumber(t, &l.Recent.Watts, one)
	optionalNumber(t, &l.Recent.CPUCores, one)
	optionalNumber(t, &l.Recent.RSS, mib)
	optionalNumber(t, &l.MIGStart, one)
	optionalNumber(t, &l.Recent.GPUAllocated, mib)
}

func (l Live) mark() string {
	l.Run.Nodes = nil // squeue has them
	return liveStart + write(l.fields) + " " + formatBody(l.Run, withEverything) + "]"
}

func parseLive(text string, brief bool) (live Live, err error) {
	now, body, _ := strings.Cut(text, " ")
	t := tuple{reading: true, separator: ',', in: now}
	if live.fields(&t); t.err != nil {
		return live, t.err
	}
	return live, parsePart(body, brief, &live.Run)
}

// keepLive returns the comment without the live marks that keep turns down, and the space before each.
func keepLive(comment string, keep func(text string) bool) string {
	for at := 0; ; {
		before, rest, found := strings.Cut(comment[at:], liveStart)
		text, after, closed := strings.Cut(rest, "]")
		if !found || !closed {
			return comment
		}
		if keep(text) {
			at = len(comment) - len(after)
			continue
		}
		head := strings.TrimSuffix(comment[:at+len(before)], " ")
		if head == "" {
			after = strings.TrimPrefix(after, " ")
		}
		comment, at = head+after, len(head)
	}
}

func withoutLive(comment string) string {
	return keepLive(comment, func(string) bool { return false })
}

// WithLive returns the comment with a node's mark in place of its last one, and of those of earlier runs.
func WithLive(comment string, live Live) string {
	comment = keepLive(comment, func(text string) bool {
		other, err := parseLive(text, true)
		return err == nil && other.Run.Restart == live.Run.Restart && other.Run.Node != live.Run.Node
	})
	if comment == "" {
		return live.mark()
	}
	return comment + " " + live.mark()
}

// DecodeLive returns the marks in a comment, which may be of an earlier run. Unless detail is set, they
// lack what DecodeBrief leaves out. With an error come those that could be read.
func DecodeLive(comment string, detail bool) (marks []Live, err error) {
	keepLive(comment, func(text string) bool {
		if live, problem := parseLive(text, !detail); problem != nil {
			err = fmt.Errorf("its live figures are damaged: %w", problem)
		} else {
			marks = append(marks, live)
		}
		return true
	})
	return marks, err
}
