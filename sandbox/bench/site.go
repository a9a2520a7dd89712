package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"cotenant/sandbox/cluster"
)

// site is a private Slurm that takes guests. After its first error, its methods do nothing.
type site struct {
	*cluster.Cluster
	ctx context.Context
	err error
}

func (b *bench) onSite(gpus int, switchCost time.Duration, use func(*site)) (err error) {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	options := cluster.Defaults()
	options.GPUs, options.CPUs, options.Emulate = gpus, 16, []string{fmt.Sprint("switch=", switchCost)}
	options.Set = []string{"policies=[{partition: gpu, guests: true, guests_opt_out: true}]"}
	if options.Products, err = filepath.Abs(b.bin); err != nil {
		return err
	}
	c, err := cluster.New(options)
	if err != nil {
		return err
	}
	s := &site{Cluster: c, ctx: ctx}
	s.check(c.Start(ctx))
	if s.check(os.Mkdir(s.file(""), 0o755)); s.err == nil {
		use(s)
	}
	return errors.Join(s.err, c.Stop())
}

func (s *site) check(err error)                 { s.err = cmp.Or(s.err, err, s.ctx.Err()) }
func (s *site) fail(format string, args ...any) { s.check(fmt.Errorf(format, args...)) }
func (s *site) file(name string) string         { return s.Path("work", name) }
func (s *site) touch(name string)               { s.check(os.WriteFile(s.file(name), nil, 0o644)) }

func (s *site) run(name string, args ...string) string {
	if s.err != nil {
		return ""
	}
	var complaint strings.Builder
	command := s.Command(s.ctx, name, args...)
	command.Dir, command.Stderr = s.file(""), &complaint
	output, err := command.Output()
	if err != nil {
		s.fail("%s: %w: %s", name, err, &complaint)
	}
	return strings.TrimSpace(string(output))
}

func (s *site) submit(options, script string) (id string) {
	// Slurm does not pass on the benchmark's own priority, and Linux may weigh each session as a whole.
	const first = "{ renice --priority -15 $$; echo -15 >/proc/self/autogroup; } >/dev/null 2>&1; "
	return s.run("sbatch", append(strings.Fields(options), "--parsable", "--output=%j.out", "--wrap="+first+script)...)
}

func (s *site) read(name string) string {
	text, _ := os.ReadFile(s.file(name))
	return string(text)
}

// touchedAt is the zero time for a file that is not there.
func (s *site) touchedAt(name string) time.Time {
	if info, err := os.Stat(s.file(name)); err == nil {
		return info.ModTime()
	}
	return time.Time{}
}

func (s *site) awaitFile(name string) {
	if err := await(func() bool { s.check(nil); return s.err != nil || !s.touchedAt(name).IsZero() }); err != nil {
		job, _, _ := strings.Cut(name, ".")
		s.fail("%w: %s", err, s.read(job+".out"))
	}
}

func (s *site) awaitEnd(job string) {
	s.check(await(func() bool {
		time.Sleep(100 * time.Millisecond) // Each squeue takes a core from the jobs.
		return s.run("squeue", "--noheader", "--jobs="+job) == ""
	}))
}

// workOf is how long a process's kernels have run, by the emulator's count and without its switches.
func (s *site) workOf(pid int) (work time.Duration) {
	machine, err := s.Machine(s.NodeNames[0])
	if s.check(err); s.err != nil {
		return 0
	}
	contexts, err := machine.Usage()
	s.check(err)
	for _, context := range contexts {
		if context.PID == pid {
			work += context.Work
		}
	}
	return work
}
