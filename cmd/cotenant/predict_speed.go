package main

import (
	"cmp"
	"fmt"
	"maps"
	"math"
	"slices"

	"github.com/spf13/cobra"

	"cotenant/agent/config/site"
	"cotenant/agent/pack/speed"
	"cotenant/agent/pack/table"
)

const maxJobsInMix = 256

func predictSpeedCommand() *cobra.Command {
	var modelFile string
	cmd := &cobra.Command{
		Use:   "speed CSV",
		Short: "Estimate each job's speed in a mix under MPS",
		Long: `Read a row for each job, measured alone, and print the same CSV with speed: 1 is the job alone.

  mix                   jobs with the same name here share a GPU
  gpu_busy_pct          nvidia-smi's utilization.gpu; a job with none is taken to fill the GPU
  memory_bandwidth_pct  utilization.memory; may be empty
  thread_pct            its MPS cap; empty for none
  power_pct             of the GPU's limit; optional

Other columns, memory_mib among them, pass through: the mix is taken to fit in memory.
CSV may be - for standard input.`,
		Example: "  cotenant predict speed mixes.csv",
		Args:    cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			model, err := readModel(modelFile)
			if err != nil {
				return err
			}
			t, err := readTable(cmd, args[0], "mix", "gpu_busy_pct", "thread_pct")
			if err != nil {
				return err
			}
			mixes, rows, err := readMixes(t)
			if err != nil {
				return err
			}
			speeds := make([]*float64, len(t.Rows))
			for m, mix := range mixes {
				for job, predicted := range model.Predict(mix) {
					speeds[rows[m][job]] = new(max(math.Round(predicted*1e4), 1) / 1e4)
				}
			}
			t.Append("speed", speeds)
			return writeTable(cmd, t, "gpu_busy_pct", "memory_bandwidth_pct", "memory_mib", "thread_pct", "power_pct", "speed")
		},
	}
	cmd.Flags().StringVar(&modelFile, "model", "", "use the values in `FILE`, from cotenant predict fit")
	addJSONFlag(cmd)
	return cmd
}

func readModel(path string) (speed.Model, error) {
	if path == "" {
		return speed.Fitted(), nil
	}
	content, err := site.ReadFile(path)
	if err != nil {
		return speed.Model{}, fmt.Errorf("--model: %w", err)
	}
	model, err := speed.Parse(content)
	if err != nil {
		return speed.Model{}, fmt.Errorf("--model %s: %w: make one with cotenant predict fit", path, err)
	}
	return model, nil
}

// readMixes also gives the row of each job of each mix.
func readMixes(t *table.Table) (mixes []speed.Mix, rows [][]int, err error) {
	uses, caps := make([]speed.Use, len(t.Rows)), make([]float64, len(t.Rows))
	for i, row := range t.Rows {
		fraction := func(column string, low, high float64) *float64 {
			if percent := row.Optional(column, low, high); percent != nil {
				return new(*percent / 100)
			}
			return nil
		}
		bandwidth, power := fraction("memory_bandwidth_pct", 0, 100), fraction("power_pct", 0, 200)
		row.Optional("memory_mib", 0, 1e9) // the model does not use it, but nonsense there means a broken row
		uses[i], caps[i] = speed.Unknown(), *cmp.Or(fraction("thread_pct", 0.1, 100), new(1.0))
		if busy := fraction("gpu_busy_pct", 0, 100); busy != nil {
			uses[i] = speed.Use{Busy: *busy, Bandwidth: bandwidth, Power: power}
		}
	}
	groups := groupRows(t, "mix")
	for _, name := range slices.Sorted(maps.Keys(groups)) {
		if len(groups[name]) > maxJobsInMix {
			return nil, nil, fmt.Errorf("%s: mix %.40q has more than %d jobs: give each GPU's jobs a name of their own", t.Name, name, maxJobsInMix)
		}
		var mix speed.Mix
		for _, i := range groups[name] {
			mix.Uses, mix.Caps = append(mix.Uses, uses[i]), append(mix.Caps, caps[i])
		}
		mixes, rows = append(mixes, mix), append(rows, groups[name])
	}
	return mixes, rows, t.Err()
}
