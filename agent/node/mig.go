package node

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"sync"

	"github.com/google/renameio/v2"

	"cotenant/agent/confine"
	"cotenant/agent/jobdir"
	"cotenant/agent/mig"
	"cotenant/agent/share"
)

// migGPU is a GPU in MIG mode.
type migGPU struct {
	sizes  []mig.Size
	slices int
	sms    int // of its largest instance

	mu      sync.Mutex
	manager *mig.Manager

	// Copies, guarded by Node.mu, so that readers never wait for the driver.
	instances []mig.Instance
	fits      []mig.Size
}

// journal is the file of a MIG manager's records. It is in the run directory, which a reboot empties
// as it does the GPUs, so that a full disk or a damaged database loses no instance.
type journal string

func (j journal) Save(records []byte) error {
	return renameio.WriteFile(string(j), records, 0o600, renameio.WithTempDir(filepath.Dir(string(j))))
}

func (j journal) Load() ([]byte, error) {
	records, err := os.ReadFile(string(j))
	if errors.Is(err, os.ErrNotExist) {
		return nil, nil
	}
	return records, err
}

func (n *Node) openMIG() error {
	cfg := n.settings()
	var confined []int
	for _, c := range n.cards {
		if !c.MIG {
			continue
		}
		options := mig.Options{LastResort: cfg.MIG.LastResort, KeepIdle: cfg.MIG.KeepIdle}
		manager, err := mig.NewManager(c.Device, journal(filepath.Join(n.runDir, c.UUID+".mig")), options)
		if err != nil {
			return fmt.Errorf("%s: %w", c.UUID, err)
		}
		profiles, err := c.MIGProfiles()
		if err != nil {
			return fmt.Errorf("%s: %w", c.UUID, err)
		}
		c.mig = &migGPU{manager: manager, sizes: manager.Sizes(), slices: manager.Slices(), instances: manager.Instances(), fits: manager.Fits()}
		for _, profile := range profiles {
			c.mig.sms = max(c.mig.sms, profile.SMs)
		}
		if !n.settingsFor(c).ObserveOnly {
			confined = append(confined, c.Minor)
		}
	}
	var err error
	n.confinement.confiner, err = confine.New(confine.Config{
		DriverRoot: cfg.DriverRoot, RulesDir: filepath.Join(n.runDir, "confine"), NodeName: n.Name, GPUMinors: confined,
		DenyMonitor: cfg.MIG.DenyMonitor,
	})
	return err
}

// slicesFor converts a job's count to memory slices, which are the same where a GPU has as many
// shards as slices.
func (m *migGPU) slicesFor(count, perGPU int) int { return (count*m.slices + perGPU - 1) / perGPU }

// shardsFor is the fewest shards that get a job this many slices.
func (m *migGPU) shardsFor(slices, perGPU int) int { return (slices*perGPU + m.slices - 1) / m.slices }

// changeMIG runs one operation on a GPU's instances, and brings all that follows from them up to date.
func (n *Node) changeMIG(c *card, change func(*mig.Manager) error) error {
	c.mig.mu.Lock()
	defer c.mig.mu.Unlock()
	err := change(c.mig.manager)
	instances, fits := c.mig.manager.Instances(), c.mig.manager.Fits()

	n.mu.Lock()
	before := c.mig.instances
	c.mig.instances, c.mig.fits = instances, fits
	n.mu.Unlock()
	for _, instance := range instances {
		if (instance.State == mig.Stuck || instance.State == mig.Lost) && !slices.Contains(before, instance) {
			n.Log.WithField("gpu", c.UUID).Errorf("the %s instance at slice %d is %s. %s", instance.Profile, instance.Start, instance.State, instance.Problem)
		}
	}
	if !slices.Equal(instances, before) {
		n.offerStale.raise()
		n.roomChanged.raise()
	}
	return err
}

func (n *Node) migCards() []*card {
	return slices.DeleteFunc(slices.Clone(n.cards), func(c *card) bool { return c.mig == nil })
}

func jobOf(instance mig.Instance) *uint32 {
	var id uint32
	if _, err := fmt.Sscan(instance.Owner, &id); err != nil {
		return nil
	}
	return &id
}

