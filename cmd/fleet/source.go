package fleet

import (
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	"cotenant/agent/config/site"
	"cotenant/agent/share"
	"cotenant/agent/slurm"
)

// Source is where jobs come from: a dump if there is one, or else sacct and this host's agents.
type Source struct {
	Site         site.Settings
	CommentField string // where summaries are; AdminComment if empty
	Dump         io.Reader
	DumpName     string
	ShardsPerGPU int // the count assumed for jobs that have no summary; 0 if unknown
	Now          time.Time
	Warn         func(message string)

	// BadRows counts the rows that could not be read.
	BadRows int
	// LocalOnly is set when sacct gave nothing, so that other hosts' jobs are missing.
	LocalOnly bool

	warned map[string]bool
	nodes  map[string]slurm.Node // nil until they are needed
}

// warn says each thing once, however often the sources are asked.
func (s *Source) warn(message string) {
	if s.warned == nil {
		s.warned = map[string]bool{}
	}
	if !s.warned[message] && s.Warn != nil {
		s.Warn(message)
	}
	s.warned[message] = true
}

// Each calls visit for every run that held a GPU or a share, in no order. It keeps in memory only
// the runs that wait for another source.
func (s *Source) Each(ctx context.Context, filter Filter, visit func(Job)) error {
	emit := func(record *slurm.Record, runs []share.Run) {
		if job := s.newJob(ctx, record, runs); job.GRES != "" && filter.Matches(job) {
			visit(job)
		}
	}
	if s.Dump != nil {
		return s.readDump(ctx, filter.Detail, emit)
	}
	agents, failures := s.findAgents(ctx)
	joiner := newJoiner(agents, filter.Detail, emit)
	running, use := &runningJobs{source: s, filter: filter, timeout: liveTimeout, use: joiner.addRecord}, joiner.addRecord
	if len(agents) > 0 {
		running.timeout = queueTimeout
	}
	if filter.Running || filter.Figures {
		use = func(record *slurm.Record, runs []share.Run) { running.add(ctx, record, runs) }
	}
	err := s.decode(ctx, "sacct", filter.Detail, use, func(dump slurm.Dump, visit func(slurm.Record) error) error {
		return slurm.Client{BinDir: s.Site.SlurmBinDir}.Sacct(ctx, filter.sacctQuery(), dump, visit)
	})
	s.LocalOnly = err != nil
	if err != nil {
		failures = append(failures, err)
	}
	if ctx.Err() != nil {
		return ctx.Err()
	}
	if queued := filter.Running && running.flush(ctx); err != nil && len(agents) == 0 && !queued {
		return fmt.Errorf("nothing answered:\n%w\nRun this where sacct works or on a GPU node, or read a saved dump with --from FILE",
			errors.Join(failures...))
	}
	for _, agent := range agents {
		if err := agent.eachRun(ctx, filter.agentQuery(), s.warn, joiner.addRun); err != nil {
			return err
		}
	}
	s.warnOf(failures)
	joiner.flush()
	return nil
}

func (s *Source) readDump(ctx context.Context, detail bool, emit recordUser) error {
	records := 0
	use := func(record *slurm.Record, runs []share.Run) {
		records++
		if len(runs) > 0 || heldGPU(record) {
			emit(record, runs)
		}
	}
	err := s.decode(ctx, s.DumpName, detail, use, func(dump slurm.Dump, visit func(slurm.Record) error) error {
		return dump.Read(s.Dump, visit)
	})
	switch {
	case err != nil:
		return fmt.Errorf("%s: %w", s.DumpName, err)
	case s.BadRows > 0 && records == 0:
		return fmt.Errorf("%s: no job could be read, and %d rows could not: see above", s.DumpName, s.BadRows)
	case records == 0:
		s.warn(s.DumpName + " has no row for a job: it is empty, or has only steps such as 41.batch")
	case s.BadRows == 1:
		s.warn(s.DumpName + ": 1 row could not be read, and is left out")
	case s.BadRows > 1:
		s.warn(fmt.Sprintf("%s: %d rows could not be read, and are left out", s.DumpName, s.BadRows))
	}
	return nil
}

// heldGPU is also true of a job that may have been a guest. Only its summary can tell that from one with a real NIC.
func heldGPU(record *slurm.Record) bool {
	return (record.Alloc.HasGPU() || record.Alloc.Guest || record.Alloc.NIC) && record.State != "PENDING"
}
