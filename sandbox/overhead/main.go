// Command overhead measures what cotenant adds to Slurm's own costs. Each time is taken on two
// sandboxes in turn, one of them stock.
package main

import (
	"context"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"slices"
	"syscall"
)

// bench is one run of the command.
type bench struct {
	ctx      context.Context
	products string
	rounds   int
	jobs     int
	batches  int
	policies int
}

type benchCase struct {
	name, about string
	run         func(bench) error
}

var cases = []benchCase{
	{"latency", "one job or step at a time", bench.latency},
	{"mig", "the same on a node with a GPU in MIG mode", bench.migLatency},
	{"start", "the start of a program that never uses CUDA", bench.programStart},
	{"submit", "many submissions", bench.submissions},
	{"drain", "many share jobs that do nothing", drainOf("true")},
	{"short", "many share jobs of one second", drainOf("sleep 1")},
	{"calls", "calls to slurmctld and slurmdbd", bench.calls},
	{"agent", "the agent's CPU and memory, idle and with 56 busy jobs", bench.footprint},
	{"scale", "the agent's CPU and memory with 24 and 240 busy jobs", bench.scale},
}

func main() {
	var b bench
	flag.StringVar(&b.products, "products", "bin", "the folder that make builds into")
	flag.IntVar(&b.rounds, "rounds", 200, "timings a side, for latency and mig")
	flag.IntVar(&b.jobs, "jobs", 1000, "jobs in a batch, for submit, drain, short and calls")
	flag.IntVar(&b.batches, "batches", 3, "batches a side, for submit, drain and short")
	flag.IntVar(&b.policies, "policies", 0, "policies in force, the last of which makes a share of the GPU that submit then asks for")
	flag.Usage = usage
	flag.Parse()
	for _, name := range flag.Args() {
		if !slices.ContainsFunc(cases, func(c benchCase) bool { return c.name == name }) {
			usage()
			os.Exit(2)
		}
	}
	if err := b.run(flag.Args()); err != nil {
		fmt.Fprintln(os.Stderr, "overhead:", err)
		os.Exit(1)
	}
}

func usage() {
	fmt.Fprintln(os.Stderr, "Usage: overhead [FLAGS] [CASE]...\n\nCases, all by default:")
	for _, c := range cases {
		fmt.Fprintf(os.Stderr, "  %-8s %s\n", c.name, c.about)
	}
	fmt.Fprintln(os.Stderr, "\nFlags:")
	flag.PrintDefaults()
}

func (b bench) run(names []string) error {
	if min(b.rounds, b.jobs, b.batches) < 1 {
		return fmt.Errorf("-rounds=%d, -jobs=%d and -batches=%d must each be at least 1", b.rounds, b.jobs, b.batches)
	}
	var stop func()
	b.ctx, stop = signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	fmt.Println("Measured on real Slurm, with emulated GPUs. Medians [quartiles], and their ratio [95% interval].")
	for _, c := range cases {
		if len(names) > 0 && !slices.Contains(names, c.name) {
			continue
		}
		if err := c.run(b); err != nil {
			return fmt.Errorf("%s: %w", c.name, err)
		}
	}
	return nil
}
