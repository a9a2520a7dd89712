package main

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"cotenant/agent/selftest"
)

// Seconds for a check on an H100, roughly. They only divide the time when it is short.
const (
	plainCost     = 4 * time.Second
	jobCost       = 7 * time.Second
	frameworkCost = 15 * time.Second
)

// group is the checks that one process of the selftest runs.
type group struct {
	name   string
	checks []selftest.Result
	jobs   bool // it needs the private Slurm
}

// plan gives the groups that have a chosen check. Faults come last, so that they spoil no measurement.
func plan(only []string) ([]group, error) {
	own, jobs := selftest.List(), selftest.ListJobs()
	faults := slices.IndexFunc(own, func(c selftest.Result) bool { return selftest.Matches(c.Name, "faults") })
	checks := slices.Concat(own[:faults], jobs, own[faults:])
	for _, name := range only {
		if !slices.ContainsFunc(checks, func(c selftest.Result) bool { return selftest.Matches(c.Name, name) }) {
			return nil, fmt.Errorf("no check is called %q: see --list", name)
		}
	}
	var groups []group
	for i, check := range checks {
		if len(only) > 0 && !slices.ContainsFunc(only, func(name string) bool { return selftest.Matches(check.Name, name) }) {
			continue
		}
		name, _, _ := strings.Cut(check.Name, ".")
		at := slices.IndexFunc(groups, func(g group) bool { return g.name == name })
		if at < 0 {
			at, groups = len(groups), append(groups, group{name: name, jobs: i >= faults && i < faults+len(jobs)})
		}
		groups[at].checks = append(groups[at].checks, check)
	}
	return groups, nil
}

func (g group) names() []string {
	var names []string
	for _, check := range g.checks {
		names = append(names, check.Name)
	}
	return names
}

func (g group) usesFrameworks() bool {
	return slices.Contains([]string{"torch", "jax", "tensorflow", "training", "stock"}, g.name)
}

func (g group) checkCost() time.Duration {
	switch {
	case g.usesFrameworks():
		return frameworkCost
	case g.jobs:
		return jobCost
	default:
		return plainCost
	}
}

// allowance is the time for the first of the groups: all that the later ones do not need, and at least its own part.
func allowance(groups []group, left time.Duration) time.Duration {
	var own, all time.Duration
	for _, g := range slices.Backward(groups) {
		own = time.Duration(len(g.checks)) * g.checkCost()
		all += own
	}
	return max(left-(all-own), time.Duration(float64(left)*float64(own)/float64(all)))
}
