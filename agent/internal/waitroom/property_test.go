package waitroom

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"cotenant/agent/config"
	"cotenant/agent/mig"
)

var seeds = flag.Int("seeds", 36, "how many random histories the property test runs")

const (
	longestJob = 150 * time.Second
	// mayStand is how long a GPU may have room for a job that could start there.
	mayStand = 15 * time.Second
)

// world is a cluster and its users, a second at a time.
type world struct {
	*modelSlurm
	t        *testing.T
	troubled bool                   // Users and admins change jobs, and agents die.
	roomFor  map[standing]time.Time // since when
}

type standing struct {
	job  *modelJob
	card *modelCard
}

func newWorld(t *testing.T, seed, nodes, cards int, cfg config.Config) *world {
	w := &world{t: t, modelSlurm: &modelSlurm{random: rand.New(rand.NewPCG(uint64(seed), 16))}}
	w.between = func(j *modelJob) {
		switch {
		case w.chance(60):
			panic(killed{})
		case w.chance(100):
			w.cancel(j)
		}
	}
	for i := range nodes {
		w.nodes = append(w.nodes, newModelNode(t, fmt.Sprint("n", i), cards, cfg, w.modelSlurm))
	}
	return w
}

func (w *world) chance(oneIn int) bool { return w.troubled && w.random.IntN(oneIn) == 0 }

func (w *world) submit(shards, nodes, priority int, work time.Duration) *modelJob {
	j := &modelJob{count: shards, asked: shards, base: priority, work: work, mayRequeue: !w.chance(3)}
	j.JobID = uint32(len(w.jobs) + 1)
	j.DisplayID, j.Partition, j.Batch, j.Nodes = fmt.Sprint(j.JobID), "gpu", true, make([]string, nodes)
	j.State, j.Requeue, j.Limit = "PENDING", j.mayRequeue, work.Truncate(time.Minute)+time.Minute
	j.Submit, j.Eligible, j.Accrued = time.Now(), time.Now(), time.Now()
	if w.chance(20) {
		j.FinishBy = time.Now().Add(time.Hour)
	}
	w.jobs = append(w.jobs, j)
	return j
}

func (w *world) cancel(j *modelJob) {
	if j.State != "COMPLETED" {
		j.State, j.cancelled = "CANCELLED", true
	}
}

// meddle changes jobs as owners and admins do, and mostly those that the waiting room has in hand.
func (w *world) meddle() {
	for _, j := range w.jobs {
		oneIn := 3000
		if j.began == 0 && (j.Restart > 0 || j.HoldsNodes()) {
			oneIn = 60
		}
		switch {
		case j.held && w.random.IntN(20) == 0:
			j.held = false
		case j.State == "SUSPENDED" && w.random.IntN(20) == 0:
			j.State = "RUNNING"
		case w.chance(3 * oneIn):
			w.cancel(j)
		case w.chance(oneIn):
			j.held = true
		case j.State == "RUNNING" && w.chance(oneIn):
			j.State = "SUSPENDED"
		case j.State == "PENDING" && w.chance(oneIn/10):
			j.notBefore = time.Now().Add(time.Duration(1+w.random.IntN(100)) * time.Second)
			if j.notBefore.Sub(j.Submit) == slurmsPause { // Nothing tells these two apart.
				j.notBefore = j.notBefore.Add(time.Second)
			}
			j.Eligible, j.Accrued = j.notBefore, j.notBefore
		case j.State == "PENDING" && len(j.Nodes) < len(w.nodes) && j.Excluded == "" && w.chance(oneIn/10):
			j.keepOff = w.nodes[w.random.IntN(len(w.nodes))].name
			j.Excluded = j.keepOff
		}
	}
}

func (w *world) second() {
	time.Sleep(time.Second)
	w.meddle()
	for _, j := range w.jobs {
		w.advance(j)
	}
	w.schedule()
	for _, n := range w.nodes {
		if n.room == nil && w.random.IntN(5) == 0 {
			n.startAgent()
		}
		if w.chance(200) {
			n.room = nil
		}
	}
	for _, at := range w.random.Perm(len(w.jobs)) {
		w.launch(w.jobs[at])
	}
	for _, n := range w.nodes {
		n.act(func() {
			n.room.round(w.t.Context())
			if time.Now().Unix()%5 == 0 {
				n.publish()
			}
		})
	}
	w.checkQueue()
	w.checkRoom()
}

func (w *world) advance(j *modelJob) {
	if j.State == "RUNNING" {
		j.used += time.Second
		if j.isGranted() {
			j.work -= time.Second
		}
		if j.work <= 0 {
			j.State = "COMPLETED"
		} else if j.used > j.Limit+30*time.Second && !w.refuses { // Slurm looks at limits twice a minute.
			w.t.Fatalf("job %d ran out of time with %v of work left", j.JobID, j.work)
		} else if j.used > time.Hour && w.refuses && !j.mayRequeue { // Such a site lets nothing break a ring.
			w.cancel(j)
		}
	}
	if j.on != nil && !j.HoldsNodes() {
		for _, c := range j.on {
			c.node.epilog(j, c)
		}
		w.finish(j)
	}
}

