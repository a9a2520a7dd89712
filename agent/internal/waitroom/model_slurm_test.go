package waitroom

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"
	"time"

	"cotenant/agent/slurm"
)

const (
	slurmsPause = 121 * time.Second
	ageWeight   = 1000
	maxAge      = time.Hour
)

var errRefused = errors.New("refused")

// modelJob is a batch job as Slurm holds it, and what the test knows of it besides.
type modelJob struct {
	slurm.Job
	count, base int // its shards as Slurm counts them, and its priority but for age and Nice
	held        bool
	on          []*modelCard // while it holds an allocation
	used        time.Duration

	asked      int           // shards
	work       time.Duration // left to do
	began      int
	cancelled  bool
	notBefore  time.Time // the start time that its owner set
	keepOff    string    // the node that its owner excluded
	mayRequeue bool
	met        bool // It has waited on a card where a job of several nodes had an instance.
	outranks   int  // the priority that it had when it last started
}

// modelSlurm follows the rules of Slurm's source that the waiting room relies on. The end-to-end
// suite holds the real one to them.
type modelSlurm struct {
	random    *rand.Rand
	nodes     []*modelNode
	jobs      []*modelJob
	backfills bool // A job may start before one of higher priority that does not fit.
	anyCard   bool // It picks any card with enough shards, as it may when GPUs have Cores=.
	refuses   bool // The site's slurm_job_modify refuses every change.
	requeues  int

	// between is called before and after each of the agent's calls.
	between func(*modelJob)
}

func (s *modelSlurm) priority(j *modelJob) int {
	if j.held {
		return 0
	}
	if j.State != "PENDING" {
		return j.outranks
	}
	age := min(max(time.Since(j.Accrued), 0), maxAge)
	return j.base + int(ageWeight*age/maxAge) - j.Nice
}

func (s *modelSlurm) freeShards(c *modelCard) int {
	free := c.Shards()
	for _, j := range s.jobs {
		if slices.Contains(j.on, c) {
			free -= j.count
		}
	}
	return free
}

func (j *modelJob) mayUse(n *modelNode) bool {
	return !slices.Contains(strings.Split(j.Excluded, ","), n.name)
}

func (s *modelSlurm) schedule() {
	queue := slices.DeleteFunc(slices.Clone(s.jobs), func(j *modelJob) bool {
		return j.State != "PENDING" || j.held || j.Eligible.After(time.Now())
	})
	slices.SortStableFunc(queue, func(a, b *modelJob) int { return cmp.Or(s.priority(b)-s.priority(a), a.Submit.Compare(b.Submit)) })
	for _, j := range queue {
		usable := slices.DeleteFunc(slices.Clone(s.nodes), func(n *modelNode) bool { return !j.mayUse(n) })
		if !s.start(j) && !s.backfills && len(usable) >= len(j.Nodes) {
			return
		}
	}
}

func (s *modelSlurm) start(j *modelJob) bool {
	var cards []*modelCard
	var names []string
	for _, n := range s.nodes {
		open := slices.DeleteFunc(slices.Clone(n.cards), func(c *modelCard) bool { return s.freeShards(c) < j.count })
		if len(open) == 0 || !j.mayUse(n) || len(cards) == len(j.Nodes) {
			continue
		}
		if s.anyCard {
			open = open[s.random.IntN(len(open)):]
		}
		cards, names = append(cards, open[0]), append(names, n.name)
	}
	if len(cards) < len(j.Nodes) {
		return false
	}
	j.outranks = s.priority(j)
	j.State, j.Start, j.on, j.Nodes, j.used = "RUNNING", time.Now(), cards, names, 0
	return true
}

// finish takes a job off its nodes, once they have run their epilogs.
func (s *modelSlurm) finish(j *modelJob) {
	j.on = nil
	if j.State == "COMPLETING" {
		j.State, j.Submit, j.Eligible = "PENDING", time.Now(), time.Now().Add(slurmsPause)
		j.Accrued = j.Eligible
	}
}

func (s *modelSlurm) call(id string, act func(*modelJob) error) error {
	number, _ := strconv.Atoi(id)
	j := s.jobs[number-1]
	s.between(j)
	err := act(j)
	s.between(j)
	return err
}

func (s *modelSlurm) Job(_ context.Context, id uint32, node string) (job slurm.Job, err error) {
	err = s.call(fmt.Sprint(id), func(j *modelJob) error {
		job = j.Job
		job.Priority, job.Request = s.priority(j), fmt.Sprint("gres:shard:", j.count)
		for _, c := range j.on {
			if c.node.name == node {
				job.GPUs = []slurm.Holding{{GRES: "shard", Index: c.Position, Count: j.count}}
			}
		}
		return nil
	})
	return job, err
}

func (s *modelSlurm) Nodes(context.Context, ...string) (nodes []slurm.Node, err error) {
	for _, n := range s.nodes {
		nodes = append(nodes, slurm.Node{Name: n.name, Usable: true, FreeCPUs: 64, Partitions: []string{"gpu"}, Offer: n.offer})
	}
	return nodes, nil
}

func (s *modelSlurm) Settings(context.Context) (map[string]string, error) {
	return map[string]string{"PriorityType": "priority/multifactor", "PriorityWeightAge": fmt.Sprint(ageWeight), "PriorityMaxAge": "01:00:00"}, nil
}

func (s *modelSlurm) modify(id string, change func(*modelJob) error) error {
	return s.call(id, func(j *modelJob) error {
		if s.refuses || j.State != "PENDING" && j.State != "COMPLETING" && !j.HoldsNodes() {
			return errRefused
		}
		return change(j)
	})
}

func (s *modelSlurm) Update(_ context.Context, id string, changes ...string) error {
	return s.modify(id, func(j *modelJob) error {
		for _, change := range changes {
			switch name, value, _ := strings.Cut(change, "="); {
			case name == "Comment":
				j.Comment = value
			case name == "Requeue":
				j.Requeue = value == "1"
			case j.State != "PENDING":
				return errRefused
			case name == "Nice":
				j.Nice, _ = strconv.Atoi(value)
			case name == "Gres":
				j.count, _ = strconv.Atoi(strings.TrimPrefix(value, "shard:"))
			case name == "ExcNodeList":
				j.Excluded = value
			case change == slurm.StartIn(0):
				j.Eligible, j.Accrued = time.Now(), time.Now()
			default:
				panic("the model has no " + change)
			}
		}
		return nil
	})
}

func (s *modelSlurm) ExtendTime(_ context.Context, job slurm.Job, by time.Duration) error {
	return s.modify(job.DisplayID, func(j *modelJob) error {
		j.Limit = job.Limit + by
		return nil
	})
}

func (s *modelSlurm) Requeue(ctx context.Context, job slurm.Job, force bool) error {
	forced := force && !job.Requeue
	if forced {
		if err := s.Update(ctx, job.DisplayID, "Requeue=1"); err != nil {
			return err
		}
	}
	err := s.call(job.DisplayID, func(j *modelJob) error {
		if !j.Requeue {
			return errRefused
		}
		if j.HoldsNodes() {
			j.State = "COMPLETING"
			j.Restart++
			s.requeues++
		}
		return nil
	})
	if forced {
		_ = s.Update(ctx, job.DisplayID, "Requeue=0")
	}
	return err
}

func (s *modelSlurm) MayResize(context.Context, slurm.Job, int) error { return nil }

func (s *modelSlurm) Resize(_ context.Context, job slurm.Job, count int) error {
	return s.modify(job.DisplayID, func(j *modelJob) error {
		if j.State != "PENDING" {
			return errRefused
		}
		j.count = count
		return nil
	})
}
