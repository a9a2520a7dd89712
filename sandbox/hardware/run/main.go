// Command run is the hardware bundle's one command. It runs the selftest, and then real jobs through a
// private Slurm. Each group of checks has a process and a time of its own, so that none can stop the rest.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"github.com/spf13/cobra"
)

var errFailed = errors.New("a check failed, or the run is incomplete")

type options struct {
	out, gpu, python    string
	only, set           []string
	list, quick, faults bool
	timeLimit, window   time.Duration
}

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM, syscall.SIGHUP)
	// A reader that goes away must not end the run before it has cleaned up.
	signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE)
	err := command().ExecuteContext(ctx)
	stop()
	if errors.Is(err, errFailed) {
		os.Exit(1)
	} else if err != nil {
		fmt.Fprintln(os.Stderr, "cotenant-hardware:", err)
		os.Exit(2)
	}
}

func command() *cobra.Command {
	var o options
	cmd := &cobra.Command{
		Use:   "run",
		Short: "Check cotenant on this machine's GPU, with a private Slurm",
		Long: `Check cotenant on this machine's GPU: the selftest, and then real jobs through a private Slurm.

It needs an idle GPU, installs nothing and changes no GPU setting. See selftest.md beside it.
Exit status: 1 if a check failed or the run was cut short, 2 if it could not begin.`,
		Args:          cobra.NoArgs,
		SilenceUsage:  true,
		SilenceErrors: true,
		RunE:          func(cmd *cobra.Command, _ []string) error { return o.run(cmd.Context()) },
	}
	cmd.SetFlagErrorFunc(func(_ *cobra.Command, err error) error { return fmt.Errorf("%w: see --help", err) })
	first, _, _ := strings.Cut(os.Getenv("CUDA_VISIBLE_DEVICES"), ",")
	flags := cmd.Flags()
	flags.SortFlags = false
	flags.StringVar(&o.out, "out", ".", "write report.txt, report.json and logs.tar.gz to this `DIR`")
	flags.StringSliceVar(&o.only, "only", nil, "run only these `CHECKS`, or groups such as jobs")
	flags.BoolVar(&o.list, "list", false, "list the checks and what each assumes")
	flags.StringVar(&o.gpu, "gpu", first, "the GPU, by `UUID` or index (default: the first that is visible)")
	flags.StringVar(&o.python, "python", "python3", "the `PROGRAM` that has PyTorch, JAX or TensorFlow")
	flags.BoolVar(&o.faults, "faults", false, "also fault, kill and park CUDA processes, which the kernel may log as Xid errors")
	flags.BoolVar(&o.quick, "quick", false, "measure briefly, and judge no speed")
	flags.StringArrayVar(&o.set, "set", nil, "a `KEY=VALUE` for the private Slurm's cotenant.yaml; may be repeated")
	flags.DurationVar(&o.window, "window", 2*time.Second, "measure each speed for this long")
	flags.DurationVar(&o.timeLimit, "time-limit", 8*time.Minute, "end within this time, with whatever has been checked")
	return cmd
}

func (o options) run(ctx context.Context) error {
	groups, err := plan(o.only)
	if err != nil {
		return err
	}
	if o.list {
		for _, g := range groups {
			for _, check := range g.checks {
				fmt.Printf("%-22s %s\n", check.Name, check.Assumes)
			}
		}
		return nil
	}
	if o.timeLimit < 2*cleanUpTime || o.window <= 0 {
		return fmt.Errorf("--time-limit must be at least %v, and --window above 0", 2*cleanUpTime)
	}
	self, err := os.Executable()
	if err != nil {
		return err
	}
	s, err := newSession(o, filepath.Join(filepath.Dir(self), "bin"))
	if err != nil {
		return err
	}
	defer s.close()
	return s.run(ctx, groups)
}
