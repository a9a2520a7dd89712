package main

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/spf13/cobra"

	"cotenant/agent/pack/fill"
	"cotenant/agent/pack/plot"
	"cotenant/cmd/text"
)

func simulateCommand() *cobra.Command {
	return commandGroup("simulate", "See what sharing would give, on a trace or on your own sacct dump",
		simulateFillCommand(), simulateReplayCommand())
}

func simulateFillCommand() *cobra.Command {
	var jobsFile, nodesFile, policy string
	var seed uint64
	cmd := &cobra.Command{
		Use:   "fill --jobs CSV --nodes CSV",
		Short: "Fill a cluster with requests, and see how much of it can be allocated",
		Long: `Fill a cluster with jobs in random order until they have asked for 130% of its GPUs.

The files are in the form of Alibaba's 2023 GPU trace:
  --jobs   cpu_milli, memory_mib, num_gpu, gpu_milli, and optionally gpu_spec
  --nodes  cpu_milli, memory_mib, gpu, and optionally sn and model`,
		Example: "  cotenant simulate fill --jobs pods.csv --nodes nodes.csv --policy fgd --seed 42",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if jobsFile == "" || nodesFile == "" {
				return errors.New("name both files, with --jobs and --nodes")
			}
			jobs, jobsErr := fill.ReadJobs(jobsFile)
			nodes, nodesErr := fill.ReadNodes(nodesFile)
			if err := errors.Join(jobsErr, nodesErr); err != nil {
				return err
			}
			result, err := fill.Run(nodes, jobs, policy, seed)
			if err != nil {
				return err
			}
			return showSimulation(cmd, result, plot.Page{
				Title: "Filling a cluster (simulated)",
				Lead: fmt.Sprintf("Simulated: once jobs have asked for 130%% of the %s, the policy %s has given out %.2f%% of them. It found room for %s of %s.",
					text.Count(result.GPUs, "GPU"), result.Policy, result.Allocated, counted(result.Placed), text.Count(result.Submitted, "job")),
				Lines: []plot.Lines{{
					Title: "GPUs allocated (%)", X: "demand so far (% of the GPUs)",
					Names: []string{result.Policy}, Series: [][]float64{result.Curve},
				}},
				Assumptions: result.Assumptions,
			})
		},
	}
	cmd.Flags().StringVar(&jobsFile, "jobs", "", "the `CSV` file of requests")
	cmd.Flags().StringVar(&nodesFile, "nodes", "", "the `CSV` file of nodes")
	cmd.Flags().StringVar(&policy, "policy", fill.Policies[0], "`NAME`: "+strings.Join(fill.Policies, ", "))
	cmd.Flags().Uint64Var(&seed, "seed", 42, "`N` decides the order of jobs and nodes")
	addSimulationFlags(cmd)
	return cmd
}

func addSimulationFlags(cmd *cobra.Command) {
	cmd.Flags().SortFlags = false
	cmd.Flags().String("html", "", "also write a page with plots to `FILE`")
	addJSONFlag(cmd)
}

// showSimulation prints the same page that --html writes, without its plots.
func showSimulation(cmd *cobra.Command, value any, page plot.Page) error {
	if path := cmd.Flag("html").Value.String(); path != "" {
		var html bytes.Buffer
		if err := page.Write(&html); err != nil {
			return err
		}
		if err := os.WriteFile(path, html.Bytes(), 0o644); err != nil {
			return fmt.Errorf("--html: %w", err)
		}
	}
	return show(cmd, value, func(s *text.Screen) {
		s.Paragraph("", page.Lead)
		for _, table := range page.Tables() {
			headings := []string{table.Headings[0]}
			for _, heading := range table.Headings[1:] {
				headings = append(headings, ">"+heading)
			}
			s.Line("")
			if table.Title != "" {
				s.Line("%s", s.Paint(text.Bold, table.Title))
			}
			s.Table(headings, table.Rows)
		}
		s.Line("\n%s", s.Paint(text.Bold, "Assumptions"))
		for _, assumption := range page.Assumptions {
			s.Paragraph("- ", assumption)
		}
	})
}
