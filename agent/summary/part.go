package summary

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"cotenant/agent/advice"
	"cotenant/agent/share"
)

const (
	maxGPUsPerNode = 64
	maxRefusal     = 400 // characters
)

// A richness is how much of a run its part holds. Jobs on many nodes get poorer parts, to fit the field.
type richness int

const (
	totalsOnly richness = iota
	withDevices
	withEverything
)

// keys are those that each richness writes, beside the headline and the GPUs.
var keys = [...][]string{
	totalsOnly:     {"run", "use", "cpu", "short", "guest", "host", "notes", "nodes"},
	withDevices:    {"run", "ask", "size", "use", "held", "cpu", "kern", "near", "short", "guest", "host", "notes", "why", "nodes"},
	withEverything: {"run", "ask", "size", "use", "held", "cpu", "kern", "line", "near", "short", "guest", "host", "notes", "why", "nodes"},
}

// field reads or writes what one key holds. A reader ignores keys that it does not know.
func field(t *tuple, key string, run *share.Run) {
	switch key {
	case "node":
		word(t, &run.Node)
	case "run":
		number(t, &run.JobID, one)
		number(t, &run.Restart, one)
		instant(t, &run.Start)
		if known(t, &run.End) {
			instant(t, run.End)
		}
		flag(t, &run.Batch)
	case "size":
		sizing(t, run)
	case "ask":
		word(t, &run.Request.Mode)
		number(t, &run.Request.Limit, percent)
		flag(t, &run.Request.Grow)
		flag(t, &run.Request.NoInterposer)
		flag(t, &run.Request.Alone)
	case "use":
		usage(t, &run.Usage)
	case "cpu":
		cpuNeed(t, &run.Usage.CPUNeed)
	case "short":
		if known(t, &run.Usage.Shortfall) {
			shortfall(t, run.Usage.Shortfall)
		}
	case "guest":
		if known(t, &run.Usage.Visit) {
			visit(t, run.Usage.Visit)
		}
	case "host":
		if known(t, &run.Usage.Hosting) {
			hosting(t, run.Usage.Hosting)
		}
	case "held":
		if idle := &run.Usage.IdleWithMemory; known(t, idle) {
			number(t, &(*idle).KnownSeconds, one)
			number(t, &(*idle).Seconds, one)
			number(t, &(*idle).LongSeconds, one)
		}
	case "kern":
		if known(t, &run.Usage.Kernels) {
			kernels(t, run.Usage.Kernels)
		}
	case "near":
		if known(t, &run.Usage.Neighbours) {
			neighbours(t, run.Usage.Neighbours)
		}
	case "line":
		sketch(t, &run.Usage.Timeline)
	case "notes":
		for i := range items(t, &run.Notes) {
			word(t, &run.Notes[i].Kind)
		}
	case "why": // The text of a refusal is kept, since nothing else in the part would explain it.
		if at := slices.IndexFunc(run.Notes, isRefusal); at >= 0 && !t.brief {
			word(t, &run.Notes[at].Text)
		}
	case "nodes":
		words(t, &run.Nodes)
	}
}

func isRefusal(note share.Note) bool { return note.Kind == share.NoteRefused }

func sizing(t *tuple, run *share.Run) {
	s := &run.Sizing
	word(t, &run.Outcome)
	number(t, &s.AskedSeconds, one)
	word(t, &run.Work)
	word(t, &s.By)
	number(t, &s.Most, one)
	number(t, &s.Restarts, one)
	number(t, &s.AddedSeconds, one)
	number(t, &s.TrialShare, percent)
	number(t, &s.TrialMemory, mib)
}

func usage(t *tuple, u *share.Usage) {
	number(t, &u.Seconds, one)
	stat(t, &u.GPUBusy, percent, u.Seconds)
	stat(t, &u.GPUUsed, percent, u.Seconds)
	stat(t, &u.GPUMemory, mib, u.Seconds)
	stat(t, &u.CPUCores, one, u.Seconds)
	stat(t, &u.RSS, mib, u.Seconds)
	optionalNumber(t, &u.EnergyJoules, one)
	number(t, &u.IdleSeconds, one)
	word(t, &u.BusySource)
	word(t, &u.IdleAction)
}

