// Command cotenant reports on jobs that share GPUs. It needs no privilege, and links neither SQLite nor NVML.
package main

import (
	"context"
	"fmt"
	"io"
	"os"
	"runtime/debug"
	"strings"

	"github.com/spf13/cobra"

	"cotenant/cmd/text"
)

func commands() []*cobra.Command {
	return []*cobra.Command{
		availCommand(),
		reportCommand(),
		explainCommand(),
		jobsCommand(),
		summaryCommand(),
		sizingCommand(),
		statusCommand(),
		topCommand(),
		idleCommand(),
		migAdviceCommand(),
		predictCommand(),
		simulateCommand(),
		initCommand(),
		doctorCommand(),
		selftestCommand(),
		envCommand(),
		filterTableCommand(),
		manCommand(),
	}
}

func main() {
	if err := rootCommand().ExecuteContext(context.Background()); err != nil {
		complain(os.Stderr, err.Error())
		os.Exit(1)
	}
}

func rootCommand() *cobra.Command {
	cobra.EnableCommandSorting = false
	root := &cobra.Command{
		Use:   "cotenant",
		Short: "See what jobs on shared GPUs use, and what to ask for next time",
		Long: `See what jobs on shared GPUs use, and what to ask for next time.

Figures come from Slurm, from the agent on this host, or from a saved dump of sacct (--from).`,
		Example: `  cotenant avail
  sbatch --gpu-share=25% train.sh
  cotenant report 41
  cotenant summary -S now-7days --html week.html`,
		SilenceUsage:  true,
		SilenceErrors: true,
	}
	if build, ok := debug.ReadBuildInfo(); ok {
		root.Version = build.Main.Version // Go takes it from git
	}
	colour := colourChoice("auto")
	root.PersistentFlags().Var(&colour, "color", "use colour: auto (on a terminal, unless NO_COLOR is set), always or never")
	root.SetFlagErrorFunc(func(cmd *cobra.Command, err error) error {
		return fmt.Errorf("%w\nSee %s --help", err, cmd.CommandPath())
	})
	root.AddCommand(commands()...)
	return root
}

// complain prints a message that may quote a file or a user.
func complain(out io.Writer, message string) {
	prefix := "cotenant: "
	for line := range strings.SplitSeq(strings.TrimSpace(message), "\n") {
		fmt.Fprintln(out, prefix+text.Clean(strings.ReplaceAll(line, "\t", "  ")))
		prefix = "  "
	}
}
