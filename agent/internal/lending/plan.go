package lending

import (
	"errors"
	"slices"
	"time"

	"k8s.io/utils/cpuset"

	"cotenant/agent/cpu/lend"
	"cotenant/agent/cpu/loans"
	"cotenant/agent/internal/roster"
	"cotenant/agent/monitor"
)

// Every method in this file runs with Lender.mu held.

// quietBeforeLending is how long a job lends nothing after a step has come or gone: its new processes
// have yet to be found, measured and given an owner's weight.
const quietBeforeLending = 2 * time.Second

// survey looks at Slurm's cpusets, and tells whether they have changed.
func (l *Lender) survey() bool {
	var cpusets map[string]loans.Holding
	for _, p := range l.parties {
		if p.cpuset != "" {
			cpusets = loans.Survey(p.cpuset)
			break
		}
	}
	differs := len(cpusets) != len(l.cpusets)
	changed := map[string]time.Time{}
	for dir, holding := range cpusets {
		changed[dir] = l.changed[dir]
		if earlier, known := l.cpusets[dir]; !known || !earlier.Equal(holding) {
			changed[dir] = time.Now()
			differs = true
		}
	}
	l.cpusets, l.changed = cpusets, changed
	return differs
}

// makeLoans plans and applies the loans, or ends them all. A job that the kernel will not move is left out of the next plan.
func (l *Lender) makeLoans(on bool) {
	l.planned = time.Now()
	for {
		var plan map[*roster.Job]lend.Loan
		if on {
			plan = l.plan()
		}
		fault := l.keeper.Apply(l.adopt(plan))
		if fault == nil {
			return
		}
		j := l.node.Job(fault.JobID)
		p := l.parties[j]
		if !on || p == nil || p.barred != nil {
			l.node.Log.WithError(fault).Error("all loans of cores are ended")
			l.adopt(nil)
			l.keeper.Close()
			return
		}
		j.Log.WithError(fault.Err).Warn("the job neither lends nor borrows cores from now on")
		p.barred = errors.New("the kernel refused to move its threads")
	}
}

// locate finds the job's cpuset, once it has a step.
func (l *Lender) locate(j *roster.Job, p *party) {
	if p.cpuset != "" || p.barred != nil {
		return
	}
	p.barred = l.refusal
	if steps := j.Dir.Steps(); p.barred == nil && len(steps) > 0 && steps[0].Cgroups != "" {
		p.cpuset, p.barred = loans.Locate(l.node.CgroupRoot, steps[0].Cgroups)
		if p.barred != nil {
			l.logRefusal(p.barred)
		}
	}
}

// eligible lists the jobs that can lend and borrow now, oldest first.
func (l *Lender) eligible() []*roster.Job {
	var jobs []*roster.Job
	for _, j := range l.node.Jobs() {
		if p := l.parties[j]; p != nil && p.limited {
			l.locate(j, p)
			jobs = append(jobs, j)
		}
	}
	l.survey()
	return slices.DeleteFunc(jobs, func(j *roster.Job) bool {
		p := l.parties[j]
		return p.barred != nil || !p.own.IsSubsetOf(l.cpusets[p.cpuset].CPUs)
	})
}

func (l *Lender) plan() map[*roster.Job]lend.Loan {
	jobs := l.eligible()
	holders := make([]int, len(l.topology))
	for _, holding := range l.cpusets {
		for _, core := range l.topology.CoresIn(holding.CPUs) {
			holders[core]++
		}
	}
	inputs := make([]lend.Job, len(jobs))
	for i, j := range jobs {
		p := l.parties[j]
		inputs[i] = lend.Job{Learner: p.learner, Borrowed: p.borrowed, Distance: p.distance}
		if time.Since(l.changed[p.cpuset]) >= quietBeforeLending {
			// Slurm gives a core to several jobs under OverSubscribe, or when it suspends one.
			inputs[i].Offers = slices.DeleteFunc(slices.Clone(p.cores), func(core int) bool { return holders[core] > 1 })
		}
	}
	plan := map[*roster.Job]lend.Loan{}
	for i, loan := range lend.Plan(inputs, l.unallocated(holders)) {
		plan[jobs[i]] = loan
	}
	return plan
}

// unallocated lists the cores that may be lent although no share job owns them.
func (l *Lender) unallocated(holders []int) []int {
	if !l.node.Settings().CPU.LendUnallocated {
		return nil
	}
	// A job has no cpuset until its first step.
	admitted := cpuset.New()
	for _, j := range l.node.Jobs() {
		own, _ := cpuset.Parse(j.Allocation().CPUList)
		admitted = admitted.Union(own)
	}
	var free []int
	for core, count := range holders[:min(l.slurmCores(), len(holders))] {
		if count == 0 && l.topology[core].Threads.Intersection(admitted).IsEmpty() {
			free = append(free, core)
		}
	}
	return free
}

// adopt records a plan, and spells it out for every job, since one with no part in it may have had one before.
func (l *Lender) adopt(plan map[*roster.Job]lend.Loan) []loans.Terms {
	l.loansOut = false
	var all []loans.Terms
	var census monitor.Census
	for j, p := range l.parties {
		loan := plan[j]
		terms := loans.Terms{
			JobID: j.JobID, Cpuset: p.cpuset, Own: p.own, Borrowed: l.topology.CPUsOf(loan.Borrowed), Lends: loan.Lent > 0,
		}
		if len(loan.Borrowed) != len(p.borrowed) {
			p.loanChanged = time.Now()
			j.Log.Debugf("borrows CPUs [%s]", terms.Borrowed)
		}
		p.borrowed = loan.Borrowed
		if terms.Lends || len(loan.Borrowed) > 0 {
			l.loansOut = true
			for _, step := range j.Dir.Steps() {
				terms.PIDs = append(terms.PIDs, census.Members(step)...)
			}
		}
		all = append(all, terms)
	}
	return all
}
