package mig_test

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"time"

	"cotenant/agent/mig"
	"cotenant/agent/mig/migtest"
)

// tester is what *testing.T and *rapid.T share.
type tester interface {
	Helper()
	Fatalf(format string, arguments ...any)
}

func must(t tester, err error) {
	t.Helper()
	if err != nil {
		t.Fatalf("unexpected error: %v", err)
	}
}

var errDiskFull = errors.New("disk full")

type crash struct{}

// machine is an A100 and a disk. It does not check placements, so that an overlap shows, and it
// reuses ids and UUIDs as the driver does.
type machine struct {
	partitions   []mig.Partition
	busy         map[string]bool // by UUID
	saved        []byte
	capabilities string // has a folder for each instance; none if empty

	refusals    int // destroy calls still to be refused
	destroys    int
	refuseStart map[int]bool
	noCompute   bool
	diskFull    bool
	crashIn     int // steps until the crash; 0 for never
}

// step is called before and after each change.
func (m *machine) step() {
	if m.crashIn--; m.crashIn == 0 {
		panic(crash{})
	}
}

func (m *machine) Load() ([]byte, error) { return m.saved, nil }

func (m *machine) Save(data []byte) error {
	if m.diskFull {
		return errDiskFull
	}
	m.step()
	m.saved = data
	m.step()
	return nil
}

func (m *machine) MIGProfiles() ([]mig.Profile, error)  { return migtest.A100(), nil }
func (m *machine) Partitions() ([]mig.Partition, error) { return slices.Clone(m.partitions), nil }

func (m *machine) find(id int) int {
	return slices.IndexFunc(m.partitions, func(p mig.Partition) bool { return p.GPUInstance == id })
}

func (m *machine) CreateGPUInstance(profileID, start int) (int, error) {
	if m.refuseStart[start] {
		return 0, mig.ErrNoRoom
	}
	profiles, id := migtest.A100(), 0
	profile := profiles[slices.IndexFunc(profiles, func(p mig.Profile) bool { return p.ID == profileID })]
	for m.find(id) >= 0 {
		id++
	}
	m.partitions = append(m.partitions, mig.Partition{ProfileID: profileID, Start: start, Slices: profile.Slices, GPUInstance: id})
	err := m.inProc(id, func(dir string) error { return os.Mkdir(dir, 0o555) })
	m.step()
	return id, err
}

func (m *machine) CreateComputeInstance(id int) (int, string, error) {
	p := &m.partitions[m.find(id)]
	if m.noCompute || p.UUID != "" {
		return 0, "", errors.New("insufficient resources")
	}
	p.UUID = fmt.Sprintf("MIG-%d+%d", p.Start, p.Slices)
	m.step()
	return 0, p.UUID, nil
}

func (m *machine) DestroyPartition(id int) error {
	m.destroys++
	i := m.find(id)
	if m.busy[m.partitions[i].UUID] {
		return mig.ErrInUse
	}
	m.partitions[i].UUID = ""
	m.step()
	if m.refusals > 0 {
		m.refusals--
		return mig.ErrInUse
	}
	m.partitions = slices.Delete(m.partitions, i, i+1)
	err := m.inProc(id, os.Remove)
	m.step()
	return err
}

func (m *machine) inProc(id int, change func(dir string) error) error {
	if m.capabilities == "" {
		return nil
	}
	return change(fmt.Sprint(m.capabilities, "/gi", id))
}

func (m *machine) InstanceProcesses(uuid string) (map[int]uint64, error) {
	if m.busy[uuid] {
		return map[int]uint64{1234: 1 << 20}, nil
	}
	return nil, nil
}

// rig is a Manager on a machine, with a clock of its own.
type rig struct {
	*mig.Manager
	t       tester
	gpu     *machine
	options mig.Options
	now     time.Time
}

func newRig(t tester, options mig.Options) *rig {
	r := &rig{t: t, gpu: &machine{busy: map[string]bool{}, capabilities: options.CapabilityDir}, options: options, now: time.Unix(1e9, 0)}
	r.options.Now = func() time.Time { return r.now }
	r.options.Sleep = func(pause time.Duration) { r.now = r.now.Add(pause) }
	r.restart()
	return r
}

func (r *rig) restart() {
	r.t.Helper()
	var err error
	r.gpu.crashIn = 0
	r.Manager, err = mig.NewManager(r.gpu, r.gpu, r.options)
	must(r.t, err)
}

// crashes runs work with a crash at the given step, and restarts if it came to that.
func (r *rig) crashes(step int, work func()) bool {
	crashed := r.crashesAndStaysDown(step, work)
	if crashed {
		r.restart()
	}
	return crashed
}

func (r *rig) crashesAndStaysDown(step int, work func()) (crashed bool) {
	r.gpu.crashIn = step
	defer func() {
		r.gpu.crashIn = 0
		if cause := recover(); cause == (crash{}) {
			crashed = true
		} else if cause != nil {
			panic(cause)
		}
	}()
	work()
	return false
}

func (r *rig) acquire(owner string, size int) mig.Instance {
	r.t.Helper()
	instance, err := r.Acquire(owner, size)
	must(r.t, err)
	return instance
}

// intrude makes an instance as an admin would.
func (r *rig) intrude(profileID, start int) mig.Partition {
	id, err := r.gpu.CreateGPUInstance(profileID, start)
	must(r.t, err)
	_, _, err = r.gpu.CreateComputeInstance(id)
	must(r.t, err)
	return r.gpu.partitions[r.gpu.find(id)]
}

// wantStates checks the Manager's instances, in any order, and that the hardware has as many.
func (r *rig) wantStates(want ...mig.State) {
	r.t.Helper()
	var got []mig.State
	existing := 0
	for _, instance := range r.Instances() {
		got = append(got, instance.State)
		if instance.State != mig.Lost {
			existing++
		}
	}
	slices.Sort(got)
	slices.Sort(want)
	if !slices.Equal(got, want) || existing != len(r.gpu.partitions) {
		r.t.Fatalf("states %v, want %v; the GPU has %+v", got, want, r.gpu.partitions)
	}
}
