package main

import (
	"fmt"
	"os"
	"path/filepath"
	"syscall"

	"github.com/spf13/cobra"
)

func selftestCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "selftest [FLAGS]",
		Short: "Check this machine's GPU and driver against what cotenant assumes",
		Long: `Check this machine's GPU and driver against what cotenant assumes, and measure what sharing costs.

It takes an idle GPU for a few minutes, changes no setting, and writes a report that names no host
or user. cotenant selftest --help lists its flags.`,
		DisableFlagParsing: true, // they are cotenant-selftest's, which links NVML
		RunE: func(_ *cobra.Command, args []string) error {
			self, err := os.Executable() // This follows links.
			if err != nil {
				return fmt.Errorf("find cotenant's folder: %w", err)
			}
			program := filepath.Join(filepath.Dir(self), "cotenant-selftest")
			err = syscall.Exec(program, append([]string{program}, args...), os.Environ())
			return fmt.Errorf("run %s (install all of cotenant, or run make): %w", program, err)
		},
	}
}
