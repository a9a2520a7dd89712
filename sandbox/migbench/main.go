// Command migbench prints the figures of docs/benchmarks.md, and fails if one misses its
// target. None of them is measured on a GPU.
package main

import (
	"errors"
	"fmt"
	"os"

	"github.com/jedib0t/go-pretty/v6/table"

	"cotenant/agent/mig"
	"cotenant/agent/mig/migtest"
)

func main() {
	if err := placement(); err != nil {
		fmt.Fprintln(os.Stderr, "migbench:", err)
		os.Exit(1)
	}
}

func placement() error {
	reference := newTable("GPU", "First fit", "Most reachable", "Ours", "Solved for this load", "Target")
	others := newTable("GPU", "First fit, mean", "Most reachable, mean", "Ours, mean", "Ours behind first fit", "By at most")
	var missed error
	for _, gpu := range []struct {
		name       string
		profiles   []mig.Profile
		lastResort bool
		target     float64 // 0 for none
	}{
		{"A100", migtest.A100(), false, 0.095},
		{"A100, last resort", migtest.A100(), true, 0.05},
		{"A30", migtest.A30(), false, 0},
	} {
		g, err := mig.NewGeometry(gpu.profiles, gpu.lastResort)
		if err != nil {
			return err
		}
		others.AppendRow(append(table.Row{gpu.name}, otherWorkloads(g)...))
		if gpu.target == 0 {
			continue
		}
		workload := migtest.Reference.At(migtest.ReferenceLoad)
		stranded := func(policy mig.Policy) float64 { return mig.Stranded(g, policy, workload) }
		ours := stranded(mig.KeepRoom(g))
		reference.AppendRow(table.Row{gpu.name, percent(stranded(mig.FirstFit)), percent(stranded(mig.MostReachable(g))),
			percent(ours), percent(stranded(mig.Solve(g, workload))), percent(gpu.target)})
		if ours > gpu.target {
			missed = errors.Join(missed, fmt.Errorf("%s: %s stranded, above the target", gpu.name, percent(ours)))
		}
	}
	fmt.Printf("Admitted MIG jobs with no placement (simulated; exact), mix %v of 1, 2, 4 and 8 slices, %d arrivals per run time\n%s\n\n",
		migtest.Reference, migtest.ReferenceLoad, reference.Render())
	fmt.Printf("The same for mixes %v at loads %v\n%s\n\n", migtest.Mixes, migtest.Loads, others.Render())
	return missed
}

func otherWorkloads(g *mig.Geometry) table.Row {
	policies := []mig.Policy{mig.FirstFit, mig.MostReachable(g), mig.KeepRoom(g)}
	cases := len(migtest.Mixes) * len(migtest.Loads)
	var means [3]float64
	behind, worst := 0, 0.0
	for _, mix := range migtest.Mixes {
		for _, load := range migtest.Loads {
			var stranded [3]float64
			for i, policy := range policies {
				stranded[i] = mig.Stranded(g, policy, mix.At(load))
				means[i] += stranded[i] / float64(cases)
			}
			if gap := stranded[2] - stranded[0]; gap > 1e-6 {
				behind, worst = behind+1, max(worst, gap)
			}
		}
	}
	return table.Row{percent(means[0]), percent(means[1]), percent(means[2]),
		fmt.Sprintf("%d of %d", behind, cases), fmt.Sprintf("%.2f points", 100*worst)}
}

func newTable(header ...any) table.Writer {
	writer := table.NewWriter()
	writer.AppendHeader(header)
	return writer
}

func percent(fraction float64) string { return fmt.Sprintf("%.2f%%", 100*fraction) }
