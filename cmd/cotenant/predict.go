package main

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/spf13/cobra"

	"cotenant/agent/pack/forecast"
	"cotenant/agent/pack/table"
	"cotenant/cmd/text"
)

const largestValue = 1e100

func predictCommand() *cobra.Command {
	return commandGroup("predict", "Estimate the speed of jobs that share a GPU, or forecast demand",
		predictSpeedCommand(), predictFitCommand(), predictDemandCommand(), predictMIGCommand())
}

// commandGroup refuses a subcommand that it does not have, where cobra would print help and succeed.
func commandGroup(name, short string, members ...*cobra.Command) *cobra.Command {
	cmd := &cobra.Command{
		Use: name, Short: short, Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return cmd.Help() },
	}
	cmd.AddCommand(members...)
	return cmd
}

func readTable(cmd *cobra.Command, path string, required ...string) (*table.Table, error) {
	if path == "-" {
		return table.Read("standard input", cmd.InOrStdin(), required...)
	}
	return table.Open(path, required...)
}

// writeTable gives a file its cells back as they were, and a terminal nothing that could control it.
func writeTable(cmd *cobra.Command, t *table.Table, numeric ...string) error {
	out := cmd.OutOrStdout()
	if wantsJSON(cmd) {
		return t.WriteJSON(out, numeric...)
	}
	if text.IsTerminal(out) {
		for i := range t.Header {
			t.Header[i] = text.Clean(t.Header[i])
			for _, row := range t.Rows {
				row.Cells[i] = text.Clean(row.Cells[i])
			}
		}
	}
	return t.WriteCSV(out, numeric...)
}

// groupRows lists the rows that have each value of a column.
func groupRows(t *table.Table, column string) map[string][]int {
	groups := map[string][]int{}
	for i, row := range t.Rows {
		if row.Text(column) == "" {
			row.Refuse(column, "a name")
		}
		groups[row.Text(column)] = append(groups[row.Text(column)], i)
	}
	return groups
}

// forecastSeries gives each row's forecast, and each series' forecaster after its last row.
func forecastSeries(t *table.Table) ([]*float64, map[string]*forecast.Forecaster, error) {
	times, values := make([]float64, len(t.Rows)), make([]*float64, len(t.Rows))
	for i, row := range t.Rows {
		times[i], values[i] = row.Number("t_s", -largestValue, largestValue), row.Optional("value", -largestValue, largestValue)
	}
	const maxSeries = 100_000
	groups := groupRows(t, "series")
	if len(groups) > maxSeries {
		return nil, nil, fmt.Errorf("%s has more than %d series: split it", t.Name, maxSeries)
	}
	forecasts, forecasters := make([]*float64, len(t.Rows)), map[string]*forecast.Forecaster{}
	for name, rows := range groups {
		slices.SortStableFunc(rows, func(a, b int) int { return cmp.Compare(times[a], times[b]) })
		f := &forecast.Forecaster{}
		for _, i := range rows {
			if next, known := f.Next(); known {
				forecasts[i] = &next
			}
			if values[i] != nil {
				f.Add(*values[i])
			}
		}
		forecasters[name] = f
	}
	return forecasts, forecasters, t.Err()
}

func predictDemandCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "demand CSV",
		Short: "Forecast each value of a series from the earlier ones",
		Long: `Read the columns series, t_s and value, and print the same CSV with forecast.

Each forecast is made from that series' earlier rows only, in the order of t_s, so the first is empty.
Add a row with no value to forecast the next step. CSV may be - for standard input.`,
		Example: "  cotenant predict demand gpu-hours.csv",
		Args:    cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			t, err := readTable(cmd, args[0], "series", "t_s", "value")
			if err != nil {
				return err
			}
			forecasts, _, err := forecastSeries(t)
			if err != nil {
				return err
			}
			t.Append("forecast", forecasts)
			return writeTable(cmd, t, "t_s", "value", "forecast")
		},
	}
	addJSONFlag(cmd)
	return cmd
}
