// Command cotenant-selftest checks a GPU and its driver against what cotenant assumes of them.
// It is a program of its own because it links NVML; "cotenant selftest" runs it.
package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"path/filepath"
	"syscall"
	"time"

	"github.com/google/renameio/v2"
	"github.com/spf13/cobra"

	"cotenant/agent/config"
	"cotenant/agent/config/site"
	"cotenant/agent/selftest"
)

const reportName = "selftest-report"

var errFailed = errors.New("a check failed, or the run is incomplete")

type invocation struct {
	selftest.Options
	config, out  string
	asJSON, list bool
	timeLimit    time.Duration
}

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM, syscall.SIGHUP)
	// A reader that goes away must not end the run with MPS daemons left behind.
	signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE)
	err := command().ExecuteContext(ctx)
	stop()
	if errors.Is(err, errFailed) {
		os.Exit(1)
	} else if err != nil {
		fmt.Fprintln(os.Stderr, "cotenant selftest:", err)
		os.Exit(2)
	}
}

func command() *cobra.Command {
	var i invocation
	cmd := &cobra.Command{
		Use:   "cotenant-selftest",
		Short: "Check this machine's GPU and driver against what cotenant assumes",
		Long: `Check this machine's GPU and driver against what cotenant assumes, and measure what sharing costs.

It takes an idle GPU for a few minutes, changes no setting, and needs neither Slurm nor the agent.
The report names no host or user. Exit status: 1 if a check failed or the run was cut short, 2 if none ran.`,
		Args:          cobra.NoArgs,
		SilenceUsage:  true,
		SilenceErrors: true,
		RunE:          func(cmd *cobra.Command, _ []string) error { return i.run(cmd.Context(), cmd.OutOrStdout()) },
	}
	cmd.SetFlagErrorFunc(func(_ *cobra.Command, err error) error { return fmt.Errorf("%w: see --help", err) })
	flags := cmd.Flags()
	flags.SortFlags = false
	flags.StringSliceVar(&i.GPUs, "gpu", nil, "test these GPUs, by `UUID` or index, even if they have other processes")
	flags.StringSliceVar(&i.Only, "only", nil, "run only these `CHECKS`, or groups such as mps")
	flags.BoolVar(&i.list, "list", false, "list the checks and what each assumes")
	flags.BoolVar(&i.Quick, "quick", false, "take seconds: judge no speed, and leave the frameworks out unless --python is given")
	flags.BoolVar(&i.Faults, "faults", false, "also fault and kill CUDA processes, which the kernel logs as Xid errors")
	flags.BoolVar(&i.CreateMIG, "create-mig", false, "also create and destroy instances on a GPU that is in MIG mode")
	flags.StringVar(&i.Python, "python", "", "the `PROGRAM` that has PyTorch, JAX or TensorFlow (default python3)")
	flags.StringVar(&i.out, "out", ".", "write "+reportName+".txt and .json to this `DIR`")
	flags.BoolVar(&i.asJSON, "json", false, "print the report as JSON, with null for what is unknown")
	flags.StringVar(&i.config, "config", site.Path(), "take memory.context_reserve and mps.control from this `FILE`")
	flags.StringVar(&i.Products, "products", "", "the `DIR` of the interposer, gpuload and the probe (default: beside this program)")
	flags.DurationVar(&i.timeLimit, "time-limit", 8*time.Minute, "stop and write the report after this long")
	flags.DurationVar(&i.CheckLimit, "check-limit", 2*time.Minute, "fail a check that takes longer")
	flags.DurationVar(&i.Window, "window", selftest.DefaultWindow, "measure each speed for this long")
	flags.BoolVar(&i.Jobs, "jobs", false, "in cotenant-sandbox run --real-gpus: run the checks that submit jobs, in place of the others")
	return cmd
}

func (i *invocation) run(ctx context.Context, out io.Writer) error {
	if i.list {
		checks := selftest.List()
		if i.Jobs {
			checks = selftest.ListJobs()
		}
		for _, check := range checks {
			fmt.Fprintf(out, "%-22s %s\n", check.Name, check.Assumes)
		}
		return nil
	}
	if err := i.prepare(); err != nil {
		return err
	}
	if !i.asJSON {
		i.Progress = func(result selftest.Result) { fmt.Fprintln(out, result.Line()) }
	}
	ctx, cancel := context.WithTimeoutCause(ctx, i.timeLimit, fmt.Errorf("--time-limit of %v reached", i.timeLimit))
	defer cancel()
	report, err := selftest.Run(ctx, i.Options)
	if err != nil {
		return err
	}
	if err := i.deliver(report, out); err != nil {
		return err
	}
	if !report.OK() {
		return errFailed
	}
	return nil
}

// prepare finds every mistake before the GPU is touched.
func (i *invocation) prepare() (err error) {
	if i.timeLimit <= 0 || i.CheckLimit <= 0 || i.Window <= 0 {
		return errors.New("--time-limit, --check-limit and --window must be above 0, such as 5m")
	}
	if i.Jobs && os.Getenv("COTENANT_SANDBOX") == "" {
		return errors.New("--jobs submits and cancels jobs, so it runs only inside cotenant-sandbox run --real-gpus")
	}
	if i.Python == "" && !i.Quick {
		i.Python = "python3"
	}
	if i.Products == "" {
		self, err := os.Executable()
		if err != nil {
			return fmt.Errorf("find this program's folder (give --products): %w", err)
		}
		i.Products = filepath.Dir(self)
	}
	if i.Products, err = filepath.Abs(i.Products); err != nil {
		return err
	}
	if i.Config, err = config.Load(i.config); err != nil {
		return err
	}
	const writable = 2
	if err = os.MkdirAll(i.out, 0o755); err == nil {
		err = syscall.Access(i.out, writable)
	}
	if err != nil {
		return fmt.Errorf("the report cannot be written to %s (choose a folder with --out): %w", i.out, err)
	}
	return nil
}

func (i *invocation) deliver(report *selftest.Report, out io.Writer) error {
	encoded, err := json.MarshalIndent(report, "", "  ")
	if err != nil {
		return err
	}
	encoded = append(encoded, '\n')
	base := filepath.Join(i.out, reportName)
	err = errors.Join(renameio.WriteFile(base+".json", encoded, 0o644), renameio.WriteFile(base+".txt", []byte(report.Text()), 0o644))
	if i.asJSON {
		_, _ = out.Write(encoded) // the files are the record
	} else if fmt.Fprintf(out, "\n%s\n", report.Summary()); err == nil {
		fmt.Fprintf(out, "The report, with raw replies, is in %s.txt and %[1]s.json.\n", base)
	}
	return err
}
