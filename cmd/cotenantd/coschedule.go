package main

import (
	"context"
	"fmt"
	"io"
	"os"
	"os/exec"
	"sync"
	"syscall"
	"time"

	"github.com/sirupsen/logrus"
	"github.com/spf13/cobra"

	"cotenant/agent/config"
	"cotenant/agent/config/site"
	"cotenant/agent/cosched"
)

func coscheduleCommand() *cobra.Command {
	var configPath string
	var dryRun, lift, asGuard bool
	command := &cobra.Command{
		Use:   "coschedule",
		Short: "Size and steer share jobs from their history, beside slurmctld",
		Long: "Size and steer share jobs from their history.\n\n" +
			"Run it on slurmctld's host, as SlurmUser. It prepares what the submit filter needs for --gpu-share=auto\n" +
			"and `mode: auto`, and steers new batch jobs to the node where they fit best. Without it, jobs run as\n" +
			"they would otherwise. It reads its settings when it starts.",
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			cfg, err := config.Load(configPath)
			if err != nil {
				return err
			}
			log := logrus.New()
			if level, err := logrus.ParseLevel(cfg.LogLevel); err == nil {
				log.SetLevel(level)
			}
			scheduler, err := cosched.New(cfg, log, (&guard{configPath: configPath}).start)
			switch ctx := cmd.Context(); {
			case err != nil:
				return err
			case dryRun:
				return scheduler.DryRun(ctx, cmd.OutOrStdout())
			case asGuard:
				return standGuard(ctx, scheduler, cmd.InOrStdin())
			case lift:
				lifted, err := scheduler.Lift(ctx, time.Now().Add(time.Hour))
				fmt.Fprintln(cmd.OutOrStdout(), lifted, "lifted")
				return err
			default:
				if err := scheduler.CheckUser(ctx); err != nil {
					return err
				}
				return scheduler.Run(ctx)
			}
		},
	}
	flags := command.Flags()
	flags.StringVar(&configPath, "config", site.Path(), "the settings file")
	flags.BoolVar(&dryRun, "dry-run", false, "print where each pending share job would go, change nothing, and exit")
	flags.BoolVar(&lift, "lift", false, "give every steered job its own list of excluded nodes back, and exit")
	flags.BoolVar(&asGuard, "guard", false, "lift what has lapsed once standard input closes")
	flags.Lookup("guard").Hidden = true
	command.MarkFlagsMutuallyExclusive("dry-run", "lift", "guard")
	return command
}

// guard is a second process, which outlives this one just long enough to lift its steering.
type guard struct {
	configPath string
	gone       chan struct{}
}

func (g *guard) start() error {
	select {
	case <-g.gone:
	default:
		if g.gone != nil {
			return nil
		}
	}
	cmd := exec.Command("/proc/self/exe", "coschedule", "--guard", "--config="+g.configPath)
	cmd.Args[0], cmd.Stderr, cmd.SysProcAttr = os.Args[0], os.Stderr, &syscall.SysProcAttr{Setsid: true}
	if _, err := cmd.StdinPipe(); err != nil { // cmd keeps our end open
		return err
	}
	if err := cmd.Start(); err != nil {
		return fmt.Errorf("start the guard: %w", err)
	}
	gone := make(chan struct{})
	g.gone = gone
	go func() {
		_ = cmd.Wait()
		close(gone)
	}()
	return nil
}

// standGuard lets the steering run its time, so that it never undoes that of a new co-scheduler.
func standGuard(ctx context.Context, scheduler *cosched.Scheduler, parent io.Reader) (err error) {
	orphaned := make(chan struct{})
	go func() {
		_, _ = io.Copy(io.Discard, parent)
		close(orphaned)
	}()
	select {
	case <-ctx.Done():
		return nil
	case <-orphaned:
	}
	var ending sync.WaitGroup
	defer ending.Wait()
	second, _ := cosched.New(scheduler.Config, scheduler.Log, nil) // A scheduler serves one goroutine.
	ending.Go(func() { second.EndHolds(ctx) })
	const attempts = 60
	for range attempts {
		select {
		case <-ctx.Done():
		case <-time.After(scheduler.Config.Pack.SteerFor):
		}
		if _, err = scheduler.Lift(context.WithoutCancel(ctx), time.Now()); err == nil || ctx.Err() != nil {
			break
		}
	}
	return err
}
