package totals

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"cotenant/cmd/text"
)

// table is in the words of both the terminal and the page. A heading that starts with ">" is that of numbers.
type table struct {
	ID, Title, Remark string
	Headings          []string
	Rows              [][]string
}

func (t *table) row(cells ...string) { t.Rows = append(t.Rows, cells) }

func whole(count int) string { return text.Number(float64(count)) }

func span(hours float64) string { return text.Span(hours * hour) }

// findings are the tables that say how things went. One with nothing to say is left out.
func (s Summary) findings() []table {
	tables := []table{s.changeTable(), s.waitTable(), s.harmTable(), s.actionTable()}
	return slices.DeleteFunc(tables, func(t table) bool { return len(t.Rows) == 0 })
}

func (s Summary) changeTable() table {
	if s.Before == nil {
		return table{}
	}
	t := table{ID: "change", Title: "Against the " + span(s.Before.hours()) + " before", Headings: []string{"", ">Before", ">This period", ">Change"}}
	compare := func(name string, format func(float64) string, change func(before, now float64) string, of func(*Totals) *float64) {
		before, now, difference := of(s.Before.Total), of(s.Total), text.Unknown
		if before != nil && now != nil {
			difference = change(*before, *now)
		}
		if value(before) != 0 || value(now) != 0 {
			t.row(name, text.Or(before, format), text.Or(now, format), difference)
		}
	}
	amount := func(name string, format func(float64) string, of func(*Totals) *float64) {
		compare(name, format, func(before, now float64) string { return relativeChange(before, now, format) }, of)
	}
	amount("Jobs", text.Number, func(t *Totals) *float64 { return new(float64(t.Jobs)) })
	amount("GPU-hours held", hoursText, func(t *Totals) *float64 { return t.Held })
	amount("GPU-hours used", hoursText, func(t *Totals) *float64 { return t.Used })
	compare("Used, of those held", text.Ratio, pointsChange, (*Totals).ShareUsed)
	compare("Measured, of those held", text.Ratio, pointsChange, (*Totals).Coverage)
	amount("GPU-hours saved by sharing", hoursText, func(t *Totals) *float64 { return t.Saved })
	amount("GPU-hours gained by guests", hoursText, within(guestsIn, func(g *Guests) float64 { return g.Gained }))
	amount("Time that jobs lost in shares", span, within(harmIn, func(h *Harm) float64 { return h.LostHours }))
	amount("Mean wait to start", text.Span, func(t *Totals) *float64 { return t.MeanWait })
	amount("Cost", s.money, within(costIn, func(c *Cost) float64 { return c.Held }))
	return t
}

func guestsIn(t *Totals) *Guests { return t.Guests }
func harmIn(t *Totals) *Harm     { return t.Harm }
func costIn(t *Totals) *Cost     { return t.Cost }
func idleIn(t *Totals) *Idle     { return t.Idle }

// within reads a figure from a part of a group's totals, which may be unknown.
func within[P any, N int | float64](part func(*Totals) *P, of func(*P) N) func(*Totals) *float64 {
	return func(t *Totals) *float64 {
		if part(t) == nil {
			return nil
		}
		return new(float64(of(part(t))))
	}
}

// relativeChange is a percentage, or the difference where a percentage would puzzle.
func relativeChange(before, now float64, format func(float64) string) string {
	switch {
	case format(before) == format(now):
		return "none"
	case before > 0 && now >= 0 && now < 10*before:
		return direction(now-before) + text.Percent(max(now-before, before-now)/before)
	default:
		return direction(now-before) + format(max(now-before, before-now))
	}
}

func pointsChange(before, now float64) string {
	points := int(max(now-before, before-now)*100 + 0.5)
	if points == 0 {
		return "none"
	}
	return direction(now-before) + text.Count(points, "point")
}

func direction(change float64) string {
	if change < 0 {
		return "down "
	}
	return "up "
}

func (s Summary) waitTable() table {
	t := table{ID: "waits", Title: "Waits to start", Headings: []string{"", ">Runs", ">Mean", ">Half within", ">9 in 10 within"}}
	names := map[string]string{"share": "For a share", "one_gpu": "For one whole GPU", "several_gpus": "For several GPUs", "guest": "As a guest"}
	for _, w := range s.Waits {
		t.row(names[w.For], whole(w.Runs), text.Span(w.Mean), text.Span(w.Median), text.Span(w.P90))
	}
	return t
}

