package waitroom

import (
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"

	logtest "github.com/sirupsen/logrus/hooks/test"

	"cotenant/agent/config"
	"cotenant/agent/gpu"
	"cotenant/agent/internal/migguide"
	"cotenant/agent/internal/roster"
	"cotenant/agent/jobdir"
	"cotenant/agent/mig"
	"cotenant/agent/share"
	"cotenant/agent/slurm"
)

// memoryGPU is an A100 and its journal.
type memoryGPU struct {
	partitions []mig.Partition
	lastID     int
}

func (*memoryGPU) Load() ([]byte, error)                            { return nil, nil }
func (*memoryGPU) Save([]byte) error                                { return nil }
func (*memoryGPU) MIGProfiles() ([]mig.Profile, error)              { return migguide.A100(), nil }
func (*memoryGPU) InstanceProcesses(string) (map[int]uint64, error) { return nil, nil }
func (g *memoryGPU) Partitions() ([]mig.Partition, error)           { return slices.Clone(g.partitions), nil }

func (g *memoryGPU) CreateGPUInstance(profileID, start int) (int, error) {
	profiles := migguide.A100()
	size := profiles[slices.IndexFunc(profiles, func(p mig.Profile) bool { return p.ID == profileID })].Slices
	g.lastID++
	g.partitions = append(g.partitions, mig.Partition{ProfileID: profileID, Start: start, Slices: size, GPUInstance: g.lastID, UUID: fmt.Sprint(g.lastID)})
	return g.lastID, nil
}

func (*memoryGPU) CreateComputeInstance(id int) (int, string, error) { return 0, fmt.Sprint(id), nil }

func (g *memoryGPU) DestroyPartition(id int) error {
	g.partitions = slices.DeleteFunc(g.partitions, func(p mig.Partition) bool { return p.GPUInstance == id })
	return nil
}

type modelCard struct {
	*roster.Card
	node    *modelNode
	manager *mig.Manager
}

func (c *modelCard) publish() { c.Layout.Store(roster.LayoutOf(c.manager)) }

func (c *modelCard) serves(j *modelJob) bool { return c.Layout.Load().Serves(j.JobID) }

// modelNode joins the real roster, placement and waiting room as agent/node does.
type modelNode struct {
	t     *testing.T
	name  string
	cfg   config.Config
	cards []*modelCard
	slurm *modelSlurm
	state oneState
	offer *share.Offer

	roster  *roster.Roster
	room    *Room // is nil while the agent is down
	upSince time.Time
}

// killed is what the agent's death panics with.
type killed struct{}

func newModelNode(t *testing.T, name string, cards int, cfg config.Config, controller *modelSlurm) *modelNode {
	n := &modelNode{t: t, name: name, cfg: cfg, slurm: controller}
	n.cfg.RunDir = t.TempDir()
	for i := range cards {
		hardware := &memoryGPU{}
		manager, err := mig.NewManager(hardware, hardware, mig.Options{BootID: "boot"})
		if err != nil {
			t.Fatal(err)
		}
		card := &roster.Card{Device: &gpu.Device{}, GRES: slurm.Device{Counts: map[string]int{"shard": 8}}, Position: i}
		card.UUID = fmt.Sprint(name, "/", i)
		n.cards = append(n.cards, &modelCard{card, n, manager})
		n.cards[i].publish()
	}
	n.startAgent()
	return n
}

// startAgent keeps of the earlier agent only what it stored: its running jobs, its folders and its state.
func (n *modelNode) startAgent() {
	var cards []*roster.Card
	for _, c := range n.cards {
		cards = append(cards, c.Card)
	}
	log, _ := logtest.NewNullLogger()
	earlier := n.roster
	n.roster = roster.New(n.name, "", cards, n.cfg, log)
	if earlier != nil {
		for _, j := range earlier.Jobs() {
			if j.Stage() == roster.Running {
				n.roster.Add(j)
			}
		}
	}
	n.room, n.upSince = New(n.t.Context(), n.roster, n.slurm, &n.state), time.Now()
}

// act does some of the agent's work, during which it may be killed.
func (n *modelNode) act(work func()) {
	defer func() {
		if cause := recover(); cause == (killed{}) {
			n.room = nil
		} else if cause != nil {
			panic(cause)
		}
	}()
	if n.room != nil {
		work()
	}
}

func (n *modelNode) admit(job *modelJob, c *modelCard) *roster.Job {
	if j := n.roster.Job(job.JobID); j != nil {
		return j
	}
	shown, _ := n.slurm.Job(n.t.Context(), job.JobID, n.name)
	if !shown.HoldsNodes() {
		return nil
	}
	padded := n.room.Arrived(n.t.Context(), &shown)
	count := shown.GPUs[0].Count
	j, err := n.roster.NewJob(share.Run{Job: shown.Job, Allocations: []share.Allocation{
		{GPUUUID: c.UUID, GRES: "shard", Count: count, CountPerGPU: 8, Share: float64(count) / 8, Mode: share.MIG},
	}})
	if err != nil || j.Dir.Create() != nil {
		n.t.Fatal(err)
	}
	j.Priority, j.Padded = shown.Priority, padded
	n.roster.Add(j)
	return j
}

// askForStep is one try of a step that has no grant yet.
func (n *modelNode) askForStep(job *modelJob, c *modelCard) {
	j := n.admit(job, c)
	if j == nil || j.Requeued || j.Stage() != roster.Admitted {
		return
	}
	err := n.roster.KnownFull(c.Card, j)
	if err == nil {
		_, err = n.roster.Acquire(c.manager, j, c.Card)
		c.publish()
	}
	switch {
	case err == nil:
		n.room.Started(n.t.Context(), j)
		j.SetStage(roster.Running)
	case !errors.Is(err, mig.ErrNoRoom):
		n.t.Fatal(err)
	default:
		if message, refused := n.room.NoRoom(n.t.Context(), j, true, err); refused {
			n.t.Fatalf("job %d is refused: %s", job.JobID, message)
		}
	}
}

func (n *modelNode) hasGranted(job *modelJob) bool {
	j := n.roster.Job(job.JobID)
	return j != nil && j.Stage() == roster.Running
}

func (n *modelNode) epilog(job *modelJob, c *modelCard) {
	if err := errors.Join(c.manager.Release(roster.Owner(job.JobID)), jobdir.For(n.cfg.RunDir, job.JobID).Remove()); err != nil {
		n.t.Fatal(err)
	}
	c.publish()
	if j := n.roster.Job(job.JobID); j != nil {
		n.roster.Remove(j)
		n.act(func() { n.room.Leave(j) })
	}
}

func (n *modelNode) publish() {
	n.offer = &share.Offer{}
	for _, c := range n.cards {
		n.offer.GPUs = append(n.offer.GPUs, share.GPUOffer{
			MIGSizes: []share.MIGSize{{Shards: 1}, {Shards: 2}, {Shards: 4}, {Shards: 8}},
			MIGFits:  c.Layout.Load().ShardCounts(n.roster.RoomOn(c.Card), 8),
		})
	}
}
