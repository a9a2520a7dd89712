// Package report lays out jobs and GPUs for people and scripts. It does no I/O of its own, shows
// what is unknown as unknown, and labels what is estimated.
package report

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"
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
	Sizing      share.Sizing       `json:"sizing"`
	Advice      Advice             `json:"advice"`
	EarlierRuns []Row              `json:"earlier_runs"` // of this same job, if it was requeued

	// MeasuredAt and AgeSeconds are null unless the job runs, and its figures came through Slurm.
	MeasuredAt *time.Time     `json:"measured_at"`
	AgeSeconds *float64       `json:"age_seconds"`
	Neighbours *Neighbourhood `json:"neighbours"` // null for whole GPUs
	Comparison *Comparison    `json:"earlier_jobs"`
	// Waiting is what its node says of a job that Slurm calls running, and that has no MIG instance yet.
	Waiting fleet.Text `json:"waiting"`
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
	share.NoteResized:        "Its share, which was chosen from its earlier runs, proved too small.",
	share.NoteTimeLimit:      "It did not get back all the time that it lost to its share.",
	share.NoteGuest:          "It was a guest, and was sent away.",
	share.NoteRefused:        "It was not allowed to start. Its output says why.",
	share.NoteShortfall:      "Its guarantee was not in force.",
	share.NoteIdle:           "It was warned that it held a GPU and did not use it.",
	share.NoteIdleCancel:     "The site's policy cancelled it, since it held a GPU and did not use it.",
	share.NoteClients:        "A job held more than its part of the clients of its MPS server, which was full or nearly so.",
}

