package main

import (
	"cmp"
	"fmt"
	"math"
	"slices"

	"cotenant/agent/pack/plot"
	"cotenant/agent/pack/replay"
	"cotenant/cmd/text"
)

func replayPage(report replay.Report) plot.Page {
	page := plot.Page{Title: "What sharing GPUs would give (simulated)", Assumptions: report.Assumptions}
	ours := replay.Cotenant
	if len(report.Pools) == 0 {
		page.Lead = publishedLead(report)
	} else {
		ours, page.Lead, page.More = replay.OneGPUAuto, siteLead(report), poolTables(report)
	}
	results := resultTable("", report.Results)
	page.Headings, page.Rows = results.Headings, results.Rows
	if len(report.Pools) > 0 && !anyCanShare(report) {
		page.Rows = page.Rows[:1]
		return page
	}

	bars := plot.Bars{Title: "Average time from a job's submission to its end", Marked: ours}
	for _, r := range report.Results {
		bars.Labels, bars.Values, bars.Texts = append(bars.Labels, r.Policy), append(bars.Values, r.Completion), append(bars.Texts, text.Span(r.Completion))
	}
	lines := plot.Lines{Title: "How many times longer a job takes, with its wait, than alone on a GPU", X: "jobs, from the least delayed (%)"}
	for _, name := range []string{ours, replay.Spread, replay.Whole} {
		lines.Names, lines.Series = append(lines.Names, name), append(lines.Series, report.Result(name).Slowdowns[:96])
	}
	page.Bars, page.Lines = []plot.Bars{bars}, []plot.Lines{lines}
	return page
}

func publishedLead(report replay.Report) string {
	return fmt.Sprintf("Simulated, %s on %s. Under time slices, jobs end %s with cotenant %s on stock shards that are spread. With MPS on both sides they end %s. Stock shards by themselves end jobs %s %s whole GPUs.",
		text.Count(report.Jobs, "job"), text.Count(report.GPUs, "GPU"),
		sooner(report, replay.Cotenant, replay.Spread), than(report, replay.Cotenant, replay.Spread), sooner(report, replay.CotenantMPS, replay.SpreadMPS),
		sooner(report, replay.Spread, replay.Whole), than(report, replay.Spread, replay.Whole))
}

func siteLead(report replay.Report) string {
	if !anyCanShare(report) {
		return fmt.Sprintf("Simulated: none of the %s can share a GPU, as far as is known. For jobs with no record of their use, try --assume-busy and --assume-memory.",
			text.Count(report.Jobs, "job"))
	}
	today, auto := report.Results[0], report.Result(replay.OneGPUAuto)
	lead := fmt.Sprintf("Simulated, %s on %s. With one_gpu: auto, and no user changing a line, %s would get a share, and %s of them would start twice. Jobs would end %s %s today.",
		text.Count(report.Jobs, "job"), text.Count(report.GPUs, "GPU"), text.Count(auto.Shrunk.Jobs, "job"), noneOr(auto.Shrunk.RunTwice),
		sooner(report, auto.Policy, today.Policy), than(report, auto.Policy, today.Policy))
	switch {
	case auto.GPUsNeeded == nil || today.GPUsNeeded == nil:
		return lead
	case *auto.GPUsNeeded == *today.GPUsNeeded:
		return lead + fmt.Sprintf(" To end them about as soon as today takes %s, with it or without.", text.Count(*auto.GPUsNeeded, "GPU"))
	default:
		return lead + fmt.Sprintf(" To end them about as soon as today takes %s with it, and %s without.", text.Count(*auto.GPUsNeeded, "GPU"), counted(*today.GPUsNeeded))
	}
}

func counted(count int) string { return text.Number(float64(count)) }

func noneOr(count int) string {
	if count == 0 {
		return "none"
	}
	return counted(count)
}

// noticeable is the least gain that shows as a percentage with one decimal.
const noticeable = 0.0005

// sooner and than make "3.0% sooner ... than" or "as soon ... as".
func sooner(report replay.Report, policy, other string) string {
	gain, margin := report.Gain(policy, other)
	amount := fmt.Sprintf("%.1f%%", 100*math.Abs(gain))
	if margin != nil {
		amount += fmt.Sprintf(" (±%.1f)", 100**margin)
	}
	switch {
	case math.Abs(gain) < noticeable:
		return "as soon"
	case gain < 0:
		return amount + " later"
	default:
		return amount + " sooner"
	}
}

func than(report replay.Report, policy, other string) string {
	if gain, _ := report.Gain(policy, other); math.Abs(gain) < noticeable {
		return "as"
	}
	return "than"
}

func wholeSeconds(seconds float64) string { return text.Span(math.Round(seconds)) }

func anyCanShare(report replay.Report) bool {
	return slices.ContainsFunc(report.Pools, func(p replay.PoolReport) bool { return p.CanShare > 0 })
}

func resultTable(title string, results []replay.Result) plot.Table {
	table := plot.Table{Title: title, Headings: []string{"POLICY", "USERS ASK FOR", "AVERAGE WAIT", "SUBMIT TO END", "RESTARTS", "GPUS NEEDED"}}
	hasEnergy := results[0].Energy != nil
	if hasEnergy {
		table.Headings[len(table.Headings)-1] = "ENERGY"
	}
	for _, r := range results {
		last := text.Or(r.GPUsNeeded, counted)
		if hasEnergy {
			last = text.Energy(*r.Energy * 3.6e6)
		}
		table.Rows = append(table.Rows, []string{r.Policy, r.Asks, wholeSeconds(r.Wait), text.Span(r.Completion), text.Number(math.Round(r.Refused)), last})
	}
	return table
}

func poolTables(report replay.Report) []plot.Table {
	waits := plot.Table{
		Title:    "How close the replay comes to what happened",
		Headings: []string{"POOL", "GPUS", "JOBS", "CAN SHARE", "REAL WAIT", "SIMULATED WAIT"},
	}
	var each []plot.Table
	for _, pool := range report.Pools {
		name := text.Clean(cmp.Or(pool.Name, "all"))
		waits.Rows = append(waits.Rows, []string{
			name, counted(pool.GPUs), counted(pool.Jobs), counted(pool.CanShare), text.Or(pool.RealWait, wholeSeconds), wholeSeconds(pool.Wait),
		})
		if len(report.Pools) > 1 && pool.CanShare > 0 {
			each = append(each, resultTable("Pool "+name, pool.Results))
		}
	}
	return append([]plot.Table{waits}, each...)
}
