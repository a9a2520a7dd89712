package main

import (
	"context"
	"fmt"
	"io"
	"maps"
	"os"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"cotenant/agent/config/site"
	"cotenant/agent/share"
	"cotenant/cmd/fleet"
	"cotenant/cmd/text"
)

func envCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "env",
		Short: "Print the shell commands that give an ssh login its job's GPU limits",
		Long: "Print the shell commands that give an ssh login its job's GPU limits.\n\n" +
			"pam_slurm_adopt puts a login into a job, but not into the job's environment.\n" +
			"Outside a job with a share, this prints nothing.",
		Example: `  eval "$(cotenant env)"`,
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			ctx, cancel := context.WithTimeout(cmd.Context(), 2*time.Second) // it runs in login scripts
			defer cancel()
			grant, err := (&fleet.Source{Site: site.Load(site.Path())}).OwnGrant(ctx)
			if err != nil {
				return fmt.Errorf("if this login is in a job with a GPU share, its limits are not in force here: %w", err)
			}
			if grant != nil {
				printExports(cmd.OutOrStdout(), *grant)
			}
			return nil
		},
	}
}

// These list what a job's environment has from us, so that a job submitted from inside it can drop that.
const (
	setByUs       = "COTENANT_VARIABLES"
	preloadedByUs = "COTENANT_PRELOAD"
	defaultOf     = "COTENANT_DEFAULT_" // with a name after it, what we gave to a variable that the user may change
)

// printExports does for a login what spank/task.c does for a task.
func printExports(out io.Writer, grant share.Grant) {
	env := map[string]string{}
	for name, value := range grant.Defaults {
		if _, own := os.LookupEnv(name); !own {
			env[name] = value
		}
	}
	maps.Copy(env, grant.Env)
	names := slices.AppendSeq(strings.Fields(os.Getenv(setByUs)), maps.Keys(env))
	slices.Sort(names)
	for name := range grant.Defaults {
		env[defaultOf+name] = env[name]
	}
	env[setByUs] = strings.Join(slices.Compact(names), " ")
	env["CUDA_VISIBLE_DEVICES"] = grant.Device
	if grant.Preload != "" {
		env["LD_PRELOAD"], env[preloadedByUs] = arrangePreload(os.Getenv("LD_PRELOAD"), grant.Preload), grant.Preload
	}
	for _, name := range slices.Sorted(maps.Keys(env)) {
		if env[name] != "" {
			fmt.Fprintln(out, text.Export(name, env[name]))
		}
	}
}

// arrangePreload follows agent/interposer/preload.h: the library goes last, but ahead of any whose functions it wraps.
func arrangePreload(list, library string) string {
	entries := strings.FieldsFunc(list, func(r rune) bool { return r == ':' || r == ' ' })
	entries = slices.DeleteFunc(entries, func(entry string) bool { return entry == library })
	at := slices.IndexFunc(entries, func(entry string) bool {
		name, _, isLibrary := strings.Cut(path.Base(entry), ".so")
		return isLibrary && slices.Contains([]string{"libcuda", "libnvidia-ml", "libc", "libdl"}, name)
	})
	if at < 0 {
		at = len(entries)
	}
	return strings.Join(slices.Insert(entries, at, library), ":")
}
