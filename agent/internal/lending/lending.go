// Package lending lends the cores that share jobs leave idle to those that are short of them.
package lending

import (
	"context"
	"sync"
	"time"

	"k8s.io/utils/cpuset"

	"cotenant/agent/cpu"
	"cotenant/agent/cpu/lend"
	"cotenant/agent/cpu/loans"
	"cotenant/agent/internal/loop"
	"cotenant/agent/internal/roster"
	"cotenant/agent/share"
)

const (
	// recallPoll is how long a new job or step can find a borrower on its core.
	recallPoll = 40 * time.Millisecond
	idlePoll   = 200 * time.Millisecond
	offPoll    = time.Second
	// replanInterval is how often cgroups that were still in use are tried again.
	replanInterval = 10 * time.Second
)

// Lender is the state of one node's loans.
type Lender struct {
	node     *roster.Roster
	topology cpu.Topology
	// slurmCores is how many cores the node offers through Slurm, or 0 while that is unknown. It does not block.
	slurmCores func() int

	mu      sync.Mutex    // comes after a job's lock, and is held while cgroups are changed
	keeper  *loans.Keeper // is nil unless Run runs
	refusal error         // why this machine cannot lend
	logged  string        // the last refusal that the log was given

	parties map[*roster.Job]*party
	cpusets map[string]loans.Holding // Slurm's, by folder
	changed map[string]time.Time     // when each of those last changed

	learnt, planned time.Time
	loansOut        bool
}

// party is a job whose need is learnt, and that may lend or borrow.
type party struct {
	learner      *lend.Learner
	own          cpuset.CPUSet
	cores        []int
	distance     []int // from its card to each of the node's cores
	slurmThreads int
	limited      bool // It holds a share under our limits. Other jobs are only measured.

	cpuset      string // Slurm's folder, once a step has shown it
	barred      error  // why it neither lends nor borrows
	borrowed    []int
	loanChanged time.Time // when the number of borrowed cores last changed
}

// New lends nothing before Run.
func New(node *roster.Roster, topology cpu.Topology, slurmCores func() int) *Lender {
	return &Lender{node: node, topology: topology, slurmCores: slurmCores, parties: map[*roster.Job]*party{}}
}

// Join is false for a job whose cores are not real ones: a node that declares more CPUs than it has
// folds them onto each other.
func (l *Lender) Join(j *roster.Job) bool {
	a := j.Allocation()
	own, _ := cpuset.Parse(a.CPUList) // The agent wrote it.
	cores := l.topology.CoresIn(own)
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(cores) == 0 || a.CPUs > own.Size() || j.Stage() != roster.Running {
		return false
	}
	l.parties[j] = &party{
		learner: lend.NewLearner(len(cores), own.Size()/len(cores)),
		own:     own, cores: cores, distance: l.topology.Distances(j.Card().NearCPUs),
		slurmThreads: max(a.CPUs/len(cores), 1),
		limited:      j.HoldsShare() && a.MemoryLimit != nil && !j.IsGuest(),
	}
	return true
}

// Learn takes a reading that ended at this time, and returns the job's need, or nil if it is not known yet.
func (l *Lender) Learn(j *roster.Job, reading lend.Reading, ended time.Time) *share.CPUNeed {
	l.mu.Lock()
	defer l.mu.Unlock()
	p := l.parties[j]
	if p == nil {
		return nil
	}
	reading.Cores = len(p.cores) + len(p.borrowed)
	reading.Mixed = ended.Sub(p.loanChanged).Seconds() < 0.75*reading.Seconds
	p.learner.Observe(reading)
	l.learnt = time.Now()
	need := p.learner.Need(p.slurmThreads)
	if need != nil && need.Starved && p.limited && p.barred != nil && l.isOn() {
		j.Note(share.NoteMode, "the job could not borrow idle cores: %v.", p.barred)
	}
	return need
}

// Leave ends a job's loans. It must come before Slurm can give the job's cores to another.
func (l *Lender) Leave(j *roster.Job) {
	l.mu.Lock()
	defer l.mu.Unlock()
	delete(l.parties, j)
	if on := l.isOn(); l.keeper != nil && (on || l.loansOut) {
		l.makeLoans(on)
	}
}

func (l *Lender) isOn() bool { return l.node.Settings().CPU.Lend }

// Run makes and recalls loans until ctx ends, and then ends them all.
func (l *Lender) Run(ctx context.Context) {
	l.mu.Lock()
	l.keeper = loans.NewKeeper(l.node.CgroupRoot, l.node.Name)
	l.refusal = loans.Check(l.node.CgroupRoot)
	l.mu.Unlock()
	for ctx.Err() == nil {
		loop.Pause(ctx, l.review())
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.makeLoans(false)
	l.keeper.Close()
	l.keeper = nil
}

// review plans again if anything has changed, and returns how soon it must be called again.
func (l *Lender) review() time.Duration {
	l.mu.Lock()
	defer l.mu.Unlock()
	on := l.isOn()
	if on && l.refusal != nil {
		l.logRefusal(l.refusal)
	}
	switch {
	case on && l.learnt.After(l.planned), time.Since(l.planned) > replanInterval:
		l.makeLoans(on)
	case l.loansOut && (!on || l.survey() || !l.keeper.Renew()):
		l.makeLoans(on)
	}
	switch {
	case l.loansOut:
		return recallPoll
	case on:
		return idlePoll
	default:
		return offPoll
	}
}

func (l *Lender) logRefusal(reason error) {
	if l.logged != reason.Error() {
		l.logged = reason.Error()
		l.node.Log.Errorf("cpu.lend is refused, and jobs keep their own cores: %v", reason)
	}
}