// harmTable lists each kind of harm that was done, and says so if there was none.
func (s Summary) harmTable() table {
	h := s.Total.Harm
	if h == nil {
		return table{}
	}
	t := table{ID: "harm", Title: "Harm done", Headings: []string{"", ">Runs", ">Time", ""}}
	did := func(name string, runs int, time, remark string) {
		if runs > 0 {
			t.row(name, whole(runs), time, remark)
		}
	}
	did("Ran slower in a share", h.SlowedRuns, span(h.LostHours), "lost in all (estimate); "+text.Count(h.MuchSlowedRuns, "run")+" lost a tenth or more")
	did("Got less than their share", h.ShortfallRuns, span(h.ShortfallHours), "with a guarantee that was not in force")
	did("Had guests", h.HostRuns, span(h.HostHours), "lost to them in all, at most (estimate)")
	did("Restarted with a larger share", h.RestartedRuns, span(h.RestartedHours), "of work, lost unless it was saved")
	did("Were refused GPU memory", h.RefusedMemoryRuns, "", "")
	did("Ran out of GPU memory", h.OutOfMemoryRuns, "", "")
	did("Hit by a neighbour's fault", h.FaultedRuns, "", "")
	did("Not allowed to start", h.RefusedStartRuns, "", "")
	did("Ran with a limit not in force", h.UnenforcedRuns, "", "")
	if g := s.Total.Guests; g != nil {
		did("Guests sent back to the queue", g.SentAwayRuns, span(g.SentAwayHours), "of work, lost unless it was saved")
	}
	switch {
	case len(t.Rows) > 0:
		t.Remark = "cotenant has a record of " + text.Count(h.Runs, "run") + " in all."
	case s.Sharing.Runs+s.Sharing.UnplacedRuns > 0 || s.Total.Guests != nil:
		t.row("None seen", whole(h.Runs), "", "")
	}
	return t
}

// actionTable is what the site's policies did, or would have done.
func (s Summary) actionTable() table {
	t := table{ID: "policies", Title: "What policies did", Headings: []string{"", ">Runs", ""}}
	did := func(name string, runs int, format string, args ...any) {
		if runs > 0 {
			t.row(name, whole(runs), fmt.Sprintf(format, args...))
		}
	}
	p, idle := s.Policies, *cmp.Or(s.Total.Idle, &Idle{})
	did("Gave a share for one GPU", p.ShrunkRuns, "%s fewer GPU-hours held; %s had to run again", hoursText(p.ShrunkHours), whole(p.RestartedRuns))
	did("Extended the time limit", p.ExtendedRuns, "by %s in all", span(p.ExtendedHours))
	did("Only warned an idle job", idle.WarnedRuns, "")
	did("Cancelled an idle job", idle.CancelledRuns, "")
	did("Would have given a share", p.TrialRuns, "dry run: %s fewer GPU-hours held; too small for %s", hoursText(p.TrialHours), whole(p.TrialTooSmall))
	did("Would only have warned an idle job", idle.WouldWarnRuns, "dry run")
	did("Would have cancelled an idle job", idle.WouldCancelRuns, "dry run")
	if idle.WarnedRuns+idle.CancelledRuns+idle.WouldWarnRuns+idle.WouldCancelRuns > 0 {
		t.Remark = "To name the idle jobs, run cotenant jobs -a -o JobID,User,IdleAction with the same period."
	}
	return t
}

func (s Summary) wasteTable() table {
	t := table{
		ID: "wasters", Title: "Most wasteful",
		Headings: []string{"JobID", "JobName", "User", ">GPU-h unused", ">GPU time used", ">Memory used", "Should ask for"},
	}
	for _, job := range s.Wasters {
		id := text.Word(job.DisplayID)
		if job.Tasks > 1 {
			id += " (" + text.Count(job.Tasks, "task") + ")"
		}
		t.row(id, text.Cut(text.Word(job.Name), 20), text.Cut(text.Word(job.User), 32), hoursText(job.Unused),
			atMost(text.Percent(job.ShareUsed), job.byPeaks), text.Or(job.MemoryUsed, text.Ratio), job.Options())
	}
	return t
}

