package mig

import (
	"errors"
	"fmt"
	"slices"
	"time"
)

// Options are the admin's choices, and the Manager's view of time. The zero value is the default.
type Options struct {
	// LastResort lets a job take a placement with less compute when no other is free.
	LastResort bool
	// KeepIdle is how long an instance waits for another job. At 0 it goes when its job ends.
	KeepIdle time.Duration

	// CapabilityDir lets the Manager tell its instances from identical ones of an admin's. It may be empty.
	CapabilityDir string

	BootID string // the kernel's, if empty
	Now    func() time.Time
	Sleep  func(time.Duration)
}

// Manager owns our instances on one GPU. It takes one caller at a time. After an error, any
// method may be called again.
type Manager struct {
	hardware Hardware
	journal  Journal
	options  Options
	geometry *Geometry
	policy   Policy
	marks    marks

	records []record
	foreign []Partition // as of the last refresh
}

// NewManager adopts the instances that the journal knows. It leaves the hardware as it is: call
// Reconcile to finish what a crash interrupted.
func NewManager(hardware Hardware, journal Journal, options Options) (*Manager, error) {
	profiles, err := hardware.MIGProfiles()
	if err != nil {
		return nil, fmt.Errorf("list MIG profiles: %w", err)
	}
	geometry, err := NewGeometry(profiles, options.LastResort)
	if err != nil {
		return nil, err
	}
	if options.BootID == "" {
		if options.BootID, err = currentBootID(); err != nil {
			return nil, err
		}
	}
	if options.Now == nil {
		options.Now = time.Now
	}
	if options.Sleep == nil {
		options.Sleep = time.Sleep
	}
	m := &Manager{hardware: hardware, journal: journal, options: options, geometry: geometry, policy: KeepRoom(geometry), marks: marks(options.CapabilityDir)}
	if err := m.load(); err != nil {
		return nil, err
	}
	if err := m.refresh(); err != nil {
		return nil, err
	}
	return m, nil
}

// Slices counts the GPU's memory slices, which should be its shard count in Slurm.
func (m *Manager) Slices() int { return m.geometry.Slices() }

// Geometry is what can be placed where on the GPU.
func (m *Manager) Geometry() *Geometry { return m.geometry }

// Sizes lists the sizes that the GPU offers, smallest first.
func (m *Manager) Sizes() []Size { return m.geometry.Sizes() }

// Fits lists the sizes that have room, smallest first. Like Instances, it does not ask the driver.
func (m *Manager) Fits() []Size { return m.geometry.Fits(m.taken()) }

// Instances lists ours and others', by start.
func (m *Manager) Instances() []Instance {
	var instances []Instance
	for _, r := range m.records {
		instances = append(instances, r.Instance)
	}
	for _, p := range m.foreign {
		instances = append(instances, newInstance(p, m.geometry.profile(p.ProfileID), Foreign))
	}
	slices.SortStableFunc(instances, func(a, b Instance) int { return a.Start - b.Start })
	return instances
}

// Acquire gives owner the smallest instance with at least this many memory slices, or the one
// that it already has. With no room, the error is a *NoRoomError.
func (m *Manager) Acquire(owner string, request int) (Instance, error) {
	return m.AcquireAround(owner, request, Layout{})
}

// AcquireAround is Acquire that stays out of the room that is kept for others.
func (m *Manager) AcquireAround(owner string, request int, kept Layout) (Instance, error) {
	size, err := m.geometry.RoundUp(request)
	if err != nil {
		return Instance{}, err
	}
	return m.acquire(owner, []Size{size}, kept)
}

// AcquireLargest gives owner the largest instance that has room, for a whole-GPU job.
func (m *Manager) AcquireLargest(owner string) (Instance, error) {
	sizes := m.Sizes()
	slices.Reverse(sizes)
	return m.acquire(owner, sizes, Layout{})
}

