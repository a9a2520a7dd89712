package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/user"
	"runtime/debug"
	"strconv"
	"time"

	"github.com/spf13/cobra"

	"cotenant/agent/config"
	"cotenant/agent/config/site"
	"cotenant/cmd/fleet"
	"cotenant/cmd/internal/overview"
	"cotenant/cmd/text"
)

// queueTimeout is how long to wait for slurmctld where the records can answer without it.
const queueTimeout = 5 * time.Second

func siteSettings() config.Config {
	settings, _ := config.Load(site.Path()) // The agent reports what is wrong with the file, and the defaults serve here.
	settings.Settings = site.Load(site.Path())
	return settings
}

// liveSource reads Slurm and this host's agents.
func liveSource(cmd *cobra.Command) *fleet.Source {
	settings := siteSettings()
	return &fleet.Source{
		Site: settings.Settings, CommentField: settings.Accounting.Field, Now: time.Now(),
		Warn: func(message string) { complain(cmd.ErrOrStderr(), message) },
	}
}

// sourceFlags say where records come from.
type sourceFlags struct {
	from         string
	shardsPerGPU uint32
}

func (f *sourceFlags) add(cmd *cobra.Command) {
	cmd.Flags().StringVar(&f.from, "from", "", "read `FILE`, saved from sacct -P with its header, and nothing else; - is standard input")
	cmd.Flags().Uint32Var(&f.shardsPerGPU, "shards-per-gpu", 0, "`N` shards make one GPU, for jobs of which cotenant has no record")
}

// open returns the source, and a function that closes it.
func (f *sourceFlags) open(cmd *cobra.Command) (*fleet.Source, func(), error) {
	source := liveSource(cmd)
	source.ShardsPerGPU = int(f.shardsPerGPU)
	switch {
	case f.from == "-":
		source.Dump, source.DumpName = cmd.InOrStdin(), "standard input"
	case cmd.Flags().Changed("from"):
		file, err := os.Open(f.from)
		if err != nil {
			return nil, nil, fmt.Errorf("--from: %w", err)
		}
		source.Dump, source.DumpName = file, f.from
		return source, func() { file.Close() }, nil
	}
	return source, func() {}, nil
}

// collectGarbageSeldom suits a pass over many jobs, in which nearly all that is read is soon garbage.
// The limit is where the collector starts to work harder, and no limit on the number of jobs.
func collectGarbageSeldom() {
	if os.Getenv("GOGC")+os.Getenv("GOMEMLIMIT") == "" {
		debug.SetGCPercent(800)
		debug.SetMemoryLimit(280 << 20)
	}
}

// fetchCluster asks Slurm about all its nodes and jobs.
func fetchCluster(ctx context.Context, scope overview.Scope) (*overview.Overview, error) {
	collectGarbageSeldom()
	return overview.Fetch(ctx, siteSettings(), scope)
}

// eachJob visits the selected jobs, and shows progress.
func eachJob(cmd *cobra.Command, source *fleet.Source, filter fleet.Filter, visit func(fleet.Job)) error {
	progress := text.NewProgress(cmd.ErrOrStderr())
	defer progress.Clear()
	warn := source.Warn
	source.Warn = func(message string) {
		progress.Clear()
		warn(message)
	}
	return source.Each(cmd.Context(), filter, func(job fleet.Job) {
		progress.Step()
		visit(job)
	})
}

// filterFlags select jobs, with sacct's names.
type filterFlags struct {
	users, accounts, partitions []string
	jobs, since, until          string
	defaultSince                string
	steps                       bool
}

func (f *filterFlags) add(cmd *cobra.Command, defaultSince string) {
	f.defaultSince = defaultSince
	flags := cmd.Flags()
	flags.SortFlags = false
	flags.StringSliceVarP(&f.users, "user", "u", nil, "only these `USERS`")
	flags.StringSliceVarP(&f.accounts, "accounts", "A", nil, "only these `ACCOUNTS`")
	flags.StringSliceVarP(&f.partitions, "partition", "r", nil, "only these `PARTITIONS`")
	flags.StringVarP(&f.jobs, "jobs", "j", "", "only these `IDS`: 41 (a raw id), 41_3, 41+1, 41_[1-3], or 41_* for a whole array")
	flags.StringVarP(&f.since, "starttime", "S", "", "jobs that ran after this `TIME` (default "+defaultSince+"; any time with -j or --from)")
	flags.StringVarP(&f.until, "endtime", "E", "", "jobs that ran before this `TIME`")
	flags.BoolVar(&f.steps, "steps", false, "ask sacct for steps too, which hold Slurm's own figures of GPU use; it takes longer")
}

func (f *filterFlags) parse(cmd *cobra.Command, source *fleet.Source) (fleet.Filter, error) {
	filter := fleet.Filter{Users: f.users, Accounts: f.accounts, Partitions: f.partitions, Steps: f.steps, Figures: true}
	var err error
	if cmd.Flags().Changed("jobs") {
		if filter.IDs, err = fleet.ParseIDs(f.jobs); err != nil {
			return filter, fmt.Errorf("-j: %w", err)
		}
	}
	reference := source.Now
	if f.until != "" {
		if filter.Until, err = fleet.ParseMoment(f.until, source.Now); err != nil {
			return filter, fmt.Errorf("-E: %w", err)
		}
		reference = filter.Until.Add(-time.Second)
	}
	if f.since != "" {
		if filter.Since, err = fleet.ParseMoment(f.since, source.Now); err != nil {
			return filter, fmt.Errorf("-S: %w", err)
		}
	} else if source.Dump == nil && len(filter.IDs) == 0 {
		filter.Since, _ = fleet.ParseMoment(f.defaultSince, reference)
	}
	if !filter.Until.IsZero() && filter.Until.Before(filter.Since) {
		return filter, errors.New("-E is before -S: swap them")
	}
	for i, name := range filter.Users {
		if _, err := strconv.Atoi(name); err == nil && source.Dump == nil {
			if account, err := user.LookupId(name); err == nil {
				filter.Users[i] = account.Username
			}
		}
	}
	return filter, nil
}