// acquireInstances gives the job an instance on each of its GPUs that is in MIG mode, and returns
// the UUIDs of all that it can use.
func (n *Node) acquireInstances(t *tenant) ([]string, error) {
	var devices []string
	for i, allocation := range n.snapshot(t).Allocations {
		s := t.seats[i]
		if allocation.Mode != share.MIG {
			devices = append(devices, s.card.UUID)
			continue
		}
		instance, err := n.acquireInstance(s, allocation)
		if err != nil {
			return nil, err
		}
		n.seat(s, instance)
		devices = append(devices, instance.UUID)
	}
	err := n.syncConfinement()
	if errors.Is(err, confine.ErrNotInForce) {
		n.note(t, share.NoteNotEnforced, "%v.", err)
		err = nil
	}
	return devices, err
}

func (n *Node) acquireInstance(s *seat, allocation share.Allocation) (mig.Instance, error) {
	t, c := s.tenant, s.card
	if c.mig == nil {
		return mig.Instance{}, fmt.Errorf("%s is no longer in MIG mode", c.UUID)
	}
	if first := n.claimOn(c, t.id); first != 0 && !t.resumed {
		return mig.Instance{}, fmt.Errorf("%w: job %d has waited longer, and goes first", mig.ErrNoRoom, first)
	}
	var instance mig.Instance
	err := n.changeMIG(c, func(manager *mig.Manager) (err error) {
		if allocation.GRES == "gpu" {
			instance, err = manager.AcquireLargest(t.owner())
		} else {
			instance, err = manager.Acquire(t.owner(), c.mig.slicesFor(allocation.Count, allocation.CountPerGPU))
		}
		return err
	})
	return instance, err
}

// seat records what the instance gives the job.
func (n *Node) seat(s *seat, instance mig.Instance) {
	t := s.tenant
	t.sampling.Lock()
	if s.sampler == nil {
		s.sampler, _ = s.card.NewInstanceSampler(instance.GPUInstance) // none before Hopper
	}
	t.sampling.Unlock()

	n.mu.Lock()
	defer n.mu.Unlock()
	a := s.allocation()
	s.instance = &instance
	a.MIGProfile, a.MemoryLimit = &instance.Profile, new(n.usable(s.card, instance.MemoryBytes))
	a.Cap, a.ComputeLimit = share.Fixed, float64(instance.SMs)/float64(s.card.mig.sms)
	if a.GRES == "gpu" {
		t.noteLocked(share.NoteMode, fmt.Sprintf("the job asked for a whole GPU and was given one in MIG mode, so it has a %s instance: "+
			"fewer SMs than the whole card may have, and no NCCL, peer-to-peer or graphics. Ask for another type with --gres=gpu:TYPE:N.", instance.Profile))
	}
	if instance.LastResort {
		t.noteLocked(share.NoteMode, fmt.Sprintf("no other place was free, so the job has a %s instance: its full memory, but half the usual compute.", instance.Profile))
	}
	if limit := t.run.Request.Limit; limit > 0 && limit < a.ComputeLimit {
		t.noteLocked(share.NoteNotEnforced, "--gpu-limit is not in force under MIG: the instance sets the job's compute.")
	}
}

// usable is what a job can allocate in an instance.
func (n *Node) usable(c *card, instanceBytes uint64) uint64 {
	return instanceBytes - min(instanceBytes, n.memoryOf(c).ContextReserve)
}

func (n *Node) releaseInstances(t *tenant) error {
	var problems []error
	for _, s := range t.seats {
		if s.card.mig == nil {
			continue
		}
		t.sampling.Lock()
		if s.sampler != nil {
			s.sampler.Close() // our own handle could keep the instance in use
			s.sampler = nil
		}
		t.sampling.Unlock()
		problems = append(problems, n.changeMIG(s.card, func(manager *mig.Manager) error { return manager.Release(t.owner()) }))
		if err := n.syncConfinement(); !errors.Is(err, confine.ErrNotInForce) {
			problems = append(problems, err)
		}
	}
	return errors.Join(problems...)
}

// sweepMIG removes the instances of jobs that have gone, and tries stuck ones again.
func (n *Node) sweepMIG() {
	for _, c := range n.migCards() {
		err := n.changeMIG(c, func(manager *mig.Manager) error {
			var owners []string
			for _, t := range n.allTenants() {
				owners = append(owners, t.owner())
			}
			for _, id := range jobdir.List(n.runDir) { // one that Slurm could not be asked about yet
				owners = append(owners, fmt.Sprint(id))
			}
			return manager.Reconcile(owners)
		})
		if err != nil {
			n.Log.WithField("gpu", c.UUID).Error(err)
		}
	}
	if err := n.syncConfinement(); err != nil && !errors.Is(err, confine.ErrNotInForce) {
		n.Log.Error(err)
	}
}