// acquire tries sizes from the first to the last, which is the smallest.
func (m *Manager) acquire(owner string, sizes []Size, kept Layout) (Instance, error) {
	if owner == "" {
		return Instance{}, errors.New("a MIG instance needs an owner")
	}
	if err := m.refresh(); err != nil {
		return Instance{}, err
	}
	smallest := sizes[len(sizes)-1]
	if r, ok := m.ownedBy(owner); ok && r.State != Lost {
		if r.Slices < smallest.Slices {
			return Instance{}, fmt.Errorf("%s holds a %s instance, and must release it to get a %s", owner, r.Profile, smallest.Profile)
		}
		return m.finish(r)
	}
	for _, size := range sizes {
		if instance, err := m.place(owner, size.Slices, kept); !errors.Is(err, ErrNoRoom) {
			return instance, err
		}
	}
	// The driver may have refused placements that look free.
	fits := slices.DeleteFunc(m.geometry.Fits(m.taken().Overlaid(kept)), func(size Size) bool { return size.Slices >= smallest.Slices })
	return Instance{}, &NoRoomError{Asked: smallest, Fits: fits}
}

func (m *Manager) place(owner string, size int, kept Layout) (Instance, error) {
	if free := m.geometry.Candidates(m.taken(), size); len(free) == 0 || free[0].LastResort {
		if err := m.retryStuck(); err != nil {
			return Instance{}, err
		}
	}
	ranked := m.geometry.Rank(m.policy, m.taken(), size)
	ranked = slices.DeleteFunc(ranked, func(p Placement) bool { return !kept.free(p.span()) })
	if r, ok := m.reusable(ranked); ok {
		r.State, r.Owner, r.IdleSince = Active, owner, time.Time{}
		return r.Instance, m.put(r)
	}
	for _, p := range ranked {
		instance, err := m.create(owner, p)
		if !errors.Is(err, ErrNoRoom) {
			return instance, err
		}
	}
	return Instance{}, ErrNoRoom
}

func (m *Manager) reusable(ranked []Placement) (record, bool) {
	for _, p := range ranked {
		for _, r := range m.records {
			if r.State == Idle && r.ProfileID == p.Profile.ID && r.Start == p.Start && m.isClean(r) {
				return r, true
			}
		}
	}
	return record{}, false
}

// isClean tells whether an instance is known to be complete and to have no process.
func (m *Manager) isClean(r record) bool {
	if r.UUID == "" {
		return false
	}
	processes, err := m.hardware.InstanceProcesses(r.UUID)
	return err == nil && len(processes) == 0
}

// create merges or splits idle instances by removing those in the way.
func (m *Manager) create(owner string, p Placement) (Instance, error) {
	if !m.taken().free(p.span()) {
		return Instance{}, ErrNoRoom // an idle instance got stuck since the ranking
	}
	for _, r := range m.records {
		if r.State != Idle || !r.span().overlaps(p.span()) {
			continue
		}
		if err := m.remove(r, patientAttempts); errors.Is(err, ErrStuck) {
			return Instance{}, ErrNoRoom
		} else if err != nil {
			return Instance{}, err
		}
	}
	partition := Partition{ProfileID: p.Profile.ID, Start: p.Start, Slices: p.Profile.Slices, GPUInstance: unknownID, ComputeInstance: unknownID}
	r := record{Instance: newInstance(partition, p.Profile, Creating)}
	r.Owner, r.LastResort, r.Marked = owner, p.LastResort, m.marks.trusted()
	if err := m.put(r); err != nil {
		return Instance{}, err
	}
	id, err := m.hardware.CreateGPUInstance(r.ProfileID, r.Start)
	if err != nil {
		return Instance{}, errors.Join(fmt.Errorf("create a %s instance at slice %d: %w", r.Profile, r.Start, err), m.forget(r))
	}
	r.GPUInstance, r.Marked = id, mark(m.marks.of(id))
	return m.finish(r)
}

// finish makes an existing GPU instance ready for its owner.
func (m *Manager) finish(r record) (Instance, error) {
	if r.UUID == "" {
		if r.State == Active { // somebody removed its compute instance
			r.State = Creating
			if err := m.put(r); err != nil {
				return Instance{}, err
			}
		}
		id, uuid, err := m.hardware.CreateComputeInstance(r.GPUInstance)
		if err != nil {
			err = fmt.Errorf("create a compute instance in %s at slice %d: %w", r.Profile, r.Start, err)
			return Instance{}, errors.Join(err, m.remove(r, 1))
		}
		r.ComputeInstance, r.UUID = id, uuid
	}
	r.State = Active
	if err := m.put(r); err != nil {
		return Instance{}, err
	}
	return r.Instance, nil
}

func (m *Manager) ownedBy(owner string) (record, bool) {
	for _, r := range m.records {
		if r.Owner == owner && owner != "" {
			return r, true
		}
	}
	return record{}, false
}

func (m *Manager) taken() Layout { return Taken(m.Instances()) }
