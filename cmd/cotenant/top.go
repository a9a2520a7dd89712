package main

import (
	"context"
	"fmt"
	"io"
	"os"
	"os/signal"
	"strings"
	"syscall"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"cotenant/agent/share"
	"cotenant/cmd/report"
	"cotenant/cmd/text"
)

const (
	minInterval = 100 * time.Millisecond
	// Each frame of the cluster costs slurmctld as much as an sinfo and an squeue.
	clusterInterval, minClusterInterval = 30 * time.Second, 5 * time.Second

	pageLines = 20

	// The second screen, with no cursor and no wrapping of long lines.
	enterScreen = "\x1b[?1049h\x1b[?25l\x1b[?7l"
	leaveScreen = "\x1b[?7h\x1b[?25h\x1b[?1049l"
)

func topCommand() *cobra.Command {
	var once bool
	var every string
	var view viewFlags
	cmd := &cobra.Command{
		Use:   "top",
		Short: "Watch the GPUs and their jobs",
		Long: `Watch each GPU, its jobs and its MIG layout. Press j, k, space and b to scroll, and q to quit.

With --once or --json, or when the output is not a terminal, it prints one frame.

` + whereStatusReads,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			interval, err := share.ParseDuration(every)
			if err != nil {
				return fmt.Errorf("--interval: %w", err)
			}
			status, err := view.read(cmd.Context(), liveSource(cmd))
			if err != nil {
				return err
			}
			if once || wantsJSON(cmd) || !text.IsTerminal(cmd.OutOrStdout()) {
				return show(cmd, status, func(s *text.Screen) { status.DrawTop(s, nil) })
			}
			if status.IsThroughSlurm() && cmd.Flags().Changed("interval") {
				interval = max(interval, minClusterInterval)
			} else if status.IsThroughSlurm() {
				interval = clusterInterval
			}
			watch(cmd, &view, status, max(interval, minInterval))
			return nil
		},
	}
	cmd.Flags().BoolVar(&once, "once", false, "print one frame and exit")
	cmd.Flags().StringVarP(&every, "interval", "d", "1s", "the `TIME` between frames; for the cluster it is 30s unless given, and at least 5s")
	view.add(cmd)
	addJSONFlag(cmd)
	return cmd
}

func watch(cmd *cobra.Command, view *viewFlags, status report.Status, interval time.Duration) {
	ctx, stop := signal.NotifyContext(cmd.Context(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP)
	defer stop()
	keys := make(chan byte, 16)
	if state, err := term.MakeRaw(int(os.Stdin.Fd())); err == nil {
		defer func() { _ = term.Restore(int(os.Stdin.Fd()), state) }()
		go readKeys(keys, stop)
	}
	fmt.Print(enterScreen)
	defer fmt.Print(leaveScreen)

	ticker := time.NewTicker(interval)
	defer ticker.Stop()
	history := report.History{}
	lines, first := frame(newScreen(cmd), status, history), 0
	for {
		first = paint(lines, first)
		select {
		case <-ctx.Done():
			return
		case <-ticker.C:
			lines = nextFrame(ctx, cmd, view, history)
		case key := <-keys:
			first += map[byte]int{'j': 1, 'B': 1, 'k': -1, 'A': -1, ' ': pageLines, 'b': -pageLines}[key] // the arrows end in B and A
		}
	}
}

func readKeys(keys chan<- byte, quit func()) {
	const controlC, controlD = 3, 4
	defer quit()
	for key := make([]byte, 1); ; keys <- key[0] {
		if _, err := io.ReadFull(os.Stdin, key); err != nil || key[0] == 'q' || key[0] == controlC || key[0] == controlD {
			return
		}
	}
}

// nextFrame shows what went wrong in place of the GPUs, so that the view outlasts a restart of the agent.
func nextFrame(ctx context.Context, cmd *cobra.Command, view *viewFlags, history report.History) []string {
	screen := newScreen(cmd)
	source := liveSource(cmd)
	source.Warn = func(message string) { screen.Line("%s", screen.Paint(text.Yellow, text.Clean(message))) }
	status, err := view.read(ctx, source)
	if err != nil {
		cause, _, _ := strings.Cut(err.Error(), "\n")
		source.Warn(cause + "; trying again")
	}
	return frame(screen, status, history)
}

func frame(screen *text.Screen, status report.Status, history report.History) []string {
	history.Add(status)
	status.DrawTop(screen, history)
	return strings.Split(strings.TrimSuffix(screen.String(), "\n"), "\n")
}

// paint draws the lines that fit, from the first if it can, and returns where it did begin.
func paint(lines []string, first int) int {
	_, height, err := term.GetSize(int(os.Stdout.Fd()))
	if err != nil || height < 3 {
		height = 24
	}
	room := height - 2
	first = max(min(first, len(lines)-room), 0)
	heading := "cotenant top  " + time.Now().Format(time.TimeOnly) + "  q quits"
	if len(lines) > room {
		heading += fmt.Sprintf(", j and k scroll (lines %d-%d of %d)", first+1, first+room, len(lines))
	}
	shown := append([]string{heading, ""}, lines[first:min(first+room, len(lines))]...)
	fmt.Print("\x1b[H" + strings.Join(shown, "\x1b[K\r\n") + "\x1b[K\x1b[J")
	return first
}