// launch lets the job ask for room. One of several nodes reaches each after a delay of its own, and the
// others only once its first has heard of it. Its script begins when all have room.
func (w *world) launch(j *modelJob) {
	for _, c := range j.on {
		heard := c.node.roster.Job(j.JobID) != nil
		reached := len(j.on) == 1 || heard || w.random.IntN(2) == 0 && (c == j.on[0] || j.on[0].node.roster.Job(j.JobID) != nil)
		if reached && j.HoldsNodes() && !c.node.hasGranted(j) {
			c.node.act(func() { c.node.askForStep(j, c) })
			if j.HoldsNodes() && j.isGranted() {
				j.began++
			}
			j.met = j.met || slices.ContainsFunc(w.jobs, func(other *modelJob) bool { return len(other.on) > 1 && c.serves(other) })
		}
	}
}

func (j *modelJob) isGranted() bool {
	return !slices.ContainsFunc(j.on, func(c *modelCard) bool { return !c.node.hasGranted(j) })
}

func (w *world) agentsUpFor(length time.Duration) bool {
	return !slices.ContainsFunc(w.nodes, func(n *modelNode) bool { return n.room == nil || time.Since(n.upSince) < length })
}

func (w *world) checkQueue() {
	for _, j := range w.jobs {
		paused := j.State == "PENDING" && j.Eligible.Sub(j.Submit) == slurmsPause && j.Eligible.After(time.Now())
		readmitted := j.State == "PENDING" && j.Restart > 0 && !j.held && !j.Eligible.After(time.Now()) && j.notBefore.IsZero()
		switch {
		case j.cancelled && j.State != "CANCELLED":
			w.t.Fatalf("job %d was cancelled, and is %s", j.JobID, j.State)
		case j.Restart > 0 && !j.FinishBy.IsZero() && !j.met:
			w.t.Fatalf("job %d has a deadline, which it may miss in the queue", j.JobID)
		case j.began > 1:
			w.t.Fatalf("the script of job %d began twice", j.JobID)
		case j.State == "PENDING" && j.notBefore.After(time.Now()) && !j.Eligible.Equal(j.notBefore):
			w.t.Fatalf("job %d has lost its owner's start time", j.JobID)
		case !slices.Contains(strings.Split(j.Excluded, ","), j.keepOff) && j.keepOff != "":
			w.t.Fatalf("job %d is no longer kept off %s", j.JobID, j.keepOff)
		case paused && !j.held && time.Since(j.Submit) > 5*time.Second && w.agentsUpFor(5*time.Second):
			w.t.Fatalf("job %d is left to serve Slurm's pause", j.JobID)
		case readmitted && w.priority(j) <= j.outranks:
			w.t.Fatalf("job %d had priority %d, and is back with %d", j.JobID, j.outranks, w.priority(j))
		}
	}
}

// checkRoom works out by itself where there is room: beside the instances, and the places of the jobs that wait there.
func (w *world) checkRoom() {
	before := w.roomFor
	w.roomFor = map[standing]time.Time{}
	for _, j := range w.jobs {
		if j.State != "RUNNING" || j.held || j.isGranted() || !w.agentsUpFor(0) {
			continue
		}
		for _, n := range w.nodes {
			for _, c := range n.cards {
				if !slices.ContainsFunc(j.on, func(own *modelCard) bool { return !own.serves(j) && w.couldStart(j, own, c) }) {
					continue
				}
				since, seen := before[standing{j, c}]
				if !seen {
					since = time.Now()
				}
				if w.roomFor[standing{j, c}] = since; time.Since(since) > mayStand {
					w.t.Fatalf("%s has had room for job %d (%d shards, restart %d, on %s) for %v", c.UUID, j.JobID, j.count, j.Restart, j.on[0].UUID, time.Since(since))
				}
			}
		}
	}
}

func (w *world) couldStart(j *modelJob, own, c *modelCard) bool {
	layout := c.Layout.Load()
	size, _ := layout.Geometry.RoundUp(j.asked)
	if !slices.Contains(layout.Geometry.Fits(mig.Taken(layout.Instances)), size) {
		return false
	}
	keptForAnother := slices.ContainsFunc(w.jobs, func(other *modelJob) bool {
		return other != j && slices.Contains(other.on, c) && !c.serves(other)
	})
	switch {
	case keptForAnother:
		return false
	case c == own:
		return true
	case w.refuses || len(j.on) > 1 && slices.Contains(j.Nodes, c.node.name) || !j.FinishBy.IsZero() || !j.mayUse(c.node):
		return false
	case c.node == own.node: // Slurm passes over the job's own card only for more shards than that has.
		return w.freeShards(c) > w.freeShards(own)+j.count && w.freeShards(own)+j.count < mostPadding*size.Slices
	default:
		return w.freeShards(c) >= j.count
	}
}