// stat is mean/peak, and how long the value was known if that is not the whole time.
func stat(t *tuple, field **share.Stat, u unit, wholeTime float64) {
	if !known(t, field) {
		return
	}
	s, values := *field, t.enter('/')
	number(&values, &s.Mean, u)
	number(&values, &s.Peak, u)
	if t.reading && values.in == "" {
		s.Seconds = wholeTime
	} else if t.reading || one.format(s.Seconds) != one.format(wholeTime) {
		number(&values, &s.Seconds, one)
	}
	t.leave(&values)
}

func kernels(t *tuple, k *share.Kernels) {
	number(t, &k.Launches, one)
	number(t, &k.LaunchRate, one)
	number(t, &k.BusySeconds, one)
	optionalNumber(t, &k.WaitedSeconds, one)
	number(t, &k.MemoryPeak, mib)
	number(t, &k.Refusals, one)
	number(t, &k.LargestRefused, mib)
	histogram(t, &k.Bursts)
	histogram(t, &k.Gaps)
	flag(t, &k.GaveUp)
}

func cpuNeed(t *tuple, field **share.CPUNeed) {
	if !known(t, field) {
		return
	}
	need := *field
	number(t, &need.Cores, one)
	number(t, &need.OwnCores, one)
	number(t, &need.Threads, one)
	number(t, &need.Confidence, percent)
	flag(t, &need.Starved)
	flag(t, &need.AtLeast)
	optionalNumber(t, &need.BorrowedCores, one)
}

func shortfall(t *tuple, s *share.Shortfall) {
	word(t, &s.Cause)
	number(t, &s.Seconds, one)
	number(t, &s.Promised, percent)
	stat(t, &s.Got, percent, s.Seconds)
	if known(t, &s.Neighbour) {
		number(t, s.Neighbour, one)
	}
}

func visit(t *tuple, v *share.Visit) {
	number(t, &v.GPUSeconds, one)
	number(t, &v.GainedSeconds, one)
	number(t, &v.OwnersLostSeconds, one)
	word(t, &v.SentAway)
}

func hosting(t *tuple, h *share.Hosting) {
	number(t, &h.Seconds, one)
	number(t, &h.LostSeconds, one)
	number(t, &h.MemoryWaitSeconds, one)
}

func neighbours(t *tuple, n *share.Neighbours) {
	number(t, &n.Seconds, one)
	number(t, &n.Most, one)
	for _, pace := range []*share.Pace{&n.Alone, &n.Beside} {
		number(t, &pace.Seconds, one)
		number(t, &pace.Launches, one)
	}
	spans := t.enter('/')
	for i := range items(&spans, &n.Spans) {
		ends := spans.enter(':')
		number(&ends, &n.Spans[i].From, one)
		number(&ends, &n.Spans[i].To, one)
		spans.leave(&ends)
	}
	t.leave(&spans)
}

// holding is how a GPU is held. The key gpu has a count and this; the key id after it has the UUIDs.
func holding(t *tuple, a *share.Allocation) {
	word(t, &a.Mode)
	word(t, &a.GRES)
	number(t, &a.Count, one)
	number(t, &a.CountPerGPU, one)
	number(t, &a.CPUs, one)
	optionalNumber(t, &a.MemoryLimit, mib)
	number(t, &a.GPUMemory, mib)
	word(t, &a.Cap)
	number(t, &a.ComputeLimit, percent)
	optionalNumber(t, &a.ThreadPercent, one)
	if known(t, &a.MIGProfile) {
		word(t, a.MIGProfile)
	}
	word(t, &a.GPUType)
	word(t, &a.GPUName)
	word(t, &a.CPUList)
	if !t.brief {
		word(t, &a.Reason)
	}
}

// write returns the text of a tuple.
func write(values func(*tuple)) string {
	t := tuple{separator: ','}
	values(&t)
	return t.text()
}