// Options is the advice without its #SBATCH.
func (w Waster) Options() string {
	if w.idle {
		return "no GPU: it ran nothing on one"
	}
	return text.Word(strings.TrimPrefix(string(w.Advice), "#SBATCH "))
}

// atMost marks a known figure that is an upper bound.
func atMost(figure string, isBound bool) string {
	if isBound && figure != text.Unknown && !strings.HasPrefix(figure, "<") {
		return "<=" + figure
	}
	return figure
}

// Section is one way of grouping the jobs.
type Section struct {
	Title  string
	Groups []*Totals
	More   int // groups left out

	explainsMultiples bool // It is the first to have one.
}

// Noun is the title, to stand inside a sentence.
func (s Section) Noun() string {
	return strings.NewReplacer("gpu", "GPU", "qos", "QOS").Replace(strings.ToLower(s.Title))
}

func (s Summary) groupings() []Section {
	return []Section{
		{Title: "Account", Groups: s.ByAccount}, {Title: "User", Groups: s.ByUser}, {Title: "Partition", Groups: s.ByPartition}, {Title: "QOS", Groups: s.ByQOS},
		{Title: "Mode", Groups: s.ByMode}, {Title: "GPU type", Groups: s.ByGPUType}, {Title: "GPU", Groups: s.ByGPU},
	}
}

// sections leaves out a grouping of which nothing is known.
func (s Summary) sections(top int) []Section {
	var sections []Section
	var explained bool
	for _, section := range s.groupings() {
		if len(section.Groups) == 0 || len(section.Groups) == 1 && section.Groups[0].Name == "" {
			continue
		}
		section.More = max(len(section.Groups)-top, 0)
		section.Groups = section.Groups[:len(section.Groups)-section.More]
		section.explainsMultiples = !explained &&
			slices.ContainsFunc(section.Groups, func(t *Totals) bool { return strings.HasSuffix(text.Or(t.ShareUsed(), text.Ratio), "x") })
		sections, explained = append(sections, section), explained || section.explainsMultiples
	}
	return sections
}

// Label is the group's name, fit to print.
func (t *Totals) Label() string { return text.Cut(text.Clean(cmp.Or(t.Name, "(unknown)")), 32) }

// groupTable has a column only for what some group in the summary has a figure for.
func (s Summary) groupTable(section Section) table {
	type column struct {
		heading string
		shown   bool
		format  func(float64) string
		of      func(*Totals) *float64
	}
	const usedHeading = "Of it used"
	installed := slices.ContainsFunc(section.Groups, func(t *Totals) bool { return t.Installed != nil })
	columns := slices.DeleteFunc([]column{
		{"   Jobs", true, text.Number, func(t *Totals) *float64 { return new(float64(t.Jobs)) }},
		{"GPU-h held", true, hoursText, func(t *Totals) *float64 { return t.Held }},
		{usedHeading, true, text.Ratio, (*Totals).ShareUsed},
		{"GPU-h saved", s.Sharing.Runs > 0, hoursText, func(t *Totals) *float64 { return t.Saved }},
		{"Could free", s.Prospect.JudgedRuns > 0, hoursText, func(t *Totals) *float64 { return t.Freeable }},
		{"     Cost", s.Total.Cost != nil, s.money, within(costIn, func(c *Cost) float64 { return c.Held })},
		{"  Energy", s.Total.Energy != nil, energy, func(t *Totals) *float64 { return t.Energy }},
		{"Mean wait", s.Total.MeanWait != nil, text.Span, func(t *Totals) *float64 { return t.MeanWait }},
		{"Held of installed", installed, text.Ratio, (*Totals).OfInstalled},
	}, func(c column) bool { return !c.shown })
	t := table{Title: section.Title, Headings: []string{""}}
	for _, c := range columns {
		t.Headings = append(t.Headings, ">"+c.heading)
	}
	var remarks []string
	if section.More > 0 {
		remarks = append(remarks, "And "+whole(section.More)+" more.")
	}
	for _, group := range section.Groups {
		cells := []string{group.Label()}
		for _, c := range columns {
			cells = append(cells, atMost(text.Or(c.of(group), c.format), c.heading == usedHeading && mostlyPeaks(group.peak, group.Measured)))
		}
		t.row(cells...)
	}
	if section.explainsMultiples {
		remarks = append(remarks, "2x means twice what was held, since jobs borrowed idle time.")
	}
	t.Remark = strings.Join(remarks, " ")
	return t
}