func (w *world) drained() bool {
	return !slices.ContainsFunc(w.jobs, func(j *modelJob) bool { return j.on != nil || j.State == "PENDING" })
}

func TestRandomHistories(t *testing.T) {
	for seed := range *seeds {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) { runHistory(t, seed) })
		})
	}
}

func runHistory(t *testing.T, seed int) {
	w := newWorld(t, seed, 1+seed%3, 1+seed/3%2, config.Defaults())
	w.troubled, w.backfills, w.anyCard, w.refuses = true, w.random.IntN(2) == 0, w.random.IntN(2) == 0, w.random.IntN(8) == 0
	sizes := [][]int{{1}, {2}, {1, 1, 1, 1, 1, 2, 2, 2, 4, 4}, {1, 1, 1, 1, 2, 4, 8}}[w.random.IntN(4)]
	spanning := []int{15, 15, 2}[w.random.IntN(3)]
	for every := 2 + w.random.IntN(12); len(w.jobs) < 80; w.second() {
		if w.random.IntN(every) == 0 {
			nodes := 1
			if len(w.nodes) > 1 && w.chance(spanning) {
				nodes = 2
			}
			work := time.Duration(1+w.random.IntN(int(longestJob.Seconds()))) * time.Second
			w.submit(sizes[w.random.IntN(len(sizes))], nodes, 10000+500*w.random.IntN(3), work)
		}
	}
	for end := time.Now().Add(80 * longestJob); !w.drained(); w.second() {
		if time.Now().After(end) {
			t.Fatal("some jobs never ran")
		}
	}
	w.troubled = false
	for range 2 * followInterval / time.Second {
		w.second()
	}
	for _, j := range w.jobs {
		if !j.cancelled && (j.began != 1 || strings.Contains(j.Comment, waitingRemark)) {
			t.Errorf("job %d began %d times, and has the comment %q", j.JobID, j.began, j.Comment)
		}
	}
	for _, n := range w.nodes {
		if n.room != nil && len(n.room.returns.list())+len(n.room.waits) > 0 {
			t.Errorf("%s still has %+v and %d waits", n.name, n.room.returns.list(), len(n.room.waits))
		}
	}
}

// Without kept room, the small jobs would fill each slice of the large one's as it came free.
func TestALargeJobWaitsOnlyForTheJobsInItsWay(t *testing.T) {
	for seed := range 8 {
		synctest.Test(t, func(t *testing.T) {
			w := newWorld(t, seed, 1, 1, config.Defaults())
			work := func() time.Duration { return time.Duration(10+w.random.IntN(50)) * time.Second }
			for range 200 {
				w.submit(1, 1, 100, work())
			}
			for range 100 {
				w.second()
			}
			large := w.submit(4, 1, 5000, time.Minute)
			for large.began == 0 {
				if w.second(); large.State == "RUNNING" && time.Since(large.Start) > time.Minute {
					t.Fatalf("seed %d: the large job has waited for longer than any job runs", seed)
				}
			}
		})
	}
}

func TestJobsThatWaitForEachOtherBothRun(t *testing.T) {
	for variant := range 6 {
		lead, gap := variant%2, variant/2 // They start in the same second or not, in each of the three places.
		synctest.Test(t, func(t *testing.T) {
			w := newWorld(t, 0, 2, 1, config.Defaults())
			for i := range 3 {
				w.submit(2, 2, 100, map[bool]time.Duration{true: 10 * time.Second, false: time.Hour}[i == gap])
			}
			for range 30 {
				w.second()
			}
			// Each card has shards for two more, and a place for one.
			first := w.submit(2, 2, 100, time.Second)
			w.schedule()
			time.Sleep(time.Duration(lead) * time.Second)
			second := w.submit(2, 2, 100, time.Second)
			w.schedule()
			w.nodes[0].askForStep(first, first.on[0])
			w.nodes[1].askForStep(second, second.on[1])
			for end := time.Now().Add(5 * time.Minute); first.began+second.began < 2; w.second() {
				if time.Now().After(end) {
					t.Fatalf("the jobs are %s and %s, after %d requeues", first.State, second.State, w.requeues)
				}
			}
		})
	}
}

func TestAWaitOutlastsTheAgentAndLeavesNoSpareTime(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := newWorld(t, 0, 1, 1, config.Defaults())
		for range 3 {
			w.submit(2, 1, 100, 20*time.Minute)
		}
		w.second()
		waiter := w.submit(2, 1, 100, 10*time.Second)
		for range 5 {
			w.second()
		}
		for range 15 * 60 {
			time.Sleep(time.Second)
			for _, j := range w.jobs {
				w.advance(j)
			}
		}
		w.nodes[0].startAgent()
		for waiter.began == 0 {
			w.second()
		}
		if spare := waiter.Limit - waiter.used - time.Minute; spare < 0 || spare > time.Minute+time.Second {
			t.Errorf("after %v, the limit of a job that asked for a minute is %v", waiter.used, waiter.Limit)
		}
	})
}
