// Package loans puts loans of cores into force on cgroup v1. It never writes to Slurm's cgroups and
// never narrows a job: an owner stays free to run on a core that it has lent, and outweighs the
// borrower there.
//
//	cpuset/slurm_NODE.cotenant/job_ID       a borrower's threads, on its own and its borrowed CPUs
//	cpuset/slurm_NODE.cotenant/job_ID/own   empty; the kernel keeps its parent at least this wide
//	cpu/slurm_NODE.cotenant.job_ID          an owner's or a borrower's processes, and their weight
//
// Slurm's own cpuset cannot be widened instead: the job's next step would fail to start.
package loans

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
	"k8s.io/utils/cpuset"

	"cotenant/agent/cgroup"
)

// A cgroup has one weight for all its CPUs. So the owner's is raised, which acts on its own cores
// alone; lowering the borrower's would weaken it on its own cores too.
const (
	sharesPerCPU = 1024 // an ordinary thread's
	ownerFactor  = 32
	mostShares   = 1 << 18 // the kernel's limit
)

// Terms are one job's part in the loans.
type Terms struct {
	JobID         uint32
	Cpuset        string // Slurm's, from Locate
	Own, Borrowed cpuset.CPUSet
	Lends         bool
	PIDs          []int // needed only if it lends or borrows
}

// JobError is a job whose terms could not be put into force.
type JobError struct {
	JobID uint32
	Err   error
}

func (e JobError) Error() string { return fmt.Sprintf("job %d: %v", e.JobID, e.Err) }
func (e JobError) Unwrap() error { return e.Err }

// Keeper holds one node's loans. It is not safe for concurrent use.
type Keeper struct {
	root, name string
	guard      *guard
}

// NewKeeper takes over whatever an earlier agent of the node left under the cgroup root.
func NewKeeper(root, node string) *Keeper {
	return &Keeper{root: root, name: "slurm_" + node + ".cotenant"}
}

func (k *Keeper) loans() string            { return filepath.Join(k.root, "cpuset", k.name) }
func (k *Keeper) loanOf(id any) string     { return fmt.Sprint(k.loans(), "/job_", id) }
func (k *Keeper) weightOf(id any) string   { return fmt.Sprint(k.root, "/cpu/", k.name, ".job_", id) }
func (t Terms) takesPart() bool            { return t.Lends || !t.Borrowed.IsEmpty() }
func (t Terms) failed(err error) *JobError { return &JobError{JobID: t.JobID, Err: err} }

// Apply makes these the only loans. It takes cores back first, and protects owners before it lends.
// After an error, call it again without the job at fault.
func (k *Keeper) Apply(all []Terms) *JobError {
	for _, terms := range all {
		if err := narrow(k.loanOf(terms.JobID), terms.Borrowed); err != nil {
			return terms.failed(err)
		}
	}
	k.sweep(all)
	for _, terms := range all {
		if err := k.weigh(terms); err != nil {
			return terms.failed(err)
		}
	}
	for _, terms := range all {
		if err := k.widen(terms); err != nil {
			return terms.failed(err)
		}
	}
	return nil
}

// Renew must be called at least once a second while cores are lent. If it is false, the loans may
// have been taken back, and Apply makes them again.
func (k *Keeper) Renew() bool { return k.guard.renew() }

// Close takes back every loan.
func (k *Keeper) Close() {
	k.guard.stop()
	k.guard = nil
	k.sweep(nil)
}

// narrow leaves a borrower its own CPUs, and those of keep that it has.
func narrow(loan string, keep cpuset.CPUSet) error {
	own, err := readCPUs(filepath.Join(loan, "own"))
	if errors.Is(err, os.ErrNotExist) {
		return nil
	}
	now, nowErr := readCPUs(loan)
	if err := errors.Join(err, nowErr); err != nil {
		return err
	}
	return set(loan, cpusFile, own.Union(now.Intersection(keep)))
}

