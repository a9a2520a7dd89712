// Package report lays out jobs and GPUs for people and scripts. It does no I/O of its own, shows
// what is unknown as unknown, and labels what is estimated.
package report

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	"cotenant/agent/advice"
	"cotenant/agent/share"
	"cotenant/cmd/fleet"
	"cotenant/cmd/text"
)

// maxListed is how many GPUs fit in one screen. The JSON has all.
const maxListed = 4

// Report is all that is known of a job's last run.
type Report struct {
	Row
	Restart     *int               `json:"restart"`
	Allocations []share.Allocation `json:"allocations"`
	Usage       share.Usage        `json:"usage"`
	Nodes       []NodeUsage        `json:"nodes"`
	Notes       []Note             `json:"notes"`
	Advice      Advice             `json:"advice"`
	EarlierRuns []Row              `json:"earlier_runs"`
}

// NodeUsage is one node's part of a job's use.
type NodeUsage struct {
	Node  string      `json:"node"`
	Usage share.Usage `json:"usage"`
}

// Note is something that happened to the job on a node.
type Note struct {
	Node string `json:"node"`
	share.Note
}

// Advice is advice.Advice, with null for no line.
type Advice struct {
	Line    fleet.Text `json:"sbatch_line"`
	Changed bool       `json:"changed"`
	Reasons []string   `json:"reasons"`
}

// A summary in accounting has room only for a note's kind.
var noteTexts = map[share.NoteKind]string{
	share.NoteMode:           "It ran in another mode than it asked for.",
	share.NoteNotEnforced:    "One of its limits was not in force.",
	share.NoteFarCPUs:        "Slurm gave it cores that are far from its GPU.",
	share.NoteOutOfMemory:    "An allocation was refused at its GPU memory limit.",
	share.NoteWatchdog:       "It held more GPU memory than its share.",
	share.NoteOwnFault:       "It caused a fault in the MPS server.",
	share.NoteNeighbourFault: "A neighbour caused a fault in the MPS server that they shared.",
	share.NoteGrowth:         "Its GPU memory was forecast to outgrow its share.",
	share.NoteRefused:        "It was not allowed to start.",
	share.NoteShortfall:      "Its guarantee was not in force.",
	share.NoteIdle:           "It was warned that it held a GPU and did not use it.",
	share.NoteIdleCancel:     "The site's policy cancelled it, since it held a GPU and did not use it.",
	share.NoteClients:        "A job held more than its part of the clients of its MPS server, which was full or nearly so.",
}

// New reports on the last of a job's runs.
func New(runs []fleet.Job) Report {
	job := runs[len(runs)-1]
	advise := advice.Next
	if job.State == "COMPLETED" || job.State == fleet.Running {
		advise = advice.NextAfterSuccess
	}
	next := advise(job.Runs...)
	report := Report{
		Row: NewRow(job), Allocations: job.Allocations(), Usage: job.Usage(), Nodes: []NodeUsage{}, Notes: []Note{}, EarlierRuns: []Row{},
		Advice: Advice{Line: fleet.Text(next.Line), Changed: next.Changed, Reasons: next.Reasons},
	}
	for _, run := range job.Runs {
		report.Restart = new(run.Restart)
		report.Nodes = append(report.Nodes, NodeUsage{Node: run.Node, Usage: run.Usage})
		for _, note := range run.Notes {
			if short := run.Usage.Shortfall; short != nil && note.Kind == share.NoteShortfall {
				note.Text = cmp.Or(note.Text, short.Why())
			}
			note.Text = cmp.Or(note.Text, noteTexts[note.Kind], string(note.Kind))
			report.Notes = append(report.Notes, Note{Node: run.Node, Note: note})
		}
	}
	for _, earlier := range runs[:len(runs)-1] {
		report.EarlierRuns = append(report.EarlierRuns, NewRow(earlier))
	}
	return report
}

// Draw lays the report out in one screen.
func (r Report) Draw(s *text.Screen) {
	r.drawFacts(s)
	r.drawHoldings(s)
	s.Line("")
	r.drawGauges(s)
	r.drawCoverage(s)
	r.drawTimeline(s)
	r.drawActivity(s)
	r.drawNotes(s)
	s.Line("")
	heading := "Next time, keep"
	switch {
	case r.Advice.Line == "":
		s.Paragraph(label(s, "No advice"), strings.Join(r.Advice.Reasons, " "))
		return
	case r.State == fleet.Running:
		heading = "Next time, judging by the run so far"
	case r.Advice.Changed:
		heading = "Next time, ask for"
	}
	s.Line("%s", s.Paint(text.Bold, heading))
	s.Line("  %s", s.Paint(text.Cyan, text.Clean(r.Advice.Line)))
	for _, reason := range r.Advice.Reasons {
		s.Paragraph("  - ", reason)
	}
}

func label(s *text.Screen, name string) string {
	return s.Paint(text.Bold, name) + strings.Repeat(" ", max(12-len(name), 1))
}

