package main

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"strings"
	"time"

	"cotenant/sandbox/cluster"
)

// sandbox keeps the first error, after which its commands do nothing.
type sandbox struct {
	*cluster.Cluster
	ctx context.Context
	err error
}

// pair is a stock sandbox and one with cotenant, otherwise alike.
type pair struct{ stock, ours *sandbox }

// onSandbox gives use a node of 16 cores and two GPUs, unless changed, and removes it afterwards.
func (b bench) onSandbox(change func(*cluster.Options), use func(*sandbox) error) (err error) {
	options := cluster.Defaults()
	options.CPUs = 16
	if options.Products, err = filepath.Abs(b.products); err != nil {
		return err
	}
	if b.policies > 0 {
		var entries []string
		for i := range b.policies - 1 {
			entries = append(entries, fmt.Sprintf("{partition: gpu, account: lab%d, one_gpu: 50%%}", i))
		}
		options.Set = []string{"policies=[" + strings.Join(append(entries, "{partition: gpu, one_gpu: 25%}"), ", ") + "]"}
	}
	change(&options)
	c, err := cluster.New(options)
	if err != nil {
		return err
	}
	s := &sandbox{Cluster: c, ctx: b.ctx, err: c.Start(b.ctx)}
	if s.err == nil {
		err = use(s)
	}
	return errors.Join(err, s.err, c.Stop())
}

func (b bench) onPair(change func(*cluster.Options), use func(pair)) error {
	return b.onSandbox(func(o *cluster.Options) { change(o); o.Stock = true }, func(stock *sandbox) error {
		return b.onSandbox(change, func(ours *sandbox) error {
			use(pair{stock, ours})
			return nil
		})
	})
}

// compare takes the two sides in the order ABBA, which cancels a steady drift of the machine.
func (p pair) compare(what string, rounds int, measure func(*sandbox) time.Duration) {
	times := map[*sandbox]timings{}
	for turn := range 2 * rounds {
		s := []*sandbox{p.stock, p.ours, p.ours, p.stock}[turn%4]
		p.stock.settle()
		p.ours.settle()
		times[s] = append(times[s], measure(s))
	}
	p.print(what, times)
}

func (p pair) print(what string, times map[*sandbox]timings) {
	if p.stock.err == nil && p.ours.err == nil {
		fmt.Printf("%-30s stock %-27s cotenant %-27s %s\n", what, times[p.stock], times[p.ours], ratio(times[p.ours], times[p.stock]))
	}
}

func (s *sandbox) sh(format string, args ...any) string {
	if s.err != nil {
		return ""
	}
	script := fmt.Sprintf(format, args...)
	output, err := s.Command(s.ctx, "sh", "-c", script).CombinedOutput()
	if err != nil {
		s.err = fmt.Errorf("%s: %w\n%s", script, err, output)
	}
	return strings.TrimSpace(string(output))
}

func (s *sandbox) time(format string, args ...any) time.Duration {
	began := time.Now()
	s.sh(format, args...)
	return time.Since(began)
}

// settle waits out epilogs, since Slurm starts nothing on a node that is completing a job.
func (s *sandbox) settle() { s.sh(`while [ -n "$(squeue -h -t completing)" ]; do sleep 0.01; done`) }

func (s *sandbox) allocate(options string) (job string) {
	return s.sh("salloc --no-shell %s 2>&1 | sed -n 's/.*Granted job allocation //p'", options)
}

// await polls until done, and is for waits that are not timed.
func (s *sandbox) await(what string, done func() bool) {
	for deadline := time.Now().Add(10 * time.Minute); s.err == nil && !done(); time.Sleep(500 * time.Millisecond) {
		if s.err = s.ctx.Err(); time.Now().After(deadline) {
			s.err = fmt.Errorf("gave up waiting for %s", what)
		}
	}
}