// sweep ends the loans of all other jobs, and removes their cgroups once they are empty.
func (k *Keeper) sweep(kept []Terms) {
	others := func(dirOf func(any) string) []string {
		dirs, _ := filepath.Glob(dirOf("*"))
		return slices.DeleteFunc(dirs, func(dir string) bool {
			return slices.ContainsFunc(kept, func(terms Terms) bool { return dirOf(terms.JobID) == dir })
		})
	}
	// What fails here is tried again by the next sweep.
	for _, loan := range others(k.loanOf) {
		if narrow(loan, cpuset.New()) == nil && len(cgroup.List(loan, cgroup.Threads)) == 0 {
			_ = unix.Rmdir(filepath.Join(loan, "own"))
			_ = unix.Rmdir(loan)
		}
	}
	for _, weight := range others(k.weightOf) {
		_ = unix.Rmdir(weight)
	}
	if len(kept) == 0 {
		_ = unix.Rmdir(k.loans())
	}
}

func (k *Keeper) weigh(terms Terms) error {
	dir := k.weightOf(terms.JobID)
	if !terms.takesPart() && !exists(dir) {
		return nil
	}
	shares := sharesPerCPU * (terms.Own.Size() + terms.Borrowed.Size())
	if terms.Lends {
		shares *= ownerFactor
	}
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return err
	}
	if err := set(dir, "cpu.shares", min(shares, mostShares)); err != nil {
		return err
	}
	inside := cgroup.List(dir, cgroup.Procs)
	for _, pid := range terms.PIDs {
		if slices.Contains(inside, pid) {
			continue
		}
		if err := move(dir, cgroup.Procs, pid); err != nil {
			return err
		}
	}
	return nil
}

func (k *Keeper) widen(terms Terms) (err error) {
	if terms.Borrowed.IsEmpty() {
		return nil
	}
	if !k.guard.renew() {
		if k.guard, err = startGuard(k.loans(), patience); err != nil {
			return err
		}
	}
	loan := k.loanOf(terms.JobID)
	if err := k.makeLoan(loan, terms); err != nil {
		return err
	}
	if err := set(loan, cpusFile, terms.Own.Union(terms.Borrowed)); err != nil {
		return err
	}
	return moveThreads(loan, terms)
}

// makeLoan makes the cpusets no wider than the job's own, so the guard can undo whatever follows.
func (k *Keeper) makeLoan(loan string, terms Terms) error {
	if own, err := readCPUs(filepath.Join(loan, "own")); err == nil && own.Equals(terms.Own) {
		return nil
	}
	top := filepath.Dir(k.loans())
	all, err := readCPUs(top)
	return errors.Join(err,
		makeCpuset(k.loans(), all, top),
		makeCpuset(loan, terms.Own, terms.Cpuset),
		makeCpuset(filepath.Join(loan, "own"), terms.Own, terms.Cpuset))
}

func makeCpuset(dir string, cpus cpuset.CPUSet, memoryAs string) error {
	mems, err := read(memoryAs, memsFile)
	if err != nil {
		return err
	}
	return errors.Join(os.MkdirAll(dir, 0o755), set(dir, memsFile, mems), set(dir, cpusFile, cpus))
}

// moveThreads leaves alone a thread that Slurm or its program has bound to particular CPUs. The others
// lose their own mask, so that from then on one write to the cpuset moves them all.
func moveThreads(loan string, terms Terms) error {
	var own, every unix.CPUSet
	every.Fill()
	for _, id := range terms.Own.List() {
		own.Set(id)
	}
	inside := cgroup.List(loan, cgroup.Threads)
	for _, pid := range terms.PIDs {
		threads, _ := procfs.AllThreads(pid) // none if it has gone
		for _, thread := range threads {
			var mask unix.CPUSet
			if slices.Contains(inside, thread.PID) || unix.SchedGetaffinity(thread.PID, &mask) != nil || mask != own {
				continue
			}
			if err := move(loan, cgroup.Threads, thread.PID); err != nil {
				return err
			}
			if err := unlessGone(unix.SchedSetaffinity(thread.PID, &every)); err != nil {
				return err
			}
		}
	}
	return nil
}
