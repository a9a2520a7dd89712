package totals

import (
	"encoding/csv"
	"io"
	"math"
	"strconv"
	"strings"

	"cotenant/cmd/text"
)

type csvColumn struct {
	name string
	of   func(*Totals) *float64
}

// ifCosted reads a figure that may be unknown from a cost that may be.
func ifCosted(of func(*Cost) *float64) func(*Totals) *float64 {
	return func(t *Totals) *float64 {
		if t.Cost == nil {
			return nil
		}
		return of(t.Cost)
	}
}

// idleHours is unknown for a group of which only a policy's actions are known.
func idleHours(of func(*Idle) float64) func(*Totals) *float64 {
	return func(t *Totals) *float64 {
		if t.Idle == nil || t.Idle.KnownHours == 0 {
			return nil
		}
		return new(of(t.Idle))
	}
}

var csvColumns = []csvColumn{
	{"jobs", func(t *Totals) *float64 { return new(float64(t.Jobs)) }},
	{"gpu_hours_installed", func(t *Totals) *float64 { return t.Installed }},
	{"gpu_hours_held", func(t *Totals) *float64 { return t.Held }},
	{"gpu_hours_measured", func(t *Totals) *float64 { return &t.Measured }},
	{"gpu_hours_used", func(t *Totals) *float64 { return t.Used }},
	{"estimated_gpu_hours_saved", func(t *Totals) *float64 { return t.Saved }},
	{"estimated_gpu_hours_freeable", func(t *Totals) *float64 { return t.Freeable }},
	{"gpu_hours_idle_with_memory", idleHours(func(i *Idle) float64 { return i.Hours })},
	{"gpu_hours_long_idle_with_memory", idleHours(func(i *Idle) float64 { return i.LongHours })},
	{"gpu_hours_gained_by_guests", within(guestsIn, func(g *Guests) float64 { return g.Gained })},
	{"estimated_energy_kwh", func(t *Totals) *float64 { return t.Energy }},
	{"mean_wait_seconds", func(t *Totals) *float64 { return t.MeanWait }},
	{"mean_wait_for_a_share_seconds", func(t *Totals) *float64 { return t.MeanWaitShare }},
	{"mean_wait_for_one_gpu_seconds", func(t *Totals) *float64 { return t.MeanWaitOne }},
	{"cost_held", within(costIn, func(c *Cost) float64 { return c.Held })},
	{"cost_unused", ifCosted(func(c *Cost) *float64 { return c.Unused })},
	{"estimated_cost_saved", ifCosted(func(c *Cost) *float64 { return c.Saved })},
	{"recorded_runs", within(harmIn, func(h *Harm) int { return h.Runs })},
	{"estimated_hours_lost", within(harmIn, func(h *Harm) float64 { return h.LostHours })},
	{"estimated_hours_lost_to_guests", within(harmIn, func(h *Harm) float64 { return h.HostHours })},
	{"shortfall_runs", within(harmIn, func(h *Harm) int { return h.ShortfallRuns })},
	{"refused_memory_runs", within(harmIn, func(h *Harm) int { return h.RefusedMemoryRuns })},
	{"out_of_memory_runs", within(harmIn, func(h *Harm) int { return h.OutOfMemoryRuns })},
	{"refused_start_runs", within(harmIn, func(h *Harm) int { return h.RefusedStartRuns })},
	{"neighbour_fault_runs", within(harmIn, func(h *Harm) int { return h.FaultedRuns })},
	{"restarted_runs", within(harmIn, func(h *Harm) int { return h.RestartedRuns })},
	{"idle_warned_runs", within(idleIn, func(i *Idle) int { return i.WarnedRuns })},
	{"idle_cancelled_runs", within(idleIn, func(i *Idle) int { return i.CancelledRuns })},
	{"idle_dry_run_warned_runs", within(idleIn, func(i *Idle) int { return i.WouldWarnRuns })},
	{"idle_dry_run_cancelled_runs", within(idleIn, func(i *Idle) int { return i.WouldCancelRuns })},
	{"unsized_jobs", func(t *Totals) *float64 { return new(float64(t.UnsizedJobs)) }},
}

// WriteCSV writes one table, with a row for the total, the period before, and every group. An unknown value is empty.
func (s Summary) WriteCSV(out io.Writer) error {
	header := []string{"by", "name", "start", "end"}
	for _, column := range csvColumns {
		header = append(header, column.name)
	}
	rows := [][]string{header, csvRow("total", "", s.Period, s.Total)}
	if s.Before != nil {
		rows = append(rows, csvRow("period_before", "", &s.Before.Period, s.Before.Total))
	}
	for _, section := range s.groupings() {
		for _, group := range section.Groups {
			rows = append(rows, csvRow(strings.ReplaceAll(strings.ToLower(section.Title), " ", "_"), string(group.Name), s.Period, group))
		}
	}
	return csv.NewWriter(out).WriteAll(rows)
}

func csvRow(by, name string, period *Period, totals *Totals) []string {
	row := []string{by, text.Cell(name), "", ""}
	if period != nil {
		row[2], row[3] = text.Time(period.Start), text.Time(period.End)
	}
	for _, column := range csvColumns {
		cell := ""
		if amount := column.of(totals); amount != nil {
			cell = strconv.FormatFloat(math.Round(*amount*1e6)/1e6+0, 'f', -1, 64) // Adding 0 makes -0 into 0.
		}
		row = append(row, cell)
	}
	return row
}