func (r Report) drawFacts(s *text.Screen) {
	s.Line("%s  %s  %s", s.Paint(text.Bold, "Job "+text.Clean(r.DisplayID)), text.Cut(text.Clean(r.Name), 60), paintState(s, r.State))
	var owner, when []string
	for _, fact := range [][2]fleet.Text{{"", r.User}, {"account ", r.Account}, {"partition ", r.Partition}} {
		if fact[1] != "" {
			owner = append(owner, text.Clean(fact[0]+fact[1]))
		}
	}
	if r.Elapsed != nil {
		when = append(when, text.Span(*r.Elapsed))
	}
	if r.Start != nil {
		when = append(when, "from "+text.Time(*r.Start))
	}
	if r.QueueWait != nil {
		when = append(when, "after "+text.Span(*r.QueueWait)+" in the queue")
	}
	s.Line("%s%s", label(s, "Owner"), cmp.Or(strings.Join(owner, ", "), "unknown"))
	s.Line("%s%s", label(s, "Ran"), cmp.Or(strings.Join(when, " "), "unknown"))
}

func (r Report) drawHoldings(s *text.Screen) {
	if len(r.Allocations) == 0 {
		s.Line("%s%s on %s", label(s, "Held"), text.Clean(strings.TrimSpace(holding(r.Job)+" "+string(r.GPUType))), text.Cut(text.Word(r.NodeList), 50))
		return
	}
	name := "Held"
	var modes []string
	for i, held := range r.Allocations {
		if i < maxListed {
			s.Line("%s%s  %s", label(s, name), text.Clean(describeHolding(held)), s.Paint(text.Dim, text.Clean(shortUUID(held.GPUUUID))))
		}
		name = ""
		if mode := describeMode(held, r.Usage.Shortfall != nil); !slices.Contains(modes, mode) {
			modes = append(modes, mode)
		}
	}
	if more := len(r.Allocations) - maxListed; more > 0 {
		s.Line("%sand %d more", label(s, ""), more)
	}
	name = "Mode"
	for _, mode := range modes[:min(len(modes), maxListed)] {
		s.Paragraph(label(s, name), text.Clean(mode))
		name = ""
	}
}

func shortUUID(uuid string) string { return fmt.Sprintf("%.12s", uuid) }

func describeHolding(held share.Allocation) string {
	gpu := fmt.Sprintf("%s on %s", cmp.Or(held.GPUName, held.GPUType, "GPU"), held.Node)
	if held.GRES == "gpu" {
		return "one whole " + gpu
	}
	return fmt.Sprintf("%s (%s:%d of %d) of one %s", text.Percent(held.Share), held.GRES, held.Count, held.CountPerGPU, gpu)
}

func describeMode(held share.Allocation, fellShort bool) string {
	if held.Mode == share.Whole {
		return "whole: recorded, and not limited."
	}
	mode := string(held.Mode)
	if held.MIGProfile != nil {
		mode += " " + *held.MIGProfile
	}
	switch held.Cap {
	case share.Fixed:
		mode += fmt.Sprintf(", with a fixed cap: at most %s of the GPU, even while neighbours idle", text.Percent(held.ComputeLimit))
	case share.Elastic:
		promise := "is guaranteed"
		if fellShort {
			promise = "was promised"
		}
		mode += fmt.Sprintf(", with an elastic cap: %s of the time %s, and up to %s while neighbours idle",
			text.Percent(min(held.Share, held.ComputeLimit)), promise, text.Percent(held.ComputeLimit))
	default:
		mode += ", with no cap"
	}
	if fellShort {
		mode += ". The guarantee was not in force throughout"
	}
	if held.Reason != "" {
		mode += ". Why: " + strings.TrimSuffix(held.Reason, ".")
	}
	return mode + "."
}

func (r Report) drawNotes(s *text.Screen) {
	var notes []string
	if len(r.MissingNodes) > 0 {
		notes = append(notes, fmt.Sprintf("Incomplete: there is no record from %s, so the figures cover %d of %d nodes. "+
			"A node's record comes through sacct once the job has ended, or from `cotenant report` on that node.",
			text.Cut(strings.Join(r.MissingNodes, ", "), 200), len(r.Runs), len(r.Runs)+len(r.MissingNodes)))
	}
	if len(r.Runs) == 0 && r.End == nil && r.State == fleet.Running {
		notes = append(notes, "Its summary reaches sacct when it ends. For live figures, run this on its node.")
	} else if len(r.Runs) == 0 {
		notes = append(notes, "Slurm's accounting has no summary of this job. If cotenant ran on its node, run this there.")
	}
	if r.Idle != nil && *r.Idle {
		notes = append(notes, "Idle: the GPU was measured, and did no work for this job.")
	}
	for _, note := range r.Notes {
		if sentence := capitalise(note.Text); !slices.Contains(notes, sentence) {
			notes = append(notes, sentence)
		}
	}
	if count := len(r.EarlierRuns); count > 0 {
		notes = append(notes, fmt.Sprintf("This is its last run. `cotenant jobs -D -j %s` also lists %s.", r.DisplayID, text.Count(count, "earlier run")))
	}
	name := "Notes"
	for _, note := range notes {
		s.Paragraph(label(s, name)+s.Paint(text.Yellow, "! "), text.Clean(note))
		name = ""
	}
}

func capitalise(sentence string) string {
	first, size := utf8.DecodeRuneInString(sentence)
	return string(unicode.ToUpper(first)) + sentence[size:]
}

func paintState(s *text.Screen, state fleet.Text) string {
	switch state {
	case "COMPLETED", fleet.Running:
		return s.Paint(text.Green, string(state))
	case "FAILED", "TIMEOUT", "OUT_OF_MEMORY", "NODE_FAIL":
		return s.Paint(text.Red, string(state))
	default:
		return text.Word(state)
	}
}
