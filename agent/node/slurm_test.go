package node

import (
	"context"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"cotenant/agent/share"
	"cotenant/agent/slurm"
)

// scriptedSlurm answers as the test has set it up. The end-to-end suite covers the real one.
type scriptedSlurm struct {
	devices        []slurm.Device
	privateShm     string
	reservations   []slurm.Reservation
	marksAreForged bool // Job shows marks that the job's owner has imitated.

	mu       sync.Mutex
	jobs     map[uint32]slurm.Job
	failures map[string]error // by method
	calls    []string
}

func (s *scriptedSlurm) call(method string, details ...string) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.calls = append(s.calls, strings.Join(append([]string{method}, details...), " "))
	return s.failures[method]
}

// count tells how many calls have begun with these words.
func (s *scriptedSlurm) count(start string) int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return len(slices.DeleteFunc(slices.Clone(s.calls), func(call string) bool { return !strings.HasPrefix(call, start) }))
}

func (s *scriptedSlurm) fail(method string, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.failures[method] = err
}

func (s *scriptedSlurm) edit(change func(jobs map[uint32]slurm.Job)) {
	s.mu.Lock()
	defer s.mu.Unlock()
	change(s.jobs)
}

func (s *scriptedSlurm) snapshot() (jobs map[uint32]slurm.Job) {
	s.edit(func(all map[uint32]slurm.Job) { jobs = maps.Clone(all) })
	return jobs
}

func (s *scriptedSlurm) Hold(_ context.Context, job slurm.Job) error {
	return s.call("Hold", job.DisplayID)
}

func (s *scriptedSlurm) Job(_ context.Context, id uint32, _ string) (slurm.Job, error) {
	if err := s.call("Job"); err != nil {
		return slurm.Job{}, err
	}
	job, known := s.snapshot()[id]
	if !known {
		return job, slurm.ErrNoJob
	}
	job.GPUs = slices.Clone(job.GPUs)
	return job, nil
}

func (s *scriptedSlurm) Active(context.Context, string, []uint32) (map[uint32]int, error) {
	active := map[uint32]int{}
	for id, job := range s.snapshot() {
		active[id] = job.Restart
	}
	return active, s.call("Active")
}

func (s *scriptedSlurm) AllActive(ctx context.Context, node string) (map[uint32]int, error) {
	return s.Active(ctx, node, nil)
}

func (s *scriptedSlurm) Notify(context.Context, slurm.Job, string) error { return s.call("Notify") }
func (s *scriptedSlurm) Cancel(context.Context, slurm.Job) error         { return s.call("Cancel") }

func (s *scriptedSlurm) ExtendTime(_ context.Context, job slurm.Job, by time.Duration) error {
	err := s.call("ExtendTime")
	if err == nil && job.Limit > 0 {
		job.Limit, job.Deadline = job.Limit+by, job.Deadline.Add(by)
		s.edit(func(jobs map[uint32]slurm.Job) { jobs[job.JobID] = job })
	}
	return err
}

func (s *scriptedSlurm) Node(_ context.Context, name string) (slurm.Node, error) {
	return slurm.Node{Name: name, CPUs: 16, Threads: 1}, s.call("Node")
}

func (s *scriptedSlurm) Nodes(context.Context, ...string) ([]slurm.Node, error) {
	return nil, s.call("Nodes")
}

func (s *scriptedSlurm) Settings(context.Context) (map[string]string, error) {
	return map[string]string{"ClusterName": "test"}, s.call("Settings")
}

func (s *scriptedSlurm) Devices(context.Context, string) ([]slurm.Device, error) {
	return s.devices, nil
}

func (s *scriptedSlurm) Version(context.Context) (slurm.Version, error) {
	return slurm.Version{24, 11, 0}, nil
}

func (s *scriptedSlurm) PrivateShm(context.Context, string) (string, error) { return s.privateShm, nil }

func (s *scriptedSlurm) Update(_ context.Context, _ string, changes ...string) error {
	return s.call("Update", changes...)
}

func (s *scriptedSlurm) Requeue(_ context.Context, job slurm.Job, _ bool) error {
	err := s.call("Requeue")
	if err == nil {
		job.State, job.Restart = "COMPLETING", job.Restart+1
		s.edit(func(jobs map[uint32]slurm.Job) { jobs[job.JobID] = job })
	}
	return err
}

func (s *scriptedSlurm) UpdateAs(_ context.Context, _ int, _ string, changes ...string) error {
	return s.call("UpdateAs", changes...)
}

func (s *scriptedSlurm) TrueMarks(_ context.Context, job slurm.Job) (slurm.Marks, error) {
	if s.marksAreForged {
		return slurm.Marks{}, nil
	}
	return job.Marks, s.call("TrueMarks")
}

func (s *scriptedSlurm) Reservations(context.Context) ([]slurm.Reservation, error) {
	return s.reservations, s.call("Reservations")
}

func (s *scriptedSlurm) MayChange(context.Context, slurm.Job) error         { return s.call("MayChange") }
func (s *scriptedSlurm) MayResize(context.Context, slurm.Job, int) error    { return s.call("MayResize") }
func (s *scriptedSlurm) Resize(context.Context, slurm.Job, int) error       { return s.call("Resize") }
func (s *scriptedSlurm) Drain(context.Context, string, string) error        { return s.call("Drain") }
func (s *scriptedSlurm) Publish(context.Context, string, share.Offer) error { return s.call("Publish") }

func (s *scriptedSlurm) CountGPUNodes(context.Context) (int, error) { return 1, nil }

func (s *scriptedSlurm) EditAdminComment(context.Context, share.Job, func(string) string) error {
	return s.call("EditAdminComment")
}

func (*scriptedSlurm) RoutedGuests(context.Context) ([]slurm.Queued, error) { return nil, nil }