// New reports on the last of a job's runs.
func New(runs []fleet.Job) Report {
	job := runs[len(runs)-1]
	next := adviceFor(job)
	if len(job.Runs) == 0 && job.SacctBusy != nil {
		next = adviceBySiteFigures(job)
	}
	report := Report{
		Row: NewRow(job), Allocations: job.Allocations(), Usage: job.Usage(), Nodes: []NodeUsage{}, Notes: []Note{}, EarlierRuns: []Row{},
		Advice: Advice{Line: fleet.Text(next.Line), Changed: next.Changed, Reasons: next.Reasons}, MeasuredAt: job.MeasuredAt(),
	}
	if job.GRES != "gpu" && job.GRES != share.GuestGRES && len(job.Runs) > 0 {
		report.Neighbours = neighbourhoodOf(report.Usage)
	}
	for _, run := range job.Runs {
		report.Restart = new(run.Restart)
		if run.Sizing.AddedSeconds >= report.Sizing.AddedSeconds {
			report.Sizing = run.Sizing
		}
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

func adviceFor(job fleet.Job) advice.Advice {
	if job.State == "COMPLETED" || job.State == fleet.Running {
		return advice.NextAfterSuccess(job.Runs...)
	}
	return advice.Next(job.Runs...)
}

// adviceBySiteFigures is for a job that only Slurm or jobstats measured.
func adviceBySiteFigures(job fleet.Job) advice.Advice {
	switch run := job.StandIn(0); {
	case run == nil:
		return advice.Advice{Reasons: []string{"The site's own figures give advice only for a job with one whole GPU, whose peak of memory is among them."}}
	case run.Allocations[0].GPUMemory == 0:
		return advice.Advice{Reasons: []string{"The size of its GPU is unknown. `cotenant summary --gpu-memory` takes that, and sizes a share from these figures."}}
	default:
		job.Runs = []share.Run{*run}
		next := adviceFor(job)
		next.Reasons = append(next.Reasons, "This rests on the site's own figures, which are coarser than cotenant's.")
		return next
	}
}

// Refusal says why a job was not allowed to start. It is empty if any node let it.
func Refusal(job fleet.Job) (reason string) {
	for _, run := range job.Runs {
		at := slices.IndexFunc(run.Notes, func(note share.Note) bool { return note.Kind == share.NoteRefused })
		if at < 0 {
			return ""
		}
		reason = cmp.Or(reason, "It was not allowed to start on "+run.Node+". "+capitalise(cmp.Or(run.Notes[at].Text, "Its output says why.")))
	}
	return reason
}

// Draw lays the report out in one screen.
func (r Report) Draw(s *text.Screen) {
	r.drawFacts(s)
	if refusal := Refusal(r.Job); refusal != "" {
		s.Paragraph(label(s, "Refused"), text.Clean(refusal))
		return
	}
	r.drawHoldings(s)
	if r.State == "REQUEUED" && len(r.Runs) == 0 && r.SacctBusy == nil {
		s.Paragraph(label(s, "Requeued"), text.Clean(fmt.Sprintf("It went back to the queue, and Slurm has no figures of this start. "+
			"If cotenant sent it back, its output says why. `cotenant explain %s` says when it starts again.", r.DisplayID)))
		return
	}
	if r.Waiting != "" {
		s.Paragraph(label(s, "Waiting"), text.Clean(fmt.Sprintf("Slurm calls it running, but it is %s. `cotenant explain %s` says what would start now.", r.Waiting, r.DisplayID)))
		return
	}
	s.Line("")
	r.drawGauges(s)
	r.drawCoverage(s)
	r.drawTimeline(s)
	r.drawActivity(s)
	r.drawNotes(s)
	s.Line("")
	r.Advice.draw(s, r.State == fleet.Running)
}

func (a Advice) draw(s *text.Screen, running bool) {
	heading := "Next time, keep"
	switch {
	case a.Line == "":
		s.Paragraph(label(s, "No advice"), strings.Join(a.Reasons, " "))
		return
	case running:
		heading = "Next time, judging by the run so far"
	case a.Changed:
		heading = "Next time, ask for"
	}
	s.Line("%s", s.Paint(text.Bold, heading))
	s.Line("  %s", s.Paint(text.Cyan, text.Clean(a.Line)))
	for _, reason := range a.Reasons {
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
	if r.Sizing.Restarts > 0 {
		s.Line("%sthis was start %d of its script, since a smaller share seemed too small", label(s, "Restarted"), r.Sizing.Restarts+1)
	}
	if r.Sizing.AddedSeconds > 0 {
		s.Paragraph(label(s, "Time limit"), advice.DescribeExtension(r.Sizing)+".")
	}
	if r.AgeSeconds != nil {
		s.Line("%sas its node sent them %s ago", label(s, "Figures"), age(*r.AgeSeconds))
	}
}

func (r Report) drawHoldings(s *text.Screen) {
	if len(r.Allocations) == 0 {
		s.Line("%s%s", label(s, "Held"), text.Clean(r.holdingBySlurm()))
		return
	}
	name := "Held"
	var modes []string
	nodesIn := map[string][]string{}
	for i, held := range r.Allocations {
		if i < maxListed {
			s.Line("%s%s  %s", label(s, name), text.Clean(describeHolding(held)), s.Paint(text.Dim, text.Clean(shortUUID(held.GPUUUID))))
		}
		name = ""
		mode := describeMode(held, r.Usage.Shortfall != nil)
		if nodesIn[mode] == nil {
			modes = append(modes, mode)
		}
		nodesIn[mode] = append(nodesIn[mode], held.Node)
	}
	if more := len(r.Allocations) - maxListed; more > 0 {
		s.Line("%sand %d more", label(s, ""), more)
	}
	name = "Mode"
	for _, mode := range modes[:min(len(modes), maxListed)] {
		if len(modes) > 1 && len(r.Runs) > 1 {
			mode = "On " + text.Cut(strings.Join(slices.Compact(nodesIn[mode]), ", "), 40) + ", " + mode
		}
		s.Paragraph(label(s, name), text.Clean(mode))
		name = ""
	}
}

func (r Report) holdingBySlurm() string {
	held := holding(r.Job)
	if r.GRES == "gpu" && r.GPUs != nil {
		held = text.Count(int(*r.GPUs), "whole GPU")
	}
	if r.GPUType != "" {
		held += " of type " + string(r.GPUType)
	}
	if r.NodeList != "" {
		held += " on " + text.Cut(string(r.NodeList), 50)
	}
	return held
}

func shortUUID(uuid string) string { return fmt.Sprintf("%.12s", uuid) }

func describeHolding(held share.Allocation) string {
	gpu := fmt.Sprintf("%s on %s", cmp.Or(held.GPUName, held.GPUType, "GPU"), held.Node)
	if held.GRES == "gpu" {
		return "one whole " + gpu
	}
	if held.Mode == share.Guest {
		return "nothing, as a guest on one " + gpu
	}
	return fmt.Sprintf("%s of one %s (--gres=%s:%d)", text.Percent(held.Share), gpu, held.GRES, held.Count)
}

func describeMode(held share.Allocation, fellShort bool) string {
	if held.Mode == share.Whole {
		return "whole: recorded, and not limited."
	}
	mode := string(held.Mode)
	if held.MIGProfile != nil {
		mode += " " + *held.MIGProfile
	}
	mode += describeCap(held, fellShort)
	if fellShort {
		mode += ". The guarantee was not in force throughout"
	}
	if held.Reason != "" {
		mode += ". Why: " + strings.TrimSuffix(held.Reason, ".")
	}
	return mode + "."
}

func describeCap(held share.Allocation, fellShort bool) string {
	promise, limit := "it is guaranteed", text.Percent(held.ComputeLimit)
	if fellShort {
		promise = "it was promised"
	}
	switch {
	case held.Mode == share.Guest:
		return ": it runs only while the GPU's owners do not"
	case held.Cap != share.Fixed && held.Cap != share.Elastic:
		return ", with no limit on its compute"
	case held.Share == 1 && held.ComputeLimit == 1:
		return ": it has the GPU to itself"
	case held.Cap == share.Fixed:
		return fmt.Sprintf(", with a fixed cap: at most %s of the GPU, even while its neighbours are idle", limit)
	case held.ComputeLimit <= held.Share:
		return fmt.Sprintf(": %s %s of the GPU's time, and may use no more", promise, limit)
	case held.ComputeLimit < 1:
		return fmt.Sprintf(": %s %s of the GPU's time, and may use up to %s while its neighbours are idle", promise, text.Percent(held.Share), limit)
	default:
		return fmt.Sprintf(": %s %s of the GPU's time, and may use what its neighbours leave idle", promise, text.Percent(held.Share))
	}
}

func (r Report) drawNotes(s *text.Screen) {
	var notes []string
	if len(r.MissingNodes) > 0 {
		notes = append(notes, fmt.Sprintf("Incomplete: there is no record from %s, so the figures cover %d of %d nodes. "+
			"A node's record comes through Slurm in time, or at once from `cotenant report` on that node.",
			text.Cut(strings.Join(r.MissingNodes, ", "), 200), len(r.Runs), len(r.Runs)+len(r.MissingNodes)))
	}
	if len(r.Runs) == 0 && r.End == nil && r.State == fleet.Running {
		notes = append(notes, "Its node has sent no figures yet. The first come within seconds of its start, or minutes where many jobs start together. "+
			fmt.Sprintf("To ask the node itself: srun --jobid=%s --overlap cotenant report", text.Or(r.JobID, func(id uint32) string { return fmt.Sprint(id) })))
	} else if len(r.Runs) == 0 && r.SacctBusy == nil {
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
	if array, _, isTask := strings.Cut(r.DisplayID, "_"); isTask && r.JobID != nil && fmt.Sprint(*r.JobID) == array {
		notes = append(notes, fmt.Sprintf("This is one task of an array. `cotenant report --array %s` covers them all.", array))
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