func formatGPUs(allocations []share.Allocation, rich richness) (pairs []string) {
	format := func(a share.Allocation) string {
		if rich < withEverything {
			a.Reason, a.CPUList = "", ""
		}
		if rich < withDevices {
			a.GPUName = ""
		}
		return write(func(t *tuple) { holding(t, &a) })
	}
	for len(allocations) > 0 {
		alike := format(allocations[0])
		var uuids []string
		for len(allocations) > 0 && format(allocations[0]) == alike {
			uuids, allocations = append(uuids, allocations[0].GPUUUID), allocations[1:]
		}
		pairs = append(pairs, fmt.Sprintf("gpu=%d,%s", len(uuids), alike))
		if rich >= withDevices {
			pairs = append(pairs, "id="+formatWords(uuids))
		}
	}
	return pairs
}

func formatWords(list []string) string { return write(func(t *tuple) { words(t, &list) }) }

// headline is for people. Decode skips it, apart from the node.
func headline(run *share.Run) []string {
	pairs := []string{"node=" + escape(run.Node)}
	if len(run.Allocations) > 0 {
		var held float64
		for _, allocation := range run.Allocations {
			held += allocation.Share
		}
		pairs = append(pairs, "mode="+escape(string(run.Allocations[0].Mode)), "share="+percent.format(held)+"%")
	}
	busy, peak := "unknown", "unknown"
	if stat := run.Usage.GPUBusy; stat != nil {
		busy = strconv.FormatFloat(stat.Mean*100, 'f', 0, 64) + "%"
	}
	if bytes := advice.MemoryPeak(run.Usage); bytes != nil {
		peak = strings.ToLower(strings.ReplaceAll(share.FormatSize(uint64(*bytes)), " ", ""))
	}
	return append(pairs, "busy="+busy, "peak="+peak)
}

func formatPart(run share.Run, rich richness) string {
	return marker + version + "(" + formatBody(run, rich) + ")"
}

func formatBody(run share.Run, rich richness) string {
	var kinds []share.Note
	for _, note := range run.Notes {
		if note.Text = fmt.Sprintf("%.*s", maxRefusal, note.Text); !isRefusal(note) {
			note.Text = ""
		}
		if !slices.Contains(kinds, note) {
			kinds = append(kinds, note)
		}
	}
	run.Notes = kinds
	if rich == totalsOnly { // the headline must agree with a report made from this part
		run.Usage.Kernels = nil
	}

	pairs := headline(&run)
	for _, key := range keys[rich] {
		if text := write(func(t *tuple) { field(t, key, &run) }); text != "" {
			pairs = append(pairs, key+"="+text)
		}
	}
	pairs = append(pairs, formatGPUs(run.Allocations, rich)...)
	return strings.Join(pairs, " ")
}

// parsePart reads what stands between a part's brackets.
func parsePart(body string, brief bool, run *share.Run) error {
	var alike []share.Allocation // those of the last gpu key
	for pair := range strings.SplitSeq(body, " ") {
		key, text, _ := strings.Cut(pair, "=")
		t := tuple{reading: true, brief: brief, separator: ',', in: text}
		switch key {
		case "gpu":
			alike = addGPUs(&t, run)
		case "id":
			for i := range alike {
				word(&t, &alike[i].GPUUUID)
			}
		default:
			field(&t, key, run)
		}
		if t.err != nil {
			return fmt.Errorf("%s: %w", key, t.err)
		}
	}
	if run.Node == "" || run.JobID == 0 {
		return errors.New("it names no node or no job")
	}
	return nil
}

func addGPUs(t *tuple, run *share.Run) []share.Allocation {
	var count int
	held := share.Allocation{Node: run.Node}
	number(t, &count, one)
	holding(t, &held)
	if count > maxGPUsPerNode-len(run.Allocations) {
		t.fail("more than %d GPUs on one node", maxGPUsPerNode)
		return nil
	}
	if held.CountPerGPU > 0 {
		held.Share = float64(held.Count) / float64(held.CountPerGPU)
	}
	for range count {
		run.Allocations = append(run.Allocations, held)
	}
	return run.Allocations[len(run.Allocations)-count:]
}
