package node

import (
	"context"
	"io"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sirupsen/logrus"

	"cotenant/agent/config"
	"cotenant/agent/gpu"
	"cotenant/agent/internal/publish"
	"cotenant/agent/internal/roster"
	"cotenant/agent/share"
	"cotenant/agent/summary"
)

// comments is slurmctld's AdminComment of each job, and how often a node has asked to change it.
type comments struct {
	turn sync.Mutex // The test holds it, except while time passes.

	text  map[uint32]string
	calls map[uint32]int
	total int

	nodes, counts int
}

func (c *comments) CountGPUNodes(context.Context) (int, error) {
	c.turn.Lock()
	defer c.turn.Unlock()
	c.counts++
	return c.nodes, nil
}

func (c *comments) EditAdminComment(_ context.Context, job share.Job, edit func(string) string) error {
	c.turn.Lock()
	defer c.turn.Unlock()
	c.text[job.JobID] = edit(c.text[job.JobID])
	c.calls[job.JobID]++
	c.total++
	return nil
}

// withLiveFigures runs a test on a clock of its own. start adds a running job, and pass lets time go by.
func withLiveFigures(t *testing.T, cfg config.Config, test func(slurm *comments, start func(id uint32) (end func()), pass func(time.Duration))) {
	synctest.Test(t, func(t *testing.T) {
		log := logrus.New()
		log.SetOutput(io.Discard)
		node := roster.New("n1", "", []*roster.Card{{Device: &gpu.Device{UUID: "GPU-a"}}}, cfg, log)
		slurm := &comments{text: map[uint32]string{}, calls: map[uint32]int{}}
		slurm.turn.Lock()
		defer slurm.turn.Unlock()
		go publish.NewLive(node, slurm).Run(t.Context())
		test(slurm, func(id uint32) func() {
			j, err := node.NewJob(share.Run{Job: share.Job{Key: share.Key{JobID: id}}, Node: "n1", Allocations: []share.Allocation{{GPUUUID: "GPU-a"}}})
			if err != nil {
				t.Fatal(err)
			}
			j.SetStage(roster.Running)
			node.Add(j)
			return func() { node.Remove(j) }
		}, func(length time.Duration) {
			slurm.turn.Unlock()
			defer slurm.turn.Lock()
			time.Sleep(length)
			synctest.Wait()
		})
	})
}

func TestLiveFiguresComeSoonAndThenSeldom(t *testing.T) {
	t.Parallel()
	withLiveFigures(t, config.Defaults(), func(slurm *comments, start func(uint32) func(), pass func(time.Duration)) {
		slurm.text[1], slurm.text[2] = "The site's text", `{"json": 1}`
		start(1)
		start(2)
		if pass(5 * time.Second); slurm.total != 0 {
			t.Errorf("a job of 5 s cost %d updates", slurm.total)
		}
		pass(2 * time.Second)
		if marks, _ := summary.DecodeLive(slurm.text[1], true); len(marks) != 1 || summary.Foreign(slurm.text[1]) != "The site's text" || slurm.text[2] != `{"json": 1}` {
			t.Errorf("after 7 s: %v", slurm.text)
		}
		pass(time.Hour)
		before := slurm.calls[1]
		if pass(time.Hour); slurm.calls[1]-before != 12 || strings.Count(slurm.text[1], "cotenant-live") != 1 {
			t.Errorf("%d updates in the second hour, and then: %s", slurm.calls[1]-before, slurm.text[1])
		}
	})
}

func TestLiveFiguresKeepToTheBudgetAndStarveNobody(t *testing.T) {
	t.Parallel()
	withLiveFigures(t, config.Defaults(), func(slurm *comments, start func(uint32) func(), pass func(time.Duration)) {
		const long, minutes = 56, 180
		for id := range uint32(long) {
			start(id + 1)
		}
		pass(time.Hour)
		clear(slurm.calls)
		for id := range uint32((minutes - 60) * 4) {
			end := start(1000 + id)
			pass(15 * time.Second)
			end()
		}
		for id := range uint32(long) {
			if slurm.calls[id+1] == 0 {
				t.Errorf("job %d had no turn in two hours of short jobs", id+1)
			}
		}
		if most := 20 + 2*minutes; slurm.total > most || slurm.total < most-2 || len(slurm.calls) == long {
			t.Errorf("%d updates for %d jobs, with a budget of %d", slurm.total, len(slurm.calls), most)
		}
	})
}

func TestALargeClustersNodesDivideOneBudget(t *testing.T) {
	t.Parallel()
	withLiveFigures(t, config.Defaults(), func(slurm *comments, start func(uint32) func(), pass func(time.Duration)) {
		slurm.nodes = 2000
		for id := range uint32(16) {
			start(id + 1)
		}
		pass(10 * time.Minute)
		before := slurm.total
		pass(100 * time.Minute)
		if perMinute := (slurm.total - before) * slurm.nodes / 100; perMinute < 580 || perMinute > 620 || slurm.counts != 1 {
			t.Errorf("the cluster sends %d updates a minute, and the node has counted it %d times", perMinute, slurm.counts)
		}
	})
}

func TestLiveFiguresCanBeTurnedOff(t *testing.T) {
	t.Parallel()
	cfg := config.Defaults()
	cfg.Live.UpdatesPerMinute = 0
	withLiveFigures(t, cfg, func(slurm *comments, start func(uint32) func(), pass func(time.Duration)) {
		start(1)
		if pass(time.Hour); slurm.total != 0 {
			t.Errorf("%d updates", slurm.total)
		}
	})
}
